"""Flips and quarter turns."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import monai.transforms as mt
from monai.utils import ensure_tuple

from monai_gpu.core.ops import Shape, View
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.history import nest, push, record, temporary
from monai_gpu.tracing.metadata import Record
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


def spatial_axes(given: Any, rank: int) -> Shape:
    """`given` as distinct axes from 0; None is all of them."""
    if given is not None and not isinstance(given, int):
        given = tuple(map(int, given if isinstance(given, tuple | list) else ensure_tuple(given)))
    return _spatial_axes(given, rank)


@lru_cache(256)
def _spatial_axes(given: int | Shape | None, rank: int) -> Shape:
    axes = range(rank) if given is None else (given,) if isinstance(given, int) else given
    found = tuple(axis % rank for axis in axes if -rank <= axis < rank)
    if len(set(found)) != len(axes):
        raise Decline(f"{given} are not distinct axes of a {rank}D image")
    return found


def _with_axes(call: Call, given: Any) -> list[tuple[Volume, Shape]]:
    axes_of = _spatial_axes if given is None or type(given) is int else spatial_axes
    return [(image, axes_of(given, len(image.shape) - 1)) for image in call.images()]


def _flip(image: Volume, axes: Shape, header: Record | None, given: Any) -> Record | None:
    image.view(View.flip(image.size, axes))
    return header and record(header, image.size, {"axes": given})


@lowers(mt.Flip, mt.Flipd)
def flip(t: Any, call: Call) -> None:
    flipper = getattr(t, "flipper", t)
    header = call.header(flipper)
    for image, axes in _with_axes(call, flipper.spatial_axis):
        push(image, _flip(image, axes, header, flipper.spatial_axis))


@lowers(mt.RandFlip, mt.RandFlipd, needs="_do_transform")
def rand_flip(t: Any, call: Call) -> None:
    images = _with_axes(call, t.flipper.spatial_axis)
    t.randomize(None)
    header, inner = call.header(t), call.header(t.flipper) if t._do_transform else None
    for image, axes in images:
        done = _flip(image, axes, inner, t.flipper.spatial_axis) if t._do_transform else None
        if header:
            push(image, nest(header, image, done))


def _axis_flip(t: mt.RandAxisFlip, call: Call, image: Volume) -> Record | None:
    axis = t._axis
    done = _flip(image, spatial_axes(axis, image.ndim - 1), call.header(t.flipper), axis) if t._do_transform else None
    return nest(call.header(t), image, done)


@lowers(mt.RandAxisFlip, needs="_do_transform _axis")
def rand_axis_flip(t: Any, call: Call) -> None:
    (image,) = call.images()
    t.randomize(image)
    push(image, _axis_flip(t, call, image))


@lowers(mt.RandAxisFlipd, needs="_do_transform flipper._axis")
def rand_axis_flip_d(t: Any, call: Call) -> None:
    images = call.images()
    if any(image.ndim != images[0].ndim for image in images):
        raise Decline("its keys differ in their number of axes")
    t.randomize(None)
    t.flipper.randomize(images[0])
    header = call.header(t)
    for image in images:
        push(image, nest(header, image, _axis_flip(t.flipper, call, image) if t._do_transform else None))


def _with_plane(call: Call, given: Any) -> list[tuple[Volume, Shape]]:
    images = _with_axes(call, given)
    if len(images[0][1]) != 2:
        raise Decline(f"{given} is no plane")
    return images


def _turn(image: Volume, plane: Shape, k: int, header: Record | None) -> Record | None:
    size = image.size
    image.view(View.rot90(size, k % 4, plane))
    return header and record(header, size, {"axes": list(plane), "k": k % 4})


@lowers(mt.Rotate90, mt.Rotate90d)
def rotate90(t: Any, call: Call) -> None:
    rotator = getattr(t, "rotator", t)
    header = call.header(rotator)
    for image, plane in _with_plane(call, rotator.spatial_axes):
        push(image, _turn(image, plane, rotator.k, header))


@lowers(mt.RandRotate90, mt.RandRotate90d, needs="_do_transform _rand_k")
def rand_rotate90(t: Any, call: Call) -> None:
    images = _with_plane(call, t.spatial_axes)
    t.randomize()
    header = call.header(t)
    for image, plane in images:
        done = _turn(image, plane, t._rand_k, temporary("Rotate90", header)) if t._do_transform else None
        push(image, nest(header, image, done))
