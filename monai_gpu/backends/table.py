"""The job table: a batch's stages as one array of 64-bit words, which the numba and Triton kernels both read.

It starts with `JOB_WORDS` words for each row of each job; programs and taps follow, and rows hold their word offsets.
Tensors are given by address, so samples need not share a shape or an allocation. Strides count elements and may be
negative or zero. A 2D sample is a 3D one with a first axis of size 1. Axes are called z, y and x.
"""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from monai_gpu.backends import fallback
from monai_gpu.core.backend import Job
from monai_gpu.core.ops import Filter, Measured, Padding, Pointwise, Warp, is_lossless
from monai_gpu.core.tensors import Tensors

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
FORM = 26
INSTRUCTION_WORDS = 27

# The bits of a form: what a kernel that is compiled for an instruction knows of it.
CODE_BITS = 0x7F
HAS_REGION = 1 << 7
GIVEN = 1 << 8  # and the next three: whether a, b, c and d may differ from their defaults
MEASURED = 1 << 12  # likewise, whether they have an address
FORM_BITS = 16
ANY_FORM = (1 << FORM_BITS) - 1
MOST_STEPS = 12  # forms that one kernel is compiled for
DEFAULT_OPERANDS = 0b0110  # b and c are 1, a and d are 0

# A region.
OUTSIDE = 0
BOX_COUNT = 1
BOXES = 2  # each is the start and the stop along z, then y, then x
BOX_WORDS = 6

DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)

_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
_DEFAULTS = [(1 + place, GIVEN << place, Pointwise._field_defaults[name]) for place, name in enumerate("abcd")]
_PADDINGS = (Padding.ZEROS, Padding.BORDER, Padding.REFLECTION, Padding.MIRROR)  # that kernels have code for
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


def accepts(source: Tensors, dtype: torch.dtype) -> bool:
    """Whether a table can describe a stage from `source` to `dtype`."""
    return source.ordinary and 3 < source.layout.shape[1] < 6 and source.dtype in DTYPES and dtype in DTYPES


def kernel_of(job: Job) -> Kernel:
    stage = job.stage
    sampler = stage.sampler
    if sampler is None:
        kind = Sampler.COPY
    elif type(sampler) is Filter:
        kind = Sampler.FILTER if sampler.linear else Sampler.TAKE
    elif type(sampler) is not Warp:
        raise fallback.unknown("sampler", type(sampler).__name__, "job table")
    elif sampler.padding not in _PADDINGS:
        raise fallback.unknown("padding", sampler.padding, "job table")
    elif sampler.linear:
        kind = Sampler.LINEAR_2D if stage.window.rank == 2 else Sampler.LINEAR_3D
    else:
        kind = Sampler.NEAREST_2D if stage.window.rank == 2 else Sampler.NEAREST_3D
    return kernel_for(kind, job.source.dtype, stage.arithmetic, stage.dtype)


def form_of(op: Pointwise) -> int:
    form = op.code | (HAS_REGION if op.region else 0)
    for place, given, default in _DEFAULTS:
        if (operand := op[place]) is default:
            continue
        if type(operand) is Measured:
            form |= given | given * (MEASURED // GIVEN)
        elif type(operand) in (list, np.ndarray) or operand != default:
            form |= given
    return form


def reduction_kernel(dtype: torch.dtype) -> Kernel:
    work = exact_work_dtype(dtype)
    return Kernel(Sampler.COPY, dtype, work, work)


def exact_work_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a kernel that only looks at voxels holds them as."""
    return torch.float32 if is_lossless(dtype, torch.float32) else torch.float64


@lru_cache(None)
def kernel_for(sampler: Sampler, source: torch.dtype, arithmetic: torch.dtype | None, target: torch.dtype) -> Kernel:
    if arithmetic is None and source is target:
        source = target = _CARRIERS[source.itemsize]
    elif reads_low_half(source, arithmetic, target):
        source = torch.int32
    narrow = is_lossless(source, torch.float32) or target is torch.float32
    return Kernel(sampler, source, arithmetic or (torch.float32 if narrow else torch.float64), target)


def reads_low_half(source: torch.dtype, arithmetic: torch.dtype | None, target: torch.dtype) -> bool:
    """Narrowing int64 keeps its low bits, which a float64 would lose. So only the low, first half is loaded."""
    return source is torch.int64 and arithmetic is None and target in _NARROW_INTEGERS
