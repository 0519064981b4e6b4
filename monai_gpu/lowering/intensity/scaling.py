"""Intensity transforms that need no statistics of the image, and what the others share with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from numbers import Integral, Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.utils import is_positive
from monai.utils import TraceKeys

from monai_gpu.core.ops import Apply, Code, Filter, Operand, Pointwise
from monai_gpu.core.rows import Each, Subset, distinct, each, take
from monai_gpu.lowering.utility.axes import move_axis
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing import draws, taps
from monai_gpu.tracing.arguments import check_dtype, dtype_or_none, working_dtype
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import value_range

Lowering = Callable[[Any, Call], None]


def takes_pictures(lowering: Lowering) -> Lowering:
    """Have the `lowering` of a step that treats all voxels alike meet such pictures as images of one channel."""

    @wraps(lowering)
    def lowered(t: Any, call: Call) -> None:
        try:
            return lowering(t, call)
        except Decline:
            items = [one for one in call.items() if _is_picture(one[2])]
            if not items or any(getattr(one, "channel_wise", False) for one in (t, *vars(t).values())):
                raise
        for _, _, item in items:
            require_even(item)
        pictures = [call.tensors(*item, call.context.follows) for item in items]
        counts = [len(picture.metadata.records) if picture.metadata else 0 for picture in pictures]
        for picture in pictures:
            move_axis(picture, None, each((1,).__add__, picture.size))
            picture.checked = True
        try:
            return lowering(t, call)
        finally:
            for picture, count in zip(pictures, counts, strict=True):
                picture.apply(Apply(partial(torch.squeeze, dim=0), picture.size, picture.dtype, free=True))
                picture.checked = False
                for entry in picture.metadata.records[count:] if picture.metadata else ():
                    entry.op[TraceKeys.ORIG_SIZE] = each(lambda size: size[1:], picture.size)

    return lowered


def _is_picture(item: Any) -> bool:
    if type(item) is not Volumes or item.ndim != 2:
        return False
    return all(map(all, distinct(item.size))) and not any(dtype.is_complex for dtype in distinct(item.dtype))


def wide_images(call: Call, integers: bool = True) -> list[Volumes]:
    """The images of a step that computes in their dtype: float32, float64 and perhaps `integers`, which it converts."""
    images = call.images()
    for image in images:
        if image.dtype.is_floating_point or image.dtype is torch.bool or not integers:
            working_dtype(None, image.dtype)
    return images


def draw_factors(
    t: Any, inner: Any, call: Call, images: Sequence[Volumes], pair: Any, name: str
) -> tuple[Subset, np.ndarray]:
    """The rows that fire, with a uniform number for each, or with `channel_wise` for each of their channels.

    The last row's become the attribute `name` of `inner`.
    """
    channels = images[0].channels[0] if (channel_wise := getattr(inner, "channel_wise", False)) else 1
    if channel_wise and any(image.channels[0] > channels for image in images):
        raise Decline("a later key has more channels than the first")
    fired, numbers = draws.fire(t, inner, call.count, draws.ranges(*[pair] * channels))
    if fired:
        setattr(inner, name, numbers[-1].tolist() if channel_wise else numbers.item(-1))
    return fired, numbers


def _images_to_shift(call: Call, whole: bool) -> list[Volumes]:
    for image in (images := call.images()):
        if image.dtype is torch.bool or (whole and image.dtype in (torch.int32, torch.int64)):
            raise Decline("MONAI would add in integer arithmetic")
    return images


def _shift(image: Volumes, offset: Operand, safe: bool) -> None:
    dtype = image.dtype
    if dtype in (torch.float16, torch.bfloat16):  # torch rounds the offset before it adds
        rounded = torch.tensor(offset, dtype=torch.float64, device="cpu").float().to(dtype).double()
        offset = rounded.numpy() if rounded.ndim else rounded.item()
    image.compute(Pointwise(Code.SCALE, d=offset))
    if safe and (dtype.is_floating_point or not isinstance(offset, int)):  # an integer sum has wrapped by then
        low, high = map(float, value_range(dtype))
        image.compute(Pointwise(Code.CLAMP, low, high))
    image.cast(dtype)


_without_factor_key = declines("factor_key is not fused", lambda t: set(getattr(t, "factor_key", ())) - {None})


@lowers(mt.ShiftIntensity, mt.ShiftIntensityd)
@_without_factor_key
@declines("its offset is no number", lambda s: not isinstance(s.offset, Real), of="shifter")
@takes_pictures
def shift_intensity(t: Any, call: Call) -> None:
    s = getattr(t, "shifter", t)
    offset = int(s.offset) if isinstance(s.offset, int | np.integer) else float(s.offset)
    for image in _images_to_shift(call, isinstance(offset, int)):
        _shift(image, offset, s.safe)


@lowers(mt.RandShiftIntensity, needs="_do_transform _offset _shifter")
@lowers(mt.RandShiftIntensityd, needs="_do_transform shifter._offset shifter._shifter")
@_without_factor_key
def rand_shift_intensity(t: Any, call: Call) -> None:
    inner, images = getattr(t, "shifter", t), _images_to_shift(call, False)
    fired, offsets = draw_factors(t, inner, call, images, inner.offsets, "_offset")
    for image in only(images, fired):
        _shift(image, offsets[:, : image.channels[0]], inner._shifter.safe)


def scale(image: Volumes, factor: Operand, dtype: Any) -> None:
    result = dtype_or_none(dtype) or image.dtype
    image.compute(Pointwise(Code.SCALE, c=factor))
    image.cast(result)


@lowers(mt.RandScaleIntensity, mt.RandScaleIntensityd, needs="_do_transform")
def rand_scale_intensity(t: Any, call: Call) -> None:
    inner, images = getattr(t, "scaler", t), call.images()
    fired, factors = draw_factors(t, inner, call, images, inner.factors, "factor")
    for image in only(images, fired):
        scale(image, 1 + factors[:, : image.channels[0]], inner.dtype)
    if t is inner:
        images[0].cast(dtype_or_none(t.dtype))


def are_bounds(*values: Any) -> bool:
    return all(one is None or isinstance(one, Real) for one in values)


@lowers(mt.ScaleIntensityRange, mt.ScaleIntensityRanged)
@declines("its bounds are no numbers", lambda s: not are_bounds(s.a_min, s.a_max, s.b_min, s.b_max), of="scaler")
@declines("its ranges are empty", lambda s: s.a_max == s.a_min or (s.clip and s.b_min is s.b_max is None), of="scaler")
@takes_pictures
def scale_intensity_range(t: Any, call: Call) -> None:
    s, images = getattr(t, "scaler", t), wide_images(call)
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


@lowers(mt.RandGaussianNoise, mt.RandGaussianNoised, needs="_do_transform", dense=True)
@declines(
    "its mean or std is no plain number",
    lambda s: not (isinstance(s.mean, Real) and isinstance(s.std, Real) and float(s.std) >= 0),
    of="rand_gaussian_noise",
)
@foresees(check_dtype)
def rand_gaussian_noise(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_gaussian_noise", t), call.images()
    if any(image.shape != images[0].shape for image in images):
        raise Decline("its keys differ in shape")
    dtypes = [working_dtype(inner.dtype, image.dtype) for image in images]

    def draw() -> tuple[float, int] | None:
        if not draws.open_gate(inner):
            return None
        return float(inner.std) * (inner.R.random_sample() if inner.sample_std else 1), draws.seed(inner.R)

    fired, drawn = draws.fire_each(t, inner, call.count, draw)
    if fired:
        (stds, seeds), shape = zip(*drawn, strict=True), take(images[0].shape, fired.rows)
        noise = Pointwise(Code.NOISE, float(inner.mean), np.array(stds)[:, None], stream=draws.stream(seeds, shape))
        for image, dtype in zip(only(images, fired), dtypes, strict=True):  # one field for all keys, as in MONAI
            image.cast(dtype)
            image.compute(noise)


def smooth(image: Volumes, sigmas: np.ndarray, approx: str) -> None:
    """Blur by a line of `sigmas` for each row, or by one for all."""
    axis, lines = partial(taps.gaussian, approx=approx), Each(sigmas.tolist()) if sigmas.ndim > 1 else sigmas.tolist()
    axes = each(lambda size, line: tuple(map(axis, size, line)), image.size, lines)
    image.cast(torch.float32)
    image.resample(Filter(axes, shape=image.size))


def given_sigmas(sigma: Any, image: Volumes) -> np.ndarray:
    """A transform's argument, as the one line that all rows share."""
    sigmas = list(sigma) if isinstance(sigma, Sequence) else [sigma] * image.rank
    if len(sigmas) != image.rank or not all(isinstance(one, Real) and float(one) >= 0 for one in sigmas):
        raise Decline("its sigma is neither a number nor one for each axis")
    return np.array(sigmas, float)


@lowers(mt.GaussianSmooth, mt.GaussianSmoothd)
def gaussian_smooth(t: Any, call: Call) -> None:
    inner = getattr(t, "converter", t)
    for image in on_copies(call, call.images()):
        smooth(image, given_sigmas(inner.sigma, image), inner.approx)


@lowers(mt.RandGaussianSmooth, mt.RandGaussianSmoothd, needs="_do_transform")
def rand_gaussian_smooth(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_smooth", t), call.images()
    fired, sigmas = draws.fire(t, inner, call.count, draws.ranges(inner.sigma_x, inner.sigma_y, inner.sigma_z))
    draws.keep_last(inner, "x y z", sigmas)
    for image in only(images, fired):
        smooth(image, sigmas, inner.approx)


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
    (chosen,) = transfer.upload([chosen], device)
    return lambda image: (image * chosen).to(image.dtype)
