"""Recorded functions give MONAI's values, dtypes and metadata, on each class of array."""

import math
import re

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor, set_track_meta

from monai_gpu import BatchCompose, CopyToDeviced
from tests.lambdas.examples import OTHERS, POINTWISE, function_of, merge_classes
from tests.parity.harness import (
    AFFINE,
    KEYS,
    assert_same,
    assert_untouched,
    check_parity,
    independent,
    plain,
    scan,
    stock_batch,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::DeprecationWarning", "ignore:To copy construct"
)
EDGES = [0, 1, 2, 3, 4, 7, 100, 254, 255, 300, -1, -20, 0.1, 0.5, 1.5, 2**24 + 1, 2**31 - 129]
KINDS = {"meta": lambda x: MetaTensor(x, AFFINE.clone()), "plain": torch.clone, "numpy": lambda x: x.numpy().copy()}


def samples_of(dtype, kind="meta", finite=True):
    values = torch.tensor(EDGES + [math.nan, math.inf, -math.inf] * (not finite), dtype=torch.float64)
    image = (values if dtype.is_floating_point else values.long())[torch.arange(60) % len(values)].to(dtype)
    return [{"image": KINDS[kind](one.view(2, 5, 6))} for one in (image, image.flip(0))]


def compare(function, samples, strict, rtol):
    def assert_close(got, want, *_):
        torch.testing.assert_close(plain(got), plain(want), rtol=rtol, atol=0, equal_nan=True)

    step, before = mt.Lambdad("image", function), independent(samples)
    ours = BatchCompose([step], strict=strict)
    try:
        want = stock_batch(step, samples)
    except Exception as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            BatchCompose([step])(samples)
    else:
        assert_same(ours(samples), want, values=assert_close)
    assert_untouched(samples, before)


@pytest.mark.parametrize("source", POINTWISE + OTHERS)
def test_values_at_the_edges(source):
    """Pointwise ops are exact. Floats and labels in MetaTensors must be fused, and the others be right."""
    function, rtol = function_of(source), 0 if source in POINTWISE else 1e-6
    compare(function, samples_of(torch.float32, finite="long" in source or "int32" in source), True, rtol)
    compare(function, samples_of(torch.uint8), True, rtol)
    compare(function, samples_of(torch.int16, "numpy"), False, rtol)


@pytest.mark.slow
@pytest.mark.parametrize("source", POINTWISE + OTHERS)
def test_other_dtypes(source):
    for dtype, kind in ((torch.float64, "numpy"), (torch.int64, "meta"), (torch.bool, "plain"), (torch.half, "meta")):
        compare(function_of(source), samples_of(dtype, kind), False, 1e-3 if dtype is torch.half else 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_function_that_writes_to_its_argument(kind):
    compare(merge_classes, samples_of(torch.uint8, kind), True, 0)


def test_formulas_join_the_pass_of_their_neighbours():
    for source in POINTWISE:
        steps = [mt.RandFlipd("image"), mt.Lambdad("image", function_of(source))]
        passes = BatchCompose(steps).explain(samples_of(torch.float32)).split("Passes")[1]
        assert "one sample at a time" not in passes, source


def test_nothing_is_read_from_the_device():
    samples = samples_of(torch.float32)
    for source in OTHERS:
        step = mt.Lambdad("image", function_of(source))
        got = BatchCompose([CopyToDeviced("image", "meta"), step], strict=True)(samples)["image"]
        assert (got.is_meta, got.shape[1:]) == (True, step(samples[0])["image"].shape), source


@pytest.mark.parametrize("source", ["x[:1]", "x[None][0, :, 1:]", "x * 2 / x.max()", "x / x.shape[1]", "x[[1, 0]] > 3"])
def test_samples_of_unequal_size(source):
    def steps():
        return [mt.RandLambdad("image", function_of(source), prob=prob), mt.CenterSpatialCropd(KEYS, 4)]

    prob = 1.0 if source == "x[:1]" else 0.5
    check_parity(steps, [scan((6 + seed % 3, 7), seed) for seed in range(6)], seeds=(0,))


def test_an_axis_that_only_some_samples_lose():
    samples = [{"image": MetaTensor(torch.rand(1, 4, 5, depth))} for depth in (1, 3, 3, 1)]
    steps = [mt.Lambdad("image", lambda x: x.squeeze(-1)), mt.Lambdad("image", lambda x: x.reshape(-1)[:20])]
    check_parity(lambda: steps, samples, seeds=(0,))


def test_a_gate_that_changes_the_dtype_or_the_channels_of_some_samples():
    def steps():
        return [
            mt.RandLambdad(KEYS, lambda x: x > 1, prob=0.5),
            mt.RandLambdad("image", lambda x: x[1:], prob=0.5),
            mt.Lambdad(KEYS, lambda x: x[:1].float() - 1),
        ]

    check_parity(steps, [scan((6, 7), seed) for seed in range(7)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("track_meta", [True, False])
@pytest.mark.parametrize("tracking", [True, False])
def test_classes_with_and_without_metadata(kind, track_meta, tracking):
    samples = [sample["image"] for sample in samples_of(torch.float32, kind)]
    set_track_meta(tracking)
    try:
        for source in ("x + 1", "np.clip(x, 0, 1)", "x[:1]"):
            steps = [mt.Lambda(function_of(source), track_meta=track_meta)]
            steps += [mt.RandLambda(function_of("x * 2"), 0.5, track_meta=track_meta)] * tracking
            got = BatchCompose(steps, track_meta=tracking).set_random_state(0)(samples)
            want = stock_batch(mt.Compose(steps).set_random_state(0), samples)
            assert_same(got, want if tracking else plain(want))
    finally:
        set_track_meta(True)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("np.clip(5, 0, x)", torch.float32),
        ("torch.as_tensor(np.array(x)) + x", torch.bool),
        ("np.flip(x, 2).copy()", torch.uint16),
        ("np.std(x, 0, keepdims=True)", torch.half),
    ],
)
def test_calls_in_which_numpy_and_torch_differ(source, dtype):
    image = (torch.arange(24) ** 2).view(2, 3, 4).to(dtype).numpy()
    compare(function_of(source), [{"image": image}], False, 0)


@pytest.mark.parametrize("source", ["x[..., 0]", "x.amax(1)", "x[0]"])
def test_geometry_before_and_after_an_axis_is_dropped(source):
    def steps():
        return [
            mt.RandSpatialCropd("image", 5),
            mt.Lambdad("image", function_of(source)),
            mt.RandFlipd("image", 0.5, 0),
        ]

    check_parity(steps, [scan((6, 7, 8), seed) for seed in range(3)], seeds=(0,))


@pytest.mark.parametrize("source", ["x[:2]", "x[[1, 0]]", "x / 2"])
def test_picking_patches_of_a_grid_picks_their_locations(source):
    function, grid = function_of(source), mt.GridPatchd("image", (4, 4))
    samples = [{"image": MetaTensor(torch.rand(2, 8, 8))}]
    for step in mt.Lambdad("image", function), mt.Lambda(lambda d: {"image": function(d["image"])}):
        check_parity(lambda step=step: [grid, step], samples, seeds=(0,), strict=source == "x / 2")


@pytest.mark.parametrize("source", ["x.long() + 1", "x.any().long()[None]", "(x > 1).float() * 3"])
def test_a_class_without_axes(source):
    compare(function_of(source), [{"image": torch.tensor(value)} for value in (2.5, 0.0)], True, 0)
