"""The walker for warps. For each row it locates the voxels to read once, then gathers them for every channel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.fields import read_shifts, shift_along
from monai_gpu.backends.numba_backend.memory import (
    address_of,
    call,
    gather,
    gather_pairs,
    load,
    on_stack,
    pointer,
    prefetch,
    store,
)
from monai_gpu.backends.numba_backend.tiles import finish, words
from monai_gpu.backends.numba_backend.vectors import (
    LANES,
    absolute,
    convert,
    floor,
    greatest,
    lane_numbers,
    least,
    multiply_add,
    rint,
    where,
)
from monai_gpu.ops import Padding

# Rows are cut short so that a tile's footprint in the source stays cached, whatever the angle.
_ROW = 128
_WEIGHTS = 6 * _ROW  # for each axis, a row for the lower neighbour and one for the upper
_SHIFTS = 3 * _ROW
_ROUNDING = 1e-5  # of an axis's length; far more than float32 coordinates can be off
_UNUSED = -1.0  # the weight of a voxel that must not count even if it is NaN
_ZEROS, _REFLECTION, _MIRROR = int(Padding.ZEROS), int(Padding.REFLECTION), int(Padding.MIRROR)


@inline
def _offset_ahead(job: Any) -> int:
    """How far from a voxel's source lies that of a voxel which the walk will reach a little later."""
    column, distance = (0, 3) if job[table.SIZE] > 1 else (1, 16)
    factors, total = pointer(address_of(job + table.MATRIX), "float64", "float64"), 0
    for axis in range(3):
        total += round(factors[4 * axis + column] * distance) * job[table.SOURCE_STRIDES + 1 + axis]
    return total


