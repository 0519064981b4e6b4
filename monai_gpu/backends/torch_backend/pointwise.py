"""Pointwise ops and their random numbers in torch."""

from __future__ import annotations

import math

import torch

from monai_gpu import transfer
from monai_gpu.ops import Code, Measured, Operand, Pointwise, Stream

PHILOX_MULTIPLIER = 0xD256D193
PHILOX_KEY_STEP = 0x9E3779B9
PHILOX_ROUNDS = 10
_LOW = 0xFFFFFFFF


def apply_pointwise(x: torch.Tensor, op: Pointwise) -> torch.Tensor:
    a, b, c, d = (_operand(operand, x) for operand in (op.a, op.b, op.c, op.d))
    match op.code:
        case Code.SCALE:
            return (x - a).div_(b).mul_(c).add_(d)
        case Code.SCALE_NONZERO:
            return torch.where(x != 0, (x - a).div_(b).mul_(c).add_(d), x)
        case Code.CLAMP:
            return x.clamp(a, b)
        case Code.POWER:
            return x**a
        case Code.NOISE:
            assert op.stream is not None, "noise has a stream"
            return x + (a + b * normal(op.stream, x).to(x.dtype))
        case Code.THRESHOLD:
            return (x >= a).to(x.dtype)
        case Code.ROUND:
            return x.round()


def _operand(operand: Operand, x: torch.Tensor) -> torch.Tensor:
    if isinstance(operand, Measured):
        assert operand.measure.result is not None, "a plan measures before it reads the result"
        values = operand.measure.result[:, operand.statistic] * operand.scale + operand.offset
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


def normal(stream: Stream, like: torch.Tensor) -> torch.Tensor:
    """A float32 standard normal number for each voxel of `like`: Box-Muller on the top 24 bits of the two words."""
    counter = torch.full((), stream.counter, dtype=torch.int64, device=like.device)
    for size, stride in zip(like.shape, stream.strides, strict=True):
        counter = counter[..., None] + torch.arange(size, device=like.device) * stride
    left, right = philox(counter, stream.key)
    radius = ((left >> 8) + 1).float().mul_(2.0**-24).log_().mul_(-2).sqrt_()
    return radius.mul_((right >> 8).float().mul_(math.tau * 2.0**-24).cos_())
