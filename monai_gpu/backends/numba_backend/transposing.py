"""Copies and filters of large volumes whose axes lie in memory in another order than those of their result.

A scan is one: its file is in Fortran order. The job's axes are swapped so that x is the source's fastest and z the
target's. Its usual walker then fills a tile in the cache, which is transposed on its way out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import intrinsic, piece
from monai_gpu.backends.numba_backend.memory import address_of, call, on_stack, pointer
from monai_gpu.backends.numba_backend.tiles import offset, words
from monai_gpu.backends.numba_backend.vectors import I32, I64, LANES
from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import Filter, Warp
from monai_gpu.core.rows import first
from monai_gpu.core.tensors import LARGE_VOXELS
from monai_gpu.core.views import View

_DEPTH = 64
_TILE_BYTES = 256 << 10
INTEGERS = {1: "uint8", 2: "uint16", 4: "int32", 8: "int64"}
_INNER = tiles.LOCATE  # where the recipe keeps the usual walker; only warps locate
_JOB_WORDS, _TILE_WORDS = table.JOB_WORDS, tiles.TILE_WORDS


def swap_axes(job: Job, rows: np.ndarray) -> list[bool]:
    """Put the axes of a job's `rows` in the order that suits their memory. Says which rows must be transposed."""
    stage = job.stage
    voxels = max(math.prod(first(job.target.size)), math.prod(first(stage.window.shape))) * stage.channels[0]
    if voxels < LARGE_VOXELS or type(stage.sampler) is Warp:
        return []
    if any(op.follows_places for op, _ in stage.program):
        return []
    return [swap_row(row, type(stage.sampler) is Filter) for row in rows]


def swap_row(row: np.ndarray, filters: bool) -> bool:
    sizes = row[table.CHANNELS : table.CHANNELS + 4].tolist()
    sources, targets = (np.abs(row[word : word + 4]).tolist() for word in (table.SOURCE_STRIDES, table.TARGET_STRIDES))
    # An image without a channel axis has its first axis in that place.
    movable = range(int(filters or row[table.PROGRAM_STRIDE] > 0 or sources[0] != 1), 4)
    reads, writes = (
        next((axis for axis in reversed(movable) if strides[axis] in quick and sizes[axis] >= LANES), None)
        for strides, quick in ((sources, (1, 3)), (targets, (1,)))
    )
    if reads is None or reads == 3 == (writes or 3):
        return False
    order = [axis for axis in range(4) if axis not in (reads, writes)]
    order[movable.start :] = sorted(order[movable.start :], key=lambda axis: (sizes[axis] > 1, -sources[axis]))
    order = [*order, reads] if writes in (None, reads) else [order[0], writes, order[1], reads]
    for word in table.SOURCE_STRIDES, table.CHANNELS, table.TARGET_STRIDES:
        row[word : word + 4] = row[word : word + 4][order]
    if filters:
        spatial = np.array(order[1:]) - 1
        row[table.WINDOW : table.WINDOW + 3] = row[table.WINDOW : table.WINDOW + 3][spatial]
        row[table.TAPS : table.FILL] = row[table.TAPS : table.FILL].reshape(3, 4)[spatial].ravel()
    return writes not in (None, reads)


def in_memory_order(probe: Probe) -> Probe:
    """The same reduction, along the axes of a transposed source as they lie."""
    source, stage = probe
    if type(stage.window.shape) is not tuple or not source.is_transposed(stage.window.shape):
        return probe
    shape, strides = stage.window.shape, stage.window.for_rows(0).walk(source.layout[0, 2:])[:-1]
    axes = tuple(np.lexsort((-np.abs(strides), np.greater(shape, 1))).tolist())
    turn = View.of(tuple(shape[axis] for axis in axes), axes, (0,) * len(axes), (1,) * len(axes))
    return Probe(source, replace(stage, window=stage.window.then(turn)))


