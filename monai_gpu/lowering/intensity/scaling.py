"""Intensity transforms that need no statistics of the image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Code, Filter, Operand, Pointwise, Shape, Stream, contiguous_strides
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import dtype_or_none, working_dtype
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


def fires(t: Any, inner: Any, images: Sequence[Volume], draw: Callable[[], None] | None = None) -> bool:
    """Draw as an array transform does (`t` is `inner`), or as a dictionary one with its own gate before `inner`."""
    if t is not inner:
        t.randomize(None)
        if not t._do_transform:
            return False
    if draw:
        draw()
    else:
        inner.randomize(images[0])
    return bool(inner._do_transform)


def check_channels(images: Sequence[Volume], channel_wise: bool) -> None:
    if channel_wise and any(image.shape[0] > images[0].shape[0] for image in images):
        raise Decline("a later key has more channels than the first")


def per_channel(drawn: Any, image: Volume, offset: float = 0.0) -> float | list[float]:
    """A number, or one for each of the image's channels."""
    if isinstance(drawn, list | np.ndarray):
        return [offset + float(value) for value in drawn[: image.shape[0]]]
    return offset + drawn


def _check_shift(t: Any, images: Sequence[Volume], whole: bool) -> None:
    if any(key is not None for key in getattr(t, "factor_key", ())):
        raise Decline("factor_key is not fused")
    if any(image.dtype is torch.bool or (whole and image.dtype in (torch.int32, torch.int64)) for image in images):
        raise Decline("MONAI would add in integer arithmetic")


def _shift(image: Volume, offset: Operand, safe: bool) -> None:
    dtype = image.dtype
    if dtype in (torch.float16, torch.bfloat16):  # torch rounds the offset before it adds
        offset = torch.tensor(offset, dtype=dtype, device="cpu").tolist()
    image.compute(Pointwise(Code.SCALE, d=offset))
    if safe and (dtype.is_floating_point or not isinstance(offset, int)):  # an integer sum has wrapped by then
        bounds = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        image.compute(Pointwise(Code.CLAMP, float(bounds.min), float(bounds.max)))
    image.cast(dtype)


@lowers(mt.ShiftIntensity, mt.ShiftIntensityd)
def shift_intensity(t: Any, call: Call) -> None:
    shifter, images = getattr(t, "shifter", t), call.images()
    if not isinstance(shifter.offset, Real):
        raise Decline("its offset is no number")
    offset = int(shifter.offset) if isinstance(shifter.offset, int | np.integer) else float(shifter.offset)
    _check_shift(t, images, isinstance(offset, int))
    for image in images:
        _shift(image, offset, shifter.safe)


@lowers(mt.RandShiftIntensity, needs="_do_transform _offset _shifter")
@lowers(mt.RandShiftIntensityd, needs="_do_transform shifter._offset shifter._shifter")
def rand_shift_intensity(t: Any, call: Call) -> None:
    inner, images = getattr(t, "shifter", t), call.images()
    _check_shift(t, images, False)
    check_channels(images, inner.channel_wise)
    if fires(t, inner, images):
        for image in images:
            _shift(image, per_channel(inner._offset, image), inner._shifter.safe)


def scale(image: Volume, factor: Operand, dtype: Any) -> None:
    result = dtype_or_none(dtype) or image.dtype
    image.compute(Pointwise(Code.SCALE, c=factor))
    image.cast(result)


@lowers(mt.RandScaleIntensity, mt.RandScaleIntensityd, needs="_do_transform")
def rand_scale_intensity(t: Any, call: Call) -> None:
    inner, images = getattr(t, "scaler", t), call.images()
    check_channels(images, inner.channel_wise)
    if fires(t, inner, images):
        for image in images:
            scale(image, per_channel(inner.factor, image, 1.0), inner.dtype)
    elif t is inner:
        images[0].cast(dtype_or_none(t.dtype))


@lowers(mt.ScaleIntensityRange, mt.ScaleIntensityRanged)
def scale_intensity_range(t: Any, call: Call) -> None:
    s, images = getattr(t, "scaler", t), call.images()
    if not all(bound is None or isinstance(bound, Real) for bound in (s.a_min, s.a_max, s.b_min, s.b_max)):
        raise Decline("its bounds are no numbers")
    if s.a_max == s.a_min or (s.clip and s.b_min is None and s.b_max is None):
        raise Decline("its ranges are empty")
    for image in images:
        if image.dtype.is_floating_point or image.dtype is torch.bool:
            working_dtype(None, image.dtype)
    target = (1.0, 0.0) if s.b_min is None or s.b_max is None else (float(s.b_max - s.b_min), float(s.b_min))
    for image in images:
        own, start = image.dtype, float(s.a_min)
        if start and isinstance(s.a_min, int | np.integer) and not own.is_floating_point and own.itemsize < 4:
            _shift(image, -int(start), safe=False)  # MONAI subtracts in the image's own dtype, which may wrap
            start = 0.0
        image.compute(Pointwise(Code.SCALE, start, float(s.a_max - s.a_min), *target))
        if s.clip:
            low, high = -math.inf if s.b_min is None else s.b_min, math.inf if s.b_max is None else s.b_max
            image.compute(Pointwise(Code.CLAMP, float(low), float(high)))
        image.cast(dtype_or_none(s.dtype) or own)


def draw_stream(generator: np.random.RandomState, shape: Shape) -> Stream:
    """Fresh random numbers for an array of `shape`, from 62 drawn bits."""
    key, start = divmod(int(generator.randint(1 << 62, dtype=np.int64)), 1 << 30)
    return Stream(key, start << 32, contiguous_strides(shape))


@lowers(mt.RandGaussianNoise, mt.RandGaussianNoised, needs="_do_transform", dense=True)
def rand_gaussian_noise(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_gaussian_noise", t), call.images()
    if any(image.shape != images[0].shape for image in images):
        raise Decline("its keys differ in shape")
    if not (isinstance(inner.mean, Real) and isinstance(inner.std, Real) and float(inner.std) >= 0):
        raise Decline("its mean or std is no plain number")
    dtypes = [working_dtype(inner.dtype, image.dtype) for image in images]
    if fires(t, inner, images, lambda: mt.RandomizableTransform.randomize(inner, None)):
        std = inner.R.uniform(0, inner.std) if inner.sample_std else float(inner.std)
        noise = Pointwise(Code.NOISE, float(inner.mean), std, stream=draw_stream(inner.R, images[0].shape))
        for image, dtype in zip(images, dtypes, strict=True):  # one field for all keys, as in MONAI
            image.cast(dtype)
            image.compute(noise)


def smooth(image: Volume, sigmas: Sequence[float], approx: str) -> None:
    image.cast(torch.float32)
    image.resample(Filter(tuple(taps.gaussian(*axis, approx) for axis in zip(image.size, sigmas, strict=False))))


@lowers(mt.RandGaussianSmooth, mt.RandGaussianSmoothd, needs="_do_transform")
def rand_gaussian_smooth(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_smooth", t), call.images()
    if fires(t, inner, images):
        for image in images:
            smooth(image, (inner.x, inner.y, inner.z), inner.approx)
