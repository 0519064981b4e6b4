"""The class with the highest score at each voxel. As in torch, the first wins a tie, and the first NaN beats all."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from monai_gpu.backends import table, torch_backend
from monai_gpu.backends.numba_backend.compiling import inline, names, piece
from monai_gpu.backends.numba_backend.memory import Pointer, claim, gather, load, on_stack, pointer, store, unpack
from monai_gpu.backends.numba_backend.threads import call, threads_for
from monai_gpu.backends.numba_backend.tiles import BLOCK, doubles, words
from monai_gpu.backends.numba_backend.vectors import LANES, Vector, absolute, convert, least, multiply_add, where
from monai_gpu.core.ops import Cast, Filter, Op, Taps, class_dtype, is_lossless
from monai_gpu.core.stages import Contest, Ties
from monai_gpu.core.views import View
from monai_gpu.utils.memory import allocate

_FEWEST_VOXELS = 64  # the kernel needs a whole vector
_CLAIM = 64 * BLOCK  # voxels; the best scores of one block stay in the first-level cache
_PLANE_BYTES = 1 << 18  # two planes of a tile stay in the second-level cache
_WIDEST = 10 * LANES

Axis = tuple[np.ndarray, np.ndarray]  # two offsets and two weights for each output. Padding has the offset -1.


def argmax(scores: torch.Tensor, contest: Contest) -> torch.Tensor | None:
    if scores.dtype in table.DTYPES and contest.dtype is torch.float32 and (axes := as_axes(scores, contest.ops)):
        return _compete_between_voxels(scores, axes, contest.ties[1]).view(1, *contest.size)
    return None


def compete(scores: torch.Tensor, first: int, winners: torch.Tensor, best: torch.Tensor | None, ties: Ties) -> None:
    is_readable = scores.dtype in table.DTYPES and is_lossless(scores.dtype, torch.float64)
    if winners.numel() < _FEWEST_VOXELS or not is_readable:
        torch_backend.compete(scores, first, winners, best, ties)
        return
    voxels, work = winners.numel(), table.exact_work_dtype(scores.dtype)
    kernel = competer(*names(scores.dtype, work, winners.dtype))
    arguments = scores, scores.stride(0), len(scores), winners, np.array(ties, float), voxels, first, best
    call(kernel, threads_for(voxels // _CLAIM), *arguments)


@inline
def _beats(score: Vector, best: Vector, gap: Vector | float) -> Vector:
    return (score - best > gap) | ((score != score) & (best == best))


@inline
def _after_softmax(winner: Vector, best: Vector, gap: float) -> Vector:
    """A `gap` stands for a softmax. One NaN or infinity makes all of that NaN, and then the first class wins."""
    return where(best < math.inf, winner, 0) if gap else winner


@piece
def competer(stored: str, work: str, numbers: str) -> Callable[..., None]:
    def run(address: int) -> None:
        _, scores_at, pitch, classes, found_at, ties, voxels, first, kept_at = unpack(address, 9)
        best, winners = on_stack(BLOCK, work), on_stack(BLOCK, "int32")
        share, gap = convert(doubles(ties)[0], best), convert(doubles(ties)[1], best)
        kept, found = pointer(kept_at, stored, work), pointer(found_at, numbers, "int32")
        for _ in range(0, voxels, _CLAIM):
            # The voxels after the last whole vector go with the claim that holds that vector.
            start = claim(words(address)) * _CLAIM
            stop = start if start + LANES > voxels else voxels if start + _CLAIM + LANES > voxels else start + _CLAIM
            for block in range(start, stop, BLOCK):
                count, last = min(BLOCK, stop - block), stop - LANES - block
                scores = pointer(scores_at, stored, work) + block
                for i in range(0, count, LANES):
                    at = min(i, last)
                    store(best + i, load(kept + (block + at)) if first else load(scores + at))
                    store(winners + i, load(found + (block + at)) if first else convert(0, winners))
                for c in range(0 if first else 1, classes):
                    for i in range(0, count, LANES):
                        score, top = load(scores + (c * pitch + min(i, last))), load(best + i)
                        wins = _beats(score, top, multiply_add(least(absolute(top), 1e30), share, gap))
                        store(best + i, where(wins, score, top))
                        store(winners + i, where(wins, first + c, load(winners + i)))
                for i in range(0, count, LANES):
                    at = block + min(i, last)
                    store(found + at, _after_softmax(load(winners + i), load(best + i), doubles(ties)[1]))
                    if kept_at:
                        store(kept + at, load(best + i))

    return run


def _compete_between_voxels(scores: torch.Tensor, axes: Sequence[Axis], softmax_gap: float) -> torch.Tensor:
    """The winners of linearly interpolated `scores`, of which only a few rows exist at a time.

    Each of three `axes` has two rows of offsets into a class, and two of their weights. Scores are blended in float64
    and compared in float32, as MONAI's are. Those within `softmax_gap` of each other tie.
    """
    depth, height, width = (offsets.shape[1] for offsets, _ in axes)
    padded, dtype = width + -width % LANES, class_dtype(len(scores))
    tables = [*axes[:2], tuple(np.pad(part, ((0, 0), (0, padded - width))) for part in axes[2])]
    winners = allocate((1, depth, height, padded), dtype, scores.device)
    wide = LANES * math.ceil(padded / LANES / math.ceil(padded / _WIDEST))
    tall = min(max(_PLANE_BYTES // (8 * len(scores) * wide), 6), 32, height)
    threads = threads_for(winners.numel() * len(scores) >> 17)
    room = 8 * wide * (2 * tall * len(scores) + 2)
    scratch = allocate((threads * room,), torch.uint8, scores.device)
    lines = [item for offsets, weights in tables for item in (offsets.shape[1], offsets, weights)]
    arguments = scores, scores.stride(0), len(scores), winners, np.array([softmax_gap], float)
    call(blender(*names(scores.dtype, dtype)), threads, 0, *arguments, tall, wide, scratch, room, *lines)
    return winners[..., :width]


@inline
def _axis(address: int, axis: int) -> tuple[int, Pointer, Pointer]:
    length, offsets, weights = unpack(address + 8 * (11 + 3 * axis), 3)  # they follow the blender's other words
    return length, words(offsets), doubles(weights)


@inline
def _blend_rows(row: Pointer, pitch: int, rows: Pointer, source: Pointer, address: int, box: tuple) -> None:
    """Blend a `box` of one plane of one class along x and y. The result's vectors lie `pitch` apart."""
    (height, y_offsets, y_weights), (width, offsets, weights) = _axis(address, 1), _axis(address, 2)
    top, bottom, left, count = box
    for y in range(top, bottom):
        for tap in range(2):
            if y == top or y_offsets[tap * height + y] != y_offsets[tap * height + y - 1]:
                line = source + y_offsets[tap * height + y]
                for x in range(left, left + count, LANES):
                    low, high = gather(line, offsets + x) * load(weights + x), gather(line, offsets + (width + x))
                    store(rows + (tap * count + x - left), multiply_add(high, load(weights + (width + x)), low))
        a, b = y_weights[y], y_weights[height + y]
        for i in range(0, count, LANES):
            store(row, multiply_add(load(rows + (count + i)), b, load(rows + i) * a))
            row = row + pitch


