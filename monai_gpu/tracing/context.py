"""What a lowering is handed: the run it is part of, and the sample it acts on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import DeleteItemsd, MapTransform
from monai.transforms.lazy.functional import apply_pending_transforms

from monai_gpu.tracing.arguments import warp_overrides
from monai_gpu.tracing.keys import present_keys
from monai_gpu.tracing.metadata import Metadata, Record
from monai_gpu.tracing.registry import Decline, NoKeys
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.devices import DeviceLike, resolve_device

# MONAI's spatial and intensity transforms widen these when they meet them in a NumPy array.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_BARE = ((0, None),)
_DENSE = (None, torch.strided)


@dataclass(slots=True)
class Context:
    """The settings of one run of a chain.

    Attributes:
        follows: whether images are MetaTensors between steps, which fallbacks may rely on.
        records: whether steps write history.
        overrides: for each key, the `mode` and `padding_mode` of merged geometry, as in `Compose(overrides=...)`.
        watch: told of each volume whose ops are about to run, and why that is before the end of the chain.
    """

    backend: str | None = None
    follows: bool = field(default_factory=get_track_meta)
    records: bool = field(default_factory=get_track_meta)
    lazy: bool = False
    overrides: Mapping[Any, Any] | None = None
    watch: Callable[[Volume, str], None] | None = None
    devices: dict[DeviceLike, torch.device] = field(default_factory=dict)
    _headers: dict[tuple[int, bool], Record | None] = field(default_factory=dict)

    def device(self, device: DeviceLike) -> torch.device:
        if device not in self.devices:
            self.devices[device] = resolve_device(device)
        return self.devices[device]

    def header(self, transform: Any) -> Record | None:
        """What `transform` starts its history records with now, or None if it writes none."""
        if not self.records:
            return None
        state = id(transform), getattr(transform, "_do_transform", True)
        try:
            return self._headers[state]
        except KeyError:
            header = transform.get_transform_info()
            return self._headers.setdefault(state, header if header["tracing"] else None)

    def merge(self, volumes: list[Volume]) -> None:
        """End a run of lazy geometry. It ends for all keys at once, or they would no longer line up."""
        for volume in volumes:
            given = self.overrides or {}
            volume.merge(warp_overrides(given if volume.key is None else given.get(volume.key, {})))

    def settle(self, volume: Volume, reason: str) -> None:
        if self.watch and volume.ops:
            self.watch(volume, reason)
        volume.settle(self.backend)


def can_unwrap(item: Any) -> bool:
    """Whether `item` is a volume, or can become one."""
    return type(item) in (Volume, MetaTensor) or (is_numeric(item) and getattr(item, "layout", None) in _DENSE)


def unwrap(item: Any) -> Volume:
    if type(item) is Volume:
        return item
    if isinstance(item, MetaTensor) and item.pending_operations:
        item = apply_pending_transforms(item, None)
    return Volume(item)


def volumes_in(data: Any) -> list[Volume]:
    """The volumes of a sample, or of a list of them."""
    if isinstance(data, list | tuple):
        return [volume for item in data for volume in volumes_in(item)]
    return [item for item in (data.values() if type(data) is dict else [data]) if type(item) is Volume]


class Call:
    """One transform meeting one sample.

    Attributes:
        data: the sample, which the lowering may change or replace: a dictionary of its own, or the one image.
        keys: the transform's keys that the sample has, each after its place in `transform.keys`.
    """

    __slots__ = ("context", "data", "header", "keys", "transform")

    def __init__(self, transform: Any, data: Any, context: Context) -> None:
        self.transform, self.context, self.header = transform, context, context.header
        self.keys: list[tuple[int, Hashable]] | None = None
        kind: type = type(transform)
        if _takes_dictionaries(kind):  # the keys of DeleteItemsd are patterns, which need not match
            self.keys = [] if kind is DeleteItemsd else present_keys(transform, data)
        self.data: Any = data if self.keys is None else dict(data)

    def items(self) -> list[tuple[int, Hashable, Any]]:
        """The place, key and value of each item that the transform acts on. A bare image has the key None."""
        if self.keys is None:
            return [(0, None, self.data)]
        return [(slot, key, self.data[key]) for slot, key in self.keys]

    def put(self, key: Hashable, value: Any) -> None:
        if self.keys is None:
            self.data = value
        else:
            self.data[key] = value

    def volume(self, slot: int, key: Hashable, item: Any) -> Volume:
        """`item` as a volume, which takes its place in the sample."""
        if type(item) is not Volume:
            item = unwrap(item)
            self.put(key, item)
        item.step, item.key, item.slot, item.checked = self.transform, key, slot, False
        return item

    def tensor(self, slot: int, key: Hashable, item: Any, tracked: bool) -> Volume:
        """`volume`, and then what MONAI's `convert_to_tensor(item, track_meta=tracked)` does."""
        volume = self.volume(slot, key, item)
        if type(item) is not Volume and isinstance(item, np.ndarray):
            volume.cast(_WIDENED.get(volume.dtype))
        if not tracked:
            volume.metadata = None
        elif volume.metadata is None:
            volume.metadata = Metadata.blank(len(volume.shape) - 1)
        return volume

    def images(self) -> list[Volume]:
        """The transform's items as 2D or 3D images. Declines if any is something else."""
        images, data = [], self.data
        for slot, key in _BARE if self.keys is None else self.keys:
            image = data if self.keys is None else data[key]
            if type(image) is Volume and image.checked:
                image.step, image.key, image.slot = self.transform, key, slot
            else:
                image = self._image(slot, key, image)
            images.append(image)
        if not images:
            raise NoKeys("the sample has none of its keys")
        return images

    def _image(self, slot: int, key: Hashable, item: Any) -> Volume:
        if not can_unwrap(item):
            raise Decline(f"{_name(key)} is a {type(item).__name__}, not an array")
        image = self.tensor(slot, key, item, self.context.follows)
        if not 2 < len(image.shape) < 5 or 0 in image.shape or image.dtype.is_complex:
            raise Decline(f"{_name(key)} is no real 2D or 3D image with a channel axis: {image.shape}")
        if image.metadata and image.metadata.rank < len(image.shape) - 1:
            raise Decline(f"the affine of {_name(key)} has fewer axes than its shape {image.shape}")
        image.checked = True
        return image


@cache
def _takes_dictionaries(kind: type) -> bool:
    return issubclass(kind, MapTransform)  # which is slow, as the class is abstract


def _name(key: Hashable) -> str:
    return "the sample" if key is None else f"key {key!r}"
