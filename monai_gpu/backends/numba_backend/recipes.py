"""Which pieces run a job, and in tiles of what size. Each combination is put together once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import copies, filters, pointwise, summary, tiles, transposing, warps
from monai_gpu.backends.numba_backend.compiling import names
from monai_gpu.backends.numba_backend.pointwise import formula
from monai_gpu.backends.numba_backend.vectors import LANES
from monai_gpu.backends.table import Kernel, Sampler
from monai_gpu.core.backend import Job
from monai_gpu.core.ops import Code

REDUCTION_TILE = (8, 64)
_LINE_WORDS = np.array([table.SOURCE_STRIDES + 3, table.SIZE + 2, table.TARGET_STRIDES + 3])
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


def for_job(job: Job, rows: np.ndarray) -> bytes:
    """A recipe for each of the job's `rows` in the table."""
    kernel, ops = table.kernel_of(job), job.stage.program
    program = _program(*[(op.code, op.region is not None) for op, _ in ops])
    if kernel.sampler is not Sampler.COPY:
        return by_rows(kernel, program, bool(getattr(job.stage.sampler, "displacement", None))) * len(rows)
    return b"".join(map(_for_copies(kernel, program), *rows.take(_LINE_WORDS, 1).T.tolist()))


@cache
def _for_copies(kernel: Kernel, program: Program) -> Callable[[int, int, int], bytes]:
    @lru_cache(256)
    def recipe(step: int, width: int, to_step: int) -> bytes:
        is_crop = copies.suits(step, width, to_step)
        return by_blocks(kernel, program) if is_crop else by_rows(kernel, program, abs(step) >= LANES)

    return recipe


@lru_cache(256)
def _program(*steps: tuple[Code, bool]) -> Program:
    return Program(frozenset(code for code, _ in steps), any(has_region for _, has_region in steps))


def for_transposing(job: Job, rows: np.ndarray, transposed: list[bool]) -> tuple[bytes, int]:
    """`for_job` where some rows are `transposed`, and the bytes of the largest tile that is held for that."""
    inner = rows.copy()
    inner[transposed, table.TARGET_STRIDES + 3] = 1
    usual = [for_job(job, row[None]) for row in inner]
    found = [
        transposing.recipe_around(recipe, row) if turns else (recipe, 0)
        for recipe, row, turns in zip(usual, rows, transposed, strict=True)
    ]
    return b"".join([recipe for recipe, _ in found]), max([size for _, size in found])


@cache
def for_reduction(kernel: Kernel) -> bytes:
    source, work = names(kernel.source, kernel.work)
    return _packed(
        kernel, REDUCTION_TILE, {tiles.WALK: summary.reducer(work), tiles.READ: tiles.row_mover(source, work, work)}
    )


@cache
def by_blocks(kernel: Kernel, program: Program) -> bytes:
    source, work, target = names(kernel.source, kernel.work, kernel.target)
    pieces = {tiles.WALK: copies.block_copier(work), tiles.MOVE: copies.block_mover(source, work, target)}
    if program.codes:
        pieces |= {
            tiles.READ: copies.block_mover(source, work, work),
            tiles.WRITE: copies.block_mover(work, work, target),
        }
    return _packed(kernel, (8, 256), pieces | _evaluating(program, work))


@cache
def by_rows(kernel: Kernel, program: Program, scattered: bool) -> bytes:
    """`scattered` reads are those of a warp with a displacement, or of a copy whose rows cross those of its source."""
    source, work, target = names(kernel.source, kernel.work, kernel.target)
    pieces = {tiles.WRITE: tiles.row_mover(work, work, target)}
    walkers: dict[Sampler, Any] = {
        Sampler.COPY: partial(copies.row_copier, scattered),
        Sampler.TAKE: filters.taker,
        Sampler.FILTER: filters.filterer,
    }
    if kernel.sampler in walkers:
        pieces |= {tiles.WALK: walkers[kernel.sampler](work), tiles.READ: tiles.row_mover(source, work, work)}
        tile = 16, 128
    else:
        rank, linear = _WARPS[kernel.sampler]
        gatherer = warps.linear_gatherer(rank, source, work) if linear else warps.nearest_gatherer(source, work)
        locator = warps.locator(rank, linear, scattered, work)
        pieces |= {tiles.WALK: warps.warper(work), tiles.LOCATE: locator, tiles.READ: gatherer}
        tile = (1, 256) if rank == 2 else (64, 8)
    return _packed(kernel, tile, pieces | _evaluating(program, work))


def _evaluating(program: Program, work: str) -> dict[int, Any]:
    pieces = {tiles.FORMULAS + code: formula(code, work) for code in program.codes}
    return pieces | {tiles.EVALUATE: pointwise.evaluator(program.has_regions, work)} if pieces else {}


def _packed(kernel: Kernel, tile: tuple[int, int], pieces: dict[int, Any]) -> bytes:
    recipe = np.zeros(tiles.RECIPE_WORDS, np.int64)
    recipe[list(pieces)] = [one.address for one in pieces.values()]
    recipe[[tiles.SOURCE_BYTES, tiles.TARGET_BYTES]] = kernel.source.itemsize, kernel.target.itemsize
    recipe[[tiles.SOURCE_IS_WORK, tiles.TILE_DEPTH, tiles.TILE_HEIGHT]] = kernel.source is kernel.work, *tile
    return recipe.tobytes()
