"""Pointwise ops and then a filter on a scan, one slab at a time, so that what lies between them never exists whole.

Memory that a process touches for the first time costs more than the two passes do.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from monai_gpu.core.backend import Backend, Job
from monai_gpu.core.ops import Filter
from monai_gpu.core.stages import Pass, Stage, narrow
from monai_gpu.core.tensors import LARGE_VOXELS, Tensors
from monai_gpu.core.views import View
from monai_gpu.utils.memory import allocate

SLAB_VOXELS = 1 << 22


def join_passes(stages: list[Stage]) -> list[Stage]:
    """The `stages` of one row on the CPU, with a large pointwise pass as the prologue of the filter after it."""
    joined: list[Stage] = []
    for stage in stages:
        if joined and type(last := joined[-1]) is Pass and type(stage) is Pass and _can_join(last, stage):
            joined[-1] = replace(stage, window=last.window.then(stage.window), prologue=last)
        else:
            joined.append(stage)
    return joined


def _can_join(pointwise: Pass, after: Pass) -> bool:
    if pointwise.sampler or type(after.sampler) is not Filter or len(after.channels) != 1:
        return False
    follows_places = any(op.stream or op.field or op.region for op, _ in (*pointwise.program, *after.program))
    return (
        math.prod(pointwise.size) >= 2 * SLAB_VOXELS
        and math.prod(after.size) >= 2 * LARGE_VOXELS
        and not follows_places
    )


def run_in_slabs(job: Job, backend: Backend) -> None:
    source, stage, target, statistics = job
    assert stage.prologue is not None
    assert stage.sampler is not None
    strides = stage.window.for_rows(0).walk(source.layout[0, 2:])[:-1]
    whole = stage.crop or View.whole(stage.sampler.shape)
    whole = (whole.then(stage.turn) if stage.turn else whole).for_rows(0)
    # Slabs keep the source's lines and the target's whole, if there is a third axis.
    reads, writes = np.abs(whole.walk(strides)[:-1]), target.layout[0, 2:]
    axis = int(np.lexsort((reads, np.minimum(reads, writes)))[-1])
    count = min(math.prod(stage.window.shape) // SLAB_VOXELS, math.prod(whole.shape) // LARGE_VOXELS)
    slabs = []
    for rows in np.array_split(np.arange(whole.shape[axis]), max(1, min(count, whole.shape[axis]))):
        starts, shape = np.zeros(whole.rank, np.int64), np.array(whole.shape)
        starts[axis], shape[axis] = rows[0], len(rows)
        crop, turn = whole.then(View.crop(starts, tuple(shape.tolist()))).split()
        slab = replace(stage, crop=crop, turn=turn, prologue=None)
        window = narrow(slab).then(slab.window)
        slab.window = View.whole(window.shape)
        slabs.append((replace(stage.prologue, window=window), slab, target.cropped(starts[None], shape[None])))
    most = stage.channels[0] * max(math.prod(first.size) for first, _, _ in slabs)
    memory = allocate((most,), stage.prologue.dtype, source.device)
    for first, second, part in slabs:
        between = Tensors.empty_like(strides, 1, stage.channels, first.size, first.dtype, memory)
        backend.run([Job(source, first, between, statistics)])
        backend.run([Job(between, second, part, statistics)])
