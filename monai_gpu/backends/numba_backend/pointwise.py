"""Runs a job's pointwise program on a row, one instruction after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.functions import normal, power
from monai_gpu.backends.numba_backend.memory import address_of, load, pointer, store
from monai_gpu.backends.numba_backend.tiles import offset, words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, greatest, lane_numbers, least, rint, where
from monai_gpu.ops import Code

_SCALE, _SCALE_NONZERO, _CLAMP = int(Code.SCALE), int(Code.SCALE_NONZERO), int(Code.CLAMP)
_POWER, _NOISE, _THRESHOLD, _ROUND = int(Code.POWER), int(Code.NOISE), int(Code.THRESHOLD), int(Code.ROUND)


@inline
def _operand(instruction: Any, number: int) -> float:
    place = instruction + (table.OPERANDS + number * table.OPERAND_WORDS)
    floats = pointer(address_of(place), "float64", "float64")
    value = floats[2]
    if place[0]:
        value += floats[1] * pointer(place[0], "float64", "float64")[0]
    return value


@piece
def evaluator(work: str) -> Callable[..., None]:
    is_double = work == "float64"

    def evaluate(row_at: int, count: int, program: int, length: int, channel: int, z: int, y: int, x: int) -> None:
        row = pointer(row_at, work, work)
        for number in range(length):
            instruction = words(program) + number * table.INSTRUCTION_WORDS
            code = instruction[table.CODE]
            a, b = convert(_operand(instruction, 0), row), convert(_operand(instruction, 1), row)
            if code in (_SCALE, _SCALE_NONZERO):
                c, d = convert(_operand(instruction, 2), row), convert(_operand(instruction, 3), row)
                for i in range(0, count, LANES):
                    values = load(row + i)
                    scaled = (values - a) / b * c + d
                    store(row + i, scaled if code == _SCALE else where(values != 0, scaled, values))
            elif code == _CLAMP:
                undefined = (a != a) | (b != b)
                for i in range(0, count, LANES):
                    store(row + i, where(undefined, math.nan, least(b, greatest(a, load(row + i)))))
            elif code == _POWER and is_double:
                exponent = _operand(instruction, 0)
                for i in range(count):
                    row[i] = math.pow(row[i], exponent)
            elif code == _POWER:
                for i in range(0, count, LANES):
                    result = power(convert(load(row + i), "float32"), convert(a, "float32"))
                    store(row + i, convert(result, row))
            elif code == _NOISE:
                strides = instruction + table.COUNTER_STRIDES
                first = instruction[table.COUNTER] + offset(strides, channel, z, y, x)
                counters = convert(lane_numbers(), "int64") * strides[3] + first
                for i in range(0, count, LANES):
                    noise = convert(normal(counters + i * strides[3], instruction[table.KEY]), row)
                    store(row + i, load(row + i) + (a + b * noise))
            elif code == _THRESHOLD:
                for i in range(0, count, LANES):
                    store(row + i, convert(load(row + i) >= a, row))
            elif code == _ROUND:
                for i in range(0, count, LANES):
                    store(row + i, rint(load(row + i)))

    return evaluate
