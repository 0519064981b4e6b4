"""What the planner makes of ops. Each stage is for the rows of its `mask`, and has values for those alone.

Stages run in *rounds*, of which `left` follow a stage's own. Counted from the end, all last passes are one round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.ops import (
    Apply,
    Argmax,
    Cast,
    Dense,
    Filter,
    Measure,
    Op,
    Padding,
    Pointwise,
    Taps,
    Warp,
    arithmetic_dtype,
)
from monai_gpu.core.rows import Each, Entry, Shape, as_shapes, distinct, each, first, listed, put, rows_of, take
from monai_gpu.core.tensors import LARGE_VOXELS, Tensors
from monai_gpu.core.views import View, translation

_SOFTMAX_TIE = 2.0**-25  # scores that are no further apart come out of a float32 softmax equal
_BLEND_TIE = 2.0**-21  # the share by which float32 may part blends that are equal in MONAI's float64
Ties = tuple[float, float]  # scores tie if they are no further apart than this share of their size plus this gap
SLAB_VOXELS = 1 << 22  # that a prologue makes at a time
_WORTH_TRIMMING = 1.5  # a warp's input over its output; below that, it reads nearly all of it anyway


class Instruction(NamedTuple):
    """A pointwise op of a pass, for the rows whose `gate` is set. None is for all."""

    op: Pointwise
    gate: np.ndarray | None = None


@dataclass(slots=True)
class Pass:
    """One read and one write: `window` of the input, `sampler`, `crop`, `program`, `turn`, and a cast to `dtype`."""

    mask: int
    channels: Shape
    window: View
    dtype: torch.dtype
    arithmetic: torch.dtype | None = None  # None where voxels are only moved and cast
    sampler: Warp | Filter | None = None  # pads at the window's edge
    program: Sequence[Instruction] = ()
    entries: Sequence[Entry] = ()  # the ops that it carries out
    left: int = 0
    crop: View | None = None  # like `turn`, only after a Filter: a Warp takes later views into its matrix
    turn: View | None = None
    prologue: Pass | None = None  # whose program and cast come before the sampler; backends never meet one

    @property
    def visited(self) -> Any:
        """The spatial shape that a kernel walks through."""
        return (self.crop or self.sampler or self.window).shape

    @property
    def size(self) -> Any:
        """The spatial shape of the result."""
        return self.turn.shape if self.turn else self.visited

    def needs(self) -> list[Dense]:
        """What the sampler and the program read beside the window."""
        needed: list[Dense] = []
        for op, gate in self.program:
            if op.field:
                needed += distinct(op.field.dense if gate is None else take(op.field.dense, gate.nonzero()[0]))
        if type(self.sampler) is Warp and self.sampler.displacement:
            needed += distinct(self.sampler.displacement.field.dense)
        return needed


@dataclass(slots=True)
class Reduction:
    """One read and no write: `measure` of a `window` of the input, which stays the input of the next stage."""

    mask: int
    window: View
    measure: Measure
    entries: Sequence[Entry] = ()
    left: int = 0


@dataclass(slots=True)
class Application:
    """An `Apply`, one row at a time."""

    mask: int
    op: Apply
    entries: Sequence[Entry] = ()
    left: int = 0


@dataclass(slots=True, frozen=True)
class Contest:
    """One row's argmax of what `ops` make of its scores. They treat all channels alike, and give `size` and `dtype`.

    A `softmax` that follows them is not computed: it keeps the order of the scores, unless they are nearly equal or
    one is NaN or infinite.
    """

    ops: Sequence[Op]
    size: Shape
    dtype: torch.dtype
    softmax: bool

    @property
    def ties(self) -> Ties:
        last = [op for op in self.ops if type(op) not in (View, Cast)][-1:]
        is_blended = self.dtype is torch.float32 and any(type(op) in (Warp, Filter) for op in last)
        return _BLEND_TIE * is_blended, _SOFTMAX_TIE * self.softmax


@dataclass(slots=True)
class Upload:
    """A `box` of a `source` that the device cannot read as it is, copied there as `dtype`. A row's first stage."""

    mask: int
    source: Tensors
    box: View
    dtype: torch.dtype


Stage = Pass | Reduction | Application | Upload


