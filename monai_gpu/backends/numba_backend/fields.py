"""Reading dense fields: the operands of pointwise ops, and the part of a warp's coordinates that comes from one."""

from __future__ import annotations

from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline
from monai_gpu.backends.numba_backend.memory import address_of, load, pointer, reverse, store
from monai_gpu.backends.numba_backend.tiles import offset
from monai_gpu.backends.numba_backend.vectors import LANES, convert, multiply_add


@inline
def read_lanes(row: Any, stride: int, i: int, low: int, high: int, spare: Any) -> Any:
    """A vector of a field's `row` from voxel `i` on, through `spare`. Only voxels from `low` to `high` are read."""
    if stride == 0:
        return convert(row[0], spare)
    if low <= i and i + LANES <= high and abs(stride) == 1:
        return load(row + i) if stride == 1 else reverse(load(row + (1 - LANES - i)))
    store(spare, convert(0, spare))
    for voxel in range(max(low, i), min(high, i + LANES)):
        spare[voxel - i] = row[voxel * stride]
    return load(spare)


@inline
def read_shifts(job: Any, rank: int, shifts: Any, pitch: int, z: int, y: int, x: int, count: int) -> None:
    """Fill `rank` float32 rows of `shifts`, `pitch` apart, with the channels of the job's field."""
    displacement = job + job[table.DISPLACEMENT]
    strides = displacement + table.SHIFT_STRIDES
    for channel in range(rank):
        field = pointer(displacement[table.SHIFTS], "float32", "float32") + offset(strides, channel, z, y, x)
        for i in range(0, count, LANES):
            place = shifts + (channel * pitch + i)
            store(place, read_lanes(field, strides[3], i, 0, count, place))


@inline
def shift_along(job: Any, rank: int, axis: int, shifts: Any, pitch: int) -> Any:
    """How far a vector of the voxels that `read_shifts` read moves along `axis` of the window."""
    factors = pointer(address_of(job + (job[table.DISPLACEMENT] + table.DIRECTIONS)), "float32", "float32") + 3 * axis
    total = load(shifts) * factors[0]
    for channel in range(1, rank):
        total = multiply_add(load(shifts + channel * pitch), factors[channel], total)
    return total
