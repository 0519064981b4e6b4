"""Where a label's voxels are, without the lists of all their indices that MONAI builds."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.core.rows import each
from monai_gpu.core.searches import COUNTED_BLOCK, Masks, Search, Selection, select
from monai_gpu.tracing.registry import Decline
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils import transfer
from monai_gpu.utils.profiling import unlocked

_HOST_SLAB = 1 << 17  # voxels; a slab's masks stay in the cache
_LISTED = 4096
_MOST_BYTES = 64 << 20  # of a copy into pinned memory
_EXACT_IN_FLOAT32 = 1 << 24
_SlabMask = Callable[[int], np.ndarray]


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


def threshold_of(image: Volumes | None, given: Any, in_numpy: bool) -> Any:
    """The `exact_threshold` of all rows of `image`, or of each."""
    if image and not isinstance(given, int | float | np.integer | np.floating):
        raise Decline("its image_threshold is no number")
    return each(exact_threshold, given, image.dtype, in_numpy) if image else 0.0


@lru_cache(64, typed=True)
def exact_threshold(given: Any, dtype: torch.dtype, in_numpy: bool) -> float:
    """What a `Search` takes for MONAI's `image > given`. NumPy, torch and the kernel read it alike."""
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
    """Stands in for the sorted flat indices of a mask. It keeps a count for each slab, and looks into one on demand.

    If it is `packed`, it keeps the mask as compressed bits, and so needs no voxels any more.
    """

    def __init__(self, counts: np.ndarray, slab_voxels: int, slab_mask: _SlabMask, packed: bool = False) -> None:
        self._ends, self._slab_voxels, self._slab_mask = counts.cumsum(), slab_voxels, slab_mask
        if packed:
            filled = np.flatnonzero(counts).tolist()
            slabs = {slab: zlib.compress(np.packbits(slab_mask(slab)).tobytes(), 1) for slab in filled}
            self._slab_mask, self.nbytes = partial(_unpacked, slabs), sum(map(len, slabs.values())) + self._ends.nbytes

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, rank: int) -> np.int64:
        slab = int(self._ends.searchsorted(rank, "right"))
        mask, start = self._slab_mask(slab).reshape(-1), slab * self._slab_voxels
        rank -= int(self._ends[slab - 1]) if slab else 0
        while len(mask) > _LISTED:  # counting is far cheaper than listing
            half = len(mask) // 2
            count = int(np.count_nonzero(mask[:half]))
            if rank < count:
                mask = mask[:half]
            else:
                mask, start, rank = mask[half:], start + half, rank - count
        return np.int64(start + mask.nonzero()[0][rank])


def thinned(count: int, limit: int) -> np.ndarray:
    """The ranks of at most `limit` evenly spaced locations of `count`, as `max_samples_per_class` keeps them."""
    return np.round(np.linspace(0, count - 1, min(limit, count))).astype(int)


class Thinned:
    """The `thinned` ones of some `locations`."""

    def __init__(self, locations: Locations | np.ndarray, limit: int) -> None:
        self._locations, self._ranks = locations, thinned(len(locations), limit)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: int) -> np.int64:
        return np.int64(self._locations[self._ranks[rank]])


def _unpacked(slabs: dict[int, bytes], slab: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(zlib.decompress(slabs[slab]), np.uint8)).view(bool)


def locate(
    searches: Sequence[Search], selections: Sequence[Selection], backend: str | None, kept: Sequence[bool]
) -> list[Any]:
    """For each search, the locations of each of `selections`. Those that are to be `kept` are packed."""
    devices = [_device_of(search, backend) for search in searches]
    found: dict[int, list[Locations]] = {}
    for device in filter(None, dict.fromkeys(devices)):
        places = [place for place, own in enumerate(devices) if own == device]
        own, flags = [searches[place] for place in places], [kept[place] for place in places]
        found.update(zip(places, on_device(own, selections, device, backend, flags), strict=True))
    return [found.get(place) or on_host(one, selections, backend, kept[place]) for place, one in enumerate(searches)]


