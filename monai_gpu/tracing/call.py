"""What a lowering is handed: its transform meeting a group."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from monai.apps.detection.transforms.dictionary import MaskToBoxd
from monai.transforms import ApplyPendingd, DeleteItemsd, MapTransform

from monai_gpu.core.planner import plan
from monai_gpu.core.rows import Each, Shape, distinct, each, first
from monai_gpu.core.stages import Upload
from monai_gpu.core.tensors import Tensors
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Column, Group
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.reading import Uneven, trace
from monai_gpu.tracing.registry import Decline, NoKeys, kind_of
from monai_gpu.tracing.volumes import Volumes

# MONAI's spatial and intensity transforms widen these when they meet them in a NumPy array.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_BARE = ((0, None),)
_READ_NO_KEYS = (DeleteItemsd, MaskToBoxd, ApplyPendingd)  # theirs are patterns, name what they make, or are optional


class Call:
    """One transform meeting one group, which the lowering changes.

    Attributes:
        count: of rows.
        keys: the transform's keys that the rows have, each after its place in `transform.keys`. None for bare images.
        fallbacks: the engine's `Fallbacks`, for a transform that hands part of its work to other code.
    """

    __slots__ = ("context", "count", "fallbacks", "group", "header", "keys", "transform")

    def __init__(self, transform: Any, group: Group, context: Context, fallbacks: Any = None) -> None:
        self.transform, self.group, self.context = transform, group, context
        self.count, self.header, self.fallbacks = len(group.paths), context.header, fallbacks
        self.keys: Sequence[tuple[int, Hashable]] | None = None
        if (reads_keys := _reads_keys(kind_of(transform))) is not None:
            data = group.data if type(group.data) is dict else group.open().data
            self.keys = present_keys(transform, data) if reads_keys else []

    def take_all_keys(self) -> bool:
        """Have an array transform act on each item, if its samples are dictionaries. Says whether they are."""
        data = self.group.data
        if self.keys is not None or not (type(data) is dict or (type(data) is Each and set(map(type, data)) == {dict})):
            return False
        self.keys = list(enumerate(self.group.open().data))
        return True

    def get(self, key: Hashable) -> Any:
        """The column under `key`, or for bare images the only one. It is `Volumes` if it holds arrays."""
        group = self.group
        column = group.data if self.keys is None else group.data.get(key)
        if type(column) is Each and type(column := trace(column)) is Volumes:
            column.key = key
            self.put(key, column)
        return column

    def put(self, key: Hashable, column: Column) -> None:
        if self.keys is None:
            self.group.data, self.group.private = column, False
        else:
            self.group.data[key] = column

    def items(self) -> list[tuple[int, Hashable, Any]]:
        """The place, key and column of each item that the transform acts on. A bare image has the key None."""
        return [(slot, key, self.get(key)) for slot, key in (_BARE if self.keys is None else self.keys)]

    def volumes(self, slot: int, key: Hashable, volumes: Volumes) -> Volumes:
        """`volumes`, as tensors that this step acts on."""
        volumes.step, volumes.key, volumes.slot, volumes.checked = self.transform, key, slot, False
        volumes.arrays, volumes.lazy = None, volumes.lazy or self.context.lazy
        return volumes

    def tensors(self, slot: int, key: Hashable, volumes: Volumes, tracked: bool) -> Volumes:
        """`volumes`, after what MONAI's `convert_to_tensor(item, track_meta=tracked)` does."""
        were_arrays = volumes.arrays
        self.volumes(slot, key, volumes)
        if were_arrays:
            volumes.cast_each(lambda dtype: _WIDENED.get(dtype, dtype))
        if not tracked:
            volumes.metadata = None
        elif volumes.metadata is None:
            volumes.metadata = Metadata.blank(volumes.count, volumes.ndim - 1)
        return volumes

    def images(self, any_dtypes: bool = False) -> list[Volumes]:
        """The transform's items as 2D or 3D images. Declines if any is something else.

        The rows of each have one dtype and one device, unless the lowering can take `any_dtypes`.
        """
        images, data, keys = [], self.group.data, self.keys
        for slot, key in _BARE if keys is None else keys:
            image = data if keys is None else data[key]
            if type(image) is Volumes and image.checked:
                image.step, image.key, image.slot = self.transform, key, slot
            else:
                image = self.image(slot, key, self.get(key))
            if not any_dtypes and (type(image.dtype) is Each or type(image.device) is Each):
                require_even(image)
            images.append(image)
        if not images:
            raise NoKeys("the sample has none of its keys")
        return images

    def voxels(self, volumes: Volumes, reason: str, device: torch.device | None = None) -> Each:
        """Each row's result so far, not to be written to. Unless a `device` is given, it may not be on its own yet."""
        self.context.end_runs(self.group)
        sources = [entry.op for entry in volumes.ops if type(entry.op) is Tensors]
        if device is not None and not volumes.has_ops() and any(one.device != device for one in sources):
            volumes.restart(self.context.compute(volumes))
        self.context.settle(volumes, reason)
        return Each(volumes.row_ops(row)[0][0].tensor(0) for row in range(volumes.count))

    def image(self, slot: int, key: Hashable, column: Any) -> Volumes:
        """One column as a 2D or 3D image. Declines if it is something else."""
        if type(column) is not Volumes:
            raise Decline(f"{_name(key)} is a {type(first(column)).__name__}, not an array")
        image = self.tensors(slot, key, column, self.context.follows)
        if False in distinct(each(_is_image, image.channels, image.size, image.dtype)):
            raise Decline(f"{_name(key)} is no real 2D or 3D image with a channel axis: {first(image.shape)}")
        if image.metadata and image.metadata.rank < image.rank:
            raise Decline(f"the affine of {_name(key)} has fewer axes than its shape {first(image.shape)}")
        image.checked = True
        return image


