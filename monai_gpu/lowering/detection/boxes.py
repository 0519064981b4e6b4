"""Transforms of boxes and points that leave the images as they are."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import monai.transforms as mt
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.apps.detection.transforms.array import AffineBox
from monai.data.box_utils import standardize_empty_box

from monai_gpu.core.rows import Each, each
from monai_gpu.lowering.detection import host
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, kind_of, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.precision import full_precision


def _box_keys(call: Call) -> list[Any]:
    keys = [key for _, key in call.keys or ()]
    host.check_boxes(call, keys)
    return keys


@lowers(dt.StandardizeEmptyBoxd)
def standardize_empty_box_d(t: Any, call: Call) -> None:
    rank = host.array_under(call, t.box_ref_image_keys).ndim - 1
    for key in _box_keys(call):
        host.change(call, key, standardize_empty_box, rank)


@lowers(dt.ConvertBoxModed, dt.ConvertBoxToStandardModed)
def convert_box_mode(t: Any, call: Call) -> None:
    c = t.converter
    extra = {"src": c.src_mode, "dst": c.dst_mode} if kind_of(t) is dt.ConvertBoxModed else {"mode": c.mode}
    for key in _box_keys(call):
        host.change(call, key, c)
        host.note(call, key, call.header(t), extra)


@lowers(dt.AffineBoxToImageCoordinated, dt.AffineBoxToWorldCoordinated)
def affine_box(t: Any, call: Call) -> None:
    keys, metadata = _box_keys(call), host.array_under(call, t.box_ref_image_keys).metadata
    if metadata:
        metas: Any = Each({"affine": affine} for affine in torch.from_numpy(metadata.current_affines()))
    elif type(metas := call.group.data.get(t.image_meta_key)) is not Each:
        raise Decline("its image has no affine")
    pairs = each(lambda meta: t.extract_affine({t.box_ref_image_keys: None, t.image_meta_key: meta}), metas)
    to_world, to_image = map(Each, zip(*pairs, strict=True))
    forth, back = (to_image, to_world) if kind_of(t) is dt.AffineBoxToImageCoordinated else (to_world, to_image)
    for key in keys:
        host.change(call, key, AffineBox(), forth)
        host.note(call, key, call.header(t), {"affine": back})


@lowers(dt.ClipBoxToImaged)
def clip_box_to_image(t: Any, call: Call) -> None:
    host.check_boxes(call, [t.box_keys])
    host.check_labels(call, t.label_keys)
    host.select(call, t.box_keys, t.label_keys, t.clipper, host.size_under(call, t.box_ref_image_keys))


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
