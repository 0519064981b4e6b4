"""Whole epochs, from starting the workers until the last batch is on the device."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import monai.data as md
import monai.transforms as mt
import nibabel
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import milliseconds, ratio, take_turns, tracking
from monai_gpu.bench.workloads import KEYS, Workload
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.transforms.device import CopyToDeviced

_CASES = 12
_BATCH_SIZE = 2
_OURS = "monai_gpu.ThreadDataLoader"
_RECIPE = "MONAI's GPU-cache recipe"


def epochs(settings: Settings) -> Table:
    table = Table(f"{_CASES} NIfTI cases in batches of {_BATCH_SIZE}, with {settings.workers} workers and no model")
    for name in ("btcv", "segresnet"):
        workload = workloads.load(name, settings.small)
        with tempfile.TemporaryDirectory() as folder:
            files = _write_files(workload, Path(folder))
            for data, cached in (("cached", True), ("from .nii files", False)):
                loaders = _loaders(workload, files, cached, settings)
                timers = {way: partial(_epoch, loader, way, settings.device) for way, loader in loaders.items()}
                timers[_OURS]()  # compiles
                times = take_turns(timers, settings.rounds or 2, warm_up=0)
                for way, mine in times.items():
                    figures = {"ms": statistics.median(mine), "vs_ours": ratio(mine, times[_OURS])}
                    table.rows.append({"chain": name, "data": data, "loader": way, **figures})
    table.notes.append(
        f"The recipe caches on {settings.device.type}, tracks no metadata, and uses MONAI's ThreadDataLoader without "
        "workers. Filling a cache is not timed."
    )
    return table


def _write_files(workload: Workload, folder: Path) -> list[dict[str, str]]:
    """The workload's inputs as int16 scans and uint8 labels, listed over and over."""
    files = [{key: str(folder / f"{key}{index}.nii") for key in KEYS} for index in range(len(workload.sizes))]
    for names, size in zip(files, workload.sizes, strict=True):
        sample = workloads.pair(size)
        for key, voxels in (("image", (sample["image"] * 1000).short()), ("label", sample["label"])):
            nibabel.save(nibabel.Nifti1Image(voxels[0].numpy(), sample[key].affine.numpy()), names[key])
    return [files[index % len(files)] for index in range(_CASES)]


def _loaders(workload: Workload, files: list[dict[str, str]], cached: bool, settings: Settings) -> dict[str, Any]:
    def dataset(*boundary: Any, **options: Any) -> md.Dataset:
        head = [mt.LoadImaged(KEYS, ensure_channel_first=True), mt.ScaleIntensityRanged("image", 0, 1000, 0, 1)]
        chain = mt.Compose([*head, *boundary, *workload.stock()]).set_random_state(0)
        return md.CacheDataset(files, chain, progress=False, **options) if cached else md.Dataset(files, chain)

    device = settings.device
    options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "num_workers": settings.workers}
    loaders: dict[str, Any] = {
        _OURS: ThreadDataLoader(dataset(CopyToDeviced(KEYS, device)), **options),
        "MONAI's DataLoader": md.DataLoader(dataset(), pin_memory=device.type == "cuda", **options),
    }
    if cached:
        resident = dataset(mt.EnsureTyped(KEYS, device=device, track_meta=False), copy_cache=False)
        loaders[_RECIPE] = md.ThreadDataLoader(resident, batch_size=_BATCH_SIZE, num_workers=0)
    return loaders


def _epoch(loader: Iterable[Any], way: str, device: torch.device) -> float:
    def consume() -> None:
        for batch in loader:
            for key in KEYS:
                batch[key].to(device, non_blocking=True)

    with tracking(way != _RECIPE):
        return milliseconds(device, consume)