@lru_cache(1024)
def _is_image(channels: Shape, size: Shape, dtype: torch.dtype) -> bool:
    return 2 < len(channels + size) < 5 and 0 not in channels + size and not dtype.is_complex


def require_even(volumes: Volumes) -> None:
    """Have the group split, before anything is drawn, unless the rows have one dtype and one device."""
    for value in (volumes.dtype, volumes.device):
        if type(value) is Each:
            raise Uneven(value)


@cache
def _reads_keys(kind: type) -> bool | None:
    """None for a transform of bare images. Our `Compose` is only registered as a `MapTransform`."""
    return kind not in _READ_NO_KEYS if MapTransform in kind.__mro__ else None


def _name(key: Hashable) -> str:
    return "the sample" if key is None else f"key {key!r}"


def check_ranks(images: Sequence[Volumes]) -> None:
    if any(image.rank != images[0].rank for image in images):
        raise Decline("its keys differ in their number of axes")


def present_keys(transform: MapTransform, data: Any) -> list[tuple[int, Hashable]]:
    """Each of the transform's keys that `data` has, after its position. A missing one raises unless that is allowed."""
    if type(data) is not dict and not isinstance(data, Mapping):
        name = type(transform).__name__
        raise TypeError(
            f"{name} needs a dictionary with the keys {list(transform.keys)}, but the sample is no dictionary. "
            f"Use the array form, {name[:-1]}, on bare images."
        )
    for key in transform.keys:
        if key not in data:
            if transform.allow_missing_keys:
                return [(slot, key) for slot, key in enumerate(transform.keys) if key in data]
            raise KeyError(
                f"{type(transform).__name__} needs the key {key!r}, but the sample has only {list(data)}. "
                "Correct `keys`, or pass allow_missing_keys=True."
            )
    return [*enumerate(transform.keys)]


def repeat_rows(call: Call, count: int) -> None:
    """Repeat each row of the call's group `count` times."""
    group = call.group
    if count > 1 and any(map(_is_costly_to_repeat, group.volumes())):
        call.context.end_runs(group)
        for volumes in filter(_is_costly_to_repeat, group.volumes()):
            call.context.settle(volumes, "its patches share this work")
    group.data = group.data_of(np.arange(call.count).repeat(count))
    group.paths = [(*path, patch) for path in group.paths for patch in range(count)]


def fan_out(call: Call, count: int) -> list[Volumes]:
    """`repeat_rows` for a crop. Returns the repeated images, each of which notes its number."""
    repeat_rows(call, count)
    images = [image for _, _, image in call.items()]
    for image in images:
        if image.metadata:
            image.metadata.annotate("patch_index", Each(list(range(count)) * call.count))
    return images


def _is_costly_to_repeat(volumes: Volumes) -> bool:
    """Whether a row's ops need more than one pass; a crop after them shrinks only the last."""
    if not volumes.has_ops():
        return False
    stages = plan(volumes.resolved(), volumes.count, first(volumes.device))
    return sum(stage.mask.bit_count() for stage in stages if type(stage) is not Upload) > volumes.count
