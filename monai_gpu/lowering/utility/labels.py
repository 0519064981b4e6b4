"""Transforms that renumber a label's classes, list their voxels, or make masks or HoVer-Net's maps of them."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Apply, Code, Pointwise, is_lossless
from monai_gpu.core.rows import Each, each
from monai_gpu.core.searches import Selection, select
from monai_gpu.lowering.intensity.scaling import as_compared_with, as_value_of
from monai_gpu.lowering.utility.axes import shape_with
from monai_gpu.lowering.utility.items import array_items, kept_as_they_are, tensor_items
from monai_gpu.tracing import locations
from monai_gpu.tracing.arguments import check_dtype, dtype_or_none, working_dtype
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows

_SPARE = -float.fromhex("0x1.a5a5a4p126")  # a value that no label has, and that is exact in float32
_REASON = "its voxels are listed, which waits for the device"


def _replacing(old: float, new: float) -> Pointwise:
    return Pointwise(Code.REPLACE, old, old, 0.0, new)


def _renumbering(pairs: dict[float, float]) -> Iterator[Pointwise]:
    """Replacements in an order in which none meets the result of another. A spare value opens each cycle."""
    while pairs:
        if ready := [old for old, new in pairs.items() if new == old or new not in pairs]:
            yield from [_replacing(old, pairs.pop(old)) for old in ready]
        else:
            old = next(iter(pairs))
            for _ in pairs:  # it may only lead to a cycle
                old = pairs[old]
            pairs[_SPARE] = pairs.pop(old)
            yield _replacing(old, _SPARE)


@lowers(mt.MapLabelValue, mt.MapLabelValued)
def map_label_value(t: Any, call: Call) -> None:
    mapper = getattr(t, "mapper", t)
    for label in kept_as_they_are(call):
        if label.dtype.is_complex or (mapper.use_numpy and np.dtype(mapper.dtype or object).kind not in "biuf"):
            raise Decline("its dtypes are no plain numbers")
        dtype: Any = dtype_or_none(mapper.dtype)
        pairs = {as_compared_with(label.dtype, old): as_value_of(dtype, new) for old, new in mapper.pair}
        if label.ndim not in (3, 4) or 0 in label.channels:  # such as the class of a whole image
            label.apply(Apply(partial(_renumber, pairs, dtype), label.shape, dtype))
        elif pairs:
            is_narrow = all(float(np.float32(new)) == new for new in pairs.values())
            label.cast(torch.float32 if is_narrow and is_lossless(label.dtype, torch.float32) else torch.float64)
            label.compute(*_renumbering(pairs))
        label.cast(dtype)


def _renumber(pairs: dict[float, float], dtype: torch.dtype, label: torch.Tensor) -> torch.Tensor:
    result, exact = label.to(dtype), label.double()
    for old, new in pairs.items():
        result = result.masked_fill(exact == old, new)
    return result


def _are_whole(labels: Iterable[Any], limit: int) -> bool:
    return all(isinstance(one, Integral) and abs(int(one)) < limit for one in labels)


@lowers(mt.LabelToMask, mt.LabelToMaskd)
@declines(
    "its select_labels are no small whole numbers",
    lambda s: not (len(s.select_labels) and _are_whole(s.select_labels, 256)),
    of="converter",
)
def label_to_mask(t: Any, call: Call) -> None:
    s, labels = getattr(t, "converter", t), call.images()
    wanted = list(s.select_labels)
    if any((count := label.channels[0]) > 1 and not -count <= min(wanted) <= max(wanted) < count for label in labels):
        raise Decline("it selects a channel that the label lacks")
    for label in labels:
        if label.channels == (1,):
            label.cast(None if label.dtype is torch.float64 else torch.float32)
            marks = [_replacing(float(one), math.inf) for one in wanted]
            label.compute(_replacing(math.inf, -math.inf), *marks, Pointwise(Code.THRESHOLD, math.inf))
            label.cast(torch.bool)
        else:
            dtype = torch.bool if s.merge_channels and label.dtype is not torch.uint8 else label.dtype
            shape = shape_with(label, 0, 1 if s.merge_channels else len(wanted))
            label.apply(Apply(partial(_pick_channels, wanted, s.merge_channels), shape, dtype))


def _pick_channels(channels: Sequence[int], merge: bool, label: torch.Tensor) -> torch.Tensor:
    picked = torch.stack([label[channel] for channel in channels])
    if merge and picked.dtype is not torch.uint8:
        picked = picked.bool()  # `any` refuses uint16 on CUDA
    return picked.any(0, keepdim=True) if merge else picked


@lowers(mt.ConvertToMultiChannelBasedOnBratsClasses, mt.ConvertToMultiChannelBasedOnBratsClassesd)
def brats_classes(t: Any, call: Call) -> None:
    enhancing = getattr(getattr(t, "converter", t), "et_label", 4)
    for label in kept_as_they_are(call):
        if not 2 <= label.ndim <= 4:
            raise Decline("its label is no 2D or 3D image")
        squeezes = label.ndim == 4 and label.channels == (1,)
        shape = each((3,).__add__, label.size if squeezes else label.shape)
        label.apply(Apply(partial(_tumour_regions, enhancing, squeezes), shape, torch.bool))


def _tumour_regions(enhancing: int, squeezes: bool, label: torch.Tensor) -> torch.Tensor:
    """The tumour's core, the whole of it, and its enhancing part, with their axes in memory as the label's are."""
    order = sorted(range(squeezes, label.ndim), key=label.stride().__getitem__, reverse=True)
    voxels: Any = label.permute(*[0] * squeezes, *order).reshape([label.shape[axis] for axis in order])
    in_numpy = voxels.is_cpu and voxels.dtype is not torch.bfloat16  # which compares several times as fast
    voxels = voxels.numpy(force=True) if in_numpy else voxels
    inner = voxels == enhancing
    core = (voxels == 1) | inner
    regions = [core, core | (voxels == 2), inner]
    stacked = torch.from_numpy(np.stack(regions)) if in_numpy else torch.stack(regions)
    return stacked.permute(0, *(1 + np.argsort(order)).tolist())


@lowers(mt.LabelFilter, mt.LabelFilterd)
@declines(
    "its applied_labels are no whole numbers", lambda s: not _are_whole(s.applied_labels, 1 << 24), of="converter"
)
def label_filter(t: Any, call: Call) -> None:
    wanted = getattr(t, "converter", t).applied_labels
    tensor_items(call)
    kept = sorted({*map(int, wanted)} - {0})  # 0 stays 0 anyway
    for label in call.images():
        own = label.make_exact()
        values = np.array(kept, np.float64 if label.dtype is torch.float64 else np.float32)
        starts = [-math.inf, *np.nextafter(values, values + 1).tolist()]
        stops = [*np.nextafter(values, values - 1).tolist(), math.inf]
        label.compute(*(Pointwise(Code.REPLACE, *gap, 1.0, 0.0) for gap in zip(starts, stops, strict=True)))
        label.cast(own)


@lowers(mt.ComputeHoVerMaps, mt.ComputeHoVerMapsd)
@foresees(check_dtype)
def hover_maps(t: Any, call: Call) -> None:
    dtype, items = working_dtype(getattr(t, "transform", t).dtype, torch.float64), array_items(call)
    for _, _, mask in items:
        is_whole = mask.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
        if not is_whole or mask.channels != (1,) or mask.rank != 2:
            raise Decline("its mask is not one channel of whole numbers in 2D")
    for slot, key, mask in items:
        name, maps = key if call.keys is None else f"{t.new_key_prefix or ''}{key}", copy.deepcopy(mask)
        maps.metadata = None
        call.tensors(slot, name, maps, call.context.follows)
        maps.apply(Apply(partial(_maps, dtype), shape_with(maps, 0, 2), dtype))
        call.put(name, maps)


def _maps(dtype: torch.dtype, mask: torch.Tensor) -> torch.Tensor:
    """All instances at once. They are numbered by a sort, as counting them would wait for the device."""
    flat, width = mask.flatten(), mask.shape[-1]
    pixels = (flat > 0).nonzero()[:, 0] if mask.is_cpu else torch.arange(len(flat), device=mask.device)
    labels, places = flat[pixels], torch.stack([pixels % width, pixels // width])
    instances = torch.searchsorted(labels.sort().values, labels).expand(2, -1)

    def of_instance(values: torch.Tensor, how: str) -> torch.Tensor:
        reduced = torch.zeros_like(values).scatter_reduce_(1, instances, values, how, include_self=False)
        return reduced.gather(1, instances)

    offsets = places * of_instance(torch.ones_like(places), "sum") - of_instance(places, "sum")  # times the area
    reach = torch.where(offsets < 0, -of_instance(offsets, "amin"), of_instance(offsets, "amax")).clamp_(min=1)
    values = torch.where(labels > 0, offsets.to(dtype) / reach, labels.to(dtype))
    return flat.to(dtype).repeat(2, 1).index_copy_(1, pixels, values).view(2, *mask.shape[1:])


class _Search:
    """The labels of a step, each after its key, and the image that masks them."""

    def __init__(self, t: Any, call: Call) -> None:
        self.call, self.converter = call, getattr(t, "converter", t)
        self.labels: list[tuple[Any, Volumes]] = [(key, label) for _, key, label in call.items()]
        images = [call.get(t.image_key)] if getattr(t, "image_key", None) else []
        columns = [*images, *(label for _, label in self.labels)]
        if not all(type(one) is Volumes and one.channels and 0 not in one.channels for one in columns):
            raise Decline("its label or image is no image")
        for one in columns:
            require_even(one)
        if any(one.dtype is torch.bfloat16 or one.dtype.is_complex for one in columns):
            raise Decline("NumPy cannot compare its label or image")
        self.image: Volumes | None = images[0] if images else None
        forms = [(one.size, one.arrays is None, one.metadata is None) for one in columns]
        if images and any(form != forms[0] for form in forms):
            raise Decline("its label and image differ in size or class")
        in_numpy = any(image.arrays for image in images)
        self.threshold = locations.threshold_of(self.image, self.converter.image_threshold, in_numpy)

    def indices(self, label: Volumes, selections: Sequence[Selection], limit: int | None = None) -> list[list[Any]]:
        """For each row, the flat indices of each of `selections`, thinned to `limit`."""
        images, rows = self.call.voxels(self.image, _REASON) if self.image else [None] * label.count, []
        for voxels, image in zip(self.call.voxels(label, _REASON), images, strict=True):
            arrays = [None if one is None else one.contiguous().numpy(force=True) for one in (voxels, image)]
            found = map(np.flatnonzero, select(arrays[0], arrays[1], self.threshold, selections))
            rows.append([one[locations.thinned(len(one), limit)] if limit else one for one in found])
        return rows


def _like(source: Volumes, lists: Sequence[np.ndarray]) -> Each:
    return Each(lists if source.arrays else map(torch.from_numpy, lists))


def _with_metadata(source: Volumes, rows: Sequence[np.ndarray]) -> Each:
    """Indices as torch's operations on each row of `source` leave them."""
    return Each(wrap_rows(_like(source, rows), source.metadata)) if source.metadata else _like(source, rows)


