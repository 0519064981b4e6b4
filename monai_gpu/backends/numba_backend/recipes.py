"""Which pieces run a job, and in tiles of what size. Each combination is put together once."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import copies, filters, pointwise, summary, tiles, warps
from monai_gpu.backends.numba_backend.compiling import names
from monai_gpu.backends.numba_backend.pointwise import formula
from monai_gpu.backends.table import Kernel, Sampler
from monai_gpu.core.backend import Job
from monai_gpu.core.ops import Code
from monai_gpu.core.rows import Shape

_REDUCTION_TILE = (8, 64)
_WARPS = {  # the rank, and whether it is linear
    Sampler.NEAREST_2D: (2, False),
    Sampler.NEAREST_3D: (3, False),
    Sampler.LINEAR_2D: (2, True),
    Sampler.LINEAR_3D: (3, True),
}


class Program(NamedTuple):
    """What the pointwise ops of a job need compiled."""

    codes: frozenset[Code]
    has_regions: bool


NO_PROGRAM = Program(frozenset(), False)


def for_job(job: Job) -> bytes:
    """The recipe for each of the job's rows."""
    program = _program(*[(op.code, op.region is not None) for op, _ in job.stage.program])
    coordinates = "displaced" if getattr(job.stage.sampler, "displacement", None) else "matrix"
    return for_kernel(table.kernel_of(job), program, coordinates)


@lru_cache(256)
def _program(*steps: tuple[Code, bool]) -> Program:
    return Program(frozenset(code for code, _ in steps), any(has_region for _, has_region in steps))


@lru_cache(1024)
def count_parts(size: Shape) -> int:
    """How many tiles a reduction has."""
    (depth, height, _), (deep, tall) = (1, *size)[-3:], _REDUCTION_TILE
    return -(-depth // deep) * -(-height // tall)


@cache
def for_reduction(dtype: torch.dtype) -> bytes:
    kernel = table.reduction_kernel(dtype)
    source, work = names(kernel.source, kernel.work)
    pieces = {tiles.WALK: summary.reducer(work), tiles.READ: copies.mover(source, work, work)}
    return _packed(kernel, _REDUCTION_TILE, pieces)


@cache
def for_kernel(kernel: Kernel, program: Program, coordinates: str) -> bytes:
    """`coordinates` is what `warps.locator` takes."""
    source, work, target = names(kernel.source, kernel.work, kernel.target)
    if kernel.sampler is Sampler.COPY:
        tile, pieces = (8, 256), {tiles.WALK: copies.copier(work), tiles.MOVE: copies.mover(source, work, target)}
        pieces[tiles.READ] = copies.mover(source, work, work)
    elif kernel.sampler in _WARPS:
        rank, linear = _WARPS[kernel.sampler]
        gatherer = warps.linear_gatherer(rank, source, work) if linear else warps.nearest_gatherer(source, work)
        locator = warps.locator(rank, linear, coordinates, work)
        pieces = {tiles.WALK: warps.warper(work), tiles.LOCATE: locator, tiles.READ: gatherer}
        tile = (1, 256) if rank == 2 else (64, 8)
    else:
        walker = filters.taker if kernel.sampler is Sampler.TAKE else filters.filterer
        tile, pieces = (16, 128), {tiles.WALK: walker(work), tiles.READ: copies.mover(source, work, work)}
    pieces[tiles.WRITE] = copies.mover(work, work, target)
    if program.codes:
        pieces |= {tiles.FORMULAS + code: formula(code, work) for code in program.codes}
        pieces[tiles.EVALUATE] = pointwise.evaluator(program.has_regions, work)
    return _packed(kernel, tile, pieces)


def _packed(kernel: Kernel, tile: tuple[int, int], pieces: dict[int, Any]) -> bytes:
    recipe = np.zeros(tiles.RECIPE_WORDS, np.int64)
    recipe[list(pieces)] = [one.address for one in pieces.values()]
    recipe[[tiles.SOURCE_BYTES, tiles.TARGET_BYTES]] = kernel.source.itemsize, kernel.target.itemsize
    recipe[[tiles.SOURCE_IS_WORK, tiles.TILE_DEPTH, tiles.TILE_HEIGHT]] = kernel.source is kernel.work, *tile
    return recipe.tobytes()
