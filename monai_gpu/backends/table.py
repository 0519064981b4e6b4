"""The job table: a batch's stages as one array of 64-bit words, which the numba and Triton kernels both read.

It starts with `JOB_WORDS` words for each job; programs and taps follow, and jobs point at them by word offset.
Tensors are given by address, so samples need not share a shape or an allocation. Strides count elements and may be
negative or zero. A 2D sample is a 3D one with a first axis of size 1. Axes are called z, y and x.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import (
    Displacement,
    Field,
    Filter,
    Measured,
    Operand,
    Pointwise,
    Region,
    Statistic,
    Taps,
    View,
    Warp,
)
from monai_gpu.core.planner import Pass, is_lossless

# A job. A kernel visits CHANNELS x SIZE voxels, and stores voxel (c, z, y, x) by the target's strides.
SOURCE = 0  # address of the window's first voxel
SOURCE_STRIDES = 1  # c, z, y, x
WINDOW = 5  # sizes z, y, x
CHANNELS = 8
SIZE = 9  # z, y, x
TARGET = 12  # address
TARGET_STRIDES = 13  # c, z, y, x
PROGRAM = 17  # offset of the first instruction for channel 0
PROGRAM_LENGTH = 18  # instructions
PROGRAM_STRIDE = 19  # words from one channel's program to the next; 0 if they share one
MODE = 20  # a warp's Padding; 1 if a reduction skips zeros
MATRIX = 21  # a warp's rows for z, y and x, each with factors of z, y, x and 1, as float64
TAPS = 21  # for each axis of a filter: offset of `Taps.packed`, its row length, its most taps, the first output used
FILL = 33  # a filter's fill in the kernel's work dtype, in the low bytes
DISPLACEMENT = 33  # offset of a warp's displacement from the job's own first word, or 0
JOB_WORDS = 34

# A displacement.
SHIFTS = 0  # address of the field's first element
SHIFT_STRIDES = 1  # c, z, y, x
DIRECTIONS = 5  # rows for z, y and x, each with factors of up to three channels, as float32

# An instruction.
CODE = 0
OPERANDS = 1  # a, b, c, d; each is an address (or 0), a float64 scale and a float64 offset: scale * *address + offset
OPERAND_WORDS = 3
KEY = 13  # negative without a stream
COUNTER = 14
COUNTER_STRIDES = 15  # c, z, y, x, of the stream or the field
FIELD = 19  # address of the element for the first voxel, or 0
FACTORS = 20  # likewise
FACTOR_STRIDES = 21  # c, z, y, x
REGION = 25  # how many words before this instruction its region starts, or 0
INSTRUCTION_WORDS = 26

# A region.
OUTSIDE = 0
BOX_COUNT = 1
BOXES = 2  # each is the start and the stop along z, then y, then x
BOX_WORDS = 6

DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)

_PLAIN_JOB = struct.Struct(f"{MATRIX}q{(JOB_WORDS - MATRIX) * 8}x")
_WARP_JOB = struct.Struct(f"{MATRIX}q12dq")
_FILTER_JOB = struct.Struct(f"{FILL}q8s")
_INSTRUCTION = struct.Struct("q" + "qdd" * 4 + "13q")
_DISPLACEMENT = struct.Struct("5q9f")
_STATISTICS = len(Statistic)
_NO_FIELD = (0,) * 5
_NO_STREAM = (-1, *(0,) * 11)
_SINGLE = Taps(np.zeros(1, int), np.ones(1, int), np.ones((1, 1)))  # the first axis of a 2D filter
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
_CARRIERS = {1: torch.uint8, 2: torch.uint16, 4: torch.float32, 8: torch.float64}


class Sampler(IntEnum):
    """How a kernel gets a voxel's value from the window."""

    COPY = 0
    TAKE = 1  # a Filter without weights
    FILTER = 2
    NEAREST_2D = 3
    NEAREST_3D = 4
    LINEAR_2D = 5
    LINEAR_3D = 6


class Kernel(NamedTuple):
    """What a job needs compiled: it loads `source`, holds values as `work` (float32 or float64), stores `target`.

    Voxels that are only moved travel as some dtype of their size: int64 as the float64 of the same bits, say.
    """

    sampler: Sampler
    source: torch.dtype
    work: torch.dtype
    target: torch.dtype


