"""Fills the job table, a column at a time for all rows of a job."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import Dense, Displacement, Field, Filter, Measured, Pointwise, Region, Statistic, Taps, Warp
from monai_gpu.core.rows import Each, Shape, each, identity
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View

_SINGLE = Taps(np.zeros(1, int), np.ones(1, int), np.ones((1, 1)))  # the first axis of a 2D filter
_SPARE_WORDS = bytes(64)  # they let a kernel read a whole vector at the end of the last taps


class Table:
    """A job table that is being made. Its maker keeps the jobs' tensors alive until the kernels are queued.

    Attributes:
        rows: for each job so far, an array of its own.
        blocks: the arrays that follow the rows of all jobs, up to word `end`.
    """

    __slots__ = ("_taps", "blocks", "end", "rows")

    def __init__(self, count: int) -> None:
        self.rows: list[np.ndarray] = []
        self.blocks: list[np.ndarray | bytes] = []
        self.end = count * table.JOB_WORDS
        self._taps: dict[Taps, tuple[int, ...]] = {}

    def joined(self, *before: bytes) -> bytearray:
        """All its words, after any other bytes."""
        return bytearray().join([*before, *self.rows, *self.blocks, _SPARE_WORDS])  # type: ignore[list-item]

    def add(self, data: np.ndarray) -> int:
        """Append a contiguous array, and say at which word it starts."""
        start, size = self.end, data.nbytes
        self.blocks += (data, bytes(4)) if size % 8 else (data,)
        self.end += (size + 7) // 8
        return start

    def add_taps(self, axes: tuple[Taps, ...]) -> tuple[int, ...]:
        """The words that a row has for a filter, from its first output on."""
        words: tuple[int, ...] = ()
        for taps in axes if len(axes) == 3 else (_SINGLE, *axes):
            if taps not in self._taps:
                self._taps[taps] = self.add(taps.packed), len(taps.first), max(len(taps.packed) - 3, 1), 0
            words += self._taps[taps]
        return words


def encode_jobs(jobs: Sequence[Job]) -> Table:
    made = Table(sum([len(job.source.layout) for job in jobs]))
    for job in jobs:
        made.rows.append(_encode_job(job, made))
    return made


def encode_probes(probes: Sequence[Probe], moments: torch.Tensor) -> Table:
    """The table for `probes`, whose target is their rows of `moments`."""
    rows = [_reading(source, stage.window, stage.window.shape, stage.measure.nonzero) for source, stage in probes]
    made = Table(sum(map(len, rows)))
    made.rows.append(rows[0] if len(rows) == 1 else np.concatenate(rows))
    made.rows[0][:, table.TARGET : table.TARGET + 4] = Tensors.of_batch(moments).layout
    return made


@lru_cache(1024)
def _blank_row(window: Shape, channels: int, size: Shape, mode: int) -> np.ndarray:
    row = np.zeros((1, table.JOB_WORDS), np.int64)
    row[0, table.WINDOW : table.TARGET], row[0, table.MODE] = (*(1, *window)[-3:], channels, *(1, *size)[-3:]), mode
    return row


def _reading(source: Tensors, window: View, size: Any, mode: int) -> np.ndarray:
    """New rows that read a `window` of `source`, and visit `size`."""
    layout, blank = source.layout, each(_blank_row, window.shape, source.channels[0], size, mode)
    rows = np.concatenate(blank) if type(blank) is Each else blank.repeat(len(layout), 0)
    _put_layout(rows, table.SOURCE, layout)
    if window.matrix is not identity(rank := layout.shape[1] - 2):
        walked, addresses = window.walk(layout[:, 2:]), rows[:, table.SOURCE]
        addresses += walked[:, -1] * source.dtype.itemsize
        rows[:, table.WINDOW - rank : table.WINDOW] = walked[:, :-1]
    return rows


def _put_layout(rows: np.ndarray, word: int, layout: np.ndarray) -> None:
    """An address and the strides c, z, y and x."""
    if layout.shape[1] == 5:
        rows[:, word : word + 5] = layout
    else:
        rows[:, word : word + 2], rows[:, word + 3 : word + 5] = layout[:, :2], layout[:, 2:]


def _put_strides(words: np.ndarray, word: int, strides: Any) -> None:
    """The strides c, z, y and x, in the last axis of `words`, whose last but one is the rows."""
    strides = np.asarray(strides)
    if strides.shape[-1] == 4:
        words[..., word : word + 4] = strides
    else:
        words[..., word], words[..., word + 2 : word + 4] = strides[..., 0], strides[..., 1:]


def _encode_job(job: Job, heap: Table) -> np.ndarray:
    source, stage, target, _ = job
    sampler, rank = stage.sampler, source.layout.shape[1] - 2
    rows = _reading(source, stage.window, stage.visited, sampler.padding if type(sampler) is Warp else 0)
    if table.reads_low_half(source.dtype, stage.arithmetic, stage.dtype):
        rows[:, table.SOURCE_STRIDES : table.WINDOW] *= 2
    _put_layout(rows, table.TARGET, target.layout)
    if stage.turn:  # the kernel visits the voxels in the order before the turn
        matrix = stage.turn.matrix
        walked = (matrix[..., :-1, :-1] @ target.layout[:, 2:, None])[..., 0]
        rows[:, table.TARGET] -= (walked * matrix[..., :-1, -1]).sum(1).astype(np.int64) * target.dtype.itemsize
        rows[:, table.PROGRAM - rank : table.PROGRAM] = walked
    if stage.program:
        _encode_program(rows, job, heap)
    if type(sampler) is Warp:
        _encode_warp(rows, sampler, rank, heap)
    elif type(sampler) is Filter:
        _encode_filter(rows, job, sampler, rank, heap)
    return rows


def _encode_warp(rows: np.ndarray, warp: Warp, rank: int, heap: Table) -> None:
    matrices = np.ndarray((len(rows), 3, 4), np.float64, rows, 8 * table.MATRIX, (8 * table.JOB_WORDS, 32, 8))
    matrices[:, 3 - rank :, 3 - rank :] = warp.matrix[..., :-1, :]
    if warp.displacement:
        words, numbers = _encode_displacement(warp.displacement, len(rows), rank), np.arange(len(rows))
        start = sum(map(len, heap.rows))
        rows[:, table.DISPLACEMENT] = heap.add(words) + numbers * words.shape[1] - (start + numbers) * table.JOB_WORDS


def _encode_displacement(displacement: Displacement, count: int, rank: int) -> np.ndarray:
    words = np.zeros((count, table.DIRECTIONS + 5), np.int64)
    words[:, table.SHIFTS] = _address(displacement.field)
    _put_strides(words, table.SHIFT_STRIDES, displacement.field.strides)
    directions = words[:, table.DIRECTIONS :].view(np.float32)[:, :9].reshape(-1, 3, 3)
    directions[:, 3 - rank :, :rank] = displacement.directions
    return words


def _encode_filter(rows: np.ndarray, job: Job, op: Filter, rank: int, heap: Table) -> None:
    if type(op.taps) is Each:
        numbers: dict[tuple[Taps, ...], int] = {}
        picks = [numbers.setdefault(axes, len(numbers)) for axes in op.taps]
        words = list(map(heap.add_taps, numbers))
        rows[:, table.TAPS : table.FILL] = words if len(words) == len(picks) else np.array(words).take(picks, 0)
    else:
        rows[:, table.TAPS : table.FILL] = heap.add_taps(op.taps)
    if job.stage.crop:
        rows[:, table.FILL + 3 - 4 * rank : table.FILL : 4] = job.stage.crop.starts
    if op.fill:
        kernel, value = table.kernel_of(job), torch.tensor([op.fill], dtype=torch.float64, device="cpu")
        if job.stage.arithmetic is None and job.source.dtype is job.stage.dtype:
            value = value.to(job.source.dtype).view(kernel.source)
        rows[:, table.FILL] = int.from_bytes(value.to(kernel.work).numpy().tobytes(), "little", signed=True)


def _encode_program(rows: np.ndarray, job: Job, heap: Table) -> None:
    """Every row gets instructions of its own, and has those left out whose gate is shut."""
    program, count, channels = job.stage.program, len(rows), job.source.channels[0]
    if channels > 1 and not any(_varies(operand) for op, _ in program for operand in op[1:5]):
        channels = 1
    blank, given = _blank_program(channels, *[table.form_of(op) for op, _ in program])
    words = blank.repeat(count, 0)
    floats, has_regions, has_gates = words.view(np.float64), False, False
    for place, (op, gate) in enumerate(program):
        for index, word in given[place]:
            operand: Any = op[index]
            if type(operand) is not Measured:
                floats[:, :, place, word + 2] = operand
                continue
            measure, statistic, scale, offset = operand
            offsets = _statistic_offsets(channels if measure.channel_wise else 1, statistic)
            np.add(job.statistics[measure].layout[:, :1], offsets, words[:, :, place, word])
            if type(scale) is not float or scale != 1 or offset:
                floats[:, :, place, word + 1], floats[:, :, place, word + 2] = scale, offset
        if op.follows_places:
            _put_places(words[:, :, place].swapaxes(0, 1), op, job, heap)
            has_regions |= op.region is not None
        has_gates |= gate is not None and place + 1 < len(program)
    lengths: Any = len(program)
    stride = lengths * table.INSTRUCTION_WORDS
    starts = np.arange(heap.end, heap.end + words.size, blank.size)
    if has_gates:
        kept = np.ones((count, channels, len(program)), bool)
        for place, (_, gate) in enumerate(program):
            if gate is not None:
                kept[:, :, place] = gate[:, None]
        words, lengths = words[kept], kept[:, 0].sum(1)
        starts = (lengths.cumsum() - lengths) * (channels * table.INSTRUCTION_WORDS) + heap.end
        stride = lengths * table.INSTRUCTION_WORDS
    elif program[-1].gate is not None:  # a shorter length leaves that one out
        lengths = program[-1].gate.astype(np.int64) + (lengths - 1)
    if has_regions:
        regions = words.reshape(-1, table.INSTRUCTION_WORDS)[:, table.REGION]
        places = np.arange(heap.end, heap.end + words.size, table.INSTRUCTION_WORDS)
        np.subtract(places, regions, out=regions, where=regions > 0)
    heap.add(words)
    rows[:, table.PROGRAM], rows[:, table.PROGRAM_LENGTH] = starts, lengths
    if channels > 1:
        rows[:, table.PROGRAM_STRIDE] = stride


def _varies(operand: object) -> bool:
    """Whether an operand differs between channels."""
    if type(operand) is Measured:
        return operand.measure.channel_wise or _varies(operand.scale)
    return type(operand) is list or (type(operand) is np.ndarray and operand.shape[1] > 1)


@lru_cache(256)
def _blank_program(channels: int, *forms: int) -> tuple[np.ndarray, list[list[tuple[int, int]]]]:
    """One row's instructions with default operands, and for each the field and the word of those that are given."""
    words, given = np.zeros((1, channels, len(forms), table.INSTRUCTION_WORDS), np.int64), []
    for place, form in enumerate(forms):
        instruction, fields = words[0, :, place], []
        instruction[:, [table.CODE, table.KEY, table.FORM]] = form & table.CODE_BITS, -1, form
        for number in range(4):
            word, is_measured = table.OPERANDS + number * table.OPERAND_WORDS, form & table.MEASURED << number
            scale, offset = (1, 0) if is_measured else (0, table.DEFAULT_OPERANDS >> number & 1)
            instruction.view(np.float64)[:, word + 1 : word + 3] = scale, offset
            fields += [(1 + number, word)] if form & table.GIVEN << number else []
        given.append(fields)
    return words, given


