"""The class with the highest score at each voxel. As in torch, the first wins a tie, and the first NaN beats all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import table, torch_backend
from monai_gpu.backends.numba_backend.compiling import inline, names, piece
from monai_gpu.backends.numba_backend.memory import claim, gather, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.threads import Read, call, threads_for
from monai_gpu.backends.numba_backend.tiles import words
from monai_gpu.backends.numba_backend.vectors import LANES, absolute, convert, least, multiply_add, where
from monai_gpu.core.ops import Cast, Filter, Op, Taps, class_dtype, is_lossless
from monai_gpu.core.stages import Contest, Ties
from monai_gpu.core.views import View
from monai_gpu.utils.memory import allocate

_FEWEST_VOXELS = 64  # the kernel needs a whole vector
_BLOCK = 1024  # voxels, whose best scores stay in the first-level cache
_BLOCKS_PER_CLAIM = 64
_PLANE_BYTES = 1 << 18  # two planes of a tile stay in the second-level cache
_WIDEST = 10 * LANES

# What both kernels are asked, and then what each alone is.
_CLAIMED, _SCORES, _PITCH, _CLASSES, _WINNERS, _SHARE, _GAP, _OWN = range(8)
_VOXELS, _FIRST, _BEST = range(_OWN, _OWN + 3)
_TALL, _WIDE, _SCRATCH, _SCRATCH_BYTES, _THREAD, _AXES = range(_OWN, _OWN + 6)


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
    head = 0, scores, scores.stride(0), len(scores), winners, *map(float, ties)
    call(kernel, threads_for(voxels // (_BLOCK * _BLOCKS_PER_CLAIM)), *head, voxels, first, best)


@inline
def _beats(score: Any, best: Any, gap: Any) -> Any:
    return (score - best > gap) | ((score != score) & (best == best))


@inline
def _after_softmax(winner: Any, best: Any, gap: float) -> Any:
    """A `gap` stands for a softmax. One NaN or infinity makes all of that NaN, and then the first class wins."""
    return where(best < math.inf, winner, 0) if gap else winner


@piece
def competer(stored: str, work: str, numbers: str) -> Callable[..., None]:
    def run(address: int) -> None:
        request, best, winners = words(address), on_stack(_BLOCK, work), on_stack(_BLOCK, "int32")
        voxels, first, floats = request[_VOXELS], request[_FIRST], pointer(address, "float64", "float64")
        share, gap = convert(floats[_SHARE], best), convert(floats[_GAP], best)
        kept, found = pointer(request[_BEST], stored, work), pointer(request[_WINNERS], numbers, "int32")
        for _ in range(0, voxels, _BLOCK * _BLOCKS_PER_CLAIM):
            # The voxels after the last whole vector go with the claim that holds that vector.
            start = claim(request + _CLAIMED) * (_BLOCK * _BLOCKS_PER_CLAIM)
            stop = start + _BLOCK * _BLOCKS_PER_CLAIM
            stop = start if start + LANES > voxels else voxels if stop + LANES > voxels else stop
            for block in range(start, stop, _BLOCK):
                count, last = min(_BLOCK, stop - block), stop - LANES - block
                scores = pointer(request[_SCORES], stored, work) + block
                for i in range(0, count, LANES):
                    at = min(i, last)
                    store(best + i, load(kept + (block + at)) if first else load(scores + at))
                    store(winners + i, load(found + (block + at)) if first else convert(0, winners))
                for c in range(0 if first else 1, request[_CLASSES]):
                    for i in range(0, count, LANES):
                        score, top = load(scores + (c * request[_PITCH] + min(i, last))), load(best + i)
                        wins = _beats(score, top, multiply_add(least(absolute(top), 1e30), share, gap))
                        store(best + i, where(wins, score, top))
                        store(winners + i, where(wins, first + c, load(winners + i)))
                for i in range(0, count, LANES):
                    store(
                        found + (block + min(i, last)), _after_softmax(load(winners + i), load(best + i), floats[_GAP])
                    )
                    if request[_BEST]:
                        store(kept + (block + min(i, last)), load(best + i))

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
    head = 0, scores, scores.stride(0), len(scores), winners, 0.0, float(softmax_gap)
    lines = [(offsets.shape[1], Read(offsets, np.int64), Read(weights, np.float64)) for offsets, weights in tables]
    kernel = blender(*names(scores.dtype, dtype))
    call(kernel, threads, *head, tall, wide, scratch, room, 0, *itertools.chain(*lines))
    return winners[..., :width]


@inline
def _axis(request: Any, axis: int) -> tuple[int, Any, Any]:
    entry = request + (_AXES + 3 * axis)
    return entry[0], words(entry[1]), pointer(entry[2], "float64", "float64")


@inline
def _blend_along_x(row: Any, line: Any, request: Any, left: int, count: int) -> None:
    width, offsets, weights = _axis(request, 2)
    for i in range(0, count, LANES):
        low = gather(line, offsets + (left + i)) * load(weights + (left + i))
        store(
            row + i, multiply_add(gather(line, offsets + (width + left + i)), load(weights + (width + left + i)), low)
        )


@inline
def _blend_plane(
    plane: Any, rows: Any, source: Any, request: Any, top: int, bottom: int, left: int, count: int
) -> None:
    """Blend a tile of one plane of the source along x and y. It is stored by row, vector and class."""
    (height, offsets, weights), classes = _axis(request, 1), request[_CLASSES]
    for c in range(classes):
        near, far, held_near, held_far = rows, rows + count, -1, -1
        for y in range(top, bottom):
            if offsets[y] == held_far or offsets[height + y] == held_near:
                near, far, held_near, held_far = far, near, held_far, held_near
            if offsets[y] != held_near:
                held_near = offsets[y]
                _blend_along_x(near, source + (c * request[_PITCH] + held_near), request, left, count)
            if offsets[height + y] != held_far:
                held_far = offsets[height + y]
                _blend_along_x(far, source + (c * request[_PITCH] + held_far), request, left, count)
            row, a, b = plane + ((y - top) * count * classes + c * LANES), weights[y], weights[height + y]
            for i in range(0, count, LANES):
                store(row + i * classes, multiply_add(load(far + i), b, load(near + i) * a))


@inline
def _winner(near: Any, far: Any, a: float, b: float, classes: int, gap: float) -> Any:
    best, winner = convert(multiply_add(load(far), b, load(near) * a), "float32"), convert(0, "int32")
    for c in range(1, classes):
        score = convert(multiply_add(load(far + c * LANES), b, load(near + c * LANES) * a), "float32")
        wins = _beats(score, best, gap)
        best, winner = where(wins, score, best), where(wins, c, winner)
    return _after_softmax(winner, best, gap)


@piece
def blender(stored: str, numbers: str) -> Callable[..., None]:
    def run(address: int) -> None:
        request = words(address)
        depth, z_offsets, z_weights = _axis(request, 0)
        height, _, y_weights = _axis(request, 1)
        width, _, x_weights = _axis(request, 2)
        classes, tall, wide = request[_CLASSES], request[_TALL], request[_WIDE]
        scores, found = pointer(request[_SCORES], stored, "float64"), pointer(request[_WINNERS], numbers, "int32")
        rows = pointer(request[_SCRATCH] + claim(request + _THREAD) * request[_SCRATCH_BYTES], "float64", "float64")
        gap = pointer(address, "float64", "float64")[_GAP]
        across = (width + wide - 1) // wide
        tiles = (height + tall - 1) // tall * across
        for _ in range(tiles):
            tile = claim(request + _CLAIMED)
            if tile >= tiles:
                break
            top, left = tile // across * tall, tile % across * wide
            bottom, count = min(top + tall, height), min(wide, width - left)
            near, far, held_near, held_far = rows + 2 * wide, rows + (2 + tall * classes) * wide, -1, -1
            for z in range(depth):
                if z_offsets[z] == held_far or z_offsets[depth + z] == held_near:
                    near, far, held_near, held_far = far, near, held_far, held_near
                if z_offsets[z] != held_near:
                    held_near = z_offsets[z]
                    _blend_plane(near, rows, scores + held_near, request, top, bottom, left, count)
                if z_offsets[depth + z] != held_far:
                    held_far = z_offsets[depth + z]
                    _blend_plane(far, rows, scores + held_far, request, top, bottom, left, count)
                a, b = z_weights[z], z_weights[depth + z]
                for y in range(top, bottom):
                    share = (a + b) * (y_weights[y] + y_weights[height + y])
                    for i in range(0, count, LANES):
                        at = ((y - top) * count + i) * classes
                        winner = _winner(near + at, far + at, a, b, classes, gap)
                        # Where all is padding, the weights are 0 and the voxels are any, which may be NaN.
                        inside = (load(x_weights + (left + i)) + load(x_weights + (width + left + i))) * share > 0
                        store(found + ((z * height + y) * width + left + i), where(inside, winner, 0))

    return run


Axis = tuple[np.ndarray, np.ndarray]  # two offsets and two weights for each output. Padding has the offset -1.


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
    """Where one tap is unused or reads padding, both read the other's voxel: 0 times infinity would be NaN."""
    assert taps.weights is not None
    steps, sources = np.arange(2)[:, None], axis[0][0]
    reached = taps.first + steps
    used = (steps < taps.count) & (reached >= 0) & (reached < len(sources))
    offsets = np.where(used, sources[reached.clip(0, len(sources) - 1)], -1)
    weights = taps.weights.astype(np.float64) if taps.unrounded is None else taps.unrounded
    weights = np.where(offsets < 0, 0, weights / (1 if taps.divisor is None else taps.divisor))
    alone = (offsets < 0).any(0)
    return np.where(alone, offsets.max(0), offsets), np.where(alone, weights.sum(0) / 2, weights)
