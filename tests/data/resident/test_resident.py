"""Kept items: label crops find their locations once, and the device is neither waited for nor sent voxels again."""

import math

import monai.transforms as mt
import pytest
import torch
from monai.data import Dataset

from monai_gpu import ContinuousDataLoader, CopyToDeviced, ThreadDataLoader
from monai_gpu.data.resident import cache, pool
from monai_gpu.tracing import locations
from monai_gpu.utils import transfer
from tests.data.simulated_cuda import UNORDERED, simulated_gpu
from tests.data.support import KEYS, assert_alike, assert_identical, scanned, seeded


def crop(**kwargs):
    return mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=3, **kwargs)


def loader_of(steps, budget="1MB", device="cpu", items=None, **kwargs):
    dataset = Dataset(items or scanned(2), mt.Compose([CopyToDeviced(KEYS, device), *steps]))
    kwargs = {"backend": "torch", "batch_size": 2} | kwargs
    return ThreadDataLoader(dataset, generator=seeded(), device_cache=budget, **kwargs)


@pytest.fixture
def searches(monkeypatch):
    """For each search through a whole label, whether it was to pack the locations or only to locate them."""
    calls, real = [], locations.locate

    def locate(searches, selections, backend, kept):
        calls.extend("pack" if one else "locate" for one in kept)
        return real(searches, selections, backend, kept)

    monkeypatch.setattr(locations, "locate", locate)
    return calls


def scale():
    return mt.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True)


CHAINS = {
    "plain": [crop()],
    "threshold": [crop(image_key="image", image_threshold=500.5)],
    "uint8": [mt.CastToTyped("label", torch.uint8), crop()],
    "bfloat16": [mt.CastToTyped(KEYS, torch.bfloat16), crop(image_key="image", image_threshold=301)],
    "padded": [mt.SpatialPadd(KEYS, 11), crop(image_key="image")],
    "filled": [mt.SpatialPadd(KEYS, 11, value=300), crop(image_key="image")],
    "scaled": [scale(), mt.SpatialPadd(KEYS, 10), crop(image_key="image")],
    "normalised": [mt.NormalizeIntensityd("image"), crop(image_key="image", image_threshold=1)],
    "resized": [mt.Resized(KEYS, (11, 7, 9), mode=("trilinear", "nearest")), crop(image_key="image")],
    "one_hot": [mt.AsDiscreted("label", to_onehot=3), crop()],
    "classes": [mt.RandCropByLabelClassesd(KEYS, "label", 4, None, 3, 3, "image", max_samples_per_class=5)],
}


@pytest.mark.parametrize("backend", ["torch", pytest.param(None, id="default", marks=pytest.mark.slow)])
@pytest.mark.parametrize("steps", CHAINS.values(), ids=CHAINS)
def test_locations_are_found_once_and_give_the_same_crops(steps, backend, searches, monkeypatch, device):
    monkeypatch.setattr(locations, "_HOST_SLAB", 120)
    steps = [*steps, mt.RandRotated(KEYS, 0.4, prob=0.5, mode=("bilinear", "nearest"))]
    cached = loader_of(steps, "1MB", device, backend=backend)
    batches = [list(cached) for _ in range(3)]
    assert searches == ["pack"] * 2
    assert cached.stats.location_bytes > 0
    plain = loader_of(steps, None, device, backend=backend)
    assert_identical(batches, [list(plain) for _ in range(3)])


def test_merged_geometry_before_the_crop_gives_the_same_crops(searches, device):
    steps = [
        mt.SpatialPadd(KEYS, 10),
        mt.Resized(KEYS, (15, 7, 12), mode=("trilinear", "nearest")),
        crop(image_key="image"),
    ]
    cached = loader_of(steps, "1MB", device, lazy=True)
    batches = [list(cached) for _ in range(2)]
    assert searches == ["pack"] * 2
    plain = loader_of(steps, None, device, lazy=True)
    assert_identical(batches, [list(plain) for _ in range(2)])


