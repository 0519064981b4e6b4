"""A result depends neither on the device, nor on the precision that a training loop has set."""

import contextlib
import copy
import warnings

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import monai_gpu
from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced
from monai_gpu.tracing import taps
from monai_gpu.utils.errors import raise_late_errors
from monai_gpu.utils.objects import map_leaves
from tests.data.simulated_cuda import simulated_gpu
from tests.parity.harness import KEYS, assert_same, plain, scan
from tests.parity.table import ROWS

ON_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["cpu", "simulated", ON_CUDA])
def device(request):
    with simulated_gpu() if request.param == "simulated" else contextlib.nullcontext():
        yield "cpu" if request.param == "cpu" else "cuda"


def batcher(device, *steps, keys=KEYS):
    return BatchCompose([CopyToDeviced(keys, device), *steps], backend="torch").set_random_state(0)


def assert_equal(got, want):
    for a, b in [(got[key], want[key]) for key in want] if isinstance(want, dict) else [(got, want)]:
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(plain(a), plain(b), rtol=0, atol=0, equal_nan=True)
        if isinstance(b, MetaTensor):
            assert torch.equal(a.affine, b.affine)


class CoarseProducts(TorchDispatchMode):
    """Hardware that takes up the offer of `set_float32_matmul_precision`."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.split(".")[0] in ("mm", "bmm", "affine_grid_generator") and args[0].dtype is torch.float32:
            args = tree_map_only(torch.Tensor, lambda one: one.bfloat16().float(), args)
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def coarse_products(device):
    torch.set_float32_matmul_precision("high")
    try:
        with CoarseProducts():
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def autocast(device):
    with torch.autocast("cpu", torch.bfloat16), torch.autocast(device, torch.bfloat16):
        yield


RESAMPLINGS = {
    "oblique": lambda: mt.SpatialResampled(KEYS, ("bilinear", "nearest"), dtype=np.float32, dst_keys="onto"),
    "spacing": lambda: mt.Spacingd(KEYS, (1.3, 1.1, 1.7), mode=("bilinear", "nearest"), dtype=np.float32),
    "diagonal": lambda: mt.Spacingd(KEYS, 1.3, diagonal=True, mode=("bilinear", "nearest"), dtype=np.float32),
    "affine": lambda: mt.Affined(KEYS, (0.3, 0.1, 0.2), mode=("bilinear", "nearest")),
    "spline": lambda: mt.RandAffined(KEYS, prob=1, rotate_range=(0.3, 0.2), mode=(3, 0)),
}


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("device", ["cpu", ON_CUDA])
@pytest.mark.parametrize("setting", [autocast, coarse_products])
@pytest.mark.parametrize("name", RESAMPLINGS)
def test_coordinates_keep_their_digits(name, setting, device):
    samples = [scan((31, 40, 27)) | {"onto": np.diag([2.1, 1.7, 2.9, 1]) + 0.01 * np.triu(np.ones(4), 1)}]
    taps.axis_taps.cache_clear()
    with setting(device):
        got = batcher(device, RESAMPLINGS[name]())(samples)
    taps.axis_taps.cache_clear()
    want = batcher(device, RESAMPLINGS[name]())(samples)
    if setting is autocast:
        assert_equal(got, want)
    assert (plain(got["label"]) != plain(want["label"])).sum() <= 2
    torch.testing.assert_close(plain(got["image"]), plain(want["image"]), rtol=0, atol=2e-3)


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_autocast_changes_no_step(row):
    def run(form, rank):
        chain = BatchCompose([row.transform(form, rank)]).set_random_state(0)
        batch = chain(row.samples(form, rank))
        return [batch, chain.inverse(decollate_batch(batch)[-1])] if row.inverse else [batch]

    with torch.autocast("cpu"):
        results = run(row.forms[-1], row.ranks[-1])
    for got, want in zip(results, run(row.forms[-1], row.ranks[-1]), strict=True):
        assert_equal(got, want)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64], ids=str)
def test_a_histogram_shift_of_integers_is_that_of_floats_rounded(dtype):
    image = torch.arange(5, 245).view(1, 12, 20) * (1 if dtype.itemsize < 4 else 1_000_003)
    got = BatchCompose([mt.RandHistogramShift(prob=1)], strict=True).set_random_state(0)([image.to(dtype)])[0]
    want = mt.Compose([mt.RandHistogramShift(prob=1)]).set_random_state(0)(image.double())
    assert got.dtype is dtype
    assert (plain(got).double() - plain(want)).abs().max() <= 0.5 + 1e-6 * image.max()
    assert plain(got).long().aminmax() == image.aminmax()


@pytest.mark.skipif(not issubclass(mt.NormalizeIntensity, mt.InvertibleTransform), reason="it has no inverse")
@pytest.mark.parametrize("options", [{}, {"channel_wise": True}, {"subtrahend": 2.0, "divisor": 3.0}], ids=str)
def test_voxels_that_equal_the_mean_come_back(options, device):
    image = torch.tensor([[0.0, 1, 2, 3], [2, 0, 3, 1], [0, 2, 2, 0]]).expand(2, 3, 4)
    steps = [mt.Rotate90d("image"), mt.NormalizeIntensityd("image", nonzero=True, **options)]
    batch = batcher(device, *steps, keys="image")([{"image": image}, {"image": image.flip(2)}])
    sample = decollate_batch(batch)[1]
    for inverse in mt.Compose(steps).inverse, monai_gpu.Compose(steps).inverse:
        torch.testing.assert_close(plain(inverse(copy.deepcopy(sample))["image"]), image.flip(2))


def labelled(stray=None, dtype=torch.float32):
    samples = [{key: scan((9, 8), seed)["label"].to(dtype) for key in ("organs", "other")} for seed in range(3)]
    if stray is not None:
        samples[1]["organs"][0, 4, 4] = stray
    return samples


CLASS_STEPS = {
    "one_hot": lambda: mt.AsDiscreted("organs", to_onehot=4),
    "vote": lambda: mt.VoteEnsembled(["other", "organs"], "organs", num_classes=4),
}
each_class_step = pytest.mark.parametrize("step", CLASS_STEPS.values(), ids=CLASS_STEPS)
STRAY = "labels (of key 'organs' to be 0 to 3|to be 0 to 3, in key 'organs')"


@each_class_step
@pytest.mark.parametrize("stray", [4, 255, -1, float("nan")])
def test_a_stray_label_from_the_host_is_named_at_once(step, stray, device):
    with pytest.raises(RuntimeError, match=STRAY):
        batcher(device, mt.RandFlipd(["organs", "other"], 0.5), step(), keys=["organs", "other"])(labelled(stray))


@each_class_step
def test_a_stray_label_that_only_the_device_has_is_named_later(step, device):
    def run(stray):
        moved = mt.ShiftIntensityd("organs", 0)
        batch = batcher(device, moved, step(), keys=["organs", "other"])(labelled(stray))
        raise_late_errors(wait=True)
        return batch

    with pytest.raises(RuntimeError, match=STRAY):
        run(255)
    assert torch.equal(plain(run(None)["organs"]), plain(BatchCompose([step()])(labelled())["organs"]))


@pytest.mark.cuda
@each_class_step
def test_a_stray_label_of_one_small_sample_is_named_at_once(step):
    sample = {key: label.cuda() for key, label in labelled(255)[1].items()}
    with pytest.raises(RuntimeError, match=STRAY):
        monai_gpu.Compose([step()])(sample)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16], ids=str)
def test_the_argmax_of_dtypes_that_torch_cannot_compare(dtype, device):
    scores = torch.eye(3).repeat(1, 4).view(3, 3, 4)
    got = batcher(device, mt.AsDiscreted("pred", argmax=True), keys="pred")([{"pred": scores.to(dtype)}])
    assert torch.equal(plain(got["pred"])[0, 0].long(), scores.argmax(0))


@each_class_step
@pytest.mark.parametrize("before", [mt.Identityd("organs"), mt.ShiftIntensityd("organs", 0)], ids=["host", "device"])
def test_good_labels_cost_no_wait(step, before):
    with simulated_gpu() as gpu:
        chain = batcher("cuda", before, step(), keys=["organs", "other"])
        chain(labelled()), chain(labelled())
        assert gpu.host_waits == 0
        raise_late_errors(wait=True)


def test_a_stray_label_that_is_cropped_away_is_no_error(device):
    chain = batcher(device, mt.SpatialCropd("organs", roi_slices=[slice(4)]), CLASS_STEPS["one_hot"](), keys="organs")
    assert plain(chain(labelled(255))["organs"]).sum() == 3 * 4 * 8


@pytest.mark.parametrize("radius", [1, 4])
def test_medians_in_deterministic_mode(radius, device):
    samples = [scan((11, 12))]
    samples[0]["image"][0, 0, 0] = float("nan")
    torch.use_deterministic_algorithms(True)
    try:
        got = batcher(device, mt.MedianSmoothd("image", radius))(samples)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_equal(got, batcher("cpu", mt.MedianSmoothd("image", radius))(samples))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32], ids=str)
@pytest.mark.parametrize(
    "step",
    [mt.GridPatchd("image", (4, 4), num_patches=3), mt.LabelToMaskd("image", [0, 1], True)],
    ids=["grid", "mask"],
)
def test_unsigned_integers(step, dtype, device):
    samples = [{"image": (scan((9, 8))["image"].abs() * 500).long()}]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = batcher(device, step, keys="image")([{"image": samples[0]["image"].to(dtype)}])
    assert torch.equal(plain(got["image"]).long(), plain(BatchCompose([step])(samples)["image"]).long())


DTYPES = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64"


def assert_alike(got, want, name, tied):
    """As the manual promises for MONAI's values, and for half precision to within its last digit."""
    got, want = plain(got), plain(want)
    step = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
    limit = (2 * step + 1e-3) * want.double().nan_to_num(0, 0, 0).abs().max() if want.numel() else 0
    wrong = ~torch.isclose(got.double(), want.double(), rtol=0, atol=float(limit), equal_nan=True)
    assert wrong.sum() <= 1e-3 * wrong.numel(), f"{name}: {int(wrong.sum())} of {wrong.numel()} voxels differ"


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:(?!monai_gpu uses its slower)")
@pytest.mark.parametrize("row", [row for row in ROWS if "device" not in row.arguments], ids=str)
@pytest.mark.parametrize("dtype", DTYPES.split() if torch.cuda.is_available() else [])
def test_every_step_gives_on_cuda_what_it_gives_on_the_cpu(row, dtype):
    form, rank = row.forms[-1], row.ranks[-1]

    def cast(item):
        return item.to(getattr(torch, dtype)) if isinstance(item, torch.Tensor) and item.ndim > 2 else item

    def run(device):
        boundary = CopyToDeviced(KEYS, device) if form == "dict" else CopyToDevice(device)
        chain = BatchCompose([boundary, row.transform(form, rank)]).set_random_state(0)
        return chain(map_leaves(cast, row.samples(form, rank)))

    try:
        want = run("cpu")
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        pytest.skip(f"the step does not take this dtype: {error}")
    assert_same(run("cuda"), want, values=assert_alike)
