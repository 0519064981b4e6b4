"""Intensity transforms that follow the distribution of the voxels. Percentiles stay on the device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import rescale_array, soft_clip

from monai_gpu.backends.torch_backend import ranked_pairs
from monai_gpu.core.ops import Apply, Code, Dense, Field, Measured, Pointwise
from monai_gpu.core.rows import distinct, each
from monai_gpu.lowering.intensity.scaling import are_bounds, takes_pictures, wide_images
from monai_gpu.tracing.arguments import dtype_or_none, values_of, working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes

_MOST_FOR_TORCH = 1_000_000  # MONAI hands more voxels to NumPy, which rounds otherwise and takes integers too
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@cache
def _torch_ranks_in_float64() -> bool:
    """Some versions of torch's `quantile` round a rank to the dtype of the voxels."""
    return bool(torch.arange(-5, 996, dtype=torch.float32, device="cpu").quantile(0.005) != 0)


def percentiles(voxels: torch.Tensor, wanted: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    """MONAI's `percentile` of each of `wanted`, for `voxels` that may be stored narrower than their `dtype`."""
    last, in_torch = voxels.numel() - 1, voxels.numel() <= _MOST_FOR_TORCH
    real = np.float32 if in_torch and dtype is torch.float32 else np.float64
    product = np.float64 if _torch_ranks_in_float64() else real
    ranks = [float(product(real(one / 100)) * product(last)) for one in wanted]
    if voxels.dtype not in (*_INTEGERS, torch.float32, torch.float64):
        voxels = voxels.to(dtype)
    pairs = ranked_pairs(voxels, [(math.floor(rank), math.ceil(rank)) for rank in ranks]).to(dtype)
    found = []
    for (below, above), rank in zip(pairs, ranks, strict=True):
        if in_torch:
            found.append(below.lerp(above, rank % 1))
        else:
            start, share = (below, rank % 1) if rank % 1 < 0.5 else (above, rank % 1 - 1)
            found.append((start.double() + (above - below).double() * share).to(dtype))
    return torch.stack(found)


def _images(call: Call, channel_wise: bool, *numbers: Any) -> list[Volumes]:
    if not are_bounds(*numbers):
        raise Decline("its bounds are no numbers")
    images = call.images()
    for image in images:
        fewest = min(map(math.prod, distinct(image.size))) * (1 if channel_wise else image.channels[0])
        if image.dtype not in _INTEGERS or fewest <= _MOST_FOR_TORCH:
            working_dtype(None, image.dtype)
    return images


def _scaling(
    wanted: Sequence[float], dtype: torch.dtype, usual: Sequence[float], shift: float, voxels: torch.Tensor
) -> torch.Tensor:
    """The operands of a `SCALE` and a `CLAMP`. Where the percentiles are equal, MONAI only shifts."""
    low, high = percentiles(voxels, wanted, dtype)
    span = high - low
    if span.is_cpu and not span:
        warnings.warn("Divide by zero (a_min == a_max)", Warning, stacklevel=1)
    flat, span = span == 0, span.double()
    pairs = zip((1.0, shift, -math.inf, math.inf), usual, strict=True)
    others = [torch.full_like(span, number).masked_fill_(flat, otherwise) for otherwise, number in pairs]
    return torch.stack([low.double(), span.masked_fill(flat, 1), *others])


@lowers(mt.ScaleIntensityRangePercentiles, mt.ScaleIntensityRangePercentilesd)
@takes_pictures
def scale_intensity_range_percentiles(t: Any, call: Call) -> None:
    s = getattr(t, "scaler", t)
    images, low, high = _images(call, s.channel_wise, s.lower, s.upper, s.b_min, s.b_max), s.b_min, s.b_max
    if (s.relative and None in (low, high)) or (s.clip and low is None and high is None):
        raise Decline("it lacks b_min or b_max")
    if s.relative:
        low, high = ((s.b_max - s.b_min) * (one / 100.0) + s.b_min for one in (s.lower, s.upper))
    target = (1.0, 0.0) if low is None or high is None else (high - low, low)
    usual = tuple(map(float, (*target, -math.inf if low is None else low, math.inf if high is None else high)))
    for image in images:
        own, measure = image.dtype, image.measure(s.channel_wise)
        measure.function = partial(_scaling, (s.lower, s.upper), own, usual, float(low or 0))
        a, b, c, d, least, most = (Measured(measure, column) for column in range(6))
        if own in _INTEGERS and own.itemsize < 4:  # MONAI subtracts in the image's own dtype, which may wrap
            image.compute(Pointwise(Code.SCALE, a))
            image.cast(own)
            image.compute(Pointwise(Code.SCALE, 0.0, b, c, d))
        else:
            image.compute(Pointwise(Code.SCALE, a, b, c, d))
        if s.clip:
            image.compute(Pointwise(Code.CLAMP, least, most))
        image.cast(dtype_or_none(s.dtype) or own)


@lowers(mt.ClipIntensityPercentiles, mt.ClipIntensityPercentilesd)
@declines(
    "it returns the clipping values, which would wait for the device", lambda s: s.return_clipping_values, of="scaler"
)
@takes_pictures
def clip_intensity_percentiles(t: Any, call: Call) -> None:
    s = getattr(t, "scaler", t)
    wanted = 0 if s.lower is None else s.lower, 100 if s.upper is None else s.upper
    for image in _images(call, s.channel_wise, *wanted):
        if s.sharpness_factor is not None:
            image.apply(Apply(partial(_clip_softly, s, wanted), image.shape, image.dtype))
            continue
        own, measure = image.dtype, image.measure(s.channel_wise)
        measure.function = partial(percentiles, wanted=wanted, dtype=own)
        image.make_exact()
        image.compute(Pointwise(Code.CLAMP, Measured(measure, 0), Measured(measure, 1)))
        image.cast(own)


def _clip_softly(s: mt.ClipIntensityPercentiles, wanted: Sequence[float], image: torch.Tensor) -> torch.Tensor:
    parts: list[Any] = []
    for part in image.split(1) if s.channel_wise else [image]:
        low, high = percentiles(part, wanted, part.dtype)
        bounds = None if s.lower is None else low, None if s.upper is None else high
        parts.append(soft_clip(part, s.sharpness_factor or 1, *bounds, s.dtype))
    return torch.cat(parts).to(image.dtype)


@lowers(mt.HistogramNormalize, mt.HistogramNormalized)
@declines("it has a mask", lambda t: values_of(t, "mask") or values_of(t, "mask_key"))
@declines("it has only one bin", lambda s: s.num_bins < 2, of="transform")
def histogram_normalize(t: Any, call: Call) -> None:
    s = getattr(t, "transform", t)
    for image in wide_images(call, integers=False):
        rows = call.voxels(image, "its histogram is made, which waits for the device")
        heights, starts, stops = map(np.array, zip(*each(_equalising, s, rows), strict=True))
        knots = Dense((heights.size,), torch.from_numpy(heights.ravel()))
        curve = Field(knots, np.arange(call.count) * s.num_bins, (0,) * image.ndim)
        image.compute(
            Pointwise(Code.CLAMP, starts, stops),
            Pointwise(Code.CURVE, starts, stops - starts, s.num_bins - 1.0, field=curve),
        )
        image.cast(dtype_or_none(s.dtype))


def _equalising(s: mt.HistogramNormalize, image: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The result at the centre of each bin, and where the first and the last of those are."""
    counts, edges = np.histogram(image.numpy(force=True).ravel("K"), s.num_bins)
    centres = ((edges[:-1] + edges[1:]) / 2).astype(float)
    return np.asarray(rescale_array(counts.cumsum(), s.min, s.max), np.float32), centres[:1], centres[-1:]
