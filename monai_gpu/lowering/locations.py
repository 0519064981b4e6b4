"""Where a label's voxels are, without the lists of all their indices that MONAI builds."""

from __future__ import annotations

import bisect
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

_HOST_SLAB, _DEVICE_SLAB = 1 << 17, 1 << 24  # voxels; on the host a slab's masks stay in the cache
_LISTED = 4096

# Given slabs of a label and of an image (or None), NumPy's or torch's, this yields a mask for each kind of voxel.
Masks = Callable[[Any, Any], Iterator[Any]]


class Locations:
    """Stands in for the sorted flat indices of a mask. It keeps a count for each slab, and looks into one on demand."""

    def __init__(self, counts: Sequence[int], slab_voxels: int, slab_mask: Callable[[int], Any]) -> None:
        self._ends = list(itertools.accumulate(counts))
        self._slab_voxels, self._slab_mask = slab_voxels, slab_mask

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, rank: int) -> np.int64:
        slab = bisect.bisect_right(self._ends, rank)
        mask, start = self._slab_mask(slab).reshape(-1), slab * self._slab_voxels
        rank -= self._ends[slab - 1] if slab else 0
        if not isinstance(mask, np.ndarray):
            return np.int64(start + int(mask.nonzero()[rank]))
        while len(mask) > _LISTED:  # counting is far cheaper than listing
            half = len(mask) // 2
            count = int(np.count_nonzero(mask[:half]))
            mask, start, rank = (
                (mask[:half], start, rank) if rank < count else (mask[half:], start + half, rank - count)
            )
        return np.int64(start + mask.nonzero()[0][rank])


class Thinned:
    """At most `limit` evenly spaced `locations`, as MONAI's `max_samples_per_class` keeps them."""

    def __init__(self, locations: Locations, limit: int) -> None:
        self._locations = locations
        self._ranks = np.round(np.linspace(0, len(locations) - 1, min(limit, len(locations)))).astype(int)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: int) -> np.int64:
        return self._locations[self._ranks[rank]]


def locate(label: torch.Tensor, image: torch.Tensor | None, masks: Masks) -> list[Locations]:
    """The `Locations` of each of `masks`. For data on an accelerator this waits for the device."""
    tensors = [label.detach()] if image is None else [label.detach(), image.detach()]
    on_host = all(one.device.type == "cpu" and one.dtype is not torch.bfloat16 for one in tensors)
    device = next((one.device for one in tensors if one.device.type != "cpu"), label.device)
    arrays = [one.numpy() if on_host else one.to(device) for one in tensors]
    plane = math.prod(label.shape[2:])
    height = max(1, (_HOST_SLAB if on_host else _DEVICE_SLAB) // plane)

    def masks_of(slab: int) -> Iterator[Any]:
        first, *rest = (array[:, slab * height : (slab + 1) * height] for array in arrays)
        return masks(first, rest[0] if rest else None)

    def mask_of(kind: int) -> Callable[[int], Any]:
        return lambda slab: next(itertools.islice(masks_of(slab), kind, None))

    slabs = range(-(-label.shape[1] // height))
    if on_host:
        counts = [[np.count_nonzero(mask) for mask in masks_of(slab)] for slab in slabs]
    else:
        counts = torch.stack([torch.stack([mask.sum() for mask in masks_of(slab)]) for slab in slabs]).tolist()
    return [Locations(column, height * plane, mask_of(kind)) for kind, column in enumerate(zip(*counts, strict=True))]


class PackedMask:
    """A mask as compressed bits, slab by slab. Its `Locations` need no voxels any more."""

    def __init__(self, slab_voxels: int) -> None:
        self._slab_voxels = slab_voxels
        self._counts: list[int] = []
        self._slabs: list[bytes] = []

    def append(self, mask: np.ndarray) -> None:
        self._counts.append(int(np.count_nonzero(mask)))
        self._slabs.append(zlib.compress(np.packbits(mask).tobytes(), 1) if self._counts[-1] else b"")

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._slabs)) + 8 * len(self._counts)

    def locations(self) -> Locations:
        return Locations(self._counts, self._slab_voxels, self._mask)

    def _mask(self, slab: int) -> np.ndarray:
        return np.unpackbits(np.frombuffer(zlib.decompress(self._slabs[slab]), np.uint8)).view(bool)


def pack(label: torch.Tensor, image: torch.Tensor | None, masks: Masks) -> list[PackedMask]:
    """What `locate` finds in tensors on the host, in a form that is small enough to keep."""
    tensors = [label.detach()] if image is None else [label.detach(), image.detach()]
    in_numpy = all(one.dtype is not torch.bfloat16 for one in tensors)
    arrays = [one.numpy() if in_numpy else one for one in tensors]
    plane = math.prod(label.shape[2:])
    height = max(1, _HOST_SLAB // plane)
    packed: list[PackedMask] = []
    for top in range(0, label.shape[1], height):
        first, *rest = (array[:, top : top + height] for array in arrays)
        found = list(masks(first, rest[0] if rest else None))
        packed = packed or [PackedMask(height * plane) for _ in found]
        for one, mask in zip(packed, found, strict=True):
            one.append(np.asarray(mask))
    return packed


def _any_channel(mask: Any) -> Any:
    return mask[0] if len(mask) == 1 else mask.any(0)


def foreground_and_background(threshold: float, bytewise: bool) -> Masks:
    """The masks of MONAI's `map_binary_to_indices`.

    For a uint8 tensor (`bytewise`) and no image, MONAI negates bytes instead of booleans, so every voxel is background.
    """

    def masks(label: Any, image: Any) -> Iterator[Any]:
        foreground = _any_channel((label[1:] if len(label) > 1 else label) != 0)
        yield foreground
        if image is not None:
            yield _any_channel(image > threshold) > foreground
        else:
            yield foreground | ~foreground if bytewise else ~foreground

    return masks


def classes(count: int, threshold: float) -> Masks:
    """The masks of MONAI's `map_classes_to_indices`."""

    def masks(label: Any, image: Any) -> Iterator[Any]:
        valid = None if image is None else _any_channel(image > threshold)
        for number in range(count):
            mask = label[number] != 0 if len(label) > 1 else label[0] == number
            yield mask if valid is None else mask & valid

    return masks
