"""Ops as two taps along each of three axes, which the argmax kernel blends as it goes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from monai_gpu.core.ops import Cast, Filter, Op, Taps, is_lossless
from monai_gpu.core.views import View

Axis = tuple[np.ndarray, np.ndarray]  # two offsets and two weights for each output. Padding has the offset -1.


def as_axes(scores: torch.Tensor, ops: Sequence[Op]) -> list[Axis] | None:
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
