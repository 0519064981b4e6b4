"""Activations and AsDiscrete give MONAI's classes, also at ties and NaNs, and wherever the argmax has moved to."""

import math

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose, CopyToDevice
from monai_gpu.core import executor
from tests.backends.engines import ENGINES, TRITON, TRITON_PARAM
from tests.parity.harness import assert_same, assert_untouched, independent, plain, stock_batch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
ARGMAX = mt.AsDiscrete(argmax=True)
SOFTMAX, SIGMOID = mt.Activations(softmax=True), mt.Activations(sigmoid=True)


def hard_scores(shape, dtype=torch.float32, seed=0):
    """Few values, so many ties. Some are NaN or infinite, and some saturate a sigmoid."""
    values = torch.tensor([-1, 0, 0, 1e-9, 1, 1, 2, 20, 30, math.nan, math.inf, -math.inf])
    values = values if dtype.is_floating_point else values[1:9]
    return MetaTensor(
        values[torch.randint(len(values), shape, generator=torch.Generator().manual_seed(seed))].to(dtype)
    )


def assert_exact(steps, samples, **options):
    before, want = independent(samples), stock_batch(mt.Compose(steps), samples)
    got = BatchCompose(steps, strict=True, **options)(samples)
    assert_same(got, want)
    torch.testing.assert_close(plain(got), plain(want), rtol=0, atol=0, equal_nan=True)
    assert_untouched(samples, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int16], ids=str)
@pytest.mark.parametrize("first", [[], [SOFTMAX], [SIGMOID]], ids=["raw", "softmax", "sigmoid"])
def test_ties_and_nans(first, dtype):
    for shape in (3, 7, 9, 5), (4, 3, 5), (300, 9, 8), (2, 257, 255), (2, 1, 65537):
        assert_exact([*first, ARGMAX], [hard_scores(shape, dtype, seed) for seed in (0, 1)])


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((5,), SOFTMAX),
        ((5,), mt.AsDiscrete(argmax=True, to_onehot=5)),
        ((5,), mt.AsDiscrete(argmax=True, keepdim=False)),
        ((5,), mt.AsDiscrete(threshold=0.5)),
        ((), mt.AsDiscrete(threshold=1)),
        ((3, 8), mt.AsDiscrete(argmax=True, dim=1)),
        ((3, 8, 9), mt.AsDiscrete(argmax=True, keepdim=False, dtype=torch.long)),
        ((3, 8, 9, 4), mt.AsDiscrete(argmax=True, keepdim=False, dtype=torch.uint8)),
        ((3, 8, 9, 4), mt.AsDiscrete(argmax=True, to_onehot=4, dim=-1)),
        ((2, 3, 8, 9, 4), mt.AsDiscrete(argmax=True, to_onehot=3, dim=1, dtype=torch.bool)),
        ((2, 3, 8, 9, 4), mt.Activations(softmax=True, dim=1)),
        ((3, 8, 9), mt.AsDiscrete(argmax=True, threshold=1, dtype=None)),
        ((3, 8, 9), mt.Activations(sigmoid=True, softmax=True, other=torch.tanh)),
    ],
)
def test_any_shape_and_axis(shape, step):
    assert_exact([step], [hard_scores(shape, seed=seed) for seed in range(3)])


def test_class_numbers_become_vectors():
    steps, samples = [mt.AsDiscreted("grade", to_onehot=4)], [{"grade": grade} for grade in (2, 0, 3)]
    assert_same(BatchCompose(steps, strict=True)(samples), stock_batch(mt.Compose(steps), samples))


def test_a_function_of_the_user_is_given_what_monai_gives_it():
    steps, samples = [mt.Activations(other=lambda x: x[:1] - x.mean())], [torch.rand(3, 4, 5)]
    assert_same(BatchCompose(steps)(samples), stock_batch(mt.Compose(steps), samples))


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (mt.Activationsd("x", sigmoid=True, softmax=True), "Incompatible"),
        (mt.AsDiscreted("x", to_onehot=3), "channel with length"),
        (mt.AsDiscreted("x", argmax=True, dim=4), "out of range"),
        (mt.AsDiscreted("x", rounding="floor"), "Unsupported option"),
    ],
)
def test_errors_are_monais(step, error):
    with pytest.raises((ValueError, AssertionError, IndexError), match=error):
        BatchCompose([step])([{"x": torch.rand(3, 4, 5)}])


