"""A job's program, run on a tile of one channel."""

import math

import triton
import triton.language as tl

from monai_gpu import ops
from monai_gpu.backends import table
from monai_gpu.backends.torch_backend import pointwise as reference
from monai_gpu.backends.triton_backend.numerics import divide, round_to_even


@triton.jit
def run_program(
    value: tl.tensor, words: tl.tensor, job: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """Interpret the instructions. All threads take the same branches, so one compiled kernel serves every program."""
    instruction = words + tl.load(job + table.PROGRAM) + channel * tl.load(job + table.PROGRAM_STRIDE)
    remaining = tl.load(job + table.PROGRAM_LENGTH).to(tl.int32)
    while remaining > 0:
        code = tl.load(instruction + table.CODE).to(tl.int32)
        a, b = _operand(instruction, 0).to(value.dtype), _operand(instruction, 1).to(value.dtype)
        if (code == ops.Code.SCALE) | (code == ops.Code.SCALE_NONZERO):
            c, d = _operand(instruction, 2).to(value.dtype), _operand(instruction, 3).to(value.dtype)
            value = tl.where((code == ops.Code.SCALE) | (value != 0), divide(value - a, b) * c + d, value)
        elif code == ops.Code.CLAMP:
            value = tl.where((value >= a) | (value != value), value, a)
            value = tl.where((value <= b) | (value != value), value, b)
        elif code == ops.Code.POWER:
            value = tl.where(a == 0, 1.0, tl.exp2(a * tl.log2(value)))
        elif code == ops.Code.NOISE:
            value += a + b * _normal(instruction, channel, z, y, x).to(value.dtype)
        elif code == ops.Code.THRESHOLD:
            value = (value >= a).to(value.dtype)
        else:
            value = round_to_even(value)
        instruction += table.INSTRUCTION_WORDS
        remaining -= 1
    return value


@triton.jit
def _operand(instruction: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    word = instruction + table.OPERANDS + INDEX * table.OPERAND_WORDS
    address, value = tl.load(word), tl.load(word + 2).to(tl.float64, bitcast=True)
    if address != 0:
        value += tl.load(word + 1).to(tl.float64, bitcast=True) * tl.load(address.to(tl.pointer_type(tl.float64)))
    return value


@triton.jit
def _normal(instruction: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    strides = instruction + table.COUNTER_STRIDES
    counter = tl.load(instruction + table.COUNTER) + channel * tl.load(strides)
    counters = counter + z * tl.load(strides + 1) + y * tl.load(strides + 2) + x * tl.load(strides + 3)
    key = tl.load(instruction + table.KEY)
    left, right = counters.to(tl.uint32), (counters >> 32).to(tl.uint32)
    for _ in tl.static_range(10):  # the rounds of Philox2x32-10
        product = left.to(tl.uint64) * reference.PHILOX_MULTIPLIER
        left = (product >> 32).to(tl.uint32) ^ right ^ key.to(tl.uint32)
        right = product.to(tl.uint32)
        key += reference.PHILOX_KEY_STEP
    radius = tl.sqrt(-2.0 * tl.log(((left >> 8) + 1).to(tl.float32) * 2.0**-24))
    # The cosine of a turn, as a sine within a quarter turn of 0. `tl.cos` would bring a stack frame for huge angles.
    angle = (tl.abs((right >> 8).to(tl.float32) * 2.0**-24 - 0.5) - 0.25) * math.tau
    square = angle * angle
    series = 1.0 - square * (1.0 / 110)
    for n in tl.static_range(8, 0, -2):
        series = 1.0 - square * series * (1.0 / (n * (n + 1)))
    return radius * angle * series
