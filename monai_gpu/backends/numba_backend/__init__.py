"""The CPU backend: vectorised kernels, compiled by numba, that read the job table on several threads."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import filters, recipes, tiles
from monai_gpu.backends.numba_backend.summary import summarise
from monai_gpu.backends.numba_backend.threads import run_together, threads_for
from monai_gpu.core.backend import MOMENTS, Job, Probe
from monai_gpu.core.ops import Filter

__all__ = ["moments", "run", "summarise"]

_VOXELS_PER_THREAD = 1 << 16  # waking a thread costs about as much as this many voxels
_NO_VOXELS = np.array([0, 0, 0, math.inf, -math.inf])


def run(jobs: Sequence[Job]) -> None:
    packed = b"".join(map(recipes.for_job, jobs))
    scratch = [
        filters.scratch_bytes(stage.sampler, stage.window.shape[-1])
        for _, stage, _ in jobs
        if type(stage.sampler) is Filter
    ]
    voxels = sum([job.target.numel() for job in jobs])
    _launch(table.encode_jobs(jobs), packed, voxels, max(scratch, default=0), list(jobs))


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    sizes, (deep, tall) = [(1, *stage.window.shape)[-3:] for _, stage in probes], recipes.REDUCTION_TILE
    parts = max([-(-depth // deep) * -(-height // tall) for depth, height, _ in sizes])
    channels = probes[0].source.shape[0]
    result = np.empty((len(probes), channels, parts, MOMENTS))
    result[:] = _NO_VOXELS
    first, pitch = _address(result), result.strides[0]
    targets = [(first + index * pitch, parts * MOMENTS, MOMENTS) for index in range(len(probes))]
    packed = b"".join([recipes.for_reduction(table.reduction_kernel(probe)) for probe in probes])
    _launch(table.encode_probes(probes, targets), packed, channels * sum(map(math.prod, sizes)), 0, [*probes, result])
    return torch.from_numpy(result)


def _launch(words: np.ndarray, packed: bytes, voxels: int, scratch_bytes: int, memory: list[object]) -> None:
    threads = threads_for(voxels // _VOXELS_PER_THREAD)
    scratch = np.zeros(threads * scratch_bytes, np.uint8) if scratch_bytes else None
    count = len(packed) // (8 * tiles.RECIPE_WORDS)
    head = tiles.DEAL.pack(0, 0, _address(words), count, 0 if scratch is None else _address(scratch), scratch_bytes)
    deal = bytearray(head + packed)
    run_together(tiles.dealer(), _address(deal), threads, (memory, words, scratch, deal))


def _address(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # at a third of the cost of `ndarray.ctypes.data`