def test_copies_after_the_argmax_give_the_same_classes():
    steps = [
        mt.SpatialCrop(roi_start=(1, 0, 2), roi_end=(8, 9, 9)),
        mt.SpatialPad((12, 9, 11), value=3.0),
        SOFTMAX,
        mt.Rotate90(),
        mt.Resize((15, 20, 17), mode="nearest"),
        SIGMOID,
        ARGMAX,
    ]
    assert_exact(steps, [hard_scores((4, 9, 10, 11), seed=seed) for seed in (0, 1)])


def smooth_scores(size, seed):
    return MetaTensor(torch.randn(5, *size, generator=torch.Generator().manual_seed(seed)))


BLENDS = {
    "resize": lambda rank: [mt.Resize((31, 26, 170)[-rank:], mode="linear")],
    "shrink": lambda rank: [mt.Flip(0), mt.Resize((5, 7, 4)[-rank:], mode="linear"), mt.SpatialPad(9)],
    "padded": lambda rank: [mt.SpatialPad(16), mt.Rotate90(), mt.Resize((21,) * rank, mode="linear"), SOFTMAX],
    "cropped": lambda rank: [SOFTMAX, mt.Resize((25,) * rank, mode="linear"), mt.CenterSpatialCrop(14), mt.Flip()],
    "area": lambda rank: [mt.Resize((7,) * rank), mt.ShiftIntensity(1.0), SIGMOID],
    "gated": lambda rank: [mt.RandRotate(1.0, prob=0.5), mt.RandFlip(0.5), mt.RandZoom(0.5, mode="bilinear"), SOFTMAX],
}


# Triton's interpreter is slow, so it is given the small images of one filter and one warp.
CASES = [pytest.param(name, one.values[0], id=f"{name}-{one.id}") for name in BLENDS for one in ENGINES[:2]]
CASES += [pytest.param(name, TRITON, marks=[*TRITON_PARAM.marks, pytest.mark.slow]) for name in ("padded", "gated")]


@pytest.mark.parametrize(("name", "engine"), CASES)
def test_an_interpolation_runs_inside_the_argmax(name, engine, monkeypatch):
    monkeypatch.setattr(executor, "CONTEST_VOXELS", 1000)
    for size in [(13, 12), (9, 11, 10)][: 1 if engine is TRITON else 2]:
        samples = [smooth_scores(size, seed) for seed in range(3)]
        scores = stock_batch(mt.Compose(BLENDS[name](len(size))).set_random_state(1), samples)
        steps = [*BLENDS[name](len(size)), ARGMAX]
        ours = BatchCompose(steps, strict=True, backend=engine.name).set_random_state(1)
        got = ours([sample.to(engine.device) for sample in samples])
        # Of two blends that are equal but for rounding either may win, which few are.
        picked, (best, classes) = plain(scores).gather(1, plain(got).long()), plain(scores).max(1, keepdim=True)
        torch.testing.assert_close(picked, best, rtol=0, atol=2e-6)
        assert (plain(got) != classes).double().mean() < 1e-5
        assert_same(got, scores[:, :1], values=lambda *_: None)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("last", [[], [SOFTMAX], [SIGMOID]], ids=["raw", "softmax", "sigmoid"])
def test_nans_spread_through_an_interpolation_as_in_monai(last, backend, monkeypatch):
    monkeypatch.setattr(executor, "CONTEST_VOXELS", 1)
    scores = smooth_scores((9, 11, 10), 0)
    scores[2, 4, 5, 5], scores[3, 3:5, 5, 4:7], scores[4, 6, 2, 2], scores[1, 2, 8, 7] = (
        math.nan,
        math.nan,
        math.inf,
        -math.inf,
    )
    scores[3, 0, 0, 0] = math.nan  # where padding points
    steps = [mt.SpatialPad(16), mt.Resize((32, 32, 32), mode="trilinear"), *last, ARGMAX]
    assert_exact(steps, [scores], backend=backend)


@pytest.mark.parametrize("name", BLENDS)
def test_nothing_is_read_from_the_device(name, monkeypatch):
    monkeypatch.setattr(executor, "CONTEST_VOXELS", 3000)
    samples = [smooth_scores((9, 11, 10), seed) for seed in range(3)]
    want = BatchCompose([*BLENDS[name](3), ARGMAX])(samples)
    got = BatchCompose([CopyToDevice("meta"), *BLENDS[name](3), ARGMAX], strict=True)(samples)
    assert (got.device.type, got.shape, got.dtype) == ("meta", want.shape, want.dtype)
