"""Checks of the images that our own transforms are given. They have no stock transform to fall back on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from monai_gpu.core.rows import Shape, each, first
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.metadata import State, meta_of
from monai_gpu.tracing.volumes import Volumes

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
    meta = meta_of(state)
    if state.get("_is_batch"):
        return "It is a batch. Run the transform on batches through monai_gpu.BatchCompose."
    if len(shape) < 3 or _is_as_loaded_without_channel(shape, meta):
        return f"It has no channel axis. {_ADD_CHANNEL}"
    if _is_as_loaded_with_channel_last(shape, meta):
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


def _is_as_loaded_without_channel(shape: Shape, meta: dict[Any, Any]) -> bool:
    channel = meta.get("original_channel_dim")
    had_none = channel == "no_channel" if isinstance(channel, str) else channel is not None and channel != channel
    return bool(had_none) and shape[0] > 1 and len(np.atleast_1d(meta.get("spatial_shape", ()))) == len(shape)


def _is_as_loaded_with_channel_last(shape: Shape, meta: dict[Any, Any]) -> bool:
    if "spatial_shape" not in meta or meta.get("original_channel_dim") != -1:
        return False
    loaded = tuple(np.ravel(meta["spatial_shape"]).tolist())
    return shape[:-1] == loaded and shape[1:] != loaded
