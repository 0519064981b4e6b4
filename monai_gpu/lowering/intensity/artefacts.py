"""What scanners and reconstruction do to an image: bias, ringing, Rician noise, lost resolution and the like."""

from __future__ import annotations

import itertools
import math
from functools import cache, lru_cache, partial
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple_rep

from monai_gpu.core.ops import (
    Apply,
    Code,
    Dense,
    Field,
    Filter,
    Measured,
    Operand,
    Pointwise,
    Shape,
    Statistic,
    contiguous_strides,
)
from monai_gpu.core.planner import arithmetic_dtype
from monai_gpu.lowering.intensity.scaling import draw_stream, fires, smooth
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import LINEAR, dtype_or_none, resize_mode, working_dtype
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


def check_ranks(images: list[Volume]) -> None:
    if any(image.ndim != images[0].ndim for image in images):
        raise Decline("its keys differ in their number of axes")


@lru_cache(256)
def _legendre(size: int, degree: int) -> np.ndarray:
    """A row for each Legendre polynomial up to `degree`, at `size` points from -1 to 1."""
    return np.polynomial.legendre.legvander(np.linspace(-1.0, 1.0, size), degree).T.astype(np.float32, order="C")


@cache
def _terms(degree: int, rank: int) -> tuple[np.ndarray, ...]:
    """Where MONAI puts its coefficients in the series."""
    if rank == 2:
        return np.tril_indices(degree + 1)
    return tuple(np.array([term for term in itertools.product(range(degree + 1), repeat=3) if sum(term) <= degree]).T)


def _bias(size: Shape, degree: int, drawn: list[float]) -> Pointwise:
    """The logarithm of the field is a series along each row, so only the coefficients of every row are stored."""
    series = np.zeros((degree + 1,) * len(size), np.float32)
    series[_terms(degree, len(size))] = drawn
    rows = np.moveaxis(series, -1, 0) @ _legendre(size[-2], degree)
    if len(size) == 3:
        rows = _legendre(size[0], degree).T @ rows
    values = np.concatenate([rows.ravel(), _legendre(size[-1], degree).ravel()])
    dense = Dense(values.shape, torch.from_numpy(values))
    coefficients = Field(dense, 0, (*contiguous_strides(rows.shape), 0))
    polynomials = Field(dense, rows.size, (size[-1], *[0] * (len(size) - 1), 1))
    return Pointwise(Code.GAIN, c=degree + 1.0, field=coefficients, factors=polynomials)


