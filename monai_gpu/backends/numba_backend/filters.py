"""Walkers for separable filters. They combine whole rows along z and y, and apply the taps along x last."""

from __future__ import annotations

from collections.abc import Callable

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import memory, tiles, vectors
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.memory import Pointer, address_of, gather, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.tiles import BLOCK, locate_row, padded, read, store_rows, words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, multiply_add, where

_ROW = 256  # rows are made in parts of this many voxels
_FIRST, _COUNT, _DIVISOR, _WEIGHTS = range(4)  # the rows of `Taps.packed`


def scratch_bytes(deep: int, tall: int, wide: int, width: int) -> int:
    """Room for the rows that the walkers keep, given the most taps along each axis and the width of the window."""
    return 128 + 8 * (2 * tall + deep + (tall + deep + 1) * (width + 2 * wide + 3 * LANES))  # no shared cache line


@inline
def _taps(tile: Pointer, axis: int) -> tuple[Pointer, int, int]:
    """An axis's packed taps from the first output used, the length of their rows, and the most taps of an output."""
    entry = words(tile[tiles.JOB]) + (table.TAPS + 4 * axis)
    return pointer(tile[tiles.TABLE] + 8 * entry[0], "int32", "int32") + entry[3], entry[1], entry[2]


@inline
def _columns(taps: Pointer, length: int, count: int, starts: Pointer) -> tuple[int, int]:
    """The range of columns that `count` outputs read. Each output's place in that range goes to `starts`."""
    low, high = 1 << 31, -(1 << 31)
    for i in range(count):
        if taps[_COUNT * length + i]:
            low, high = min(low, taps[i]), max(high, taps[i] + taps[_COUNT * length + i])
    for i in range(padded(count)):
        starts[i] = taps[i] - low if i < count and taps[_COUNT * length + i] else 0
    return (low, high) if low < high else (0, 0)


@inline
def _is_consecutive(starts: Pointer) -> bool:
    return vectors.all_lanes(load(starts) == vectors.lane_numbers() + starts[0])


@inline
def _hold_row(tile: Pointer, block: Pointer, rows: int, place: tuple, count: int) -> tuple[Pointer, int]:
    """Where the next row goes, and how many are held. `block` is stored once it is full or ends the tile."""
    (c, z, y, x), pitch = place, padded(count)
    if (rows + 1) * pitch <= BLOCK and y + 1 < tile[tiles.Y_STOP]:
        return block + rows * pitch, rows
    store_rows(tile, block, rows, c, z, y + 1 - rows, x, count)
    return block, 0


