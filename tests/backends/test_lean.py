"""The lean Triton kernel against the torch backend, in the tiles of a GPU. Each test also sees that it was chosen."""

import math

import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu import BatchCompose
from monai_gpu.bench import workloads
from monai_gpu.bench.workloads import plain
from monai_gpu.checks.compare import compare, with_ties_moved
from monai_gpu.core.ops import Cast, Code, Filter, Measure, Measured, Padding, Pointwise, Statistic, Taps
from monai_gpu.core.views import View
from monai_gpu.tracing.registry import draws_dense_field
from tests.backends.engines import TORCH, needs_triton
from tests.backends.harness import (
    any_bits,
    assert_close,
    assert_same_bits,
    blur,
    every_step,
    noise,
    padded,
    run,
    skew,
    smoothing,
    voxels,
)
from tests.backends.test_pointwise import with_special_values
from tests.parity.harness import stock_batch

pytestmark = needs_triton
SCALE = Pointwise(Code.SCALE, 1.0, 3.0, 0.5, -2.0)
VOLUME, PLANE = (5, 9, 35), (35, 37)  # several boxes, of which the last ones are part empty


@pytest.fixture
def check(triton_engine, use_lean, gpu_tiles, watched):
    """Compares with the torch backend, bit for bit if `tolerance` is None. Gives the lean kernels' constants."""
    use_lean(True)

    def compare_with_torch(samples, tolerance=1e-5):
        watched.clear()
        for index, pair in enumerate(zip(run(triton_engine, samples), run(TORCH, samples), strict=True)):
            assert_same_bits(*pair, index) if tolerance is None else assert_close(*pair, index, tolerance)
        passes = [one for one in watched if one.variant.method != "reduction"]
        assert {bool(one.lean) for one in passes} == {True}
        return [one.lean.constants for one in passes]

    return compare_with_torch


@pytest.mark.parametrize(
    ("dtype", "size", "tile"),
    [(torch.float32, (5, 7, 36), (1, 1, 4)), (torch.uint8, (5, 7, 33), (1, 1, 1)), (torch.int64, (3, 8), (1, 1, 4))],
)
def test_flipped_crops_of_unequal_sources_keep_their_bits(check, dtype, size, tile):
    rank, samples = len(size), []
    for n, signs in enumerate([(1, 1, 1), (-1, 1, -1)]):
        starts = [2 + n if sign > 0 else side for sign, side in zip(signs[-rank:], size, strict=True)]
        crop = View.of(size, tuple(range(rank)), tuple(starts), signs[-rank:])
        samples.append((any_bits((2 - n, *(side + 3 + n for side in size)), dtype, n), [crop]))
    (constants,) = check(samples, None)
    assert tuple(constants[axis] for axis in "ZYX") == tile


def test_a_crop_that_turns_its_rows_takes_boxes(check):
    shape = (5, 35, 9)
    (constants,) = check([(voxels((1, *shape), torch.int16), [View.rot90(shape, 1, (1, 2)), SCALE, Cast(torch.half)])])
    assert tuple(constants[axis] for axis in "ZYX") == (4, 8, 32)


@pytest.mark.parametrize("padding", Padding, ids=lambda padding: padding.name)
@pytest.mark.parametrize("linear", [False, True], ids=["nearest", "linear"])
@pytest.mark.parametrize("size", [PLANE, pytest.param(VOLUME, marks=pytest.mark.slow)], ids=["2D", "3D"])
def test_warps_from_unequal_sources(check, size, linear, padding):
    shapes, dtype = [(4, 11, 20)[-len(size) :], (1, 6, 1)[-len(size) :]], torch.float32 if linear else torch.uint8
    warps = [skew(shape, size, linear, padding, n) for n, shape in enumerate(shapes)]
    check([(voxels((1, *shape), dtype), [warp]) for shape, warp in zip(shapes, warps, strict=True)])


