import pickle
from functools import partial

import monai.transforms as mt
import pytest
import torch

from monai_gpu.lowering.clone import clone_chain
from tests.parity.harness import assert_same, scan


def chain():
    steps = [mt.RandLambdad("image", torch.neg, torch.neg), mt.RandRotated("image", 1.0, prob=1.0)]
    return mt.Compose([*steps, mt.OneOf([mt.RandFlipd("image", 1.0, axis) for axis in (0, 1)])]).set_random_state(0)


@pytest.mark.parametrize("carry", [lambda clone: clone, clone_chain, lambda clone: pickle.loads(pickle.dumps(clone))])
def test_a_clone_draws_alike_but_apart_and_writes_the_originals_ids(carry):
    original, sample = chain(), {"image": scan((9, 8))["image"]}
    clone = carry(clone_chain(original))
    got, want = clone(sample), original(sample)
    assert_same(got, want)
    ids = [[record["id"] for record in one["image"].applied_operations] for one in (got, want)]
    assert ids[0] == ids[1]
    assert_same(original.inverse(got), original.inverse(want))


class Picks(mt.RandomizableTransform):
    def __init__(self, stored):
        super().__init__()
        self.steps, self.offset = [stored(self)], 0

    def add(self, value):
        return value + self.offset

    def __call__(self, value):
        self.offset = self.R.rand()
        return self.steps[0](value)


@pytest.mark.parametrize(
    "stored",
    [
        lambda self: self.add,
        lambda self: partial(self.add),
        lambda self: partial(Picks.add, self),
        lambda self: lambda value: value + self.offset,
        lambda self: lambda value, owner=self: value + owner.offset,
    ],
    ids=["method", "partial method", "partial function", "closure", "default"],
)
def test_stored_functions_use_the_clones_draws(stored):
    original = Picks(stored).set_random_state(0)
    assert clone_chain(original)(0) == original(0) > 0


def test_a_function_reads_the_clone_of_an_earlier_step_and_shares_all_else():
    first, calls = Picks(lambda self: self.add), []
    original = mt.Compose([first, mt.Lambda(lambda value: calls.append(value) or first.offset, track_meta=False)])
    assert clone_chain(original)(0) == original(0) > 0
    assert len(calls) == 2