def forms_along(entries: Sequence[Entry], count: int) -> tuple[list[Any], list[Any]]:
    """The sizes and the dtypes of a group's rows before each of `entries`, and after the last."""
    sizes: list[Any] = [None]
    dtypes: list[Any] = [None]
    for entry in entries:
        op, rows, size, dtype = entry.op, rows_of(entry.mask), sizes[-1], dtypes[-1]
        if isinstance(op, Tensors | View | Warp | Filter | Apply):
            new = entry.at(rows).size if type(op) is Tensors else entry.at(rows).shape
            size = put(first(new) if size is None else size, count, rows, new)
        if isinstance(op, Tensors | Cast | Apply | Argmax):
            dtype = put(dtype or op.dtype, count, rows, op.dtype)
        elif isinstance(op, Pointwise) or (isinstance(op, Warp | Filter) and op.linear):
            dtype = put(dtype, count, rows, each(arithmetic_dtype, take(dtype, rows)))
        sizes.append(size)
        dtypes.append(dtype)
    return sizes, dtypes


def join_passes(stages: list[Stage]) -> list[Stage]:
    """The `stages` of one row on the CPU, with a large pointwise pass as the prologue of the filter after it."""
    joined: list[Stage] = []
    for stage in stages:
        if joined and type(last := joined[-1]) is Pass and type(stage) is Pass and _can_join(last, stage):
            joined[-1] = replace(stage, window=last.window.then(stage.window), prologue=last)
        else:
            joined.append(stage)
    return joined


def _can_join(pointwise: Pass, after: Pass) -> bool:
    if pointwise.sampler or type(after.sampler) is not Filter or len(after.channels) != 1:
        return False
    if any(op.follows_places for op, _ in (*pointwise.program, *after.program)):
        return False
    return math.prod(pointwise.size) >= 2 * SLAB_VOXELS and math.prod(after.size) >= 2 * LARGE_VOXELS


def narrow(stage: Pass) -> View:
    """The box of the input that `stage` reads. The stage is changed to run on that box alone."""
    sampler = stage.sampler
    if isinstance(sampler, Warp) and not sampler.displacement:
        reads, writes = (list(map(math.prod, distinct(one.shape))) for one in (stage.window, sampler))
        if max(reads) > _WORTH_TRIMMING * min(writes) > 0:
            _trim_warp(stage, sampler)
    elif isinstance(sampler, Filter) and stage.crop:
        _trim_filter(stage, sampler, stage.crop)
    box, stage.window = stage.window.split()
    return box


def _trim_warp(stage: Pass, warp: Warp) -> None:
    sizes, origin = np.array(stage.window.shape), warp.matrix[..., :-1, -1]
    spans = warp.matrix[..., :-1, :-1] * (np.array(warp.shape)[..., None, :] - 1)
    low = np.floor(origin + np.minimum(spans, 0).sum(-1)) - 1
    high = np.ceil(origin + np.maximum(spans, 0).sum(-1)) + 2
    if warp.padding in (Padding.REFLECTION, Padding.MIRROR):
        reflects = (low < 0) | (high > sizes)
        low, high = np.where(reflects, 0, low), np.where(reflects, sizes, high)
    low = np.minimum(np.maximum(low, 0), sizes - 1) // 2 * 2  # an even start keeps the way that ties round
    high = np.minimum(np.maximum(high, low + 1), sizes)
    stage.sampler = warp._replace(matrix=translation(-low) @ warp.matrix)
    stage.window = stage.window.then(View.crop(low, as_shapes(high - low)))


def _trim_filter(stage: Pass, op: Filter, crop: View) -> None:
    count = stage.mask.bit_count()
    starts = Each(listed(as_shapes(crop.starts), count))
    rows = each(_trimmed_axes, op.taps, starts, crop.shape, stage.window.shape)
    taps, lows, sizes = zip(*rows, strict=True)
    stage.sampler, stage.crop = Filter(Each(taps), op.fill), None
    stage.window = stage.window.then(View.crop(lows, as_shapes(np.array(sizes))))


def _trimmed_axes(axes: tuple[Taps, ...], starts: Shape, shape: Shape, window: Shape) -> list[tuple]:
    """The taps of the outputs that a crop keeps, and the start and the size of what they read."""
    found = []
    for taps, start, length, size in zip(axes, starts, shape, window, strict=True):
        used = taps.pick(np.arange(start, start + length))
        live = used.count > 0
        low = min(max(int(used.first.min(where=live, initial=size)), 0), size - 1)
        high = min(max(int((used.first + used.count).max(where=live, initial=0)), low + 1), size)
        found.append((replace(used, first=np.where(live, used.first - low, 0)), low, high - low))
    return list(zip(*found, strict=True))
