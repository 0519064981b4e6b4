"""The part of a warp's coordinates that comes from a dense field."""

from __future__ import annotations

from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline
from monai_gpu.backends.numba_backend.memory import address_of, load, pointer, reverse, store
from monai_gpu.backends.numba_backend.tiles import offset
from monai_gpu.backends.numba_backend.vectors import LANES, multiply_add


@inline
def read_shifts(job: Any, rank: int, shifts: Any, pitch: int, z: int, y: int, x: int, count: int) -> None:
    """Fill `rank` float32 rows of `shifts`, `pitch` apart, with the channels of the job's field. Spare lanes get 0."""
    displacement = job + job[table.DISPLACEMENT]
    strides = displacement + table.SHIFT_STRIDES
    for channel in range(rank):
        field = pointer(displacement[table.SHIFTS], "float32", "float32") + offset(strides, channel, z, y, x)
        row, whole = shifts + channel * pitch, count - count % LANES if abs(strides[3]) == 1 else 0
        for i in range(0, whole, LANES):
            store(row + i, load(field + i) if strides[3] == 1 else reverse(load(field + (1 - LANES - i))))
        for i in range(whole, count + -count % LANES):
            row[i] = field[i * strides[3]] if i < count else 0.0


@inline
def shift_along(job: Any, rank: int, axis: int, shifts: Any, pitch: int) -> Any:
    """How far a vector of the voxels that `read_shifts` read moves along `axis` of the window."""
    factors = pointer(address_of(job + (job[table.DISPLACEMENT] + table.DIRECTIONS)), "float32", "float32") + 3 * axis
    total = load(shifts) * factors[0]
    for channel in range(1, rank):
        total = multiply_add(load(shifts + channel * pitch), factors[channel], total)
    return total
