"""Steps meet a whole batch at once, unless only taking the samples in turn gives MONAI's draws."""

import itertools
import random

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose
from monai_gpu.bench import workloads
from monai_gpu.engine.engine import Chain
from tests.parity.harness import KEYS, assert_same, check_parity, scan, stock_batch, with_patches_apart
from tests.unfused import Unfused


def shift():
    return mt.RandShiftIntensityd("image", 50.0, prob=0.7)


def one_transform_twice():
    step = shift()
    return [step, mt.RandScaleIntensityd("image", 0.5, prob=1.0), step]


def global_generator():
    return [mt.Lambdad("image", lambda x: x + random.random()), mt.Lambdad("image", lambda x: x * random.random())]


def shared_counter():
    counter = itertools.count(1)
    return [mt.Lambdad("image", lambda x: x + next(counter)), shift(), mt.Lambdad("image", lambda x: x * next(counter))]


def functions_amid_patches():
    first, between, last = shared_counter()
    return [shift(), mt.RandSpatialCropSamplesd(KEYS, 4, 3), first, between, mt.OneOf([last, shift()]), shift()]


def function_that_calls_a_step():
    step = shift()
    return [step, lambda sample: step(sample)]  # noqa: PLW0108


def function_that_reads_a_draw():
    step = mt.RandFlipd(KEYS, 0.5, 0)
    return [step, lambda sample: sample | {"flipped": bool(step._do_transform)}]


def function_that_sets_up_a_step():
    step, turns = mt.Rotate90d(KEYS), itertools.count()

    def choose(sample):
        step.rotator.k = next(turns) % 4
        return sample

    return [choose, step]


def function_that_fills_a_steps_array():
    mask, turns = torch.ones(1, 6, 6), itertools.count()

    def fill(sample):
        mask[:, next(turns) % 6] = 0
        return sample

    return [fill, mt.MaskIntensityd("image", mask_data=mask)]


def function_that_edits_a_steps_list():
    size, turns = [2, 2], itertools.count()

    def edit(sample):
        size[0] = 2 + next(turns) % 4
        return sample

    return [edit, mt.CenterSpatialCropd(KEYS, size), mt.SpatialPadd(KEYS, 6)]


def functions_of_a_module_named_like_monai():
    def add(x):
        return x + random.random()

    add.__module__ = "monai_helpers"
    return [mt.Lambdad("image", add), mt.Lambdad("image", add)]


def function_that_draws_for_a_choice():
    return [mt.OneOf(global_generator()), shift()]


SAMPLES = [scan((6, 6), seed) for seed in range(7)]


@pytest.mark.parametrize(
    "make",
    [
        one_transform_twice,
        global_generator,
        shared_counter,
        functions_amid_patches,
        function_that_calls_a_step,
        function_that_reads_a_draw,
        function_that_sets_up_a_step,
        function_that_fills_a_steps_array,
        function_that_edits_a_steps_list,
        functions_of_a_module_named_like_monai,
        function_that_draws_for_a_choice,
    ],
)
def test_steps_that_share_state_give_monais_batch(make):
    random.seed(0)
    got = BatchCompose(make()).set_random_state(0)(SAMPLES)
    random.seed(0)
    assert_same(got, stock_batch(mt.Compose(with_patches_apart(make())).set_random_state(0), SAMPLES))


def test_a_generator_that_is_shared_after_the_first_batch_is_noticed():
    ours, stock = (mt.Compose([shift(), shift()]).set_random_state(0) for _ in range(2))
    batcher = BatchCompose(ours)
    assert_same(batcher(SAMPLES), stock_batch(stock, SAMPLES))
    for chain in (ours, stock):
        chain.transforms[0].R = chain.transforms[1].R
    assert_same(batcher(SAMPLES), stock_batch(stock, SAMPLES))


class Controller:
    target = None

    def __call__(self, sample):
        if self.target:
            self.target.shifter.offset += 1
        return sample


def test_a_function_that_is_given_a_step_after_the_first_batch_is_noticed():
    ours, stock = (mt.Compose([Controller(), mt.ShiftIntensityd("image", 0.0)]) for _ in range(2))
    batcher = BatchCompose(ours)
    batcher(SAMPLES)
    for chain in (ours, stock):
        chain.transforms[0].target = chain.transforms[1]
    assert_same(batcher(SAMPLES), stock_batch(stock, SAMPLES))


def test_a_function_meets_the_images_of_one_tuple_before_those_of_the_next():
    turns, samples = itertools.count(), [(torch.zeros(1, 2, 2), torch.zeros(1, 2, 2))] * 2
    images, masks = BatchCompose([lambda image: image + next(turns)])(samples)
    assert (images.amax((1, 2, 3)).tolist(), masks.amax((1, 2, 3)).tolist()) == ([0, 2], [1, 3])


def test_a_step_that_is_swapped_after_the_first_batch_is_noticed():
    chain = mt.Compose([mt.ShiftIntensityd("image", 1.0)])
    batcher = BatchCompose(chain)
    batcher(SAMPLES)
    chain.transforms = (mt.ShiftIntensityd("image", 2.0),)
    assert_same(batcher(SAMPLES), stock_batch(chain, SAMPLES))


@pytest.mark.parametrize("name", workloads.NAMES)
def test_ordinary_chains_need_no_turns_even_with_one_function_of_the_users(name):
    steps = [*workloads.load(name).stock(), mt.Lambda(Unfused(abs))]
    for chain in (Chain(mt.Compose(steps)), Chain(mt.Compose(steps).set_random_state(0))):
        assert not chain.steps[chain.order.turns(chain.steps)]


def test_samples_take_turns_only_from_the_first_function_to_the_last():
    chain = Chain(mt.Compose([shift(), *shared_counter(), shift()]))
    assert chain.order.turns(chain.steps) == slice(1, 4)


def test_a_step_that_some_of_picks_twice_draws_sample_by_sample():
    def make():
        return [mt.SomeOf([mt.RandShiftIntensityd("image", 9, prob=1.0)], num_transforms=2, replace=True)]

    check_parity(make, [scan((6, 7), seed) for seed in range(3)])