@pytest.mark.parametrize("linear", [False, True], ids=["nearest", "linear"])
def test_a_warp_between_flips_and_before_steps(check, linear):
    shape = (3, 6, 10)
    ops = [View.flip(shape, (2,)), skew(shape, shape, linear, Padding.BORDER), View.flip(shape, (0, 1))]
    check([(voxels((2, *shape)), [*ops, SCALE, noise((2, *shape))])])


@pytest.mark.parametrize(
    ("shape", "widths", "dtype"),
    [
        ((3, 10, 12), (9, 5), torch.float32),
        ((6, 19), (17, 11), torch.uint8),
        pytest.param((9, 20, 24), (13, 7), torch.float16, marks=pytest.mark.slow),
    ],
)
def test_sweeps_with_other_widths_in_each_row(check, shape, widths, dtype):
    samples = [(voxels((1, *shape), dtype, n), [smoothing(shape, width, n)]) for n, width in enumerate(widths)]
    assert [constants["METHOD"] for constants in check(samples)] == ["sweep"] * len(shape)


def test_a_sweep_between_flips_spreads_an_infinity_no_further_than_its_taps(check):
    shape = (9, 12)
    x = voxels((1, *shape))
    x[0, 4, 0] = math.inf
    check([(x, [View.flip(shape, (1,)), smoothing(shape, 7), View.flip(shape, (0, 1)), SCALE])])


@pytest.mark.parametrize(("shape", "width"), [((3, 4, 35), 2), ((6, 7), 3)])
def test_narrow_filters(check, shape, width):
    (constants,) = check([(voxels((1, *shape)), [blur(shape, width), View.flip(shape, (1,)), SCALE])])
    assert (constants["METHOD"], constants["REACH"]) == ("filter", width)


def test_padding_and_repeating(check):
    shape = (3, 5, 30)
    repeated = Filter(tuple(Taps.copying(np.arange(size + 3) * size // (size + 3)) for size in shape))
    x = any_bits((1, *shape), torch.int64)
    check([(x, [padded(shape, 1, 2, -7.0)]), (x, [repeated, View.flip((6, 8, 33), (2,))])], None)
    check([(voxels((1, 4, 5), torch.uint8), [padded((4, 5), 2, 1, 9.0), SCALE])])


def test_one_variant_serves_rows_that_leave_out_different_steps(check):
    shape = (3, 4, 8)
    steps, x = every_step(shape), voxels((2, *shape))
    assert {step.code for step in steps} == set(Code)
    assert len(check([(x, steps), (x, steps[::2]), (x, steps[1::3]), (x, [])])) == 1


def test_measured_operands(check):
    measure, x = Measure(channel_wise=True, nonzero=True), voxels((2, 5, 8)).clamp(min=0)
    of = {statistic: Measured(measure, statistic) for statistic in Statistic}
    check([(x, [measure, Pointwise(Code.SCALE_NONZERO, of[Statistic.MEAN], of[Statistic.STD], d=of[Statistic.MAX])])])


def test_dividing_gives_torch_s_very_numbers(check):
    divisors = [7.1, -3.0, 41.0, 0.0, 1e-30, 3e30, math.inf, math.nan]
    check([(with_special_values(torch.float32), [Pointwise(Code.SCALE, 0.25, b)]) for b in divisors], 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.NAMES)
def test_real_chains_equal_monai(triton_engine, use_lean, watched, name):
    use_lean(True)
    workload = workloads.shrunk(name, 8)
    samples = workload.samples(torch.device("cpu"))[:4]
    ours, stock = ([step for step in workload.stock() if not draws_dense_field(step)] for _ in range(2))
    batcher = BatchCompose(ours, strict=True, backend="triton").set_random_state(0)
    got = plain(batcher(workload.samples(triton_engine.device)[:4]))

    def want():
        return plain(stock_batch(mt.Compose(stock).set_random_state(0), samples))

    assert [str(one) for one in compare(got, want(), with_ties_moved(want)) if one.problem] == []
    assert {bool(one.lean) for one in watched if one.variant.method != "reduction"} == {True}