def recipes_around(usual: bytes, rows: np.ndarray, transposed: list[bool]) -> tuple[bytes, int]:
    """The recipes of `rows` of which some transpose what the `usual` one makes, and the scratch that they need."""
    recipe = np.frombuffer(usual, np.int64).copy()
    itemsize = int(recipe[tiles.TARGET_BYTES])
    tallest, widest = rows[transposed, table.SIZE + 1 : table.SIZE + 3].max(0).tolist()
    line = _DEPTH * widest * itemsize
    height = max(1, min(_TILE_BYTES // line, tallest))
    recipe[_INNER], recipe[tiles.WALK] = recipe[tiles.WALK], walker(INTEGERS[itemsize]).address
    recipe[[tiles.TILE_DEPTH, tiles.TILE_HEIGHT]] = _DEPTH, height
    return b"".join([recipe.tobytes() if turns else usual for turns in transposed]), line * height


@intrinsic
def _transpose(_: Any, to: Any, to_pitch: Any, start: Any, pitch: Any) -> Any:
    """Copy a square of `LANES` rows, which become columns."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        def row(base: ir.Value, step: ir.Value, number: int) -> ir.Value:
            place = builder.gep(base, [builder.mul(step, I64(number))])
            return builder.bitcast(place, ir.VectorType(to.llvm, LANES).as_pointer())

        half, rows = LANES // 2, [builder.load(row(args[2], args[3], number), align=1) for number in range(LANES)]
        zips = [
            ir.VectorType(I32, LANES)([low + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
            for low in (0, half)
        ]
        for _ in range(LANES.bit_length() - 1):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for number, values in enumerate(rows):
            builder.store(values, row(args[0], args[1], number), align=1)
        return context.get_dummy_value()

    return types.none(to, types.int64, start, types.int64), generate


@piece
def walker(integer: str) -> Callable[..., None]:
    def walk(address: int) -> None:
        tile, inner, own = words(address), on_stack(_TILE_WORDS, "int64"), on_stack(_JOB_WORDS, "int64")
        job, itemsize = words(tile[tiles.JOB]), tile[tiles.TARGET_BYTES]
        for word in range(_TILE_WORDS):
            inner[word] = tile[word]
        for word in range(_JOB_WORDS):
            own[word] = job[word]
        near, far = min(tile[tiles.Z_START], tile[tiles.Z_STOP] - LANES), tile[tiles.Z_STOP]  # a last tile overlaps
        top, width, strides = tile[tiles.Y_START], job[table.SIZE + 2], job + table.TARGET_STRIDES
        plane, held = tile[tiles.TILE_HEIGHT] * width, pointer(tile[tiles.SCRATCH], integer, "int64")
        inner[tiles.JOB], inner[tiles.Z_START], inner[tiles.ALL_TARGET_BYTES] = address_of(own), near, 0
        inner[tiles.SCRATCH] = address_of(held + tile[tiles.TILE_DEPTH] * plane)
        own[table.CHANNELS], own[table.TARGET] = 1, address_of(held) - (near * plane + top * width) * itemsize
        own[table.TARGET_STRIDES + 1], own[table.TARGET_STRIDES + 2], own[table.TARGET_STRIDES + 3] = plane, width, 1
        for c in range(job[table.CHANNELS]):
            own[table.SOURCE] = job[table.SOURCE] + c * job[table.SOURCE_STRIDES] * tile[tiles.SOURCE_BYTES]
            own[table.PROGRAM] = job[table.PROGRAM] + c * job[table.PROGRAM_STRIDE]
            call(tile[_INNER], (inner,))
            for across in range(0, width, LANES):
                x = min(across, width - LANES)
                for y in range(top, tile[tiles.Y_STOP]):
                    for along in range(near, far, LANES):
                        z = min(along, far - LANES) + (LANES - 1 if strides[1] < 0 else 0)
                        to = pointer(job[table.TARGET], integer, "int64") + offset(strides, c, z, y, x)
                        _transpose(
                            to, strides[3], held + ((z - near) * plane + (y - top) * width + x), plane * strides[1]
                        )

    return walk