@lru_cache(256)
def _statistic_offsets(channels: int, statistic: int) -> np.ndarray:
    """In bytes, within a row's results of a `Measure`."""
    return 8 * (len(Statistic) * np.arange(channels, dtype=np.int64) + int(statistic))


def _put_places(words: np.ndarray, op: Pointwise, job: Job, heap: Table) -> None:
    """What depends on a voxel's place, in `words` of (channel, row, word). A region is given by its word offset."""
    if op.stream:
        words[..., table.KEY], words[..., table.COUNTER] = op.stream.key, op.stream.counter
        _put_strides(words, table.COUNTER_STRIDES, op.stream.strides)
    elif op.field:
        words[..., table.FIELD] = _address(op.field)
        _put_strides(words, table.COUNTER_STRIDES, op.field.strides)
        if op.factors:
            words[..., table.FACTORS] = _address(op.factors)
            _put_strides(words, table.FACTOR_STRIDES, op.factors.strides)
    if op.region:
        regions = _encode_region(op.region, words.shape[1], job.stage.window.rank)
        words[..., table.REGION] = heap.add(regions) + np.arange(0, regions.size, regions.shape[1])


def _address(field: Field) -> Any:
    return np.asarray(each(_start_of, field.dense), np.int64) + 4 * np.asarray(field.offset, np.int64)


def _start_of(dense: Dense) -> int:
    return 0 if dense.result is None else dense.result.data_ptr()  # none is made for a row whose gate is shut


def _encode_region(region: Region, count: int, rank: int) -> np.ndarray:
    corners = region.corners(rank)
    boxes = corners.shape[-3]
    words = np.empty((count, table.BOXES + boxes * table.BOX_WORDS), np.int64)
    words[:, : table.BOXES] = region.outside, boxes
    spans = words[:, table.BOXES :].reshape(count, boxes, 3, 2)
    spans[:, :, 0] = 0, 1
    spans[:, :, 3 - rank :] = corners.swapaxes(-1, -2)
    return words
