"""Flips and quarter turns."""

from __future__ import annotations

from functools import lru_cache, partial
from itertools import compress
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.transforms.utils import create_rotate, create_translate
from monai.utils import ensure_tuple

from monai_gpu.core.rows import Each, Shape, Subset, each, listed, shared, take
from monai_gpu.core.views import View
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.tracing import draws
from monai_gpu.tracing.call import Call, check_ranks
from monai_gpu.tracing.history import Later, Record, nest, push, push_skipped, record, temporary
from monai_gpu.tracing.metadata import flip_product, torch_product
from monai_gpu.tracing.registry import Decline, lowers, undoes
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.caching import array_cache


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


def _with_axes(call: Call, given: Any) -> list[tuple[Volumes, Shape]]:
    axes_of = _spatial_axes if given is None or type(given) is int else spatial_axes
    return [(image, axes_of(given, image.rank)) for image in call.images(any_dtypes=True)]


def transposition(size: Shape, axes: Shape) -> View:
    return View.of(tuple(size[axis] for axis in axes), axes, (0,) * len(axes), (1,) * len(axes))


def flip(image: Volumes, axes: Any) -> None:
    image.view(View.stack(each(View.flip, image.size, axes)), by=torch_product)


def flip_image(image: Volumes, axes: Any, header: Record | None, given: Any) -> Record | None:
    flip(image, axes)
    given = given.copy() if type(given) is list else given if type(given) is Each else Each([given] * image.count)
    return header and record(header, image.size, {"axes": given})


@lowers(mt.Flip, mt.Flipd)
def fixed_flip(t: Any, call: Call) -> None:
    flipper = getattr(t, "flipper", t)
    for image, axes in _with_axes(call, flipper.spatial_axis):
        push(image, flip_image(image, axes, call.header(flipper), flipper.spatial_axis))


@lowers(mt.RandFlip, mt.RandFlipd, needs="_do_transform")
def rand_flip(t: Any, call: Call) -> None:
    given = t.flipper.spatial_axis
    images, fired = _with_axes(call, given), draws.gate(t, call.count)
    header, inner, size = call.header(t), call.header(t.flipper), None
    given = given.copy() if type(given) is list else given
    for image, axes in images:
        if image.size != size:
            size = image.size
            template = header and Later(partial(_flip_record, header, inner, given), fired.flags, size)
            flips = _flips(size, axes, fired)
        push(image, template)
        if fired.mask:
            image.view_rows(flips, fired.mask, flip_product if len(axes) == 1 else torch_product)


def _flips(size: Any, axes: Shape, fired: Subset) -> np.ndarray:
    """A matrix for each row of a group."""
    if type(size) is not Each:
        return fired.filled(View.flip(size, axes).matrix)
    return View.stack(each(View.flip, size, axes)).where(fired.flags).matrix


def _flip_record(header: Record, inner: Record | None, given: Any, fired: bool, size: Shape) -> Record | None:
    done = record(inner if fired else None, size, {"axes": given.copy() if type(given) is list else given})
    return record({**header, "do_transforms": bool(fired)}, size, done or {})


@lowers(mt.RandAxisFlip, needs="_do_transform _axis")
@lowers(mt.RandAxisFlipd, needs="_do_transform flipper._axis")
def rand_axis_flip(t: Any, call: Call) -> None:
    images, inner = call.images(any_dtypes=True), t.flipper if hasattr(t, "keys") else t
    check_ranks(images)

    def draw() -> int:
        if draws.open_gate(inner):
            inner._axis = inner.R.randint(images[0].rank)
        return int(inner._axis or 0)

    if t is inner:
        fired, axes = draws.fire_each(t, t, call.count, draw)
    else:  # an axis is drawn for every row
        fired = draws.gate(t, call.count)
        axes = take(Each([draw() for _ in range(call.count)]), fired.rows)
    header = call.header(t)
    for image in images:
        push_skipped(image, fired, header)
    for part in only(images, fired):
        done = flip_image(part, Each(zip(axes, strict=True)), call.header(inner.flipper), axes)
        push(part, nest(header, part, done if t is inner else nest(call.header(inner), part, done)))


