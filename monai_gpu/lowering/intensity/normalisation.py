"""Intensity transforms that use statistics of the image. The statistics never leave the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.ops import Code, Measured, Operand, Pointwise, Statistic
from monai_gpu.core.rows import each
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.lowering.intensity.scaling import draw_factors, scale, takes_pictures, wide_images
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import check_dtype, dtype_or_none, values_of, working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Later, push, record
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers, undoes
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.caching import LazyList


@lowers(mt.StdShiftIntensity, mt.StdShiftIntensityd)
@lowers(mt.RandStdShiftIntensity, mt.RandStdShiftIntensityd, needs="_do_transform")
@foresees(check_dtype)
def std_shift_intensity(t: Any, call: Call) -> None:
    s, images = getattr(t, "shifter", t), call.images()
    dtypes = [working_dtype(s.dtype, image.dtype) for image in images]
    factors: Any
    if isinstance(t, mt.Randomizable):
        fired, factors = draws.fire(t, s, call.count, draws.ranges(s.factors))
        draws.keep_last(s, "factor", factors)
    else:
        fired, factors = draws.everyone(call.count), float(s.factor)
    for image, dtype in zip(only(images, fired), dtypes, strict=False):
        image.cast(dtype)
        shift = Measured(image.measure(s.channel_wise, s.nonzero), Statistic.STD, factors)
        image.compute(Pointwise(Code.SCALE_NONZERO if s.nonzero else Code.SCALE, d=shift))
    if t is s:
        images[0].cast(dtypes[0])


def _check_dtype_of_range(t: Any) -> None:
    if values_of(t, "minv"):  # scaling by a factor is fused for any dtype
        check_dtype(t)


@lowers(mt.ScaleIntensity, mt.ScaleIntensityd)
@foresees(_check_dtype_of_range)
@takes_pictures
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


@lowers(mt.ScaleIntensityFixedMean)
@lowers(mt.RandScaleIntensityFixedMean, mt.RandScaleIntensityFixedMeand, needs="_do_transform")
def scale_intensity_fixed_mean(t: Any, call: Call) -> None:
    s, images = t if call.keys is None else t.scaler, wide_images(call, integers=False)
    dtypes = [dtype_or_none(s.dtype) or image.dtype for image in images]
    if isinstance(t, mt.Randomizable):
        fired, factors = draw_factors(t, s, call, images, s.factors, "factor")
    else:
        fired, factors = draws.everyone(call.count), np.full((call.count, 1), float(s.factor))
    for image, dtype in zip(only(images, fired), dtypes, strict=False):
        if s.fixed_mean or s.preserve_range:
            of = partial(Measured, image.measure(getattr(s, "channel_wise", False)))  # not in older versions of MONAI
        centre: Operand = of(Statistic.MEAN) if s.fixed_mean else 0.0
        image.compute(Pointwise(Code.SCALE, centre, 1.0, 1 + factors[:, : image.channels[0]], centre))
        if s.preserve_range:
            image.compute(Pointwise(Code.CLAMP, of(Statistic.MIN), of(Statistic.MAX)))
        image.cast(dtype)
    if t is s:
        images[0].cast(dtypes[0])


@lowers(mt.AdjustContrast, mt.AdjustContrastd)
@lowers(mt.RandAdjustContrast, mt.RandAdjustContrastd, needs="_do_transform")
@takes_pictures
def adjust_contrast(t: Any, call: Call) -> None:
    inner = getattr(t, "adjuster", t)
    how = getattr(inner, "adjust_contrast", inner)
    images = wide_images(call, integers=not (how.invert_image or how.retain_stats))
    gammas: Operand
    if isinstance(t, mt.Randomizable):
        fired, gammas = draw_factors(t, inner, call, images, inner.gamma, "gamma_value")
    else:
        fired, gammas = draws.everyone(call.count), float(how.gamma)
    # Negating before and after, as invert_image does, is the same as measuring down from the maximum.
    sign, end = (-1.0, Statistic.MAX) if how.invert_image else (1.0, Statistic.MIN)
    for image in only(images, fired):
        of = partial(Measured, image.measure())
        image.compute(
            Pointwise(Code.SCALE, of(end), of(Statistic.RANGE, sign, sign * 1e-7)),
            Pointwise(Code.POWER, gammas),
            Pointwise(Code.SCALE, c=of(Statistic.RANGE, sign), d=of(end)),
        )
        if how.retain_stats:
            now = partial(Measured, image.measure())
            mean, spread = now(Statistic.MEAN), now(Statistic.SAMPLE_STD, 1.0, 1e-8)
            image.compute(Pointwise(Code.SCALE, mean, spread, of(Statistic.SAMPLE_STD), of(Statistic.MEAN)))


def _given(value: Any, image: Volumes, n: mt.NormalizeIntensity) -> list[float] | None:
    """A subtrahend or divisor as one number, or one for each channel."""
    if value is None:
        return None
    values = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 1 else value
    if not n.channel_wise and isinstance(value, Real):
        return [float(value)]
    is_plain = type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu and not value.requires_grad)
    shapes = [(), (1,)] if image.channels == (1,) else [(), (1,), (*image.channels, *[1] * image.rank)]
    if not (n.channel_wise or n.nonzero) and is_plain and value.shape in shapes:  # it broadcasts over the image
        return [float(one) for one in value.reshape(-1).tolist()]
    is_list = n.channel_wise and isinstance(values, Sequence) and len(values) == image.channels[0]
    if is_list and all(isinstance(one, Real) for one in values):
        return [float(one) for one in values]
    raise Decline("its subtrahend or divisor is neither a number nor one for each channel")


def _varies_in_space(n: mt.NormalizeIntensity) -> bool:
    arrays = [one for one in (n.subtrahend, n.divisor) if isinstance(one, np.ndarray | torch.Tensor)]
    return any(math.prod(one.shape[1:]) > 1 for one in arrays)


@lowers(mt.NormalizeIntensity, mt.NormalizeIntensityd)
@declines("its subtrahend or divisor has a value for each voxel", _varies_in_space, of="normalizer")
@takes_pictures
def normalize_intensity(t: Any, call: Call) -> None:
    n = getattr(t, "normalizer", t)
    cases = [(image, _given(n.subtrahend, image, n), _given(n.divisor, image, n)) for image in call.images()]
    header = call.header(n) if isinstance(n, mt.InvertibleTransform) else None  # it is not in older versions
    for image, subtrahend, divisor in cases:
        own, divisor = image.dtype, divisor and [value or 1.0 for value in divisor]
        image.cast(torch.float32)
        report = _Report(subtrahend, divisor, n)
        if subtrahend is None or divisor is None or (header and n.nonzero):
            measure = image.measure(n.channel_wise, n.nonzero)
            measure.report = partial(report.note, call.context.in_metadata) if header else None
        a = Measured(measure, Statistic.MEAN) if subtrahend is None else _operand(subtrahend)
        b = Measured(measure, Statistic.STD_OR_ONE) if divisor is None else _operand(divisor)
        image.compute(Pointwise(Code.SCALE_NONZERO if n.nonzero else Code.SCALE, a, b))
        if n.channel_wise and own in (torch.float16, torch.bfloat16):
            image.cast(own)  # MONAI writes each channel back into the image
        image.cast(dtype_or_none(n.dtype) or own)
        push(image, record(header, image.size, Later(report.extra, np.arange(call.count))))


def _operand(values: list[float]) -> Operand:
    return values if len(values) > 1 else values[0]


class _Report:
    """What a normalisation's records hold for its inverse. The statistics arrive when its ops run."""

    def __init__(self, subtrahend: Any, divisor: Any, n: mt.NormalizeIntensity) -> None:
        self._subtrahend, self._divisor = subtrahend, divisor
        self._channel_wise, self._nonzero = n.channel_wise, n.nonzero
        given = {} if n.channel_wise else {"sub": n.subtrahend, "div": n.divisor}
        self._shapes = {name: one.shape for name, one in given.items() if isinstance(one, np.ndarray | torch.Tensor)}
        self._results: dict[int, tuple[torch.Tensor, int]] = {}
        self._zeroed: dict[int, list[torch.Tensor]] = {}

    def note(
        self, on_device: list[Any], rows: np.ndarray, results: torch.Tensor, source: Tensors, window: View
    ) -> None:
        on_device.append(results)
        for place, row in enumerate(rows.tolist()):
            self._results[row] = results, place
            if not self._nonzero or source.device.type == "meta":
                continue
            parts = source.tensor(place).split(1) if self._channel_wise else [source.tensor(place)]
            subtrahends = self._subtrahend or self._column(row, Statistic.MEAN)
            crop, turn = window.for_rows(place).split()
            marks = [_equals(apply_view(part, crop), one) for part, one in zip(parts, subtrahends, strict=True)]
            listing = partial(_zeroed, turn, marks, subtrahends)
            if source.device.type == "cpu":
                self._zeroed[row] = listing()
            else:  # listing them would wait for the device, so they stay marks until the record is read
                on_device += marks
                self._zeroed[row] = LazyList.of(listing)

    def _column(self, row: int, statistic: Statistic) -> list[Any]:
        results, place = self._results[row]
        column = results[place, :, statistic].float()
        return column.tolist() if column.is_cpu else list(column.unbind())

    def extra(self, row: int) -> dict[str, Any]:
        sub = list(self._subtrahend or self._column(row, Statistic.MEAN))
        div = list(self._divisor or self._column(row, Statistic.STD_OR_ONE))
        extra = {"sub": sub, "div": div, "channel_wise": self._channel_wise, "nonzero": self._nonzero}
        for name, shape in self._shapes.items():
            extra[name] = [torch.tensor(extra[name], dtype=torch.float32, device="cpu").view(shape)]
        if self._nonzero:
            unknown = [torch.from_numpy(np.empty(0, np.int64)) for _ in sub]  # the meta device holds no voxels
            extra["zeroed_idx"] = self._zeroed.get(row, unknown)
        return extra


