"""The reference backend: plain torch calls, one sample at a time, on any device and for any dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from monai_gpu.backends.statistics import summarise
from monai_gpu.backends.torch_backend.geometry import apply_filter, apply_view, apply_warp
from monai_gpu.backends.torch_backend.pointwise import apply_pointwise
from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import Filter, Warp
from monai_gpu.utils.devices import supported_dtype

__all__ = ["moments", "run", "summarise"]


def run(jobs: Sequence[Job]) -> None:
    for source, stage, target in jobs:
        data, sampler = apply_view(source, stage.window), stage.sampler
        if isinstance(sampler, Warp):
            data = apply_warp(data.to(stage.arithmetic) if sampler.linear else data, sampler)
        elif isinstance(sampler, Filter):
            data = apply_filter(data.to(stage.arithmetic or stage.dtype), sampler, stage.view)
        for op in stage.program:
            data = apply_pointwise(data.to(stage.arithmetic), op)
        target.copy_(data)


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    return torch.stack([torch.stack(_moments(probe), -1) for probe in probes]).unsqueeze(2)


def _moments(probe: Probe) -> list[torch.Tensor]:
    source = probe.source
    data = apply_view(source, probe.stage.window.split()[0])
    precision = supported_dtype(torch.float64, source.device)
    data = data.to(precision, memory_format=torch.contiguous_format).reshape(len(data), -1)
    if probe.stage.measure.nonzero:
        skipped = data == 0
        count = (data.shape[1] - skipped.sum(1)).to(precision)
        low, high = data.masked_fill(skipped, math.inf).amin(1), data.masked_fill(skipped, -math.inf).amax(1)
    else:
        count, low, high = data.new_full((len(data),), data.shape[1]), data.amin(1), data.amax(1)
    return [count, data.sum(1), data.square().sum(1), low, high]
