"""Crops around voxels that a map of weights picks. MONAI picks them on the host, where its sums round as it expects."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.core.rows import Each, each
from monai_gpu.lowering.croppad.crops import check_fits
from monai_gpu.lowering.croppad.label_crops import cut_around
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes


def _centres(cropper: mt.RandWeightedCrop, weights: Any) -> list[Any]:
    # MONAI shifts negative weights in place, where its window of them is one piece of memory.
    first = weights[:1].detach().to("cpu", copy=True) if isinstance(weights, torch.Tensor) else weights[:1].copy()
    cropper.randomize(first)
    return cropper.centers


@lowers(mt.RandWeightedCrop, mt.RandWeightedCropd)
def rand_weighted_crop(t: Any, call: Call) -> None:
    cropper = getattr(t, "cropper", t)
    weights = trace(Each([t.weight_map] * call.count)) if call.keys is None else call.get(t.w_key)
    if type(weights) is not Volumes or not weights.channels or cropper.num_samples < 1:
        raise Decline("it has no map of weights, or cuts no patch")
    arrays, images = weights.arrays, call.images(any_dtypes=True)
    check_fits(images, weights.size)
    if call.keys is None and images[0].size != weights.size:
        raise Decline("its weights are of another size than the image")
    rows = Each(arrays or call.voxels(weights, "a crop reads it, which waits for the device"))
    cut_around(each(_centres, cropper, rows), cropper, call)
