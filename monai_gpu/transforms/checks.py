"""Checks of the arguments and images that our own transforms are given."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from monai.transforms import MapTransform
from monai.utils import ensure_tuple

from monai_gpu.core.rows import Shape, each, first
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.metadata import State, meta_of
from monai_gpu.tracing.volumes import Volumes

AngleRange = tuple[float, float] | float


def title(transform: object) -> str:
    """How an error about its arguments names a transform."""
    return type(transform).__name__ + (f"(keys={list(transform.keys)})" if isinstance(transform, MapTransform) else "")


def per_key(transform: object, name: str, value: Any) -> tuple[Any, ...]:
    """`value` once for each of the transform's keys, from one value or from one for each. An array form has one key."""
    count = len(transform.keys) if isinstance(transform, MapTransform) else 1
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{title(transform)} got {len(values)} values of `{name}`. Give one, or one for each key.")
    return values


def probability(transform: object, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{type(transform).__name__} got {name}={value!r}. Give a probability from 0 to 1.")
    return value


def choices(transform: object, name: str, value: Any, known: Sequence[str]) -> list[str]:
    """`per_key`, for values that must be `known`."""
    for one in (values := per_key(transform, name, value)):
        if not isinstance(one, str) or one not in known:
            raise ValueError(f"{title(transform)} got {name}={one!r}. Use one of {', '.join(known)}.")
    return list(map(str, values))


def sizes(transform: object, name: str, value: Any) -> tuple[int, ...] | int:
    """One size for all axes, or one for each. As in MONAI, one that is None or below 1 keeps the axis as it is."""
    given = [-1 if one is None else one for one in ensure_tuple(value)]
    if not 0 < len(given) < 4 or not all(isinstance(one, Real) and float(one).is_integer() for one in given):
        raise ValueError(f"{type(transform).__name__} got {name}={value!r}. Give a whole number, or one for each axis.")
    return tuple(map(int, given)) if len(given) > 1 else int(given[0])


def angle_ranges(caller: str, *ranges: AngleRange) -> list[tuple[float, float]]:
    """`range_x`, `range_y` and `range_z` as pairs."""
    pairs = []
    for axis, value in zip("xyz", ranges, strict=True):
        ends = ensure_tuple(value)
        if len(ends) not in (1, 2) or not all(isinstance(end, Real) and math.isfinite(end) for end in ends):
            raise ValueError(f"{caller} got range_{axis}={value!r}. Give a finite angle in radians, or a pair of them.")
        pairs.append((-abs(ends[0]), abs(ends[0])) if len(ends) == 1 else (ends[0], ends[1]))
    return pairs


_ADD_CHANNEL = "Add a channel axis first, with EnsureChannelFirst(d) or LoadImage(d)(ensure_channel_first=True)."


def images_of(call: Call, spatial_size: Sequence[int] | int | None = None) -> list[Volumes]:
    """The call's items as channel-first 2D or 3D images of one size, with as many axes as `spatial_size` has."""
    images: list[Volumes] = []
    for slot, key, item in call.items():
        image = image_of(call.transform, "its input" if key is None else f"key {key!r}", item, spatial_size)
        if images and image.size != images[0].size:
            each(_check_size, call.transform, images[0].key, images[0].size, key, image.size)
        images.append(call.tensors(slot, key, image, call.context.follows))
    return images


def _check_size(transform: object, first_key: Hashable, size: Shape, key: Hashable, other: Shape) -> None:
    if other != size:
        raise ValueError(
            f"{type(transform).__name__} gives all its keys one geometry, but key {first_key!r} has size {size} and "
            f"key {key!r} has {other}. Resample them to one size first, with ResampleToMatchd for example."
        )


def image_of(transform: object, subject: str, column: Any, spatial_size: Sequence[int] | int | None) -> Volumes:
    """`column` as channel-first 2D or 3D images. `subject` names it in errors."""
    name = type(transform).__name__
    if not isinstance(column, Volumes):
        raise TypeError(
            f"{name} needs a tensor or an array, but {subject} is a {type(first(column)).__name__}. Load it first."
        )
    require_even(column)

    def check(shape: Shape, state: State | None) -> None:
        if problem := _problem(column, shape, state or {}, spatial_size):
            raise ValueError(f"{name} cannot take {subject}, of shape {shape}. {problem}")

    each(check, column.shape, column.metadata and column.metadata.states)
    return column


def _problem(image: Volumes, shape: Shape, state: State, spatial_size: Sequence[int] | int | None) -> str | None:
    if state.get("_is_batch"):
        return "It is a batch. Run the transform on batches through monai_gpu.BatchCompose."
    channel = (meta := meta_of(state)).get("original_channel_dim")
    loaded = tuple(np.ravel(meta["spatial_shape"]).tolist()) if "spatial_shape" in meta else ()
    had_no_channel = channel == "no_channel" or channel != channel  # some readers note NaN
    if len(shape) < 3 or (had_no_channel and shape[0] > 1 and len(loaded) == len(shape)):
        return f"It has no channel axis. {_ADD_CHANNEL}"
    if channel == -1 and shape[:-1] == loaded != shape[1:]:
        return f"Its channel axis is the last. {_ADD_CHANNEL}"
    if len(shape) > 4:
        return "Images are 2D or 3D, after one channel axis. For a batch, use monai_gpu.BatchCompose."
    if isinstance(spatial_size, tuple | list) and len(spatial_size) != image.rank:
        hint = _ADD_CHANNEL if len(spatial_size) == len(shape) else "Give one size for each spatial axis."
        return f"It is {image.rank}D, but spatial_size={tuple(spatial_size)} is {len(spatial_size)}D. {hint}"
    if 0 in shape or image.dtype.is_complex:
        return "It is empty or complex. Give a real image; complex data can be two channels."
    if image.metadata and image.metadata.affines.shape[-1] < len(shape):
        return "Its affine has fewer axes than it has. Give it a 4x4 affine."
    return None
