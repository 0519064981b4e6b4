import functools
import random

import monai.transforms as mt
import numpy as np
import pytest

from monai_gpu.utils.generators import generators_kept
from monai_gpu.utils.objects import reach

HIDDEN = np.random.default_rng(0)


def names_it():
    return HIDDEN


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self):
        self.held = HIDDEN


class Calls:
    def __call__(self):
        return [names_it() for _ in "ab"]


def cyclic():
    records = [{"inner": [i]} for i in range(5000)]
    records[4321]["inner"] += [records, HIDDEN]
    return records


@pytest.mark.parametrize(
    "root",
    [
        names_it,
        Slotted(),
        Calls(),
        Calls().__call__,
        functools.partial(print, sep=HIDDEN),
        (lambda held: lambda: held)(HIDDEN),
        np.array([None, HIDDEN]),
        cyclic(),
    ],
    ids=lambda root: type(root).__name__,
)
def test_the_walk_finds_what_is_held_however_indirectly(root):
    assert sum(part is HIDDEN for part in reach(root)) == 1


def test_the_walk_stops_where_it_is_told_to():
    inner = Slotted()
    assert [type(part) for part in reach([inner], enters=lambda part: part is not inner)] == [list, Slotted]


def test_generators_are_put_back():
    def draws():
        return chain(np.zeros((1, 1), np.float32)).item(), HIDDEN.random(), random.random()

    chain = mt.Compose([mt.RandShiftIntensity(1.0, prob=1.0)])
    with generators_kept(chain, names_it):
        first = draws()
        chain.set_random_state(3)
    assert draws() == first
