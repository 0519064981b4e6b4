"""Checks of the images that our own transforms are given. They have no stock transform to fall back on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monai_gpu.tracing.context import Call, can_unwrap, unwrap
from monai_gpu.tracing.volume import Volume

_ADD_CHANNEL = "Add a channel axis first, with EnsureChannelFirst(d) or LoadImage(d)(ensure_channel_first=True)."


def images_of(call: Call, spatial_size: Sequence[int] | int | None = None) -> list[Volume]:
    """The call's items as channel-first 2D or 3D images of one size, with as many axes as `spatial_size` has."""
    name = type(call.transform).__name__
    images: list[Volume] = []
    for slot, key, item in call.items():
        subject = "its input" if key is None else f"key {key!r}"
        image = image_of(call.transform, subject, item, spatial_size)
        call.put(key, image)
        if images and image.size != images[0].size:
            raise ValueError(
                f"{name} gives all its keys one geometry, but key {images[0].key!r} has size {images[0].size} and "
                f"{subject} has {image.size}. Resample them to one size first, with ResampleToMatchd for example."
            )
        images.append(call.tensor(slot, key, image, call.context.follows))
    return images


def image_of(transform: object, subject: str, item: object, spatial_size: Sequence[int] | int | None) -> Volume:
    """`item` as a channel-first 2D or 3D image. `subject` names it in errors."""
    name = type(transform).__name__
    if not can_unwrap(item):
        raise TypeError(f"{name} needs a tensor or an array, but {subject} is a {type(item).__name__}. Load it first.")
    image = unwrap(item)
    if problem := _problem(image, spatial_size):
        raise ValueError(f"{name} cannot take {subject}, of shape {image.shape}. {problem}")
    return image


def _problem(image: Volume, spatial_size: Sequence[int] | int | None) -> str | None:
    metadata = image.metadata
    if metadata and metadata.attributes.get("_is_batch"):
        return "It is a batch. Run the transform on batches through monai_gpu.BatchCompose."
    if image.ndim < 3 or _is_as_loaded_without_channel(image):
        return f"It has no channel axis. {_ADD_CHANNEL}"
    if _is_as_loaded_with_channel_last(image):
        return f"Its channel axis is the last. {_ADD_CHANNEL}"
    if image.ndim > 4:
        return "Images are 2D or 3D, after one channel axis. For a batch, use monai_gpu.BatchCompose."
    if isinstance(spatial_size, Sequence) and len(spatial_size) != image.ndim - 1:
        hint = _ADD_CHANNEL if len(spatial_size) == image.ndim else "Give one size for each spatial axis."
        return f"It is {image.ndim - 1}D, but spatial_size={tuple(spatial_size)} is {len(spatial_size)}D. {hint}"
    if 0 in image.shape or image.dtype.is_complex:
        return "It is empty or complex. Give a real image; complex data can be two channels."
    if metadata and len(metadata.meta.get("affine", range(4))) < image.ndim:
        return "Its affine has fewer axes than it has. Give it a 4x4 affine."
    return None


def _is_as_loaded_without_channel(image: Volume) -> bool:
    meta = image.metadata.meta if image.metadata else {}
    channel = meta.get("original_channel_dim")
    had_none = channel == "no_channel" if isinstance(channel, str) else channel is not None and channel != channel
    return bool(had_none) and image.shape[0] > 1 and np.size(meta.get("spatial_shape", ())) == image.ndim


def _is_as_loaded_with_channel_last(image: Volume) -> bool:
    meta = image.metadata.meta if image.metadata else {}
    if "spatial_shape" not in meta or meta.get("original_channel_dim") != -1:
        return False
    loaded = tuple(np.ravel(meta["spatial_shape"]).tolist())
    return image.shape[:-1] == loaded and image.size != loaded
