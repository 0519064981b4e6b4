"""Intensity transforms that replace some voxels."""

from __future__ import annotations

import math
from functools import partial
from numbers import Integral, Real
from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor
from monai.transforms.utils import is_positive

from monai_gpu.core.ops import Apply, Code, Pointwise
from monai_gpu.core.rows import Each, distinct, each
from monai_gpu.lowering.intensity.scaling import takes_pictures
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import value_range


def as_value_of(dtype: torch.dtype, number: Any) -> float:
    """What torch makes of `number` in a tensor of `dtype`. Declines one that it would wrap or refuse."""
    if not isinstance(number, Real):
        raise Decline(f"{number!r} is no number")
    if not dtype.is_floating_point and dtype is not torch.bool:
        low, high = value_range(dtype)
        if not max(low, -(2**53)) <= float(number) <= min(high, 2**53):
            raise Decline(f"{number} does not fit {dtype}")
    return float(torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype))


def as_compared_with(dtype: torch.dtype, number: Any) -> float:
    """`number` as torch rounds it for a comparison with voxels of `dtype`."""
    if dtype.is_floating_point or (isinstance(number, Integral) and dtype is not torch.bool):
        return as_value_of(dtype, number)
    return as_value_of(torch.float32, number)


@lowers(mt.ThresholdIntensity, mt.ThresholdIntensityd)
@takes_pictures
def threshold_intensity(t: Any, call: Call) -> None:
    s, images = getattr(t, "filter", t), call.images()
    numbers = [(as_compared_with(image.dtype, s.threshold), as_value_of(image.dtype, s.cval)) for image in images]
    if math.isnan(s.threshold):
        raise Decline("its threshold is NaN")
    for image, (threshold, fill) in zip(images, numbers, strict=True):
        own, bounds = image.make_exact(), (-math.inf, threshold) if s.above else (threshold, math.inf)
        image.compute(Pointwise(Code.REPLACE, *bounds, 1.0, fill))
        image.cast(own)


@lowers(mt.SignalFillEmpty, mt.SignalFillEmptyd)
def signal_fill_empty(t: Any, call: Call) -> None:
    replacement, images = getattr(t, "signal_fill_empty", t).replacement, call.images()
    if not (call.context.follows and isinstance(replacement, Real)):
        raise Decline("it makes MetaTensors where none are tracked, or its replacement is no number")
    for image in images:
        if image.dtype.is_floating_point:
            largest = torch.finfo(image.dtype).max
            fill = Pointwise(Code.REPLACE, math.inf, -math.inf, 1.0, as_value_of(image.dtype, replacement))
            image.compute(Pointwise(Code.CLAMP, -largest, largest), fill)


@lowers(mt.MaskIntensity, mt.MaskIntensityd)
def mask_intensity(t: Any, call: Call) -> None:
    s, images, key = getattr(t, "converter", t), call.images(), getattr(t, "mask_key", None)
    mask = trace(Each([s.mask_data] * call.count)) if key is None else call.get(key)
    if type(mask) is not Volumes:
        raise Decline("its mask is no array")
    require_even(mask)
    if any(mask.size != image.size or mask.channels not in ((1,), image.channels) for image in images):
        raise Decline("its mask has another shape than the image")
    if s.select_fn is not is_positive and any(one.type != "cpu" for image in images for one in distinct(image.device)):
        raise Decline("its select_fn is the user's own, and may not work on the device")
    for image in images:
        voxels = call.voxels(mask, "it is a mask")
        select = partial(_masking, s.select_fn, image.dtype, image.device, image.metadata is not None)
        functions = select(voxels[0]) if key is None and s.select_fn is is_positive else each(select, voxels)
        image.apply(Apply(functions, image.shape, image.dtype))


def _masking(select: Any, dtype: torch.dtype, device: torch.device, tracked: bool, mask: torch.Tensor) -> Any:
    if select is is_positive:
        chosen = mask.to(dtype) > 0
    else:
        mask = mask.to(device, dtype, copy=True)
        chosen = torch.as_tensor(select(MetaTensor(mask) if tracked else mask)).as_subclass(torch.Tensor)
    return partial(_multiply, transfer.upload([chosen], device)[0])


def _multiply(mask: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    return (image * mask).to(image.dtype)
