"""Loaders at work: whole epochs, slow steps of the user's, how long a loop waits, and real training steps."""

from __future__ import annotations

import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import monai.data as md
import monai.transforms as mt
import numpy as np
import torch
from monai.networks import nets

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, MB, OURS, STOCK, Bench, Contender, Row, Table, timed, tracking
from monai_gpu.checks.machine import usable_cores
from monai_gpu.checks.synthetic import KEYS, MODES, Files, pair, write_scan
from monai_gpu.data.continuous import ContinuousDataLoader
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.transforms.device import CopyToDeviced
from monai_gpu.utils.devices import synchronize

_CASES, _ITEMS, _BATCH_SIZE = 12, 24, 2
_RESIDENT, _RECIPE = "monai_gpu, device_cache", "MONAI's GPU-cache recipe"
_VOLUME, _CROP, _CROPS, _WORKERS = (96, 96, 40), (64, 64, 24), 4, 2
_SECONDS = 3.0  # of one timing
_SPARE_CORES = 2  # that MONAI's workers leave to the loop and to the thread that pins memory
_CACHED, _GPU_CACHE = "ours, CacheDataset", "MONAI, GPU cache, no metadata"

Step = Callable[[Any], None]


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


@dataclass(frozen=True)
class _Job:
    """A network with its data. An epoch has so many `batches`, in which the `samples` repeat."""

    name: str
    network: Callable[[], torch.nn.Module]
    chain: Callable[[], list[Any]]
    samples: list[dict[str, Any]]
    batch_size: int
    batches: int


def training(bench: Bench) -> Table:
    bench = replace(bench, small=bench.small or bench.device.type == "cpu")
    precision = "bfloat16" if bench.device.type == "cuda" else "float32"
    notes = ["`waiting_percent` is what our loader's `stats` say of its last epoch."]
    if bench.small:
        notes.append("Inputs and timings are shrunk, as they always are on a CPU: do not quote these figures.")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        rows = [row for job in _jobs(bench.small) for row in _rows(job, bench)]
    return Table(f"ms for each training step, with AdamW in {precision}", rows, notes)


def _jobs(small: bool) -> list[_Job]:
    # Shrunk, the patches are still multiples of 16, which the networks need.
    shrink = {"btcv": 6, "segresnet": 8, "tiles2d": 16}
    btcv, seg, tiles = (workloads.shrunk(name, by if small else 1) for name, by in shrink.items())
    unet = partial(nets.UNet, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2, norm="batch")
    picture = {"image": pair((32, 32) if small else (64, 64))["image"], "label": 1}
    jobs = [
        _Job("3D UNet, btcv", partial(unet, 3, 1, 2), btcv.stock, btcv.samples(CPU), 4, 16),
        _Job("SegResNet, segresnet", partial(nets.SegResNet, 3, 16, 1, 2), seg.stock, seg.samples(CPU), 2, 32),
        _Job("2D UNet, tiles2d", partial(unet, 2, 1, 2), tiles.stock, [pair(tiles.sizes[0])], 16, 32),
        _Job("DenseNet, mednist", partial(nets.DenseNet121, 2, 1, 2), _mednist_chain, [picture], 300, 20),
    ]
    return [replace(job, batch_size=2, batches=2) for job in jobs] if small else jobs


def _mednist_chain(key: str = "image") -> list[Any]:
    return [mt.RandRotated(key, 0.26, prob=0.5), mt.RandFlipd(key, 0.5, 0), mt.RandZoomd(key, 0.5, 0.9, 1.1)]


def _rows(job: _Job, bench: Bench) -> Iterator[Row]:
    device, workers = bench.device, bench.training_workers or max(1, usable_cores() - _SPARE_CORES)
    measure = partial(_milliseconds, bench, _step(job.network().to(device), device))
    loaders = _loaders(job, device, workers)
    with loaders[_CACHED]() as loader:
        first = {key: item.to(device) for key, item in next(iter(loader)).items() if key in KEYS}
    alone = measure(itertools.repeat(first), 8)
    yield {"job": job.name, "loader": "no loading", "ms": alone, "vs_no_loading": 1.0}
    for name, make in loaders.items():
        del loader
        gc.collect()  # frees the last loader's cache, and its batches, which a forked worker would die of collecting
        is_ours = isinstance(loader := make(), DataLoader)
        batches = (batch for _ in itertools.count() for batch in loader)
        with tracking(name != _GPU_CACHE), loader if is_ours else nullcontext(), closing(batches):
            ms = measure(batches, job.batches + 2 if is_ours else 3)  # ours fill a cache, and compile rare steps
            waiting = 100 * loader.stats.waiting_fraction if is_ours else None
        yield {"job": job.name, "loader": name, "ms": ms, "vs_no_loading": ms / alone, "waiting_percent": waiting}


def _step(model: torch.nn.Module, device: torch.device) -> Step:
    on_cuda = device.type == "cuda"
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=on_cuda)

    def step(batch: Any) -> None:
        image, label = (batch[key].as_subclass(torch.Tensor).to(device, non_blocking=on_cuda) for key in KEYS)
        label = (label[:, 0] > 0).long() if label.ndim > 1 else label
        with torch.autocast("cuda", torch.bfloat16, enabled=on_cuda):
            loss = torch.nn.functional.cross_entropy(model(image), label)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def _loaders(job: _Job, device: torch.device, workers: int) -> dict[str, Callable[[], Any]]:
    data = [dict(sample) for sample in itertools.islice(itertools.cycle(job.samples), job.batch_size * job.batches)]
    keys = [key for key in KEYS if isinstance(data[0][key], torch.Tensor)]
    options: dict[str, Any] = {"batch_size": job.batch_size, "shuffle": True}
    pinned = options | {"pin_memory": device.type == "cuda"}
    to_device = mt.EnsureTyped(keys, device=device, track_meta=False)

    def cached(*more: Any) -> md.Dataset:
        chain = mt.Compose([mt.Identityd(keys), *more, *job.chain()])
        return md.CacheDataset(data, chain, progress=False, copy_cache=False)

    def ours(**more: Any) -> DataLoader:
        dataset = md.Dataset(data, job.chain()) if more else cached()
        return DataLoader(dataset, device=device, **options, **more)

    return {
        _CACHED: ours,
        "ours, device_cache": partial(ours, device_cache="20GB"),
        "ours, device_cache, no metadata": partial(ours, device_cache="20GB", track_meta=False),
        _GPU_CACHE: lambda: md.ThreadDataLoader(cached(to_device), **options),
        f"MONAI, {workers} workers": lambda: md.DataLoader(cached(), workers, persistent_workers=True, **pinned),
    }


def _milliseconds(bench: Bench, step: Step, batches: Iterator[Any], warm_up: int) -> float:
    """For each step, of as many as start in `_SECONDS`. With small inputs, one step warms up and one is timed."""
    for batch in itertools.islice(batches, 1 if bench.small else warm_up):
        step(batch)
    times = []
    for _ in range(bench.rounds or 1):
        synchronize(bench.device)
        started, steps = time.perf_counter(), 0
        while not steps or (not bench.small and time.perf_counter() - started < _SECONDS):
            step(next(batches))
            steps += 1
        synchronize(bench.device)
        times.append(1e3 * (time.perf_counter() - started) / steps)
    return statistics.median(times)
