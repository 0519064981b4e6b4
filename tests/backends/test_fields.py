"""Dense operands, regions and displaced warps, which must follow every view that is fused with them."""

import math

import pytest
import torch

from monai_gpu.core.ops import Code, Dense, Field, Measure, Measured, Padding, Pointwise, Region, Statistic
from monai_gpu.core.views import View, contiguous_strides
from tests.backends.harness import blur, check, displaced, field, noise, padded, skew, voxels

SHAPES = [(4, 7, 37), (9, 20)]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])


def views(shape):
    """Nothing, a flip of the rows, and a turn with a crop."""
    turn = View.rot90(shape, 1, (0, len(shape) - 1))
    inner = View.crop((1,) * len(shape), tuple(size - 2 for size in turn.shape))
    return [[], [View.flip(shape, (len(shape) - 1,))], [turn, inner]]


def boxes(shape):
    """Two that overlap, one that sticks out, and one that misses."""
    rank = len(shape)
    spans = [((1, 2, 3), (3, 6, 19)), ((2, 0, 15), (4, 4, 18)), ((-2, 5, -4), (2, 30, 2)), ((0, 0, 300), (9, 9, 310))]
    return tuple((lows[-rank:], highs[-rank:]) for lows, highs in spans)


def programs(shape):
    full_shape, measure = (2, *shape), Measure()
    stream, rows = noise(full_shape).stream, (2, *shape[:-1], 1)
    knots = Field(Dense((5,), torch.tensor([0.0, 0.4, 0.1, 0.9, 1.0])), 0, (0,) * len(full_shape))
    low, span = Measured(measure, Statistic.MIN), Measured(measure, Statistic.RANGE)
    terms = field((3, *shape[:-1], 1))
    terms.dense.source.div_(4)
    factors = Field(terms.dense, 1, (2, *[0] * (len(shape) - 1), 1))
    return [
        [Pointwise(Code.MIX, 0.5, [20.0, -7.0], d=3.0, field=field(full_shape))],
        [Pointwise(Code.MIX, 1.0, 30.0, field=field(rows))],
        [Pointwise(Code.GAIN, c=3.0, field=terms, factors=factors)],
        [Pointwise(Code.MIX, b=40.0, d=-5.0, stream=stream)],
        [Pointwise(Code.QUADRATURE, 2.0, 30.0, stream=stream)],
        [measure, Pointwise(Code.NOISE, 0.0, Measured(measure, Statistic.STD, [0.5, 2.0]), stream=stream)],
        [measure, Pointwise(Code.CURVE, low, span, 4.0, field=knots)],
    ]


@each_dtype
def test_each_code_through_views(engine, dtype):
    samples = [
        (voxels((2, *shape), dtype), [*program, *later])
        for shape in SHAPES
        for program in programs(shape)
        for later in views(shape)[1:]
    ]
    for sample in [sample for sample in samples if isinstance(sample[1][0], Measure)]:
        check(engine, [sample])  # these share their measure
    check(engine, [sample for sample in samples if not isinstance(sample[1][0], Measure)])


@each_dtype
@pytest.mark.parametrize("outside", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_region_gates_any_code(engine, dtype, outside):
    samples = []
    for shape in [*SHAPES, (7, 305)]:
        region = Region(boxes(shape), outside)
        ops = [Pointwise(Code.MIX, d=[7.0, 9.0], region=region), noise((2, *shape))._replace(region=region)]
        nowhere = Pointwise(Code.SCALE, c=2.0, region=Region((), outside))
        samples += [(voxels((2, *shape), dtype), [*ops, nowhere, *later]) for later in views(shape)]
    check(engine, samples[:-3])
    check(engine, samples[-3:-1])  # rows longer than a kernel takes at once


def test_a_box_in_every_place_of_a_tall_plane(engine):
    """The CPU passes over runs of rows that no box reaches."""
    x = voxels((1, 2, 11, 300))
    regions = [Region((((1, top, 23 * top), (2, top + 2, 23 * top + 40)),)) for top in range(11)]
    check(engine, [(x, [noise(x.shape)._replace(region=region)]) for region in regions])


@pytest.mark.parametrize("outside", [False, True])
def test_boxes_that_start_and_stop_anywhere_in_a_vector(engine, outside):
    """The CPU keeps only the two end vectors of a row that meets one box, and a mask where it meets more."""
    spans = [(0, 1), (0, 16), (3, 9), (15, 17), (16, 48), (5, 70), (31, 33), (69, 70)]
    single = [((row, start), (row + 1, stop)) for row, (start, stop) in enumerate(spans)]
    region = Region((*single, ((6, 52), (9, 60)), ((8, 2), (9, 55))), outside)
    check(engine, [(voxels((2, 10, 70)), [Pointwise(Code.SCALE, c=2.0, d=1.0, region=region)])])


def test_fields_and_regions_follow_a_turn_after_a_filter(engine):
    samples = []
    for shape in SHAPES:
        for sampler in (blur(shape, 2), padded(shape, 1, 2)):
            size = sampler.shape
            mix = Pointwise(Code.MIX, 1.0, 9.0, field=field((2, *size)), region=Region(boxes(size)))
            roll = View.of(size[1:] + size[:1], (*range(1, len(size)), 0), (0,) * len(size), (1,) * len(size))
            samples += [(voxels((2, *shape)), [sampler, mix, *later]) for later in (views(size)[2], [roll])]
    check(engine, samples)


def test_a_field_need_only_cover_its_box(engine):
    shape, lows, highs = SHAPES[0], (1, 2, 3), (3, 6, 30)
    small = field((2, 2, 4, 27))
    first = -sum(low * stride for low, stride in zip(lows, contiguous_strides((2, 4, 27)), strict=True))
    op = Pointwise(Code.MIX, field=small._replace(offset=first), region=Region(((lows, highs),)))
    check(engine, [(voxels((2, *shape)), [op, *later]) for later in views(shape)])


def test_a_fill_drops_nans_and_a_curve_keeps_them(engine):
    x = voxels((2, *SHAPES[0]))
    x[:, :, ::2, ::3] = math.nan
    curve = programs(SHAPES[0])[-1][-1]._replace(a=-100.0, b=200.0)
    check(engine, [(x, [Pointwise(Code.MIX, d=5.0, region=Region(boxes(SHAPES[0])))]), (x, [curve])])


@each_dtype
@pytest.mark.parametrize("linear", [False, True])
def test_displaced_warps(engine, dtype, linear):
    samples = []
    for shape, outputs in [((6, 9, 14), SHAPES[0]), ((12, 17), (5, 150))]:
        for padding, later in zip(Padding, [*views(outputs), []], strict=True):
            warp = skew(shape, outputs, linear, padding, padding)
            samples.append((voxels((2, *shape), dtype), [View.flip(shape, (0,)), displaced(warp, padding), *later]))
        samples.append((voxels((2, *shape), dtype), [warp]))  # beside them in one call
    check(engine, samples)
