import gc

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose


@pytest.fixture(autouse=True)
def usual():
    before = gc.get_threshold()
    gc.set_threshold(700, 9, 8)
    yield gc.get_threshold()
    gc.set_threshold(*before)


def run(step, count=20):
    return BatchCompose([mt.RandFlip(0.5), lambda image: (step(), image)[1]])([torch.zeros(1, 4, 4)] * count)


@pytest.mark.parametrize(("count", "expected"), [(2, 700), (20, 50_000)])
def test_only_a_large_batch_raises_the_threshold_and_only_meanwhile(usual, count, expected):
    seen = set()
    run(lambda: seen.add(gc.get_threshold()), count)
    assert seen == {(expected, *usual[1:])}
    assert gc.get_threshold() == usual


def test_an_error_restores_it(usual):
    with pytest.raises(ZeroDivisionError):
        run(lambda: 1 / 0)
    assert gc.get_threshold() == usual


def test_the_users_own_setting_stays():
    run(lambda: gc.set_threshold(123))
    assert gc.get_threshold()[0] == 123
    gc.set_threshold(0)
    run(lambda: gc.get_threshold()[0] == 0 or pytest.fail("collections were switched on"))
