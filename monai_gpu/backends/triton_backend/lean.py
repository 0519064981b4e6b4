"""Whether a launch may take the lean kernel, and which variant of it. All that the kernel assumes is checked here."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.triton_backend import launch, variants
from monai_gpu.backends.triton_backend.launch import Launch, LeanLaunch
from monai_gpu.backends.triton_backend.variants import Forms
from monai_gpu.core.rows import Shape
from monai_gpu.core.views import contiguous_strides

_MOST_OFFSET = (1 << 31) - 1
_MOST_VOXELS = 1 << 30  # of a channel, for `reciprocal`
_LONGEST_AXIS = 1 << 21  # of a warp's window, for its rounding
_LARGEST_FACTOR = 2.0**64  # of a warp's matrix, which keeps every point finite
_MOST_LINES = 65535  # along the second and the third axis of a grid
_REACHES = (4, 8)  # of a sweep: up to 9 taps, and up to 17
_WIDE = 4  # voxels that a thread stores at once
_NEAR_STRIDE = 4  # up to here, neighbours along x share cache lines
_WARPS = ("nearest", "linear")

Words = tuple[int, ...]  # one for each word of a row


class Lean(NamedTuple):
    """A variant of the lean kernel, less its steps. No size, stride or gate is part of it.

    Attributes:
        tile: a box that fills a block, or some voxels of a row, of which a flat block holds many in their order.
            Four of those are stored at once, and a sweep also loads them at once.
        mode: a warp's padding, or a sweep's axis.
        reach: of a sweep's taps to either side, or how many a filter has along an axis.
        planar: whether a warp is 2D, or a filter has one tap along z.
        dense: whether the target is contiguous within a channel. A filter turns its result as it stores.
    """

    method: str
    source: torch.dtype
    work: torch.dtype
    target: torch.dtype
    tile: Shape
    mode: int = 0
    reach: int = 0
    planar: bool = False
    dense: bool = True


def offer(general: Launch, rows: np.ndarray, programs: tuple[Forms, ...]) -> Launch:
    """`general`, with the lean launch that gives the same result if there is one.

    The table's `rows` have these `programs`, less any steps. Those of a sweep must have `Taps.sliding`.
    """
    variant, selector = general.variant, variants.current()
    if (bits := _deciding_bits(variant)) is None or len(rows) > _MOST_LINES:
        return general
    layouts = rows & bits
    high = tuple(layouts.max(0).tolist())
    lean, fill = _choose(variant, tuple(layouts.min(0).tolist()), high)
    if lean is None or fill < selector.least_fill:
        return general
    if variant.method in _WARPS:
        matrices = rows[:, table.MATRIX : table.MATRIX + 6].view(np.float32)
        if not np.abs(matrices).max() < _LARGEST_FACTOR:
            return general
    forms = selector.admit(lean, programs if variant.program else ())
    if forms is None:
        return general
    constants = _constants(lean, forms)
    blocks, divisors = _blocks(high[table.SIZE : table.TARGET], lean.tile, constants["BLOCK"])
    return Launch(*general[:-1], LeanLaunch((blocks, high[table.CHANNELS], len(rows)), divisors, constants))


def reciprocal(divisor: int) -> tuple[int, int]:
    """A factor below 2**31 and a shift: `n // divisor` is `n * factor >> 30 + shift` for every `n` up to 2**30."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << 30 + shift) // divisor), shift


@cache
def _deciding_bits(variant: launch.Variant) -> np.ndarray | None:
    """The bits of a row that `_choose` reads, which seldom change between batches. None if no row can be served."""
    moves = variant.method in ("copy", "take", "nearest") and not variant.program
    single = variant.point is torch.float32 and (variant.work is torch.float32 or moves)
    if variant.method not in _RULES or not single or variant.displaced or variant.channels_last:
        return None
    bits = np.zeros(table.JOB_WORDS, np.int64)
    bits[: table.PROGRAM] = bits[table.MODE] = -1
    bits[table.SOURCE] = _WIDE * variant.source.itemsize - 1 if variant.method == "sweep" else 0
    bits[table.TARGET] = _WIDE * variant.target.itemsize - 1
    if variant.method not in _WARPS:
        bits[table.TAPS + 1 : table.FILL : 4] = bits[table.TAPS + 2 : table.FILL : 4] = -1
    return bits


@lru_cache(256)
def _choose(variant: launch.Variant, low: Words, high: Words) -> tuple[Lean | None, float]:
    """The variant for rows with these least and greatest words, and the share of its blocks that they fill."""
    size = high[table.SIZE : table.TARGET]
    if low[table.SIZE : table.TARGET] != size or high[table.CHANNELS] > _MOST_LINES or not _fits(low, high, size):
        return None, 0
    if (lean := _RULES[variant.method](variant, low, high, size)) is None:
        return None, 0
    block = _block(lean.tile, False)
    return lean, math.prod(size) / (_blocks(size, lean.tile, block)[0] * block)


