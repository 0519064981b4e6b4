"""A state of release 0.1.0 gives the rest of its epoch with the draws that it had there."""

from pathlib import Path

import monai.data as md
import monai.transforms as mt
import pytest
import torch

from monai_gpu import CopyToDeviced, ThreadDataLoader
from tests.data.resuming.support import Counting, Normal, resumed, seen, stored
from tests.data.resuming.version_1 import FILE, LOADERS
from tests.data.support import seeded, shift, until, zeros

CASES = torch.load(FILE, weights_only=True)


def assert_close(got, want):
    assert got == [(ids, pytest.approx(values, abs=1e-4)) for ids, values in want]


@pytest.mark.parametrize(("name", "steps"), CASES)
def test_the_rest_of_the_epoch(name, steps):
    state, rest = CASES[name, steps]
    one = resumed(LOADERS[name], state)
    assert_close(seen(one), rest)
    assert sorted(i for ids, _ in seen(one) for i in ids) == sorted(i for ids, _ in seen(LOADERS[name]()) for i in ids)


@pytest.mark.parametrize("name", ["no workers", "workers", "persistent", "in memory"])
def test_that_rest_is_stored_and_resumed_again(name):
    state, rest = CASES[name, 1]
    first = resumed(LOADERS[name], state)
    next(iter(first))
    assert_close(seen(resumed(LOADERS[name], stored(first.state_dict()))), rest[1:])


def test_a_counter_that_the_thread_has_moved_on_is_stored_as_the_loop_left_it():
    state, rest = CASES["no workers", 1]
    first = resumed(LOADERS["no workers"], state)
    next(epoch := iter(first))
    ready = epoch._source._guess.background._results
    until(lambda: ready.qsize() == 2)
    del epoch
    assert_close(seen(resumed(LOADERS["no workers"], stored(first.state_dict()))), rest[1:])


def test_repeats_and_a_generator():
    """The file is from 7 steps into the second epoch, and holds what that run went on to give. Never make it anew."""
    chain = [shift(), Counting(), CopyToDeviced("x", "cpu"), shift(), Normal(), Counting()]
    options = {"batch_size": 2, "shuffle": True, "num_workers": 2, "repeats": 2, "generator": seeded()}
    saved = torch.load(Path(__file__).with_name("version_1.pt"), weights_only=True)
    one = resumed(lambda: ThreadDataLoader(md.Dataset(zeros(12), mt.Compose(chain)), **options), saved["state"])
    assert_close(seen(one), saved["rest"])
    assert [ids for ids, _ in seen(one)] == [ids for ids, _ in saved["following"]]