@inline
def _winner(near: Pointer, far: Pointer, a: float, b: float, classes: int, gap: float) -> Vector:
    best, winner = convert(multiply_add(load(far), b, load(near) * a), "float32"), convert(0, "int32")
    for c in range(1, classes):
        score = convert(multiply_add(load(far + c * LANES), b, load(near + c * LANES) * a), "float32")
        wins = _beats(score, best, gap)
        best, winner = where(wins, score, best), where(wins, c, winner)
    return _after_softmax(winner, best, gap)


@piece
def blender(stored: str, numbers: str) -> Callable[..., None]:
    def run(address: int) -> None:
        _, _, scores_at, pitch, classes, found_at, gap_at, tall, wide, scratch, room = unpack(address, 11)
        depth, z_offsets, z_weights = _axis(address, 0)
        (height, _, y_weights), (width, _, x_weights) = _axis(address, 1), _axis(address, 2)
        scores, found = pointer(scores_at, stored, "float64"), pointer(found_at, numbers, "int32")
        rows, gap = doubles(scratch + claim(words(address) + 1) * room), doubles(gap_at)[0]
        planes, plane = rows + 2 * wide, tall * classes * wide  # each is stored by row, vector and class
        across = (width + wide - 1) // wide
        tiles = (height + tall - 1) // tall * across
        for _ in range(tiles):
            tile = claim(words(address))
            if tile >= tiles:
                break
            top, left = tile // across * tall, tile % across * wide
            bottom, count = min(top + tall, height), min(wide, width - left)
            for z in range(depth):
                for tap in range(2):
                    if z == 0 or z_offsets[tap * depth + z] != z_offsets[tap * depth + z - 1]:
                        for c in range(classes):
                            source, to = scores + (c * pitch + z_offsets[tap * depth + z]), tap * plane + c * LANES
                            _blend_rows(planes + to, classes * LANES, rows, source, address, (top, bottom, left, count))
                a, b = z_weights[z], z_weights[depth + z]
                for y in range(top, bottom):
                    share = (a + b) * (y_weights[y] + y_weights[height + y])
                    for i in range(0, count, LANES):
                        at = ((y - top) * count + i) * classes
                        winner = _winner(planes + at, planes + (plane + at), a, b, classes, gap)
                        # Where all is padding, the weights are 0 and the voxels are any, which may be NaN.
                        inside = (load(x_weights + (left + i)) + load(x_weights + (width + left + i))) * share > 0
                        store(found + ((z * height + y) * width + left + i), where(inside, winner, 0))

    return run


