"""Wide filters as one sweep for each axis, so that K taps an axis cost 3K loads a voxel and not K cubed.

A sweep is a copy of the job's row in the table, with other tensors and with its axis in `MODE`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend.launch import Launch, Variant, lay_out
from monai_gpu.core.backend import Job
from monai_gpu.core.ops import Filter
from monai_gpu.core.planner import Pass


class Sweeps(NamedTuple):
    """What a group of wide filters needs."""

    rows: np.ndarray  # to be appended to the table
    launches: list[Launch]
    scratch: torch.Tensor  # to be kept until they are queued


def pay_off(stage: Pass) -> bool:
    """Whether sweeps save over half the memory accesses of a weighted filter. One that shrinks gains nothing."""
    voxels, direct, swept = math.prod(stage.window.shape), 1, 0
    for taps, size in zip(cast(Filter, stage.sampler).taps, stage.window.shape, strict=True):
        outputs, most = len(taps), len(cast(np.ndarray, taps.weights))
        voxels = voxels // size * outputs
        direct *= most * outputs
        swept += voxels * (most + 2)
    return direct > 2 * swept


def plan(jobs: Sequence[Job], rows: np.ndarray, variant: Variant, start: int) -> Sweeps:
    """The sweeps of `jobs`, which have one number of axes and the table rows `rows`, for word `start` onwards."""
    axes = range(4 - jobs[0].source.ndim, 3)
    itemsize = variant.work.itemsize
    sweeps: list[list[list[int]]] = [[] for _ in axes]
    pending: list[tuple[list[int], int]] = []  # words that hold an offset into the scratch, which is not there yet
    used = 0
    for job, row in zip(jobs, rows.tolist(), strict=True):
        size, lows = _first_box(job, row, axes)
        outputs = row[table.SIZE : table.TARGET]
        source, strides, in_scratch = row[table.SOURCE], row[table.SOURCE_STRIDES : table.WINDOW], False
        for axis in axes[1:]:
            source += lows[axis] * strides[1 + axis] * job.source.element_size()
        for axis, swept in zip(axes, sweeps, strict=True):
            size[axis] = outputs[axis]
            sweep = row.copy()
            swept.append(sweep)
            sweep[table.SOURCE], sweep[table.SOURCE_STRIDES : table.WINDOW] = source, strides
            sweep[table.SIZE : table.TARGET], sweep[table.MODE] = size, axis
            if in_scratch:
                pending.append((sweep, table.SOURCE))
            if axis == 2:
                break
            strides = [math.prod(size), size[1] * size[2], size[2], 1]
            nbytes = row[table.CHANNELS] * strides[0] * itemsize
            # The first of three sweeps may borrow the target, which only the third needs.
            in_scratch = not (axis == 0 and _holds(job.target, nbytes, itemsize))
            address = used if in_scratch else job.target.data_ptr()
            if in_scratch:
                pending.append((sweep, table.TARGET))
                used += nbytes
            sweep[table.TARGET], sweep[table.TARGET_STRIDES : table.PROGRAM] = address, strides
            source = address - lows[axis + 1] * strides[axis + 2] * itemsize  # taps count from the window's start
    scratch = torch.empty(used, dtype=torch.uint8, device=jobs[0].target.device)
    for sweep, word in pending:
        sweep[word] += scratch.data_ptr()

    added = np.array(sweeps, np.int64)
    launches = []
    for step, size in enumerate(added[:, :, table.SIZE : table.TARGET].max(1).tolist()):
        kind = variant._replace(source=variant.work) if step else variant
        if axes[step] < 2:
            kind = kind._replace(target=variant.work, program=False, channels_last=False)
        launches.append(lay_out(kind, start + step * rows.size, len(jobs), size, axes[step]))
    return Sweeps(added.ravel(), launches, scratch)


def _first_box(job: Job, row: list[int], axes: range) -> tuple[list[int], list[int]]:
    """The size and the corner of the part of the window that later sweeps read."""
    size, lows = row[table.WINDOW : table.CHANNELS], [0, 0, 0]
    for axis, taps in zip(axes[1:], cast(Filter, job.stage.sampler).taps[1:], strict=True):
        start, outputs = row[table.TAPS + 4 * axis + 3], row[table.SIZE + axis]
        if outputs < len(taps):
            first, count = taps.first[start : start + outputs], taps.count[start : start + outputs]
            lows[axis] = min(max(int(first.min()), 0), size[axis])
            size[axis] = max(min(int((first + count).max()), size[axis]) - lows[axis], 0)
    return size, lows


def _holds(target: torch.Tensor, nbytes: int, alignment: int) -> bool:
    """Whether the `nbytes` from the start of `target` are all its own."""
    dense = target.is_contiguous() or target.movedim(0, -1).is_contiguous()
    return dense and nbytes <= target.nbytes and target.data_ptr() % alignment == 0