def _device_of(search: Search, backend: str | None) -> torch.device | None:
    """None if `search` is work for the host."""
    label, image, _ = search
    if not label.is_cpu:
        return label.device
    if image is not None and not image.is_cpu:
        return image.device
    return label.device if backends.provider(backend)(label.device).always_packs else None


def on_host(search: Search, selections: Sequence[Selection], backend: str | None, kept: bool) -> list[Any]:
    """The `Locations` of each of `selections`, or in a small label their indices. NumPy compares, which is faster."""
    label, image, threshold = search
    if label.numel() <= _LISTED and not kept:
        masks = select(_in_numpy(label), _in_numpy(image), threshold, selections)
        return [mask.ravel().nonzero()[0] for mask in masks]
    arrays: list[Any] = [one if one is None or one.dtype is torch.bfloat16 else _in_numpy(one) for one in search[:2]]
    plane, counts = math.prod(label.shape[2:]), None
    height = max(1, (_HOST_SLAB // 4 if kept else _HOST_SLAB) // plane)  # each lookup in what is kept unpacks a slab

    def masks_in(slab: int, wanted: Sequence[Selection] = selections) -> Iterator[np.ndarray]:
        cut = [None if one is None else _in_numpy(one[:, slab * height : (slab + 1) * height]) for one in arrays]
        return select(cut[0], cut[1], threshold, wanted)

    def mask_in(selection: Selection, slab: int) -> np.ndarray:
        return next(masks_in(slab, [selection]))

    if label.numel() >= _HOST_SLAB and not kept:
        counts = backends.provider(backend)(label.device).count(search, selections)
    if counts is None:
        slabs = range(-(-label.shape[1] // height))
        counts = np.transpose([list(map(np.count_nonzero, masks_in(slab))) for slab in slabs])
    else:  # the backend has counted the whole blocks of contiguous arrays
        arrays = [None if one is None else one.reshape(len(one), -1) for one in arrays]
        plane, height = 1, COUNTED_BLOCK
        counts[:, -1] = list(map(np.count_nonzero, masks_in(counts.shape[1] - 1)))
    pairs = zip(counts, selections, strict=True)
    return [Locations(own, height * plane, partial(mask_in, one), kept) for own, one in pairs]


def _in_numpy(voxels: Any) -> Any:
    if not isinstance(voxels, torch.Tensor):
        return voxels
    return (voxels.float() if voxels.dtype is torch.bfloat16 else voxels).numpy(force=True)  # NumPy has no bfloat16


def on_device(
    searches: Sequence[Search],
    selections: Sequence[Selection],
    device: torch.device,
    backend: str | None,
    kept: Sequence[bool],
) -> list[list[Locations]]:
    """`locate` on `device`, for one wait. One copy brings the counts of all masks to the host, and their bits too.

    Bits of more than `_MOST_BYTES` stay on the device unless some are kept. A lookup then copies its own block.
    """
    moved = iter(transfer.upload([one for search in searches for one in search[:2] if one is not None], device))
    searches = [Search(next(moved), None if one.image is None else next(moved), one.threshold) for one in searches]
    masks = Masks(searches, selections)
    backends.provider(backend)(device).pack(masks)
    is_whole = any(kept) or masks.memory.nbytes <= _MOST_BYTES
    bits: Any = masks.bits
    if is_whole:
        bits, counts = (part.numpy() for part in masks.split(download(masks.memory)))
    else:
        counts = download(masks.counts).numpy()

    def mask_in(first: int, selection: int, block: int) -> np.ndarray:
        return masks.unpack(bits[first + block] if is_whole else download(bits[first + block]).numpy(), selection)

    return [
        [Locations(own, masks.block, partial(mask_in, first, place), is_kept) for place, own in enumerate(table.T)]
        for first, table, is_kept in zip(masks.starts, np.split(counts, masks.starts[1:]), kept, strict=False)
    ]


def download(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` on the host. This waits for the current stream of its device, and for no other."""
    pinned = tensor.is_cuda and tensor.nbytes <= _MOST_BYTES  # torch keeps what it pins
    with unlocked, torch.cuda.device(tensor.device) if pinned else nullcontext():  # pinning needs a context
        copy = tensor.to("cpu", non_blocking=pinned)
        if pinned:
            torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return copy
