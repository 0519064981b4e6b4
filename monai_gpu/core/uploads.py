"""Brings the boxes that passes read to their device: those on the host packed by one kernel, and sent in one copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from monai_gpu.core.backend import BackendFor, Job
from monai_gpu.core.rows import Each, as_shapes, each, listed, take
from monai_gpu.core.stages import Pass, Upload
from monai_gpu.core.tensors import Tensors, count_voxels
from monai_gpu.core.views import View
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import HostArray
from monai_gpu.utils.profiling import profiled

_CPU = torch.device("cpu")


def upload(stages: Sequence[Upload], device: torch.device, backend_for: BackendFor) -> list[Tensors]:
    """The result of each of `stages`."""
    with profiled("monai_gpu.copy"):
        stages = [_converted(stage) if stage.source.converts else stage for stage in stages]
        hosted = [stage for stage in stages if _is_packed(stage.source, device)]
        packed = iter(_pack(hosted, device, backend_for) if hosted else ())
        return [next(packed) if _is_packed(stage.source, device) else _send_apart(stage, device) for stage in stages]


def _is_packed(source: Tensors, device: torch.device) -> bool:
    return source.device == _CPU != device and source.ordinary


def _converted(stage: Upload) -> Upload:
    source, box = stage.source, stage.box
    windows = each(HostArray.read, source.bases, as_shapes(box.starts), box.shape)
    return Upload(stage.mask, Tensors.of(windows), View.whole(box.shape), stage.dtype)


def _pack(stages: list[Upload], device: torch.device, backend_for: BackendFor) -> list[Tensors]:
    sizes = [count_voxels(len(one.source), one.source.channels, one.box.shape) * one.dtype.itemsize for one in stages]

    def places(memory: list[torch.Tensor]) -> list[Tensors]:
        return [
            Tensors.packed(part.view(one.dtype), len(one.source), one.source.channels, one.box.shape)
            for one, part in zip(stages, memory, strict=True)
        ]

    def fill(memory: list[torch.Tensor]) -> None:
        passes = [Pass(one.mask, one.source.channels, one.box, one.dtype) for one in stages]
        backend_for(_CPU).run(list(map(Job, [one.source for one in stages], passes, places(memory))))

    return places(transfer.send(sizes, device, fill))


def _send_apart(stage: Upload, device: torch.device) -> Tensors:
    source, count = stage.source, len(stage.source)
    windows = Each()
    for row, starts in enumerate(listed(as_shapes(stage.box.starts), count)):
        box: Any = (slice(start, start + size) for start, size in zip(starts, take(stage.box.shape, row), strict=True))
        windows.append(source.tensor(row)[(..., *box)].to(stage.dtype))
    return Tensors.of(transfer.upload(windows, device))
