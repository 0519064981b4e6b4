"""What it costs to get batches out of the workers, and how much of the loading hides behind training."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import monai.data
import nibabel as nib
import numpy as np
from monai.transforms import Compose, LoadImaged, RandFlipd, RandSpatialCropd

from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.transforms.device import CopyToDeviced

KEYS = ("image", "label")
CROP = (64, 64, 24)
VOLUME = (96, 96, 40)
BATCH_SIZE = 4
WORKERS = 2


def transport(batches: int = 60, rounds: int = 3) -> dict[str, float]:
    """Milliseconds per batch of crops of cached NIfTI files, with MONAI's loader and ours on the same dataset.

    ``boundary_ms`` is ours with ``CopyToDeviced`` ending the chain, when samples are collated in the main process.
    """
    with tempfile.TemporaryDirectory() as folder:
        files = _write_files(Path(folder))
        plain, bounded = _dataset(files), _dataset(files, CopyToDeviced(KEYS, "cpu"))
    loaders = {
        "monai_ms": _loader(monai.data.ThreadDataLoader, plain, batches),
        "ours_ms": _loader(ThreadDataLoader, plain, batches),
        "boundary_ms": _loader(ThreadDataLoader, bounded, batches),
    }
    times = [{name: _seconds_per_batch(loader) for name, loader in loaders.items()} for _ in range(rounds)]
    figures = {name: 1e3 * statistics.median(one[name] for one in times) for name in loaders}
    return {
        **figures,
        "speedup": figures["monai_ms"] / figures["ours_ms"],
        "boundary_speedup": figures["monai_ms"] / figures["boundary_ms"],
    }


def overlap(batches: int = 100, rounds: int = 3, workers: int = WORKERS, latency: float = 0.0) -> dict[str, float]:
    """The share of the loading time that is hidden when a training step takes as long as loading a batch.

    The step sleeps, as a loop does that waits for its GPU. ``latency`` adds that many seconds to reading each item,
    as a file server would; without it, loading is bound by the CPU and drifts with the machine's speed.
    """
    with tempfile.TemporaryDirectory() as folder:
        steps = partial(_delay, latency), CopyToDeviced(KEYS, "cpu"), RandFlipd(KEYS, prob=0.5)
        dataset = _dataset(_write_files(Path(folder)), *steps)
    loader = _loader(ThreadDataLoader, dataset, batches, workers)
    _seconds_per_batch(loader)  # compiles
    results = []
    for _ in range(rounds):
        loading = _seconds_per_batch(loader)
        waiting = _seconds_per_batch(loader, step=loading)
        results.append((1 - waiting / loading, loading, waiting))
    hidden, loading, waiting = statistics.median_low(results)
    return {"loading_ms": 1e3 * loading, "waiting_ms": 1e3 * waiting, "hidden": hidden}


def _delay(seconds: float, item: Any) -> Any:
    if seconds:
        time.sleep(seconds)
    return item


def _write_files(folder: Path, count: int = 8) -> list[dict[str, str]]:
    rng = np.random.default_rng(0)
    files = [{key: str(folder / f"{key}{i}.nii") for key in KEYS} for i in range(count)]
    for pair in files:
        nib.save(nib.Nifti1Image(rng.integers(-1000, 1000, VOLUME, dtype=np.int16), np.eye(4)), pair["image"])
        nib.save(nib.Nifti1Image(rng.integers(0, 3, VOLUME, dtype=np.uint8), np.eye(4)), pair["label"])
    return files


def _dataset(files: list[dict[str, str]], *tail: Callable[..., Any]) -> monai.data.CacheDataset:
    chain = Compose([LoadImaged(KEYS, ensure_channel_first=True), RandSpatialCropd(KEYS, CROP), *tail])
    return monai.data.CacheDataset(files, chain, progress=False)


def _loader(cls: Any, dataset: monai.data.CacheDataset, batches: int, workers: int = WORKERS) -> Any:
    order = [i % len(dataset) for i in range(batches * BATCH_SIZE)]
    return cls(dataset, batch_size=BATCH_SIZE, num_workers=workers, sampler=order)


def _seconds_per_batch(loader: Iterable[Any], step: float = 0.0) -> float:
    """Time spent waiting for each batch after the first, which leaves out starting and stopping the workers."""
    waits, asked = [], time.perf_counter()
    for _ in loader:
        waits.append(time.perf_counter() - asked)
        if step:
            time.sleep(step)
        asked = time.perf_counter()
    return statistics.mean(waits[1:])
