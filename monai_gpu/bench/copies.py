"""Whether it is faster to copy samples to a CUDA device one by one or as a batch."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from monai_gpu import backends
from monai_gpu.bench import workloads
from monai_gpu.bench.outline import plain
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, milliseconds, ratio, take_turns
from monai_gpu.core.stages import Upload
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.uploads import upload
from monai_gpu.core.views import View

Parts = Sequence[torch.Tensor]
_OURS = "per batch, packed (monai_gpu)"


def _pinned(parts: Parts, device: torch.device) -> torch.Tensor:
    staged = torch.empty((len(parts), *parts[0].shape), dtype=parts[0].dtype, device=CPU, pin_memory=True)
    return torch.stack(list(parts), out=staged).to(device, non_blocking=True)


def _packed(parts: Parts, device: torch.device) -> object:
    source = Tensors.of(parts)
    (arrived,) = upload([Upload(0, source, View.whole(source.size), source.dtype)], device, backends.provider(None))
    return arrived.stacked()


# Each starts from pageable samples and ends with them on the device.
WAYS: dict[str, Callable[[Parts, torch.device], object]] = {
    _OURS: _packed,
    "per batch, pinned": _pinned,
    "per batch, pageable": lambda parts, device: torch.stack(list(parts)).to(device),
    "per sample, pinned": lambda parts, device: [_pinned([part], device) for part in parts],
    "per sample, pageable": lambda parts, device: [part.to(device) for part in parts],
}


def copies(settings: Settings) -> Table:
    table, device = Table("copying a batch of images from ordinary host memory to the device"), settings.device
    if device.type != "cuda":
        table.notes.append("Not measured: it needs an NVIDIA GPU.")
        return table
    for name in ("mednist", "tiles2d", "rotate3d"):
        images = [plain(sample)["image"] for sample in workloads.load(name, settings.small).samples(CPU)]
        timers = {way: partial(milliseconds, device, copy, images, device) for way, copy in WAYS.items()}
        times = take_turns(timers, settings.rounds or 30, warm_up=3)
        medians = {way: statistics.median(times[way]) for way in times}
        for way, median in medians.items():
            table.rows.append({"inputs": name, "copy": way, "ms": median, "vs_ours": ratio(times[way], times[_OURS])})
        table.notes.append(f"Fastest for {name}: {min(medians, key=medians.__getitem__)}")
    return table
