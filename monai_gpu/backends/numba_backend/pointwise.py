"""Runs a job's pointwise program on a row, one instruction after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.fields import read_lanes
from monai_gpu.backends.numba_backend.functions import exp, normal, power, uniform
from monai_gpu.backends.numba_backend.memory import address_of, gather_pairs, load, on_stack, pointer, reverse, store
from monai_gpu.backends.numba_backend.tiles import ROW, offset, words
from monai_gpu.backends.numba_backend.vectors import (
    LANES,
    convert,
    floor,
    greatest,
    lane_numbers,
    least,
    multiply_add,
    rint,
    sqrt,
    where,
)
from monai_gpu.ops import Code

_SCALE, _SCALE_NONZERO, _CLAMP = int(Code.SCALE), int(Code.SCALE_NONZERO), int(Code.CLAMP)
_POWER, _NOISE, _THRESHOLD, _ROUND = int(Code.POWER), int(Code.NOISE), int(Code.THRESHOLD), int(Code.ROUND)
_QUADRATURE, _GAIN, _CURVE = int(Code.QUADRATURE), int(Code.GAIN), int(Code.CURVE)


@inline
def _operand(instruction: Any, number: int) -> float:
    place = instruction + (table.OPERANDS + number * table.OPERAND_WORDS)
    floats = pointer(address_of(place), "float64", "float64")
    value = floats[2]
    if place[0]:
        value += floats[1] * pointer(place[0], "float64", "float64")[0]
    return value


@inline
def _choose(region: Any, chosen: Any, z: int, y: int, x: int, count: int) -> tuple[int, int]:
    """Mark the row's voxels that are in `region`, and give a range that holds them all. It is empty without any."""
    outside = region[table.OUTSIDE]
    low, high, blank = count, 0, True
    for number in range(region[table.BOX_COUNT]):
        box = region + (table.BOXES + number * table.BOX_WORDS)
        start, stop = max(box[4] - x, 0), min(box[5] - x, count)
        if box[0] <= z < box[1] and box[2] <= y < box[3] and start < stop:
            for i in range(0, count, LANES):
                lanes = lane_numbers() + i
                others = convert(outside, chosen) if blank else load(chosen + i)
                store(chosen + i, where((lanes >= start) & (lanes < stop), 1 - outside, others))
            low, high, blank = min(low, start), max(high, stop), False
    if not outside:
        return low, high
    for i in range(0, count if blank else 0, LANES):
        store(chosen + i, convert(1, chosen))
    return 0, count


@inline
def _counters(instruction: Any, channel: int, z: int, y: int, x: int) -> tuple[Any, int]:
    """The counters of a row's first voxels, and their step along it."""
    strides = instruction + table.COUNTER_STRIDES
    first = instruction[table.COUNTER] + offset(strides, channel, z, y, x)
    return convert(lane_numbers(), "int64") * strides[3] + first, strides[3]


@inline
def _row_of(address: int, strides: Any, channel: int, z: int, y: int, x: int) -> Any:
    return pointer(address, "float32", "float32") + offset(strides, channel, z, y, x)


