"""The argmax over the channels of what ops make of one row's scores, without holding all of that at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.backends import table
from monai_gpu.core.executor import Work, execute
from monai_gpu.core.ops import Apply, Cast, Filter, Op, Taps, Warp, is_lossless
from monai_gpu.core.rows import Shape
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.utils.memory import allocate

CHUNK_VOXELS = 1 << 24  # of all the classes that are resampled together
_SOFTMAX_TIE = 2.0**-25  # scores that are no further apart come out of a float32 softmax equal
_BLEND_TIE = 2.0**-21  # the share by which float32 may part blends that are equal in MONAI's float64
_FEWEST_VOXELS = 64  # the CPU kernel needs a whole vector
_COMPARABLE = {torch.bool: torch.uint8, torch.uint16: torch.int32, torch.uint32: torch.int64}  # for torch's argmax
_Axis = tuple[np.ndarray, np.ndarray]  # two offsets and two weights for each output. Padding has the offset -1.


def class_dtype(classes: int) -> torch.dtype:
    return torch.uint8 if classes <= 256 else torch.int32


def argmax(
    scores: torch.Tensor, ops: Sequence[Op], size: Shape, dtype: torch.dtype, softmax: bool, backend: str | None
) -> torch.Tensor:
    """One channel with the number of the best class.

    `ops` treat all channels alike, and give a result of `size` and `dtype`. A `softmax` that follows them is not
    computed: it keeps the order of the scores, unless they are nearly equal or one is NaN or infinite.
    """
    scores, numbers, compete = scores.detach().resolve_neg(), class_dtype(len(scores)), _compete
    if backends.choose(backend, scores.device) == "numba" and {scores.dtype, dtype} <= set(table.DTYPES):
        from monai_gpu.backends.numba_backend import argmax as kernels

        if dtype is torch.float32 and (axes := _separable(scores, ops)):
            return kernels.compete_between_voxels(scores, axes, _SOFTMAX_TIE * softmax, numbers).view(1, *size)
        if math.prod(size) >= _FEWEST_VOXELS and is_lossless(dtype, torch.float64):
            compete = kernels.compete
    if compete is _compete and dtype in _COMPARABLE:
        ops, dtype = [*ops, Cast(_COMPARABLE[dtype])], _COMPARABLE[dtype]
    together = max(CHUNK_VOXELS // math.prod(size), 1) if ops else len(scores)
    last = [op for op in ops if type(op) not in (View, Cast)][-1:]
    is_blended = dtype is torch.float32 and any(type(op) in (Warp, Filter) for op in last)
    ties = _BLEND_TIE * is_blended, _SOFTMAX_TIE * softmax
    if compete is _compete and not any(ties) and together >= len(scores):
        return _run(scores, ops, size, dtype, backend).argmax(0, keepdim=True).to(numbers)
    winners = allocate((1, *size), numbers, scores.device)
    best: Any = allocate(size, dtype, scores.device) if softmax or together < len(scores) else None
    for first in range(0, len(scores), together):
        part = _run(scores[first : first + together], ops, size, dtype, backend)
        compete(part, first, winners, best, ties)
        del part
    return winners.masked_fill_(~(best < math.inf), 0) if softmax else winners


def _run(scores: torch.Tensor, ops: Sequence[Op], size: Shape, dtype: torch.dtype, backend: str | None) -> torch.Tensor:
    if not ops and scores.is_contiguous():
        return scores
    ops = [op._replace(full_shape=(len(scores), *op.full_shape[1:])) if type(op) is Apply else op for op in ops]
    result = allocate((len(scores), *size), dtype, scores.device)
    execute([Work.of(Tensors.of([scores]), ops, Tensors.of([result]))], scores.device, backends.provider(backend))
    return result


def _compete(
    scores: torch.Tensor, first: int, winners: torch.Tensor, best: torch.Tensor | None, ties: tuple[float, float]
) -> None:
    """Let the classes from `first` on challenge the `winners` so far, whose scores are `best`."""
    (share, gap), top = ties, scores.amax(0) if len(scores) > 1 else scores[0]
    floor = torch.minimum(top * (1 - share), top * (1 + share)).sub_(gap) if any(ties) else top
    found: Any = first + ((scores >= floor) | scores.isnan()).byte().argmax(0) if len(scores) > 1 else first
    if first and best is not None:
        winners.copy_(torch.where((best >= floor) | best.isnan(), winners, found))
        torch.maximum(best, top, out=best)
    else:
        winners[0] = found
        if best is not None:
            best.copy_(top)


def _separable(scores: torch.Tensor, ops: Sequence[Op]) -> list[_Axis] | None:
    """`ops` as three axes of two taps, if they are one linear interpolation among views and paddings with zeros."""
    lines = zip(scores.shape[1:], scores.stride()[1:], strict=True)
    offsets = [np.arange(length, dtype=np.int64) * stride for length, stride in lines]
    axes = [(np.tile(line, (2, 1)), np.full((2, len(line)), 0.5)) for line in offsets]
    blended = False
    for op in ops:
        if type(op) is View:
            parts = zip(op.parts(), op.shape, strict=True)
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


def _picked(axis: _Axis, indices: np.ndarray) -> _Axis:
    return np.where(indices < 0, -1, axis[0][:, indices]), axis[1][:, indices]


def _blended(axis: _Axis, taps: Taps) -> _Axis:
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
