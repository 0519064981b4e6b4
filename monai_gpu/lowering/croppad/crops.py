"""Crops whose place does not depend on voxel values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import monai.transforms as mt
import numpy as np

from monai_gpu.core.ops import Shape, View
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.history import nest, push, record
from monai_gpu.tracing.metadata import Record
from monai_gpu.tracing.patches import fan_out
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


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
    starts, shape = [0] * len(size), list(size)
    for axis, part in enumerate(slices[: len(size)]):
        starts[axis], stop, _ = part.indices(size[axis])
        shape[axis] = max(stop - starts[axis], 0)
    return View.crop(tuple(starts), tuple(shape))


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


def random_box(generator: np.random.RandomState, roi: Shape, size: Shape) -> View:
    """The box that MONAI's `get_random_patch` draws for as much of `roi` as fits in `size`."""
    shape = tuple(map(min, roi, size))
    spare = map(int.__sub__, size, shape)
    return View.crop(tuple([generator.randint(0, room + 1) if room else 0 for room in spare]), shape)


def _draw_box(cropper: mt.RandSpatialCrop, size: Shape) -> Callable[[Shape], View]:
    """Draw for an image of `size`. The result gives the box in any image that is no smaller."""
    if cropper.random_center and not cropper.random_size:  # the usual case, at a third of `randomize`'s cost
        box = random_box(cropper.R, fit(cropper.roi_size, size), size)
        return lambda _: box
    cropper.randomize(size)
    if cropper.random_center:
        return partial(box_of, cropper._slices)
    return lambda whole: centre_box(fit(cropper._size, whole), whole)


def check_fits(images: Sequence[Volume], size: Shape) -> None:
    """Decline if a box drawn within `size` could miss one of `images`."""
    for image in images:
        if image.size != size and (len(image.size) != len(size) or any(map(int.__lt__, image.size, size))):
            raise Decline(f"key {image.key!r} is smaller than the image that places the crop")


def _random_crop(cropper: mt.RandSpatialCrop, call: Call) -> None:
    images = call.images()
    check_fits(images, images[0].size)
    box_in, header = _draw_box(cropper, images[0].size), call.header(cropper)
    for image in images:
        push(image, crop(image, box_in(image.size), header))


@lowers(mt.RandSpatialCrop, needs="_size")
def rand_spatial_crop(t: Any, call: Call) -> None:
    _random_crop(t, call)


@lowers(mt.RandSpatialCropd, needs="cropper._size")
def rand_spatial_crop_d(t: Any, call: Call) -> None:
    _random_crop(t.cropper, call)


def _drawn_boxes(sampler: mt.RandSpatialCropSamples, size: Shape) -> list[View]:
    return [_draw_box(sampler.cropper, size)(size) for _ in range(sampler.num_samples)]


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
