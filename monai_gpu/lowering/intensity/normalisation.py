"""Intensity transforms that use statistics of the image. The statistics never leave the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.ops import Code, Measured, Operand, Pointwise, Statistic, View, contiguous_strides
from monai_gpu.lowering.intensity.scaling import check_channels, fires, per_channel, scale
from monai_gpu.tracing.arguments import dtype_or_none, working_dtype
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume

_SLAB_VOXELS = 1 << 18


@lowers(mt.RandStdShiftIntensity, mt.RandStdShiftIntensityd, needs="_do_transform")
def rand_std_shift_intensity(t: Any, call: Call) -> None:
    inner, images = getattr(t, "shifter", t), call.images()
    dtypes = [working_dtype(inner.dtype, image.dtype) for image in images]
    if fires(t, inner, images):
        for image, dtype in zip(images, dtypes, strict=True):
            image.cast(dtype)
            shift = Measured(image.measure(inner.channel_wise, inner.nonzero), Statistic.STD, inner.factor)
            image.compute(Pointwise(Code.SCALE_NONZERO if inner.nonzero else Code.SCALE, d=shift))
    elif t is inner:
        images[0].cast(dtypes[0])


@lowers(mt.ScaleIntensity, mt.ScaleIntensityd)
def scale_intensity(t: Any, call: Call) -> None:
    s, images = getattr(t, "scaler", t), call.images()
    in_floats = isinstance(s.factor, float | np.floating) or all(image.dtype.is_floating_point for image in images)
    if s.minv is None and s.maxv is None and isinstance(s.factor, Real) and in_floats:
        for image in images:
            scale(image, 1 + float(s.factor), s.dtype)
        return
    if not (isinstance(s.minv, Real) and isinstance(s.maxv, Real)):
        raise Decline("it has neither both of minv and maxv nor a float factor")
    dtypes = [working_dtype(s.dtype, image.dtype) for image in images]
    for image, dtype in zip(images, dtypes, strict=True):
        image.cast(dtype)
        of = partial(Measured, image.measure(s.channel_wise))
        start = of(Statistic.FLAT_VALUE_OR_ONE, float(s.minv))  # MONAI multiplies a constant image by minv
        image.compute(
            Pointwise(Code.SCALE, of(Statistic.MIN), of(Statistic.RANGE_OR_ONE), float(s.maxv) - float(s.minv), start)
        )


@lowers(mt.RandScaleIntensityFixedMean, mt.RandScaleIntensityFixedMeand, needs="_do_transform")
def rand_scale_intensity_fixed_mean(t: Any, call: Call) -> None:
    inner, images = t.scaler if hasattr(t, "keys") else t, call.images()
    channel_wise = getattr(inner, "channel_wise", False)  # not in older versions of MONAI
    check_channels(images, channel_wise)
    dtypes = [dtype_or_none(inner.dtype) or image.dtype for image in images]
    for image in images:
        working_dtype(None, image.dtype)
    if not fires(t, inner, images):
        images[0].cast(dtypes[0] if t is inner else None)
        return
    for image, dtype in zip(images, dtypes, strict=True):
        if inner.fixed_mean or inner.preserve_range:
            of = partial(Measured, image.measure(channel_wise))
        centre: Operand = of(Statistic.MEAN) if inner.fixed_mean else 0.0
        image.compute(Pointwise(Code.SCALE, centre, 1.0, per_channel(inner.factor, image, 1.0), centre))
        if inner.preserve_range:
            image.compute(Pointwise(Code.CLAMP, of(Statistic.MIN), of(Statistic.MAX)))
        image.cast(dtype)


@lowers(mt.RandAdjustContrast, mt.RandAdjustContrastd, needs="_do_transform")
def rand_adjust_contrast(t: Any, call: Call) -> None:
    inner, images = getattr(t, "adjuster", t), call.images()
    how = inner.adjust_contrast
    for image in images:
        if image.dtype.is_floating_point or image.dtype is torch.bool or how.invert_image or how.retain_stats:
            working_dtype(None, image.dtype)
    if not fires(t, inner, images):
        return
    # Negating before and after, as invert_image does, is the same as measuring down from the maximum.
    sign, end = (-1.0, Statistic.MAX) if how.invert_image else (1.0, Statistic.MIN)
    for image in images:
        of = partial(Measured, image.measure())
        image.compute(
            Pointwise(Code.SCALE, of(end), of(Statistic.RANGE, sign, sign * 1e-7)),
            Pointwise(Code.POWER, inner.gamma_value),
            Pointwise(Code.SCALE, c=of(Statistic.RANGE, sign), d=of(end)),
        )
        if how.retain_stats:
            now = partial(Measured, image.measure())
            spread = now(Statistic.SAMPLE_STD, 1.0, 1e-8)
            image.compute(
                Pointwise(Code.SCALE, now(Statistic.MEAN), spread, of(Statistic.SAMPLE_STD), of(Statistic.MEAN))
            )


def _given(value: Any, image: Volume, channel_wise: bool) -> list[float] | None:
    """A subtrahend or divisor as one number, or one for each channel."""
    if value is None:
        return None
    values = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 1 else value
    if not channel_wise and isinstance(value, Real):
        return [float(value)]
    is_list = channel_wise and isinstance(values, Sequence) and len(values) == image.shape[0]
    if is_list and all(isinstance(one, Real) for one in values):
        return [float(one) for one in values]
    raise Decline("its subtrahend or divisor is neither a number nor, with channel_wise, one for each channel")


@lowers(mt.NormalizeIntensity, mt.NormalizeIntensityd)
def normalize_intensity(t: Any, call: Call) -> None:
    n, cases = getattr(t, "normalizer", t), []
    for image in call.images():
        cases.append((image, _given(n.subtrahend, image, n.channel_wise), _given(n.divisor, image, n.channel_wise)))
    header = call.header(n) if isinstance(n, mt.InvertibleTransform) else None  # it is not in older versions
    for image, subtrahend, divisor in cases:
        own, divisor = image.dtype, divisor and [value or 1.0 for value in divisor]
        image.cast(torch.float32)
        extra = {"sub": subtrahend or [], "div": divisor or [], "channel_wise": n.channel_wise, "nonzero": n.nonzero}
        if n.nonzero:
            extra["zeroed_idx"] = []
        if subtrahend is None or divisor is None or (header and n.nonzero):
            measure = image.measure(n.channel_wise, n.nonzero)
            measure.report = partial(_report, extra, subtrahend, divisor) if header else None
        a = Measured(measure, Statistic.MEAN) if subtrahend is None else _operand(subtrahend)
        b = Measured(measure, Statistic.STD_OR_ONE) if divisor is None else _operand(divisor)
        image.compute(Pointwise(Code.SCALE_NONZERO if n.nonzero else Code.SCALE, a, b))
        if n.channel_wise and own in (torch.float16, torch.bfloat16):
            image.cast(own)  # MONAI writes each channel back into the image
        image.cast(dtype_or_none(n.dtype) or own)
        push(image, record(header, image.size, extra))


def _operand(values: list[float]) -> Operand:
    return values if len(values) > 1 else values[0]


def _report(
    extra: dict[str, Any],
    subtrahend: list[float] | None,
    divisor: list[float] | None,
    result: torch.Tensor,
    source: torch.Tensor,
    window: View,
) -> None:
    """Fill in the lists of a normalisation's record, which its copies share."""
    extra["sub"][:] = subtrahend or result[:, Statistic.MEAN].float().unbind()
    extra["div"][:] = divisor or result[:, Statistic.STD_OR_ONE].float().unbind()
    if extra["nonzero"]:
        parts = source.split(1) if extra["channel_wise"] else [source]
        extra["zeroed_idx"][:] = map(partial(_zeroed, window), parts, extra["sub"])


def _zeroed(window: View, source: torch.Tensor, subtrahend: Any) -> torch.Tensor:
    """The voxels that normalisation turns into 0, which the inverse must tell from the background.

    On an accelerator none are listed, because their number could only be had by waiting for the device.
    """
    found = [np.empty(0, np.int64)]
    if source.device.type == "cpu" and subtrahend != 0:
        crop, turn = window.split()
        voxels, value = apply_view(source.detach(), crop).float().numpy(), np.float32(float(subtrahend))
        # Slabs are searched in the source's order, and the few matches are then numbered in the window's.
        first, strides = turn.scatter(contiguous_strides(turn.shape))
        height = max(1, _SLAB_VOXELS // math.prod(crop.shape[1:]))
        for channel, top in itertools.product(range(len(voxels)), range(0, crop.shape[0], height)):
            matches = voxels[channel, top : top + height] == value
            if matches.any():
                places = np.dot(strides, np.unravel_index(np.flatnonzero(matches), matches.shape))
                found.append(channel * math.prod(crop.shape) + first + top * strides[0] + places)
    return torch.from_numpy(np.sort(np.concatenate(found)))