@piece
def evaluator(work: str) -> Callable[..., None]:
    is_double = work == "float64"

    def evaluate(row_at: int, width: int, program: int, length: int, channel: int, z: int, y: int, left: int) -> None:
        """`width` may exceed `ROW` only if no instruction has a region."""
        before, chosen, spare = on_stack(ROW, work), on_stack(ROW, "int32"), on_stack(LANES, "float32")
        for number in range(length):
            instruction = words(program) + number * table.INSTRUCTION_WORDS
            code, low, high = instruction[table.CODE], 0, width
            if instruction[table.REGION]:
                low, high = _choose(instruction + -instruction[table.REGION], chosen, z, y, left, width)
                if low >= high:
                    continue
            skipped = low - low % LANES  # only the vectors that reach into the region are worked on
            row, x, low, count = pointer(row_at, work, work) + skipped, left + skipped, low - skipped, high - skipped
            for i in range(0, count if instruction[table.REGION] else 0, LANES):
                store(before + i, load(row + i))
            a, b = convert(_operand(instruction, 0), row), convert(_operand(instruction, 1), row)
            if code in (_SCALE, _SCALE_NONZERO):
                c, d = convert(_operand(instruction, 2), row), convert(_operand(instruction, 3), row)
                divides = _operand(instruction, 1) != 1
                for i in range(0, count, LANES):
                    values = load(row + i)
                    scaled = ((values - a) / b if divides else values - a) * c + d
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
            elif code in (_NOISE, _QUADRATURE):
                counters, stride = _counters(instruction, channel, z, y, x)
                for i in range(0, count, LANES):
                    noise = a + b * convert(normal(counters + i * stride, instruction[table.KEY]), row)
                    values = load(row + i)
                    store(row + i, values + noise if code == _NOISE else sqrt(values * values + noise * noise))
            elif code == _THRESHOLD:
                for i in range(0, count, LANES):
                    store(row + i, convert(load(row + i) >= a, row))
            elif code == _ROUND:
                for i in range(0, count, LANES):
                    store(row + i, rint(load(row + i)))
            elif code == _CURVE:
                knots, c = pointer(instruction[table.FIELD], "float32", work), convert(_operand(instruction, 2), row)
                segments = pointer(address_of(spare), "int32", "int32")
                for i in range(0, count, LANES):
                    place = (load(row + i) - a) / b * c
                    segment = least(greatest(floor(place), 0), c - 1)
                    store(segments, convert(segment, segments))
                    lower, upper = gather_pairs(knots, segments)
                    store(row + i, lower + (upper - lower) * (place - segment))
            elif code == _GAIN:
                strides, others = instruction + table.COUNTER_STRIDES, instruction + table.FACTOR_STRIDES
                field = _row_of(instruction[table.FIELD], strides, 0, z, y, x)
                factors, terms = _row_of(instruction[table.FACTORS], others, 0, z, y, x), int(_operand(instruction, 2))
                term_step, step, factor_term_step, factor_step = strides[0], strides[3], others[0], others[3]
                start = 0
                if step == 0 and abs(factor_step) == 1 and low == 0:  # as a bias field lies, unless it is turned
                    start = count - count % LANES
                    for i in range(0, start, LANES):
                        total, first = convert(0, spare), factors + (i if factor_step == 1 else 1 - LANES - i)
                        for k in range(terms):
                            total = multiply_add(load(first + k * factor_term_step), field[k * term_step], total)
                        gain = exp(total if factor_step == 1 else reverse(total))
                        store(row + i, load(row + i) * convert(gain, row))
                for i in range(start, count, LANES):
                    total = convert(0, spare)
                    for k in range(terms):
                        term = read_lanes(field + k * term_step, step, i, low, count, spare)
                        factor = read_lanes(factors + k * factor_term_step, factor_step, i, low, count, spare)
                        total = multiply_add(term, factor, total)
                    store(row + i, load(row + i) * convert(exp(total), row))
            else:
                d, key = convert(_operand(instruction, 3), row), instruction[table.KEY]
                counters, stride = _counters(instruction, channel, z, y, x)
                field = _row_of(instruction[table.FIELD], instruction + table.COUNTER_STRIDES, channel, z, y, x)
                for i in range(0, count, LANES):
                    if instruction[table.FIELD]:
                        other = read_lanes(field, stride, i, low, count, spare)
                    else:
                        other = uniform(counters + i * stride, key) if key >= 0 else convert(0, spare)
                    store(row + i, where(a == 0, 0, a * load(row + i)) + b * convert(other, row) + d)
            if instruction[table.REGION]:
                for i in range(0, count, LANES):
                    store(row + i, where(load(chosen + (skipped + i)) != 0, load(row + i), load(before + i)))

    return evaluate
