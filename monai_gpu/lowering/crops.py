"""Crops whose place does not depend on voxel values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import monai.transforms as mt

from monai_gpu.lowering.context import Call
from monai_gpu.lowering.history import nest, push, record
from monai_gpu.lowering.metadata import Record
from monai_gpu.lowering.modes import fit
from monai_gpu.lowering.patches import fan_out
from monai_gpu.lowering.registry import Decline, lowers
from monai_gpu.lowering.volume import Volume
from monai_gpu.ops import Shape, View


def crop(image: Volume, box: View, header: Record | None) -> Record | None:
    size = image.size
    image.view(box)
    return header and record(header, size, {"cropped": margins(size, box)})


def margins(size: Shape, box: View) -> list[int]:
    """What `box` leaves out of `size`, before and after on each axis."""
    axes = zip(size, box.starts, box.shape, strict=True)
    return [margin for whole, start, length in axes for margin in (start, whole - start - length)]


def box_around(centre: Sequence[int], roi: Shape, size: Shape) -> View:
    starts = tuple([max(int(middle) - length // 2, 0) for middle, length in zip(centre, roi, strict=True)])
    return box_of([slice(start, start + length) for start, length in zip(starts, roi, strict=True)], size)


@lru_cache(1024)
def centre_box(roi: Shape, size: Shape) -> View:
    return box_around([whole // 2 for whole in size], roi, size)


def box_of(slices: Sequence[slice], size: Shape) -> View:
    """The box of a slice for each leading axis."""
    padded = [*slices, *[slice(None)] * len(size)]
    ranges = [range(whole)[part] for whole, part in zip(size, padded, strict=False)]
    return View.crop(tuple([part.start for part in ranges]), tuple([len(part) for part in ranges]))


@lowers(mt.SpatialCrop, mt.SpatialCropd)
def spatial_crop(t: Any, call: Call) -> None:
    if t.requires_current_data:
        raise Decline("its box is read from the sample")
    cropper = getattr(t, "cropper", t)
    boxes = [(image, box_of(cropper.slices, image.size)) for image in call.images()]
    if any(0 in box.shape for _, box in boxes):
        raise Decline("the crop is empty")
    header = call.header(cropper)
    for image, box in boxes:
        push(image, crop(image, box, header))


@lowers(mt.CenterSpatialCrop, mt.CenterSpatialCropd)
def center_spatial_crop(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    header = call.header(cropper)
    for image in call.images():
        push(image, crop(image, centre_box(fit(cropper.roi_size, image.size), image.size), header))


def _drawn_box(cropper: mt.RandSpatialCrop, size: Shape) -> View:
    return box_of(cropper._slices, size) if cropper.random_center else centre_box(fit(cropper._size, size), size)


def check_fits(images: Sequence[Volume], size: Shape) -> None:
    """Decline if a box drawn within `size` could miss one of `images`."""
    for image in images:
        if image.size != size and (len(image.size) != len(size) or any(map(int.__lt__, image.size, size))):
            raise Decline(f"key {image.key!r} is smaller than the image that places the crop")


def _random_crop(cropper: mt.RandSpatialCrop, call: Call) -> None:
    images = call.images()
    check_fits(images, images[0].size)
    cropper.randomize(images[0].size)
    header = call.header(cropper)
    for image in images:
        push(image, crop(image, _drawn_box(cropper, image.size), header))


@lowers(mt.RandSpatialCrop, needs="_size")
def rand_spatial_crop(t: Any, call: Call) -> None:
    _random_crop(t, call)


@lowers(mt.RandSpatialCropd, needs="cropper._size")
def rand_spatial_crop_d(t: Any, call: Call) -> None:
    _random_crop(t.cropper, call)


def _drawn_boxes(sampler: mt.RandSpatialCropSamples, size: Shape) -> list[View]:
    boxes = []
    for _ in range(sampler.num_samples):
        sampler.cropper.randomize(size)
        boxes.append(_drawn_box(sampler.cropper, size))
    return boxes


def _cut_samples(sampler: mt.RandSpatialCropSamples, call: Call, boxes: dict[Shape, list[View]]) -> None:
    outer, inner = call.header(sampler), call.header(sampler.cropper)
    for index, patch in fan_out(call, sampler.num_samples):
        push(patch, nest(outer, patch, crop(patch, boxes[patch.size][index], inner)))


@lowers(mt.RandSpatialCropSamples, needs="cropper._size")
def rand_spatial_crop_samples(t: Any, call: Call) -> None:
    (image,) = call.images()
    _cut_samples(t, call, {image.size: _drawn_boxes(t, image.size)})


@lowers(mt.RandSpatialCropSamplesd, needs="cropper.cropper._size")
def rand_spatial_crop_samples_d(t: Any, call: Call) -> None:
    sizes, boxes = {image.size for image in call.images()}, {}
    t.randomize()
    for size in sizes:  # MONAI draws anew for each key, from one seed
        t.cropper.cropper.set_random_state(int(t.sub_seed))
        boxes[size] = _drawn_boxes(t.cropper, size)
    _cut_samples(t.cropper, call, boxes)
