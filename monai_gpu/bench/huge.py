"""Rotated tiles of one enormous image, against per-sample torchvision in DataLoader workers."""

from __future__ import annotations

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from monai.data import Dataset
from monai.transforms import Compose
from torch.utils.data import DataLoader

from monai_gpu.bench.comparing import Bench, Row, Table, using_threads
from monai_gpu.bench.memory import MB, SEES_HOST_MEMORY, free_unused, proportional_mb, unshared_mb
from monai_gpu.bench.peers import is_usable
from monai_gpu.checks.synthetic import KEYS, MODES, pair
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.transforms.device import CopyToDeviced
from monai_gpu.transforms.rotate_flip import RandRotateFlipd, rotation_input_size
from monai_gpu.transforms.valid_crop import RandValidCropd
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import free_host_bytes

_AFTER, _BEFORE, _PEER = "monai_gpu, crop after the boundary", "monai_gpu, crop in the workers", "torchvision"
_OUR_BATCHES, _PEER_BATCHES = 8, 2  # for each worker, so that each epoch is long beside its start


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
    source_bytes, batch_bytes = (
        math.prod(shape) * (2 * layers + 1) for shape in (sizes.source, (sizes.batch, *sizes.tile))
    )
    needed = source_bytes + (3 * workers + 2) * batch_bytes
    if needed > free_host_bytes():
        table.notes.append(f"Not measured: it needs {needed / 1e9:.0f} GB of free memory. Lower --layers or --workers.")
        return table
    source = make_source(layers, sizes.source)
    loaders: dict[str, Callable[[], Iterable[Any]]] = {
        _AFTER: partial(our_loader, source, sizes, workers, device, crop_in_workers=False),
        _BEFORE: partial(our_loader, source, sizes, workers, device, crop_in_workers=True),
    }
    if is_usable(_PEER):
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


def make_source(layers: int, size: tuple[int, int]) -> dict[str, torch.Tensor]:
    """A slice of the MRI and its label, repeated until they fill `size`."""
    source = {}
    for (key, motif), dtype in zip(pair((400, 460)).items(), (torch.float16, torch.uint8), strict=True):
        shape = (layers if key == "image" else 1, *size)
        # Made in shared memory, since `share_memory_()` would hold it twice for a moment.
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
        source[key] = torch.empty(0, dtype=dtype).set_(storage).view(shape)
        band = motif.as_tensor().to(dtype).repeat(1, 1, math.ceil(size[1] / motif.shape[2]))[..., : size[1]]
        for rows in source[key].split(band.shape[1], dim=1):
            rows.copy_(band[:, : rows.shape[1]])
    return source


def our_loader(
    source: dict[str, torch.Tensor], sizes: Sizes, workers: int, device: torch.device, crop_in_workers: bool
) -> ThreadDataLoader:
    crop = RandValidCropd(KEYS, "label", rotation_input_size(sizes.tile), threshold=1, num_samples=sizes.batch)
    steps = [crop, CopyToDeviced(KEYS, device)] if crop_in_workers else [CopyToDeviced(KEYS, device), crop]
    chain = Compose([*steps, RandRotateFlipd(KEYS, flip_axes=1, spatial_size=sizes.tile, mode=MODES)])
    options: dict[str, Any] = {"track_meta": False, "memory_format": torch.channels_last, "strict": True}
    dataset = Dataset([source] * (_OUR_BATCHES * workers), chain)
    return ThreadDataLoader(dataset, num_workers=workers, prefetch_factor=1, **options)


class _Tiles(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """One tile at a time: find a valid centre, cut, rotate, keep the middle, flip."""

    def __init__(self, source: dict[str, torch.Tensor], tile: tuple[int, int], count: int) -> None:
        self.source, self.tile, self.count = source, list(tile), count
        self.side = rotation_input_size(tile)[0]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        from torchvision.transforms import InterpolationMode
        from torchvision.transforms.v2 import functional

        label, side = self.source["label"], self.side
        while True:
            y, x = (int(torch.randint(whole - side + 1, ())) for whole in label.shape[1:])
            if label[0, y + side // 2, x + side // 2] >= 1:
                break
        angle, flip, tile = 360 * float(torch.rand(())), bool(torch.rand(()) < 0.5), {}
        for (key, whole), mode in zip(self.source.items(), MODES, strict=True):
            # In float32, since torchvision would compute the coordinates in float16 too.
            window = whole[:, y : y + side, x : x + side].float()
            turned = functional.center_crop(functional.rotate(window, angle, InterpolationMode(mode)), self.tile)
            tile[key] = (turned.flip(-1) if flip else turned).permute(1, 2, 0).to(whole.dtype)
        return tile


def torchvision_loader(
    source: dict[str, torch.Tensor], sizes: Sizes, workers: int, device: torch.device
) -> Iterable[dict[str, torch.Tensor]]:
    tiles = _Tiles(source, sizes.tile, _PEER_BATCHES * workers * sizes.batch)
    loader = DataLoader(tiles, sizes.batch, num_workers=workers, prefetch_factor=1, pin_memory=device.type == "cuda")
    for batch in loader:
        yield {key: item.to(device, non_blocking=True).permute(0, 3, 1, 2) for key, item in batch.items()}


def _epoch(make_loader: Callable[[], Iterable[Any]], device: torch.device) -> Row:
    """Time a whole epoch, from starting the workers, and look at the memory once they have made a batch."""
    free_unused()
    others, started = set(multiprocessing.active_children()), time.perf_counter()
    batches, memory = iter(make_loader()), {}
    next(batches)
    if SEES_HOST_MEMORY:
        workers = [process.pid for process in set(multiprocessing.active_children()) - others if process.pid]
        memory["worker_uss_mb"] = max(map(unshared_mb, workers), default=None)
        memory["total_pss_mb"] = sum(map(proportional_mb, [os.getpid(), *workers]))
    count = 1 + sum(1 for _ in batches)
    synchronize(device)
    return {"ms": 1e3 * (time.perf_counter() - started) / count, **memory}
