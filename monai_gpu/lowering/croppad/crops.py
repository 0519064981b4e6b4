"""Crops whose place does not depend on voxel values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.utils import ensure_tuple_rep

from monai_gpu.core.rows import Each, Shape, as_shapes, distinct, each, first, join_values, listed, shared, take
from monai_gpu.core.views import View
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.call import Call, fan_out
from monai_gpu.tracing.history import Later, Record, nest, push, record
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes

_FEW_BOXES = 8  # so many are drawn sooner one by one than by NumPy's loop


def crop(image: Volumes, box: View, header: Record | None) -> Record | None:
    size = image.size
    image.view(box)
    return header and record(header, size, {"cropped": later_margins(size, box)})


def later_margins(size: Any, box: View) -> Later:
    if box.matrix.ndim == 2:
        return Later(lambda size, shape: margins(size, View(shape, box.matrix)), size, box.shape)
    return Later(lambda size, shape, matrix: margins(size, View(shape, matrix)), size, box.shape, box.matrix)


def margins(size: Shape, box: View) -> list[int]:
    """What one row's `box` leaves out of `size`, before and after on each axis."""
    axes = zip(size, box.starts.tolist(), box.shape, strict=True)
    return [margin for whole, start, length in axes for margin in (start, whole - start - length)]


def box_around(centres: Any, roi: Any, size: Any) -> View:
    roi, size = np.array(roi), np.array(size)
    starts = np.minimum(np.maximum(np.subtract(centres, roi // 2), 0), size)
    return View.crop(starts, as_shapes(np.minimum(roi, size - starts)))


@lru_cache(1024)
def centre_box(roi: Shape, size: Shape) -> View:
    return box_around([whole // 2 for whole in size], roi, size)


def centre_boxes(roi: Any, size: Any) -> View:
    """The centre of each row's `size`, for a transform's argument `roi`."""
    return View.stack(each(centre_box, each(fit, roi, size), size))


def box_of(slices: Sequence[slice], size: Shape) -> View:
    """The box of a slice for each leading axis."""
    starts, shape = [0] * len(size), list(size)
    for axis, part in enumerate(slices[: len(size)]):
        starts[axis], stop, _ = part.indices(size[axis])
        shape[axis] = max(stop - starts[axis], 0)
    return View.crop(starts, tuple(shape))


@lowers(mt.SpatialCrop, mt.SpatialCropd)
@declines("its box is read from the sample", lambda t: t.requires_current_data)
def spatial_crop(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    boxes = [(image, View.stack(each(box_of, cropper.slices, image.size))) for image in call.images(any_dtypes=True)]
    if any(0 in shape for _, box in boxes for shape in distinct(box.shape)):
        raise Decline("the crop is empty")
    header = call.header(cropper)
    for image, box in boxes:
        push(image, crop(image, box, header))


@lowers(mt.CenterSpatialCrop, mt.CenterSpatialCropd, mt.CenterScaleCrop, mt.CenterScaleCropd)
def center_crop(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    for image in call.images(any_dtypes=True):
        if hasattr(cropper, "roi_scale"):
            roi = as_shapes(np.ceil(np.array(ensure_tuple_rep(cropper.roi_scale, image.rank), float) * image.size))
        else:
            roi = cropper.roi_size
        push(image, crop(image, centre_boxes(roi, image.size), call.header(cropper)))


def random_starts(generator: np.random.RandomState, shape: Shape, size: Shape) -> list[int]:
    """Where MONAI's `get_random_patch` puts a box of `shape` in `size`."""
    return [draws.integers(generator, room + 1)() if room else 0 for room in map(operator.sub, size, shape)]


def _fitting(roi: Any, size: Shape) -> Shape:
    return tuple(map(min, fit(roi, size), size))


def _draw_boxes(cropper: mt.RandSpatialCrop, size: Any, count: int) -> Callable[[Any], View]:
    """Draw for `count` rows of `size`. The result gives the boxes in any images that are no smaller."""
    if type(cropper) is mt.RandSpatialCrop and cropper.random_center and not cropper.random_size:  # the usual case
        shape = shared(each(_fitting, cropper.roi_size, size))
        if count > _FEW_BOXES or type(size) is Each:
            rooms = np.subtract(size, shape)
            starts = cropper.R.randint(0, rooms + 1, (count, rooms.shape[-1]))
        else:
            axes = [draws.integers(cropper.R, room + 1) for room in map(operator.sub, size, shape)]
            starts = np.array([axis() for axis in axes * count]).reshape(count, -1)
        box = View.crop(starts, shape)
        return lambda _: box

    def draw(size: Shape) -> Any:
        cropper.randomize(size)
        return cropper._slices if cropper.random_center else cropper._size

    drawn = each(draw, Each(listed(size, count)))
    return lambda whole: View.stack(each(box_of, drawn, whole)) if cropper.random_center else centre_boxes(drawn, whole)


def check_fits(images: Sequence[Volumes], size: Any) -> None:
    """Decline if a box drawn within `size` could miss one of `images`."""
    for image in images:
        if image.size != size and (image.rank != len(first(size)) or np.less(image.size, size).any()):
            raise Decline(f"key {image.key!r} is smaller than the image that places the crop")


@lowers(mt.RandSpatialCrop, mt.RandScaleCrop, needs="_size")
@lowers(mt.RandSpatialCropd, mt.RandScaleCropd, needs="cropper._size")
def rand_spatial_crop(t: Any, call: Call) -> None:
    cropper, images = getattr(t, "cropper", t), call.images(any_dtypes=True)
    check_fits(images, images[0].size)
    boxes_in, header = _draw_boxes(cropper, images[0].size, call.count), call.header(cropper)
    for image in images:
        push(image, crop(image, boxes_in(image.size), header))


@lowers(mt.RandSpatialCropSamples, needs="cropper._size")
@lowers(mt.RandSpatialCropSamplesd, needs="cropper.cropper._size")
def rand_spatial_crop_samples(t: Any, call: Call) -> None:
    sampler, images = t if call.keys is None else t.cropper, call.images(any_dtypes=True)
    cropper, count = sampler.cropper, sampler.num_samples

    def draw(*sizes: Shape) -> list[View]:
        t.randomize()
        boxes = {}
        for size in dict.fromkeys(sizes):  # MONAI draws anew for each key, from one seed
            cropper.R.seed(int(t.sub_seed))
            boxes[size] = _draw_boxes(cropper, size, count)(size)
        return [boxes[size] for size in sizes]

    if t is sampler:
        size = take(images[0].size, np.arange(call.count).repeat(count))
        boxes = [_draw_boxes(cropper, size, call.count * count)(size)]
    else:
        cropper.set_random_state(0)  # making a generator costs a hundred times as much as seeding it
        boxes, rows = [], each(draw, *(Each(listed(image.size, call.count)) for image in images))
        for key in zip(*rows, strict=True):
            shape = shared(join_values([box.shape for box in key], [count] * call.count))
            boxes.append(View(shape, np.concatenate([box.matrix for box in key])))
    for image, box in zip(fan_out(call, count), boxes, strict=True):
        push(image, nest(call.header(sampler), image, crop(image, box, call.header(cropper))))
