"""Flips, quarter turns, zooms and crops of images together with their boxes."""

from __future__ import annotations

import copy
import itertools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.apps.detection.transforms.box_ops import select_labels
from monai.data.box_utils import spatial_crop_boxes
from monai.utils import fall_back_tuple

from monai_gpu.core.rows import Each, Shape, Subset, each, shared, take
from monai_gpu.core.searches import Search
from monai_gpu.core.views import View
from monai_gpu.lowering.croppad.crops import box_around, check_fits, crop
from monai_gpu.lowering.detection.boxes import array_under, check_boxes, read, run_on_boxes, write
from monai_gpu.lowering.spatial.flips import flip_image, spatial_axes, turn_image, with_plane
from monai_gpu.lowering.spatial.resizes import check_zoom_padding, zoom_image, zooming_of
from monai_gpu.tracing import locations
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.call import Call, check_ranks, repeat_rows, require_even
from monai_gpu.tracing.history import nest, push, push_skipped, record, temporary
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import Decline, foresees, kind_of, lowers
from monai_gpu.tracing.volumes import Volumes, only


def _images(t: Any, call: Call) -> list[Volumes]:
    """Copies of the images. A step that does not fire keeps the originals, as MONAI leaves even NumPy arrays then."""
    if len(set(t.keys)) < len(t.keys):
        raise Decline("it names a key twice")
    check_boxes(call, t.box_keys)
    return [call.image(slot, key, copy.deepcopy(array_under(call, key))) for slot, key in enumerate(t.image_keys)]


def _split_if_gate_shows(t: Any, call: Call, converts: bool = False) -> None:
    """Split the group into rows if only those that fire get a key for a history, or if firing `converts` images."""
    keys = [t.trace_key(key) for key in t.box_keys if not array_under(call, key).metadata] if call.header(t) else []
    if call.count > 1 and (converts or not call.group.data.keys() >= {*keys}):
        raise Uneven(range(call.count))


@lowers(dt.FlipBoxd)
@lowers(dt.RandFlipBoxd, needs="_do_transform")
def flip_box(t: Any, call: Call) -> None:
    given, is_random, header = t.flipper.spatial_axis, kind_of(t) is dt.RandFlipBoxd, call.header(t)
    images = [(image, spatial_axes(given, image.rank)) for image in _images(t, call)]
    fired = Subset.of(np.array(run_on_boxes(call, t.box_keys, lambda step: not is_random or step._do_transform)))
    for image, axes in images:
        call.put(image.key, image)
        push_skipped(image, fired, header)
        for part in only([image], fired):
            done = flip_image(part, axes, call.header(t.flipper), given)
            push(part, nest(header, part, done) if is_random else done)


@lowers(dt.RotateBox90d)
def rotate_box90(t: Any, call: Call) -> None:
    images = with_plane(_images(t, call), t.img_rotator.spatial_axes)
    run_on_boxes(call, t.box_keys)
    for image, plane in images:
        call.put(image.key, image)
        push(image, turn_image(image, plane, t.img_rotator.k % 4, call.header(t.img_rotator)))


@lowers(dt.RandRotateBox90d, needs="_do_transform _rand_k")
def rand_rotate_box90(t: Any, call: Call) -> None:
    given = [array_under(call, key) for key in t.image_keys]
    _split_if_gate_shows(t, call, any(one.arrays or bool(one.metadata) != call.context.follows for one in given))
    images, header = with_plane(_images(t, call), t.spatial_axes), call.header(t)
    turns = np.array(run_on_boxes(call, t.box_keys, lambda step: step._rand_k % 4 * step._do_transform))
    fired = Subset.of(turns > 0)
    for image, plane in images if fired else ():
        call.put(image.key, image)
        part = image.only(fired)
        done = turn_image(part, plane, shared(Each(turns[fired.rows].tolist())), temporary("Rotate90", header))
        push(part, record(header, part.size, done))


def _zoomings(t: Any, call: Call, inner: Any, lows: list[float]) -> list[tuple[Volumes, Any]]:
    images = _images(t, call)
    check_ranks(images)
    if not images or any(array_under(call, key).ndim - 1 != images[0].rank for key in t.box_ref_image_keys):
        raise Decline("it has no image, or its boxes refer to one with other axes")
    options = SimpleNamespace(**vars(t), dtype=[None] * len(images))
    for image in images:
        require_even(image)
    return [(image, zooming_of(options, inner, image, lows)) for image in images]


@lowers(dt.ZoomBoxd)
@foresees(check_zoom_padding)
def zoom_box(t: Any, call: Call) -> None:
    zoomer = t.zoomer
    if np.ndim(zoomer.zoom) != 1 or any(array_under(call, key).rank != len(zoomer.zoom) for key in t.image_keys):
        raise Decline("it has no zoom factor for each axis")
    images = _zoomings(t, call, zoomer, list(zoomer.zoom))
    factors = np.array(run_on_boxes(call, t.box_keys, lambda step: step.zoomer.zoom))  # rounded to whole voxels
    for image, zooming in images:
        call.put(image.key, image)
        push(image, zoom_image(image, factors, zoomer.keep_size, zooming, call.header(zoomer)))
        image.cast(torch.float32)


