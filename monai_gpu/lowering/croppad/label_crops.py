"""Crops around voxels that a label or a map of weights picks.

The centres are chosen on the host, where MONAI's sums round as it expects, so only the windows reach the device.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import generate_label_classes_crop_centers, generate_pos_neg_label_crop_centers

from monai_gpu.core.ops import Cast, Filter, Op, Warp, is_lossless
from monai_gpu.core.rows import Each, Shape, each, listed, take
from monai_gpu.core.searches import Search, Selection
from monai_gpu.core.views import View, contiguous_strides
from monai_gpu.lowering.croppad.crops import box_around, check_fits, crop
from monai_gpu.lowering.utility.items import even
from monai_gpu.tracing import draws, locations
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.call import Call, fan_out
from monai_gpu.tracing.history import nest, push, temporary
from monai_gpu.tracing.origins import question_about
from monai_gpu.tracing.reading import Stored, trace
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes

_CPU = torch.device("cpu")


class _Guide:
    """The label and image that place a crop, from the sample's keys or from the array transform's arguments."""

    def __init__(self, t: Any, call: Call) -> None:
        self.call, self.cropper = call, getattr(t, "cropper", t)
        if call.keys is None:
            found: list[Any] = [
                None if item is None else trace(Each([item] * call.count)) for item in (t.label, t.image)
            ]
        else:
            found = [call.get(t.label_key), call.get(t.image_key)]
        if not set(map(type, found)) <= {Volumes, type(None)}:
            raise Decline("its label or image is no array")
        self.label: Volumes | None = found[0]
        self.image: Volumes | None = found[1]
        self._image_is_array = bool(self.image and self.image.arrays)
        images, present = call.images(any_dtypes=True), [volumes for volumes in found if volumes]
        if not present or present[0].size != present[-1].size or not present[0].channels:
            raise Decline("it has no label, or one of another size than its image")
        if self.cropper.num_samples < 1:
            raise Decline("it cuts no patch")
        self.size = present[0].size
        check_fits(images, self.size)

    def given(self, key: Hashable, default: Any) -> list[Any] | None:
        """Each row's precomputed indices: those under `key`, else `default`."""
        column = None if self.call.keys is None else self.call.group.data.get(key)
        if column is None and default is None:
            return None
        if type(column) is Volumes:
            return column.arrays or self._voxels(column, range(column.count))
        rows = [default if item is None else item for item in column or [None] * self.call.count]
        missing = even(Each([item is None for item in rows]))
        return None if missing else [item.voxels if type(item) is Stored else item for item in rows]

    def locate(self, select: Callable[..., tuple[Selection, ...]], *settings: int) -> list[Any]:
        """Each row's locations of the voxels that `select` names. In data that a loader keeps, they are found once."""
        if self.label is None:
            raise Decline("it has no label")
        if 0 in self.label.channels or (self.image and 0 in self.image.channels):
            raise Decline("its label or image has no channels")
        context, rows = self.call.context, range(self.call.count)
        threshold = locations.threshold_of(self.image, self.cropper.image_threshold, self._image_is_array)
        selections = select(self.label.channels[0], self.image is not None, *settings)
        context.end_runs(self.call.group)
        keys = [self.label, self.image] if self.image else [self.label]
        origins, thresholds = listed(self.label.origins, len(rows)), listed(threshold, len(rows))
        questions: list[Any] = [None] * len(rows)
        found: list[Any] = [None] * len(rows)
        for row, origin in enumerate(origins):
            if origin and (question := _question(keys, row, (select.__name__, settings, thresholds[row]))):
                questions[row], found[row] = question, origin.answers.get(question)
        if unknown := [row for row in rows if found[row] is None]:
            searches = [
                Search(label, image[0], locations.rounded_down(thresholds[row], image[0].dtype))
                if image
                else Search(label, None, 0.0)
                for row, label, *image in zip(unknown, *(self._voxels(one, unknown) for one in keys), strict=True)
            ]
            answers = locations.locate(searches, selections, context.backend, [bool(questions[row]) for row in unknown])
            for row, answer in zip(unknown, answers, strict=True):
                found[row] = answer
                if questions[row]:
                    origins[row].remember(questions[row], answer)
        for volumes in keys:
            if Warp in [type(entry.op) for entry in volumes.resolved()]:
                context.settle(volumes, "a crop reads it")  # with the crop in its matrix, it would round otherwise
        return found

    def _voxels(self, volumes: Volumes, rows: Sequence[int]) -> list[torch.Tensor]:
        """Some rows as tensors, which may be narrower than their dtype."""
        context, tensors, (read, *waiting) = self.call.context, [], volumes.ops
        if not waiting and read.places is None:
            return list(map(read.op.tensor, rows))
        for row in rows:
            source, *ops = (op for op, _ in volumes.row_ops(row))
            if all(isinstance(op, Cast) and is_lossless(source.dtype, op.dtype) for op in ops):
                tensors.append(source.tensor(0))
            elif source.device == _CPU and all(map(_only_moves, ops)):
                alone = volumes.for_rows(np.array([row]))
                alone.to(_CPU)
                tensors += context.tensors(alone)
            else:
                context.end_runs(self.call.group)
                context.settle(volumes, "a crop reads it, which waits for the device")
                return self._voxels(volumes, rows)
        return tensors

    def cut(self, draw: Callable[..., Any], found: Iterable[Any], *used_keys: Hashable) -> None:
        """Cut around the centres that `draw` gives for the cropper, a row's size and its locations in `found`."""
        drawn = each(draw, self.cropper, self.size, Each(found))
        for key in used_keys if self.call.keys is not None else ():
            self.call.group.data.pop(key, None)
        _cut_around(drawn, self.cropper, self.call)


