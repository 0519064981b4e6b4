"""Shares a job table among threads in tiles, and stores the rows that a tile's walker makes."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import (
    address_of,
    call,
    claim,
    load,
    load_thirds,
    on_stack,
    pointer,
    prefetch,
    reverse,
    store,
)
from monai_gpu.backends.numba_backend.vectors import LANES, convert
from monai_gpu.core.ops import Code

# What the scheduler gets: two counters from 0, the job table, each thread's scratch, and then a recipe for each job.
_TILES_DEALT, _THREADS_BEGUN, _JOBS, _JOB_COUNT, _ALL_SCRATCH, _SCRATCH_BYTES, _RECIPES = range(7)
DEAL = struct.Struct(f"{_RECIPES}q")
# A recipe says how to run one job. It starts with the addresses of pieces.
WALK, READ, LOCATE, EVALUATE, WRITE, MOVE = range(6)
SOURCE_BYTES, TARGET_BYTES, SOURCE_IS_WORK, TILE_DEPTH, TILE_HEIGHT = range(6, 11)
FORMULAS = 11  # the address of a piece for each pointwise code that the job uses
RECIPE_WORDS = FORMULAS + len(Code)
# A tile, as its walker gets it: the recipe, then these.
TILE_WORDS = RECIPE_WORDS + 9
TABLE, JOB, SCRATCH, ALL_TARGET_BYTES, NUMBER, Z_START, Z_STOP, Y_START, Y_STOP = range(RECIPE_WORDS, TILE_WORDS)

ROW = 256  # walkers make rows in parts of this many voxels, which stay in the first-level cache
_ROWS_AHEAD = 6
_SHORT_TILE = 32  # in tiles no taller than this, the row to ask for is the one in the next plane


@inline
def words(address: int) -> Any:
    return pointer(address, "int64", "int64")


@piece
def scheduler() -> Callable[..., None]:
    def schedule(address: int) -> None:
        """Run tiles until the counter, which all threads share, has passed the last."""
        request, tile = words(address), on_stack(TILE_WORDS, "int64")
        counter, recipes = request + _TILES_DEALT, request + _RECIPES
        tile[TABLE] = request[_JOBS]
        tile[SCRATCH] = request[_ALL_SCRATCH] + claim(request + _THREADS_BEGUN) * request[_SCRATCH_BYTES]
        total = 0
        for index in range(request[_JOB_COUNT]):
            job = words(tile[TABLE]) + index * table.JOB_WORDS
            voxels = job[table.CHANNELS] * job[table.SIZE] * job[table.SIZE + 1] * job[table.SIZE + 2]
            total += voxels * recipes[index * RECIPE_WORDS + TARGET_BYTES]
        tile[ALL_TARGET_BYTES] = total
        number = claim(counter)
        passed = 0
        for index in range(request[_JOB_COUNT]):
            job = words(tile[TABLE]) + index * table.JOB_WORDS
            for word in range(RECIPE_WORDS):
                tile[word] = recipes[index * RECIPE_WORDS + word]
            tile[JOB] = address_of(job)
            depth, height = job[table.SIZE], job[table.SIZE + 1]
            across = (height + tile[TILE_HEIGHT] - 1) // tile[TILE_HEIGHT]
            tiles = (depth + tile[TILE_DEPTH] - 1) // tile[TILE_DEPTH] * across
            while number < passed + tiles:
                tile[NUMBER] = number - passed
                tile[Z_START] = tile[NUMBER] // across * tile[TILE_DEPTH]
                tile[Y_START] = tile[NUMBER] % across * tile[TILE_HEIGHT]
                tile[Z_STOP] = min(tile[Z_START] + tile[TILE_DEPTH], depth)
                tile[Y_STOP] = min(tile[Y_START] + tile[TILE_HEIGHT], height)
                call(tile[WALK], (tile,))
                number = claim(counter)
            passed += tiles

    return schedule


@inline
def offset(strides: Any, c: int, z: int, y: int, x: int) -> int:
    return c * strides[0] + z * strides[1] + y * strides[2] + x * strides[3]


@inline
def _prefetch_later_row(tile: Any, start: int, strides: Any, itemsize: int, count: int) -> None:
    """Rows of a window are too short and far apart for the CPU to see the next ones coming."""
    if abs(strides[3]) == 1:
        ahead = strides[1] if tile[TILE_HEIGHT] <= _SHORT_TILE else _ROWS_AHEAD * strides[2]
        start += (ahead + min(0, strides[3] * count)) * itemsize
        for byte in range(0, count * itemsize + 63, 64):
            prefetch(start + byte)


@inline
def locate_row(tile: Any, c: int, z: int, y: int, x: int) -> int:
    """The address of a voxel of the job's window."""
    job = words(tile[JOB])
    return job[table.SOURCE] + offset(job + table.SOURCE_STRIDES, c, z, y, x) * tile[SOURCE_BYTES]


