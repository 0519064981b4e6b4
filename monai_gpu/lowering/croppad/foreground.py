"""The crop to an image's foreground."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import compute_divisible_spatial_size, is_positive
from monai.utils import ensure_tuple_rep

from monai_gpu.core.ops import Cast, is_lossless
from monai_gpu.core.rows import Each, Shape, as_shapes, each
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.lowering.croppad.crops import later_margins
from monai_gpu.lowering.croppad.pads import add_padding, prepare_padding
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows

_SLAB_VOXELS = 1 << 18
_LONGEST_AXIS = 32_767  # MONAI holds the box as int16


@lowers(mt.CropForeground, mt.CropForegroundd)
def crop_foreground(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    source = call.get(None if t is cropper else t.source_key)
    arrays, images = getattr(source, "arrays", None), call.images()
    if type(source) is not Volumes or not source.channels or any(image.rank != source.rank for image in images):
        raise Decline("its source is no image with the axes of its keys")
    if t is cropper and t.return_coords:
        raise Decline("return_coords is not fused")
    if min(margins := ensure_tuple_rep(cropper.margin, source.rank)) < 0 or np.max(source.size) > _LONGEST_AXIS:
        raise Decline("its margin is negative, or its source is too long")
    boxes = each(_grown, _bounds(cropper, source, arrays, call), source.size, margins, cropper)
    starts, stops = np.array(boxes).swapaxes(0, 1)
    cases = []
    for image in images:
        low, high = np.maximum(starts, 0), np.minimum(stops, image.size)
        if (high <= low).any():
            raise Decline("there is no foreground")
        mode = None if t is cropper else t.mode[image.slot]
        mode, box = cropper.padder.mode if mode is None else mode, View.crop(low, as_shapes(high - low))
        widths = Each(tuple(map(tuple, row)) for row in np.stack([low - starts, stops - high], -1).tolist())
        cases.append((image, box, mode, each(prepare_padding, widths, box.shape, image.dtype, mode, cropper.padder)))
    for image, box, mode, prepared in cases:
        size = image.size
        image.view(box)
        if image.metadata:
            image.metadata.apply_moves()
        extra = {"cropped": later_margins(size, box)}
        extra["pad_info"] = add_padding(image, prepared, mode, call.header(cropper.padder))  # type: ignore[assignment]
        push(image, record(call.header(cropper), size, extra))
    for key, corner in () if t is cropper else ((t.start_coord_key, 0), (t.end_coord_key, 1)):
        if key is not None:
            call.put(key, Each(box[corner] for box in boxes))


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
    is_default = t.select_fn is is_positive
    if not (is_default and _keeps_signs(source)):
        call.context.settle(source, "CropForeground looks at its voxels", any_order=True)
    rows = [[op for op, _ in source.row_ops(row)] for row in range(source.count)]
    tensors: list[Any] = [ops[0].tensor(0) for ops in rows]
    if is_default:
        return each(_find, each(_channels, t, Each(tensors)), _is_positive, Each(rows))
    # The user's function gets the whole image, as it may take a threshold from it.
    images = arrays or (wrap_rows(tensors, source.metadata) if source.metadata else tensors)
    return each(_find, each(_mask, t, Each(images)), torch.Tensor.bool, [])


def _is_positive(image: torch.Tensor) -> torch.Tensor:
    return image > 0 if image.dtype.is_signed else image.bool()  # torch cannot compare uint16


def _mask(t: mt.CropForeground, image: Any) -> torch.Tensor:
    mask = torch.as_tensor(t.select_fn(_channels(t, image))).as_subclass(torch.Tensor)
    if mask.shape[1:] != image.shape[1:]:
        raise Decline("its select_fn changes the shape")
    return mask


def _channels(t: mt.CropForeground, image: Any) -> Any:
    return image if t.channel_indices is None else image[list(t.channel_indices)]


def _keeps_signs(volumes: Volumes) -> bool:
    """Whether the ops so far only move voxels and widen them, so that the foreground can be read off their source."""
    for row in range(volumes.count):
        (source, _), *ops = volumes.row_ops(row)
        for op, _ in ops:
            widens = type(op) is Cast and (is_lossless(source.dtype, op.dtype) or _is_counted(source, op.dtype))
            if not (widens or type(op) is View):
                return False
    return True


def _is_counted(source: Tensors, dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and not source.dtype.is_floating_point


def _find(image: torch.Tensor, select: Callable[[torch.Tensor], torch.Tensor], ops: list[Any]) -> np.ndarray:
    """The bounds of the selected voxels in what the views among `ops` make of `image`."""
    view = View.whole(tuple(image.shape[1:]))
    for op in ops:
        view = view.then(op) if type(op) is View else view
    box, turn = view.split()
    image = image[(slice(None), *map(slice, box.starts.tolist(), (box.starts + box.shape).tolist()))]
    bounds = _search(image.detach(), select)
    if not bounds.any():
        return bounds
    corners = (bounds - 0.5 - turn.matrix[:-1, -1]) @ turn.matrix[:-1, :-1]
    return (np.sort(corners, 0) + 0.5).astype(int)


def _search(image: torch.Tensor, select: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
    """Cut slabs off each end of each axis until one holds foreground, so that the inside is never read."""
    bounds = np.zeros((2, image.ndim - 1), int)
    for axis in sorted(range(1, image.ndim), key=image.stride().__getitem__, reverse=True):
        others, length = tuple(one for one in range(image.ndim) if one != axis), image.shape[axis]
        step = max(16 if image.stride(axis) == 1 else 1, _SLAB_VOXELS * length // image.numel())
        step, hits = step if image.is_cpu else length, np.zeros(length, bool)
        for starts in range(0, length, step), reversed(range(0, length, step)):
            for start in starts:
                if not hits[start : start + step].any():
                    mask = select(image.narrow(axis, start, min(step, length - start)))
                    hits[start : start + step] = mask.numpy().any(others) if mask.is_cpu else mask.any(others).cpu()
                if hits[start : start + step].any():
                    break
            else:
                return np.zeros_like(bounds)
        low, high = hits.nonzero()[0][[0, -1]].tolist()
        bounds[:, axis - 1], image = (low, high + 1), image.narrow(axis, low, high + 1 - low)
    return bounds