def as_axes(scores: torch.Tensor, ops: Sequence[Op]) -> list[Axis] | None:
    """`ops` as three axes of two taps, if they are one linear interpolation among views and paddings with zeros."""
    lines = zip(scores.shape[1:], scores.stride()[1:], strict=True)
    offsets = [np.arange(length, dtype=np.int64) * stride for length, stride in lines]
    axes = [(np.tile(line, (2, 1)), np.full((2, len(line)), 0.5)) for line in offsets]
    blended = False
    for op in ops:
        if type(op) is View:
            parts = zip(op.axes(), op.shape, strict=True)
            axes = [_picked(axes[axis], start + step * np.arange(length)) for (axis, start, step), length in parts]
        elif type(op) is Filter and not op.linear and not op.fill:
            picks = [np.where(taps.count > 0, taps.first, -1) for taps in op.taps]
            axes = list(map(_picked, axes, picks))
        elif type(op) is Filter and op.linear and not blended and all(map(_is_linear, op.taps)):
            axes, blended = list(map(_blended, axes, op.taps)), True
        elif not (type(op) is Cast and is_lossless(torch.float32 if blended else scores.dtype, op.dtype)):
            return None
    flat = np.zeros((2, 1), np.int64), np.full((2, 1), 0.5)
    axes = [(np.maximum(places, 0), np.where(places < 0, 0, weights)) for places, weights in axes]
    return [flat, *axes][-3:] if blended else None


def _is_linear(taps: Taps) -> bool:
    return taps.weights is not None and len(taps.weights) <= 2 and bool((taps.weights >= 0).all())


def _picked(axis: Axis, indices: np.ndarray) -> Axis:
    return np.where(indices < 0, -1, axis[0][:, indices]), axis[1][:, indices]


def _blended(axis: Axis, taps: Taps) -> Axis:
    """The first tap reads the even neighbour, so that each stays the same for as many outputs as it can.

    Where one tap is unused or reads padding, both read the other's voxel: 0 times infinity would be NaN.
    """
    assert taps.weights is not None
    steps, sources = (np.arange(2)[:, None] + taps.first) % 2, axis[0][0]
    reached = taps.first + steps
    used = (steps < taps.count) & (reached >= 0) & (reached < len(sources))
    offsets = np.where(used, sources[reached.clip(0, len(sources) - 1)], -1)
    weights = taps.weights.astype(np.float64) if taps.unrounded is None else taps.unrounded
    weights = np.take_along_axis(weights, steps % len(weights), 0)
    weights = np.where(offsets < 0, 0, weights / (1 if taps.divisor is None else taps.divisor))
    alone = (offsets < 0).any(0)
    return np.where(alone, offsets.max(0), offsets), np.where(alone, weights.sum(0) / 2, weights)
