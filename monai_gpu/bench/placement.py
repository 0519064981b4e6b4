"""`DataLoader` against MONAI's, on chains with a slow step that cannot be fused."""

from __future__ import annotations

import statistics
from collections import deque
from functools import partial
from importlib.util import find_spec
from typing import Any

import monai.data as md
import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import milliseconds, ratio, take_turns
from monai_gpu.bench.workloads import KEYS
from monai_gpu.data.dataloader import DataLoader

_ITEMS, _BATCH_SIZE = 24, 2


def _in_python(image: Any) -> Any:
    return image - statistics.fmean(abs(value) ** 0.5 for value in image.flatten().tolist())


def _in_scipy(image: Any) -> Any:
    from scipy import ndimage

    return torch.from_numpy(ndimage.median_filter(np.asarray(image), (1, 3, 3, 3)))


def placement(settings: Settings) -> Table:
    size = 16 if settings.small else 64
    table = Table(f"epochs of {_ITEMS} volumes of {size}³ in batches of {_BATCH_SIZE}, with {settings.workers} workers")
    items = [workloads.pair((size,) * 3)] * _ITEMS
    slow_steps = {"Python": _in_python} | ({"SciPy": _in_scipy} if find_spec("scipy") else {})
    for code, function in slow_steps.items():
        for place, index in {"start": 0, "middle": 2, "end": 4}.items():
            steps: list[Any] = [
                mt.RandSpatialCropd(KEYS, size * 4 // 5),
                mt.RandFlipd(KEYS, 0.5, 0),
                mt.RandRotated(KEYS, 0.3, prob=0.5, mode=("bilinear", "nearest")),
                mt.RandShiftIntensityd("image", 0.1, prob=0.5),
            ]
            steps.insert(index, mt.Lambdad("image", function))
            figures = _race(md.Dataset(items, mt.Compose(steps)), settings.workers, settings)
            table.rows.append({"slow step": code, "at": place, **figures})
    tiny = md.Dataset([workloads.pair((32, 32))] * _ITEMS * 10, mt.RandShiftIntensityd("image", 0.1, prob=0.5))
    table.rows.append({"slow step": "none", "at": None, **_race(tiny, 0, settings)})
    table.notes.append(f"The last row is our worst case: {len(tiny)} images of 32², one cheap step and no workers.")
    return table


def _race(dataset: md.Dataset, workers: int, settings: Settings) -> dict[str, float]:
    device = settings.device
    loaders = {
        "ours": DataLoader(dataset, workers, batch_size=_BATCH_SIZE, device=device),
        "monai": md.DataLoader(dataset, workers, batch_size=_BATCH_SIZE),
    }
    timers = {name: partial(milliseconds, device, _epoch, loader, device) for name, loader in loaders.items()}
    times = take_turns(timers, settings.rounds or 3)
    figures = {f"{name}_ms": statistics.median(own) for name, own in times.items()}
    return figures | {"speed-up": ratio(times["monai"], times["ours"])}


def _epoch(loader: Any, device: torch.device) -> None:
    deque((batch[key].to(device, non_blocking=True) for batch in loader for key in KEYS), maxlen=0)
