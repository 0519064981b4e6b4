"""What scanners and reconstruction do to an image: bias, ringing, spikes, sharpening and Rician noise."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple_rep

from monai_gpu.core.ops import Apply, Code, Dense, Field, Measured, Operand, Pointwise, Statistic, arithmetic_dtype
from monai_gpu.core.rows import Each, Shape, Subset, each, listed
from monai_gpu.core.views import contiguous_strides
from monai_gpu.lowering.intensity.scaling import given_sigmas, smooth, wide_images
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import check_dtype, dtype_or_none, working_dtype
from monai_gpu.tracing.call import Call, check_ranks
from monai_gpu.tracing.registry import Decline, foresees, lowers
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.arrays import value_range
from monai_gpu.utils.caching import array_cache


@array_cache(256)
def _legendre(size: int, degree: int) -> np.ndarray:
    """A row for each Legendre polynomial up to `degree`, at `size` points from -1 to 1."""
    return np.polynomial.legendre.legvander(np.linspace(-1.0, 1.0, size), degree).T.astype(np.float32, order="C")


@array_cache(16)
def _terms(degree: int, rank: int) -> tuple[np.ndarray, ...]:
    """Where MONAI puts its coefficients in the series."""
    if rank == 2:
        return np.tril_indices(degree + 1)
    return tuple(np.array([term for term in itertools.product(range(degree + 1), repeat=3) if sum(term) <= degree]).T)


def _bias(size: Any, degree: int, drawn: Each) -> Pointwise:
    """The logarithm of the field is a series along each line, so only the coefficients of every line are stored."""
    parts = [part for pair in each(_series, size, degree, drawn) for part in pair]
    values = np.concatenate([part.ravel() for part in parts])
    dense, sizes = Dense(values.shape, torch.from_numpy(values)), listed(size, len(drawn))
    starts = np.cumsum([0, *(part.size for part in parts[:-1])])
    coefficients = Field(dense, starts[::2], np.array([(*contiguous_strides(one.shape), 0) for one in parts[::2]]))
    polynomials = Field(dense, starts[1::2], np.array([(one[-1], *[0] * (len(one) - 1), 1) for one in sizes]))
    return Pointwise(Code.GAIN, c=degree + 1.0, field=coefficients, factors=polynomials)


def _series(size: Shape, degree: int, drawn: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of every line of one row, and the polynomials along a line."""
    series = np.zeros((degree + 1,) * len(size), np.float32)
    series[_terms(degree, len(size))] = drawn
    lines = np.moveaxis(series, -1, 0) @ _legendre(size[-2], degree)
    return _legendre(size[0], degree).T @ lines if len(size) == 3 else lines, _legendre(size[-1], degree)


