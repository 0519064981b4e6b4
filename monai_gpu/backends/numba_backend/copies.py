"""The mover, which is how every walker reads and writes whole rows, and the walker that copies a window."""

from __future__ import annotations

from collections.abc import Callable

import llvmlite.binding

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import memory, tiles
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import Pointer, call, on_stack, pointer, prefetch, store
from monai_gpu.backends.numba_backend.tiles import BLOCK, locate_row, offset, program_of, store_rows, words
from monai_gpu.backends.numba_backend.vectors import LANES, Vector, convert

# A target this large has left the caches before anyone reads it. Non-temporal stores save fetching its old contents.
_NONTEMPORAL_BYTES = 16 << 20
_IS_ZEN = llvmlite.binding.get_host_cpu_name().startswith("znver")  # not every CPU gains from them
_COLUMN = 8  # voxels of a turned line that are read together; more would leave the rows of a block too short


@piece
def mover(source: str, work: str, target: str) -> Callable[..., None]:
    def move(
        to: int,
        to_pitch: int,
        to_step: int,
        to_ahead: int,
        start: int,
        pitch: int,
        step: int,
        ahead: int,
        count: int,
        rows: int,
        nontemporal: int,
    ) -> None:
        """Copy `rows` of `count` voxels. Rows lie a `pitch` apart, voxels a `step`, and those to prefetch `ahead`."""
        voxels, results = pointer(start, source, work), pointer(to, target, work)
        if to_step == -1:  # the same, from the other end
            voxels, results, step, to_step = voxels + (count - 1) * step, results + (1 - count), -step, 1
        if count < LANES or to_step != 1 or (abs(step) != 1 and step != 3):  # 3 is one colour of a picture
            for row in range(rows):
                for x in range(count):
                    results[row * to_pitch + x * to_step] = voxels[row * pitch + x * step]
            return
        for _ in range(rows):
            for i in range(0, count, LANES):
                x = min(i, count - LANES)  # the last vector overlaps the one before
                prefetch(voxels + (ahead + step * i))
                values = memory.load_thirds(voxels + 3 * x) if step == 3 else load_along(voxels, step, x)
                if nontemporal:
                    memory.store_nontemporal(results + x, values)
                else:
                    prefetch(results + (to_ahead + i))
                    store(results + x, values)
            prefetch(voxels + (ahead + step * (count - 1)))
            voxels, results = voxels + pitch, results + to_pitch

    return move


@inline
def load_along(voxels: Pointer, step: int, x: int) -> Vector:
    """A vector from voxel `x` on, of a row whose `step` is 1 or -1."""
    return memory.load(voxels + x) if step == 1 else memory.reverse(memory.load(voxels + (1 - LANES - x)))


@inline
def read_lanes(row: Pointer, step: int, i: int, count: int, spare: Pointer) -> Vector:
    """A vector from voxel `i` on of a field's `row`, which has `count` voxels, by way of `spare`."""
    if step == 0:
        return convert(row[0], spare)
    if i + LANES <= count and abs(step) == 1:
        return load_along(row, step, i)
    store(spare, convert(0, spare))
    for voxel in range(i, min(count, i + LANES)):
        spare[voxel - i] = row[voxel * step]
    return memory.load(spare)


@inline
def _reaches(job: Pointer, program: Pointer, z: int, y: int, rows: int) -> bool:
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
def _bypasses_caches(tile: Pointer, job: Pointer) -> bool:
    """Only rows of whole cache lines may: a line that is stored in part costs many times more."""
    strides, width = job + table.TARGET_STRIDES, job[table.SIZE + 2]
    bits = job[table.TARGET] | (strides[0] | strides[1] | strides[2] | width) * tile[tiles.TARGET_BYTES]
    return tile[tiles.ALL_TARGET_BYTES] >= _NONTEMPORAL_BYTES and bits % memory.CACHE_LINE == 0 and width % LANES == 0


@inline
def _copy_turned(tile: Pointer, block: Pointer, c: int, along_z: bool) -> None:
    """For a source whose lines run along z or y. A few neighbours from each become a column of `block`."""
    job = words(tile[tiles.JOB])
    strides, width = job + table.SOURCE_STRIDES, job[table.SIZE + 2]
    for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP], _COLUMN if along_z else 1):
        for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP], 1 if along_z else _COLUMN):
            rows = min(_COLUMN, tile[tiles.Z_STOP] - z if along_z else tile[tiles.Y_STOP] - y)
            for x in range(0, width, BLOCK // _COLUMN):
                count = min(BLOCK // _COLUMN, width - x)
                pitch, source = tiles.padded(count), (locate_row(tile, c, z, y, x), strides[3], strides[2 - along_z], 0)
                call(tile[tiles.READ], (block, 1, pitch, 0, source, rows, count, 0))
                for plane in range(rows if along_z else 1):
                    store_rows(tile, block + plane * pitch, 1 if along_z else rows, c, z + plane, y, x, count)


@piece
def copier(work: str) -> Callable[..., None]:
    """Takes a block of rows for each call, as most are short. The next block is fetched while this one is worked on."""

    def walk(address: int) -> None:
        tile, block = words(address), on_stack(BLOCK, work)
        job = words(tile[tiles.JOB])
        strides, to_strides = job + table.SOURCE_STRIDES, job + table.TARGET_STRIDES
        width, top, bottom = job[table.SIZE + 2], tile[tiles.Y_START], tile[tiles.Y_STOP]
        nontemporal = 1 if _IS_ZEN and to_strides[3] == 1 and _bypasses_caches(tile, job) else 0
        for c in range(job[table.CHANNELS]):
            if abs(strides[3]) >= LANES:
                _copy_turned(tile, block, c, 0 < abs(strides[1]) < abs(strides[2]))
                continue
            for x in range(0, width, BLOCK):
                count = min(BLOCK, width - x)
                pitch = tiles.padded(count)
                height, held = BLOCK // pitch, (block, pitch, 1, 0)
                for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                    for y in range(top, bottom, height):
                        rows = min(height, bottom - y)
                        ahead = height * strides[2] if y + height < bottom else strides[1] + (top - y) * strides[2]
                        to = job[table.TARGET] + offset(to_strides, c, z, y, x) * tile[tiles.TARGET_BYTES]
                        source = locate_row(tile, c, z, y, x), strides[2], strides[3], ahead
                        target = to, to_strides[2], to_strides[3], rows * to_strides[2]
                        if _reaches(job, program_of(tile, c), z, y, rows):
                            call(tile[tiles.READ], (held, source, count, rows, 0))
                            call(tile[tiles.EVALUATE], (tile, block, pitch, rows, c, z, y, x, count))
                            call(tile[tiles.WRITE], (target, held, count, rows, nontemporal))
                        else:
                            call(tile[tiles.MOVE], (target, source, count, rows, nontemporal))

    return walk
