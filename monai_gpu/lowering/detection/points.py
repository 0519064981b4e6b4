"""Transforms of points. Their affines tell what they have been through, so MONAI's steps get them as MetaTensors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.core.rows import Each, each
from monai_gpu.lowering.detection import host
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, kind_of, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.precision import full_precision


@full_precision()
def _converted(call: Call, key: Hashable, converter: Any, *arguments: Any) -> Volumes:
    """What `converter` makes of an item on the host, bound for the item's device."""
    given = host.array_under(call, key)
    rows = host.read(call, given)
    items = Each(wrap_rows(rows, given.metadata)) if given.metadata else rows
    volumes: Any = trace(each(converter, items, *arguments))
    volumes.to(given.device)
    return volumes


def _affines(call: Call, key: Hashable) -> Each | None:
    """Those of the images under `key`. It may hold bare matrices too."""
    if key is None:
        return None
    reference = host.array_under(call, key)
    if reference.metadata:
        return Each(torch.from_numpy(reference.metadata.current_affines()))
    if reference.ndim != 2:
        raise Decline(f"key {key!r} has no affine")
    return host.read(call, reference)


@lowers(mt.ApplyTransformToPoints, mt.ApplyTransformToPointsd)
def apply_transform_to_points(t: Any, call: Call) -> None:
    if call.keys is None:
        call.put(None, _converted(call, None, t))
        return
    keys = [key for _, key in call.keys]
    if len(set(keys)) < len(keys) or {*keys} & {*t.refer_keys}:
        raise Decline("it refers to points that it changes")
    call.group.data |= {
        key: _converted(call, key, t.converter, _affines(call, t.refer_keys[slot])) for slot, key in call.keys
    }


@lowers(mt.ConvertBoxToPoints, mt.ConvertPointsToBoxes)
def convert(t: Any, call: Call) -> None:
    call.put(None, _converted(call, None, t))


@lowers(mt.ConvertBoxToPointsd, mt.ConvertPointsToBoxesd)
def convert_d(t: Any, call: Call) -> None:
    name = t.point_key if kind_of(t) is mt.ConvertBoxToPointsd else t.box_key
    for converted in [_converted(call, key, t.converter) for _, key in call.keys or ()]:
        call.put(name, converted)
