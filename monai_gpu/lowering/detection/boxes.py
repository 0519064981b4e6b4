"""Transforms of boxes that leave the images as they are."""

from __future__ import annotations

from typing import Any

import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.apps.detection.transforms.array import AffineBox
from monai.data.box_utils import standardize_empty_box

from monai_gpu.core.rows import Each, each
from monai_gpu.lowering.detection import host
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, kind_of, lowers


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
