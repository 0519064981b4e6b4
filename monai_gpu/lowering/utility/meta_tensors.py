"""Moving metadata and history between MetaTensors and keys of their own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import SpaceKeys
from monai.utils.enums import PostFix

from monai_gpu.core.ops import Measure
from monai_gpu.core.rows import Each, each, first, listed, shared
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.context import as_arrays
from monai_gpu.tracing.history import Record, push, record
from monai_gpu.tracing.metadata import BLANK, Metadata
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import written_histories


def _names(key: Hashable) -> tuple[str, str]:
    return PostFix.meta(str(key)), PostFix.transforms(str(key))


def _record(t: Any, volumes: Volumes, call: Call) -> Record | None:
    return record(call.header(t), each(lambda shape: shape[1:], volumes.shape))


@lowers(mt.FromMetaTensord)
def from_meta_tensor(t: Any, call: Call) -> None:
    items = call.items()
    if not all(type(item) is Volumes and item.metadata for _, _, item in items):
        raise Decline("an item is no MetaTensor")
    call.context.end_runs(call.group)
    for slot, key, item in items:
        if any(type(entry.op) is Measure and entry.op.report for entry in item.ops):
            call.context.settle(item, "its history holds statistics")
        push(item, _record(t, call.volumes(slot, key, item), call))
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
        if metas and type(forms := shared(Each(np.shape(meta.get("affine")) for meta in metas))) is Each:
            raise Uneven(forms)
    for slot, key, item in items:
        metas, histories = (data.pop(name, None) for name in _names(key))
        was_tracked, volumes = bool(item.metadata), call.volumes(slot, key, item)
        if metas or not was_tracked:
            volumes.metadata = _metadata(Each(listed(metas or {}, call.count)), volumes)
        assert volumes.metadata is not None
        volumes.metadata.replace_history(histories or [])
        if not was_tracked:  # else MONAI notes itself in the history that it then replaces
            push(volumes, _record(t, volumes, call))
