"""The walker for warps. It locates the voxels of a few rows once, then gathers them for every channel."""

from __future__ import annotations

import math
from collections.abc import Callable

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import memory, tiles, vectors
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.copies import read_lanes
from monai_gpu.backends.numba_backend.memory import Pointer, address_of, call, gather, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.tiles import doubles, offset, padded, store_rows, words
from monai_gpu.backends.numba_backend.vectors import LANES, Vector, clamp, convert, floor, multiply_add, rint, where
from monai_gpu.core.ops import Padding

# Rows are cut short so that a tile's footprint in the source stays cached, whatever the angle.
_ROW = 128
_BLOCK = 512  # voxels that are located together: rows, each filled up to whole vectors
_PER_AXIS = 3 * _BLOCK
_WEIGHTS = 2 * _PER_AXIS  # for each axis, a block for the lower neighbour and one for the upper
_ROUNDING = 1e-5  # of an axis's length; far more than float32 coordinates can be off
_UNUSED = -0.0  # the weight of a voxel that must not count even if it is NaN; no other weight has a sign
_ZEROS, _REFLECTION, _MIRROR = int(Padding.ZEROS), int(Padding.REFLECTION), int(Padding.MIRROR)
# A `Grid` stands in the place of a warp's displacement, and has these words.
_LINES = 0  # for each axis of the result, where its coordinates start
_PLACES = 3  # and which of z, y and x it is
_FUSES = 6  # whether products are added unrounded
_THETA = 7  # for each axis of the source, a row of theta, and the scale and the shift that lead from there to voxels


@inline
def _offset_ahead(job: Pointer) -> int:
    """How far from a voxel's source lies that of a voxel which the walk will reach a little later."""
    column, distance = (0, 3) if job[table.SIZE] > 1 else (1, 16)
    factors, total = doubles(address_of(job + table.MATRIX)), 0
    for axis in range(3):
        total += round(factors[4 * axis + column] * distance) * job[table.SOURCE_STRIDES + 1 + axis]
    return total


@piece
def warper(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, block = words(address), on_stack(_BLOCK, work)
        offsets, weights = on_stack(_BLOCK, "int64"), on_stack(_WEIGHTS, work)
        job = words(tile[tiles.JOB])
        width, itemsize = job[table.SIZE + 2], tile[tiles.SOURCE_BYTES]
        ahead, phase = _offset_ahead(job), 0
        for x in range(0, width, _ROW):
            count = min(_ROW, width - x)
            pitch = padded(count)
            height = _BLOCK // pitch
            for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP], height):
                    rows, phase = min(height, tile[tiles.Y_STOP] - y), (phase + 1) & 3
                    call(tile[tiles.LOCATE], (job, offsets, weights, z, y, x, count, rows))
                    for c in range(job[table.CHANNELS]):
                        start = job[table.SOURCE] + c * job[table.SOURCE_STRIDES] * itemsize
                        call(tile[tiles.READ], (job, offsets, weights, start, block, rows * pitch, ahead, phase))
                        store_rows(tile, block, rows, c, z, y, x, count)

    return walk


@inline
def _fold(points: Vector, half_period: int) -> Vector:
    """Reflect `points` into [0, half_period]."""
    period = 2 * half_period
    return vectors.absolute(points - rint(points / period) * period)


@inline
def _origin(factors: Pointer, z: int, y: int, x: int) -> float:
    return factors[0] * z + factors[1] * y + factors[2] * x + factors[3]


@inline
def _is_inside(top: float, bottom: float, along: float, size: int) -> bool:
    """Whether rows that start between these two coordinates, and move on by `along`, meet no edge."""
    low, high = min(top, bottom) + min(along, 0), max(top, bottom) + max(along, 0)
    return math.isfinite(top + bottom + along) and size * _ROUNDING < low and high < size - 1 - size * _ROUNDING


@inline
def _store_offsets(job: Pointer, rank: int, offsets: Pointer, indices: Pointer, count: int) -> None:
    strides, reach = job + (table.SOURCE_STRIDES + 1), 0
    for axis in range(3 - rank, 3):
        reach += abs(strides[axis]) * job[table.WINDOW + axis]
    z, y, x = strides[0], strides[1], strides[2]
    if reach < 1 << 31:  # AVX2 has no product of 64-bit integers
        for i in range(0, count, LANES):
            total = load(indices + (2 * _BLOCK + i)) * x + load(indices + (_BLOCK + i)) * y
            store(offsets + i, convert(total + load(indices + i) * z if rank == 3 else total, offsets))
    else:
        for i in range(count):
            offsets[i] = indices[2 * _BLOCK + i] * x + indices[_BLOCK + i] * y + (indices[i] * z if rank == 3 else 0)


@inline
def _pad(points: Vector, size: int, padding: int) -> Vector:
    """Coordinates moved inside the window, or under zero padding to at most two voxels from it."""
    if padding == _REFLECTION:
        points = _fold(points + 0.5, size) - 0.5
    elif padding == _MIRROR:
        points = _fold(points, max(size - 1, 1))
    margin = 2 if padding == _ZEROS else 0
    return clamp(points, -margin, size - 1 + margin)


