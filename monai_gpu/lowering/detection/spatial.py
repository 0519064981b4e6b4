"""Flips, quarter turns and zooms of images together with their boxes."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.apps.detection.transforms.array import ZoomBox
from monai.apps.detection.transforms.box_ops import rot90_boxes

from monai_gpu.core.rows import Each, Shape, Subset, each, shared, take
from monai_gpu.lowering.detection import host
from monai_gpu.lowering.spatial.flips import flip_image, spatial_axes, turn_image
from monai_gpu.lowering.spatial.resizes import check_zoom_padding, spread, zoom_image, zooming_of
from monai_gpu.tracing import draws
from monai_gpu.tracing.call import Call, check_ranks, require_even
from monai_gpu.tracing.history import nest, push, push_skipped, record, temporary
from monai_gpu.tracing.registry import Decline, foresees, kind_of, lowers
from monai_gpu.tracing.volumes import Volumes

_BOX = {"type": "box_key"}


def _images(t: Any, call: Call) -> list[Volumes]:
    """Copies of the images. A step that does not fire keeps the originals, as MONAI leaves even NumPy arrays then."""
    if len(set(t.keys)) < len(t.keys):
        raise Decline("it names a key twice")
    return [call.image(slot, key, copy.deepcopy(host.array_under(call, key))) for slot, key in enumerate(t.image_keys)]


def _boxes(t: Any, call: Call) -> list[tuple[Any, Any]]:
    """Each key of boxes, with the size of its image."""
    host.check_boxes(call, t.box_keys)
    return [(key, host.size_under(call, image)) for key, image in zip(t.box_keys, t.box_ref_image_keys, strict=True)]


@lowers(dt.FlipBoxd)
@lowers(dt.RandFlipBoxd, needs="_do_transform")
def flip_box(t: Any, call: Call) -> None:
    given, is_random, boxes = t.flipper.spatial_axis, kind_of(t) is dt.RandFlipBoxd, _boxes(t, call)
    images = [(image, spatial_axes(given, image.rank)) for image in _images(t, call)]
    fired, header = draws.gate(t, call.count) if is_random else draws.everyone(call.count), call.header(t)
    for image, axes in images:
        call.put(image.key, image)
        push_skipped(image, fired, header)
        if fired:
            part = image.only(fired)
            done = flip_image(part, axes, call.header(t.flipper), given)
            push(part, nest(header, part, done) if is_random else done)
    for key, size in boxes:
        if fired:
            host.change(call, key, t.box_flipper, take(size, fired.rows), rows=fired)
        for rows, own in (fired, header), (~fired, header and {**header, "do_transforms": False}):
            host.note(call, key, own, {"spatial_size": take(size, rows.rows), **_BOX}, rows)


def _planes(t: Any, call: Call, given: Any) -> list[tuple[Volumes, Shape]]:
    if len(given) != 2:
        raise Decline(f"{given} is no plane")
    return [(image, spatial_axes(given, image.rank)) for image in _images(t, call)]


def _turned(size: Shape, k: int, plane: Sequence[int]) -> list[int]:
    sides = list(size)
    if k % 2:
        sides[plane[0]], sides[plane[1]] = sides[plane[1]], sides[plane[0]]
    return sides


@lowers(dt.RotateBox90d)
def rotate_box90(t: Any, call: Call) -> None:
    rotator, boxes = t.img_rotator, _boxes(t, call)
    images = _planes(t, call, rotator.spatial_axes)
    for key, size in boxes:
        host.change(call, key, t.box_rotator, size)
        turned = each(_turned, size, rotator.k, rotator.spatial_axes)
        host.note(call, key, call.header(t), {"spatial_size": turned, **_BOX})
    for image, plane in images:
        call.put(image.key, image)
        push(image, turn_image(image, plane, rotator.k % 4, call.header(rotator)))


@lowers(dt.RandRotateBox90d, needs="_do_transform _rand_k")
def rand_rotate_box90(t: Any, call: Call) -> None:
    boxes, images = _boxes(t, call), _planes(t, call, t.spatial_axes)
    host.prepare_notes(call, t.box_keys)
    for given in map(call.get, t.image_keys):
        if given.arrays or bool(given.metadata) != call.context.follows:
            host.one_by_one(call)

    def draw() -> int:
        t.randomize()
        return int(t._rand_k) if t._do_transform and t._rand_k % 4 else 0

    drawn = np.array([draw() for _ in range(call.count)])
    if not (fired := Subset.of(drawn > 0)):
        return
    turns, header = Each(drawn[fired.rows].tolist()), call.header(t)
    for key, size in boxes:
        host.change(call, key, rot90_boxes, own := take(size, fired.rows), turns, t.spatial_axes, rows=fired)
        turned = each(_turned, own, turns, t.spatial_axes)
        host.note(call, key, header, {"rand_k": turns, "spatial_size": turned, **_BOX}, fired)
    for image, plane in images:
        call.put(image.key, image)
        part = image.only(fired)
        done = turn_image(part, plane, shared(Each(k % 4 for k in turns)), temporary("Rotate90", header))
        push(part, record(header, part.size, done))


def _zoomings(t: Any, call: Call, inner: Any, lows: list[float]) -> list[tuple[Volumes, Any]]:
    images = _images(t, call)
    check_ranks(images)
    if not images or any(host.array_under(call, key).ndim - 1 != images[0].rank for key in t.box_ref_image_keys):
        raise Decline("it has no image, or its boxes refer to one with other axes")
    options = SimpleNamespace(**vars(t), dtype=[None] * len(images))
    for image in images:
        require_even(image)
    return [(image, zooming_of(options, inner, image, lows)) for image in images]


def _rounded(factors: Sequence[float], size: Shape) -> list[float]:
    """The nearest factors that give an image of `size` whole voxels."""
    return [round(factor * side) / side for factor, side in zip(factors, size, strict=True)]


def _zoom_boxes(t: Any, call: Call, key: Any, factors: Each, size: Any, rows: Subset) -> None:
    host.change(call, key, lambda own, zoom, size: ZoomBox(zoom, t.keep_size)(own, size), factors, size, rows=rows)
    host.note(call, key, call.header(t), {"zoom": factors, "src_spatial_size": size, **_BOX}, rows)


@lowers(dt.ZoomBoxd)
@foresees(check_zoom_padding)
def zoom_box(t: Any, call: Call) -> None:
    zoomer, boxes = t.zoomer, _boxes(t, call)
    if np.ndim(zoomer.zoom) != 1 or not boxes:
        raise Decline("it has no boxes, or no zoom factor for each axis")
    images = _zoomings(t, call, zoomer, list(zoomer.zoom))
    if len(zoomer.zoom) != images[0][0].rank:
        raise Decline("it has no zoom factor for each axis")
    factors = [Each() for _ in boxes]
    for row in range(call.count):  # MONAI keeps the rounded factors for the next sample
        for own, (_, size) in zip(factors, boxes, strict=True):
            zoomer.zoom = _rounded(zoomer.zoom, take(size, row))
            own.append(zoomer.zoom)
    for own, (key, size) in zip(factors, boxes, strict=True):
        _zoom_boxes(t, call, key, own, size, draws.everyone(call.count))
    for image, zooming in images:
        call.put(image.key, image)
        push(image, zoom_image(image, np.array(factors[-1]), zoomer.keep_size, zooming, call.header(zoomer)))
        image.cast(torch.float32)


@lowers(dt.RandZoomBoxd, needs="_do_transform")
@foresees(check_zoom_padding)
def rand_zoom_box(t: Any, call: Call) -> None:
    inner, boxes = t.rand_zoom, _boxes(t, call)
    images = _zoomings(t, call, inner, list(map(min, inner.min_zoom, inner.max_zoom)))
    host.prepare_notes(call, t.box_keys)
    bounds = draws.ranges(*zip(inner.min_zoom, inner.max_zoom, strict=True))
    fired, drawn, _ = draws.fire_after_drawing(t, inner, call.count, bounds)
    factors, header = Each(spread(row, images[0][0].rank) for row in drawn.tolist()), call.header(t)
    for key, size in boxes if fired else ():
        factors = each(_rounded, factors, own := take(size, fired.rows))
        _zoom_boxes(t, call, key, factors, own, fired)
    for image, zooming in images:
        call.put(image.key, image)
        push_skipped(image, fired, header)
        if fired:
            part = image.only(fired)
            done = zoom_image(part, np.array(factors), inner.keep_size, zooming, temporary("Zoom", header))
            push(part, record(header, part.size, nest(call.header(inner), part, done)))
            part.cast(torch.float32)
