"""Data that must not be held once for each process: one enormous image in workers, and a cache on several ranks."""

from __future__ import annotations

import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

import monai.data as md
import monai.transforms as mt
import torch
from torch.utils import data

from monai_gpu.bench.comparing import MB, SEES_HOST_MEMORY, Bench, Row, Table, free_unused, read_sizes, using_threads
from monai_gpu.bench.peers import problem_with
from monai_gpu.bench.workloads import Sample
from monai_gpu.checks.synthetic import KEYS, MODES, ct, pair, write_scan
from monai_gpu.data.dataloader import DataLoader, ThreadDataLoader
from monai_gpu.transforms.device import CopyToDeviced
from monai_gpu.transforms.rotate_flip import RandRotateFlipd, rotation_input_size
from monai_gpu.transforms.valid_crop import RandValidCropd
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import free_host_bytes

_AFTER, _BEFORE, _PEER = "monai_gpu, crop after the boundary", "monai_gpu, crop in the workers", "torchvision"
_OUR_BATCHES, _PEER_BATCHES = 8, 2  # for each worker, so that each epoch is long beside its start
_IN_MEMORY, _MAPPED = "MONAI, CacheDataset", "monai_gpu, PersistentDataset"
RANKS, EPOCHS = 2, 3


class Sizes(NamedTuple):
    """Of the source, of a finished tile, and of a batch."""

    source: tuple[int, int] = (14_800, 18_400)
    tile: tuple[int, int] = (512, 512)
    batch: int = 96


def huge(bench: Bench) -> Table:
    sizes = Sizes((1850, 2300), (64, 64), 8) if bench.small else Sizes()
    layers, workers, device = bench.layers, max(bench.workers, 1), bench.device
    table = Table(
        f"{layers} float16 layers of {sizes.source[0]} x {sizes.source[1]} with one label, in batches of {sizes.batch} "
        f"rotated {sizes.tile[0]}^2 tiles, channels last; {workers} workers, and as many threads"
    )
    free_unused()
    pixel_bytes = 2 * layers + 1
    source_bytes, batch_bytes = pixel_bytes * math.prod(sizes.source), pixel_bytes * sizes.batch * math.prod(sizes.tile)
    needed = source_bytes + (3 * workers + 2) * batch_bytes
    if needed > free_host_bytes():
        table.notes.append(f"Not measured: it needs {needed / 1e9:.0f} GB of free memory. Lower --layers or --workers.")
        return table
    source = make_source(layers, sizes.source)
    loaders: dict[str, Callable[[], Iterable[Any]]] = {
        _AFTER: partial(our_loader, source, sizes, workers, device, crop_in_workers=False),
        _BEFORE: partial(our_loader, source, sizes, workers, device, crop_in_workers=True),
    }
    if not problem_with(_PEER):
        loaders[_PEER] = partial(torchvision_loader, source, sizes, workers, device)
    with using_threads(workers):
        table.rows = bench.compare({name: partial(_epoch, make, device) for name, make in loaders.items()}, 1)
    table.notes += [
        f"The source has {source_bytes / MB:.0f} MB, in shared memory, and a batch {batch_bytes / MB:.0f} MB.",
        f"Times are for a batch, over a whole epoch: {_OUR_BATCHES * workers} batches of ours, "
        f"and {_PEER_BATCHES * workers} of torchvision's.",
        "USS is the most that one worker holds alone; PSS sums all processes, and counts shared memory once.",
        "With the crop after the boundary, workers would have nothing to do, so none is started.",
    ]
    return table


def make_source(layers: int, size: tuple[int, int]) -> Sample:
    """A slice of the MRI and its label, repeated until they fill `size`. Shared while empty, it is held only once."""
    source = {}
    for (key, motif), dtype in zip(pair((400, 460)).items(), (torch.float16, torch.uint8), strict=True):
        source[key] = torch.empty((layers if key == "image" else 1, *size), dtype=dtype).share_memory_()
        band = motif.as_tensor().to(dtype).repeat(1, 1, math.ceil(size[1] / motif.shape[2]))[..., : size[1]]
        for rows in source[key].split(band.shape[1], dim=1):
            rows.copy_(band[:, : rows.shape[1]])
    return source


def our_loader(source: Sample, sizes: Sizes, workers: int, device: torch.device, crop_in_workers: bool) -> DataLoader:
    crop = RandValidCropd(KEYS, "label", rotation_input_size(sizes.tile), threshold=1, num_samples=sizes.batch)
    steps = [crop, CopyToDeviced(KEYS, device)] if crop_in_workers else [CopyToDeviced(KEYS, device), crop]
    chain = mt.Compose([*steps, RandRotateFlipd(KEYS, flip_axes=1, spatial_size=sizes.tile, mode=MODES)])
    options: dict[str, Any] = {"track_meta": False, "memory_format": torch.channels_last, "strict": True}
    dataset = md.Dataset([source] * (_OUR_BATCHES * workers), chain)
    return ThreadDataLoader(dataset, num_workers=workers, prefetch_factor=1, **options)


