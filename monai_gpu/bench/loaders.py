"""Loaders at work: whole epochs, slow steps of the user's, and how long a loop waits."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import monai.data as md
import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, MB, OURS, STOCK, Bench, Contender, Row, Table, timed, tracking
from monai_gpu.checks.synthetic import KEYS, MODES, Files, pair, write_scan
from monai_gpu.data.continuous import ContinuousDataLoader
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.transforms.device import CopyToDeviced

_CASES, _ITEMS, _BATCH_SIZE = 12, 24, 2
_RESIDENT, _RECIPE = "monai_gpu, device_cache", "MONAI's GPU-cache recipe"
_VOLUME, _CROP, _CROPS, _WORKERS = (96, 96, 40), (64, 64, 24), 4, 2


def _epoch(loader: Iterable[Any], device: torch.device, metadata: bool = True) -> None:
    with tracking(metadata):
        for batch in loader:
            for key in KEYS:
                batch[key].to(device, non_blocking=True)


def both_loaders(dataset: md.Dataset, workers: int, device: torch.device, **options: Any) -> dict[str, Contender]:
    """An epoch of ours and one of MONAI's."""
    options = {"batch_size": _BATCH_SIZE} | options
    ours = DataLoader(dataset, workers, device=device, **options)
    stock = md.DataLoader(dataset, workers, pin_memory=device.type == "cuda", **options)
    return {OURS: timed(device, _epoch, ours, device), STOCK: timed(device, _epoch, stock, device)}


def _write_mri(folder: str, size: Sequence[int]) -> Files:
    """As int16, from 0 to 1000."""
    image, label = pair(size).values()
    scan = (1000 * image[0]).short().numpy(), label[0].numpy(), image.affine.numpy()
    return write_scan(folder, f"{'x'.join(map(str, size))}.nii", scan)


def epochs(bench: Bench) -> Table:
    table = Table(f"epochs of {_CASES} NIfTI cases in batches of {_BATCH_SIZE}, with {bench.workers} workers")
    for name in ("btcv", "segresnet"):
        with tempfile.TemporaryDirectory() as folder:
            table.rows += _epochs(bench, name, folder)
    table.notes += [
        f"The recipe caches on {bench.device.type}, tracks no metadata, and uses MONAI's ThreadDataLoader without "
        "workers. Filling a cache is not timed.",
        "With device_cache, the boundary comes before the window, so the scans stay whole numbers. Its memory includes "
        "the foreground locations on the host.",
    ]
    return table


