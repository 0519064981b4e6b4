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
    def __init__(self):
        super().__init__()
        self.steps, self.offset = [self.add, partial(self.add)], 0

    def add(self, value):
        return value + self.offset

    def __call__(self, value):
        self.offset = self.R.rand()
        return self.steps[1](self.steps[0](value))


def test_stored_methods_use_the_clones_draws():
    original = Picks().set_random_state(0)
    assert clone_chain(original)(0) == original(0) > 0
