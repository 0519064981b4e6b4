"""One piece for each pointwise `Code`, so that only those in use are compiled.

Each rewrites the `count` voxels of a row that starts at voxel (c, z, y, x), in whole vectors. A field is read only from
voxel `low` on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import fallback, table
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.fields import read_lanes
from monai_gpu.backends.numba_backend.functions import exp, normal, power, random_bits, uniform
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
from monai_gpu.core.ops import Code


def formula(code: Code, work: str) -> Any:
    if code in (Code.SCALE, Code.SCALE_NONZERO):
        return _scaler(code == Code.SCALE_NONZERO, work)
    if code in (Code.NOISE, Code.QUADRATURE):
        return _noiser(code == Code.QUADRATURE, work)
    if code in (Code.THRESHOLD, Code.ROUND):
        return _discretiser(code == Code.ROUND, work)
    others = {Code.CLAMP: _clamper, Code.POWER: _raiser, Code.MIX: _mixer, Code.GAIN: _gainer, Code.CURVE: _curver}
    others[Code.REPLACE] = _replacer
    if code not in others:
        raise fallback.unknown("opcode", code, "numba backend")
    return others[code](work)


@inline
def _operand(instruction: int, number: int) -> float:
    place = words(instruction) + (table.OPERANDS + number * table.OPERAND_WORDS)
    floats = pointer(address_of(place), "float64", "float64")
    value = floats[2]
    if place[0]:
        value += floats[1] * pointer(place[0], "float64", "float64")[0]
    return value


@inline
def _counters(instruction: int, c: int, z: int, y: int, x: int) -> tuple[Any, int]:
    """The counters of a row's first voxels, and their step along it."""
    strides = words(instruction) + table.COUNTER_STRIDES
    first = words(instruction)[table.COUNTER] + offset(strides, c, z, y, x)
    return convert(lane_numbers(), "int64") * strides[3] + first, strides[3]


@inline
def _row_of(address: int, strides: Any, c: int, z: int, y: int, x: int) -> Any:
    return pointer(address, "float32", "float32") + offset(strides, c, z, y, x)