@inline
def _store_shifts(job: Pointer, rank: int, given: Pointer, z: int, y: int, x: int, count: int) -> None:
    """How far the job's displacement moves the voxels of a row, in a block for each axis of the window."""
    displacement, spare = job + job[table.DISPLACEMENT], on_stack(LANES, "float32")
    strides = displacement + table.SHIFT_STRIDES
    factors = pointer(address_of(displacement + table.DIRECTIONS), spare, spare)
    field = pointer(displacement[table.SHIFTS], spare, spare) + offset(strides, 0, z, y, x)
    for i in range(0, count, LANES):
        first = read_lanes(field, strides[3], i, count, spare)
        second = read_lanes(field + strides[0], strides[3], i, count, spare)
        third = read_lanes(field + 2 * strides[0], strides[3], i, count, spare) if rank == 3 else first
        for axis in range(3 - rank, 3):
            total = multiply_add(second, factors[3 * axis + 1], first * factors[3 * axis])
            total = multiply_add(third, factors[3 * axis + 2], total) if rank == 3 else total
            store(given + (axis * _BLOCK + i), convert(total, given))


@inline
def _own(grid: Pointer, axis: int, z: int, y: int, x: int) -> Vector:
    """The coordinates along one axis of a grid's result, for a vector of its voxels."""
    line, place = doubles(address_of(grid + grid[_LINES + axis])), grid[_PLACES + axis]
    return load(line + x) if place == 2 else convert(line[y if place else z], line)


@inline
def _store_grid(job: Pointer, given: Pointer, z: int, y: int, x: int, count: int) -> None:
    """A row's points by the sums of torch's `affine_grid`, in its order."""
    grid = job + job[table.DISPLACEMENT]
    for i in range(0, count, LANES):
        first, second, third = _own(grid, 0, z, y, x + i), _own(grid, 1, z, y, x + i), _own(grid, 2, z, y, x + i)
        for axis in range(3):
            theta = doubles(address_of(grid + (_THETA + 6 * axis)))
            if grid[_FUSES]:
                total = multiply_add(first, theta[2], multiply_add(second, theta[1], third * theta[0]))
            else:
                total = third * theta[0] + second * theta[1] + first * theta[2]
            store(given + (axis * _BLOCK + i), convert(((total + theta[3] + 1.0) * theta[4] - theta[5]) * 0.5, given))


@piece
def locator(rank: int, linear: bool, coordinates: str, work: str) -> Callable[..., None]:
    """`coordinates` is "matrix", "displaced" or "grid"."""
    displaced, on_grid = coordinates == "displaced", coordinates == "grid"

    def locate(job_at: int, offsets_at: int, weights_at: int, z: int, y: int, x: int, count: int, rows: int) -> None:
        """Store each voxel's offset, and for a linear warp the weights of its cell.

        A nearest warp has weights only under zero padding: 1 inside the window, and 0 outside.
        """
        job, weights, indices = words(job_at), pointer(weights_at, work, work), on_stack(_PER_AXIS, "int32")
        padding, pitch, given = job[table.MODE], padded(count), on_stack(_PER_AXIS, work)
        for row in range(rows):
            if displaced:
                _store_shifts(job, rank, given + row * pitch, z, y + row, x, count)
            elif on_grid:
                _store_grid(job, given + row * pitch, z, y + row, x, count)
        if not linear and padding == _ZEROS:
            for i in range(0, rows * pitch, LANES):
                store(weights + i, convert(1, weights))
        for axis in range(3 - rank, 3):
            factors = doubles(job_at) + (table.MATRIX + 4 * axis)
            slope, size, cells = factors[2], job[table.WINDOW + axis], indices + axis * _BLOCK
            lower, upper = weights + 2 * axis * _BLOCK, weights + (2 * axis + 1) * _BLOCK
            last = size - 2 if linear and size > 1 else size - 1
            if size > 1 and job[table.SOURCE_STRIDES + 1 + axis] < 0:  # weights are in the order of addresses
                lower, upper = upper, lower
            top, bottom = _origin(factors, z, y, x), _origin(factors, z, y + rows - 1, x)
            inside = not (displaced or on_grid) and _is_inside(top, bottom, slope * (pitch - 1), size)
            for row in range(rows):
                origin, steps = _origin(factors, z, y + row, x), convert(vectors.lane_numbers(), weights)
                start, stop = row * pitch, (row + 1) * pitch
                if inside:
                    for i in range(start, stop, LANES):
                        points, steps = multiply_add(steps, slope, origin), steps + LANES
                        whole = floor(points) if linear else rint(points)
                        if linear:
                            store(lower + i, 1 - (points - whole))
                            store(upper + i, points - whole)
                        store(cells + i, convert(whole, cells))
                else:
                    for i in range(start, stop, LANES):
                        points, steps = multiply_add(steps, slope, origin), steps + LANES
                        if displaced or on_grid:
                            own = load(given + (axis * _BLOCK + i))
                            points = own if on_grid else points + own
                        points = _pad(points, size, padding)
                        whole = floor(points) if linear else rint(points)
                        wanted = convert(whole, cells)
                        index = clamp(wanted, 0, last)
                        if linear:
                            far = points - whole
                            near = 1 - far
                            store(lower + i, where(wanted == index, near, where(wanted + 1 == index, far, _UNUSED)))
                            above = where(wanted == index, far, where(wanted - 1 == index, near, _UNUSED))
                            store(upper + i, above if size > 1 else convert(_UNUSED, weights))
                        elif padding == _ZEROS:
                            store(weights + i, where(wanted == index, load(weights + i), 0))
                        store(cells + i, index)
        _store_offsets(job, rank, words(offsets_at), indices, rows * pitch)

    return locate


