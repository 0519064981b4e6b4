"""From boxes to a mask for each, and back. A mask is nearly empty, so only the part around its boxes is worked on."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt

from monai_gpu.core.ops import Cast, Code, Filter, Padding, Pointwise, Warp
from monai_gpu.core.rows import Each, Shape, each, shared
from monai_gpu.core.views import View
from monai_gpu.lowering.detection import host
from monai_gpu.tracing import taps
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import torch_dtype

_CPU = torch.device("cpu")
_WORST_CONDITION = 1e3


def _paint(t: Any, boxes: Any, labels: Any, size: Shape) -> tuple[Any, Filter]:
    """MONAI's mask in a window around the boxes, and the padding that makes the whole of it."""
    rank, low, high = len(size), np.zeros(len(size), int), np.array(size)
    if isinstance(boxes, torch.Tensor) and boxes.shape[1:] == (2 * rank,):
        corners = boxes.detach().to(torch.int32).numpy()
        starts, stops = corners[:, :rank], corners[:, rank:]
        if not len(corners):
            high = low + 1
        elif ((starts >= 0) & (starts < stops) & (stops <= size)).all():  # what is made of others depends on the size
            low, high = starts.min(0), stops.max(0)
            boxes = torch.from_numpy(corners - np.tile(low, 2))
    window = tuple((high - low).tolist())
    axes = zip(window, low.tolist(), (size - high).tolist(), strict=True)
    return t.converter(boxes, labels, window) - t.bg_label, Filter(
        tuple(taps.padding(*one, "constant") for one in axes)
    )


def _set_rank(volumes: Volumes, rank: int) -> None:
    if volumes.metadata:
        volumes.metadata.set_affines(volumes.metadata.current_affines(), rank)


@lowers(dt.BoxToMaskd)
def box_to_mask(t: Any, call: Call) -> None:
    host.check_boxes(call, t.box_keys)
    host.check_labels(call, t.label_keys)
    sizes = [host.size_under(call, key) for key in t.box_ref_image_keys]
    if {*t.box_mask_keys} & {*t.box_keys, *t.label_keys, *t.box_ref_image_keys}:
        raise Decline("a mask would replace one of its inputs")
    for key in t.label_keys:
        if type(channels := shared(each(lambda shape: max(shape[0], 1), call.get(key).shape))) is Each:
            raise Uneven(channels)
    for box_key, label_key, key, size in zip(t.box_keys, t.label_keys, t.box_mask_keys, sizes, strict=True):
        boxes = call.get(box_key)
        painted = each(_paint, t, host.read(call, boxes), host.read(call, call.get(label_key)), size)
        windows, paddings = zip(*painted, strict=True)
        mask = host.write(call, key, windows, boxes)
        if not mask.arrays:
            call.volumes(0, key, mask).resample(Filter.stack(Each(paddings)))
            _set_rank(mask, mask.rank)


def _keeps_zeros(op: Warp, edges_are_zero: Any) -> bool:
    """Whether `op` gives zeros but where its matrix leads to other values, in a way that can be followed backwards."""
    pads_zeros = op.padding is Padding.ZEROS or (op.padding is Padding.BORDER and edges_are_zero)
    return bool(pads_zeros and not op.displacement and np.linalg.cond(op.matrix[:-1, :-1]) < _WORST_CONDITION)


def _support(ops: list[Any]) -> View | None:
    """A box outside which one row's source and ops give zeros. None if that cannot be told without running them."""
    source, *later = ops
    low, high, size = np.zeros(len(source.size)), np.array(source.size) - 1.0, source.size
    for op in later:
        if type(op) is Filter and not op.linear and not op.fill:
            picks = zip(op.taps, low, high, strict=True)
            lines = [np.flatnonzero((axis.count > 0) & (axis.first >= a) & (axis.first <= b)) for axis, a, b in picks]
            if not all(map(len, lines)):
                return None
            low, high = np.array([(line[0], line[-1]) for line in lines], float).T
        elif type(op) in (View, Warp):
            if type(op) is Warp and not _keeps_zeros(op, (low > 0).all() and (high + 1 < size).all()):
                return None
            reach = int(type(op) is Warp)
            corners = np.array(list(itertools.product(*zip(low - reach, high + reach, strict=True), [1])))
            moved = np.linalg.solve(op.matrix, corners.T)[:-1]
            last = np.array(op.shape) - 1
            low, high = np.floor(moved.min(1)).clip(0, last), np.ceil(moved.max(1)).clip(0, last)
        elif type(op) is not Cast:
            return None
        size = getattr(op, "shape", size)
    return View.crop(low.astype(int), tuple((high - low + 1).astype(int).tolist()))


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
    call.context.end_runs(call.group.volumes())
    rows = [[op for op, _ in mask.row_ops(row)] for row in range(mask.count)]
    supports = [_support(ops) if ops[0].device == _CPU and ops[0].channels else None for ops in rows]
    if None in supports:
        voxels, offsets = call.voxels(mask, "boxes are found in it, which waits for the device"), np.zeros(mask.rank)
        tables = torch.stack([_extents(one, t.bg_label) for one in voxels]).cpu()
    else:
        part, window = copy.deepcopy(mask), View.stack(Each(supports))
        part.to(_CPU)
        part.view(window, moves=False)
        tables, offsets = torch.stack([_extents(one, t.bg_label) for one in call.context.tensors(part)]), window.starts
    tables[..., :-2] += torch.from_numpy(np.tile(offsets, 2)[..., None, :])
    box_dtype, label_dtype = torch_dtype(t.converter.box_dtype), torch_dtype(t.converter.label_dtype)
    kept = [table[table[:, -2] > 0] for table in tables]
    return [(table[:, :-2].to(box_dtype).contiguous(), table[:, -1].to(label_dtype).contiguous()) for table in kept]


@lowers(dt.MaskToBoxd)
def mask_to_box(t: Any, call: Call) -> None:
    masks = [host.array_under(call, key) for key in t.box_mask_keys]
    if len({*t.box_mask_keys, *t.box_keys, *t.label_keys}) < 3 * len(masks):
        raise Decline("it names a key twice")
    for mask in masks:
        require_even(mask)
        if not 2 < mask.ndim < 5 or 0 in mask.channels or not mask.dtype.is_signed or mask.dtype.is_complex:
            raise Decline("a mask is no 2D or 3D image of signed numbers")
    for box_key, label_key, key, mask in zip(t.box_keys, t.label_keys, t.box_mask_keys, masks, strict=True):
        if mask.arrays:
            shifted = host.write(call, key, [array + t.bg_label for array in mask.arrays], mask)
            found = each(t.converter, shifted.arrays)
        else:
            found = _find_boxes(t, call, call.volumes(0, key, mask))
            dtype = mask.make_exact()
            mask.compute(Pointwise(Code.SCALE, d=t.bg_label))
            mask.cast(dtype)
        for name, rows in zip((box_key, label_key), zip(*found, strict=True), strict=True):
            _set_rank(host.write(call, name, rows, mask), 1)
