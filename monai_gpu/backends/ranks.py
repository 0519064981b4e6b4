"""The values that some ranks have among an image's voxels, without sorting them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_SORTED = 1 << 15  # so few voxels are sorted after all
_SAMPLED = 1 << 16
_CHUNK = 1 << 16  # voxels; their masks stay in the cache
_MARGIN = 5.0  # standard deviations of a rank in the sample


def ranked_pairs(voxels: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """The sorted voxels at each pair of equal or neighbouring ranks. One NaN makes all NaN. No device is waited for."""
    if voxels.is_cpu and not voxels.requires_grad:
        return torch.from_numpy(np.array(_on_host(voxels.numpy(force=True), pairs), voxels.numpy(force=True).dtype))
    return by_top_k(voxels.flatten(), pairs)


def by_top_k(voxels: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """`kthvalue` would leave all the work to one block of threads."""
    found = []
    for low, high in pairs:
        from_top = 2 * low > len(voxels)
        end = voxels.topk(len(voxels) - low if from_top else high + 1, largest=from_top, sorted=False).values
        inner = end.topk(high - low + 1, largest=not from_top).values
        found.append((inner if from_top else inner.flip(0)).expand(2))
    largest = voxels.max()
    return torch.where(largest.isnan(), largest, torch.stack(found))


def _on_host(voxels: np.ndarray, pairs: Sequence[tuple[int, int]]) -> Any:
    """A sample tells between which values each pair lies. One read then counts the voxels below, and lists the few."""
    if voxels.size <= _SORTED:
        ordered = np.sort(voxels, axis=None)
        return np.full((len(pairs), 2), np.nan) if np.isnan(ordered[-1]) else ordered[np.array(pairs)]
    places = np.random.default_rng(0).integers(voxels.size, size=min(_SAMPLED, voxels.size // 16))
    sample = np.sort(voxels[np.unravel_index(places, voxels.shape)])
    brackets = [_Bracket(sample, low / voxels.size) for low, _ in pairs]
    for chunk in _chunks(voxels):
        if chunk.dtype.kind == "f" and np.isnan(chunk.max()):
            return np.full((len(pairs), 2), np.nan)
        for bracket in brackets:
            bracket.add(chunk)
    return [[bracket.value(rank, voxels) for rank in pair] for bracket, pair in zip(brackets, pairs, strict=True)]


def _chunks(voxels: np.ndarray) -> Iterator[Any]:
    """All voxels, in the order of their memory."""
    contiguous: Any = [["readonly", "contig"]]
    return iter(np.nditer(voxels, ["external_loop", "buffered"], contiguous, buffersize=_CHUNK))


class _Bracket:
    """Two values that almost surely enclose the voxel at a `share` of the ranks.

    Voxels that equal either are only counted, as half of a scan may be air.
    """

    def __init__(self, sample: np.ndarray, share: float) -> None:
        reach = _MARGIN * (math.sqrt(len(sample) * share * (1 - share)) + 1)
        first, last = math.floor(share * len(sample) - reach), math.ceil(share * len(sample) + reach)
        kind = sample.dtype
        least, most = (-np.inf, np.inf) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
        self.low = sample[first] if first >= 0 else kind.type(least)
        self.high = sample[last] if last < len(sample) else kind.type(most)
        self.below = self.to_low = self.to_high = 0
        self.between = [sample[:0]]

    def add(self, chunk: np.ndarray) -> None:
        above, within = chunk > self.low, chunk <= self.high
        to_low, to_high = len(chunk) - int(np.count_nonzero(above)), int(np.count_nonzero(within))
        self.to_low += to_low
        self.to_high += to_high
        self.below += to_low and int(np.count_nonzero(chunk < self.low))
        if to_high > to_low:
            self.between.append(chunk[np.flatnonzero((chunk < self.high) & above)])

    def value(self, rank: int, voxels: np.ndarray) -> Any:
        if not self.below <= rank < self.to_high:
            return np.partition(voxels, rank, axis=None)[rank]
        if rank < self.to_low:
            return self.low
        between, place = np.concatenate(self.between), rank - self.to_low
        return np.partition(between, place)[place] if place < len(between) else self.high
