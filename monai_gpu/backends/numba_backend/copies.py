"""Walkers that read a window as it is: to copy it, or to measure it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import call, gather, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.tiles import ROW, locate_row, read, store_row, words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, greatest, lane_numbers, least, multiply_add, where

_BLOCK = ROW * LANES
_MOMENT_LANES = 5 * LANES
_LEAST_SPREAD = 2.0**-20  # of the sum of squares, below which too few of its digits are left


@inline
def _copy_rows(tile: Any, row: Any, c: int) -> None:
    width = words(tile[tiles.JOB])[table.SIZE + 2]
    for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
        for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
            for x in range(0, width, ROW):
                count = min(ROW, width - x)
                read(tile, row, c, z, y, x, count)
                store_row(tile, row, c, z, y, x, count)


@inline
def _copy_turned(tile: Any, row: Any, block: Any, c: int, along_z: bool) -> None:
    """For a source that is contiguous along z or y: read whole vectors along that axis, and turn them in `block`."""
    job, places = words(tile[tiles.JOB]), on_stack(LANES, "int32")
    store(places, lane_numbers() * LANES)
    width, stride = job[table.SIZE + 2], job[table.SOURCE_STRIDES + (1 if along_z else 2)]
    step = job[table.SOURCE_STRIDES + 3] * tile[tiles.SOURCE_BYTES]
    for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP], LANES if along_z else 1):
        for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP], 1 if along_z else LANES):
            rows = min(LANES, tile[tiles.Z_STOP] - z if along_z else tile[tiles.Y_STOP] - y)
            for x in range(0, width, ROW):
                count, start = min(ROW, width - x), locate_row(tile, c, z, y, x)
                for i in range(count):
                    call(tile[tiles.READ], (block + i * LANES, start + i * step, stride, rows))
                for lane in range(rows):
                    for i in range(0, count, LANES):
                        store(row + i, gather(block + (i * LANES + lane), places))
                    store_row(tile, row, c, z + lane * along_z, y + lane * (not along_z), x, count)


@piece
def copier(may_turn: bool, work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, row, block = words(address), on_stack(ROW, work), on_stack(_BLOCK, work)
        job = words(tile[tiles.JOB])
        strides, sizes = job + (table.SOURCE_STRIDES + 1), job + table.SIZE
        for c in range(job[table.CHANNELS]):
            if may_turn:
                along_z = abs(strides[0]) == 1 and sizes[0] >= LANES
                if along_z or (abs(strides[1]) == 1 and sizes[1] >= LANES):
                    _copy_turned(tile, row, block, c, along_z)
                    continue
            _copy_rows(tile, row, c)

    return walk


@inline
def _sum_tile(tile: Any, row: Any, lanes: Any, c: int, pivot: float) -> tuple[float, float, float, float, float]:
    """The count, the sums of the distances from `pivot` and of their squares, the minimum and the maximum."""
    job = words(tile[tiles.JOB])
    width, keeps_zeros = job[table.SIZE + 2], convert(job[table.MODE], "int32") == 0
    numbers = convert(0, "int64")
    totals = squares = convert(0, "float64")
    lows, highs = convert(math.inf, row), convert(-math.inf, row)
    for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
        for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
            for x in range(0, width, ROW):
                count = min(ROW, width - x)
                read(tile, row, c, z, y, x, count)
                for i in range(0, count, LANES):
                    values = load(row + i)
                    used = (lane_numbers() < count - i) & (keeps_zeros | (values != 0))
                    wide = convert(where(used, values - pivot, 0), "float64")
                    numbers = numbers + convert(used, "int64")
                    totals, squares = totals + wide, multiply_add(wide, wide, squares)
                    lows, highs = where(used, least(values, lows), lows), where(used, greatest(values, highs), highs)
    store(lanes, convert(numbers, "float64"))
    store(lanes + LANES, totals)
    store(lanes + 2 * LANES, squares)
    store(lanes + 3 * LANES, convert(lows, "float64"))
    store(lanes + 4 * LANES, convert(highs, "float64"))
    number = total = square = 0.0
    low, high = math.inf, -math.inf
    for lane in range(LANES):
        number, total, square = number + lanes[lane], total + lanes[LANES + lane], square + lanes[2 * LANES + lane]
        low, high = min(low, lanes[3 * LANES + lane]), max(high, lanes[4 * LANES + lane])
    return number, total, square, low, high


@piece
def reducer(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        """Store the tile's moments at the job's target, whose first two strides step by channel and by tile.

        Only a tile whose mean is so large that its sums cancel is read again, for the distances from its minimum.
        """
        tile, row, lanes = words(address), on_stack(ROW, work), on_stack(_MOMENT_LANES, "float64")
        job = words(tile[tiles.JOB])
        for c in range(job[table.CHANNELS]):
            pivot = 0.0
            count, total, squares, low, high = _sum_tile(tile, row, lanes, c, 0.0)
            spread = squares - total * (total / count)
            if low >= high:
                total, spread = count * low if count else 0.0, 0.0
            elif not math.isfinite(total):
                spread = math.inf
            elif not spread > squares * _LEAST_SPREAD:
                pivot = low
                _, total, squares, _, _ = _sum_tile(tile, row, lanes, c, pivot)
                spread = squares - total * (total / count) if squares < math.inf else squares
            place = c * job[table.TARGET_STRIDES] + tile[tiles.NUMBER] * job[table.TARGET_STRIDES + 1]
            moments = pointer(job[table.TARGET], "float64", "float64") + place
            moments[0], moments[1], moments[3], moments[4] = count, total + count * pivot, low, high
            moments[2] = squares if math.isnan(squares) else max(spread, 0.0)

    return walk
