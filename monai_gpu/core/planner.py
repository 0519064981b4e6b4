"""Which ops share one pass over memory. Pure rules: nothing here touches a voxel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from weakref import WeakKeyDictionary

import numpy as np
import torch

from monai_gpu.core.ops import (
    Apply,
    Cast,
    Dense,
    Displacement,
    Field,
    Filter,
    Measure,
    Op,
    Padding,
    Pointwise,
    Shape,
    View,
    Warp,
)


@dataclass(slots=True)
class Pass:
    """One read and one write: `window` of the input, `sampler`, `view`, `program`, and a cast to `dtype`."""

    channels: Shape  # the axes before the spatial ones: one, except in data that is only cast
    window: View
    dtype: torch.dtype
    sampler: Warp | Filter | None = None  # pads at the window's edge
    view: View | None = None  # only after a Filter: a Warp takes its view into the matrix
    program: tuple[Pointwise, ...] = ()
    arithmetic: torch.dtype | None = None  # None where voxels are only moved and cast
    needs: tuple[Dense, ...] = ()  # what the sampler and the program read beside the window
    ops: int = 0  # how many of the planned ops are done once this pass has run

    @property
    def shape(self) -> Shape:
        return (self.view or self.sampler or self.window).shape

    @property
    def full_shape(self) -> Shape:
        return self.channels + self.shape


@dataclass(slots=True)
class Reduction:
    """One read and no write: `measure` of a `window` of the input, which stays the input of the next stage."""

    window: View
    measure: Measure


Stage = Pass | Reduction | Apply


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of what an op computes from `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


@cache
def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `target` holds every value of `source`."""
    if source in (target, torch.bool):
        return True
    if target is torch.bool or source.is_complex or target.is_complex:
        return False
    if source.is_floating_point:
        return target.is_floating_point and target.itemsize > source.itemsize
    low, high = torch.iinfo(source).min, torch.iinfo(source).max
    if target.is_floating_point:
        return high <= 2 / torch.finfo(target).eps
    return torch.iinfo(target).min <= low and high <= torch.iinfo(target).max


def plan(ops: Sequence[Op], full_shape: Shape, dtype: torch.dtype) -> list[Stage]:
    """The stages that apply `ops` to an input of `full_shape` and `dtype`. The last is always a `Pass`."""
    stages: list[Stage] = []
    current, opened = _open(full_shape, dtype), 0

    def close(done: int) -> None:
        nonlocal current, dtype, opened
        current.ops = opened = done
        stages.append(current)
        dtype = current.dtype
        current = _open(current.full_shape, dtype)

    def rounds() -> bool:
        return not is_lossless(current.arithmetic or dtype, current.dtype)

    def rounds_beyond_arithmetic() -> bool:
        return current.dtype is not torch.float32 and rounds()  # kernels round to float32 as they load

    for index, op in enumerate(ops):
        if type(op) is View:
            _add_view(current, op)
        elif type(op) is Pointwise:
            if rounds_beyond_arithmetic():
                close(index)
            current.program += (op,)
            if op.field:
                current.needs += (op.field.dense,)
            _compute(current)
        elif type(op) is Cast:
            if op.dtype is not current.dtype and rounds():
                close(index)
            current.dtype = op.dtype
        elif type(op) is Filter and (thinned := _thinned(current, op)):
            current.sampler = thinned
        elif type(op) is Warp or type(op) is Filter:
            # Pointwise ops and casts that round must not see padding, nor values between voxels.
            fills_after_cast = type(op) is Filter and op.fill and current.dtype is not dtype
            if current.sampler or current.program or fills_after_cast or rounds_beyond_arithmetic():
                close(index)
            current.sampler = op
            if type(op) is Warp and op.displacement:
                current.needs += (op.displacement.field.dense,)
            if op.linear:
                _compute(current)
        elif type(op) is Measure:
            if current.sampler or current.program or rounds():
                close(index)
            stages.append(Reduction(current.window, op))
        elif type(op) is Apply:
            if index > opened:
                close(index)
            stages.append(op)
            current, opened, dtype = _open(op.full_shape, op.dtype), index + 1, op.dtype
    current.ops = len(ops)
    stages.append(current)
    return stages


