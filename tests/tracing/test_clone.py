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


def by_default(value, step=None):
    return step.offset


def by_keyword(value, *, step):
    return step.offset


class Reads:
    def __init__(self, step):
        self.step = step

    def __call__(self, value):
        return self.step.offset


def decorated(function):
    return lambda value: float(function(value))


@pytest.mark.parametrize(
    "reader",
    [
        lambda step: lambda value: step.offset,
        lambda step: lambda value, *, held=step: held.offset,
        lambda step: (lambda steps: lambda value: steps["first"][0].offset)({"first": [step]}),
        lambda step: decorated(lambda value: step.offset),
        lambda step: partial(by_keyword, step=step),
        lambda step: Reads(step).__call__,
        lambda step: mt.Lambda(Reads(step), track_meta=False),
    ],
    ids=["closure", "keyword default", "containers", "decorated", "partial", "method", "object"],
)
def test_a_function_reads_the_clone_of_another_step(reader):
    first = Picks(lambda self: self.add)
    original = mt.Compose([first, reader(first)]).set_random_state(0)
    assert clone_chain(original)(0) == original(0) > 0


def test_a_rebound_function_shares_all_else_and_others_are_kept():
    first, calls = Picks(lambda self: self.add), []
    clone = clone_chain(mt.Compose([first, lambda value: calls.append(first.offset), str]))
    clone(0)
    assert calls == [clone.transforms[0].offset] != [first.offset]
    assert clone.transforms[2] is str


def test_a_function_with_a_rebound_default_can_be_pickled(monkeypatch):
    first = Picks(lambda self: self.add)
    monkeypatch.setattr(by_default, "__defaults__", (first,))
    original = mt.Compose([first, by_default]).set_random_state(0)
    assert pickle.loads(pickle.dumps(clone_chain(original)))(0) == original(0) > 0
