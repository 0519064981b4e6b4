"""Data that stays on the device: the cache against `CacheDataset`, and the pool against a slow source."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import monai.data
import monai.transforms as mt
import nibabel as nib
import numpy as np
import torch

from monai_gpu.bench.timing import milliseconds
from monai_gpu.data.continuous import ContinuousDataLoader
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.transforms.device import CopyToDeviced
from monai_gpu.utils.devices import DeviceLike, resolve_device

KEYS = ("image", "label")
SHAPES = ((255, 223, 176), (226, 157, 113))  # of two BTCV scans after resampling
BATCH_SIZE = 2
WORKERS = 2


def device_cache(device: DeviceLike = "cpu", scans: int = 6, rounds: int = 7) -> dict[str, float]:
    """Later epochs of the BTCV chain on int16 scans with uint8 labels, and the memory that each cache takes.

    MONAI's `ThreadDataLoader` reads a `CacheDataset` that holds the windowed scans on ``device``, as its fast recipe
    has it. On the CPU it may also use workers, and the faster way counts. Ours windows the patches instead, so that the
    scans stay whole numbers; its memory includes the locations on the host.
    """
    device = resolve_device(device)
    load = partial(mt.LoadImaged, KEYS, ensure_channel_first=True)
    with tempfile.TemporaryDirectory() as folder:
        files = _write_scans(Path(folder), scans)
        stock_chain = mt.Compose([load(), _window(), mt.EnsureTyped(KEYS, device=device), *_augmentations()])
        cached = monai.data.CacheDataset(files, stock_chain, num_workers=WORKERS, copy_cache=False, progress=False)
        stock = [
            monai.data.ThreadDataLoader(
                cached, batch_size=BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
            )
            for workers in ((0, WORKERS) if device.type == "cpu" else (0,))
        ]
        chain = mt.Compose([load(), CopyToDeviced(KEYS, device), _window(), *_augmentations()])
        dataset = monai.data.Dataset(files, chain)
        with ThreadDataLoader(
            dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=WORKERS, device_cache="8GB"
        ) as ours:
            loaders = [ours, *stock]
            _epoch_seconds(ours, device)  # compiles
            ours.close()
            first, *times = [[_epoch_seconds(loader, device) for loader in loaders] for _ in range(1 + rounds)]
    ours_s, *stock_s = map(statistics.median, zip(*times, strict=True))
    stock_bytes = sum(item[key].nbytes for item in cached._cache for key in KEYS)
    our_bytes = ours.stats.cache_bytes + ours.stats.location_bytes
    return {
        "monai_epoch_ms": 1e3 * min(stock_s),
        "ours_epoch_ms": 1e3 * ours_s,
        "ours_first_epoch_ms": 1e3 * first[0],
        "speedup": min(stock_s) / ours_s,
        "monai_mb": stock_bytes / 1e6,
        "ours_mb": our_bytes / 1e6,
        "locations_mb": ours.stats.location_bytes / 1e6,
        "memory_ratio": our_bytes / stock_bytes,
    }


def continuous(
    device: DeviceLike = "cpu", step: float = 0.02, slowdown: float = 20, steps: int = 100, epochs: int = 3
) -> dict[str, float]:
    """The share of the time after warm-up that the loop waits, with a source ``slowdown`` times slower than training.

    One worker keeps a core busy for ``slowdown * step`` seconds to make a batch's worth of images. The training step
    sleeps for ``step`` seconds, as a loop does that waits for its GPU. The starts of later epochs count as waiting.
    """
    batch_size = 8
    source = partial(_simulate, slowdown * step / batch_size)
    augment = [mt.RandRotated("image", np.pi, prob=1.0), mt.RandFlipd("image", 0.5), mt.RandGaussianNoised("image", 1)]
    options: dict[str, Any] = {"num_workers": 1, "device": device, "device_transform": augment, "progress": False}
    with ContinuousDataLoader(source, batch_size, 16, 64, steps, **options) as loader:
        warm, trained = 0.0, 0.0
        for _ in range(epochs):
            for _ in loader:
                received = time.perf_counter()
                warm = warm or received
                time.sleep(step)
                trained += time.perf_counter() - received
        elapsed = time.perf_counter() - warm
    return {"waiting_percent": 100 * (1 - trained / elapsed), "reuse": loader.stats.reuse}


def _window() -> Callable[..., Any]:
    window: Callable[..., Any] = mt.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True)
    return window


def _augmentations() -> list[Callable[..., Any]]:
    return [
        mt.RandCropByPosNegLabeld(KEYS, "label", (96, 96, 96), num_samples=4, image_key="image"),
        *(mt.RandFlipd(KEYS, 0.1, axis) for axis in range(3)),
        mt.RandRotate90d(KEYS, 0.1),
        mt.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]


def _write_scans(folder: Path, count: int) -> list[dict[str, str]]:
    """Synthetic CT: a noisy body in air, with thirteen round organs."""
    rng = np.random.default_rng(0)
    files = [{key: str(folder / f"{key}{i}.nii.gz") for key in KEYS} for i in range(count)]
    for i, pair in enumerate(files):
        shape = SHAPES[i % len(SHAPES)]
        x, y, z = np.meshgrid(
            *(np.linspace(-1, 1, size, dtype=np.float32) for size in shape), indexing="ij", sparse=True
        )
        label = np.zeros(shape, np.uint8)
        for organ, (a, b, c) in enumerate(rng.uniform(-0.5, 0.5, (13, 3)).tolist(), 1):
            label[(x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 0.04] = organ
        tissue = rng.integers(-200, 100, shape, np.int16) + 10 * label
        image = np.where(x**2 + y**2 < 0.8, tissue, np.int16(-1000))
        for key, voxels in zip(KEYS, (image, label), strict=True):
            nib.save(nib.Nifti1Image(voxels, np.eye(4)), pair[key])
    return files


def _epoch_seconds(loader: Iterable[Any], device: torch.device) -> float:
    return milliseconds(device, deque, loader, 0) / 1e3


def _simulate(seconds: float) -> dict[str, torch.Tensor]:
    image, end = torch.rand(1, 128, 128), time.perf_counter() + seconds
    while time.perf_counter() < end:
        image = (image + image.roll(1, 1).roll(1, 2)) / 2
    return {"image": image}
