"""Moving metadata between MetaTensors and keys of its own. MONAI's steps do that, on stand-ins without voxels."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils.enums import PostFix

from monai_gpu.core.ops import Measure
from monai_gpu.core.rows import Each, each, listed
from monai_gpu.tracing.arrays import as_arrays
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.metadata import Metadata, copy_item
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.nested import map_leaves

_ONE_VOXEL = torch.zeros((), dtype=torch.uint8, device="cpu")


def _stand_ins(volumes: Volumes, call: Call) -> list[Any]:
    if any(type(entry.op) is Measure and entry.op.report for entry in volumes.ops):
        call.context.settle(volumes, "its history holds statistics")
    tensors = listed(each(_ONE_VOXEL.expand, volumes.shape), call.count)
    return wrap_rows(tensors, volumes.metadata) if volumes.metadata else tensors


@lowers(mt.FromMetaTensord, mt.ToMetaTensord)
def move_metadata(t: Any, call: Call) -> None:
    items, data = call.items(), call.group.data
    names = [name(str(key)) for _, key, _ in items for name in (PostFix.meta, PostFix.transforms)]
    if not all(type(item) is Volumes and (item.metadata or isinstance(t, mt.ToMetaTensord)) for _, _, item in items):
        raise Decline("an item is no array of the class that it converts from")
    if any(type(data.get(name)) is Volumes for name in names):
        raise Decline("a key for metadata holds an array")
    call.context.end_runs(call.group.volumes())
    columns = {key: _stand_ins(item, call) for _, key, item in items}
    columns |= {name: map_leaves(copy_item, list(data[name])) for name in names if name in data}
    rows = each(t, Each({name: column[row] for name, column in columns.items()} for row in range(call.count)))
    for _, key, _ in items:
        if len(set(forms := [np.shape(getattr(row[key], "affine", ())) for row in rows])) > 1:
            raise Uneven(forms)
    for slot, key, item in items:
        volumes, results = call.volumes(slot, key, item), [row[key] for row in rows]
        is_tracked = type(results[0]) is MetaTensor
        volumes.metadata = Metadata.of(Each(map(vars, results)), MetaTensor) if is_tracked else None
        if isinstance(results[0], np.ndarray):
            as_arrays(volumes, call.context)
    for name in names:
        if name in rows[0]:
            data[name] = Each(row[name] for row in rows)
        else:
            data.pop(name, None)
