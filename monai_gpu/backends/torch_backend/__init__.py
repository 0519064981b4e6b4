"""The reference backend: plain torch calls, one row at a time, on any device and for any dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from monai_gpu.backends import fallback, table
from monai_gpu.backends.torch_backend.geometry import apply_filter, apply_view, apply_warp, sample
from monai_gpu.backends.torch_backend.labels import argmax, compete, count, pack
from monai_gpu.backends.torch_backend.pointwise import apply_pointwise
from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import Filter, Warp
from monai_gpu.core.rows import take
from monai_gpu.utils.devices import supported_dtype

__all__ = ["always_packs", "argmax", "compete", "count", "moments", "pack", "run", "sample", "summarise"]

always_packs = False


def run(jobs: Sequence[Job]) -> None:
    for job in jobs:
        for row in range(len(job.source)):
            result = _compute(job, row)
            job.target.tensor(row).copy_(result)


def run_unencodable(jobs: Sequence[Job]) -> Sequence[Job]:
    """Run those of `jobs` that no job table can describe, and return the others."""
    others = [job for job in jobs if table.accepts(job.source, job.stage.dtype)]
    if len(others) < len(jobs):
        run([job for job in jobs if not table.accepts(job.source, job.stage.dtype)])
    return others


def _compute(job: Job, row: int) -> torch.Tensor:
    stage = job.stage
    data, sampler = apply_view(job.source.tensor(row), stage.window.for_rows(row)), take(stage.sampler, row)
    if isinstance(sampler, Warp):
        data = apply_warp(data.to(stage.arithmetic) if sampler.linear else data, sampler)
    elif isinstance(sampler, Filter):
        data = apply_filter(data.to(stage.arithmetic or stage.dtype), sampler, take(stage.crop, row))
    elif sampler is not None:
        raise fallback.unknown("sampler", type(sampler).__name__, "torch backend")
    for op, gate in stage.program:
        if gate is None or gate[row]:
            data = apply_pointwise(
                data.to(stage.arithmetic), op.for_rows(row), lambda one: job.statistics[one].tensor(row)
            )
    return apply_view(data, stage.turn.for_rows(row)) if stage.turn else data


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    rows = [_moments(probe, row) for probe in probes for row in range(len(probe.source))]
    return torch.stack([torch.stack(row, -1) for row in rows]).unsqueeze(2)


def _moments(probe: Probe, row: int) -> list[torch.Tensor]:
    data = apply_view(probe.source.tensor(row), probe.stage.window.for_rows(row).split()[0])
    precision = supported_dtype(torch.float64, data.device)
    data = data.to(precision, memory_format=torch.contiguous_format).reshape(len(data), -1)
    skipped = data == 0 if probe.stage.measure.nonzero else None
    if skipped is not None:
        count = (data.shape[1] - skipped.sum(1)).to(precision)
        low, high = torch.where(skipped, math.inf, data).amin(1), torch.where(skipped, -math.inf, data).amax(1)
    else:
        count, low, high = data.new_full((len(data),), data.shape[1]), data.amin(1), data.amax(1)
    total = data.sum(1)
    distances = data - (total / count.clamp(min=1)).nan_to_num(0, 0, 0).unsqueeze(1)  # inf - inf would pass for NaN
    if skipped is not None:
        distances.masked_fill_(skipped, 0)
    return [count, total, torch.linalg.vector_norm(distances, dim=1).square(), low, high]


def summarise(moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
    """Adds the spread within parts to that between their means (Chan's formula), so a large mean costs no digits."""
    if not channel_wise:
        moments = moments.flatten(1, 2).unsqueeze(1)
    count, total, within = moments[..., :3].sum(2).unbind(-1)
    poison = within.clamp(max=0)  # NaN if any voxel is, else 0
    low, high = moments[..., 3].amin(2) + poison, moments[..., 4].amax(2) + poison
    flat = low >= high  # also without voxels
    size = count.clamp(min=1)
    mean = total / size
    counts, totals = moments[..., 0], moments[..., 1]
    between = ((totals - counts * mean.unsqueeze(2)).square() / counts.clamp(min=1)).sum(2)
    spread = (within + between).masked_fill_(flat, 0)
    span, std = high - low, (spread / size).sqrt_()
    columns = (
        *(low, high, span, mean, std, (spread / (count - 1)).sqrt_()),
        *(span.masked_fill(flat, 1), std.masked_fill(std == 0, 1), torch.where(flat, low, poison + 1)),
    )
    return torch.stack(columns, -1)
