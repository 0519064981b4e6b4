"""Runs a job's program on a row. Each formula is a piece of its own, so that only those in use are compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import fallback, table
from monai_gpu.backends.numba_backend import memory, tiles, vectors
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.copies import read_lanes
from monai_gpu.backends.numba_backend.memory import Pointer, address_of, call, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.tiles import BLOCK, doubles, offset, program_of, words
from monai_gpu.backends.numba_backend.vectors import (
    LANES,
    Vector,
    convert,
    lane_numbers,
    multiply_add,
    reinterpret,
    where,
)
from monai_gpu.backends.torch_backend.pointwise import PHILOX_KEY_STEP, PHILOX_MULTIPLIER, PHILOX_ROUNDS
from monai_gpu.core.ops import Code

_OF_VALUES = {"SCALE", "SCALE_NONZERO", "CLAMP", "REPLACE", "THRESHOLD", "ROUND", "CURVE", "POWER"}
_SPARE = BLOCK + LANES
_LOW = 0xFFFFFFFF
_LN2 = math.log(2)
_SQRT_HALF_BITS = 0x3F3504F3
# Taylor series, highest power first. Each is good to about 1e-7 on the range that it is used for.
_ATANH = tuple(2 / n for n in (9, 7, 5, 3, 1))
_EXP = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_SIN = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(11, 0, -2))


def formula(code: Code, work: str) -> Any:
    """The piece for `code`. It rewrites the `count` voxels of a row from voxel (c, z, y, x) on, in whole vectors."""
    if code in (Code.NOISE, Code.QUADRATURE):
        return _noiser(code == Code.QUADRATURE, work)
    if code in (Code.MIX, Code.GAIN):
        return _mixer(work) if code == Code.MIX else _gainer(work)
    if (name := getattr(code, "name", None)) not in _OF_VALUES:
        raise fallback.unknown("opcode", code, "numba backend")
    return _of_values(name, work)


@inline
def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = convert(coefficients[0], x)
    for i in range(1, len(coefficients)):
        total = multiply_add(total, x, coefficients[i])
    return total


@inline
def _log(x: Vector) -> Vector:
    """For positive, finite `x`."""
    biased = (reinterpret(x, "int32") + ((127 << 23) - _SQRT_HALF_BITS)) >> 23
    mantissa = reinterpret(reinterpret(x, "int32") - ((biased - 127) << 23), "float32")  # within a factor √2 of 1
    s = (mantissa - 1) / (mantissa + 1)
    return multiply_add(convert(biased - 127, x), _LN2, s * _polynomial(s * s, _ATANH))


@inline
def _exp(x: Vector) -> Vector:
    """Results below 1e-38 are 0, and those above 2e38 infinite."""
    twos = vectors.clamp(vectors.rint(x * (1 / _LN2)), -127, 128)
    rest = vectors.least(1, vectors.greatest(-1, multiply_add(twos, -_LN2, x)))
    return _polynomial(rest, _EXP) * reinterpret((convert(twos, "int32") + 127) << 23, "float32")


@inline
def _power(x: Vector, exponent: Vector) -> Vector:
    """For `x` >= 0; NaN for all else."""
    logarithm = where(x == math.inf, x, where(x > 0, _log(x), where(x == 0, -math.inf, convert(math.nan, x))))
    return where(exponent == 0, 1, _exp(logarithm * exponent))


@inline
def _random_bits(counters: Vector, key: int) -> tuple[Vector, Vector]:
    """The top 24 bits of both words of Philox2x32-10, for a vector of int64 counters."""
    left, right = counters & _LOW, counters >> 32
    for _ in range(PHILOX_ROUNDS):
        product = (left & _LOW) * PHILOX_MULTIPLIER
        left, right = (product >> 32) ^ right ^ key, product  # only their low 32 bits are ever used
        key += PHILOX_KEY_STEP
    return convert(left, "int32") >> 8, convert(right, "int32") >> 8


@inline
def _uniform(counters: Vector, key: int) -> Vector:
    """The torch backend's `uniform`."""
    return convert(_random_bits(counters, key)[0], "float32") * 2.0**-24


@inline
def _normal(first: Vector, second: Vector) -> Vector:
    """The torch backend's `normal`, from the `_random_bits` of its counters."""
    radius = vectors.sqrt(_log(convert(first + 1, "float32") * 2.0**-24) * -2)
    turn = convert(second, "float32") * 2.0**-24
    angle = (vectors.absolute(turn - 0.5) - 0.25) * math.tau  # its sine is the cosine of the turn
    return radius * angle * _polynomial(angle * angle, _SIN)


