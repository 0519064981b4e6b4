"""Where a label's voxels are, without the lists of all their indices that MONAI builds."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.core.ops import Selection
from monai_gpu.core.searches import COUNTED_BLOCK, Search, select
from monai_gpu.tracing.registry import Decline

_HOST_SLAB = 1 << 17  # voxels; a slab's masks stay in the cache
_LISTED = 4096
_EXACT_IN_FLOAT32 = 1 << 24


@lru_cache(64)
def foreground_and_background(channels: int, has_image: bool) -> tuple[Selection, ...]:
    """The voxels that MONAI's `map_binary_to_indices` lists for a label with `channels`."""
    foreground = Selection(int(channels > 1), channels, 0, equal=False, masked=False)
    return foreground, foreground._replace(equal=True, masked=has_image)


def classes(channels: int, has_image: bool, count: int) -> tuple[Selection, ...]:
    """The voxels that MONAI's `map_classes_to_indices` lists."""
    if channels > 1:
        return tuple(Selection(number, number + 1, 0, equal=False, masked=has_image) for number in range(channels))
    return tuple(Selection(0, 1, number, equal=True, masked=has_image) for number in range(count))


@lru_cache(64, typed=True)
def exact_threshold(given: Any, dtype: torch.dtype, in_numpy: bool) -> float:
    """What `locate` and `pack` take for MONAI's `image > given`. NumPy, torch and the kernel read it alike."""
    precise = torch.tensor(float(given), dtype=torch.float64, device="cpu")
    rounded = precise.to(dtype if dtype.is_floating_point else torch.float32)  # as torch compares
    if dtype.is_floating_point:
        if in_numpy and rounded[None].numpy() > given:  # NumPy keeps the precision of its own scalars
            rounded = rounded.nextafter(rounded.new_tensor(-math.inf))
        return float(rounded)
    if in_numpy:
        return float(np.floor(float(given)))
    bounds = torch.iinfo(torch.uint8 if dtype is torch.bool else dtype)
    wraps = isinstance(given, Integral) and not bounds.min <= int(given) <= bounds.max
    if wraps or (dtype.itemsize > 2 and abs(given) >= _EXACT_IN_FLOAT32):
        raise Decline(f"its image_threshold is too large or too small to compare with {dtype} exactly")
    return float(rounded.floor())


@lru_cache(64)
def rounded_down(threshold: float, dtype: torch.dtype) -> float:
    """An `exact_threshold` for voxels that are stored as `dtype`, which may be narrower than what they stand for."""
    if not dtype.is_floating_point:
        return float(np.floor(threshold))
    rounded = torch.tensor(threshold, dtype=torch.float64, device="cpu").to(dtype)
    return float(rounded.nextafter(rounded.new_tensor(-math.inf)) if float(rounded) > threshold else rounded)


class Locations:
    """Stands in for the sorted flat indices of a mask. It keeps a count for each slab, and looks into one on demand."""

    def __init__(
        self, counts: Sequence[int] | np.ndarray, slab_voxels: int, slab_mask: Callable[[int], np.ndarray]
    ) -> None:
        self._ends = np.asarray(counts).cumsum()
        self._slab_voxels, self._slab_mask = slab_voxels, slab_mask

    def __len__(self) -> int:
        return int(self._ends[-1])

    def slab_of(self, rank: int) -> int:
        return int(self._ends.searchsorted(rank, "right"))

    def __getitem__(self, rank: int) -> np.int64:
        slab = self.slab_of(rank)
        mask, start = self._slab_mask(slab).reshape(-1), slab * self._slab_voxels
        rank -= int(self._ends[slab - 1]) if slab else 0
        while len(mask) > _LISTED:  # counting is far cheaper than listing
            half = len(mask) // 2
            count = int(np.count_nonzero(mask[:half]))
            mask, start, rank = (
                (mask[:half], start, rank) if rank < count else (mask[half:], start + half, rank - count)
            )
        return np.int64(start + mask.nonzero()[0][rank])