def _cut_around(drawn: Each, cropper: Any, call: Call) -> None:
    """Cut a patch around each of the centres that were `drawn` for each row."""
    cropper.centers, header = drawn[-1], call.header(cropper)
    centres, size = Each(itertools.chain(*drawn)), None
    # NumPy 1.24 cannot make one array of several tensors.
    points = torch.stack(centres).long().numpy() if torch.is_tensor(centres[0]) else np.array(centres, np.int64)
    for image in fan_out(call, cropper.num_samples):
        if image.size != size:
            size = image.size
            box = box_around(points, each(fit, cropper.spatial_size, size), size)
        push(image, nest(header, image, crop(image, box, temporary("SpatialCrop", header))))
        if image.metadata:
            image.metadata.annotate("crop_center", centres)


def _question(keys: list[Volumes], row: int, settings: tuple[Any, ...]) -> Hashable | None:
    return question_about([take(one.origins, row) for one in keys], [one.row_ops(row)[1:] for one in keys], settings)


def _only_moves(op: Op) -> bool:
    return isinstance(op, View | Cast) or (isinstance(op, Filter) and not op.linear)


@lowers(mt.RandCropByPosNegLabel, mt.RandCropByPosNegLabeld)
def rand_crop_by_pos_neg_label(t: Any, call: Call) -> None:
    guide = _Guide(t, call)
    c, keys = guide.cropper, [getattr(t, name, None) for name in ("fg_indices_key", "bg_indices_key")]
    fg, bg = guide.given(keys[0], c.fg_indices), guide.given(keys[1], c.bg_indices)
    found = guide.locate(locations.foreground_and_background) if fg is None or bg is None else zip(fg, bg, strict=True)
    guide.cut(_pos_neg_centres, found, *keys)


def _pos_neg_centres(c: mt.RandCropByPosNegLabel, size: Shape, found: Sequence[Any]) -> Any:
    """MONAI's centres. Its own function, which takes 0.1 ms for each, is kept for whatever it warns or raises about."""
    fg, bg = found
    axes, counts = _centre_limits(fit(c.spatial_size, size), size), (len(fg), len(bg))
    if not axes or 0 in counts:
        return generate_pos_neg_label_crop_centers(
            c.spatial_size, c.num_samples, c.pos_ratio, size, fg, bg, c.R, c.allow_smaller
        )
    centres, voxels, uniform = [], math.prod(size), c.R.random_sample
    in_fg, in_bg = draws.integers(c.R, counts[0]), draws.integers(c.R, counts[1])
    for _ in range(c.num_samples):
        index = int(fg[in_fg()] if uniform() < c.pos_ratio else bg[in_bg()])
        if not 0 <= index < voxels:
            raise ValueError(f"The precomputed index {index} lies outside an image of size {size}. Compute it anew.")
        centre = []
        for stride, whole, low, high in axes:
            place = index // stride % whole
            centre.append(low if place < low else min(high, place))
        centres.append(tuple(centre))
    return tuple(centres)


@lru_cache(1024)
def _centre_limits(roi: Shape, size: Shape) -> list[tuple[int, int, int, int]] | None:
    """The stride, the length, and the first and last centre of each axis. None where MONAI would warn or raise."""
    axes = list(zip(roi, size, contiguous_strides(size), strict=True))
    if not all(length <= whole < 65_535 for length, whole, _ in axes):
        return None
    return [(stride, whole, length // 2, whole - (length + 1) // 2) for length, whole, stride in axes]


@lowers(mt.RandCropByLabelClasses, mt.RandCropByLabelClassesd)
def rand_crop_by_label_classes(t: Any, call: Call) -> None:
    guide = _Guide(t, call)
    c, key = guide.cropper, getattr(t, "indices_key", None)
    if (given := guide.given(key, c.indices)) is not None:
        guide.cut(_class_centres, given, key)
        return
    count = guide.label.channels[0] if guide.label and guide.label.channels[0] > 1 else c.num_classes
    if count is None or count < 1:
        raise Decline("it lacks num_classes")
    guide.cut(partial(_class_centres, limit=c.max_samples_per_class), guide.locate(locations.classes, count), key)


def _class_centres(c: mt.RandCropByLabelClasses, size: Shape, found: Sequence[Any], limit: int | None = None) -> Any:
    found = [locations.Thinned(one, limit) for one in found] if limit else found
    options = c.ratios, c.R, c.allow_smaller, c.warn
    return generate_label_classes_crop_centers(c.spatial_size, c.num_samples, size, found, *options)


def _weighted_centres(cropper: mt.RandWeightedCrop, weights: Any) -> list[Any]:
    # MONAI shifts negative weights in place, where its window of them is one piece of memory.
    first = weights[:1].detach().to("cpu", copy=True) if isinstance(weights, torch.Tensor) else weights[:1].copy()
    cropper.randomize(first)
    return cropper.centers


@lowers(mt.RandWeightedCrop, mt.RandWeightedCropd)
def rand_weighted_crop(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    weights = trace(Each([t.weight_map] * call.count)) if call.keys is None else call.get(t.w_key)
    if type(weights) is not Volumes or not weights.channels or cropper.num_samples < 1:
        raise Decline("it has no map of weights, or cuts no patch")
    arrays, images = weights.arrays, call.images(any_dtypes=True)
    check_fits(images, weights.size)
    if call.keys is None and images[0].size != weights.size:
        raise Decline("its weights are of another size than the image")
    rows = Each(arrays or call.voxels(weights, "a crop reads it, which waits for the device"))
    _cut_around(each(_weighted_centres, cropper, rows), cropper, call)