@undoes(mt.Flip, mt.RandFlip, mt.RandFlipd, mt.RandAxisFlip, mt.RandAxisFlipd)
def undo_flip(t: Any, recorded: Recorded) -> None:
    is_drawn = isinstance(t, mt.RandAxisFlip | mt.RandAxisFlipd)
    given = recorded.extra("axes") if is_drawn else getattr(t, "flipper", t).spatial_axis
    flip(recorded.image, each(spatial_axes, given, recorded.whole.rank))


def with_plane(images: list[Volumes], given: Any) -> list[tuple[Volumes, Shape]]:
    found = [(image, spatial_axes(given, image.rank)) for image in images]
    if found and len(found[0][1]) != 2:
        raise Decline(f"{given} is no plane")
    return found


@array_cache(256)
def _turn_by_sines(size: Shape, k: int, plane: Shape) -> np.ndarray:
    """The move as MONAI works it out. Its rounding errors settle the ties of a later resampling."""
    rank, (a, b) = len(size), plane
    angle = -np.pi / 2 if a - b in (-1, 2) else np.pi / 2
    turn = create_rotate(rank, angle if rank == 2 else [angle * (axis not in plane) for axis in range(3)])
    move = create_translate(rank, [(1 - side) / 2 for side in View.rot90(size, k, (a, b)).shape])
    for _ in range(k):
        move = turn @ move
    return np.asarray(create_translate(rank, [(side - 1) / 2 for side in size]) @ move)


def _turns(size: Any, k: Any, plane: Any) -> tuple[View, np.ndarray]:
    """The view and the affine's move."""
    return View.stack(each(View.rot90, size, k, plane)), np.array(each(_turn_by_sines, size, k, plane))


@array_cache(256)
def _shared_turns(size: Shape, ks: tuple[int, ...], plane: Shape) -> tuple[View, np.ndarray]:
    return _turns(size, shared(Each(ks)), plane)


def turn_image(image: Volumes, plane: Any, k: Any, header: Record | None) -> Record | None:
    size, vary = image.size, Each in (type(image.size), type(plane))
    view, move = _turns(size, k, plane) if vary else _shared_turns(size, tuple(listed(k, 1)), plane)
    image.view(view, moves=False)
    image.move(move)
    return header and record(header, size, {"axes": list(plane), "k": k})


@lowers(mt.Rotate90, mt.Rotate90d)
def rotate90(t: Any, call: Call) -> None:
    rotator = getattr(t, "rotator", t)
    for image, plane in with_plane(call.images(any_dtypes=True), rotator.spatial_axes):
        push(image, turn_image(image, plane, rotator.k % 4, call.header(rotator)))


@lowers(mt.RandRotate90, mt.RandRotate90d, needs="_do_transform _rand_k")
def rand_rotate90(t: Any, call: Call) -> None:
    images = with_plane(call.images(any_dtypes=True), t.spatial_axes)
    integer, uniform, prob = draws.integers(t.R, t.max_k), t.R.random_sample, t.prob
    if call.keys is None:
        drawn = [(integer(), True) if uniform() < prob else (None, False) for _ in range(call.count)]
    else:  # the dictionary form draws its gate last
        drawn = [(integer(), uniform() < prob) for _ in range(call.count)]
    ks, flags = zip(*drawn, strict=True)
    t._do_transform, t._rand_k = flags[-1], next((k + 1 for k in reversed(ks) if k is not None), t._rand_k)
    fired, header = Subset.of(np.array(flags, bool)), call.header(t)
    turns = Each([(k + 1) % 4 for k in compress(ks, flags)])
    for image, plane in images:
        push_skipped(image, fired, header)
        if turns:
            part = image.only(fired)
            push(part, nest(header, part, turn_image(part, plane, shared(turns), temporary("Rotate90", header))))


@undoes(mt.Rotate90, mt.RandRotate90, mt.RandRotate90d)
def undo_rotate90(t: Any, recorded: Recorded) -> None:
    planes = each(spatial_axes, recorded.extra("axes"), recorded.whole.rank)
    turn_image(recorded.image, planes, Each(-int(k) % 4 for k in recorded.extra("k")), None)
