"""Walkers that read a window as it is: to copy it, or to measure it."""

from __future__ import annotations

import math
from collections.abc import Callable

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import piece
from monai_gpu.backends.numba_backend.memory import load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.tiles import ROW, finish, read, words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, greatest, lane_numbers, least, multiply_add, where

_MOMENT_LANES = 5 * LANES


@piece
def copier(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, row = words(address), on_stack(ROW, work)
        job = words(tile[tiles.JOB])
        width = job[table.SIZE + 2]
        for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
            for c in range(job[table.CHANNELS]):
                for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
                    for x in range(0, width, ROW):
                        count = min(ROW, width - x)
                        read(tile, row, c, z, y, x, count)
                        finish(tile, row, c, z, y, x, count)

    return walk


@piece
def surveyor(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        """Store the tile's moments at the job's target, whose first two strides step by channel and by tile."""
        tile, row, lanes = words(address), on_stack(ROW, work), on_stack(_MOMENT_LANES, "float64")
        job = words(tile[tiles.JOB])
        width, keeps_zeros = job[table.SIZE + 2], convert(job[table.MODE], "int32") == 0
        for c in range(job[table.CHANNELS]):
            number = convert(0, "int64")
            total = squares = convert(0, "float64")
            low, high = convert(math.inf, row), convert(-math.inf, row)
            for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
                    for x in range(0, width, ROW):
                        count = min(ROW, width - x)
                        read(tile, row, c, z, y, x, count)
                        for i in range(0, count, LANES):
                            values = load(row + i)
                            used = (lane_numbers() < count - i) & (keeps_zeros | (values != 0))
                            wide = convert(where(used, values, 0), "float64")
                            number = number + convert(used, "int64")
                            total, squares = total + wide, multiply_add(wide, wide, squares)
                            low, high = where(used, least(values, low), low), where(used, greatest(values, high), high)
            store(lanes, convert(number, "float64"))
            store(lanes + LANES, total)
            store(lanes + 2 * LANES, squares)
            store(lanes + 3 * LANES, convert(low, "float64"))
            store(lanes + 4 * LANES, convert(high, "float64"))
            place = c * job[table.TARGET_STRIDES] + tile[tiles.NUMBER] * job[table.TARGET_STRIDES + 1]
            moments = pointer(job[table.TARGET], "float64", "float64") + place
            for lane in range(LANES):
                for moment in range(3):
                    moments[moment] = moments[moment] + lanes[moment * LANES + lane]
                moments[3] = min(moments[3], lanes[3 * LANES + lane])
                moments[4] = max(moments[4], lanes[4 * LANES + lane])

    return walk
