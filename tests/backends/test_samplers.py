"""Every backend's views, warps and filters against torch's own functions."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from monai_gpu.core.ops import Cast, Code, Filter, Padding, Pointwise, Taps, Warp
from monai_gpu.core.views import View
from tests.backends.harness import (
    DTYPES,
    any_bits,
    assert_close,
    blur,
    check,
    noise,
    padded,
    plan_for,
    run,
    skew,
    voxels,
)

ranks = pytest.mark.parametrize("rank", [2, 3])
modes = pytest.mark.parametrize("linear", [False, True], ids=["nearest", "linear"])
QUICK_DTYPES = (torch.float32, torch.int64)
all_dtypes = pytest.mark.parametrize(
    "dtype",
    [pytest.param(dtype, id=str(dtype), marks=[] if dtype in QUICK_DTYPES else pytest.mark.slow) for dtype in DTYPES],
)


def movers(shape):
    outputs = tuple(size + 2 for size in shape)
    return [View.rot90(shape, 1, (0, 1)), padded(shape, 1, 2, fill=1.0), skew(shape, outputs, False, Padding.ZEROS)]


def blenders(shape):
    return [skew(shape, tuple(size + 2 for size in shape), True, Padding.REFLECTION), blur(shape, 2), blur(shape, 7)]


def shift(shape, offsets, linear, padding):
    matrix = np.eye(len(shape) + 1)
    matrix[:-1, -1] = offsets
    return Warp(shape, matrix, linear, padding)


@ranks
@modes
def test_warps_of_mixed_shapes_and_paddings_follow_grid_sample(engine, rank, linear):
    samples = []
    for inputs, outputs in [((5, 7, 9), (6, 11, 13)), ((1, 2, 1), (3, 4, 5)), ((4, 1, 17), (2, 3, 1))]:
        x = voxels((2, *inputs[-rank:]))
        samples += [(x, [skew(inputs[-rank:], outputs[-rank:], linear, padding)]) for padding in Padding]
    check(engine, samples)


@modes
def test_points_many_periods_away_or_beyond_any_integer(engine, linear):
    x = voxels((1, 5, 6))
    samples = [(x, [shift((9, 14), (-1000.25, 777.25), linear, padding)]) for padding in Padding]
    samples += [(x, [shift((3, 3), (0.25, far), linear, Padding.BORDER)]) for far in (-1e12, 1e12)]
    check(engine, samples)
    assert not run(engine, [(x, [shift((3, 3), (0.25, 2.0**32), linear, Padding.ZEROS)])])[0].any()


@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
def test_ties_go_to_the_even_index(engine, dtype):
    expected = {  # for the points -2.5, -1.5, ... 5.5
        Padding.ZEROS: [0, 0, 1, 1, 3, 3, 0, 0, 0],
        Padding.BORDER: [1, 1, 1, 1, 3, 3, 4, 4, 4],
        Padding.REFLECTION: [3, 1, 1, 1, 3, 3, 4, 3, 3],
        Padding.MIRROR: [3, 3, 1, 1, 3, 3, 3, 3, 1],
    }
    x = torch.tensor([[[1, 2, 3, 4]]], dtype=dtype)
    found = run(engine, [(x, [shift((1, 9), (0, -2.5), False, padding)]) for padding in expected])
    assert [row.flatten().tolist() for row in found] == list(expected.values())


@ranks
def test_nan_and_infinity_reach_only_the_voxels_that_read_them(engine, rank):
    shape = (6, 9, 10)[-rank:]
    x = voxels((3, *shape))
    x[0].view(-1)[0], x[1].view(-1)[-1], x[2, ..., 4, 4] = math.nan, math.inf, -math.inf
    larger = tuple(size + 6 for size in shape)
    warps = [shift(larger, [-3.25] * rank, True, padding) for padding in (Padding.ZEROS, Padding.BORDER)]
    check(engine, [(x, [op]) for op in [*warps, blur(shape, 2), blur(shape, 7)]])


@all_dtypes
def test_moves_keep_every_bit(engine, dtype):
    shapes = [(9, 11), (3, 5, 7)]
    check(engine, [(any_bits((2, *shape), dtype), [op]) for shape in shapes for op in movers(shape)])


@pytest.mark.slow
@all_dtypes
def test_every_dtype_is_interpolated_and_filtered(engine, dtype):
    samples = [(voxels((2, *shape), dtype), [op]) for shape in [(9, 11), (3, 5, 7)] for op in blenders(shape)]
    check(engine, samples, tolerance=1e-13 if dtype is torch.float64 else 1e-5)


@pytest.mark.slow
@all_dtypes
def test_every_dtype_is_moved_into_a_program_and_stored_channels_last(engine, dtype):
    x, shape = voxels((3, 4, 5, 6), dtype), (4, 5, 6)
    tails = [[], [Pointwise(Code.CLAMP, 0.0, 50.0), Cast(dtype)], [Cast(torch.float64)]]
    check(engine, [(x, [op, *tail]) for op in movers(shape) for tail in tails], "channels_last")


def test_pads_follow_pad(engine):
    x, sizes = voxels((2, 4, 5, 6)), (4, 5, 6)
    modes = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    ops = [Filter(tuple(Taps.copying(np.pad(np.arange(size), (2, 3), mode)) for size in sizes)) for mode in modes]
    ops += [padded(sizes, 2, 3, fill) for fill in (-2.5, math.nan)]
    expected = [functional.pad(x[None], (2, 3) * 3, mode)[0] for mode in modes.values()]
    expected += [functional.pad(x, (2, 3) * 3, value=fill) for fill in (-2.5, math.nan)]
    for found, wanted in zip(run(engine, [(x, [op]) for op in ops]), expected, strict=True):
        assert_close(found, wanted, tolerance=0)


def area(inputs, outputs):
    taps = []
    for size, length in zip(inputs, outputs, strict=True):
        first = np.arange(length) * size // length
        count = -(-np.arange(1, length + 1) * size // length) - first
        taps.append(Taps(first, count, np.ones((count.max(), length)), count.astype(float)))
    return Filter(tuple(taps))


def linear_resize(inputs, outputs):
    taps = []
    for size, length in zip(inputs, outputs, strict=True):
        points = np.clip((np.arange(length) + 0.5) * size / length - 0.5, 0, size - 1)
        taps.append(Taps(points.astype(int), np.full(length, 2), np.stack([1 - points % 1, points % 1])))
    return Filter(tuple(taps))


@ranks
def test_resizing_follows_interpolate(engine, rank):
    inputs, outputs = (7, 23, 6)[-rank:], (5, 4, 13)[-rank:]
    x = voxels((2, *inputs))
    found = run(engine, [(x, [area(inputs, outputs)]), (x, [linear_resize(inputs, outputs)])])
    assert_close(found[0], functional.interpolate(x[None], outputs, mode="area")[0])
    assert_close(found[1], functional.interpolate(x[None], outputs, mode=("bilinear", "trilinear")[rank - 2])[0])


def test_the_mean_of_equal_integers_is_exact(engine):
    x = torch.arange(1.0, 8).view(7, 1, 1, 1).expand(7, 9, 11, 14)
    sliding = [Taps(np.arange(n - 6), np.full(n - 6, 7), np.ones((7, n - 6)), np.full(n - 6, 7.0)) for n in x.shape[1:]]
    for found in run(engine, [(x, [area(x.shape[1:], (3, 5, 7))]), (x, [Filter(tuple(sliding))])]):
        assert torch.equal(found, x[:, :1, :1, :1].expand_as(found))


@ranks
def test_smoothing_follows_convolution(engine, rank):
    x = voxels((2, *(5, 15, 18)[-rank:]))
    taps, kernel = [], torch.ones((), dtype=torch.float64)
    for size, width in zip(x.shape[1:], (13, 9, 15), strict=False):
        weights = np.exp(-(np.linspace(-2, 3, width) ** 2))
        taps.append(Taps(np.arange(size) - width // 2, np.full(size, width), np.tile(weights[:, None], size)))
        kernel = kernel[..., None] * torch.from_numpy(weights)
    convolve = functional.conv2d if rank == 2 else functional.conv3d
    expected = convolve(x[:, None].double(), kernel[None, None], padding="same")[:, 0]
    assert_close(run(engine, [(x, [Filter(tuple(taps))])])[0], expected.float())


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "gaps"])
def test_views_before_and_after_every_sampler(engine, layout):
    x, before = voxels((2, 9, 10, 11)), View.of((7, 8, 9), (2, 0, 1), (9, 1, 9), (-1, 1, -1))
    after = View.of((3, 5, 2), (1, 2, 0), (6, 3, 5), (-1, 1, -1))
    chains = [[before, op, noise((2, *op.shape)), after] for op in movers(before.shape) + blenders(before.shape)]
    check(engine, [(x, chain) for chain in chains], layout)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_wide_filter_before_a_turn_that_keeps_every_voxel(engine, layout):
    shapes = [(6, 7, 8), (8, 5, 9), (12, 10)]
    check(engine, [(voxels((2, *s)), [blur(s, 7), View.rot90(s, 1, (0, len(s) - 1))]) for s in shapes], layout)


@pytest.mark.parametrize("channels", [1, 3, 4, 9])
def test_channels_last_with_any_number_of_channels(engine, channels):
    x, shape = voxels((channels, 7, 9)), (7, 9)
    check(engine, [(x, [View.flip(shape, (1,))]), (x, [skew(shape, shape, True, Padding.BORDER)])], "channels_last")


STRIDES = {
    "expanded": lambda: voxels((1, 4, 1, 6)).expand(2, 4, 5, 6),
    "expanded rows": lambda: voxels((2, 4, 5, 1)).expand(2, 4, 5, 6),
    "permuted": lambda: voxels((6, 5, 4, 2)).permute(3, 2, 1, 0),
    "stepped": lambda: voxels((4, 9, 11, 19))[::2, 1::2, 1::2, 1::3],
}


@pytest.mark.parametrize("strides", STRIDES)
def test_sources_with_any_strides(engine, strides):
    x = STRIDES[strides]()
    check(engine, [(x, [op]) for op in movers((4, 5, 6)) + blenders((4, 5, 6))])


@all_dtypes
def test_crops_and_flips_of_whole_rows(engine, dtype):
    """Widths around one vector and around the most that the CPU takes at once, in more rows than it takes at once."""
    samples = []
    for shape in [(3, 70, 16), (2, 35, 47), (3, 1024), (2, 1025)]:
        crop, outer = View.crop((1,) * len(shape), shape), (2, *(size + 3 for size in shape))
        for axes in [(0,), (len(shape) - 2, len(shape) - 1)]:
            moves = [crop, View.flip(shape, axes)]
            samples += [(any_bits(outer, dtype), moves), (voxels(outer, dtype), [*moves, Cast(torch.int16)])]
        samples.append((voxels(outer, dtype), [*moves, Pointwise(Code.CLAMP, [0.0, 1.0], 50.0), Cast(dtype)]))
    check(engine, samples, "gaps")


def test_long_rows(engine):
    shape = (2, 2051)
    x, flip = voxels((1, *shape)), View.flip(shape, (1,))
    ops = [padded(shape, 1, 2), shift(shape, (0.25, 3.25), False, Padding.MIRROR), blur(shape, 2), blur(shape, 9)]
    check(engine, [(x, [flip]), *((x, [op, View.flip(op.shape, (1,))]) for op in ops)])
    check(engine, [(x, [shift(shape, (0.25, -3.25), True, Padding.ZEROS)])], tolerance=4e-4)  # float32 at x = 2000


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "shapes", [[(9, 17, 35), (3, 4, 5)], [(33, 70), (70, 3)], [(70, 9, 2)], [(600, 1, 1)]], ids=str
)
def test_samples_of_many_tiles(engine, gpu_tiles, shapes, layout):
    chains = [(s, [op, noise((2, *op.shape))]) for s in shapes for op in movers(s) + blenders(s)]
    check(engine, [(voxels((2, *shape)), ops) for shape, ops in chains], layout, tolerance=1e-4)


def test_an_empty_output_is_left_alone(engine):
    x = voxels((2, 4, 5))
    found = run(engine, [(x, [View.crop((1, 1), (0, 3))]), (x, [])])
    assert found[0].shape == (2, 0, 3)
    assert torch.equal(found[1], x)


@pytest.mark.parametrize("linear", [False, True])
def test_a_warp_computes_only_the_voxels_that_an_even_subsampling_keeps(engine, linear):
    shape = (6, 9, 20)
    x, warp = voxels((2, *shape), torch.int16), skew(shape, shape, linear, Padding.ZEROS)
    even, uneven, filled = ([[4], [7, 4, 1], last] for last in (range(1, 20, 2), [1, 3, 6], [-1, 1, 2]))
    chains = [[warp, Filter(tuple(Taps.copying(np.array(axis)) for axis in axes))] for axes in (even, uneven, filled)]
    assert [len(plan_for(x, chain)) for chain in chains] == [1, 2, 2]
    check(engine, [(x, chain) for chain in chains])


def gentle(inputs, outputs, start, linear, padding):
    """A warp of small shears whose first point is near `start`. Its points are exact in float32, and none is a tie."""
    rank = len(inputs)
    matrix = np.eye(rank + 1)
    matrix[:-1, :-1] = np.where(np.eye(rank), 1, np.where(np.tri(rank), 1 / 16, -1 / 64))
    matrix[:-1, -1] = start + 1 / 128
    return Warp(outputs, matrix, linear, padding)


@ranks
@modes
@pytest.mark.parametrize("padding", list(Padding), ids=lambda padding: padding.name)
def test_blocks_of_rows_inside_the_window_and_across_each_edge(engine, rank, linear, padding):
    """The CPU locates several rows at once, cuts them at 128 voxels, and pads only where they meet an edge."""
    inputs, samples = (9, 45, 170)[-rank:], []
    x, flip = voxels((2, *inputs)), View.flip(inputs, tuple(range(rank)))
    for outputs, start in [((2, 37, 17), 3), ((2, 5, 131), 3), ((3, 9, 64), -1), ((6, 41, 166), 5)]:
        warp = gentle(inputs, outputs[-rank:], start, linear, padding)
        samples += [(x, [warp]), (x, [flip, warp])]
    check(engine, samples, "gaps", tolerance=1e-4)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 2, 1), (3, 0, 1, 2)], ids=str)
@pytest.mark.parametrize("flipped", [(), (0, 1, 2)], ids=["plain", "flipped"])
def test_nan_beside_an_edge_whichever_axis_is_contiguous(engine, order, flipped):
    """A point on the last voxel, or in the padding, must not see the voxel before the last."""
    shape = (6, 7, 8)
    x = voxels(tuple((2, *shape)[order.index(axis)] for axis in range(4))).permute(order)
    x[1, -2, 3, 3], x[1, 3, -2, 1], x[1, 1, 1, -2], x[1, 1, 3, 1] = math.nan, math.inf, -math.inf, math.nan
    warps = [shift((12, 13, 14), [-3.25] * 3, True, padding) for padding in (Padding.ZEROS, Padding.BORDER)]
    check(engine, [(x, [View.flip(shape, flipped), warp]) for warp in warps])


@modes
def test_zero_padding_has_no_sign(engine, linear):
    x = voxels((2, 5, 6))
    assert not run(engine, [(x, [shift((4, 20), (-9.25, -7.25), linear, Padding.ZEROS)])])[0].signbit().any()


def test_nan_reaches_only_the_outputs_whose_taps_read_it_when_zooming(engine):
    x = voxels((2, 20, 41))
    x[0, 7, 9], x[1, -1, -1], x[1, 0, 20] = math.nan, math.inf, -math.inf
    check(engine, [(x, [area((20, 41), outputs)]) for outputs in [(22, 45), (18, 37), (20, 9), (7, 12)]])


@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_a_batch_larger_than_the_caches(engine, layout):
    """From 16 MiB on, some CPUs store rows of whole cache lines past the caches."""
    if engine.name != "numba":
        pytest.skip("only the CPU kernels depend on the size of a batch")
    shape = (1030, 1024)
    x, flip = voxels((1, *shape)), View.flip(shape, (1,))
    tails = [[], [flip], [Pointwise(Code.CLAMP, 0.0, 50.0)], [Cast(torch.float64)], [flip, Cast(torch.int8)]]
    crops = [
        [View.crop((1, 3), (40, width)), Cast(dtype)] for width in (16, 24, 96) for dtype in (torch.int8, torch.float64)
    ]
    check(engine, [(x, ops) for ops in tails + crops], layout)
