"""Runs a job's program on a row. Each formula is a piece of its own, so that only those in use are compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from monai_gpu.backends import fallback, table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.backends.numba_backend.compiling import inline, piece
from monai_gpu.backends.numba_backend.functions import exp, normal, power, random_bits, uniform
from monai_gpu.backends.numba_backend.memory import (
    address_of,
    call,
    gather_pairs,
    load,
    on_stack,
    pointer,
    reverse,
    store,
)
from monai_gpu.backends.numba_backend.tiles import ROW, offset, program_of, read_lanes, words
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

_OF_VALUES = {"SCALE", "SCALE_NONZERO", "CLAMP", "REPLACE", "THRESHOLD", "ROUND", "CURVE", "POWER"}


def formula(code: Code, work: str) -> Any:
    """The piece for `code`. It rewrites the `count` voxels of a row from voxel (c, z, y, x) on, in whole vectors.

    A field is read only from voxel `low` on.
    """
    if code in (Code.NOISE, Code.QUADRATURE):
        return _noiser(code == Code.QUADRATURE, work)
    if code in (Code.MIX, Code.GAIN):
        return _mixer(work) if code == Code.MIX else _gainer(work)
    if (name := getattr(code, "name", None)) not in _OF_VALUES:
        raise fallback.unknown("opcode", code, "numba backend")
    return _of_values(name, work)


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
def _of_values(code: str, work: str) -> Callable[..., None]:
    """The formulas that do not depend on where a voxel is. Only the branch of `code` is compiled."""

    def rewrite(start: int, low: int, count: int, instruction: int, channel: int, z: int, y: int, x: int) -> None:
        row, segments = pointer(start, work, work), on_stack(LANES, "int32")
        a, b = _operand(instruction, 0), _operand(instruction, 1)
        c, d = _operand(instruction, 2), _operand(instruction, 3)
        for i in range(0, count, LANES):
            values = load(row + i)
            if code == "SCALE" or code == "SCALE_NONZERO":
                scaled = (values - a if b == 1 else (values - a) / b) * c + d
                store(row + i, scaled if code == "SCALE" else where(values != 0, scaled, values))
            elif code == "CLAMP":
                store(row + i, convert(math.nan, row) if a != a or b != b else least(b, greatest(a, values)))
            elif code == "REPLACE":
                replaced = where((values >= a) & (values <= b), d, values)
                store(row + i, where(values != values, d, replaced) if c != 0 else replaced)
            elif code == "THRESHOLD":
                store(row + i, convert(values >= a, row))
            elif code == "ROUND":
                store(row + i, rint(values))
            elif code == "CURVE":
                place = (values - a) / b * c
                segment = least(greatest(floor(place), 0), c - 1)
                store(segments, convert(segment, segments))
                lower, upper = gather_pairs(pointer(words(instruction)[table.FIELD], "float32", work), segments)
                store(row + i, lower + (upper - lower) * (place - segment))
            elif work == "float32":
                store(row + i, power(values, convert(a, row)))
            else:
                for voxel in range(i, i + LANES):
                    row[voxel] = math.pow(row[voxel], a)

    return rewrite


@piece
def _noiser(in_quadrature: bool, work: str) -> Callable[..., None]:
    def add_noise(start: int, low: int, count: int, instruction: int, c: int, z: int, y: int, x: int) -> None:
        row, key = pointer(start, work, work), words(instruction)[table.KEY]
        mean, std = _operand(instruction, 0), _operand(instruction, 1)
        counters, stride = _counters(instruction, c, z, y, x)
        firsts, seconds = on_stack(ROW, "int32"), on_stack(ROW, "int32")
        for i in range(0, count, LANES):  # two short loops keep the CPU busier than one long loop
            first, second = random_bits(counters + i * stride, key)
            store(firsts + i, first)
            store(seconds + i, second)
        for i in range(0, count, LANES):
            values, noise = load(row + i), mean + std * convert(normal(load(firsts + i), load(seconds + i)), row)
            store(row + i, sqrt(values * values + noise * noise) if in_quadrature else values + noise)

    return add_noise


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
        if step == 0 and abs(factor_step) == 1 and low == 0:  # the strides of a bias field that is not turned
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


@inline
def _span(region: Any, number: int, z: int, y: int, x: int, count: int) -> tuple[int, int]:
    """Which of the row's voxels one box holds. The range is empty without any."""
    box = region + (table.BOXES + number * table.BOX_WORDS)
    if box[0] <= z < box[1] and box[2] <= y < box[3]:
        return max(box[4] - x, 0), min(box[5] - x, count)
    return 0, 0


@inline
def _extent(region: Any, z: int, y: int, x: int, count: int) -> tuple[int, int, bool]:
    """A range that holds all the row's voxels in `region`, and whether it is sure to hold no others."""
    low, high, met = count, 0, 0
    for number in range(region[table.BOX_COUNT]):
        start, stop = _span(region, number, z, y, x, count)
        if start < stop:
            low, high, met = min(low, start), max(high, stop), met + 1
    return (0, count, met == 0) if region[table.OUTSIDE] else (low, high, met == 1)


@inline
def _between(i: int, start: int, stop: int) -> Any:
    return (lane_numbers() >= start - i) & (lane_numbers() < stop - i)


@inline
def _choose(region: Any, chosen: Any, z: int, y: int, x: int, count: int) -> None:
    """Mark the row's voxels that are in `region`."""
    outside = region[table.OUTSIDE]
    for i in range(0, count, LANES):
        store(chosen + i, convert(outside, chosen))
    for number in range(region[table.BOX_COUNT]):
        start, stop = _span(region, number, z, y, x, count)
        for i in range(start & -LANES, stop, LANES):
            store(chosen + i, where(_between(i, start, stop), 1 - outside, load(chosen + i)))


@piece
def evaluator(has_regions: bool, work: str) -> Callable[..., None]:
    def evaluate(address: int, start: int, count: int, c: int, z: int, y: int, x: int) -> None:
        """`count` may exceed `ROW` only if no instruction has a region, a stream or a field."""
        tile, row = words(address), pointer(start, work, work)
        before, chosen, program = on_stack(ROW, work), on_stack(ROW, "int32"), program_of(tile, c)
        for number in range(words(tile[tiles.JOB])[table.PROGRAM_LENGTH]):
            instruction = program + number * table.INSTRUCTION_WORDS
            formula = tile[tiles.FORMULAS + instruction[table.CODE]]
            if not has_regions or not instruction[table.REGION]:
                call(formula, (row, 0, count, instruction, c, z, y, x))
                continue
            region = instruction + -instruction[table.REGION]
            low, high, solid = _extent(region, z, y, x, count)
            if low >= high:
                continue
            first, last = low & -LANES, (high - 1) & -LANES
            step = max(last - first, LANES) if solid else LANES  # only a solid range's two ends keep old voxels
            if not solid:
                _choose(region, chosen, z, y, x, count)
            for i in range(first, high, step):
                store(before + i, load(row + i))
            call(formula, (row + first, low - first, high - first, instruction, c, z, y, x + first))
            for i in range(first, high, step):
                changed = _between(i, low, high) if solid else load(chosen + i) != 0
                store(row + i, where(changed, load(row + i), load(before + i)))

    return evaluate
