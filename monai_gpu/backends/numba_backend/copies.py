"""Walkers that copy a window, and run the job's program on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import llvmlite.binding

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import (
    CACHE_LINE,
    address_of,
    call,
    gather,
    on_stack,
    pointer,
    prefetch,
    store,
    store_nontemporal,
)
from monai_gpu.backends.numba_backend.tiles import (
    ROW,
    load_along,
    locate_row,
    offset,
    program_of,
    read,
    store_row,
    words,
)
from monai_gpu.backends.numba_backend.vectors import LANES, lane_numbers

_BLOCK = 1024  # voxels; the next block is fetched from memory while this one is worked on
# A target this large has left the caches before anyone reads it. Non-temporal stores save fetching its old contents.
_NONTEMPORAL_BYTES = 16 << 20
_IS_ZEN = llvmlite.binding.get_host_cpu_name().startswith("znver")  # not every CPU gains from them


def suits(step: int, width: int, to_step: int) -> bool:
    """Whether lines with these strides are contiguous on both sides, and of a length that fits."""
    return abs(step) == 1 == to_step and LANES <= width <= _BLOCK


@piece
def block_mover(source: str, work: str, target: str) -> Callable[..., None]:
    def move(
        to: int, to_pitch: int, start: int, pitch: int, step: int, count: int, rows: int, ahead: int, nontemporal: int
    ) -> None:
        """Make `rows` of `count` voxels, which lie a `step` of 1 or -1 apart. The next ones start `ahead` of these."""
        for row in range(rows):
            voxels, results = pointer(start, source, work) + row * pitch, pointer(to, target, work) + row * to_pitch
            if _IS_ZEN and nontemporal:
                for i in range(0, count, LANES):
                    prefetch(address_of(voxels + (ahead + step * i)))
                    store_nontemporal(results + i, load_along(voxels, step, i))
            else:
                for i in range(0, count, LANES):
                    x = min(i, count - LANES)  # the last vector overlaps the one before
                    prefetch(address_of(voxels + (ahead + step * i)))
                    prefetch(address_of(results + (rows * to_pitch + i)))
                    store(results + x, load_along(voxels, step, x))
            prefetch(address_of(voxels + (ahead + step * (count - 1))))

    return move


@inline
def _depends_on_place(job: Any, program: Any) -> bool:
    for number in range(job[table.PROGRAM_LENGTH]):
        instruction = program + number * table.INSTRUCTION_WORDS
        if instruction[table.KEY] >= 0 or instruction[table.FIELD] or instruction[table.REGION]:
            return True
    return False


@inline
def _reaches(job: Any, program: Any, z: int, y: int, rows: int) -> bool:
    """Whether the program may change a voxel of these rows."""
    for number in range(job[table.PROGRAM_LENGTH]):
        instruction = program + number * table.INSTRUCTION_WORDS
        region = instruction + -instruction[table.REGION]
        if not instruction[table.REGION] or region[table.OUTSIDE]:
            return True
        for index in range(region[table.BOX_COUNT]):
            box = region + (table.BOXES + index * table.BOX_WORDS)
            if box[0] <= z < box[1] and box[2] < y + rows and y < box[3]:
                return True
    return False


@inline
def _bypasses_caches(tile: Any, job: Any) -> bool:
    """Only rows of whole cache lines may: a line that is stored in part costs many times more."""
    strides, width = job + table.TARGET_STRIDES, job[table.SIZE + 2]
    bits = job[table.TARGET] | (strides[0] | strides[1] | strides[2] | width) * tile[tiles.TARGET_BYTES]
    return tile[tiles.ALL_TARGET_BYTES] >= _NONTEMPORAL_BYTES and bits % CACHE_LINE == 0 and width % LANES == 0


@piece
def block_copier(work: str) -> Callable[..., None]:
    """The walker for crops and flips whose rows stay rows. It takes a block of them per call, as most are short."""

    def walk(address: int) -> None:
        tile, block = words(address), on_stack(_BLOCK, work)
        job, evaluate = words(tile[tiles.JOB]), tile[tiles.EVALUATE]
        strides, to_strides = job + table.SOURCE_STRIDES, job + table.TARGET_STRIDES
        width, top, bottom = job[table.SIZE + 2], tile[tiles.Y_START], tile[tiles.Y_STOP]
        pitch, step, to_pitch, padded = strides[2], strides[3], to_strides[2], width + -width % LANES
        height, nontemporal = _BLOCK // padded, int(_bypasses_caches(tile, job))
        for c in range(job[table.CHANNELS]):
            program = program_of(tile, c)
            by_row = _depends_on_place(job, program)
            for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                for y in range(top, bottom, height):
                    rows, start = min(height, bottom - y), locate_row(tile, c, z, y, 0)
                    to = job[table.TARGET] + offset(to_strides, c, z, y, 0) * tile[tiles.TARGET_BYTES]
                    ahead = height * pitch if y + height < bottom else strides[1] + (top - y) * pitch
                    if not _reaches(job, program, z, y, rows):
                        call(tile[tiles.MOVE], (to, to_pitch, start, pitch, step, width, rows, ahead, nontemporal))
                        continue
                    call(tile[tiles.READ], (block, padded, start, pitch, step, width, rows, ahead, 0))
                    if by_row:
                        for row in range(rows):
                            for x in range(0, width, ROW):
                                part = block + (row * padded + x)
                                call(evaluate, (tile, part, min(ROW, width - x), c, z, y + row, x))
                    else:
                        call(evaluate, (tile, block, rows * padded, c, z, y, 0))
                    call(tile[tiles.WRITE], (to, to_pitch, block, padded, 1, width, rows, 0, nontemporal))

    return walk


_TURNED_BLOCK = ROW * LANES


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
                    call(tile[tiles.READ], (block + i * LANES, 1, start + i * step, stride, rows))
                for lane in range(rows):
                    for i in range(0, count, LANES):
                        store(row + i, gather(block + (i * LANES + lane), places))
                    store_row(tile, row, c, z + lane * along_z, y + lane * (not along_z), x, count)


@piece
def row_copier(may_turn: bool, work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, row, block = words(address), on_stack(ROW, work), on_stack(_TURNED_BLOCK, work)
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
