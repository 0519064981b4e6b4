"""Elementary functions and random numbers on float32 vectors, which the C library has only for scalars."""

from __future__ import annotations

import math
from typing import Any

from monai_gpu.backends.numba_backend.compiling import inline
from monai_gpu.backends.numba_backend.vectors import (
    absolute,
    convert,
    greatest,
    least,
    multiply_add,
    reinterpret,
    rint,
    sqrt,
    where,
)
from monai_gpu.backends.torch_backend.pointwise import PHILOX_KEY_STEP, PHILOX_MULTIPLIER, PHILOX_ROUNDS

_LOW = 0xFFFFFFFF
_LN2 = math.log(2)
_SQRT_HALF_BITS = 0x3F3504F3
# Taylor series, highest power first. Each is good to about 1e-7 on the range that it is used for.
_ATANH = tuple(2 / n for n in (9, 7, 5, 3, 1))
_EXP = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_SIN = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(11, 0, -2))


@inline
def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    total = convert(coefficients[0], x)
    for i in range(1, len(coefficients)):
        total = multiply_add(total, x, coefficients[i])
    return total


@inline
def log(x: Any) -> Any:
    """For positive, finite `x`."""
    biased = (reinterpret(x, "int32") + ((127 << 23) - _SQRT_HALF_BITS)) >> 23
    mantissa = reinterpret(reinterpret(x, "int32") - ((biased - 127) << 23), "float32")  # within a factor √2 of 1
    s = (mantissa - 1) / (mantissa + 1)
    return multiply_add(convert(biased - 127, x), _LN2, s * _polynomial(s * s, _ATANH))


@inline
def exp(x: Any) -> Any:
    """Results below 1e-38 are 0, and those above 2e38 infinite."""
    twos = least(greatest(rint(x * (1 / _LN2)), -127), 128)
    rest = least(1, greatest(-1, multiply_add(twos, -_LN2, x)))
    return _polynomial(rest, _EXP) * reinterpret((convert(twos, "int32") + 127) << 23, "float32")


@inline
def power(x: Any, exponent: Any) -> Any:
    """For `x` >= 0; NaN for all else."""
    logarithm = where(x == math.inf, x, where(x > 0, log(x), where(x == 0, -math.inf, convert(math.nan, x))))
    return where(exponent == 0, 1, exp(logarithm * exponent))


@inline
def random_bits(counters: Any, key: int) -> tuple[Any, Any]:
    """The top 24 bits of both words of Philox2x32-10, for a vector of int64 counters."""
    left, right = counters & _LOW, counters >> 32
    for _ in range(PHILOX_ROUNDS):
        product = (left & _LOW) * PHILOX_MULTIPLIER
        left, right = (product >> 32) ^ right ^ key, product  # only their low 32 bits are ever used
        key += PHILOX_KEY_STEP
    return convert(left, "int32") >> 8, convert(right, "int32") >> 8


@inline
def uniform(counters: Any, key: int) -> Any:
    """The torch backend's `uniform`."""
    return convert(random_bits(counters, key)[0], "float32") * 2.0**-24


@inline
def normal(first: Any, second: Any) -> Any:
    """The torch backend's `normal`, from the `random_bits` of its counters."""
    radius = sqrt(log(convert(first + 1, "float32") * 2.0**-24) * -2)
    angle = (absolute(convert(second, "float32") * 2.0**-24 - 0.5) - 0.25) * math.tau  # sin(angle) = cos(2 pi u)
    return radius * angle * _polynomial(angle * angle, _SIN)
