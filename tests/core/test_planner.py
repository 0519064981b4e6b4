"""Views and plans: fusing, narrowing and merging must give what the ops give one at a time."""

import itertools

import numpy as np
import pytest
import torch

from monai_gpu.core.merging import merge_geometry
from monai_gpu.core.ops import (
    Apply,
    Cast,
    Code,
    Filter,
    Measure,
    Measured,
    Padding,
    Pointwise,
    Statistic,
    Warp,
    is_lossless,
)
from monai_gpu.core.planner import plan
from monai_gpu.core.rows import Entry
from monai_gpu.core.stages import Application, Pass, Reduction
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from tests.backends import oracle
from tests.backends.engines import ENGINES, TORCH
from tests.backends.harness import DTYPES, assert_close, blur, noise, padded, plan_for, run, run_stages, skew, voxels

SHAPE = (4, 5, 6)
SCALE = Pointwise(Code.SCALE, 1.0, 2.0)
NEAREST, LINEAR = (skew(SHAPE, SHAPE, linear, Padding.ZEROS) for linear in (False, True))
FLIP = View.flip(SHAPE, (0,))


def random_view(rng, shape):
    axes = tuple(rng.permutation(len(shape)).tolist())
    sizes = [int(rng.integers((shape[axis] + 1) // 2, shape[axis] + 1)) for axis in axes]
    lows = [int(rng.integers(shape[axis] - size + 1)) for axis, size in zip(axes, sizes, strict=True)]
    steps = rng.choice([-1, 1], len(shape)).tolist()
    starts = [low if step > 0 else low + size - 1 for low, size, step in zip(lows, sizes, steps, strict=True)]
    return View.of(tuple(sizes), axes, tuple(starts), tuple(steps))


def random_sample(seed):
    """A tensor and its ops. No op rounds once values are inexact, where the last bit could move a result by 1."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(3, 12, rng.integers(2, 4)).tolist())
    dtypes = [torch.uint8, torch.int16, torch.int64, torch.float16, torch.float32, torch.float64]
    x = voxels((2, *shape), dtypes[rng.integers(len(dtypes))], seed)
    ops, exact = [], True
    for kind in rng.choice(["view"] * 3 + ["nearest", "linear", "pad", "blur", "cast", "clamp", "measure", "noise"], 6):
        if kind == "view":
            ops.append(random_view(rng, shape))
        elif kind in ("nearest", "linear"):
            outputs = tuple(rng.integers(3, 9, len(shape)).tolist())
            inputs = tuple(max(1, size // int(rng.integers(1, 4))) for size in shape)  # some read only a corner
            ops.append(skew(inputs, outputs, kind == "linear", Padding(rng.integers(4)), seed))
        elif kind == "pad":
            ops.append(padded(shape, int(rng.integers(3)), 2, fill=float(rng.integers(3))))
        elif kind == "blur":
            ops.append(blur(shape, int(rng.choice([2, 6])), seed))
        elif kind == "cast":
            ops.append(Cast(dtypes[rng.integers(0 if exact else 4, len(dtypes))]))
        elif kind == "clamp":
            ops.append(Pointwise(Code.CLAMP, [-20.5, 3.0], 70.25))
        elif kind == "measure":
            ops.append(Measure(channel_wise=bool(rng.integers(2))))
            ops.append(Pointwise(Code.SCALE, Measured(ops[-1], Statistic.MEAN, 0.5)))
        else:
            ops += [noise((2, *shape)), Apply(lambda data: data.float().cumsum(1), (2, *shape), torch.float32)][
                : rng.integers(1, 3)
            ]
        exact &= kind not in ("linear", "blur", "measure", "noise")
        shape = getattr(ops[-1], "shape", shape)
    return x, ops


@pytest.mark.parametrize("plane", list(itertools.permutations(range(3), 2)))
def test_flips_and_turns_are_torch_s(plane):
    x, dims = voxels((2, *SHAPE)), [axis + 1 for axis in plane]
    assert torch.equal(oracle.apply([View.flip(SHAPE, plane)], x), x.flip(dims))
    for k in range(-1, 5):
        assert torch.equal(oracle.apply([View.rot90(SHAPE, k, plane)], x), x.rot90(k, dims))


def test_views_compose_split_and_locate():
    rng, x = np.random.default_rng(0), voxels((1, 7, 8, 9))
    for _ in range(50):
        first = random_view(rng, x.shape[1:])
        second = random_view(rng, first.shape)
        both, expected = first.then(second), oracle.apply([first, second], x)
        assert torch.equal(oracle.apply([both], x), expected)
        assert np.array_equal(both.matrix, first.matrix @ second.matrix)

        crop, turn = both.split()
        assert np.array_equal(crop.matrix, View.crop(crop.starts, crop.shape).matrix)
        assert sorted(turn.shape) == sorted(crop.shape)
        assert torch.equal(oracle.apply([crop, turn], x), expected)

        *strides, offset = both.walk(np.array(x.stride()[1:]))
        indices = np.indices(both.shape)
        assert torch.equal(x.flatten()[offset + np.tensordot(strides, indices, 1)], expected[0])
        sources = np.tensordot(both.matrix[:3], [*indices, np.ones(both.shape)], 1).astype(int)
        assert np.array_equal(x.numpy()[0][tuple(sources)], expected[0].numpy())


def test_is_lossless_agrees_with_casting_there_and_back():
    for source, target in itertools.product(DTYPES, DTYPES):
        if source is torch.bool:
            x = torch.tensor([False, True])
        elif source.is_floating_point:
            x = torch.tensor([1 + torch.finfo(source).eps, torch.finfo(source).max], dtype=source)
        else:
            x = torch.tensor([torch.iinfo(source).min, torch.iinfo(source).max], dtype=source)
        assert is_lossless(source, target) == (x.to(target).tolist() == x.tolist()), (source, target)


@pytest.mark.parametrize(
    ("ops", "dtype", "stages"),
    [
        ([], torch.uint8, [Pass]),
        ([FLIP, LINEAR, FLIP, SCALE, FLIP, SCALE, Cast(torch.float16)], torch.int16, [Pass]),
        ([Cast(torch.float32), blur(SHAPE, 3), FLIP, SCALE], torch.int64, [Pass]),
        ([FLIP, Measure(), SCALE], torch.uint8, [Reduction, Pass]),
        ([SCALE, Measure(), SCALE], torch.float32, [Pass, Reduction, Pass]),
        ([SCALE, NEAREST], torch.float32, [Pass, Pass]),
        ([NEAREST, LINEAR], torch.float32, [Pass, Pass]),
        ([Cast(torch.uint8), SCALE], torch.float32, [Pass, Pass]),
        ([Cast(torch.float16), Cast(torch.float32)], torch.float32, [Pass, Pass]),
        ([Apply(torch.neg, (2, *SHAPE), torch.float32), SCALE], torch.float32, [Application, Pass]),
    ],
)
def test_what_shares_a_pass(ops, dtype, stages):
    planned = plan_for(torch.empty(2, *SHAPE, dtype=dtype), ops)
    assert [type(stage) for stage in planned] == stages
    assert {id(entry.op) for stage in planned for entry in stage.entries} == set(map(id, ops))


def test_ops_of_one_outline_get_their_own_sizes_and_numbers():
    for seed, shape in enumerate([SHAPE, (6, 3, 5), SHAPE]):
        x, measure = voxels((2, *shape), seed=seed), Measure()
        scale = Pointwise(Code.SCALE, Measured(measure, Statistic.MEAN, 1.0 + seed), d=float(seed))
        ops = [View.flip(shape, (seed,)), measure, skew(shape, (4, 4, 4), True, Padding(seed), seed), scale]
        assert_close(run(TORCH, [(x, ops)])[0], oracle.apply(ops, x))
        assert_close(narrowed(x, ops)[1], oracle.apply(ops, x))


def check_random_chains(engine, seeds):
    samples = [random_sample(seed) for seed in seeds]
    for seed, found, (x, ops) in zip(seeds, run(engine, samples), samples, strict=True):
        assert_close(found, oracle.apply(ops, x), f"seed {seed}")


def test_a_plan_equals_its_ops_one_at_a_time():
    check_random_chains(TORCH, range(150))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_plan_equals_its_ops_on_every_backend(engine):
    check_random_chains(engine, range(150, 300))


def narrowed(x, ops, engine=TORCH):
    """The box that would be copied from another device, and the result from that box alone."""
    upload, *stages = plan([Entry(op, 1) for op in (Tensors.of([x]), *ops)], 1, torch.device("meta"))
    crop = upload.box.for_rows(0)
    return crop, run_stages(engine, [oracle.apply([crop], x)], [stages])[0]


def test_a_narrowed_plan_gives_the_same_from_less():
    smaller = 0
    for seed in range(300, 450):
        x, ops = random_sample(seed)
        crop, found = narrowed(x, ops)
        assert_close(found, oracle.apply(ops, x), f"seed {seed}")
        smaller += crop.shape != x.shape[1:]
    assert smaller > 30


@pytest.mark.parametrize("padding", Padding)
def test_narrowing_a_warp_keeps_its_ties(padding):
    x = voxels((1, 32, 32))
    for start in (-2.5, 10.5, 11.5, 28.5):
        ops = [Warp((4, 6), np.array([[1, 0, 7.5], [0, 1, start], [0, 0, 1]]), False, padding)]
        crop, found = narrowed(x, ops)
        assert crop.shape[0] <= 9
        assert torch.equal(found, run(TORCH, [(x, ops)])[0])


def test_narrowing_a_filter_reads_only_its_taps_and_an_apply_reads_all():
    x, shape = voxels((1, 30, 30)), (30, 30)
    ops = [blur(shape, 5), View.crop((10, 0), (4, 3))]
    crop, found = narrowed(x, ops)
    assert crop.starts.tolist() == [8, 0]
    assert crop.shape <= (8, 5)
    assert_close(found, oracle.apply(ops, x))
    assert narrowed(x, [Apply(torch.neg, x.shape, x.dtype), ops[1]])[0].shape == shape


def shifted(offset, linear=True, padding=Padding.BORDER, shape=(8, 9)):
    return Warp(shape, np.array([[1, 0, 0], [0, 1, offset], [0, 0, 1]]), linear, padding)


def test_merged_warps_interpolate_once_and_read_past_a_crop():
    x = voxels((1, 8, 20))
    ops = [View.crop((0, 4), (8, 9)), shifted(0.25), Cast(torch.float64), shifted(1.75), View.flip((8, 9), (0,))]
    merged = merge_geometry(ops)
    assert [type(op) for op in merged] == [Warp, Cast]
    assert_close(oracle.apply(merged, x), x[:, :, 6:15].flip(1).double())


def test_a_merged_warp_never_blends_labels_and_pads_as_the_last_part():
    (merged,) = merge_geometry([shifted(0.25, linear=False), shifted(0.5, padding=Padding.MIRROR)])
    assert (merged.linear, merged.padding) == (False, Padding.MIRROR)
    pad = Filter(padded((8, 9), 0, 0).taps, as_warp=shifted(-2, linear=False, padding=Padding.ZEROS))
    (merged,) = merge_geometry([shifted(0.5), pad])
    assert (merged.linear, merged.padding) == (True, Padding.ZEROS)


@pytest.mark.parametrize(
    "ops",
    [[FLIP, FLIP], [LINEAR, FLIP], [LINEAR, SCALE, NEAREST], [LINEAR, Measure(), NEAREST], [LINEAR, blur(SHAPE, 3)]],
    ids=["views", "one warp", "pointwise between", "measure between", "smoothing"],
)
def test_what_is_not_merged(ops):
    assert [id(op) for op in merge_geometry(ops)] == [id(op) for op in ops]
