"""Crop a cached volume first and copy it second.

``CacheDataset`` protects its cache by copying a whole item for each read, and most chains go on to keep a small window
of it. MONAI's random crops write to nothing, so it is just as safe to copy what they return.
"""

from __future__ import annotations

import copy
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.transforms.valid_crop import RandValidCrop, RandValidCropd

_CROPS = {
    getattr(mt, name + suffix)
    for name in ("RandSpatialCrop", "RandSpatialCropSamples", "RandCropByPosNegLabel", "RandCropByLabelClasses")
    for suffix in ("", "d")
} | {RandValidCrop, RandValidCropd}


def copy_after_crop(chain: mt.Compose, first_uncached: int) -> mt.Compose | None:
    """``chain`` with a copy after its first uncached step, or None if that step is not known to be harmless."""
    steps, at = chain.transforms, first_uncached + 1
    if at > len(steps) or type(steps[at - 1]) not in _CROPS:
        return None
    if chain.lazy or getattr(steps[at - 1], "lazy", False):
        return None  # a lazy crop notes itself down on its input
    twin = copy.copy(chain)
    twin.transforms = (*steps[:at], copy_windows, *steps[at:])
    return twin


def copy_windows(item: Any) -> Any:
    """A deep copy, except that a view's copy leaves the rest of its storage behind."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    if type(item) is dict:
        return {key: copy_windows(value) for key, value in item.items()}
    if type(item) is list:
        return [copy_windows(part) for part in item]
    return copy.deepcopy(item)
