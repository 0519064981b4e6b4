"""Wide filters as one sweep for each axis, so that K taps an axis cost 3K loads a voxel and not K cubed.

A sweep is a copy of a row of the table, with other tensors and with its axis in `MODE`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend import lean
from monai_gpu.backends.triton_backend.launch import Launch, Variant, lay_out
from monai_gpu.backends.triton_backend.variants import Forms
from monai_gpu.core.backend import Job
from monai_gpu.core.ops import Filter, Taps
from monai_gpu.core.rows import Shape, distinct, each, take
from monai_gpu.core.stages import Pass


class Sweeps(NamedTuple):
    """What a group of wide filters needs."""

    rows: np.ndarray  # to be appended to the table
    launches: list[Launch]
    scratch: torch.Tensor  # to be kept until they are queued


def pay_off(stage: Pass) -> bool:
    """Whether sweeps save over half the memory accesses of a weighted filter. One that shrinks gains nothing."""
    return any(distinct(each(_pays_off, cast(Filter, stage.sampler).taps, stage.window.shape)))


def _pays_off(axes: tuple[Taps, ...], window: Shape) -> bool:
    voxels, direct, swept = math.prod(window), 1, 0
    for taps, size in zip(axes, window, strict=True):
        outputs, most = len(taps), len(cast(np.ndarray, taps.weights))
        voxels = voxels // size * outputs
        direct *= most * outputs
        swept += voxels * (most + 2)
    return direct > 2 * swept


def plan(jobs: Sequence[Job], rows: np.ndarray, variant: Variant, programs: tuple[Forms, ...], start: int) -> Sweeps:
    """The sweeps of `jobs`, which have one number of axes and the table rows `rows`, for word `start` onwards."""
    axes, itemsize = range(3 - jobs[0].stage.window.rank, 3), variant.work.itemsize
    sweeps = np.empty((len(axes), *rows.shape), np.int64)
    sweeps[:] = rows
    size, lows = _first_boxes(jobs, rows, axes)
    source_strides = rows[:, table.SOURCE_STRIDES + 1 : table.WINDOW]
    sweeps[0, :, table.SOURCE] += (lows * source_strides).sum(1) * jobs[0].source.dtype.itemsize
    in_scratch, used = [], 0
    for step, axis in enumerate(axes):
        size[:, axis] = rows[:, table.SIZE + axis]
        sweep = sweeps[step]
        sweep[:, table.SIZE : table.TARGET], sweep[:, table.MODE] = size, axis
        if axis == 2:
            break
        strides = sweep[:, table.TARGET_STRIDES : table.PROGRAM]
        strides[:, 2::-1], strides[:, 3] = size[:, ::-1].cumprod(1), 1
        nbytes = rows[:, table.CHANNELS] * strides[:, 0] * itemsize
        # The first of three sweeps may borrow the target, which only the third needs.
        if axis == 0 and (borrowed := _borrow_targets(jobs, nbytes, itemsize)) is not None:
            sweep[:, table.TARGET] = borrowed
        else:
            sweep[:, table.TARGET] = used + nbytes.cumsum() - nbytes
            used += int(nbytes.sum())
            in_scratch.append(step)
        sweeps[step + 1, :, table.SOURCE : table.WINDOW] = sweep[:, table.TARGET : table.PROGRAM]
        # Taps count from the window's start.
        sweeps[step + 1, :, table.SOURCE] -= lows[:, axis + 1] * strides[:, axis + 2] * itemsize
    scratch = torch.empty(used, dtype=torch.uint8, device=jobs[0].target.device)
    for step in in_scratch:
        sweeps[step, :, table.TARGET] += scratch.data_ptr()
        sweeps[step + 1, :, table.SOURCE] += scratch.data_ptr()

    launches, slides = [], all(map(_slides, jobs))
    for step, largest in enumerate(sweeps[:, :, table.SIZE : table.TARGET].max(1).tolist()):
        kind = variant._replace(source=variant.work) if step else variant
        if axes[step] < 2:
            kind = kind._replace(target=variant.work, program=False, channels_last=False)
        general = lay_out(kind, start + step * rows.size, len(rows), largest, axes[step])
        launches.append(lean.offer(general, sweeps[step], programs) if slides else general)
    return Sweeps(sweeps.ravel(), launches, scratch)


def _slides(job: Job) -> bool:
    return all(taps.slides for axes in distinct(cast(Filter, job.stage.sampler).taps) for taps in axes)


def _first_boxes(jobs: Sequence[Job], rows: np.ndarray, axes: range) -> tuple[np.ndarray, np.ndarray]:
    """The size and the corner of the part of each window that later sweeps read."""
    size, lows, stop = rows[:, table.WINDOW : table.CHANNELS].copy(), np.zeros((len(rows), 3), np.int64), 0
    for job in jobs:
        start, stop = stop, stop + len(job.source)
        for row in range(start, stop) if job.stage.crop else ():
            for axis, taps in zip(axes[1:], take(cast(Filter, job.stage.sampler).taps, row - start)[1:], strict=True):
                used = slice(begin := rows[row, table.TAPS + 4 * axis + 3], begin + rows[row, table.SIZE + axis])
                first, count, whole = taps.first[used], taps.count[used], size[row, axis]
                lows[row, axis] = min(max(first.min(), 0), whole)
                size[row, axis] = max(min((first + count).max(), whole) - lows[row, axis], 0)
    return size, lows


def _borrow_targets(jobs: Sequence[Job], nbytes: np.ndarray, alignment: int) -> np.ndarray | None:
    """The addresses of the targets, if the `nbytes` from the start of each are all its own."""
    layout = np.concatenate([job.target.layout for job in jobs])
    shapes = np.concatenate([np.broadcast_to(job.target.shape, (len(job.target), 4)) for job in jobs])
    voxels = shapes.prod(1)
    dense = ((shapes - 1) * layout[:, 1:]).sum(1) + 1 == voxels  # a target never overlaps itself
    holds = dense & (nbytes <= voxels * jobs[0].target.dtype.itemsize) & (layout[:, 0] % alignment == 0)
    return layout[:, 0] if holds.all() else None