class Thinned:
    """At most `limit` evenly spaced `locations`, as MONAI's `max_samples_per_class` keeps them."""

    def __init__(self, locations: Locations | np.ndarray, limit: int) -> None:
        self._locations = locations
        self._ranks = np.round(np.linspace(0, len(locations) - 1, min(limit, len(locations)))).astype(int)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: int) -> np.int64:
        return np.int64(self._locations[self._ranks[rank]])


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


def locate(
    label: torch.Tensor,
    image: torch.Tensor | None,
    threshold: float,
    selections: Sequence[Selection],
    backend: str | None,
) -> list[Locations] | list[np.ndarray]:
    """The `Locations` of each of `selections` in tensors on the host, or in a small label their indices."""
    if label.numel() <= _LISTED:
        masks = select(_in_numpy(label), None if image is None else _in_numpy(image), threshold, selections)
        return [mask.ravel().nonzero()[0] for mask in masks]
    slabs = _Slabs(label, image, threshold, _HOST_SLAB)
    counts: Any = None
    if label.numel() >= _HOST_SLAB:
        counts = backends.provider(backend)(label.device).count(Search(label, image, threshold), selections)
    if counts is not None:
        slabs.flatten(COUNTED_BLOCK)
        counts[:, -1] = slabs.counts(counts.shape[1] - 1, selections)
    else:
        counts = np.transpose([slabs.counts(slab, selections) for slab in slabs.numbers])
    pairs = zip(counts, selections, strict=True)
    return [Locations(row, slabs.voxels, partial(slabs.mask, selection)) for row, selection in pairs]


def pack(
    label: torch.Tensor, image: torch.Tensor | None, threshold: float, selections: Sequence[Selection]
) -> list[PackedMask]:
    """What `locate` finds, in a form that is small enough to keep."""
    slabs = _Slabs(label, image, threshold, _HOST_SLAB // 4)  # each lookup unpacks one
    packed = [PackedMask(slabs.voxels) for _ in selections]
    for slab in slabs.numbers:
        for one, mask in zip(packed, slabs.masks(slab, selections), strict=True):
            one.append(mask)
    return packed


def _in_numpy(voxels: torch.Tensor) -> np.ndarray:
    return (voxels.float() if voxels.dtype is torch.bfloat16 else voxels).numpy(force=True)  # NumPy has no bfloat16


class _Slabs:
    """A label and its image, cut along the first spatial axis. NumPy compares them, which is faster."""

    def __init__(self, label: torch.Tensor, image: torch.Tensor | None, threshold: float, slab: int) -> None:
        tensors = [label] if image is None else [label, image]
        self._arrays: list[Any] = [one if one.dtype is torch.bfloat16 else one.numpy(force=True) for one in tensors]
        self._threshold = threshold
        plane = math.prod(label.shape[2:])
        self._height = max(1, slab // plane)
        self.voxels = self._height * plane

    def flatten(self, voxels: int) -> None:
        """Cut contiguous arrays after every so many `voxels` instead."""
        self._arrays = [array.reshape(len(array), -1) for array in self._arrays]
        self._height = self.voxels = voxels

    @property
    def numbers(self) -> range:
        return range(-(-self._arrays[0].shape[1] // self._height))

    def masks(self, slab: int, selections: Sequence[Selection]) -> Iterator[np.ndarray]:
        cut = [array[:, slab * self._height : (slab + 1) * self._height] for array in self._arrays]
        label, *image = [one if type(one) is np.ndarray else _in_numpy(one) for one in cut]
        return select(label, image[0] if image else None, self._threshold, selections)

    def mask(self, selection: Selection, slab: int) -> np.ndarray:
        return next(self.masks(slab, [selection]))

    def counts(self, slab: int, selections: Sequence[Selection]) -> list[int]:
        return [int(np.count_nonzero(mask)) for mask in self.masks(slab, selections)]
