import pickle
from functools import partial

import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu.tracing.clone import clone_chain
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


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_a_clones_generator_goes_on_from_the_same_place(bits):
    original = mt.RandFlip().set_random_state(state=np.random.RandomState(bits(5)))
    original.R.normal()  # which keeps a second number for the next call
    clones = [clone_chain(original), pickle.loads(pickle.dumps(clone_chain(original)))]
    drawn = [step.R.normal(size=700).tolist() for step in (*clones, original)]
    assert drawn[0] == drawn[1] == drawn[2]


class Picks(mt.RandomizableTransform):
    def __init__(self, stored):
        super().__init__()
        self.steps, self.offset = [stored(self)], 0

    def add(self, value):
        return value + self.offset

    def __call__(self, value):
        self.offset = self.R.rand()
        return self.steps[0](value)


@pytest.mark.parametrize("stored", [lambda self: self.add, lambda self: partial(self.add)], ids=["method", "partial"])
def test_stored_functions_use_the_clones_draws(stored):
    original = Picks(stored).set_random_state(0)
    assert clone_chain(original)(0) == original(0) > 0
