"""The CPU backend: vectorised kernels, compiled by numba, that read the job table on several threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from monai_gpu.backends import encoding, table, torch_backend
from monai_gpu.backends.numba_backend import counting, filters, recipes, summary, tiles, transposing, winners
from monai_gpu.backends.numba_backend.compiling import names
from monai_gpu.backends.numba_backend.counting import count
from monai_gpu.backends.numba_backend.grid_sampling import sample
from monai_gpu.backends.numba_backend.summary import summarise
from monai_gpu.backends.numba_backend.threads import launch
from monai_gpu.backends.numba_backend.winners import argmax, compete
from monai_gpu.backends.table import Sampler
from monai_gpu.backends.torch_backend import pack
from monai_gpu.core.backend import MOMENTS, Grid, Job, Probe, Sampling
from monai_gpu.core.ops import Code, Filter, Padding
from monai_gpu.core.rows import distinct
from monai_gpu.core.tensors import count_voxels

__all__ = ["always_packs", "argmax", "compete", "count", "moments", "pack", "run", "sample", "summarise"]

always_packs = False

_FILTER_WORDS = np.array([*range(table.TAPS + 2, table.FILL, 4), table.WINDOW + 2])  # what `scratch_bytes` takes
_NO_VOXELS = np.array([[0, 0, 0, math.inf, -math.inf]])
_FLOAT = torch.float32
_STORED = (torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, _FLOAT, torch.float64)
_RESULTS = (*_STORED, torch.float16, torch.bfloat16)


def run(jobs: Sequence[Job]) -> None:
    if not (jobs := torch_backend.run_unencodable(jobs)):
        return
    made, packed, voxels, scratch = encoding.encode_jobs(jobs), [], 0, 0
    for job, rows in zip(jobs, made.rows, strict=True):
        recipe, room = recipes.for_job(job), 0
        voxels += count_voxels(len(rows), job.target.channels, job.target.size)
        if any(transposed := transposing.swap_axes(job, rows)):
            recipe, room = transposing.recipes_around(recipe, rows, transposed)
        else:
            recipe *= len(rows)
        if type(job.stage.sampler) is Filter:
            room += filters.scratch_bytes(*map(max, rows.take(_FILTER_WORDS, 1).T.tolist()))
        packed.append(recipe)
        scratch = max(scratch, room)
    launch(made, b"".join(packed), voxels, scratch, jobs)


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    if not all(table.accepts(source, source.dtype) for source, _ in probes):
        return torch_backend.moments(probes)
    packed, voxels, parts, count, channels = [], 0, 0, 0, probes[0].source.channels
    for source, stage in (probes := list(map(transposing.in_memory_order, probes))):
        packed.append(recipes.for_reduction(source.dtype) * len(source))
        voxels += count_voxels(len(source), channels, stage.window.shape)
        parts, count = max(parts, *map(recipes.count_parts, distinct(stage.window.shape))), count + len(source)
    result = torch.from_numpy(_NO_VOXELS.repeat(count * channels[0] * parts, 0).reshape(count, -1, parts, MOMENTS))
    launch(encoding.encode_probes(probes, result), b"".join(packed), voxels, 0, (probes, result))
    return result


def compile_common() -> None:
    """Compile every sampler and formula, for the dtypes that files and labels have, to and from float32."""
    tiles.scheduler()
    summary.summariser()
    for integer in transposing.INTEGERS.values():
        transposing.walker(integer)
    kinds = {(source, arithmetic, _FLOAT) for source in _STORED for arithmetic in (None, _FLOAT)}
    kinds |= {(_FLOAT, arithmetic, target) for target in _RESULTS for arithmetic in (None, _FLOAT)}
    kinds |= {(source, None, target) for source in _STORED for target in (source, torch.uint8, torch.int64)}
    kinds |= {(torch.float64, torch.float64, target) for target in (_FLOAT, torch.float64)}
    for (source, arithmetic, target), sampler, flag in itertools.product(kinds, Sampler, (False, True)):
        if arithmetic or sampler not in (Sampler.FILTER, Sampler.LINEAR_2D, Sampler.LINEAR_3D):
            kernel = table.kernel_for(sampler, source, arithmetic, target)
            program = recipes.Program(frozenset(Code if arithmetic else ()), flag)
            recipes.for_kernel(kernel, program, "displaced" if flag else "matrix")
    for dtype in _STORED:
        work = table.exact_work_dtype(dtype)
        recipes.for_reduction(dtype)
        for image in {_FLOAT, torch.int16, dtype}:
            counting.counter_of(*names(dtype, image, work, table.exact_work_dtype(image)))
    for dtype, mode in itertools.product((torch.uint8, torch.int16, torch.uint16, _FLOAT), ("nearest", "linear")):
        sampling = Sampling(mode, Padding.ZEROS, False, torch.float64)
        grid = Grid(torch.eye(3, 4, dtype=torch.float64), (2, 2, 2), sampling)
        sample(torch.zeros(1, 2, 2, 2, dtype=dtype), grid)
    for dtype in (_FLOAT, torch.float16, torch.bfloat16):
        winners.competer(*names(dtype, _FLOAT, torch.uint8))
        winners.blender(*names(dtype, torch.uint8))
