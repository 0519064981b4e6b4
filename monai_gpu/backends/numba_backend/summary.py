"""Gathers the moments of tiles, and summarises them in one call, which costs a tenth of torch's many small ones."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch

from monai_gpu.backends import table, torch_backend
from monai_gpu.backends.numba_backend import tiles, vectors
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import Pointer, load, on_stack
from monai_gpu.backends.numba_backend.tiles import BLOCK, doubles, padded, read, words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, greatest, least, sum_of_lanes, where
from monai_gpu.core.backend import MOMENTS
from monai_gpu.core.ops import Statistic

_COLUMNS = len(Statistic)
_LEAST_SPREAD = 2.0**-20  # of the sum of squares, below which too few of its digits are left


@inline
def _sum_tile(tile: Pointer, block: Pointer, c: int, pivot: float) -> tuple[int, float, float, float, float]:
    """The count, the sums of the distances from `pivot` and of their squares, the minimum and the maximum."""
    job = words(tile[tiles.JOB])
    width, keeps_zeros = job[table.SIZE + 2], convert(job[table.MODE], "int32") == 0
    numbers = convert(0, "int64")
    totals = squares = convert(0, "float64")
    lows, highs = convert(math.inf, block), convert(-math.inf, block)
    for x in range(0, width, BLOCK):
        count = min(BLOCK, width - x)
        height = BLOCK // padded(count)
        for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
            for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP], height):
                rows = min(height, tile[tiles.Y_STOP] - y)
                read(tile, block, padded(count), rows, 2, (c, z, y, x), count)
                for row in range(rows):
                    for i in range(0, count, LANES):
                        values = load(block + (row * padded(count) + i))
                        used = (vectors.lane_numbers() < count - i) & (keeps_zeros | (values != 0))
                        wide = convert(where(used, values - pivot, 0), "float64")
                        numbers = numbers + convert(used, "int64")
                        totals, squares = totals + wide, vectors.multiply_add(wide, wide, squares)
                        lows = where(used, least(values, lows), lows)
                        highs = where(used, greatest(values, highs), highs)
    low, high = vectors.least_lane(lows), vectors.greatest_lane(highs)
    return sum_of_lanes(numbers), sum_of_lanes(totals), sum_of_lanes(squares), low, high


@piece
def reducer(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        """Store the tile's moments at the job's target, whose first two strides step by channel and by tile.

        Only a tile whose mean is so large that its sums cancel is read again, for the distances from its minimum.
        """
        tile, block = words(address), on_stack(BLOCK, work)
        job = words(tile[tiles.JOB])
        for c in range(job[table.CHANNELS]):
            pivot = 0.0
            count, total, squares, low, high = _sum_tile(tile, block, c, 0.0)
            spread = squares - total * (total / count)
            if low >= high:
                total, spread = count * low if count else 0.0, 0.0
            elif not math.isfinite(total):
                spread = math.inf
            elif not spread > squares * _LEAST_SPREAD:
                pivot = low
                _, total, squares, _, _ = _sum_tile(tile, block, c, pivot)
                spread = squares - total * (total / count) if squares < math.inf else squares
            place = c * job[table.TARGET_STRIDES] + tile[tiles.NUMBER] * job[table.TARGET_STRIDES + 1]
            moments = doubles(job[table.TARGET]) + place
            moments[0], moments[1], moments[3], moments[4] = count, total + count * pivot, low, high
            moments[2] = squares if math.isnan(squares) else max(spread, 0.0)

    return walk


@piece
def summariser() -> Callable[..., None]:
    def summary(moments_at: int, results_at: int, lines: int, parts: int) -> None:
        """Write a row of `Statistic`s, in their order, from each `parts` rows of moments."""
        for line in range(lines):
            count = total = within = between = 0.0
            low, high = math.inf, -math.inf
            for part in range(line * parts, (line + 1) * parts):
                row = doubles(moments_at) + part * MOMENTS
                count, total, within = count + row[0], total + row[1], within + row[2]
                low, high = min(low, row[3]), max(high, row[4])
            flat, size = low >= high, max(count, 1.0)
            mean = total / size
            for part in range(line * parts, (line + 1) * parts):
                row = doubles(moments_at) + part * MOMENTS
                between += (row[1] - row[0] * mean) ** 2 / max(row[0], 1.0)
            spread = 0.0 if flat else within + between
            std, span = math.sqrt(spread / size), high - low
            plain = (low, high, span, mean, std, math.sqrt(spread / (count - 1)))
            guarded = (1.0 if flat else span, 1.0 if std == 0 else std, low if flat else 1.0)
            result = doubles(results_at) + line * _COLUMNS
            for column, value in enumerate(plain + guarded):
                result[column] = math.nan if math.isnan(within) else value

    return summary


def summarise(moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
    if moments.requires_grad:
        return torch_backend.summarise(moments, channel_wise)
    moments = moments.contiguous()
    probes, channels, parts, _ = moments.shape
    rows = channels if channel_wise else 1
    results = torch.from_numpy(np.empty((probes, rows, _COLUMNS)))
    summariser().ctypes(moments.data_ptr(), results.data_ptr(), probes * rows, parts * channels // rows)
    return results
