"""From the arrays that samples hold to `Volumes`. Each is asked for its shape, strides and metadata once."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.lazy.functional import apply_pending_transforms

from monai_gpu.core.rows import Each, masks_by_kind, rows_of, runs, shared, take
from monai_gpu.core.tensors import Tensors, is_ordinary, split_shape
from monai_gpu.tracing.metadata import Metadata, affine_of, attribute
from monai_gpu.tracing.origins import Origin
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import HostArray, for_reading, is_numeric, plain_torch

_DENSE = (None, torch.strided)
_STORAGE = attrgetter("dtype", "device", "requires_grad", "layout")
_SHAPE = attrgetter("shape")
_FIELDS = attrgetter("voxels", "dtype", "kind", "state", "origin")


class Uneven(Exception):
    """The rows of a group cannot be taken together, but each run of equal `kinds` may be. Nothing was drawn yet."""

    def __init__(self, kinds: Sequence[Any]) -> None:
        self.kinds = kinds


@dataclass(slots=True)
class Stored:
    """An array taken apart, which can stand for it in a sample.

    Attributes:
        voxels: never written to. They may be narrower than `dtype`, to which the pass that reads them widens them.
        kind: the array's class. If that is a MetaTensor, `state` holds its attributes.
        origin: set if a loader keeps these voxels between batches.
    """

    voxels: Any
    dtype: torch.dtype
    kind: type
    state: dict[str, Any] | None = None
    origin: Origin | None = None

    @staticmethod
    def of(item: Any) -> Stored:
        if type(item) is Stored:
            return item
        if isinstance(item, np.ndarray):
            voxels = for_reading(item)
            return Stored(voxels, voxels.dtype, np.ndarray)
        if not isinstance(item, MetaTensor):
            return Stored(item, item.dtype, torch.Tensor)
        if item.pending_operations:  # MONAI takes those away from the tensor that it is given
            item = apply_pending_transforms(copy.deepcopy(item), None)
        with plain_torch():
            return Stored(item.as_subclass(torch.Tensor), item.dtype, type(item), vars(item))


def can_trace(item: Any) -> bool:
    """Whether `item` can be a row of `Volumes`."""
    return type(item) in (MetaTensor, Stored) or (is_numeric(item) and getattr(item, "layout", None) in _DENSE)


def trace(items: Each) -> Volumes | Each:
    """`items` as volumes, or as they are if none is an array. Raises `Uneven` if they are not of one form."""
    kinds = set(map(type, items))
    if len(kinds) == 1 and kinds < {MetaTensor, torch.Tensor} and (volumes := _trace_alike(items)):
        return volumes
    if not any(issubclass(kind, (torch.Tensor, np.ndarray, Stored)) for kind in kinds):
        return items
    if kinds != {Stored} and not all(traceable := list(map(can_trace, items))):
        if any(traceable):
            raise Uneven(traceable)
        return items
    return _trace_stored(items, items if kinds == {Stored} else list(map(Stored.of, items)))


def trace_runs(column: Volumes | Each) -> list[Volumes | Each]:
    """A column in as many parts as `trace` needs."""
    try:
        return [trace(column) if type(column) is Each else column]
    except Uneven as uneven:
        return [part for rows in runs(uneven.kinds) for part in trace_runs(take(column, rows))]


def _trace_alike(items: Each) -> Volumes | None:
    """The usual case of `trace`: tensors of one class, dtype and device, without pending operations."""
    with plain_torch():
        storage = shared(Each(map(_STORAGE, items)))
        if type(storage) is Each or storage[-1] is not torch.strided or any(map(torch.Tensor.is_neg, items)):
            return None
        shapes = shared(Each(map(_SHAPE, items)))
    states = Each(map(vars, items)) if type(items[0]) is MetaTensor else None
    if states and any(attribute(states, "_pending_operations")):
        return None
    _check_shapes(shapes)
    volumes = Volumes(Tensors.of(items, shapes))
    volumes.metadata = states and _metadata(states, MetaTensor)  # type: ignore[assignment]
    return volumes


def _trace_stored(items: Each, stored: Sequence[Stored]) -> Volumes:
    voxels, dtypes, kinds, states, origins = map(Each, zip(*map(_FIELDS, stored), strict=True))
    if type(kind := shared(kinds)) is Each:
        raise Uneven(kinds)
    with plain_torch():
        shapes = shared(Each([one.shape for one in voxels]))
        sources = masks_by_kind(shared(Each(map(_source_kind, voxels, dtypes))), len(voxels))
    _check_shapes(shapes)
    parts = []
    for (_, dtype, *_), mask in sources.items():
        source = Tensors.of(take(voxels, rows_of(mask))) if len(sources) > 1 else Tensors.of(voxels, shapes)
        parts.append(Volumes(source))
        parts[-1].cast(dtype)
    volumes = parts[0]
    if len(parts) > 1:
        volumes = Volumes.join(parts).for_rows(np.argsort(np.concatenate(list(map(rows_of, sources.values())))))
    volumes.metadata = None if states[0] is None else _metadata(states, kind)
    volumes.arrays, volumes.origins = items if kind is np.ndarray else None, shared(origins)
    return volumes


def _source_kind(voxels: torch.Tensor | HostArray, dtype: torch.dtype) -> Hashable:
    return voxels.dtype, dtype, voxels.device, is_ordinary(voxels), getattr(voxels, "needs_converting", False)


def _check_shapes(shapes: Any) -> None:
    if type(shapes) is Each:
        forms = shared(Each([(len(shape), split_shape(shape)[0]) for shape in shapes]))
        if type(forms) is Each:
            raise Uneven(forms)


def _metadata(states: Each, kind: Any) -> Metadata:
    try:
        return Metadata.of(states, kind)
    except (RuntimeError, ValueError):  # their affines cannot be stacked
        forms = [(np.shape(affine), getattr(affine, "device", None)) for affine in map(affine_of, states)]
        if len(set(forms)) == 1:
            raise
        raise Uneven(forms) from None
