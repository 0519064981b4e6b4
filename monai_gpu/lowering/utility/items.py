"""Transforms that convert, copy or drop items."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Apply
from monai_gpu.tracing.arguments import dtype_or_none
from monai_gpu.tracing.context import Call, can_unwrap
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


def own_argument(t: Any, name: str, slot: int) -> Any:
    """A dictionary transform's own value of an argument for one key, else its converter's."""
    value = getattr(t, name)[slot] if isinstance(t, mt.MapTransform) else None
    return getattr(getattr(t, "converter", t), name) if value is None else value


def _convert(call: Call, converter: Any, slot: int, key: Any, item: Any, dtype: Any) -> Volume:
    volume = call.tensor(slot, key, item, converter.track_meta)
    volume.to(
        volume.device if converter.device is None else call.context.device(converter.device), dtype_or_none(dtype)
    )
    return volume


@lowers(mt.EnsureType, mt.EnsureTyped)
def ensure_type(t: Any, call: Call) -> None:
    converter = getattr(t, "converter", t)
    if converter.data_type != "tensor":
        raise Decline("it makes NumPy arrays")
    if call.keys is None and isinstance(call.data, Mapping | list | tuple):
        raise Decline("the sample is no single array")
    for slot, key, item in call.items():
        if can_unwrap(item):
            _convert(call, converter, slot, key, item, own_argument(t, "dtype", slot))
        else:
            call.put(key, converter(item, own_argument(t, "dtype", slot)))


@lowers(mt.ToTensor, mt.ToTensord)
def to_tensor(t: Any, call: Call) -> None:
    converter, items = getattr(t, "converter", t), call.items()
    if not all(can_unwrap(item) or isinstance(item, int | float) for _, _, item in items):
        raise Decline("an item is no array or number")
    header = None if t is converter else call.header(t)
    if header and not converter.track_meta:
        raise Decline("it would keep its history under a key of its own")
    for slot, key, item in items:
        volume = _convert(call, converter, slot, key, item if can_unwrap(item) else converter(item), converter.dtype)
        if volume.metadata:
            volume.metadata.replace_history([])
        push(volume, record(header, volume.size))


def _tensors(call: Call) -> list[Volume]:
    items = call.items()
    if not all(can_unwrap(item) and not isinstance(item, np.ndarray) for _, _, item in items):
        raise Decline("an item is no tensor")
    return [call.volume(*item) for item in items]


@lowers(mt.ToDevice, mt.ToDeviced)
def to_device(t: Any, call: Call) -> None:
    converter = getattr(t, "converter", t)
    if converter.kwargs.keys() - {"non_blocking", "dtype"} or converter.device is None:
        raise Decline(f"device={converter.device} with {converter.kwargs} is not fused")
    for volume in _tensors(call):
        volume.to(call.context.device(converter.device), converter.kwargs.get("dtype"))


@lowers(mt.CastToType, mt.CastToTyped)
def cast_to_type(t: Any, call: Call) -> None:
    for volume in _tensors(call):
        volume.cast(dtype_or_none(own_argument(t, "dtype", volume.slot)))


@lowers(mt.Identity, mt.Identityd, mt.RandIdentity)
def identity(t: Any, call: Call) -> None:
    """These mark where a cache stops."""


@lowers(mt.CopyItemsd)
def copy_items(t: Any, call: Call) -> None:
    for slot, key, item in call.items():
        if can_unwrap(item) and not isinstance(item, np.ndarray):
            call.volume(slot, key, item)  # its deep copy shares the voxels
    call.data = t(call.data)
    for name in t.names:
        if type(call.data.get(name)) is Volume:
            call.data[name].key = name


@lowers(mt.SelectItemsd)
def select_items(t: Any, call: Call) -> None:
    call.data = t(call.data)


@lowers(mt.DeleteItemsd)
def delete_items(t: Any, call: Call) -> None:
    data = dict(call.data)
    for outer in {key.split(t.sep)[0] for key in t.keys if t.sep in key} & data.keys():
        data[outer] = copy.deepcopy(data[outer])  # MONAI deletes deep keys in place
    call.data = t(data)


@lowers(mt.SqueezeDim, mt.SqueezeDimd)
def squeeze_dim(t: Any, call: Call) -> None:
    converter, items = getattr(t, "converter", t), call.items()
    if converter.dim is None or not all(can_unwrap(item) for _, _, item in items):
        raise Decline("it has no dim, or an item is no array")
    volumes = [call.tensor(*item, call.context.follows) for item in items]
    if not all(-one.ndim <= converter.dim < one.ndim and one.shape[converter.dim] == 1 for one in volumes):
        raise Decline(f"axis {converter.dim} is not of size 1")
    for volume in volumes:
        dim = converter.dim % volume.ndim
        volume.apply(Apply(partial(torch.squeeze, dim=dim), volume.shape[:dim] + volume.shape[dim + 1 :], volume.dtype))
        if volume.metadata:
            affine = volume.metadata.affine()
            squeezes_affine = converter.update_meta and dim > 0
            if squeezes_affine and len(affine) > dim:
                affine = np.delete(np.delete(affine, dim - 1, 0), dim - 1, 1)
            volume.metadata.set_affine(affine)
            if squeezes_affine:
                volume.metadata.replace_attribute("_spatial_ndim", max(1, min(len(affine), volume.ndim) - 1))
