"""The values that some ranks have among an image's voxels, without sorting them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_SORTED = 1 << 15  # so few voxels are sorted after all
_SAMPLED = 1 << 16
_CHUNK = 1 << 16  # voxels; their masks stay in the cache
_CONTIGUOUS: Any = [["readonly", "contig"]]
_MARGIN = 5.0  # standard deviations of a rank in the sample


def ranked_pairs(voxels: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """The sorted voxels at each pair of equal or neighbouring ranks. One NaN makes all NaN. No device is waited for."""
    if voxels.is_cpu and not voxels.requires_grad:
        return torch.from_numpy(_on_host(voxels.numpy(force=True), pairs))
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


def _on_host(voxels: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    if voxels.dtype.kind == "f" and np.isnan(voxels.max()):
        return np.full((len(pairs), 2), np.nan, voxels.dtype)
    if voxels.size <= _SORTED:
        return np.sort(voxels, axis=None)[np.array(pairs)]
    places = np.random.default_rng(0).integers(voxels.size, size=min(_SAMPLED, voxels.size // 16))
    sample = np.sort(voxels[np.unravel_index(places, voxels.shape)])
    return np.array([_by_sample(voxels, sample, pair) for pair in pairs], voxels.dtype)


def _by_sample(voxels: np.ndarray, sample: np.ndarray, pair: tuple[int, int]) -> np.ndarray:
    """A sorted `sample` gives two values that almost surely enclose the pair, and one read lists the few between them.

    Voxels that equal either are only counted, as half of a scan may be air.
    """
    share = pair[0] / voxels.size
    reach = _MARGIN * (math.sqrt(len(sample) * share * (1 - share)) + 1)
    first, last = math.floor(share * len(sample) - reach), math.ceil(share * len(sample) + reach)
    low, high = sample[first] if first >= 0 else voxels.min(), sample[last] if last < len(sample) else voxels.max()
    below = to_low = to_high = np.intp(0)
    parts = [sample[:0]]
    for chunk in np.nditer(voxels, ["external_loop", "buffered"], _CONTIGUOUS, buffersize=_CHUNK):
        above = chunk > low
        lows, highs = len(chunk) - np.count_nonzero(above), np.count_nonzero(chunk <= high)
        below, to_low, to_high = below + (lows and np.count_nonzero(chunk < low)), to_low + lows, to_high + highs
        if highs > lows:
            parts.append(chunk[np.flatnonzero((chunk < high) & above)])
    if pair[0] < below or pair[1] >= to_high:
        return np.partition(voxels, pair, axis=None)[list(pair)]
    known = np.concatenate([[low], np.sort(np.concatenate(parts)), [high]])
    return known.take(np.array(pair) - to_low + 1, mode="clip")
