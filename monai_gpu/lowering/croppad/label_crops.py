"""Crops around voxels that a label picks. The centres are chosen on the host, so only the windows reach the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import generate_label_classes_crop_centers, generate_pos_neg_label_crop_centers

from monai_gpu.core.ops import Cast, Filter, Selection, Shape, View, Warp
from monai_gpu.core.planner import is_lossless
from monai_gpu.lowering.croppad.crops import box_around, check_fits, crop
from monai_gpu.tracing import locations
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.context import Call, can_unwrap, unwrap, volumes_in
from monai_gpu.tracing.history import nest, push, temporary
from monai_gpu.tracing.origins import question_about
from monai_gpu.tracing.patches import fan_out
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume

_CPU = torch.device("cpu")


class _Guide:
    """The label and image that place a crop, from the sample's keys or from the array transform's arguments."""

    def __init__(self, t: Any, call: Call) -> None:
        self.call, self.cropper = call, getattr(t, "cropper", t)
        given = (t.label, t.image) if call.keys is None else (call.data.get(t.label_key), call.data.get(t.image_key))
        self.label_is_array, self._image_is_array = (isinstance(item, np.ndarray) for item in given)
        images = call.images()
        found = [t.label, t.image] if call.keys is None else [self._item(t.label_key), self._item(t.image_key)]
        if not all(item is None or can_unwrap(item) for item in found):
            raise Decline("its label or image is no array")
        self.label, self.image = (None if item is None else unwrap(item) for item in found)
        present = [volume for volume in (self.label, self.image) if volume]
        if not present or present[0].size != present[-1].size:
            raise Decline("it has no label, or one of another size than its image")
        self.size: Shape = present[0].size
        check_fits(images, self.size)

    def _item(self, key: Hashable) -> Any:
        item = self.call.data.get(key)
        return self.call.volume(0, key, item) if type(item) is not Volume and can_unwrap(item) else item

    def given(self, key: Hashable, default: Any) -> Any:
        """Precomputed indices: those under `key`, else `default`."""
        item = None if self.call.keys is None else self.call.data.get(key)
        return default if item is None else self._voxels(item) if type(item) is Volume else item

    def locate(self, select: Callable[..., tuple[Selection, ...]], setting: Any) -> list[locations.Locations]:
        """The locations of the voxels that `select` names. In data that a loader keeps, they are looked for once."""
        if self.label is None:
            raise Decline("it has no label")
        context, origin, threshold = self.call.context, self.label.origin, 0.0
        if self.image:
            if not isinstance(given := self.cropper.image_threshold, int | float | np.integer | np.floating):
                raise Decline("its image_threshold is no number")
            threshold = locations.exact_threshold(given, self.image.dtype, self._image_is_array)
        selections = select(self.label.shape[0], self.image is not None, setting)
        if context.lazy:
            context.merge(volumes_in(self.call.data))
        volumes = [self.label, self.image] if self.image else [self.label]
        question = question_about(volumes, (select.__name__, setting, threshold))
        if origin is None or question is None:
            label, image = self._voxels(self.label), self._voxels(self.image) if self.image else None
            return locations.locate(label, image, threshold, selections, context.backend)
        packed = origin.answers.get(question)
        if packed is None:
            label, *rest = (self._voxels(volume).cpu().to(volume.dtype) for volume in volumes)
            packed = locations.pack(label, rest[0] if rest else None, threshold, selections)
            origin.remember(question, packed)
        for volume in volumes:
            if any(isinstance(op, Warp) for op in volume.ops):  # with the crop in its matrix, it would round otherwise
                context.settle(volume, "a crop reads it")
        return [mask.locations() for mask in packed]

    def _voxels(self, volume: Volume) -> torch.Tensor:
        context = self.call.context
        if context.lazy:
            context.merge(volumes_in(self.call.data))
        only_moved = all(isinstance(op, View | Cast) or (isinstance(op, Filter) and not op.linear) for op in volume.ops)
        if volume.ops and only_moved and volume.source.device == _CPU:
            if all(isinstance(op, Cast) and is_lossless(volume.source.dtype, op.dtype) for op in volume.ops):
                return volume.source
            return volume.compute_on(_CPU, context.backend)
        context.settle(volume, "a crop reads it, which waits for the device")
        return volume.source

    def cut(self, centres: Sequence[Sequence[int]], *used_keys: Hashable) -> None:
        call, cropper = self.call, self.cropper
        for key in used_keys if call.keys is not None else ():
            call.data.pop(key, None)
        cropper.centers = centres
        header = call.header(cropper)
        for index, patch in fan_out(call, len(centres)):
            box = box_around(centres[index], fit(cropper.spatial_size, patch.size), patch.size)
            push(patch, nest(header, patch, crop(patch, box, temporary("SpatialCrop", header))))
            if patch.metadata:
                patch.metadata.annotate(crop_center=centres[index])


@lowers(mt.RandCropByPosNegLabel, mt.RandCropByPosNegLabeld)
def rand_crop_by_pos_neg_label(t: Any, call: Call) -> None:
    guide = _Guide(t, call)
    c, keys = guide.cropper, [getattr(t, name, None) for name in ("fg_indices_key", "bg_indices_key")]
    fg, bg = guide.given(keys[0], c.fg_indices), guide.given(keys[1], c.bg_indices)
    if fg is None or bg is None:
        bytewise = guide.label is not None and guide.label.dtype is torch.uint8 and not guide.label_is_array
        fg, bg = guide.locate(locations.foreground_and_background, bytewise)
    guide.cut(_pos_neg_centres(c, guide.size, fg, bg), *keys)


def _pos_neg_centres(c: mt.RandCropByPosNegLabel, size: Shape, fg: Any, bg: Any) -> Sequence[Sequence[int]]:
    """MONAI's centres. Its own function, which takes 0.1 ms for each, is kept for whatever it warns or raises about."""
    roi = fit(c.spatial_size, size)
    if not (len(fg) and len(bg) and all(length <= whole < 65_535 for length, whole in zip(roi, size, strict=True))):
        return generate_pos_neg_label_crop_centers(
            c.spatial_size, c.num_samples, c.pos_ratio, size, fg, bg, c.R, c.allow_smaller
        )
    centres = []
    for _ in range(c.num_samples):
        indices = fg if c.R.rand() < c.pos_ratio else bg
        point = np.unravel_index(int(indices[c.R.randint(len(indices))]), size)
        axes = zip(map(int, point), roi, size, strict=True)
        centres.append(tuple(min(max(at, length // 2), whole - (length + 1) // 2) for at, length, whole in axes))
    return tuple(centres)


@lowers(mt.RandCropByLabelClasses, mt.RandCropByLabelClassesd)
def rand_crop_by_label_classes(t: Any, call: Call) -> None:
    guide = _Guide(t, call)
    c, key = guide.cropper, getattr(t, "indices_key", None)
    indices = guide.given(key, c.indices)
    if indices is None:
        count = guide.label.shape[0] if guide.label and guide.label.shape[0] > 1 else c.num_classes
        if count is None:
            raise Decline("it lacks num_classes")
        indices = guide.locate(locations.classes, count)
        if c.max_samples_per_class:
            indices = [locations.Thinned(one, c.max_samples_per_class) for one in indices]
    centres = generate_label_classes_crop_centers(
        c.spatial_size, c.num_samples, guide.size, indices, c.ratios, c.R, c.allow_smaller, c.warn
    )
    guide.cut(centres, key)
