"""Training steps of real networks, fed by each loader, beside a loop that loads nothing."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import monai.data as md
import monai.transforms as mt
import torch
from monai.networks import nets

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, Bench, Row, Table, tracking
from monai_gpu.checks.machine import usable_cores
from monai_gpu.checks.synthetic import KEYS, pair
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.utils.devices import synchronize

_SECONDS = 3.0  # of one timing
_SPARE_CORES = 2  # that MONAI's workers leave to the loop and to the thread that pins memory
_CACHED, _GPU_CACHE = "ours, CacheDataset", "MONAI, GPU cache, no metadata"

Step = Callable[[Any], None]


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
