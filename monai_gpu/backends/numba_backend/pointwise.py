"""Runs a job's pointwise program on a row, one instruction after another, each within its region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import call, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.tiles import ROW, program_of, words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, lane_numbers, where


@inline
def _span(region: Any, number: int, z: int, y: int, x: int, count: int) -> tuple[int, int]:
    """Which of the row's voxels one box holds. The range is empty without any."""
    box = region + (table.BOXES + number * table.BOX_WORDS)
    if box[0] <= z < box[1] and box[2] <= y < box[3]:
        return max(box[4] - x, 0), min(box[5] - x, count)
    return 0, 0


@inline
def _extent(region: Any, z: int, y: int, x: int, count: int) -> tuple[int, int, bool]:
    """A range that holds all the row's voxels in `region`, and whether it is sure to hold no others."""
    low, high, met = count, 0, 0
    for number in range(region[table.BOX_COUNT]):
        start, stop = _span(region, number, z, y, x, count)
        if start < stop:
            low, high, met = min(low, start), max(high, stop), met + 1
    return (0, count, met == 0) if region[table.OUTSIDE] else (low, high, met == 1)


@inline
def _between(i: int, start: int, stop: int) -> Any:
    return (lane_numbers() >= start - i) & (lane_numbers() < stop - i)


@inline
def _choose(region: Any, chosen: Any, z: int, y: int, x: int, count: int) -> None:
    """Mark the row's voxels that are in `region`."""
    outside = region[table.OUTSIDE]
    for i in range(0, count, LANES):
        store(chosen + i, convert(outside, chosen))
    for number in range(region[table.BOX_COUNT]):
        start, stop = _span(region, number, z, y, x, count)
        for i in range(start & -LANES, stop, LANES):
            store(chosen + i, where(_between(i, start, stop), 1 - outside, load(chosen + i)))


@piece
def evaluator(has_regions: bool, work: str) -> Callable[..., None]:
    def evaluate(address: int, start: int, count: int, c: int, z: int, y: int, x: int) -> None:
        """`count` may exceed `ROW` only if no instruction has a region, a stream or a field."""
        tile, row = words(address), pointer(start, work, work)
        before, chosen, program = on_stack(ROW, work), on_stack(ROW, "int32"), program_of(tile, c)
        for number in range(words(tile[tiles.JOB])[table.PROGRAM_LENGTH]):
            instruction = program + number * table.INSTRUCTION_WORDS
            formula = tile[tiles.FORMULAS + instruction[table.CODE]]
            if not has_regions or not instruction[table.REGION]:
                call(formula, (row, 0, count, instruction, c, z, y, x))
                continue
            region = instruction + -instruction[table.REGION]
            low, high, solid = _extent(region, z, y, x, count)
            if low >= high:
                continue
            first, last = low & -LANES, (high - 1) & -LANES
            step = max(last - first, LANES) if solid else LANES  # between the ends of a solid range, nothing is kept
            if not solid:
                _choose(region, chosen, z, y, x, count)
            for i in range(first, high, step):
                store(before + i, load(row + i))
            call(formula, (row + first, low - first, high - first, instruction, c, z, y, x + first))
            for i in range(first, high, step):
                changed = _between(i, low, high) if solid else load(chosen + i) != 0
                store(row + i, where(changed, load(row + i), load(before + i)))

    return evaluate