@inline
def _prefetch_some(voxels: Pointer, offsets: Pointer, phase: int) -> None:
    """A cache line serves many voxels, so every fourth will do."""
    for lane in range(0, LANES, 4):
        memory.prefetch(voxels + offsets[phase + lane])


@piece
def nearest_gatherer(source: str, work: str) -> Callable[..., None]:
    def collect(
        job_at: int, offsets_at: int, weights_at: int, start: int, block_at: int, count: int, ahead: int, phase: int
    ) -> None:
        offsets, weights = words(offsets_at), pointer(weights_at, work, work)
        voxels, block = pointer(start, source, work), pointer(block_at, work, work)
        masked = words(job_at)[table.MODE] == _ZEROS
        for i in range(0, count, LANES):
            _prefetch_some(voxels + ahead, offsets + i, phase)
            values = gather(voxels, offsets + i)
            store(block + i, where(load(weights + i) > 0, values, 0) if masked else values)

    return collect


@inline
def _blend(lower: Vector, upper: Vector, weights: Pointer) -> Vector:
    part = multiply_add(lower, load(weights), 0)  # so that padding is 0, and not -0
    return multiply_add(upper, load(weights + _BLOCK), part)


@inline
def _is_used(weights: Pointer) -> Vector:
    return vectors.reinterpret(convert(load(weights), "float32"), "int32") >= 0


@inline
def _blend_used(lower: Vector, upper: Vector, weights: Pointer) -> Vector:
    return _blend(where(_is_used(weights), lower, 0), where(_is_used(weights + _BLOCK), upper, 0), weights)


@inline
def _cell_step(job: Pointer, axis: int) -> int:
    return abs(job[table.SOURCE_STRIDES + 1 + axis]) if job[table.WINDOW + axis] > 1 else 0


@piece
def linear_gatherer(rank: int, source: str, work: str) -> Callable[..., None]:
    def collect(
        job_at: int, offsets_at: int, weights_at: int, start: int, block_at: int, count: int, ahead: int, phase: int
    ) -> None:
        job, offsets, weights = words(job_at), words(offsets_at), pointer(weights_at, work, work)
        block, corner = pointer(block_at, work, work), pointer(start, source, work)
        for axis in range(3 - rank, 3):  # a cell starts at its lowest address
            if job[table.SOURCE_STRIDES + 1 + axis] < 0:
                corner = corner + -_cell_step(job, axis)
        dz, dy, dx = _cell_step(job, 0), _cell_step(job, 1), _cell_step(job, 2)
        wz, wy, wx = weights, weights + 2 * _BLOCK, weights + 4 * _BLOCK
        if dy == 1:  # pairs are read along whichever axis is contiguous
            dy, wy, dx, wx = dx, wx, dy, wy
        elif dz == 1:
            dz, wz, dx, wx = dx, wx, dz, wz
        if dx == 1:  # an unused voxel adds zero, unless it is NaN or infinite; then the block is made again below
            total = convert(0, block)
            for side in range(rank - 1):  # the near plane of the cell, then in 3D the far one
                voxels = corner + side * dz
                for i in range(0, count, LANES):
                    _prefetch_some(voxels + ahead, offsets + i, phase)
                    a, b = memory.gather_pairs(voxels, offsets + i)
                    top = _blend(a, b, wx + i)
                    a, b = memory.gather_pairs(voxels + dy, offsets + i)
                    plane = _blend(top, _blend(a, b, wx + i), wy + i)
                    if side:
                        plane = _blend(load(block + i), plane, wz + i)
                    store(block + i, plane)
                    total = total + plane
            if vectors.all_lanes(total == total):
                return
        for side in range(rank - 1):
            voxels = corner + side * dz
            for i in range(0, count, LANES):
                top = _blend_used(gather(voxels, offsets + i), gather(voxels + dx, offsets + i), wx + i)
                bottom = _blend_used(gather(voxels + dy, offsets + i), gather(voxels + (dy + dx), offsets + i), wx + i)
                plane = _blend_used(top, bottom, wy + i)
                store(block + i, _blend_used(load(block + i), plane, wz + i) if side else plane)

    return collect
