"""The crop to an image's foreground."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import compute_divisible_spatial_size, is_positive
from monai.utils import ensure_tuple_rep

from monai_gpu.core.ops import Cast, Pointwise
from monai_gpu.core.rows import Each, Shape, as_shapes, each
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.lowering.croppad.crops import later_margins
from monai_gpu.lowering.croppad.pads import add_padding, prepare_padding
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.lowering.utility.lambdas import may_write
from monai_gpu.tracing.arguments import for_key
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.metadata import copy_item
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows

_SIMPLE = Tensors, View, Cast, Pointwise
_SLAB_VOXELS = 1 << 19
_LONGEST_AXIS = 32_767  # MONAI holds the box as int16


@lowers(mt.CropForeground, mt.CropForegroundd)
@declines("return_coords is not fused", lambda t: getattr(t, "return_coords", False))
def crop_foreground(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    source = call.get(None if t is cropper else t.source_key)
    arrays, images = getattr(source, "arrays", None), call.images()
    if type(source) is not Volumes or not source.channels or any(image.rank != source.rank for image in images):
        raise Decline("its source is no image with the axes of its keys")
    if min(margins := ensure_tuple_rep(cropper.margin, source.rank)) < 0 or np.max(source.size) > _LONGEST_AXIS:
        raise Decline("its margin is negative, or its source is too long")
    boxes = each(_grown, _bounds(cropper, source, arrays, call), source.size, margins, cropper)
    starts, stops = np.array(boxes).swapaxes(0, 1)
    for image in on_copies(call, images):
        low, high = np.maximum(starts, 0), np.minimum(stops, image.size)
        if (high <= low).any():
            raise Decline("there is no foreground")
        (mode,), box = for_key(t, cropper.padder, image.slot, "mode"), View.crop(low, as_shapes(high - low))
        widths = Each(tuple(map(tuple, row)) for row in np.stack([low - starts, stops - high], -1).tolist())
        prepared, size = each(prepare_padding, widths, box.shape, image, mode, cropper.padder.kwargs), image.size
        image.view(box)
        padded = add_padding(image, prepared, mode, call.header(cropper.padder))
        push(image, record(call.header(cropper), size, {"cropped": later_margins(size, box), "pad_info": padded}))
    for key, corner in () if t is cropper else ((t.start_coord_key, 0), (t.end_coord_key, 1)):
        if key is not None:
            call.put(key, Each(box[corner] for box in boxes))


@lowers(mt.BoundingRectd)
def bounding_rect(t: Any, call: Call) -> None:
    labels = {f"{key}_{t.bbox_key_postfix}": item for _, key, item in call.items()}
    if t.bbox.select_fn is not is_positive or labels.keys() & call.group.data.keys():
        raise Decline("it has a select_fn of its own, or the sample has its boxes already")
    if not all(type(one) is Volumes and one.channels and np.min(one.shape) for one in labels.values()):
        raise Decline("an item is no image")
    for name, label in labels.items():
        call.put(name, each(_rectangles, call.voxels(label, "BoundingRectd looks at its voxels")))


def _rectangles(image: torch.Tensor) -> np.ndarray:
    return np.stack([_search_in(channel, _is_positive).T.ravel() for channel in image.split(1)])


def _grown(bounds: np.ndarray, size: Shape, margins: Shape, t: mt.CropForeground) -> tuple[np.ndarray, np.ndarray]:
    """The first corner of the crop, and the one past its end."""
    if not bounds.any():
        raise Decline("there is no foreground")
    start, stop = bounds[0] - margins, bounds[1] + margins
    if t.allow_smaller:
        start, stop = np.maximum(start, 0), np.minimum(stop, size)
    shape = np.array(compute_divisible_spatial_size((stop - start).tolist(), t.k_divisible))
    start = start - (shape - (stop - start)) // 2
    return start, start + shape


def _bounds(t: mt.CropForeground, source: Volumes, arrays: Each | None, call: Call) -> Each:
    """For each row, the first index of its foreground on each axis and the one past the last. Zeros if it has none."""
    rows = [[op for op, _ in source.row_ops(row)] for row in range(source.count)]
    is_default, is_simple = t.select_fn is is_positive, all(type(op) in _SIMPLE for ops in rows for op in ops)
    if is_default and is_simple and all(ops[0].device.type == "cpu" and ops[0].ordinary for ops in rows):
        return each(_search_unfinished, t, source, Each(range(source.count)), call.context)
    call.context.settle(source, "CropForeground looks at its voxels", any_order=True)
    tensors: list[Any] = [source.row_ops(row)[0][0].tensor(0) for row in range(source.count)]
    if is_default:
        return each(_search_in, each(_channels, t, Each(tensors)), _is_positive)
    # The user's function gets the whole image, as it may take a threshold from it.
    images = arrays or (wrap_rows(tensors, source.metadata) if source.metadata else tensors)
    images = list(map(copy_item, images)) if is_unsafe_selection(t) else images
    return each(_search_in, each(_mask, t, Each(images)), torch.Tensor.bool)


def is_unsafe_selection(t: mt.CropForeground) -> bool:
    """Whether its `select_fn` may write to the image."""
    return t.select_fn is not is_positive and may_write(t.select_fn, if_impure=True)


def _is_positive(image: torch.Tensor) -> Any:
    if image.is_cpu and image.dtype is not torch.bfloat16:
        return image.detach().numpy() > 0  # several times as fast
    return image > 0 if image.dtype.is_signed else image.bool()  # torch cannot compare uint16


def _mask(t: mt.CropForeground, image: Any) -> torch.Tensor:
    mask = torch.as_tensor(t.select_fn(_channels(t, image))).as_subclass(torch.Tensor)
    if mask.shape[1:] != image.shape[1:]:
        raise Decline("its select_fn changes the shape")
    return mask


def _channels(t: mt.CropForeground, image: Any) -> Any:
    return image if t.channel_indices is None else image[list(t.channel_indices)]


def _search_unfinished(t: mt.CropForeground, source: Volumes, row: int, context: Context) -> np.ndarray:
    """Carry out the waiting ops of a row on the host for just the slabs that are looked at. They go on waiting."""
    own = source.for_rows(np.array([row]))
    own.metadata, own.device = None, torch.device("cpu")

    def finished(box: View) -> Any:
        part = copy.deepcopy(own)
        part.view(box)
        return _channels(t, context.compute(part, any_order=True)[0][1].tensor(0))

    if math.prod(own.size) <= 4 * _SLAB_VOXELS:
        return _search_in(finished(View.whole(own.size)), _is_positive)
    return _search(lambda box: _is_positive(finished(box)), own.size, own.source_strides(), _SLAB_VOXELS)


def _search_in(image: torch.Tensor, select: Callable[[torch.Tensor], Any]) -> np.ndarray:
    def mask(box: View) -> Any:
        return select(image[(slice(None), *map(slice, box.starts.tolist(), (box.starts + box.shape).tolist()))])

    return _search(mask, tuple(image.shape[1:]), image.stride()[1:], _SLAB_VOXELS if image.is_cpu else image.numel())


def _search(mask: Callable[[View], Any], size: Shape, strides: Any, slab_voxels: int) -> np.ndarray:
    """Cut slabs off each end of each axis until one holds foreground, so that the inside is never read."""
    bounds = np.array([[0] * len(size), size])
    for axis in np.argsort(-np.abs(strides)).tolist():
        others = tuple(one for one in range(len(size) + 1) if one != axis + 1)
        step = -(-slab_voxels * size[axis] // math.prod((bounds[1] - bounds[0]).tolist()))
        step, hits = max(step, 16 if abs(strides[axis]) == 1 else 1), np.zeros(size[axis], bool)
        for starts in range(0, size[axis], step), reversed(range(0, size[axis], step)):
            for start in starts:
                if not (seen := hits[start : start + step]).any():
                    low, shape = bounds[0].copy(), bounds[1] - bounds[0]
                    low[axis], shape[axis] = start, len(seen)
                    found = mask(View.crop(low, tuple(shape.tolist())))
                    is_on_host = getattr(found, "is_cpu", True)
                    seen[:] = np.asarray(found).any(others) if is_on_host else found.any(others).cpu()
                if seen.any():
                    break
            else:
                return np.zeros_like(bounds)
        bounds[:, axis] = hits.nonzero()[0][[0, -1]] + (0, 1)
    return bounds