def _open(full_shape: Shape, dtype: torch.dtype) -> Pass:
    return Pass(full_shape[:1], View.whole(full_shape[1:]), dtype)


def _compute(current: Pass) -> None:
    current.dtype = arithmetic_dtype(current.dtype)
    if current.arithmetic is not torch.float64:
        current.arithmetic = current.dtype


def _thinned(current: Pass, op: Filter) -> Warp | None:
    """The warp of `current` for only the voxels that `op` keeps, if they are evenly spaced, as in a label pyramid."""
    warp = current.sampler
    if type(warp) is not Warp or warp.displacement or current.program or not all(taps.step for taps in op.taps):
        return None
    spacing = np.diag([*(taps.step for taps in op.taps), 1.0])
    spacing[:-1, -1] = [taps.first[0] for taps in op.taps]
    return warp._replace(shape=op.shape, matrix=warp.matrix.dot(spacing))


def _add_view(current: Pass, view: View) -> None:
    sampler = current.sampler
    if sampler is None:
        current.window = current.window.then(view)
    elif type(sampler) is Warp:
        displacement = sampler.displacement and sampler.displacement.viewed(view)
        current.sampler = Warp(
            view.shape, sampler.matrix.dot(view.matrix), sampler.linear, sampler.padding, displacement
        )
    else:
        current.view = current.view.then(view) if current.view else view
    if current.program:
        current.program = tuple([op.viewed(view) for op in current.program])


def narrow(stages: Sequence[Stage]) -> tuple[View, list[Stage]] | None:
    """The crop of the input that `stages` read, and the stages as they run on that crop. None if they read all."""
    head, rest = stages[0], list(stages[1:])
    if isinstance(head, Apply):
        return None
    if isinstance(head, Pass):
        head = _trim(head)
    crop = head.window.split()[0]
    back = View.crop(tuple(-start for start in crop.starts), crop.shape)
    narrowed = [head, *rest]
    for index, stage in enumerate(narrowed):  # the windows after a reduction's lie inside it
        if isinstance(stage, Apply):
            break
        narrowed[index] = replace(stage, window=back.then(stage.window))
        if isinstance(stage, Pass):
            break
    return crop, narrowed


def _trim(stage: Pass) -> Pass:
    """The same pass with its window cut down to what the sampler reaches."""
    sampler, sizes = stage.sampler, np.array(stage.window.shape)
    if sampler is None or 0 in stage.shape or (isinstance(sampler, Warp) and sampler.displacement):
        return stage
    if isinstance(sampler, Warp):
        spans = sampler.matrix[:-1, :-1] * (np.array(sampler.shape) - 1)
        low = np.floor(sampler.matrix[:-1, -1] + np.minimum(spans, 0).sum(1)) - 1
        high = np.ceil(sampler.matrix[:-1, -1] + np.maximum(spans, 0).sum(1)) + 2
        if sampler.padding in (Padding.REFLECTION, Padding.MIRROR):
            reflects = (low < 0) | (high > sizes)
            low, high = np.where(reflects, 0, low), np.where(reflects, sizes, high)
        low = np.clip(low, 0, sizes - 1).astype(int) // 2 * 2  # an even start keeps the way that ties round
        high = np.clip(high, low + 1, sizes).astype(int)
        matrix = sampler.matrix.copy()
        matrix[:-1, -1] -= low
        stage = replace(stage, sampler=sampler._replace(matrix=matrix))
    else:
        crop, turn = (stage.view or View.whole(sampler.shape)).split()
        axes = zip(sampler.taps, crop.starts, crop.shape, strict=True)
        used = [taps.pick(np.arange(start, start + size)) for taps, start, size in axes]
        low = np.clip([taps.first.min(where=taps.count > 0, initial=sizes.max()) for taps in used], 0, sizes - 1)
        high = np.clip(
            [(taps.first + taps.count).max(where=taps.count > 0, initial=0) for taps in used], low + 1, sizes
        )
        moved = tuple(
            replace(taps, first=np.where(taps.count > 0, taps.first - start, 0))
            for taps, start in zip(used, low, strict=True)
        )
        stage = replace(stage, sampler=Filter(moved, sampler.fill), view=turn)
    return replace(stage, window=stage.window.then(View.crop(tuple(low.tolist()), tuple((high - low).tolist()))))