@inline
def _operand(instruction: int, number: int) -> float:
    place = words(instruction) + (table.OPERANDS + number * table.OPERAND_WORDS)
    floats = doubles(address_of(place))
    return floats[2] + floats[1] * doubles(place[0])[0] if place[0] else floats[2]


@inline
def _counters(instruction: int, c: int, z: int, y: int, x: int) -> tuple[Vector, int]:
    """The counters of a row's first voxels, and their step along it."""
    strides = words(instruction) + table.COUNTER_STRIDES
    first = words(instruction)[table.COUNTER] + offset(strides, c, z, y, x)
    return convert(lane_numbers(), "int64") * strides[3] + first, strides[3]


@inline
def _row_of(address: int, strides: Pointer, c: int, z: int, y: int, x: int) -> Pointer:
    return pointer(address, "float32", "float32") + offset(strides, c, z, y, x)


@piece
def _of_values(code: str, work: str) -> Callable[..., None]:
    """The formulas that do not depend on where a voxel is. Only the branch of `code` is compiled."""

    def rewrite(start: int, count: int, instruction: int, channel: int, z: int, y: int, x: int) -> None:
        row, segments = pointer(start, work, work), on_stack(LANES, "int32")
        a, b = _operand(instruction, 0), _operand(instruction, 1)
        c, d = _operand(instruction, 2), _operand(instruction, 3)
        for i in range(0, count, LANES):
            values = load(row + i)
            if code == "SCALE" or code == "SCALE_NONZERO":
                scaled = (values - a if b == 1 else (values - a) / b) * c + d
                store(row + i, scaled if code == "SCALE" else where(values != 0, scaled, values))
            elif code == "CLAMP":
                limited = vectors.least(b, vectors.greatest(a, values))
                store(row + i, convert(math.nan, row) if a != a or b != b else limited)
            elif code == "REPLACE":
                replaced = where((values >= a) & (values <= b), d, values)
                store(row + i, where(values != values, d, replaced) if c != 0 else replaced)
            elif code == "THRESHOLD":
                store(row + i, convert(values >= a, row))
            elif code == "ROUND":
                store(row + i, vectors.rint(values))
            elif code == "CURVE":
                place = (values - a) / b * c
                segment = vectors.clamp(vectors.floor(place), 0, c - 1)
                store(segments, convert(segment, segments))
                lower, upper = memory.gather_pairs(pointer(words(instruction)[table.FIELD], "float32", work), segments)
                store(row + i, lower + (upper - lower) * (place - segment))
            elif work == "float32":
                store(row + i, _power(values, convert(a, row)))
            else:
                for voxel in range(i, i + LANES):
                    row[voxel] = math.pow(row[voxel], a)

    return rewrite


