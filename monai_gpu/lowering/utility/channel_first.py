"""Putting the axis of the channels first."""

from __future__ import annotations

from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data.utils import is_no_channel

from monai_gpu.core.ops import Apply, Cast, Pointwise
from monai_gpu.core.rows import Each, Entry, Shape, each, first, listed, rows_of, shared
from monai_gpu.core.tensors import Tensors, split_shape
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.metadata import Metadata, State, meta_of
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import HostArray

_NAME = "original_channel_dim"


@lowers(mt.EnsureChannelFirst, mt.EnsureChannelFirstd)
def ensure_channel_first(t: Any, call: Call) -> None:
    given, cases = getattr(t, "adjuster", t).input_channel_dim, []
    given = float("nan") if given == "no_channel" else given
    for slot, key, item in call.items():
        if type(item) is not Volumes or (given is None and not item.metadata):
            raise Decline("an item has no metadata that names its channels")
        axis = shared(each(_axis, given, item.metadata.states if item.metadata else {}, item.ndim))
        if type(axis) is Each:
            raise Uneven(axis)
        shape = each(_moved_shape, item.shape, axis)
        if type(channels := shared(each(lambda one: split_shape(one)[0], shape))) is Each:
            raise Uneven(channels)
        require_even(item)
        cases.append((slot, key, item, axis, shape))
    for slot, key, item, axis, shape in cases:
        volumes = call.volumes(slot, key, item)
        metadata = volumes.metadata or Metadata.blank(call.count, volumes.ndim - 1)
        if given is not None:
            _note_axis(call, metadata, given)
        if axis != 0:
            move_axis(volumes, axis, shape)
        if axis is None:
            affines = metadata.apply_moves()
            metadata.set_affines(affines, max(1, min(affines.shape[-1], volumes.ndim) - 1))
        volumes.metadata = metadata if call.context.follows else None


def _axis(given: Any, state: State, ndim: int) -> int | None:
    axis = meta_of(state).get(_NAME) if given is None else given
    if axis is not None and is_no_channel(axis):
        return None
    if axis is None or not -ndim <= int(axis) < ndim:
        raise Decline("the axis of its channels is unknown")
    return int(axis) % ndim


def _moved_shape(shape: Shape, axis: int | None) -> Shape:
    return (1, *shape) if axis is None else (shape[axis], *shape[:axis], *shape[axis + 1 :])


def _note_axis(call: Call, metadata: Metadata, axis: Any) -> None:
    """MONAI writes to the image's `meta`, which `LoadImaged` may have put into the sample as well."""
    metas = listed(each(meta_of, metadata.states), call.count)
    for key, column in call.group.data.items() if call.keys else ():
        if type(column) is Each and column[0] is metas[0]:
            call.put(key, Each({**meta, _NAME: axis} for meta in column))
    metadata.edit(lambda state: {**state, "_meta": {**meta_of(state), _NAME: axis}})


def _moved(array: Any, axis: int | None) -> Any:
    if type(array) is HostArray:
        return HostArray(array.array[None] if axis is None else np.moveaxis(array.array, axis, 0))
    return array[None] if axis is None else torch.movedim(array, axis, 0)


def move_axis(volumes: Volumes, axis: int | None, shape: Any) -> None:
    """Put `axis` first, or for None a new one, which gives `shape`."""
    if not all(type(entry.op) is Tensors or _ignores_axes(entry.op) for entry in volumes.ops):
        volumes.apply(Apply(partial(_moved, axis=axis), shape, volumes.dtype, free=True))
        return
    # The source itself is rearranged, so that a file's voxels are still read only once.
    volumes.ops = [_moved_entry(entry, axis, volumes.count) for entry in volumes.ops]
    volumes.channels, size = split_shape(first(shape))
    volumes.rank, volumes.size = len(size), shared(each(lambda one: split_shape(one)[1], shape))
    volumes.origins = None


def _moved_entry(entry: Entry, axis: int | None, count: int) -> Entry:
    """An unchanged op gets a new entry too, as joining groups sorts entries by age, and it must follow its source."""
    if type(entry.op) is not Tensors:
        return Entry(entry.op, entry.mask, entry.places, entry.steps)
    source = entry.at(rows_of(entry.mask))  # the rows of other groups may get other channels
    bases = enumerate(listed(source.bases, len(source)))
    moved = [_moved(base if type(base) is HostArray else source.tensor(row), axis) for row, base in bases]
    return Entry.on(Tensors.of(moved), entry.mask, count, entry.steps)


def _ignores_axes(op: Any) -> bool:
    if type(op) is Pointwise:
        return all(type(operand) is float for operand in op[1:5]) and not (op.stream or op.field or op.region)
    return type(op) is Cast
