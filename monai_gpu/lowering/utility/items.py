"""Transforms that convert, copy or drop items, or move their metadata to keys of their own and back."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import SpaceKeys
from monai.utils.enums import PostFix

from monai_gpu.core.ops import Measure
from monai_gpu.core.rows import Each, distinct, each, first, listed, shared
from monai_gpu.lambdas.purity import is_plain
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.tracing.arguments import dtype_or_none, for_key
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.context import as_arrays
from monai_gpu.tracing.history import RESTORED, Later, Record, fill, name_with, push, record
from monai_gpu.tracing.metadata import BLANK, Metadata
from monai_gpu.tracing.reading import Uneven, trace
from monai_gpu.tracing.registry import Decline, declines, lowers, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import later_histories, written_histories


def _convert(call: Call, converter: Any, slot: int, key: Any, item: Volumes, dtype: Any) -> Volumes:
    volumes = call.tensors(slot, key, item, converter.track_meta)
    volumes.to(None if converter.device is None else call.context.device(converter.device), dtype_or_none(dtype))
    return volumes


@lowers(mt.CastToType, mt.CastToTyped, mt.ToNumpy, mt.ToNumpyd)
def cast(t: Any, call: Call) -> None:
    """NumPy arrays stay such. All steps but `CastToType` make arrays of tensors too."""
    converter, cases = getattr(t, "converter", t), []
    if to_arrays := not isinstance(converter, mt.CastToType):
        call.context.end_runs(call.group)
    for slot, key, item in call.items():
        if type(item) is not Volumes:
            raise Decline("an item is no array")
        (given,) = for_key(t if hasattr(t, "dtype") else converter, converter, slot, "dtype")
        dtype, ends_as_array = dtype_or_none(given), to_arrays or bool(item.arrays)
        if ends_as_array and torch.bfloat16 in (dtype, *distinct(item.dtype)):
            raise Decline("NumPy has no bfloat16")
        if not (item.arrays and dtype in (None, item.dtype)):
            cases.append((slot, key, item, dtype, ends_as_array))
    for slot, key, item, dtype, ends_as_array in cases:
        call.volumes(slot, key, item).cast(dtype)
        if ends_as_array:
            as_arrays(item, call.context)


@lowers(mt.EnsureType, mt.EnsureTyped)
def ensure_type(t: Any, call: Call) -> None:
    """An array transform converts each item of a dictionary, and keeps their histories. So does `ToTensor`."""
    converter = getattr(t, "converter", t)
    if getattr(converter, "data_type", "tensor") != "tensor":
        cast(t, call)
        return
    call.take_all_keys()
    items, is_sample = call.items(), t is converter and call.keys is not None
    if is_sample and not all(type(item) is Volumes or all(map(is_plain, item)) for _, _, item in items):
        raise Decline("an item is no array, number, string or list of those")
    if call.keys is None and any(isinstance(item, Mapping | list | tuple) for item in listed(call.group.data, 1)):
        raise Decline("the sample is no single array")
    for slot, key, item in items:
        (dtype,) = for_key(t, converter, slot, "dtype")
        if type(item) is Volumes:
            _convert(call, converter, slot, key, item, dtype)
        else:
            call.put(key, Each(t({"item": one})["item"] for one in item) if is_sample else each(converter, item, dtype))


@lowers(mt.ToTensor, mt.ToTensord)
def to_tensor(t: Any, call: Call) -> None:
    if call.take_all_keys():
        ensure_type(t, call)
        return
    converter, items = getattr(t, "converter", t), call.items()
    names = [key for _, key, item in items if call.keys and type(item) is Each and set(map(type, item)) == {str}]
    items = [one for one in items if one[1] not in names]
    loose = [one for _, _, item in items if type(item) is not Volumes for one in item]
    if not all(isinstance(one, int | float) or (converter.wrap_sequence and _is_list_of_numbers(one)) for one in loose):
        raise Decline("an item is no array, number or list of numbers")
    header = None if t is converter else call.header(t)
    if header and not converter.track_meta and any(t.trace_key(key) in call.group.data for _, key, _ in items):
        raise Decline("it would add to a history under a key of its own")
    for slot, key, item in items:
        if type(item) is not Volumes:
            call.put(key, item := trace(each(converter, item)))
        volumes = _convert(call, converter, slot, key, item, converter.dtype)
        template = record_for(volumes, header)
        if volumes.metadata:
            if template:
                template["class"] = _later_name(template["class"], volumes.metadata)
            volumes.metadata.replace_history([])
        push(volumes, template)
        if template and not volumes.metadata:
            call.put(t.trace_key(key), Each(fill([[] for _ in range(call.count)], [volumes.entry(template)])))
    for key in names:  # a string stays as it is, but gets a history under a key of its own
        own = t.trace_key(key)
        samples = [{key: "", own: list(history)} for history in listed(call.group.data.get(own, ()), call.count)]
        for sample in samples:
            t.push_transform(sample, key)
        if samples[0][own]:
            call.put(own, Each(sample[own] for sample in samples))


@undoes(mt.ToTensord)
def undo_to_tensor(t: Any, recorded: Recorded) -> None:
    """An image with more to undo stays a MetaTensor, as a NumPy array would lose that history."""
    if not any(RESTORED in record for record in recorded.records):
        if torch.bfloat16 in distinct(recorded.whole.dtype):
            raise Decline("NumPy has no bfloat16")
        recorded.whole.to(torch.device("cpu"))
        as_arrays(recorded.whole, recorded.context)


def _later_name(name: str, metadata: Metadata) -> Later:
    histories = cache(later_histories(metadata))
    return Later(lambda row: name_with(name, histories()[row]), np.arange(metadata.count))


def _is_list_of_numbers(item: Any) -> bool:
    return type(item) in (list, tuple) and bool(item) and all(isinstance(one, int | float) for one in item)


def even(value: Any) -> Any:
    """The `value` that all rows share. If they differ, the group is split, so nothing may have been drawn yet."""
    if type(value := shared(value)) is Each:
        raise Uneven(value)
    return value


def on_copies(call: Call, columns: list[Volumes], declines_late: bool = False) -> Iterator[Volumes]:
    """Copies of `columns` that take their places after the loop, so that this may decline at any of them.

    The last needs no copy, unless the loop `declines_late`, when it has changed that already.
    """
    copies = {one.key: one.__deepcopy__({}) for one in (columns if declines_late else columns[:-1])}
    for one in columns:
        yield copies.get(one.key, one)
    for key, one in copies.items():
        call.put(key, one)


def tensor_items(call: Call) -> list[Volumes]:
    """The items of a step that would leave NumPy arrays as such, and plain tensors plain."""
    items = call.items()
    if not all(type(item) is Volumes and not item.arrays for _, _, item in items):
        raise Decline("an item is no tensor")
    return [call.volumes(*item) for item in items]


def kept_as_they_are(call: Call) -> Iterator[Volumes]:
    """Like `on_copies`, for a step that leaves NumPy arrays as such and plain tensors plain."""
    copies: dict[Hashable, Volumes] = {}
    for slot, key, item in array_items(call):
        yield call.volumes(slot, key, volumes := copies.setdefault(key, item.__deepcopy__({})))
        if item.arrays:
            as_arrays(volumes, call.context)
    for key, volumes in copies.items():
        call.put(key, volumes)


def array_or_number(item: Any) -> Volumes:
    """A column of arrays as it is, and one of numbers as tensors."""
    if type(item) is Each and all(type(one) in (bool, int, float) for one in item):
        item = trace(each(partial(torch.tensor, device="cpu"), item))
    if type(item) is not Volumes:
        raise Decline("an item is no array or number")
    return item


def array_items(call: Call) -> list[tuple[int, Any, Volumes]]:
    """`call.items()`, if all are tensors or NumPy arrays."""
    items = call.items()
    for _, _, item in items:
        if type(item) is not Volumes:
            raise Decline("an item is no array")
        require_even(item)
    return items


@lowers(mt.ToDevice, mt.ToDeviced)
@declines(
    "it has no device, or options other than dtype and non_blocking",
    lambda s: s.device is None or s.kwargs.keys() - {"non_blocking", "dtype"},
    of="converter",
)
def to_device(t: Any, call: Call) -> None:
    converter = getattr(t, "converter", t)
    for volumes in tensor_items(call):
        volumes.to(call.context.device(converter.device), converter.kwargs.get("dtype"))


@lowers(mt.Identity, mt.Identityd, mt.RandIdentity)
def identity_step(t: Any, call: Call) -> None:
    """These mark where a cache stops."""


@lowers(mt.ApplyPending, mt.ApplyPendingd)
def apply_pending(t: Any, call: Call) -> None:
    call.context.end_runs(call.group)


@lowers(mt.CopyItemsd)
def copy_items(t: Any, call: Call) -> None:
    call.items()  # the deep copy of volumes shares their voxels
    call.group.data = t(call.group.data)
    for name in t.names:
        if type(copied := call.group.data.get(name)) is Volumes:
            copied.key = name
        elif copied is not None:  # the patches of one sample share the object
            call.group.data[name] = Each(map(copy.deepcopy, copied))


@lowers(mt.SelectItemsd)
def select_items(t: Any, call: Call) -> None:
    call.group.data = t(call.group.data)


@lowers(mt.DeleteItemsd)
def delete_items(t: Any, call: Call) -> None:
    data = call.group.data
    if type(data) is not dict or any(
        t.sep in key for key in t.keys if isinstance(key, str) and type(data.get(key.split(t.sep)[0])) is Volumes
    ):
        raise Decline("it would delete from something that is no dictionary")
    deep = {key.split(t.sep)[0] for key in t.keys if t.sep in key} & data.keys()
    if not deep:
        call.group.data = t(data)
        return
    # MONAI deletes deep keys in place.
    rows = [t(data | {key: copy.deepcopy(data[key][row]) for key in deep}) for row in range(call.count)]
    call.group.data = {key: Each(row[key] for row in rows) if key in deep else item for key, item in rows[0].items()}


def _names(key: Hashable) -> tuple[str, str]:
    return PostFix.meta(str(key)), PostFix.transforms(str(key))


def record_for(volumes: Volumes, header: Record | None, extra: Any = None) -> Record | None:
    """The record of a step that takes arrays of any shape, whose first axis MONAI counts as channels."""
    return record(header, each(lambda shape: shape[1:], volumes.shape), extra)


@lowers(mt.FromMetaTensord)
def from_meta_tensor(t: Any, call: Call) -> None:
    items = call.items()
    if not all(type(item) is Volumes and item.metadata for _, _, item in items):
        raise Decline("an item is no MetaTensor")
    call.context.end_runs(call.group)
    for slot, key, item in items:
        if any(type(entry.op) is Measure and entry.op.report for entry in item.ops):
            call.context.settle(item, "its history holds statistics")
        push(item, record_for(call.volumes(slot, key, item), call.header(t)))
        (for_meta, for_history), metadata, item.metadata = _names(key), item.metadata, None
        affines = metadata.current_affines()
        rows = zip(metadata.current_metas(affines), map(torch.from_numpy, affines), strict=True)
        call.put(for_meta, Each({**meta, "affine": affine} for meta, affine in rows))
        call.put(for_history, Each(written_histories(metadata)))
        if not t.as_tensor_output[slot]:
            as_arrays(item, call.context)


def _metadata(metas: Each, volumes: Volumes) -> Metadata:
    """What `MetaTensor(image, meta=meta)` makes of each row. The first shows what this version of MONAI adds."""
    like = vars(MetaTensor(torch.empty(first(volumes.shape), device="meta"), meta=dict(metas[0])))
    return Metadata.of(Each({**like, "_meta": {"space": SpaceKeys.RAS, **meta}} for meta in metas), MetaTensor)


@lowers(mt.ToMetaTensord)
def to_meta_tensor(t: Any, call: Call) -> None:
    items, data = call.items(), call.group.data
    for _, key, item in items:
        metas, histories = (data.get(name, Each()) for name in _names(key))
        if type(item) is not Volumes or Volumes in (type(metas), type(histories)):
            raise Decline("an item is no array, or its metadata or history is one")
        if set(map(type, metas)) - {dict} or set(map(type, histories)) - {list}:
            raise Decline("its metadata is no dictionary, or its history no list")
        if item.metadata and not metas and "_spatial_ndim" in BLANK and item.metadata.rank != item.ndim - 1:
            raise Decline("an item is a MetaTensor already, whose axes MONAI counts anew")
        even(each(lambda meta: np.shape(meta.get("affine")), metas or {}))
    for slot, key, item in items:
        metas, histories = (data.pop(name, None) for name in _names(key))
        was_tracked, volumes = bool(item.metadata), call.volumes(slot, key, item)
        if metas or not was_tracked:
            volumes.metadata = _metadata(Each(listed(metas or {}, call.count)), volumes)
        assert volumes.metadata is not None
        volumes.metadata.replace_history(histories or [])
        if not was_tracked:  # else MONAI notes itself in the history that it then replaces
            push(volumes, record_for(volumes, call.header(t)))
