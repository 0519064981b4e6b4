"""From boxes to a mask for each, and back. A mask is nearly empty, so only the part around its boxes is worked on."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt

from monai_gpu.core.ops import Cast, Code, Filter, Padding, Pointwise, Warp
from monai_gpu.core.rows import Each, Shape, as_shapes, distinct, each
from monai_gpu.core.views import View, translation
from monai_gpu.lowering.detection.boxes import array_under, check_boxes, read, write
from monai_gpu.lowering.utility.items import even
from monai_gpu.tracing import taps
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import torch_dtype

_CPU = torch.device("cpu")
_WORST_CONDITION = 1e3  # of a warp that is followed backwards
_MOST_ON_HOST = 1 << 21  # voxels of a mask that are quicker to warp there than to wait for


def _paint(t: Any, boxes: Any, labels: Any, size: Shape) -> tuple[Any, Filter]:
    """MONAI's mask in a window around the boxes, and the padding that makes the whole of it."""
    rank, low, high = len(size), np.zeros(len(size), int), np.array(size)
    if isinstance(boxes, torch.Tensor) and boxes.shape[1:] == (2 * rank,):
        corners = boxes.detach().to(torch.int32).numpy()
        starts, stops = corners[:, :rank], corners[:, rank:]
        if not len(corners):
            high = low + 1
        elif ((starts >= 0) & (starts < stops) & (stops <= size)).all():  # other boxes depend on the mask's size
            low, high = starts.min(0) // 2 * 2, stops.max(0)
            boxes = torch.from_numpy(corners - np.tile(low, 2))
    window = tuple((high - low).tolist())
    axes = [taps.padding(*one, "constant") for one in zip(window, low.tolist(), (size - high).tolist(), strict=True)]
    return t.converter(boxes, labels, window) - t.bg_label, Filter(tuple(axes))


def _is_empty(shapes: Any) -> bool:
    return any(0 in shape for shape in distinct(shapes))


def _set_rank(volumes: Volumes, rank: int) -> None:
    if volumes.metadata:
        volumes.metadata.set_affines(volumes.metadata.current_affines(), rank)


@lowers(dt.BoxToMaskd)
def box_to_mask(t: Any, call: Call) -> None:
    check_boxes(call, t.box_keys, t.label_keys)
    sizes = [each(lambda shape: shape[1:], array_under(call, key).shape) for key in t.box_ref_image_keys]
    if any(map(_is_empty, sizes)):
        raise Decline("an image has no voxels")
    if {*t.box_mask_keys} & {*t.box_keys, *t.label_keys, *t.box_ref_image_keys}:
        raise Decline("a mask would replace one of its inputs")
    for key in t.label_keys:
        even(each(lambda shape: max(shape[0], 1), call.get(key).shape))  # the masks' channels
    for box_key, label_key, key, size in zip(t.box_keys, t.label_keys, t.box_mask_keys, sizes, strict=True):
        boxes = call.get(box_key)
        painted = each(_paint, t, read(call, boxes), read(call, call.get(label_key)), size)
        windows, paddings = zip(*painted, strict=True)
        mask = write(call, key, windows, boxes)
        if not mask.arrays:
            call.volumes(0, key, mask).resample(Filter.stack(Each(paddings)))
            _set_rank(mask, mask.rank)


def _padded_by(op: Filter, size: Shape) -> list[int] | None:
    """How many zeros `op` puts before each axis of `size`, if it only pads."""
    lines = [np.flatnonzero(axis.count) for axis in op.taps]
    for axis, line, side in zip(op.taps, lines, size, strict=True):
        if op.linear or op.fill or not np.array_equal(axis.first[line], np.arange(side)) or np.ptp(line) >= side:
            return None
    return [int(line[0]) for line in lines]


def _warp_part(part: Volumes, start: np.ndarray, op: Warp) -> np.ndarray:
    """Have `op` make what it can of a `part` of its input that lies at `start`. Returns where that lies."""
    corners = np.array(list(itertools.product(*zip(start - 1, start + part.size, strict=True), [1])))
    moved, last = np.linalg.solve(op.matrix, corners.T)[:-1], np.array(op.shape) - 1
    low, high = np.floor(moved.min(1)).clip(0, last) // 2 * 2, np.ceil(moved.max(1)).clip(0, last)
    matrix = translation(-start) @ op.matrix @ translation(low)
    part.resample(Warp(as_shapes(high + 1 - low), matrix, op.linear, Padding.ZEROS))
    return low.astype(int)