def _epochs(bench: Bench, name: str, folder: str) -> list[Row]:
    workload, device = workloads.load(name, bench.small), bench.device
    files = [_write_mri(folder, size) for size in workload.sizes] * (_CASES // len(workload.sizes))
    load, window = mt.LoadImaged(KEYS, ensure_channel_first=True), mt.ScaleIntensityRanged("image", 0, 1000, 0, 1)

    def chain(*head: Any) -> mt.Compose:
        return mt.Compose([load, *head, *workload.stock()]).set_random_state(0)

    both = partial(both_loaders, workers=bench.workers, device=device)
    rows = bench.compare(both(md.Dataset(files, chain(window))), 2, chain=name, data=".nii files")
    cached = md.CacheDataset(files, chain(window), progress=False)
    to_device = mt.EnsureTyped(KEYS, device=device, track_meta=False)
    on_device = md.CacheDataset(files, chain(window, to_device), progress=False, copy_cache=False)
    recipe = md.ThreadDataLoader(on_device, batch_size=_BATCH_SIZE)
    narrow = md.Dataset(files, chain(CopyToDeviced(KEYS, device), window))
    with DataLoader(narrow, bench.workers, batch_size=_BATCH_SIZE, device_cache="8GB") as own:
        _epoch(own, device)  # fills its cache
        more = {_RESIDENT: timed(device, _epoch, own, device), _RECIPE: timed(device, _epoch, recipe, device, False)}
        found = bench.compare(both(cached) | more, 2, chain=name, data="cached")
    sizes = {_RESIDENT: own.stats.cache_bytes + own.stats.location_bytes}
    stock_size = sum(item[key].nbytes for item in cached._cache for key in KEYS)
    return rows + [row | {"cache_mb": sizes.get(row["contender"], stock_size) / MB} for row in found]


def _in_python(image: Any) -> Any:
    return image - statistics.fmean(abs(value) ** 0.5 for value in image.flatten().tolist())


def _in_scipy(image: Any) -> Any:
    from scipy import ndimage

    return torch.from_numpy(ndimage.median_filter(np.asarray(image), (1, 3, 3, 3)))


def placement(bench: Bench) -> Table:
    size, device = 16 if bench.small else 64, bench.device
    table = Table(f"epochs of {_ITEMS} volumes of {size}^3 in batches of {_BATCH_SIZE}, with {bench.workers} workers")
    slow_steps = {"Python": _in_python} | ({"SciPy": _in_scipy} if find_spec("scipy") else {})
    for code, (place, index) in itertools.product(slow_steps, {"start": 0, "middle": 2, "end": 4}.items()):
        steps: list[Any] = [
            mt.RandSpatialCropd(KEYS, size * 4 // 5),
            mt.RandFlipd(KEYS, 0.5, 0),
            mt.RandRotated(KEYS, 0.3, prob=0.5, mode=MODES),
            mt.RandShiftIntensityd("image", 0.1, prob=0.5),
        ]
        steps.insert(index, mt.Lambdad("image", slow_steps[code]))
        dataset = md.Dataset([pair((size,) * 3)] * _ITEMS, steps)
        table.rows += bench.compare(both_loaders(dataset, bench.workers, device), 3, slow_step=code, at=place)
    tiny = md.Dataset([pair((32, 32))] * _ITEMS * 10, mt.RandShiftIntensityd("image", 0.1, prob=0.5))
    table.rows += bench.compare(both_loaders(tiny, 0, device), 3, slow_step="none", at=None)
    table.notes.append(f"The last case is our worst: {len(tiny)} images of 32^2, one cheap step and no workers.")
    return table


def _waiting(batches: Iterable[Any], step: float = 0.0) -> float:
    """The ms of waiting for each batch after the first, between steps that sleep, as if they waited for a GPU."""
    waits, asked = [], time.perf_counter()
    for _ in batches:
        waits.append(time.perf_counter() - asked)
        time.sleep(step)
        asked = time.perf_counter()
    return 1e3 * statistics.mean(waits[1:])


def overlap(bench: Bench) -> Table:
    table = Table(f"the share of {_WORKERS} workers' loading that hides behind an equally long step, on the CPU")
    load, crop = mt.LoadImaged(KEYS, ensure_channel_first=True), mt.RandSpatialCropd(KEYS, _CROP)
    order = [0] * _CROPS * (6 if bench.small else 100)
    for latency in 0, 20:
        chain: list[Any] = [load, crop, partial(_delay, latency / 1e3), mt.RandFlipd(KEYS, prob=0.5)]
        with tempfile.TemporaryDirectory() as folder:
            dataset = md.CacheDataset([_write_mri(folder, _VOLUME)], chain, progress=False)
        loader = DataLoader(dataset, _WORKERS, batch_size=_CROPS, sampler=order, device=CPU)
        table.rows += bench.compare({OURS: partial(_hidden, loader)}, 3, read_latency_ms=latency)
    return table


def _delay(seconds: float, item: Any) -> Any:
    time.sleep(seconds)  # as a file server would
    return item


def _hidden(loader: Iterable[Any]) -> Row:
    loading = _waiting(loader)
    waiting = _waiting(loader, loading / 1e3)
    return {"loading_ms": loading, "waiting_ms": waiting, "hidden_percent": 100 * (1 - waiting / loading)}


def continuous(bench: Bench) -> Table:
    step, slowdown, batch_size = 0.02, 20, 8
    augment = [mt.RandRotated("image", np.pi, prob=1.0), mt.RandFlipd("image", 0.5), mt.RandGaussianNoised("image", 1)]
    options: dict[str, Any] = {"num_workers": 1, "device": bench.device, "device_transform": augment, "progress": False}
    source = partial(_simulate, slowdown * step / batch_size)
    with ContinuousDataLoader(source, batch_size, 16, 64, 10 if bench.small else 100, **options) as loader:
        wait = _waiting(itertools.chain.from_iterable([loader] * (bench.rounds or 3)), step)
    row = {"waiting_percent": 100 * wait / (wait + 1e3 * step), "reuse": loader.stats.reuse}
    return Table(f"ContinuousDataLoader on a source that is {slowdown} times slower than the training step", [row])


def _simulate(seconds: float) -> dict[str, torch.Tensor]:
    image, end = torch.rand(1, 128, 128), time.perf_counter() + seconds
    while time.perf_counter() < end:
        image = (image + image.roll(1, 1).roll(1, 2)) / 2
    return {"image": image}