@lowers(mt.RandBiasField, needs="_do_transform _coeff")
@lowers(mt.RandBiasFieldd, needs="_do_transform rand_bias_field._coeff")
def rand_bias_field(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_bias_field", t), call.images()
    check_ranks(images)
    fired, drawn = draws.fire_each(
        t, inner, call.count, lambda size: inner.randomize(size) or inner._coeff, images[0].size
    )
    for image in only(images, fired):
        result = dtype_or_none(inner.dtype) or image.dtype
        image.cast(arithmetic_dtype(image.dtype))
        image.compute(_bias(image.size, inner.degree, drawn))
        image.cast(result)


def _truncate_spectrum(alpha: float, image: torch.Tensor) -> torch.Tensor:
    """MONAI's Gibbs ringing from half the spectrum.

    Its ball lies off the zero frequency along even axes, and it keeps only the real part of the result. That equals
    a mask which is the mean of the ball and its mirror image.
    """
    size, axes = image.shape[1:], tuple(range(1, image.ndim))
    radius = (1 - alpha) * max(size) * math.sqrt(2) / 2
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


@lowers(mt.GibbsNoise, mt.GibbsNoised)
@lowers(mt.RandGibbsNoise, mt.RandGibbsNoised, needs="_do_transform")
def gibbs_noise(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_gibbs_noise", t), wide_images(call)
    if isinstance(t, mt.Randomizable):
        fired, alphas = draws.fire_each(t, inner, call.count, lambda: inner.randomize(None) or inner.sampled_alpha)
    else:
        fired, alphas = draws.everyone(call.count), getattr(t, "transform", t).alpha
    for image in only(images, fired):
        image.cast(arithmetic_dtype(image.dtype))
        image.apply(Apply(each(partial, _truncate_spectrum, alphas), image.shape, image.dtype))


def _warn_if_flat(rows: np.ndarray, results: torch.Tensor, *_: Any) -> None:
    """MONAI's warning, where the statistics can be read without waiting for a device."""
    for line in results.tolist() if results.device.type == "cpu" else ():
        if (value := line[0][Statistic.MIN]) == line[0][Statistic.MAX]:
            warnings.warn(
                f"The image's intensity is a single value {value}. The original image is simply returned, no "
                "histogram shift is done.",
                stacklevel=1,
            )


@lowers(mt.RandHistogramShift, mt.RandHistogramShiftd, needs="_do_transform")
def rand_histogram_shift(t: Any, call: Call) -> None:
    inner, images = getattr(t, "shifter", t), wide_images(call)
    fired, curves = draws.fire_each(
        t, inner, call.count, lambda: inner.randomize() or getattr(inner, "floating_control_points", None)
    )
    if not fired:
        return
    heights, counts = torch.from_numpy(np.concatenate(curves).astype(np.float32)), np.array(list(map(len, curves)))
    knots = Dense(tuple(heights.shape), heights)
    for image in only(images, fired):
        own, measure = image.make_exact(), image.measure()
        measure.report, of = _warn_if_flat, partial(Measured, measure)
        low, curve = of(Statistic.MIN), Field(knots, counts.cumsum() - counts, (0,) * image.ndim)
        image.compute(
            Pointwise(Code.CURVE, low, of(Statistic.RANGE_OR_ONE), counts[:, None] - 1.0, field=curve),
            Pointwise(Code.SCALE, c=of(Statistic.RANGE), d=low),
        )
        if not own.is_floating_point:  # MONAI casts the control points to integers, and divides by their zero gaps
            image.compute(Pointwise(Code.ROUND))
            image.cast(own)


@lowers(mt.RandGaussianSharpen, mt.RandGaussianSharpend, needs="_do_transform")
def rand_gaussian_sharpen(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_sharpen", t), call.images()
    read = operator.attrgetter("x1", "y1", "z1", "x2", "y2", "z2", "a")
    fired, drawn = draws.fire_each(t, inner, call.count, lambda: inner.randomize() or read(inner))
    for image in only(images, fired):
        before, after, amounts = np.split(np.array(drawn), [3, 6], axis=1)
        _sharpen(image, before, after, amounts, inner.approx)


@lowers(mt.GaussianSharpen, mt.GaussianSharpend)
def gaussian_sharpen(t: Any, call: Call) -> None:
    s = getattr(t, "converter", t)
    for image in on_copies(call, call.images()):
        _sharpen(image, given_sigmas(s.sigma1, image), given_sigmas(s.sigma2, image), float(s.alpha), s.approx)


def _sharpen(image: Volumes, before: np.ndarray, after: np.ndarray, amounts: Any, approx: str) -> None:
    smooth(image, before, approx)
    blurred = Each(map(Dense, listed(image.shape, image.count)))
    image.apply(Apply(Each(dense.keep for dense in blurred), image.shape, image.dtype, free=True))
    smooth(image, after, approx)
    image.compute(Pointwise(Code.MIX, -amounts, 1 + amounts, field=Field.of(blurred)))


def _per_channel(value: Any, image: Volumes, channel_wise: bool) -> list[float]:
    values = [value]
    if channel_wise and (np.ndim(value) == 0 or len(value) == image.channels[0]):
        values = list(ensure_tuple_rep(value, image.channels[0]))
    if not all(isinstance(one, Real) for one in values):
        raise Decline("its mean or std is neither a number nor, with channel_wise, one for each channel")
    return [float(one) for one in values]


@lowers(mt.RandRicianNoise, mt.RandRicianNoised, needs="_do_transform", dense=True)
@foresees(check_dtype)
def rand_rician_noise(t: Any, call: Call) -> None:
    inner, cases = getattr(t, "rand_rician_noise", t), []
    for image in call.images():
        means, stds = (_per_channel(value, image, inner.channel_wise) for value in (inner.mean, inner.std))
        if min(stds) < 0:
            raise Decline("its std is negative")
        cases.append((image, working_dtype(inner.dtype, image.dtype), means, stds))
    outer = draws.everyone(call.count) if t is inner else draws.gate(t, call.count)

    def draw(stds: list[float]) -> tuple[list[float], int, int] | None:
        if not draws.open_gate(inner):
            return None
        stds = [inner.R.uniform(0, std) for std in stds] if inner.sample_std else stds
        return stds, draws.seed(inner.R), draws.seed(inner.R)

    rows = [[draw(stds) for *_, stds in cases] for _ in outer.rows]  # each key has noise of its own, as in MONAI
    for (whole, dtype, means, _), drawn in zip(cases, zip(*rows, strict=True), strict=False):
        whole.only(outer).cast(dtype)
        for image in only([whole], outer.within(Subset.of(np.array([row is not None for row in drawn])))):
            scales, *seeds = zip(*filter(None, drawn), strict=True)
            std: Operand = np.array(scales)
            if inner.relative:
                std = Measured(image.measure(inner.channel_wise), Statistic.SAMPLE_STD, np.array(scales))
            for code, own in zip((Code.NOISE, Code.QUADRATURE), seeds, strict=True):
                mean = means if inner.channel_wise else means[0]
                image.compute(Pointwise(code, mean, std, stream=draws.stream(own, image.shape)))


_DEFAULT_RANGE = 2.5 * 0.95, 2.5 * 1.1  # as factors of the spectrum's mean logarithm


def _ranges(inner: mt.RandKSpaceSpikeNoise, image: Volumes) -> Any:
    """Of the logarithm of each channel's spike."""
    given = _DEFAULT_RANGE if inner.intensity_range is None else inner.intensity_range
    ranges: Any = given if isinstance(given[0], Sequence) else [given] * image.channels[0]
    if len(ranges) != image.channels[0]:
        raise Decline("its intensity_range is not one for each channel")
    draws.ranges(*ranges)
    return ranges


@lowers(mt.RandKSpaceSpikeNoise, mt.RandKSpaceSpikeNoised, needs="_do_transform")
def rand_spike_noise(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_noise", t), wide_images(call)
    ranges = [_ranges(inner, image) for image in images]
    if t is not inner and inner.prob < 1:
        raise Decline("its keys have gates of their own")

    def draw(*shapes: Shape) -> list[Any]:
        spikes = []
        for shape, own in zip(shapes, ranges, strict=True):
            inner.sampled_locs, inner.sampled_k_intensity = [], []
            inner.randomize(np.broadcast_to(0, shape), own)
            spikes.append(list(zip(inner.sampled_locs, inner.sampled_k_intensity, strict=True)))
        return spikes

    fired, drawn = draws.fire_each(t, inner, call.count, draw, *(image.shape for image in images))
    for image, spikes in zip(only(images, fired), zip(*drawn, strict=True), strict=True):
        functions = each(partial, _add_spikes, Each(spikes), inner.intensity_range is None)
        own = image.dtype
        image.cast(arithmetic_dtype(own))
        image.apply(Apply(functions, image.shape, image.dtype))
        if not own.is_floating_point:  # each device casts a float outside the dtype's range in its own way
            low, high = value_range(own)
            image.compute(Pointwise(Code.CLAMP, float(low), float(np.nextafter(np.float32(high + 1), np.float32(0)))))
            image.cast(own)


def _add_spikes(spikes: list[tuple[Shape, float]], relative: bool, image: torch.Tensor) -> torch.Tensor:
    """Changing one frequency adds one wave to the image, so no inverse transform is needed."""
    channels = []
    for channel, ((_, *place), height) in zip(image, spikes, strict=True):
        spectrum = torch.fft.fftn(channel)
        frequency = tuple((index - length // 2) % length for index, length in zip(place, channel.shape, strict=True))
        old = spectrum[frequency]
        log = spectrum.abs().add_(1e-10).log_().mean() * height if relative else old.real.new_full((), height)
        wave = (torch.polar(log.exp(), old.angle()) - old) / channel.numel()
        for cycles, length in zip(frequency, channel.shape, strict=True):
            turns = (torch.arange(length, device=image.device) * cycles % length).to(image.dtype)
            wave = wave[..., None] * torch.exp(turns * (2j * math.pi / length))
        channels.append(channel + wave.real)
    return torch.stack(channels)