@inline
def read(tile: Any, row: Any, c: int, z: int, y: int, x: int, count: int) -> None:
    """Fill `row` with voxels of the job's window."""
    start, strides = locate_row(tile, c, z, y, x), words(tile[JOB]) + table.SOURCE_STRIDES
    _prefetch_later_row(tile, start, strides, tile[SOURCE_BYTES], count)
    call(tile[READ], (row, 1, start, strides[3], count))


@inline
def program_of(tile: Any, c: int) -> Any:
    """The job's first instruction for a channel."""
    job = words(tile[JOB])
    return words(tile[TABLE]) + (job[table.PROGRAM] + c * job[table.PROGRAM_STRIDE])


@inline
def store_row(tile: Any, row: Any, c: int, z: int, y: int, x: int, count: int) -> None:
    """Run the job's program on `row`, and store it."""
    job = words(tile[JOB])
    if job[table.PROGRAM_LENGTH]:
        call(tile[EVALUATE], (tile, row, count, c, z, y, x))
    start = job[table.TARGET] + offset(job + table.TARGET_STRIDES, c, z, y, x) * tile[TARGET_BYTES]
    _prefetch_later_row(tile, start, job + table.TARGET_STRIDES, tile[TARGET_BYTES], count)
    call(tile[WRITE], (start, job[table.TARGET_STRIDES + 3], row, 1, count))


@inline
def load_along(voxels: Any, step: int, x: int) -> Any:
    """A vector from voxel `x` on, of a row whose `step` is 1 or -1."""
    return load(voxels + x) if step == 1 else reverse(load(voxels + (1 - LANES - x)))


@inline
def read_lanes(row: Any, step: int, i: int, low: int, high: int, spare: Any) -> Any:
    """A vector of a field's `row` from voxel `i` on, through `spare`. Only voxels from `low` to `high` are read."""
    if step == 0:
        return convert(row[0], spare)
    if low <= i and i + LANES <= high and abs(step) == 1:
        return load_along(row, step, i)
    store(spare, convert(0, spare))
    for voxel in range(max(low, i), min(high, i + LANES)):
        spare[voxel - i] = row[voxel * step]
    return load(spare)


@piece
def row_mover(source: str, work: str, target: str) -> Callable[..., None]:
    def move(to: int, to_step: int, start: int, step: int, count: int) -> None:
        voxels, results = pointer(start, source, work), pointer(to, target, work)
        if to_step == -1:  # the same, from the other end
            voxels, results, step, to_step = voxels + (count - 1) * step, results + (1 - count), -step, 1
        if count >= LANES and to_step == 1 and (abs(step) == 1 or step == 3):  # 3 is one colour of a picture
            for i in range(0, count, LANES):
                x = min(i, count - LANES)  # the last vector overlaps the one before
                store(results + x, load_thirds(voxels + 3 * x) if step == 3 else load_along(voxels, step, x))
        else:
            for x in range(count):
                results[x * to_step] = voxels[x * step]

    return move
