"""Lazy mode: each run of geometric ops becomes one warp. That changes results, so only `lazy=True` asks for it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from monai_gpu.core.ops import Cast, Dense, Displacement, Field, Filter, Op, Padding, Warp
from monai_gpu.core.rows import Each, Entry, Shape, each, flags_of, mask_of, masks_by_kind, rows_of, shared, take
from monai_gpu.core.stages import forms_along
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View


class RunEnd(NamedTuple):
    """Stands among the ops where a run ends for its rows."""

    overrides: Mapping[str, Any] | None  # fields to replace in the run's warps; None leaves the run as it is


def is_mergeable(op: Op) -> bool:
    """Whether a run can hold `op`."""
    if isinstance(op, Cast):
        return op.dtype.is_floating_point
    return isinstance(op, View | Warp) or (isinstance(op, Filter) and op.as_warp is not None)


class _Link(NamedTuple):
    """An op of a run that is still open for the rows of `mask`."""

    place: int  # in the merged entries
    mask: int
    size: Any  # of each row of the group, after the op


def merge_runs(entries: Sequence[Entry], count: int) -> list[Entry]:
    """`entries` without their `RunEnd`s, and with the runs before those merged."""
    merged: list[Entry] = []
    links: list[_Link] = []
    sizes, dtypes = forms_along(entries, count)
    for entry, size, dtype in zip(entries, sizes[1:], dtypes[1:], strict=True):
        if type(entry.op) is not RunEnd:
            if type(entry.op) is not Tensors:
                links.append(_Link(len(merged), entry.mask, size))
            merged.append(entry)
            continue
        run = [link for link in links if link.mask & entry.mask]
        links = [one._replace(mask=one.mask & ~entry.mask) for one in links if one.mask & ~entry.mask]
        if entry.op.overrides is not None:
            for mask in _alike(entry.mask, run, merged, count):
                _merge_rows(merged, [link for link in run if link.mask & mask], entry, mask, dtype, count)
    return [entry for entry in merged if entry.mask]


def _alike(mask: int, run: list[_Link], entries: list[Entry], count: int) -> list[int]:
    """The sets of rows that merge in the same way. Of views it only matters whether any precedes a warp."""
    questions: list[int] = []
    views = 0
    for link in run:
        entry = entries[link.place]
        if type(entry.op) is View:
            views |= link.mask
        elif is_mergeable(entry.op) and type(entry.op) is not Cast:
            op = entry.at(None)
            pads = masks_by_kind(op.pads, count).get(True, 0) if type(op) is Filter else 0
            shifts = mask_of(np.broadcast_to(_is_shift(_as_warp(op).matrix), count))
            questions += link.mask, views, link.mask & pads, link.mask & shifts
            views = 0
        else:
            questions.append(link.mask)
    masks = [mask]
    for question in set(questions):
        masks = [own for whole in masks for own in (whole & question, whole & ~question) if own]
    return masks


def _merge_rows(entries: list[Entry], run: list[_Link], end: Entry, mask: int, dtype: Any, count: int) -> None:
    """Move the rows of `mask` from the entries of `run` to merged ones, if merging changes anything."""
    rows, overrides, ops = rows_of(mask), end.op.overrides, []
    for place, waits, size in run:
        op = entries[place].at(rows)
        if type(op) is View and waits & mask != mask:
            op = View(shared(take(size, rows)), op.where(flags_of(waits, count)[rows]).matrix)
        ops.append(op)
    new = [
        op._replace(**overrides) if overrides and type(op) is Warp else op
        for op in merge_geometry(ops, bool(overrides))
    ]
    if len(new) == len(ops) and all(map(operator.is_, new, ops)):
        return
    steps = tuple(step for link in run for step in entries[link.place].steps)
    for place, waits, _ in run:
        old = entries[place]
        places = np.arange(count) if old.places is None else old.places
        entries[place] = Entry(old.op, old.mask & ~(waits & mask), places, old.steps)
    entries += [Entry.on(op, mask, count, steps) for op in new]
    for before, own in masks_by_kind(dtype, count).items():  # a warp that changed its mode gives another
        entries.append(Entry(Cast(before), own & mask, None, steps))


def merge_geometry(ops: Sequence[Op], always: bool = False) -> list[Op]:
    """Replace each run of geometric ops that interpolates by one `Warp`, which may read past the run's crops.

    The warp copies the nearest voxel if any piece does, so that labels never blend, and it pads as the last piece that
    pads. A warp has room for one displacement, so a second starts a new run. A run that merging would not shorten
    stays as it is, unless `always` is set.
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


