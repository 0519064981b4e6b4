"""A job's program, run on a tile of one channel.

A constant from `table` stands to the right of a literal or a compile-time argument: Triton 3.2 fails on the reverse.
"""

import math

import triton
import triton.language as tl

from monai_gpu.backends import table
from monai_gpu.backends.torch_backend import pointwise as reference
from monai_gpu.backends.triton_backend.numerics import divide, divide_all, round_to_even
from monai_gpu.core import ops

# Those that `_step` has a formula for. A kernel cannot raise, so the host refuses all others.
CODES = frozenset(
    {ops.Code.SCALE, ops.Code.SCALE_NONZERO, ops.Code.CLAMP, ops.Code.POWER, ops.Code.NOISE, ops.Code.QUADRATURE}
    | {ops.Code.THRESHOLD, ops.Code.ROUND, ops.Code.CURVE, ops.Code.GAIN, ops.Code.MIX, ops.Code.REPLACE}
)


@triton.jit
def run_program(
    value: tl.tensor, words: tl.tensor, job: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """Interpret the instructions. All threads take the same branches, so one compiled kernel serves every program."""
    instruction, remaining = _program(words, job, channel)
    while remaining > 0:
        code = tl.load(instruction + table.CODE).to(tl.int32)
        value = _step(value, instruction, code, channel, z, y, x, table.ANY_FORM)
        instruction += table.INSTRUCTION_WORDS
        remaining -= 1
    return value


@triton.jit
def run_steps(
    value: tl.tensor,
    words: tl.tensor,
    job: tl.tensor,
    channel: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    FORMS: tl.constexpr,
) -> tl.tensor:
    """Straight-line code for the steps whose forms are the digits of `FORMS`, from the lowest to a closing 1.

    A step runs if the row's next instruction has its form. So this serves any program that leaves some of them out.
    """
    instruction, remaining = _program(words, job, channel)
    for place in tl.static_range(tl.constexpr(table.MOST_STEPS)):
        if FORMS >> (place * table.FORM_BITS) > 1:
            value, instruction, remaining = _step_if_next(
                value, instruction, remaining, channel, z, y, x, (FORMS >> (place * table.FORM_BITS)) & table.ANY_FORM
            )
    return value


@triton.jit
def _program(words: tl.tensor, job: tl.tensor, channel: tl.tensor) -> tuple:
    """The first instruction for `channel`, and how many there are."""
    instruction = words + tl.load(job + table.PROGRAM) + channel * tl.load(job + table.PROGRAM_STRIDE)
    return instruction, tl.load(job + table.PROGRAM_LENGTH).to(tl.int32)


@triton.jit
def _step_if_next(
    value: tl.tensor,
    instruction: tl.tensor,
    remaining: tl.tensor,
    channel: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    FORM: tl.constexpr,
) -> tuple:
    if tl.load(instruction + table.FORM, mask=remaining > 0, other=-1).to(tl.int32) == FORM:
        value = _step(value, instruction, FORM & table.CODE_BITS, channel, z, y, x, FORM)
        instruction += table.INSTRUCTION_WORDS
        remaining -= 1
    return value, instruction, remaining


@triton.jit
def _step(
    value: tl.tensor,
    instruction: tl.tensor,
    code: tl.tensor,
    channel: tl.tensor,
    z: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """One instruction. Its `code` may be a compile-time constant, and work that `FORM` rules out is left out."""
    before = value
    chosen = _in_region(instruction, z, y, x) if FORM & table.HAS_REGION else tl.full(x.shape, 1, tl.int1)
    a, b = _operand(instruction, 0, FORM).to(value.dtype), _operand(instruction, 1, FORM).to(value.dtype)
    if (code == ops.Code.SCALE) | (code == ops.Code.SCALE_NONZERO):
        c, d = _operand(instruction, 2, FORM).to(value.dtype), _operand(instruction, 3, FORM).to(value.dtype)
        share = value - a
        if (FORM >> 1) & table.GIVEN:
            share = divide(share, b) if FORM == table.ANY_FORM else divide_all(share, b)
        share *= c
        if (FORM >> 3) & table.GIVEN:  # a compiler must keep an addition of 0, which changes the sign of -0
            share += d
        value = tl.where((value != 0) | (code == ops.Code.SCALE), share, value)
    elif code == ops.Code.CLAMP:
        value = tl.where((value >= a) | (value != value), value, a)
        value = tl.where((value <= b) | (value != value), value, b)
    elif code == ops.Code.POWER:
        value = tl.where(a == 0, 1.0, tl.exp2(a * tl.log2(value)))
    elif (code == ops.Code.NOISE) | (code == ops.Code.QUADRATURE):
        noise = a + b * _normal(instruction, channel, z, y, x).to(value.dtype)
        value = value + noise if code == ops.Code.NOISE else tl.sqrt(value * value + noise * noise)
    elif code == ops.Code.THRESHOLD:
        value = (value >= a).to(value.dtype)
    elif code == ops.Code.REPLACE:
        c, d = _operand(instruction, 2, FORM).to(value.dtype), _operand(instruction, 3, FORM).to(value.dtype)
        found = tl.where(value != value, c, ((value >= a) & (value <= b)).to(value.dtype))
        value = tl.where(found != 0, d, value)
    elif code == ops.Code.ROUND:
        value = round_to_even(value)
    elif code == ops.Code.CURVE:
        value = _curve(instruction, divide(value - a, b), FORM)
    elif code == ops.Code.GAIN:
        value *= tl.exp(_series(instruction, chosen, z, y, x, FORM)).to(value.dtype)
    elif code == ops.Code.MIX:
        other = _supply(instruction, chosen, channel, z, y, x).to(value.dtype)
        value = tl.where(a == 0, 0.0, a * value) + b * other + _operand(instruction, 3, FORM).to(value.dtype)
    else:  # the host lets no other code through, and if it did, no sample must look right
        value = tl.full(value.shape, math.nan, value.dtype)
    return tl.where(chosen, value, before)


@triton.jit
def _operand(instruction: tl.tensor, INDEX: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    if (FORM >> INDEX) & table.GIVEN:
        word = instruction + table.OPERANDS + INDEX * table.OPERAND_WORDS
        address, value = tl.load(word), tl.load(word + 2).to(tl.float64, bitcast=True)
        if (FORM >> INDEX) & table.MEASURED:  # noqa: SIM102 (this one is settled at compile time)
            if address != 0:
                scale = tl.load(word + 1).to(tl.float64, bitcast=True)
                value += scale * tl.load(address.to(tl.pointer_type(tl.float64)))
    else:
        value = tl.full((), 1 if (1 << INDEX) & table.DEFAULT_OPERANDS else 0, tl.float64)
    return value


@triton.jit
def _in_region(instruction: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Which voxels the instruction is for."""
    chosen, distance = tl.full(x.shape, 1, tl.int1), tl.load(instruction + table.REGION)
    if distance != 0:
        region = instruction - distance
        box, remaining = region + table.BOXES, tl.load(region + table.BOX_COUNT).to(tl.int32)
        hit = tl.full(x.shape, 0, tl.int1)
        while remaining > 0:
            hit |= _between(box, z) & _between(box + 2, y) & _between(box + 4, x)
            box += table.BOX_WORDS
            remaining -= 1
        chosen = hit != (tl.load(region + table.OUTSIDE) != 0)
    return chosen


@triton.jit
def _between(span: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (index >= tl.load(span).to(tl.int32)) & (index < tl.load(span + 1).to(tl.int32))


@triton.jit
def _curve(instruction: tl.tensor, share: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    segments = _operand(instruction, 2, FORM).to(share.dtype)
    place = share * segments
    segment = tl.minimum(tl.where(place > 0, tl.floor(place), 0.0), segments - 1)
    knots = tl.load(instruction + table.FIELD).to(tl.pointer_type(tl.float32)) + segment.to(tl.int32)
    lower = tl.load(knots).to(share.dtype)
    return lower + (tl.load(knots + 1).to(share.dtype) - lower) * (place - segment)


@triton.jit
def _series(
    instruction: tl.tensor, chosen: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    strides, others = instruction + table.COUNTER_STRIDES, instruction + table.FACTOR_STRIDES
    field = tl.load(instruction + table.FIELD).to(tl.pointer_type(tl.float32)) + _offsets(strides, z, y, x)
    factors = tl.load(instruction + table.FACTORS).to(tl.pointer_type(tl.float32)) + _offsets(others, z, y, x)
    total, remaining = tl.full(x.shape, 0, tl.float32), _operand(instruction, 2, FORM).to(tl.int32)
    while remaining > 0:
        total = tl.fma(tl.load(field, mask=chosen, other=0), tl.load(factors, mask=chosen, other=0), total)
        field += tl.load(strides)
        factors += tl.load(others)
        remaining -= 1
    return total


@triton.jit
def _offsets(strides: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return z * tl.load(strides + 1) + y * tl.load(strides + 2) + x * tl.load(strides + 3)


@triton.jit
def _supply(
    instruction: tl.tensor, chosen: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """The instruction's field, else its uniform numbers, else 0."""
    address, values = tl.load(instruction + table.FIELD), tl.full(x.shape, 0, tl.float32)
    if address != 0:
        field = address.to(tl.pointer_type(tl.float32)) + _counters(instruction, channel, z, y, x)
        values = tl.load(field, mask=chosen, other=0)
    elif tl.load(instruction + table.KEY) >= 0:
        first, _ = _random_words(instruction, channel, z, y, x)
        values = (first >> 8).to(tl.float32) * 2.0**-24
    return values


@triton.jit
def _counters(instruction: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    strides = instruction + table.COUNTER_STRIDES
    return tl.load(instruction + table.COUNTER) + channel * tl.load(strides) + _offsets(strides, z, y, x)


@triton.jit
def _random_words(instruction: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor) -> tuple:
    counters, key = _counters(instruction, channel, z, y, x), tl.load(instruction + table.KEY)
    left, right = counters.to(tl.uint32), (counters >> 32).to(tl.uint32)
    for _ in tl.static_range(10):  # the rounds of Philox2x32-10
        product = left.to(tl.uint64) * reference.PHILOX_MULTIPLIER
        left = (product >> 32).to(tl.uint32) ^ right ^ key.to(tl.uint32)
        right = product.to(tl.uint32)
        key += reference.PHILOX_KEY_STEP
    return left, right


@triton.jit
def _normal(instruction: tl.tensor, channel: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    left, right = _random_words(instruction, channel, z, y, x)
    radius = tl.sqrt(-2.0 * tl.log(((left >> 8) + 1).to(tl.float32) * 2.0**-24))
    # The cosine of a turn, as a sine within a quarter turn of 0. `tl.cos` would bring a stack frame for huge angles.
    angle = (tl.abs((right >> 8).to(tl.float32) * 2.0**-24 - 0.5) - 0.25) * math.tau
    square = angle * angle
    series = 1.0 - square * (1.0 / 110)
    for n in tl.static_range(8, 0, -2):
        series = 1.0 - square * series * (1.0 / (n * (n + 1)))
    return radius * angle * series