def _equals(voxels: torch.Tensor, value: Any) -> torch.Tensor:
    if voxels.is_cpu:  # where NumPy compares several times as fast
        return torch.from_numpy(voxels.float().numpy(force=True) == np.float32(value))
    return voxels.float() == value


def _zeroed(turn: View, marks: list[torch.Tensor], subtrahends: list[Any]) -> list[torch.Tensor]:
    """The voxels that normalisation turns into 0, which the inverse must tell from the background."""
    found = []
    for mark, subtrahend in zip(map(torch.Tensor.cpu, marks), subtrahends, strict=True):
        turned = apply_view(mark, turn).numpy() if subtrahend and mark.numpy().any() else ()
        found.append(torch.from_numpy(np.flatnonzero(turned)))
    return found


def _recorded_numbers(recorded: list[Any], count: int, image: Volumes) -> list[float]:
    """The first `count` numbers of a normalisation's record, or its one array with a number for each channel."""
    if len(recorded) == 1 and getattr(recorded[0], "shape", ()) == (*image.channels, *[1] * image.rank):
        return [float(one) for one in recorded[0]]
    if len(recorded) < count or any(np.prod(np.shape(one)) != 1 for one in recorded):
        raise Decline("its record has other numbers than one for each channel")
    return [float(recorded[channel]) for channel in range(count)]


@undoes(mt.NormalizeIntensity)
def undo_normalize_intensity(t: Any, recorded: Recorded) -> None:
    """`Invert(d)` marks the record as neutral for a prediction that holds no intensities."""
    for changed in recorded.where("neutral" not in one.get("extra_info", ()) for one in recorded.records):
        for part, channel_wise, nonzero in changed.by("channel_wise", "nonzero"):
            image = part.image
            if image.dtype not in (torch.float32, torch.float64):
                raise Decline(f"MONAI would compute in {image.dtype}")
            if nonzero and any(len(voxels) for row in part.extra("zeroed_idx") for voxels in row):
                raise Decline("it lists voxels that became 0")
            count = image.channels[0] if channel_wise else 1
            sub, div = (np.array(each(_recorded_numbers, part.extra(name), count, image)) for name in ("sub", "div"))
            image.compute(Pointwise(Code.SCALE_NONZERO if nonzero else Code.SCALE, c=div, d=sub))