@piece
def _noiser(in_quadrature: bool, work: str) -> Callable[..., None]:
    def add_noise(start: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, key = pointer(start, work, work), words(instruction)[table.KEY]
        mean, std = _operand(instruction, 0), _operand(instruction, 1)
        counters, stride = _counters(instruction, c, z, y, x)
        firsts, seconds = on_stack(BLOCK, "int32"), on_stack(BLOCK, "int32")
        for i in range(0, count, LANES):  # two short loops keep the CPU busier than one long loop
            first, second = _random_bits(counters + i * stride, key)
            store(firsts + i, first)
            store(seconds + i, second)
        for i in range(0, count, LANES):
            normals = _normal(load(firsts + i), load(seconds + i))
            values, noise = load(row + i), mean + std * convert(normals, row)
            store(row + i, vectors.sqrt(values * values + noise * noise) if in_quadrature else values + noise)

    return add_noise


@piece
def _mixer(work: str) -> Callable[..., None]:
    def mix(start: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, spare = pointer(start, work, work), on_stack(LANES, "float32")
        a, b, d = convert(_operand(instruction, 0), row), _operand(instruction, 1), _operand(instruction, 3)
        address, key = words(instruction)[table.FIELD], words(instruction)[table.KEY]
        counters, stride = _counters(instruction, c, z, y, x)
        field = _row_of(address, words(instruction) + table.COUNTER_STRIDES, c, z, y, x)
        for i in range(0, count, LANES):
            if address:
                other = read_lanes(field, stride, i, count, spare)
            else:
                other = _uniform(counters + i * stride, key) if key >= 0 else convert(0, spare)
            store(row + i, where(a == 0, 0, a * load(row + i)) + b * convert(other, row) + d)

    return mix


@piece
def _gainer(work: str) -> Callable[..., None]:
    def amplify(start: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, spare, entry = pointer(start, work, work), on_stack(LANES, "float32"), words(instruction)
        strides, others = entry + table.COUNTER_STRIDES, entry + table.FACTOR_STRIDES
        field = _row_of(entry[table.FIELD], strides, 0, z, y, x)
        factors, terms = _row_of(entry[table.FACTORS], others, 0, z, y, x), int(_operand(instruction, 2))
        term_step, step, factor_term_step, factor_step = strides[0], strides[3], others[0], others[3]
        done = 0
        if step == 0 and abs(factor_step) == 1:  # the strides of a bias field that is not turned
            done = count - count % LANES
            for i in range(0, done, LANES):
                total, first = convert(0, spare), factors + (i if factor_step == 1 else 1 - LANES - i)
                for k in range(terms):
                    total = multiply_add(load(first + k * factor_term_step), field[k * term_step], total)
                gain = _exp(total if factor_step == 1 else memory.reverse(total))
                store(row + i, load(row + i) * convert(gain, row))
        for i in range(done, count, LANES):
            total = convert(0, spare)
            for k in range(terms):
                term = read_lanes(field + k * term_step, step, i, count, spare)
                factor = read_lanes(factors + k * factor_term_step, factor_step, i, count, spare)
                total = multiply_add(term, factor, total)
            store(row + i, load(row + i) * convert(_exp(total), row))

    return amplify


@inline
def _span(region: Pointer, number: int, z: int, y: int, x: int, count: int) -> tuple[int, int]:
    """Which of the row's voxels one box holds. The range is empty without any."""
    box = region + (table.BOXES + number * table.BOX_WORDS)
    if box[0] <= z < box[1] and box[2] <= y < box[3]:
        return max(box[4] - x, 0), min(box[5] - x, count)
    return 0, 0


@inline
def _in_region(formula: int, instruction: Pointer, row: Pointer, spare: Pointer, count: int, place: tuple) -> None:
    """Make a second version of the row in `spare`, and take the voxels of the boxes from there."""
    region, (c, z, y, x) = instruction + -instruction[table.REGION], place
    low, high = count, 0
    for number in range(region[table.BOX_COUNT]):
        start, stop = _span(region, number, z, y, x, count)
        if start < stop:
            low, high = min(low, start), max(high, stop)
    for i in range(low & -LANES, high, LANES):
        store(spare + i, load(row + i))
    if region[table.OUTSIDE]:
        call(formula, (row, count, instruction, place))
    elif low < high:  # a field reaches no further than the boxes
        call(formula, (spare + low, high - low, instruction, c, z, y, x + low))
    for number in range(region[table.BOX_COUNT]):
        start, stop = _span(region, number, z, y, x, count)
        for i in range(start & -LANES, stop, LANES):
            inside = (lane_numbers() >= start - i) & (lane_numbers() < stop - i)
            store(row + i, where(inside, load(spare + i), load(row + i)))


@piece
def evaluator(has_regions: bool, work: str) -> Callable[..., None]:
    def evaluate(address: int, start: int, pitch: int, rows: int, c: int, z: int, y: int, x: int, count: int) -> None:
        tile, block, spare = words(address), pointer(start, work, work), on_stack(_SPARE, work)
        program = program_of(tile, c)
        for number in range(words(tile[tiles.JOB])[table.PROGRAM_LENGTH]):
            instruction = program + number * table.INSTRUCTION_WORDS
            formula = tile[tiles.FORMULAS + instruction[table.CODE]]
            if has_regions and instruction[table.REGION]:
                for row in range(rows):
                    _in_region(formula, instruction, block + row * pitch, spare, count, (c, z, y + row, x))
            elif instruction[table.KEY] >= 0 or instruction[table.FIELD]:
                for row in range(rows):
                    call(formula, (block + row * pitch, count, instruction, c, z, y + row, x))
            else:  # where a voxel is does not matter, so all rows pass as one
                call(formula, (block, (rows - 1) * pitch + count, instruction, c, z, y, x))

    return evaluate