@lowers(mt.RandBiasField, needs="_do_transform _coeff")
@lowers(mt.RandBiasFieldd, needs="_do_transform rand_bias_field._coeff")
def rand_bias_field(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_bias_field", t), call.images()
    check_ranks(images)
    if fires(t, inner, images, lambda: inner.randomize(images[0].size)):
        for image in images:
            result = dtype_or_none(inner.dtype) or image.dtype
            image.cast(arithmetic_dtype(image.dtype))
            image.compute(_bias(image.size, inner.degree, inner._coeff))
            image.cast(result)


def _truncate_spectrum(image: torch.Tensor, radius: float) -> torch.Tensor:
    """MONAI's Gibbs ringing from half the spectrum.

    Its ball lies off the zero frequency along even axes, and it keeps only the real part of the result. That equals
    a mask which is the mean of the ball and its mirror image.
    """
    size, axes = image.shape[1:], tuple(range(1, image.ndim))
    # Twice a distance is a whole number along each axis, so their squares add up without rounding.
    both = torch.zeros(2, dtype=torch.int32 if max(size) < 1 << 14 else torch.int64, device=image.device)
    for axis, length in enumerate(size, 1):
        frequencies = torch.arange(length // 2 + 1 if axis == len(size) else length, device=image.device)
        shifted = (torch.stack([frequencies, -frequencies]) + length // 2) % length
        squares = (2 * shifted - (length - 1)).square().to(both.dtype)
        both = both.unsqueeze(-1) + squares.view(2, *[1] * (axis - 1), -1)
    inside = (both <= math.floor(4 * radius**2)).view(torch.uint8)
    spectrum = torch.fft.rfftn(image, dim=axes)
    spectrum *= (inside[0] + inside[1]).to(image.dtype).mul_(0.5 / math.prod(size))
    return torch.fft.irfftn(spectrum, size, axes, norm="forward")


@lowers(mt.RandGibbsNoise, mt.RandGibbsNoised, needs="_do_transform")
def rand_gibbs_noise(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_gibbs_noise", t), call.images()
    for image in images:
        if image.dtype.is_floating_point:
            working_dtype(None, image.dtype)
    if fires(t, inner, images):
        for image in images:
            radius = (1 - inner.sampled_alpha) * max(image.size) * math.sqrt(2) / 2
            image.cast(arithmetic_dtype(image.dtype))
            image.apply(Apply(partial(_truncate_spectrum, radius=radius), image.shape, image.dtype))


@lowers(mt.RandHistogramShift, mt.RandHistogramShiftd, needs="_do_transform")
def rand_histogram_shift(t: Any, call: Call) -> None:
    inner, images = getattr(t, "shifter", t), call.images()
    for image in images:
        working_dtype(None, image.dtype)
    if not fires(t, inner, images):
        return
    heights = torch.from_numpy(inner.floating_control_points.astype(np.float32))
    knots = Dense(tuple(heights.shape), heights)
    for image in images:
        of = partial(Measured, image.measure())
        low, curve = of(Statistic.MIN), Field(knots, 0, (0,) * image.ndim)
        image.compute(
            Pointwise(Code.CURVE, low, of(Statistic.RANGE_OR_ONE), len(heights) - 1.0, field=curve),
            Pointwise(Code.SCALE, c=of(Statistic.RANGE), d=low),
        )


@lowers(mt.RandGaussianSharpen, mt.RandGaussianSharpend, needs="_do_transform")
def rand_gaussian_sharpen(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_sharpen", t), call.images()
    if fires(t, inner, images):
        for image in images:
            smooth(image, (inner.x1, inner.y1, inner.z1), inner.approx)
            blurred = Dense(image.shape)
            image.apply(Apply(blurred.keep, image.shape, image.dtype, free=True))
            smooth(image, (inner.x2, inner.y2, inner.z2), inner.approx)
            image.compute(Pointwise(Code.MIX, -inner.a, 1 + inner.a, field=Field.of(blurred)))


def _per_channel(value: Any, image: Volume, channel_wise: bool) -> list[float]:
    values = [value]
    if channel_wise and (np.ndim(value) == 0 or len(value) == image.shape[0]):
        values = list(ensure_tuple_rep(value, image.shape[0]))
    if not all(isinstance(one, Real) for one in values):
        raise Decline("its mean or std is neither a number nor, with channel_wise, one for each channel")
    return [float(one) for one in values]


@lowers(mt.RandRicianNoise, mt.RandRicianNoised, needs="_do_transform", dense=True)
def rand_rician_noise(t: Any, call: Call) -> None:
    inner, cases = getattr(t, "rand_rician_noise", t), []
    for image in call.images():
        means, stds = (_per_channel(value, image, inner.channel_wise) for value in (inner.mean, inner.std))
        if min(stds) < 0:
            raise Decline("its std is negative")
        cases.append((image, working_dtype(inner.dtype, image.dtype), means, stds))
    if t is not inner:
        t.randomize(None)
        if not t._do_transform:
            return
    for image, dtype, means, stds in cases:  # each key has noise of its own, as in MONAI
        image.cast(dtype)
        mt.RandomizableTransform.randomize(inner, None)
        if not inner._do_transform:
            continue
        if inner.sample_std:
            stds = [inner.R.uniform(0, std) for std in stds]
        mean, scale = (values if inner.channel_wise else values[0] for values in (means, stds))
        std: Operand = scale
        if inner.relative:
            std = Measured(image.measure(inner.channel_wise), Statistic.SAMPLE_STD, scale)
        for code in (Code.NOISE, Code.QUADRATURE):
            image.compute(Pointwise(code, mean, std, stream=draw_stream(inner.R, image.shape)))


@cache
def _monai_aligns_downsampling() -> bool:
    """Older versions give `align_corners` to the upsampling alone."""
    step = mt.RandSimulateLowResolution(1.0, "bilinear", "bilinear", (0.5, 0.5), align_corners=True)
    return bool(step(torch.arange(4.0, device="cpu").expand(1, 4, 4))[0, 0, 0] == 0)


def _resolution_mode(mode: Any, align_corners: Any, rank: int) -> tuple[str, bool]:
    aligned = bool(align_corners) and mode in (*LINEAR, "bicubic")
    return resize_mode(mode, None, rank), aligned


def _resizing(size: Shape, shape: Shape, mode: str, aligned: bool) -> Filter:
    # It has no `as_warp`: merged with its inverse it would lose nothing.
    axes = enumerate(zip(size, shape, strict=True))
    return Filter(
        tuple(taps.resizing(*pair, mode, aligned, taps.resizing_context(shape, axis, mode)) for axis, pair in axes)
    )


@lowers(mt.RandSimulateLowResolution, mt.RandSimulateLowResolutiond, needs="_do_transform")
def rand_simulate_low_resolution(t: Any, call: Call) -> None:
    inner, cases = getattr(t, "sim_lowres_tfm", t), []
    for image in call.images():
        if any(length > 1 and length * min(inner.zoom_range) <= 0.5 for length in image.size):
            raise Decline(f"its zoom_range could leave nothing of an image of size {image.size}")
        rank, aligned = image.ndim - 1, inner.align_corners
        down = _resolution_mode(inner.downsample_mode, aligned and _monai_aligns_downsampling(), rank)
        cases.append((image, down, _resolution_mode(inner.upsample_mode, aligned, rank)))
    if t is not inner:
        t.randomize(None)
    for image, down, up in cases:  # each key has a zoom of its own, as in MONAI
        if t is inner or t._do_transform:
            inner.randomize()
        if t is not inner or t._do_transform:
            image.cast(torch.float32)
        if t._do_transform and inner._do_transform:
            size, low = image.size, tuple(max(1, round(length * inner.zoom_factor)) for length in image.size)
            image.resample(_resizing(size, low, *down))
            image.resample(_resizing(low, size, *up))