def merge_geometry(ops: Sequence[Op], always: bool = False) -> list[Op]:
    """Replace each run of geometric ops that interpolates by one `Warp`, which may read past the run's crops.

    This changes results, so only `lazy=True` asks for it. The warp copies the nearest voxel if any part does, so that
    labels never blend, and it pads as the last part that pads. A warp has room for one displacement, so a second
    starts a new run. A run that merging would not shorten stays as it is, unless `always` is set.
    """
    merged: list[Op] = []
    run: list[Op] = []
    for op in ops:
        if _is_displaced(op) and any(map(_is_displaced, run)):
            merged += _merge_run(run, always)
            run = [op]
        elif is_mergeable(op):
            run.append(op)
        else:
            merged += [*_merge_run(run, always), op]
            run = []
    return merged + _merge_run(run, always)


def is_mergeable(op: Op) -> bool:
    """Whether `merge_geometry` can take `op` into a run."""
    if isinstance(op, Cast):
        return op.dtype.is_floating_point
    return isinstance(op, View | Warp) or (isinstance(op, Filter) and op.as_warp is not None)


def _merge_run(run: list[Op], always: bool) -> list[Op]:
    parts = [op.as_warp if isinstance(op, Filter) else op for op in run if not isinstance(op, Cast)]
    geometry = [part for part in parts if isinstance(part, View | Warp)]
    warps = [part for part in geometry if isinstance(part, Warp)]
    interpolating = [warp for warp in warps if warp.displacement or not _is_shift(warp.matrix)]
    if not interpolating or (len(warps) == 1 and geometry[0] is warps[0] and not always):
        return run
    matrix = reduce(np.dot, [part.matrix for part in geometry])
    linear = all(warp.linear for warp in interpolating)
    inside = [op.as_warp for op in run if isinstance(op, Filter) and not op.pads]
    padding = ([warp for warp in warps if not any(warp is one for one in inside)] or warps)[-1].padding
    warp = Warp(geometry[-1].shape, matrix, linear, padding, _merge_displacement(geometry))
    return [warp, *(op for op in run if isinstance(op, Cast))]


def _is_displaced(op: Op) -> bool:
    return type(op) is Warp and op.displacement is not None


def _merge_displacement(geometry: list[View | Warp]) -> Displacement | None:
    """The run's displacement, pointing along the axes of the run's input and laid over the voxels of its output."""
    for place, part in enumerate(geometry):
        if isinstance(part, Warp) and part.displacement:
            field, directions = part.displacement
            for earlier in reversed(geometry[:place]):
                directions = earlier.matrix[:-1, :-1].dot(directions)
            later = geometry[place + 1 :]
            views = [one for one in later if isinstance(one, View)]
            if len(views) == len(later):
                return Displacement(reduce(Field.viewed, views, field), directions)
            matrix = reduce(np.dot, [one.matrix for one in later])
            return Displacement(Field.of(_resampled(field.dense, later[-1].shape, matrix)), directions)
    return None


_RESAMPLED: WeakKeyDictionary[Dense, dict[tuple[Shape, bytes], Dense]] = WeakKeyDictionary()


def _resampled(dense: Dense, shape: Shape, matrix: np.ndarray) -> Dense:
    """`dense` through a warp. Keys are merged one by one, and all of them get the one array."""
    warp = Warp(shape, matrix, True, Padding.BORDER)
    fresh = Dense((dense.full_shape[0], *shape), dense.source, (*dense.ops, warp), dense.shared)
    return _RESAMPLED.setdefault(dense, {}).setdefault((shape, matrix.tobytes()), fresh)


def _is_shift(matrix: np.ndarray) -> bool:
    """Whether `matrix` moves by whole voxels, as padding does."""
    return bool((matrix[:, :-1] == np.eye(len(matrix))[:, :-1]).all() and (matrix[:, -1] % 1 == 0).all())