@pytest.mark.filterwarnings("ignore:Num foregrounds")
@pytest.mark.parametrize("lazy", [False, True])
def test_other_questions_never_get_an_old_answer(lazy, device):
    crops = [
        crop(image_key="image", image_threshold=900),
        mt.RandCropByPosNegLabeld(KEYS, "image", 4, num_samples=3),
        crop(image_key="label"),
        crop(),
    ]
    moves = [mt.Flipd(KEYS, 0), mt.SpatialPadd(KEYS, 11), mt.SpatialPadd(KEYS, 11, "end"), mt.RandFlipd(KEYS, 0.5)]
    shift = mt.ShiftIntensityd("image", 0)
    steps = [mt.OneOf(moves), shift, mt.OneOf(crops)]
    cached, plain = (loader_of(steps, size, device, sampler=[0] * 8, lazy=lazy) for size in ("1MB", None))
    for epoch in range(4):
        crops[0].cropper.image_threshold, shift.shifter.offset = 900 - 600 * (epoch % 2), 300 * (epoch // 2)
        assert_alike(cached, plain)


def test_locations_are_small(device):
    image, label = torch.randn(1, 64, 64, 64, generator=seeded()), torch.zeros(1, 64, 64, 64)
    label[0, 10:40, 20:30, 5:50] = 1
    loader = loader_of([crop(image_key="image")], "1GB", device, items=[{"image": image, "label": label}])
    list(loader)
    assert 0 < loader.stats.location_bytes < 1.1 * label.numel() / 8  # the worst case: a background of noise


def test_cached_epochs_send_no_voxels_and_read_none_back(monkeypatch):
    """A tensor on the meta device has no values, so reading one back raises."""
    sent, real = [], transfer.upload

    def upload(tensors, device):
        sent.extend(tensor.shape for tensor in tensors if tensor.is_cpu and tensor.ndim > 3)
        return real(tensors, device)

    monkeypatch.setattr(transfer, "upload", upload)
    steps = [mt.SpatialPadd(KEYS, 10), crop(image_key="image"), scale(), mt.RandRotated(KEYS, 0.4, prob=1.0)]
    list(loader := loader_of(steps, device="meta"))
    assert sent.count((1, 9, 8, 7)) >= 4
    sent.clear()
    (batch,) = loader
    assert sent == []
    assert batch["image"].is_meta
    list(plain := loader_of(steps, None))
    assert_identical(batch["image"].affine, next(iter(plain))["image"].affine)


def cached_on_gpu():
    steps = [scale(), crop(image_key="image"), mt.RandFlipd(KEYS, 0.5)]
    plain = loader_of(steps, None, items=scanned(4))
    expected = [[(2 * batch["image"]).tolist() for batch in plain] for _ in range(2)]
    with simulated_gpu() as gpu, gpu.stream(torch.cuda.Stream()):
        with loader_of(steps, device="cuda", items=scanned(4)) as loader:
            outputs = [[2 * batch["image"] for batch in loader]]
            before = gpu.host_waits
            outputs.append([2 * batch["image"] for batch in loader])
            waits = gpu.host_waits - before
            assert loader.stats.cache_bytes == 1_000_000  # one block
        assert [[one.tolist() for one in epoch] for epoch in outputs] == expected
    return gpu, waits


def pooled_on_gpu():
    def make():
        return torch.ones(1, 4, 4), 3

    with simulated_gpu() as gpu, gpu.stream(torch.cuda.Stream()):
        options = {"device": "cuda", "device_transform": mt.ShiftIntensity(1), "backend": "torch", "progress": False}
        with ContinuousDataLoader(make, 2, 2, 3, 12, max_uses=2, **options) as loader:
            outputs = [images * labels[0] for images, labels in loader]
        waits = gpu.host_waits
        assert all(output.is_cuda for output in outputs)
        assert {math.prod(output.shape) * 6.0 for output in outputs} == {output.sum().item() for output in outputs}
    return gpu, waits


@pytest.mark.parametrize("scenario", [cached_on_gpu, pooled_on_gpu])
def test_no_race_and_no_wait_on_the_host(scenario):
    gpu, waits = scenario()
    assert gpu.races == set()
    assert len(gpu.streams_used) == 2
    assert waits == 0


@pytest.mark.parametrize(("scenario", "module"), [(cached_on_gpu, cache), (pooled_on_gpu, pool)])
def test_items_copied_on_another_stream_would_race(scenario, module, monkeypatch):
    real = module.Resident

    def stray(*arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            return real(*arguments)

    monkeypatch.setattr(module, "Resident", stray)
    assert UNORDERED in scenario()[0].races