@piece
def taker(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, block, starts = words(address), on_stack(BLOCK, work), on_stack(_ROW, "int32")
        row, rows = block, 0
        job, line = words(tile[tiles.JOB]), pointer(tile[tiles.SCRATCH], work, work)
        fill = convert(pointer(address_of(job + table.FILL), work, work)[0], row)
        z_taps, z_length, _ = _taps(tile, 0)
        y_taps, y_length, _ = _taps(tile, 1)
        x_taps, x_length, _ = _taps(tile, 2)
        for x in range(0, job[table.SIZE + 2], _ROW):
            count = min(_ROW, job[table.SIZE + 2] - x)
            low, high = _columns(x_taps + x, x_length, count, starts)
            for c in range(job[table.CHANNELS]):
                for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                    for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
                        inside = z_taps[_COUNT * z_length + z] * y_taps[_COUNT * y_length + y]
                        if inside:
                            read(tile, line, 0, 1, 2, (c, z_taps[z], y_taps[y], low), high - low)
                        for i in range(0, count, LANES):
                            used = load(x_taps + (_COUNT * x_length + x + i)) * inside > 0
                            values = load(line + starts[i]) if _is_consecutive(starts + i) else gather(line, starts + i)
                            store(row + i, where(used, values, fill))
                        row, rows = _hold_row(tile, block, rows + 1, (c, z, y, x), count)

    return walk


@inline
def _clear(line: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(line + i, convert(0, line))


@inline
def _combine(line: Pointer, rows: Pointer, weights: Pointer, pitch: int, taps: int, count: int) -> None:
    """Store the weighted sum of the `taps` rows whose addresses are in `rows`. Weights lie `pitch` apart."""
    for step in range(0, count, LANES):
        i = max(min(step, count - LANES), 0)
        total = convert(0, line)
        for k in range(taps):
            total = multiply_add(load(pointer(rows[k], line, line) + i), weights[k * pitch], total)
        store(line + i, total)


@inline
def _reach(taps: Pointer, length: int, i: int, size: int) -> tuple[int, int]:
    """Which of output `i`'s taps fall inside the window."""
    return max(0, -taps[i]), min(taps[_COUNT * length + i], size - taps[i])


@inline
def _along_x(
    row: Pointer, line: Pointer, starts: Pointer, taps: Pointer, length: int, most: int, count: int, divisor: float
) -> None:
    floats = pointer(address_of(taps), "float32", line)
    for i in range(0, count, LANES):
        counts, weights, total = load(taps + (_COUNT * length + i)), floats + (_WEIGHTS * length + i), convert(0, row)
        if _is_consecutive(starts + i):
            for k in range(most):
                values = load(line + (starts[i] + k))
                total = where(counts > k, multiply_add(values, load(weights + k * length), total), total)
        else:
            for k in range(0, most, 2):  # what is read beyond an odd number of taps does not count
                first, second = memory.gather_pairs(line + k, starts + i)
                total = where(counts > k, multiply_add(first, load(weights + k * length), total), total)
                later = load(weights + min(k + 1, most - 1) * length)
                total = where(counts > k + 1, multiply_add(second, later, total), total)
        store(row + i, total / (load(floats + (_DIVISOR * length + i)) * divisor))


@piece
def filterer(work: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, block, starts = words(address), on_stack(BLOCK, work), on_stack(_ROW, "int32")
        row, rows = block, 0
        job = words(tile[tiles.JOB])
        z_taps, z_length, deep = _taps(tile, 0)
        y_taps, y_length, slots = _taps(tile, 1)
        x_taps, x_length, most = _taps(tile, 2)
        z_floats = pointer(address_of(z_taps), "float32", work)
        y_floats = pointer(address_of(y_taps), "float32", work)
        # Rows that are combined along z wait in a ring, as neighbouring outputs share most of them.
        held = words(tile[tiles.SCRATCH])
        y_rows, z_rows = held + slots, held + 2 * slots
        pitch = (job[table.WINDOW + 2] + 2 * most + 3 * LANES) // LANES * LANES
        line = pointer((address_of(z_rows + deep) + 63) // 64 * 64, work, work)
        row_bytes = job[table.SOURCE_STRIDES + 2] * tile[tiles.SOURCE_BYTES]
        ring, terms = line + pitch, line + (1 + slots) * pitch
        for x in range(0, job[table.SIZE + 2], _ROW):
            count = min(_ROW, job[table.SIZE + 2] - x)
            low, high = _columns(x_taps + x, x_length, count, starts)
            left = max(low, 0)
            span = max(min(high, job[table.WINDOW + 2]) - left, 0)
            in_place = tile[tiles.SOURCE_IS_WORK] and job[table.SOURCE_STRIDES + 3] == 1 and span >= LANES
            _clear(line, high - low)
            inner = line + (left - low)
            for c in range(job[table.CHANNELS]):
                for z in range(tile[tiles.Z_START], tile[tiles.Z_STOP]):
                    z_start, z_stop = _reach(z_taps, z_length, z, job[table.WINDOW])
                    near, z_weights = z_taps[z] + z_start, z_floats + ((_WEIGHTS + z_start) * z_length + z)
                    as_is = in_place and z_stop - z_start == 1 and z_weights[0] == 1  # as in 2D: nothing to combine
                    plane = locate_row(tile, c, near, 0, left)
                    for slot in range(slots):
                        held[slot] = -1
                    for y in range(tile[tiles.Y_START], tile[tiles.Y_STOP]):
                        y_start, y_stop = _reach(y_taps, y_length, y, job[table.WINDOW + 1])
                        slot = 0 if as_is else (y_taps[y] + y_start) % slots
                        for j in range(y_stop - y_start):
                            source_y = y_taps[y] + y_start + j
                            if as_is:
                                y_rows[j] = plane + source_y * row_bytes
                                continue
                            y_rows[j] = address_of(ring + slot * pitch)
                            if held[slot] != source_y:
                                held[slot] = source_y
                                if not in_place:
                                    read(tile, terms, pitch, z_stop - z_start, 1, (c, near, source_y, left), span)
                                for k in range(z_stop - z_start):
                                    own = locate_row(tile, c, near + k, source_y, left)
                                    z_rows[k] = own if in_place else address_of(terms + k * pitch)
                                _combine(ring + slot * pitch, z_rows, z_weights, z_length, z_stop - z_start, span)
                            slot = slot + 1 if slot + 1 < slots else 0
                        y_weights = y_floats + ((_WEIGHTS + y_start) * y_length + y)
                        _combine(inner, y_rows, y_weights, y_length, y_stop - y_start, span)
                        if span < LANES:  # the one vector spilled into the padding
                            _clear(inner + span, LANES)
                        divisor = z_floats[_DIVISOR * z_length + z] * y_floats[_DIVISOR * y_length + y]
                        _along_x(row, line, starts, x_taps + x, x_length, most, count, divisor)
                        row, rows = _hold_row(tile, block, rows + 1, (c, z, y, x), count)

    return walk