_gives_flat_indices = declines("output_shape is not fused", lambda s: s.output_shape is not None, of="converter")


@lowers(mt.FgBgToIndices, mt.FgBgToIndicesd)
@_gives_flat_indices
def fg_bg_to_indices(t: Any, call: Call) -> None:
    search = _Search(t, call)
    for key, label in search.labels:
        rows = search.indices(label, locations.foreground_and_background(label.channels[0], bool(search.image)))
        fg, bg = map(_with_metadata, (label, search.image or label), zip(*rows, strict=True))
        if call.keys is None:
            call.put(None, Each(zip(fg, bg, strict=True)))
        else:
            call.put(f"{key}{t.fg_postfix}", fg)
            call.put(f"{key}{t.bg_postfix}", bg)


@lowers(mt.ClassesToIndices, mt.ClassesToIndicesd)
@_gives_flat_indices
def classes_to_indices(t: Any, call: Call) -> None:
    search = _Search(t, call)
    count, limit = search.converter.num_classes, search.converter.max_samples_per_class
    for _, label in search.labels:
        if label.channels == (1,) and not (count and as_compared_with(label.dtype, count - 1) == count - 1):
            raise Decline("it lacks num_classes, or has more than the label's dtype holds")
    for key, label in search.labels:
        rows = search.indices(label, locations.classes(label.channels[0], bool(search.image), count), limit)
        lists = Each(list(_like(label, row)) for row in rows)
        call.put(None if call.keys is None else f"{key}{t.indices_postfix}", lists)
