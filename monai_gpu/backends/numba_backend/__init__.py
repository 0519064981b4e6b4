"""The CPU backend: vectorised kernels, compiled by numba, that read the job table on several threads."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import encoding, table, torch_backend
from monai_gpu.backends.numba_backend import filters, recipes, tiles, transposing
from monai_gpu.backends.numba_backend.counting import count
from monai_gpu.backends.numba_backend.grid_sampling import sample
from monai_gpu.backends.numba_backend.summary import summarise
from monai_gpu.backends.numba_backend.threads import run_together, threads_for
from monai_gpu.backends.numba_backend.winners import argmax, compete
from monai_gpu.backends.torch_backend import pack
from monai_gpu.core.backend import MOMENTS, Job, Probe
from monai_gpu.core.ops import Filter
from monai_gpu.core.rows import distinct
from monai_gpu.core.tensors import count_voxels

__all__ = ["always_packs", "argmax", "compete", "count", "moments", "pack", "run", "sample", "summarise"]

always_packs = False

_VOXELS_PER_THREAD = 1 << 16  # waking a thread costs about as much as this many voxels
_BRIEF_VOXELS = 1 << 14  # these take microseconds, which are not worth the timing in `run_together`
_FILTER_WORDS = np.array([*range(table.TAPS + 2, table.FILL, 4), table.WINDOW + 2])  # what `scratch_bytes` takes
_NO_VOXELS = np.array([0, 0, 0, math.inf, -math.inf])


def run(jobs: Sequence[Job]) -> None:
    if not (jobs := torch_backend.run_unencodable(jobs)):
        return
    words, rows = encoding.encode_jobs(jobs)
    packed, voxels, scratch = [], 0, 0
    for job, own in zip(jobs, rows, strict=True):
        transposed, room = transposing.swap_axes(job, own), 0
        voxels += count_voxels(len(own), job.target.channels, job.target.size)
        if type(job.stage.sampler) is Filter:
            room = filters.scratch_bytes(*map(max, own.take(_FILTER_WORDS, 1).T.tolist()))
        recipe, tile = recipes.for_transposing(job, own, transposed) if transposed else (recipes.for_job(job, own), 0)
        packed.append(recipe)
        scratch = max(scratch, tile + room)
    _launch(words, b"".join(packed), voxels, scratch, jobs)


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    if not all(table.accepts(source, source.dtype) for source, _ in probes):
        return torch_backend.moments(probes)
    probes = list(map(transposing.in_memory_order, probes))
    sizes = [(1, *size)[-3:] for _, stage in probes for size in distinct(stage.window.shape)]
    deep, tall = recipes.REDUCTION_TILE
    parts = max([-(-depth // deep) * -(-height // tall) for depth, height, _ in sizes])
    words, _ = encoding.encode_probes(probes)
    rows, channels = words.reshape(-1, table.JOB_WORDS), probes[0].source.channels
    result = np.empty((len(rows), *channels, parts, MOMENTS))
    result[:] = _NO_VOXELS
    rows[:, table.TARGET] = np.arange(start := _address(result), start + result.nbytes, result.strides[0])
    rows[:, table.TARGET_STRIDES : table.TARGET_STRIDES + 2] = parts * MOMENTS, MOMENTS
    packed = b"".join([recipes.for_reduction(table.reduction_kernel(probe)) * len(probe.source) for probe in probes])
    voxels = sum([count_voxels(len(source), channels, stage.window.shape) for source, stage in probes])
    _launch(words, packed, voxels, 0, (probes, result))
    return torch.from_numpy(result)


def _launch(words: np.ndarray, packed: bytes, voxels: int, scratch_bytes: int, memory: object) -> None:
    threads = threads_for(voxels // _VOXELS_PER_THREAD)
    scratch = np.zeros(threads * scratch_bytes, np.uint8) if scratch_bytes else None
    count = len(packed) // (8 * tiles.RECIPE_WORDS)
    head = tiles.DEAL.pack(0, 0, _address(words), count, 0 if scratch is None else _address(scratch), scratch_bytes)
    schedule = bytearray(head + packed)
    if voxels < _BRIEF_VOXELS:
        tiles.scheduler().ctypes(_address(schedule))
    else:
        run_together(tiles.scheduler(), _address(schedule), threads, (memory, words, scratch, schedule))


def _address(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # at a third of the cost of `ndarray.ctypes.data`
