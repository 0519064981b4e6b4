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
def _choose(region: Any, chosen: Any, z: int, y: int, x: int, count: int) -> tuple[int, int]:
    """Mark the row's voxels that are in `region`, and give a range that holds them all. It is empty without any."""
    outside = region[table.OUTSIDE]
    low, high, blank = count, 0, True
    for number in range(region[table.BOX_COUNT]):
        box = region + (table.BOXES + number * table.BOX_WORDS)
        start, stop = max(box[4] - x, 0), min(box[5] - x, count)
        if box[0] <= z < box[1] and box[2] <= y < box[3] and start < stop:
            for i in range(0, count, LANES):
                lanes = lane_numbers() + i
                others = convert(outside, chosen) if blank else load(chosen + i)
                store(chosen + i, where((lanes >= start) & (lanes < stop), 1 - outside, others))
            low, high, blank = min(low, start), max(high, stop), False
    if not outside:
        return low, high
    for i in range(0, count if blank else 0, LANES):
        store(chosen + i, convert(1, chosen))
    return 0, count


@piece
def evaluator(work: str) -> Callable[..., None]:
    def evaluate(address: int, start: int, count: int, c: int, z: int, y: int, x: int) -> None:
        """`count` may exceed `ROW` only if no instruction has a region."""
        tile, row = words(address), pointer(start, work, work)
        before, chosen, program = on_stack(ROW, work), on_stack(ROW, "int32"), program_of(tile, c)
        for number in range(words(tile[tiles.JOB])[table.PROGRAM_LENGTH]):
            instruction = program + number * table.INSTRUCTION_WORDS
            formula = tile[tiles.FORMULAS + instruction[table.CODE]]
            if not instruction[table.REGION]:
                call(formula, (row, 0, count, instruction, c, z, y, x))
                continue
            low, high = _choose(instruction + -instruction[table.REGION], chosen, z, y, x, count)
            if low < high:
                first = low - low % LANES
                for i in range(first, high, LANES):
                    store(before + i, load(row + i))
                call(formula, (row + first, low - first, high - first, instruction, c, z, y, x + first))
                for i in range(first, high, LANES):
                    store(row + i, where(load(chosen + i) != 0, load(row + i), load(before + i)))

    return evaluate
