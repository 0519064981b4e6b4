"""The reference backend: plain torch calls, one row at a time, on any device and for any dtype.

It also finds the values that some ranks have among an image's voxels, for which the other backends have no kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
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
_SORTED = 1 << 15  # so few voxels are sorted after all
_SAMPLED = 1 << 16
_CHUNK = 1 << 16  # voxels; their masks stay in the cache
_CONTIGUOUS: Any = [["readonly", "contig"]]
_MARGIN = 5.0  # standard deviations of a rank in the sample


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


def ranked_pairs(voxels: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """The sorted voxels at each pair of equal or neighbouring ranks. One NaN makes all NaN. No device is waited for."""
    if voxels.is_cpu and not voxels.requires_grad:
        return torch.from_numpy(_on_host(voxels.numpy(force=True), pairs))
    return _by_top_k(voxels.flatten(), pairs)


def _by_top_k(voxels: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """`kthvalue` would leave all the work to one block of threads."""
    found = []
    for low, high in pairs:
        from_top = 2 * low > len(voxels)
        end = voxels.topk(len(voxels) - low if from_top else high + 1, largest=from_top, sorted=False).values
        inner = end.topk(high - low + 1, largest=not from_top).values
        found.append((inner if from_top else inner.flip(0)).expand(2))
    largest = voxels.max()
    return torch.where(largest.isnan(), largest, torch.stack(found))


def _on_host(voxels: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    if voxels.dtype.kind == "f" and np.isnan(voxels.max()):
        return np.full((len(pairs), 2), np.nan, voxels.dtype)
    if voxels.size <= _SORTED:
        return np.sort(voxels, axis=None)[np.array(pairs)]
    places = np.random.default_rng(0).integers(voxels.size, size=min(_SAMPLED, voxels.size // 16))
    sample = np.sort(voxels[np.unravel_index(places, voxels.shape)])
    return np.array([_by_sample(voxels, sample, pair) for pair in pairs], voxels.dtype)


def _by_sample(voxels: np.ndarray, sample: np.ndarray, pair: tuple[int, int]) -> np.ndarray:
    """A sorted `sample` gives two values that almost surely enclose the pair, and one read lists the few between them.

    Voxels that equal either are only counted, as half of a scan may be air.
    """
    share = pair[0] / voxels.size
    reach = _MARGIN * (math.sqrt(len(sample) * share * (1 - share)) + 1)
    first, last = math.floor(share * len(sample) - reach), math.ceil(share * len(sample) + reach)
    low, high = sample[first] if first >= 0 else voxels.min(), sample[last] if last < len(sample) else voxels.max()
    below = to_low = to_high = np.intp(0)
    parts = [sample[:0]]
    for chunk in np.nditer(voxels, ["external_loop", "buffered"], _CONTIGUOUS, buffersize=_CHUNK):
        above = chunk > low
        lows, highs = len(chunk) - np.count_nonzero(above), np.count_nonzero(chunk <= high)
        below, to_low, to_high = below + (lows and np.count_nonzero(chunk < low)), to_low + lows, to_high + highs
        if highs > lows:
            parts.append(chunk[np.flatnonzero((chunk < high) & above)])
    if pair[0] < below or pair[1] >= to_high:
        return np.partition(voxels, pair, axis=None)[list(pair)]
    known = np.concatenate([[low], np.sort(np.concatenate(parts)), [high]])
    return known.take(np.array(pair) - to_low + 1, mode="clip")
