"""Loads, casts and rounding for kernels, with the results that torch gives on the CPU.

Nothing here calls libdevice by name or converts bfloat16 in hardware, so the interpreter runs what a GPU runs.
"""

# ruff: noqa: SIM300 (capitals mark compile-time arguments here, not constants)

import math

import triton
import triton.language as tl


@triton.jit
def three(words: tl.tensor, DTYPE: tl.constexpr) -> tuple:
    return tl.load(words).to(DTYPE), tl.load(words + 1).to(DTYPE), tl.load(words + 2).to(DTYPE)


@triton.jit
def pointer_at(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The address in a table's `word`, as a pointer to what `DTYPE` is stored as."""
    if DTYPE == tl.bfloat16:
        pointer = tl.load(word).to(tl.pointer_type(tl.uint16))
    elif DTYPE == tl.int1:
        pointer = tl.load(word).to(tl.pointer_type(tl.uint8))
    else:
        pointer = tl.load(word).to(tl.pointer_type(DTYPE))
    return pointer


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The voxels at `pointers`, and 0 outside `mask`, which may be None. Halves are widened to float32."""
    value = tl.load(pointers) if mask is None else tl.load(pointers, mask=mask, other=0)
    if DTYPE == tl.bfloat16:
        value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == tl.float16:
        value = value.to(tl.float32)
    return value


@triton.jit
def stored(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`value` cast to `DTYPE`, in the type that `pointer_at` points to."""
    if DTYPE == tl.int1:
        result = (value != 0).to(tl.uint8)
    elif DTYPE == tl.bfloat16:
        single = value.to(tl.float32)
        bits = tl.where(single == single, single.to(tl.uint32, bitcast=True), 0x7FC00000)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
    elif DTYPE == tl.float16:
        result = value.to(tl.float32).to(tl.float16)  # torch too rounds twice
    elif (DTYPE == tl.float32 or DTYPE == tl.float64) or tl.constexpr(value.dtype.is_int()):
        result = value.to(DTYPE)
    # A GPU saturates where x86 wraps, and LLVM may do anything: truncate to a wide integer that surely holds the value.
    elif DTYPE == tl.int64 or (DTYPE == tl.uint8 and tl.constexpr(value.dtype == tl.float64)):
        result = tl.where(tl.abs(value) < 2.0**63, value, -(2.0**63)).to(tl.int64).to(DTYPE)
    else:
        result = tl.where(tl.abs(value) < 2.0**31, value, -(2.0**31)).to(tl.int32).to(DTYPE)
    return result


@triton.jit
def round_to_even(value: tl.tensor) -> tl.tensor:
    # From `whole` upwards floats have no fraction, so adding it rounds.
    whole: tl.constexpr = 2.0**52 if value.dtype == tl.float64 else 2.0**23
    size = tl.abs(value)
    size = tl.where(size < whole, (size + whole) - whole, size)
    return tl.where(value < 0, -size, size)


@triton.jit
def divide(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The correctly rounded quotient. For float32, `/` is off by up to two units, and then x / x need not be 1."""
    return value / divisor if value.dtype == tl.float64 else tl.div_rn(value, tl.broadcast_to(divisor, value.shape))


@triton.jit
def divide_all(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`divide` for float32 and one `divisor`, in a third of the instructions.

    A product with the rounded reciprocal, corrected once by its exact remainder, is the rounded quotient (Markstein).
    Only near the ends of float32's range, where that remainder underflows, can the last digit differ.
    """
    size = tl.abs(divisor)
    scale = tl.where(size < 2.0**-64, 2.0**64, tl.where(size > 2.0**64, 2.0**-64, 1.0))  # keeps the reciprocal normal
    value, divisor = value * scale, divisor * scale
    reciprocal = tl.div_rn(tl.full((), 1, tl.float32), divisor)
    quotient = value * reciprocal
    remainder = tl.fma(quotient, -divisor, value)
    return tl.where(tl.abs(remainder) < math.inf, tl.fma(remainder, reciprocal, quotient), quotient)
