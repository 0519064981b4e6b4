"""Pointwise ops and their random numbers in torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import fallback
from monai_gpu.backends.torch_backend.geometry import read_field
from monai_gpu.core.ops import Code, Measure, Measured, Pointwise, RandomStream
from monai_gpu.core.views import View
from monai_gpu.utils import transfer

PHILOX_MULTIPLIER = 0xD256D193
PHILOX_KEY_STEP = 0x9E3779B9
PHILOX_ROUNDS = 10
_LOW = 0xFFFFFFFF

Statistics = Callable[[Measure], torch.Tensor]


def apply_pointwise(x: torch.Tensor, op: Pointwise, statistics: Statistics) -> torch.Tensor:
    """One row's `op`."""
    if op.region is None:
        return _apply_everywhere(x, op, statistics)
    # Only the hull of the region is computed, as a field may reach no further.
    size = np.array(x.shape[1:])
    boxes = op.region.corners(len(size)).clip(0, size)
    boxes = boxes[(boxes[:, 0] < boxes[:, 1]).all(1)]
    if not (len(boxes) or op.region.outside):
        return x
    low, high = (0 * size, size) if op.region.outside else (boxes[:, 0].min(0), boxes[:, 1].max(0))
    hull = View.crop(tuple(low.tolist()), tuple((high - low).tolist()))
    chosen = torch.full(hull.shape, op.region.outside, device=x.device)
    for box in (boxes - low).tolist():
        chosen[tuple(map(slice, *box))] = not op.region.outside
    result, part = x.clone(), (slice(None), *map(slice, low.tolist(), high.tolist()))
    result[part] = torch.where(chosen, _apply_everywhere(x[part], op.viewed(hull), statistics), x[part])
    return result


def _apply_everywhere(x: torch.Tensor, op: Pointwise, statistics: Statistics) -> torch.Tensor:
    a, b, c, d = (_operand(operand, x, statistics) for operand in (op.a, op.b, op.c, op.d))
    match op.code:
        case Code.SCALE:
            return (x - a).div_(b).mul_(c).add_(d)
        case Code.SCALE_NONZERO:
            return torch.where(x != 0, (x - a).div_(b).mul_(c).add_(d), x)
        case Code.CLAMP:
            return x.clamp(a, b)
        case Code.POWER:
            return x**a
        case Code.NOISE | Code.QUADRATURE:
            assert op.stream is not None, "noise has a stream"
            noise = a + b * normal(op.stream, x).to(x.dtype)
            return x + noise if op.code == Code.NOISE else (x.square() + noise.square()).sqrt()
        case Code.THRESHOLD:
            return (x >= a).to(x.dtype)
        case Code.REPLACE:
            return torch.where((x >= a) & (x <= b) | x.isnan() & (c != 0), d, x)
        case Code.ROUND:
            return x.round()
        case Code.MIX:
            return torch.where(a == 0, 0, a * x) + b * _supply(op, x) + d
        case Code.GAIN:
            assert isinstance(op.c, float | int), "the number of terms is plain"
            first, second = (read_field(one, (int(op.c), *x.shape[1:])) for one in (op.field, op.factors) if one)
            return x * sum(map(torch.mul, first[1:], second[1:]), start=first[0] * second[0]).exp().to(x.dtype)
        case Code.CURVE:
            assert op.field is not None, "a curve has its values"
            knots, place = op.field.dense.result.flatten()[op.field.offset :].to(x.dtype), (x - a) / b * c
            segment = place.detach().floor().nan_to_num(0).clamp(min=0).minimum(c - 1).long()
            lower = knots[segment]
            return lower + (knots[segment + 1] - lower) * (place - segment)
    raise fallback.unknown("opcode", op.code, "torch backend")


def _supply(op: Pointwise, x: torch.Tensor) -> torch.Tensor:
    """The field of `op`, else its uniform numbers, else 0."""
    if op.field:
        return read_field(op.field, tuple(x.shape)).to(x.dtype)
    return uniform(op.stream, x).to(x.dtype) if op.stream else x.new_zeros(())


def _operand(operand: Any, x: torch.Tensor, statistics: Statistics) -> torch.Tensor:
    if isinstance(operand, Measured):
        values = statistics(operand.measure)[:, operand.statistic]
        scale = _operand(operand.scale, values, statistics) if isinstance(operand.scale, list) else operand.scale
        values = values * scale + operand.offset
    elif isinstance(operand, list):
        values = transfer.upload([torch.tensor(operand, dtype=x.dtype, device="cpu")], x.device)[0]
    else:
        # `full` refuses a number that overflows the dtype, where a cast gives infinity.
        return x.new_full((), operand * math.inf if abs(operand) > torch.finfo(x.dtype).max else operand)
    return values.to(x.dtype).view(-1, *[1] * (x.ndim - 1))


def philox(counter: torch.Tensor, key: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Philox2x32-10 (Salmon et al., SC 2011) of int64 counters, low word first: two words below 2**32, as int64."""
    left, right = counter & _LOW, (counter >> 32) & _LOW
    for _ in range(PHILOX_ROUNDS):
        product = left.mul_(PHILOX_MULTIPLIER)
        left = (product >> 32).bitwise_and_(_LOW).bitwise_xor_(right).bitwise_xor_(key)
        right = product.bitwise_and_(_LOW)
        key = (key + PHILOX_KEY_STEP) & _LOW
    return left, right


def _random_words(stream: RandomStream, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    counter = torch.full((), stream.counter, dtype=torch.int64, device=like.device)
    for size, stride in zip(like.shape, stream.strides, strict=True):
        counter = counter[..., None] + torch.arange(size, device=like.device) * stride
    return philox(counter, stream.key)


def uniform(stream: RandomStream, like: torch.Tensor) -> torch.Tensor:
    """A float32 number in [0, 1) for each voxel of `like`: the top 24 bits of the first word."""
    return (_random_words(stream, like)[0] >> 8).float().mul_(2.0**-24)


def normal(stream: RandomStream, like: torch.Tensor) -> torch.Tensor:
    """A float32 standard normal number for each voxel of `like`: Box-Muller on the top 24 bits of the two words."""
    left, right = _random_words(stream, like)
    radius = ((left >> 8) + 1).float().mul_(2.0**-24).log_().mul_(-2).sqrt_()
    return radius.mul_((right >> 8).float().mul_(math.tau * 2.0**-24).cos_())