@lowers(dt.RandZoomBoxd, needs="_do_transform rand_zoom._zoom")
@foresees(check_zoom_padding)
def rand_zoom_box(t: Any, call: Call) -> None:
    inner, header = t.rand_zoom, call.header(t)
    images = _zoomings(t, call, inner, list(map(min, inner.min_zoom, inner.max_zoom)))
    _split_if_gate_shows(t, call)
    flags, factors = zip(*run_on_boxes(call, t.box_keys, lambda step: (step._do_transform, inner._zoom)), strict=True)
    fired = Subset.of(np.array(flags))
    for image, zooming in images:
        call.put(image.key, image)
        push_skipped(image, fired, header)
        for part in only([image], fired):
            done = zoom_image(part, np.array(factors)[fired.rows], inner.keep_size, zooming, temporary("Zoom", header))
            push(part, record(header, part.size, nest(call.header(inner), part, done)))
            part.cast(torch.float32)


def _union(boxes: np.ndarray, size: Shape) -> np.ndarray:
    mask = np.zeros(size, bool)
    for box in boxes.tolist():
        mask[tuple(map(slice, box[: len(size)], box[len(size) :]))] = True
    return mask


def _sides(boxes: np.ndarray, size: Shape) -> tuple[locations.Locations, locations.Locations]:
    """The voxels inside any of `boxes` and those outside. Planes differ only where a box starts or ends."""
    starts, stops, others = boxes[:, 0], boxes[:, len(size)], np.delete(boxes, [0, len(size)], 1)

    def plane(index: int) -> np.ndarray:
        return _union(others[(starts <= index) & (index < stops)], size[1:])

    counts, area = np.zeros(size[0], np.int64), math.prod(size[1:])
    for start, stop in itertools.pairwise(np.union1d(starts, stops).tolist()):
        counts[start:stop] = np.count_nonzero(plane(start))
    return locations.Locations(counts, area, plane), locations.Locations(area - counts, area, lambda i: ~plane(i))


def _indices(call: Call, key: Any) -> Any:
    column = None if key is None else call.get(key)
    return read(call, column) if type(column) is Volumes else column


def _bright(t: Any, call: Call, size: Any) -> Any:
    """Each row's image that the background must be bright in, with the threshold. None if there is none."""
    if not t.thresh_image_key:
        return None
    image = array_under(call, t.thresh_image_key)
    if image.size != size:
        raise Decline("its thresh_image has another size")
    threshold = locations.threshold_of(image, t.image_threshold, bool(image.arrays))
    voxels = call.voxels(image, "a crop reads it, which waits for the device")
    return each(lambda rows, value: (rows.cpu(), locations.rounded_down(value, rows.dtype)), voxels, threshold)


def _crop_boxes(window: View, boxes: Any, *labels: Any) -> tuple[Any, ...]:
    cropped, kept = spatial_crop_boxes(boxes, window.starts.tolist(), (window.starts + window.shape).tolist())
    return cropped, *select_labels(labels, kept)


@lowers(dt.RandCropBoxByPosNegLabeld)
def rand_crop_box_by_pos_neg_label(t: Any, call: Call) -> None:
    check_boxes(call, [t.box_keys], t.label_keys)
    if len({key for _, key in call.keys or ()}) < len(t.image_keys):
        raise Decline("it lacks one of its images, or names one twice")
    images = call.images(any_dtypes=True)
    check_fits(images, size := images[0].size)
    roi, bright = each(fit, t.spatial_size_, size), _bright(t, call, size)

    def draw(boxes: Any, size: Shape, fg: Any, bg: Any, bright: Any) -> Any:
        t.spatial_size = fall_back_tuple(t.spatial_size_, size)
        if fg is None or bg is None:
            around = t.generate_fg_center_boxes_np(boxes, size)
            if bright:
                mask, sides = torch.from_numpy(_union(around, size)), locations.foreground_and_background(1, True)
                fg, bg = locations.on_host(Search(mask[None], *bright), sides, call.context.backend, kept=False)
            else:
                fg, bg = _sides(around, size)
        t.randomize(boxes, size, fg, bg)
        return t.centers

    given = t.fg_indices_key, t.bg_indices_key
    centres = each(draw, read(call, call.get(t.box_keys)), size, *(_indices(call, key) for key in given), bright)
    for key in filter(None, given):
        call.group.data.pop(key, None)
    rows = np.arange(call.count).repeat(t.num_samples)
    window = box_around(np.array(list(itertools.chain(*centres)), np.int64), take(roi, rows), take(size, rows))
    repeat_rows(call, t.num_samples)
    call.count = len(rows)
    # The record's id is that of no step with an inverse, so that those of earlier steps refuse it as they do MONAI's.
    header = {"class": "SpatialCrop", "id": id(t), "tracing": True, "do_transforms": True}
    for key in t.image_keys:
        push(image := call.get(key), crop(image, window, header if call.context.records else None))
    items = {key: call.get(key) for key in (t.box_keys, *t.label_keys)}
    windows = Each(map(window.for_rows, range(len(rows))))
    cropped = each(_crop_boxes, windows, *(read(call, item) for item in items.values()))
    for (key, item), own in zip(items.items(), zip(*cropped, strict=True), strict=True):
        write(call, key, own, item)