def _fits(low: Words, high: Words, size: Shape) -> bool:
    """Whether offsets fit 32 bits, to either side, even for the taps of a point just outside the window."""
    window = high[table.WINDOW : table.CHANNELS]
    for word, lengths in ((table.SOURCE_STRIDES, map(max, window, size)), (table.TARGET_STRIDES, size)):
        reach = (high[table.CHANNELS] - 1) * max(high[word], -low[word])
        for place, length in enumerate(lengths, word + 1):
            reach += (length + 2) * max(high[place], -low[place])
        if reach > _MOST_OFFSET:
            return False
    return min(low[table.WINDOW : table.TARGET]) > 0 and math.prod(size) <= _MOST_VOXELS


def _copy(general: launch.Variant, low: Words, high: Words, size: Shape) -> Lean | None:
    if not _is_dense(low, high, table.TARGET_STRIDES, size):
        return None
    if not _is_near(low, high, table.SOURCE_STRIDES):
        return Lean(*general[:4], _box(size))
    wide = size[2] % _WIDE == 0 and _is_aligned(low, high, table.TARGET)
    return Lean(*general[:4], (1, 1, _WIDE if wide else 1))


def _warp(general: launch.Variant, low: Words, high: Words, size: Shape) -> Lean | None:
    if low[table.MODE] != high[table.MODE] or not _is_dense(low, high, table.TARGET_STRIDES, size):
        return None
    if max(high[table.WINDOW : table.CHANNELS]) > _LONGEST_AXIS:
        return None
    return Lean(*general[:4], _box(size), high[table.MODE], planar=general.planar)


def _filter(general: launch.Variant, low: Words, high: Words, size: Shape) -> Lean | None:
    deep, *others = high[table.TAPS + 2 : table.FILL : 4]
    taps = max(2, deep, *others)
    if taps > (3 if deep == 1 else 2):
        return None
    return Lean(*general[:4], _box(size), reach=taps, planar=deep == 1, dense=False)


def _sweep(general: launch.Variant, low: Words, high: Words, size: Shape) -> Lean | None:
    axis = high[table.MODE]
    window, taps = table.WINDOW + axis, table.TAPS + 4 * axis
    reach = next((one for one in _REACHES if high[taps + 2] // 2 <= one), None)
    whole = low[window] == high[window] == low[taps + 1] == high[taps + 1] == size[axis]
    near = _is_near(low, high, table.SOURCE_STRIDES) and _is_near(low, high, table.TARGET_STRIDES)
    from_dense = _is_dense(low, high, table.SOURCE_STRIDES, size)
    if reach is None or not (whole and near and (from_dense or axis < 2)):
        return None
    dense = _is_dense(low, high, table.TARGET_STRIDES, size)
    wide = dense and from_dense and size[2] % _WIDE == 0 and _is_aligned(low, high, table.SOURCE)
    wide = wide and _is_aligned(low, high, table.TARGET)
    return Lean(*general[:4], (1, 1, _WIDE if wide else 1), axis, reach, dense=dense)


_RULES = {"copy": _copy, "nearest": _warp, "linear": _warp, "take": _filter, "filter": _filter, "sweep": _sweep}


def _is_dense(low: Words, high: Words, word: int, size: Shape) -> bool:
    """Whether the spatial strides after `word` are contiguous in every row. An axis of one voxel may have any."""
    for place, (length, stride) in enumerate(zip(size, contiguous_strides(size), strict=True), word + 1):
        if length > 1 and not low[place] == high[place] == stride:
            return False
    return True


def _is_near(low: Words, high: Words, word: int) -> bool:
    return max(high[word + 3], -low[word + 3]) <= _NEAR_STRIDE


def _is_aligned(low: Words, high: Words, word: int) -> bool:
    """Whether each channel of the arrays at `word`, of whose address only the low bits are left, starts a wide run."""
    evenly = low[word + 1] == high[word + 1] and high[word + 1] % _WIDE == 0
    return high[word] == 0 and (evenly or high[table.CHANNELS] == 1)


def _box(size: Shape) -> Shape:
    rows = launch.BLOCK // 16
    return (1, rows, 32) if size[0] == 1 else (4, rows // 4, 32)


def _block(tile: Shape, costly: bool) -> int:
    """Voxels to a program. Where a thread has many operands or weights to fetch first, it takes twice as many."""
    return launch.BLOCK * (4 if costly and tile == (1, 1, _WIDE) else 2)


@lru_cache(1024)
def _blocks(size: Shape, tile: Shape, block: int) -> tuple[int, tuple[int, ...]]:
    """How many blocks cover `size`, and the reciprocals of the counts of tiles along x and y."""
    deep, down, across = (-(-length // side) for length, side in zip(size, tile, strict=True))
    return -(-deep * down * across * math.prod(tile) // block), (*reciprocal(across), *reciprocal(down))


@lru_cache(256)
def _constants(lean: Lean, forms: Forms) -> dict[str, Any]:
    """The compile-time arguments and options."""
    digits = sum(form << place * table.FORM_BITS for place, form in enumerate((*forms, 1))) if forms else 0
    constants = {"METHOD": lean.method, "MODE": lean.mode, "REACH": lean.reach, "PLANAR": lean.planar}
    constants |= {name.upper(): launch.TYPES[getattr(lean, name)] for name in ("source", "work", "target")}
    block = _block(lean.tile, lean.method == "sweep" or len(forms) > 1)
    constants |= {"FORMS": digits, "DENSE": lean.dense, "BLOCK": block}
    return constants | dict(zip("ZYX", lean.tile, strict=True)) | launch.OPTIONS