def _merge_run(run: list[Op], always: bool) -> list[Op]:
    ops = [op for op in run if isinstance(op, View | Warp | Filter)]
    geometry = [op if isinstance(op, View) else _as_warp(op) for op in ops]
    warps = [piece for piece in geometry if isinstance(piece, Warp)]
    interpolating = [warp for warp in warps if warp.displacement or not _is_shift(warp.matrix).all()]
    if not interpolating or (len(warps) == 1 and geometry[0] is warps[0] and not always):
        return run
    matrix = reduce(np.matmul, [piece.matrix for piece in geometry])
    linear = all(warp.linear for warp in interpolating)
    padding = [
        piece for op, piece in zip(ops, geometry, strict=True) if isinstance(piece, Warp) and getattr(op, "pads", True)
    ]
    warp = Warp(geometry[-1].shape, matrix, linear, (padding or warps)[-1].padding, _merge_displacement(geometry))
    return [warp, *(op for op in run if isinstance(op, Cast))]


def _as_warp(op: Warp | Filter) -> Warp:
    if isinstance(op, Warp):
        return op
    warps = op.as_warp
    if type(warps) is not Each:
        return warps
    return Warp(op.shape, np.array([warp.matrix for warp in warps]), warps[0].linear, warps[0].padding)


def _is_displaced(op: Op) -> bool:
    return type(op) is Warp and op.displacement is not None


def _merge_displacement(geometry: list[View | Warp]) -> Displacement | None:
    """The run's displacement, pointing along the axes of the run's input and laid over the voxels of its output."""
    for place, piece in enumerate(geometry):
        if isinstance(piece, Warp) and piece.displacement:
            field, directions = piece.displacement
            for earlier in reversed(geometry[:place]):
                directions = earlier.matrix[..., :-1, :-1] @ directions
            later = geometry[place + 1 :]
            views = [one for one in later if isinstance(one, View)]
            if len(views) == len(later):
                return Displacement(reduce(Field.viewed, views, field), directions)
            matrix = reduce(np.matmul, [one.matrix for one in later])
            dense = each(_resampled, field.dense, later[-1].shape, matrix if matrix.ndim == 2 else Each(matrix))
            return Displacement(Field.of(dense), directions)
    return None


_RESAMPLED: WeakKeyDictionary[Dense, dict[tuple[Shape, bytes], Dense]] = WeakKeyDictionary()


def _resampled(dense: Dense, shape: Shape, matrix: np.ndarray) -> Dense:
    """`dense` through a warp. Keys are merged one by one, and all of them get the one array."""
    warp = Warp(shape, matrix, True, Padding.BORDER)
    fresh = Dense((dense.full_shape[0], *shape), dense.source, (*dense.ops, warp), dense.shared)
    return _RESAMPLED.setdefault(dense, {}).setdefault((shape, matrix.tobytes()), fresh)


def _is_shift(matrix: np.ndarray) -> np.ndarray:
    """Whether each matrix moves by whole voxels, as padding does."""
    unturned = (matrix[..., :-1] == np.eye(matrix.shape[-1])[:, :-1]).all((-2, -1))
    return np.asarray(unturned & (matrix[..., -1] % 1 == 0).all(-1))