@piece
def _scaler(keeps_zeros: bool, work: str) -> Callable[..., None]:
    def scale(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, divisor = pointer(start, work, work), _operand(instruction, 1)
        origin, factor, shift = _operand(instruction, 0), _operand(instruction, 2), _operand(instruction, 3)
        for i in range(0, count, LANES):
            values = load(row + i)
            scaled = (values - origin if divisor == 1 else (values - origin) / divisor) * factor + shift
            store(row + i, where(values != 0, scaled, values) if keeps_zeros else scaled)

    return scale


@piece
def _clamper(work: str) -> Callable[..., None]:
    def clamp(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row = pointer(start, work, work)
        a, b = convert(_operand(instruction, 0), row), convert(_operand(instruction, 1), row)
        undefined = (a != a) | (b != b)
        for i in range(0, count, LANES):
            store(row + i, where(undefined, math.nan, least(b, greatest(a, load(row + i)))))

    return clamp


@piece
def _replacer(work: str) -> Callable[..., None]:
    def replace(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, with_nan = pointer(start, work, work), _operand(instruction, 2) != 0
        a, b, d = _operand(instruction, 0), _operand(instruction, 1), convert(_operand(instruction, 3), row)
        for i in range(0, count, LANES):
            values = load(row + i)
            replaced = where((values >= a) & (values <= b), d, values)
            store(row + i, where(values != values, d, replaced) if with_nan else replaced)

    return replace


@piece
def _raiser(work: str) -> Callable[..., None]:
    is_double = work == "float64"

    def raise_to(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, exponent = pointer(start, work, work), _operand(instruction, 0)
        if is_double:
            for i in range(count):
                row[i] = math.pow(row[i], exponent)
        else:
            for i in range(0, count, LANES):
                store(row + i, power(load(row + i), convert(exponent, row)))

    return raise_to


@piece
def _noiser(in_quadrature: bool, work: str) -> Callable[..., None]:
    def add_noise(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, key = pointer(start, work, work), words(instruction)[table.KEY]
        mean, std = _operand(instruction, 0), _operand(instruction, 1)
        counters, stride = _counters(instruction, c, z, y, x)
        firsts, seconds = on_stack(ROW, "int32"), on_stack(ROW, "int32")
        for i in range(0, count, LANES):  # the turns of two short loops overlap better than those of a long one
            first, second = random_bits(counters + i * stride, key)
            store(firsts + i, first)
            store(seconds + i, second)
        for i in range(0, count, LANES):
            values, noise = load(row + i), mean + std * convert(normal(load(firsts + i), load(seconds + i)), row)
            store(row + i, sqrt(values * values + noise * noise) if in_quadrature else values + noise)

    return add_noise


@piece
def _discretiser(rounds: bool, work: str) -> Callable[..., None]:
    def discretise(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, threshold = pointer(start, work, work), _operand(instruction, 0)
        for i in range(0, count, LANES):
            store(row + i, rint(load(row + i)) if rounds else convert(load(row + i) >= threshold, row))

    return discretise


@piece
def _mixer(work: str) -> Callable[..., None]:
    def mix(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, spare = pointer(start, work, work), on_stack(LANES, "float32")
        a, b, d = convert(_operand(instruction, 0), row), _operand(instruction, 1), _operand(instruction, 3)
        address, key = words(instruction)[table.FIELD], words(instruction)[table.KEY]
        counters, stride = _counters(instruction, c, z, y, x)
        field = _row_of(address, words(instruction) + table.COUNTER_STRIDES, c, z, y, x)
        for i in range(0, count, LANES):
            if address:
                other = read_lanes(field, stride, i, low, count, spare)
            else:
                other = uniform(counters + i * stride, key) if key >= 0 else convert(0, spare)
            store(row + i, where(a == 0, 0, a * load(row + i)) + b * convert(other, row) + d)

    return mix


@piece
def _gainer(work: str) -> Callable[..., None]:
    def amplify(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, spare, entry = pointer(start, work, work), on_stack(LANES, "float32"), words(instruction)
        strides, others = entry + table.COUNTER_STRIDES, entry + table.FACTOR_STRIDES
        field = _row_of(entry[table.FIELD], strides, 0, z, y, x)
        factors, terms = _row_of(entry[table.FACTORS], others, 0, z, y, x), int(_operand(instruction, 2))
        term_step, step, factor_term_step, factor_step = strides[0], strides[3], others[0], others[3]
        done = 0
        if step == 0 and abs(factor_step) == 1 and low == 0:  # as a bias field lies, unless it is turned
            done = count - count % LANES
            for i in range(0, done, LANES):
                total, first = convert(0, spare), factors + (i if factor_step == 1 else 1 - LANES - i)
                for k in range(terms):
                    total = multiply_add(load(first + k * factor_term_step), field[k * term_step], total)
                gain = exp(total if factor_step == 1 else reverse(total))
                store(row + i, load(row + i) * convert(gain, row))
        for i in range(done, count, LANES):
            total = convert(0, spare)
            for k in range(terms):
                term = read_lanes(field + k * term_step, step, i, low, count, spare)
                factor = read_lanes(factors + k * factor_term_step, factor_step, i, low, count, spare)
                total = multiply_add(term, factor, total)
            store(row + i, load(row + i) * convert(exp(total), row))

    return amplify


@piece
def _curver(work: str) -> Callable[..., None]:
    def follow_curve(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, segments = pointer(start, work, work), on_stack(LANES, "int32")
        knots = pointer(words(instruction)[table.FIELD], "float32", work)
        origin, span, last = _operand(instruction, 0), _operand(instruction, 1), _operand(instruction, 2)
        for i in range(0, count, LANES):
            place = (load(row + i) - origin) / span * last
            segment = least(greatest(floor(place), 0), last - 1)
            store(segments, convert(segment, segments))
            lower, upper = gather_pairs(knots, segments)
            store(row + i, lower + (upper - lower) * (place - segment))

    return follow_curve