def accepts(source: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a table can describe a stage from `source` to `dtype`."""
    return (
        2 < source.ndim < 5
        and source.dtype in DTYPES
        and dtype in DTYPES
        and source.numel() > 0
        and not (source.requires_grad or source.is_neg())
    )


def kernel_of(job: Job) -> Kernel:
    stage = job.stage
    sampler = stage.sampler
    if sampler is None:
        kind = Sampler.COPY
    elif type(sampler) is Filter:
        kind = Sampler.FILTER if sampler.linear else Sampler.TAKE
    elif sampler.linear:
        kind = Sampler.LINEAR_2D if len(sampler.shape) == 2 else Sampler.LINEAR_3D
    else:
        kind = Sampler.NEAREST_2D if len(sampler.shape) == 2 else Sampler.NEAREST_3D
    return _kernel(kind, job.source.dtype, stage.arithmetic, stage.dtype)


def reduction_kernel(probe: Probe) -> Kernel:
    work = exact_work_dtype(probe.source.dtype)
    return Kernel(Sampler.COPY, probe.source.dtype, work, work)


def exact_work_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a kernel that only looks at voxels holds them as."""
    return torch.float32 if is_lossless(dtype, torch.float32) else torch.float64


@lru_cache(None)
def _kernel(sampler: Sampler, source: torch.dtype, arithmetic: torch.dtype | None, target: torch.dtype) -> Kernel:
    if arithmetic is None and source is target:
        source = target = _CARRIERS[source.itemsize]
    elif _reads_low_half(source, arithmetic, target):
        source = torch.int32
    narrow = is_lossless(source, torch.float32) or target is torch.float32
    return Kernel(sampler, source, arithmetic or (torch.float32 if narrow else torch.float64), target)


def _reads_low_half(source: torch.dtype, arithmetic: torch.dtype | None, target: torch.dtype) -> bool:
    """Narrowing int64 keeps its low bits, which a float64 would lose. So only the low, first half is loaded."""
    return source is torch.int64 and arithmetic is None and target in _NARROW_INTEGERS


def encode_jobs(jobs: Sequence[Job]) -> np.ndarray:
    """The table for `jobs`, in their order. The caller keeps their tensors alive until the kernels are queued."""
    heap = _Heap(len(jobs) * JOB_WORDS)
    return _join([_encode_job(job, index * JOB_WORDS, heap) for index, job in enumerate(jobs)] + heap.parts)


def encode_probes(probes: Sequence[Probe], targets: Sequence[tuple[int, int, int]] | None = None) -> np.ndarray:
    """The table for `probes`. `targets` has an address and the first two strides for each, where they are known."""
    unused = (0,) * (MODE - TARGET_STRIDES - 2)
    rows = []
    for (source, stage), target in zip(probes, targets or [(0, 0, 0)] * len(probes), strict=True):
        window, channels = _window(source, stage.window), source.shape[0]
        rows.append(_PLAIN_JOB.pack(*window, channels, *window[WINDOW:], *target, *unused, stage.measure.nonzero))
    return _join(rows)


def _join(parts: list[bytes]) -> np.ndarray:
    # The spare words let a kernel read a whole vector at the end of the last taps.
    return np.frombuffer(bytearray().join([*parts, bytes(64)]), np.int64)


class _Heap:
    """The part of a table after the jobs."""

    def __init__(self, start: int) -> None:
        self.parts: list[bytes] = []
        self.end = start
        self._taps: dict[Taps, tuple[int, int, int]] = {}

    def add(self, data: bytes) -> int:
        start = self.end
        self.parts.append(data + bytes(-len(data) % 8))
        self.end += (len(data) + 7) // 8
        return start

    def add_taps(self, taps: Taps) -> tuple[int, int, int]:
        """The first three words that a job has for an axis of its filter."""
        if taps not in self._taps:
            start = self.add(taps.packed.tobytes())
            self._taps[taps] = start, len(taps.first), 1 if taps.weights is None else len(taps.weights)
        return self._taps[taps]


def _window(source: torch.Tensor, window: View, in_halves: bool = False) -> tuple[int, ...]:
    strides, itemsize = source.stride(), source.element_size()
    if in_halves:
        strides, itemsize = tuple(2 * stride for stride in strides), itemsize // 2
    offset, walked = window.locate(strides[1:])
    address = source.data_ptr() + offset * itemsize
    if len(walked) == 2:
        return address, strides[0], 0, *walked, 1, *window.shape
    return address, strides[0], *walked, *window.shape


def _walk(strides: Sequence[int], turn: View | None) -> tuple[int, list[int]]:
    """The offset and c, z, y, x strides that visit an output-shaped array in the order before `turn`."""
    offset, walked = turn.scatter(strides[1:]) if turn else (0, strides[1:])
    return offset, [strides[0], 0, *walked] if len(walked) == 2 else [strides[0], *walked]


def _encode_job(job: Job, place: int, heap: _Heap) -> bytes:
    source, stage, target = job
    sampler = stage.sampler
    crop, turn = stage.view.split() if stage.view else (View.whole(stage.shape), None)
    planar = len(crop.shape) == 2
    offset, strides = _walk(target.stride(), turn)
    words = (
        *_window(source, stage.window, _reads_low_half(source.dtype, stage.arithmetic, stage.dtype)),
        *stage.channels,
        *((1, *crop.shape) if planar else crop.shape),
        target.data_ptr() + offset * target.element_size(),
        *strides,
        *(_encode_program(stage, turn, heap) if stage.program else (0, 0, 0)),
    )
    if sampler is None:
        return _PLAIN_JOB.pack(*words, 0)
    if isinstance(sampler, Warp):
        m = sampler.matrix.ravel().tolist()
        displacement = heap.add(_encode_displacement(sampler.displacement)) - place if sampler.displacement else 0
        matrix = (0, 0, 0, 0, 0, *m[:3], 0, *m[3:6]) if planar else m[:12]
        return _WARP_JOB.pack(*words, sampler.padding, *matrix, displacement)
    axes = [*heap.add_taps(_SINGLE), 0] if planar else []
    for taps, start in zip(sampler.taps, crop.starts, strict=True):
        axes += *heap.add_taps(taps), start
    return _FILTER_JOB.pack(*words, 0, *axes, _fill_bytes(sampler.fill, job) if sampler.fill else b"")


def _locate(field: Field, turn: View | None) -> tuple[int, ...]:
    """The address and the c, z, y, x strides of `field`."""
    assert field.dense.result is not None, "a field is made before it is read"
    offset, strides = _walk(field.strides, turn)
    return field.dense.result.data_ptr() + 4 * (field.offset + offset), *strides


def _encode_displacement(displacement: Displacement) -> bytes:
    rank, directions = len(displacement.directions), np.zeros((3, 3))
    directions[-rank:, :rank] = displacement.directions
    return _DISPLACEMENT.pack(*_locate(displacement.field, None), *directions.flat)


def _encode_region(region: Region, turn: View | None) -> bytes:
    if turn is not None:  # back to the order in which the kernel visits the voxels
        back = sorted(range(len(turn.axes)), key=turn.axes.__getitem__)
        region = region.viewed(View((), tuple(back), *(tuple(part[k] for k in back) for part in turn[2:])))
    words = [region.outside, len(region.boxes)]
    for lows, highs in region.boxes:
        words += [0, 1] * (3 - len(lows)) + [end for span in zip(lows, highs, strict=True) for end in span]
    return struct.pack(f"{len(words)}q", *words)


def _fill_bytes(fill: float, job: Job) -> bytes:
    kernel = kernel_of(job)
    value = torch.tensor([fill], dtype=torch.float64)
    if job.stage.arithmetic is None and job.source.dtype is job.stage.dtype:
        value = value.to(job.source.dtype).view(kernel.source)
    return value.to(kernel.work).numpy().tobytes()


def _encode_program(stage: Pass, turn: View | None, heap: _Heap) -> tuple[int, int, int]:
    program, channels = stage.program, math.prod(stage.channels)
    if channels > 1 and not any(_varies(operand) for op in program for operand in op[1:5]):
        channels = 1
    regions = [op.region and heap.add(_encode_region(op.region, turn)) for op in program]
    parts, place = [], heap.end
    for channel in range(channels):
        for op, region in zip(program, regions, strict=False):
            parts.append(_encode_instruction(op, channel, turn, place - region if region else 0))
            place += INSTRUCTION_WORDS
    return heap.add(b"".join(parts)), len(program), len(program) * INSTRUCTION_WORDS if channels > 1 else 0


def _varies(operand: object) -> bool:
    if type(operand) is Measured:
        return operand.measure.channel_wise or type(operand.scale) is list
    return type(operand) is list


def _encode_instruction(op: Pointwise, channel: int, turn: View | None, region: int) -> bytes:
    supply: Sequence[int] = _NO_STREAM
    if op.stream:
        offset, strides = _walk(op.stream.strides, turn)
        supply = op.stream.key, op.stream.counter + offset, *strides, 0, *_NO_FIELD
    elif op.field:
        address, *strides = _locate(op.field, turn)
        supply = -1, 0, *strides, address, *(_locate(op.factors, turn) if op.factors else _NO_FIELD)
    words: list[float] = []
    for operand in op[1:5]:
        words += (0, 0.0, operand) if type(operand) is float else _encode_operand(operand, channel)
    return _INSTRUCTION.pack(op.code, *words, *supply, region)


def _encode_operand(operand: Operand, channel: int) -> tuple[int, float, float]:
    if isinstance(operand, Measured):
        result = operand.measure.result
        assert result is not None, "a plan measures before it reads the result"
        row = channel if operand.measure.channel_wise else 0
        scale = operand.scale[channel] if isinstance(operand.scale, list) else operand.scale
        return result.data_ptr() + 8 * (row * _STATISTICS + operand.statistic), scale, operand.offset
    return 0, 0.0, operand[channel] if isinstance(operand, list) else operand
