"""Shares a job table among threads in tiles, and reads and stores rows for the *walker* that works through a tile."""

from __future__ import annotations

import struct
from collections.abc import Callable

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import Pointer, address_of, call, claim, on_stack, pointer
from monai_gpu.backends.numba_backend.vectors import LANES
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

BLOCK = 1024  # the most voxels that a walker holds at a time, which stay in the first-level cache
_ROWS_AHEAD = 6  # what to prefetch: rows are too short and far apart for the CPU to see them coming


@inline
def words(address: int) -> Pointer:
    return pointer(address, "int64", "int64")


@inline
def doubles(address: int) -> Pointer:
    return pointer(address, "float64", "float64")


@inline
def padded(count: int) -> int:
    """How far apart a block's rows of `count` voxels lie."""
    return count + -count % LANES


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
def offset(strides: Pointer, c: int, z: int, y: int, x: int) -> int:
    return c * strides[0] + z * strides[1] + y * strides[2] + x * strides[3]


@inline
def locate_row(tile: Pointer, c: int, z: int, y: int, x: int) -> int:
    """The address of a voxel of the job's window."""
    job = words(tile[JOB])
    return job[table.SOURCE] + offset(job + table.SOURCE_STRIDES, c, z, y, x) * tile[SOURCE_BYTES]


@inline
def read(tile: Pointer, block: Pointer, pitch: int, rows: int, axis: int, place: tuple, count: int) -> None:
    """Fill `block` with `rows` of the job's window, from the voxel at `place` on along `axis`: 1 is z, and 2 is y."""
    strides, (c, z, y, x) = words(tile[JOB]) + table.SOURCE_STRIDES, place
    source = locate_row(tile, c, z, y, x), strides[axis], strides[3], _ROWS_AHEAD * strides[2]
    call(tile[READ], (block, pitch, 1, 0, source, count, rows, 0))


@inline
def program_of(tile: Pointer, c: int) -> Pointer:
    """The job's first instruction for a channel."""
    job = words(tile[JOB])
    return words(tile[TABLE]) + (job[table.PROGRAM] + c * job[table.PROGRAM_STRIDE])


@inline
def store_rows(tile: Pointer, block: Pointer, rows: int, c: int, z: int, y: int, x: int, count: int) -> None:
    """Run the job's program on the `rows` of `block`, and store them."""
    job, pitch = words(tile[JOB]), padded(count)
    if job[table.PROGRAM_LENGTH]:
        call(tile[EVALUATE], (tile, block, pitch, rows, c, z, y, x, count))
    strides = job + table.TARGET_STRIDES
    to = job[table.TARGET] + offset(strides, c, z, y, x) * tile[TARGET_BYTES]
    call(tile[WRITE], (to, strides[2], strides[3], _ROWS_AHEAD * strides[2], block, pitch, 1, 0, count, rows, 0))
