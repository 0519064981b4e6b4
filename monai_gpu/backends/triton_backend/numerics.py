"""Loads, casts and rounding for kernels, with the results that torch gives on the CPU.

Nothing here calls libdevice by name or converts bfloat16 in hardware, so the interpreter runs what a GPU runs.
"""

import triton
import triton.language as tl


@triton.jit
def pointer_at(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The address in a table's `word`, as a pointer to what `DTYPE` is stored as."""
    if tl.bfloat16 == DTYPE:
        pointer = tl.load(word).to(tl.pointer_type(tl.uint16))
    elif tl.int1 == DTYPE:
        pointer = tl.load(word).to(tl.pointer_type(tl.uint8))
    else:
        pointer = tl.load(word).to(tl.pointer_type(DTYPE))
    return pointer


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The voxels at `pointers`, and 0 outside `mask`. Halves are widened to float32."""
    value = tl.load(pointers, mask=mask, other=0)
    if tl.bfloat16 == DTYPE:
        value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif tl.float16 == DTYPE:
        value = value.to(tl.float32)
    return value


@triton.jit
def stored(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`value` cast to `DTYPE`, in the type that `pointer_at` points to."""
    if tl.int1 == DTYPE:
        result = (value != 0).to(tl.uint8)
    elif tl.bfloat16 == DTYPE:
        single = value.to(tl.float32)
        bits = tl.where(single == single, single.to(tl.uint32, bitcast=True), 0x7FC00000)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
    elif tl.float16 == DTYPE:
        result = value.to(tl.float32).to(tl.float16)  # torch too rounds twice
    elif (tl.float32 == DTYPE or tl.float64 == DTYPE) or tl.constexpr(value.dtype.is_int()):
        result = value.to(DTYPE)
    # A GPU saturates where x86 wraps, and LLVM may do anything: truncate to a wide integer that surely holds the value.
    elif tl.int64 == DTYPE or (tl.uint8 == DTYPE and tl.constexpr(value.dtype == tl.float64)):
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
    if value.dtype == tl.float64:
        quotient = value / divisor
    else:
        quotient = tl.div_rn(value, tl.broadcast_to(divisor, value.shape))
    return quotient