def _tile(source: Sample, size: tuple[int, int], _: int) -> Sample:
    """Find a valid centre, cut, rotate, keep the middle, flip."""
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional

    label, side = source["label"], rotation_input_size(size)[0]
    while True:
        y, x = (int(torch.randint(whole - side + 1, ())) for whole in label.shape[1:])
        if label[0, y + side // 2, x + side // 2] >= 1:
            break
    angle, flip, tile = 360 * float(torch.rand(())), bool(torch.rand(()) < 0.5), {}
    for (key, whole), mode in zip(source.items(), MODES, strict=True):
        window = whole[:, y : y + side, x : x + side].float()  # or torchvision would compute coordinates in float16
        turned = functional.center_crop(functional.rotate(window, angle, InterpolationMode(mode)), list(size))
        tile[key] = (turned.flip(-1) if flip else turned).permute(1, 2, 0).to(whole.dtype)
    return tile


def torchvision_loader(source: Sample, sizes: Sizes, workers: int, device: torch.device) -> Iterable[Sample]:
    tiles = md.Dataset(range(_PEER_BATCHES * workers * sizes.batch), partial(_tile, source, sizes.tile))
    pin = device.type == "cuda"
    for batch in data.DataLoader(tiles, sizes.batch, num_workers=workers, prefetch_factor=1, pin_memory=pin):
        yield {key: item.to(device, non_blocking=True).permute(0, 3, 1, 2) for key, item in batch.items()}


def _epoch(make_loader: Callable[[], Iterable[Any]], device: torch.device) -> Row:
    """Time a whole epoch, from starting the workers, and look at the memory once they have made a batch."""
    free_unused()
    others, started = set(multiprocessing.active_children()), time.perf_counter()
    batches, memory = iter(make_loader()), {}
    next(batches)
    if SEES_HOST_MEMORY:
        workers = [read_sizes(f"{one.pid}/smaps_rollup") for one in set(multiprocessing.active_children()) - others]
        memory["worker_uss_mb"] = max((one["Private_Clean"] + one["Private_Dirty"] for one in workers), default=None)
        memory["total_pss_mb"] = sum(one["Pss"] for one in [read_sizes("self/smaps_rollup"), *workers])
    count = 1 + sum(1 for _ in batches)
    synchronize(device)
    return {"ms": 1e3 * (time.perf_counter() - started) / count, **memory}


def ranks(bench: Bench) -> Table:
    count, shape, patch = (4, (48, 48, 32), 16) if bench.small else (24, (256, 256, 96), 64)
    table = Table(f"host memory of {RANKS} ranks after {EPOCHS} epochs over {count} scans of {shape}")
    if not SEES_HOST_MEMORY:
        return Table(table.title, notes=["Not measured: only Linux tells the PSS."])
    table.notes.append("ranks_mb is the rise of their PSS. Of the cache's files, the system holds one copy at most.")
    barrier, rises = multiprocessing.get_context("spawn").Barrier(RANKS), torch.zeros(RANKS).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        files, cache = write_scan(folder, "scan.nii.gz", ct(shape)), Path(folder, "cache")
        records = [files | {"case": number} for number in range(count)]
        for way in _IN_MEMORY, _MAPPED:
            torch.multiprocessing.spawn(_rank, (barrier, rises, way, records, cache, patch), RANKS)
            own, shared = float(rises.sum()), sum(file.stat().st_size for file in cache.glob("*.pt")) / MB
            table.rows.append({"contender": way, "ranks_mb": own, "files_mb": shared, "machine_mb": own + shared})
    return table


def _rank(rank: int, barrier: Barrier, rises: torch.Tensor, way: str, records: Any, cache: Path, patch: int) -> None:
    """Note how far this rank's PSS `rises`. Ranks measure together, as each shared page is divided among them."""

    def measure() -> float:
        free_unused()
        barrier.wait()
        size = read_sizes("self/smaps_rollup")["Pss"]
        barrier.wait()
        return size

    torch.set_num_threads(1)
    before = measure()
    steps = [mt.LoadImaged(KEYS, ensure_channel_first=True), mt.RandSpatialCropd(KEYS, patch)]
    sampler: Any = data.DistributedSampler(records, RANKS, rank)
    if way == _IN_MEMORY:
        loader = md.DataLoader(md.CacheDataset(records, steps, progress=False), batch_size=2, sampler=sampler)
    else:
        loader = DataLoader(md.PersistentDataset(records, steps, cache), device="cpu", batch_size=2, sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for _ in loader:
            pass
    rises[rank] = measure() - before