def _filled_part(mask: Volumes, row: int) -> tuple[Volumes, np.ndarray] | None:
    """A box of one row outside which it is zero, and where that starts. None if only running its ops would tell."""
    source, *ops = (op for op, _ in mask.row_ops(row))
    if source.device != _CPU or (source.channels, len(source.size)) != (mask.channels, mask.rank):
        return None
    part, start, size = Volumes(source), np.zeros(mask.rank, int), source.size
    for op in ops:
        if type(op) is Cast:
            part.cast(op.dtype)
            continue
        if type(op) is Filter and (widths := _padded_by(op, size)):
            start = start + widths
        elif type(op) is View:
            start = _warp_part(part, start, Warp(op.shape, op.matrix, False, Padding.ZEROS))
        elif type(op) is Warp and not op.displacement and np.linalg.cond(op.matrix[:-1, :-1]) < _WORST_CONDITION:
            is_inside = (start > 0).all() and (start + part.size < size).all()
            pads_zeros = op.padding is Padding.ZEROS or (op.padding is Padding.BORDER and is_inside)
            if not pads_zeros or (start % 2).any():  # ties go to the even index
                return None
            start = _warp_part(part, start, op)
        else:
            return None
        size = op.shape
    is_large = part.has_ops() and mask.device != _CPU and math.prod(part.shape) > _MOST_ON_HOST
    return None if is_large else (part, start)


def _extents(mask: torch.Tensor, bg_label: int) -> torch.Tensor:
    """For each channel: where its voxels start and stop on each axis, whether it has any, and the first one's label."""
    mask = mask + bg_label
    filled, axes, channels = mask != bg_label, range(1, mask.ndim), torch.arange(len(mask), device=mask.device)
    lines = [filled.byte().amax([other for other in axes if other != axis]) for axis in axes]
    starts, stops = [line.argmax(1) for line in lines], [line.shape[1] - line.flip(1).argmax(1) for line in lines]
    place = filled[channels, starts[0]].flatten(1).byte().argmax(1)
    labels = mask[channels, starts[0]].flatten(1)[channels, place]
    dtype = torch.promote_types(mask.dtype, torch.float32)
    return torch.stack([one.to(dtype) for one in (*starts, *stops, lines[0].amax(1), labels)], 1)


def _find_boxes(t: Any, call: Call, mask: Volumes) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each row's boxes and labels. The host works them out itself where the part of a mask that counts is known."""
    call.context.end_runs(call.group)
    parts = [part for row in range(mask.count) if (part := _filled_part(mask, row))]
    if len(parts) < mask.count:
        voxels = call.voxels(mask, "boxes are found in it, which waits for the device")
    else:
        voxels = Each(call.context.tensors(one)[0] if one.has_ops() else one.ops[0].op.tensor(0) for one, _ in parts)
    tables = torch.stack([_extents(one, t.bg_label) for one in voxels]).cpu()
    if len(parts) == mask.count:
        tables[..., :-2] += torch.from_numpy(np.tile([start for _, start in parts], 2)[:, None])
    box_dtype, label_dtype = torch_dtype(t.converter.box_dtype), torch_dtype(t.converter.label_dtype)
    kept = [table[table[:, -2] > 0] for table in tables]
    return [(table[:, :-2].to(box_dtype).contiguous(), table[:, -1].to(label_dtype).contiguous()) for table in kept]


@lowers(dt.MaskToBoxd)
def mask_to_box(t: Any, call: Call) -> None:
    masks = [array_under(call, key) for key in t.box_mask_keys]
    if len({*t.box_mask_keys, *t.box_keys, *t.label_keys}) < 3 * len(masks):
        raise Decline("it names a key twice")
    for mask in masks:
        require_even(mask)
        if not 2 < mask.ndim < 5 or _is_empty(mask.shape) or not mask.dtype.is_signed or mask.dtype.is_complex:
            raise Decline("a mask is no 2D or 3D image of signed numbers")
    for box_key, label_key, key, mask in zip(t.box_keys, t.label_keys, t.box_mask_keys, masks, strict=True):
        if mask.arrays:
            shifted = write(call, key, [array + t.bg_label for array in mask.arrays], mask)
            found = each(t.converter, shifted.arrays)
        else:
            found = _find_boxes(t, call, call.volumes(0, key, mask))
            dtype = mask.make_exact()
            mask.compute(Pointwise(Code.SCALE, d=t.bg_label))
            mask.cast(dtype)
        for name, rows in zip((box_key, label_key), zip(*found, strict=True), strict=True):
            _set_rank(write(call, name, rows, mask), 1)