@piece
def warper(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, row = words(address), on_stack(_ROW, work)
        offsets, weights = on_stack(_ROW, "int64"), on_stack(_WEIGHTS, work)
        job = words(tile[tiles.JOB])
        width, itemsize = job[table.SIZE + 2], tile[tiles.SOURCE_BYTES]
        ahead = _offset_ahead(job)
        for x in range(0, width, _ROW):
            count = min(_ROW, width - x)
            for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
                    call(tile[tiles.LOCATE], (job, offsets, weights, z, y, x, count))
                    for c in range(job[table.CHANNELS]):
                        start = job[table.SOURCE] + c * job[table.SOURCE_STRIDES] * itemsize
                        for i in range((3 * y + z) & 7, count, 8):  # a cache line serves many voxels
                            prefetch(start + (offsets[i] + ahead) * itemsize)
                        call(tile[tiles.READ], (job, offsets, weights, start, row, count))
                        finish(tile, row, c, z, y, x, count)

    return walk


@inline
def _fold(points: Any, half_period: int) -> Any:
    """Reflect `points` into [0, half_period]."""
    period = 2 * half_period
    return absolute(points - rint(points / period) * period)


@inline
def _pad(points: Any, size: int, padding: int) -> Any:
    """Coordinates moved inside the window, or under zero padding to at most two voxels from it."""
    if padding == _REFLECTION:
        points = _fold(points + 0.5, size) - 0.5
    elif padding == _MIRROR:
        points = _fold(points, max(size - 1, 1))
    margin = 2 if padding == _ZEROS else 0
    return least(greatest(points, -margin), size - 1 + margin)


@piece
def locator(rank: int, linear: bool, work: str) -> Callable[..., None]:
    def locate(job_at: int, offsets_at: int, weights_at: int, z: int, y: int, x: int, count: int) -> None:
        """Store each voxel's offset, and for a linear warp the weights of the cell that starts there."""
        job, offsets, weights = words(job_at), words(offsets_at), pointer(weights_at, work, work)
        padding, displaced, shifts = job[table.MODE], job[table.DISPLACEMENT] != 0, on_stack(_SHIFTS, "float32")
        if displaced:
            read_shifts(job, rank, shifts, _ROW, z, y, x, count)
        for axis in range(3 - rank, 3):
            factors = pointer(job_at, "float64", "float64") + (table.MATRIX + 4 * axis)
            slope, origin = factors[2], factors[0] * z + factors[1] * y + factors[2] * x + factors[3]
            size, stride = job[table.WINDOW + axis], job[table.SOURCE_STRIDES + 1 + axis]
            lower, upper = weights + 2 * axis * _ROW, weights + (2 * axis + 1) * _ROW
            last, shift = size - 1, 0
            if linear and size > 1:
                last = size - 2
                if stride < 0:  # a cell starts at its lowest address
                    lower, upper, shift = upper, lower, 1
            end, margin = origin + slope * (count + LANES), size * _ROUNDING
            if not displaced and margin < min(origin, end) and max(origin, end) < size - 1 - margin:
                for i in range(0, count, LANES):  # most rows meet no edge
                    points = multiply_add(convert(lane_numbers() + i, weights), slope, origin)
                    whole = floor(points) if linear else rint(points)
                    if linear:
                        store(lower + i, 1 - (points - whole))
                        store(upper + i, points - whole)
                    elif axis == 3 - rank:
                        store(weights + i, convert(0, weights))
                    step = convert(convert(whole, "int32") + shift, "int64") * stride
                    store(offsets + i, step if axis == 3 - rank else step + load(offsets + i))
                continue
            for i in range(0, count, LANES):
                points = multiply_add(convert(lane_numbers() + i, weights), slope, origin)
                if displaced:
                    points = points + convert(shift_along(job, rank, axis, shifts + i, _ROW), weights)
                points = _pad(points, size, padding)
                whole = floor(points) if linear else rint(points)
                wanted = convert(whole, "int32")
                index = least(greatest(wanted, 0), last)
                if linear:
                    far = points - whole
                    near = 1 - far
                    store(lower + i, where(wanted == index, near, where(wanted + 1 == index, far, _UNUSED)))
                    above = where(wanted == index, far, where(wanted - 1 == index, near, _UNUSED))
                    store(upper + i, above if size > 1 else convert(_UNUSED, weights))
                else:
                    inside = convert(0, weights) if axis == 3 - rank else load(weights + i)
                    store(weights + i, where(wanted == index, inside, _UNUSED))
                step = convert(index + shift, "int64") * stride
                store(offsets + i, step if axis == 3 - rank else step + load(offsets + i))

    return locate


@piece
def nearest_gatherer(source: str, work: str) -> Callable[..., None]:
    def collect(job_at: int, offsets_at: int, weights_at: int, start: int, row_at: int, count: int) -> None:
        offsets, weights = words(offsets_at), pointer(weights_at, work, work)
        voxels, row = pointer(start, source, work), pointer(row_at, work, work)
        for i in range(0, count, LANES):
            store(row + i, where(load(weights + i) >= 0, gather(voxels, offsets + i), 0))

    return collect


@inline
def _blend(lower: Any, upper: Any, weights: Any) -> Any:
    below, above = load(weights), load(weights + _ROW)
    part = where(below >= 0, lower * below, 0)
    return where(above >= 0, multiply_add(upper, above, part), part)


@inline
def _along_x(voxels: Any, offsets: Any, weights: Any, step: int) -> Any:
    if step == 1:
        lower, upper = gather_pairs(voxels, offsets)
    else:
        lower, upper = gather(voxels, offsets), gather(voxels + step, offsets)
    return _blend(lower, upper, weights + 4 * _ROW)


@inline
def _cell_step(job: Any, axis: int) -> int:
    return abs(job[table.SOURCE_STRIDES + 1 + axis]) if job[table.WINDOW + axis] > 1 else 0


@piece
def linear_gatherer(rank: int, source: str, work: str) -> Callable[..., None]:
    def collect(job_at: int, offsets_at: int, weights_at: int, start: int, row_at: int, count: int) -> None:
        job, offsets, weights = words(job_at), words(offsets_at), pointer(weights_at, work, work)
        row = pointer(row_at, work, work)
        dz, dy, dx = _cell_step(job, 0), _cell_step(job, 1), _cell_step(job, 2)
        for side in range(rank - 1):  # the near plane of the cell, then in 3D the far one
            voxels = pointer(start, source, work) + side * dz
            for i in range(0, count, LANES):
                top = _along_x(voxels, offsets + i, weights + i, dx)
                bottom = _along_x(voxels + dy, offsets + i, weights + i, dx)
                plane = _blend(top, bottom, weights + (2 * _ROW + i))
                store(row + i, _blend(load(row + i), plane, weights + i) if side else plane)

    return collect
