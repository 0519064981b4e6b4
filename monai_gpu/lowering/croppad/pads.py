"""Padding, alone or after a centre crop, and the inverses of pads and crops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Apply, Filter, Padding, Warp
from monai_gpu.core.rows import Each, Shape, as_array, as_shapes, each, identity
from monai_gpu.core.views import View, translation
from monai_gpu.lowering.croppad.crops import centre_boxes, crop
from monai_gpu.lowering.intensity.scaling import as_value_of
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.spatial.resampling import resample_rows
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import for_key, pad_mode, values_of
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Later, Record, push, record
from monai_gpu.tracing.registry import Decline, foresees, lowers, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.caching import array_cache

Widths = tuple[tuple[int, int], ...]
Prepared = tuple[Widths, Filter | Apply | None, np.ndarray]  # with the op, if it pads at all, and its index map

WARP_PADDINGS = {
    "constant": Padding.ZEROS,
    "edge": Padding.BORDER,
    "reflect": Padding.MIRROR,
    "symmetric": Padding.REFLECTION,
}
_EXTREMES = {"minimum": torch.amin, "maximum": torch.amax}


def constant_of(mode: str, kwargs: Mapping[str, Any]) -> float:
    """The value that a padding transform's extra arguments fill with."""
    if not kwargs:
        return 0.0
    (name, value), *others = kwargs.items()
    if others or mode != "constant" or name not in ("value", "constant_values") or not isinstance(value, Real):
        raise Decline(f"padding with {dict(kwargs)} is not fused")
    return float(value)


@array_cache(1024)
def padding(size: Shape, widths: Widths, mode: str, fill: float = 0.0) -> tuple[Filter, np.ndarray]:
    """The op that pads, and its index map."""
    axes = tuple(taps.padding(whole, *pair, mode) for whole, pair in zip(size, widths, strict=True))
    shape = tuple(map(len, axes))
    matrix = translation([-before for before, _ in widths])
    as_warp = Warp(shape, matrix, False, WARP_PADDINGS[mode]) if mode in WARP_PADDINGS and not fill else None
    return Filter(axes, fill, as_warp), matrix


def _widths(padder: Any, size: Shape) -> Widths:
    return tuple((int(before), int(after)) for before, after in padder.compute_pad_width(size)[1:])


def prepare_padding(widths: Widths, size: Shape, image: Volumes, given: Any, kwargs: Mapping[str, Any]) -> Prepared:
    """For one row of `image` that will have `size`, by a transform's mode and extra arguments. It may decline."""
    if not any(map(any, widths)):
        return widths, None, identity(len(size))
    dtype = image.dtype
    if given in _EXTREMES and not kwargs and (dtype.is_signed or dtype.itemsize == 1):
        zeros, matrix = padding(size, widths, "constant")
        function = partial(_pad_by_extreme, _EXTREMES[given], widths)
        return widths, Apply(function, image.channels + zeros.shape, dtype), matrix
    mode = pad_mode(given)
    if mode in ("reflect", "wrap") and any(max(pair) >= whole for pair, whole in zip(widths, size, strict=True)):
        raise Decline(f"it pads by {mode} further than the image reaches")
    fill = constant_of(mode, kwargs)
    if fill and not dtype.is_floating_point and (dtype is torch.bool or not fill.is_integer()):
        raise Decline(f"its fill {fill} is no value of {dtype}")
    return widths, *padding(size, widths, mode, fill and as_value_of(dtype, fill))


def check_padding(modes: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Decline what `prepare_padding` does for any image that needs padding."""
    for mode in modes:
        if mode not in _EXTREMES or kwargs:
            constant_of(pad_mode(mode), kwargs)


def _pad_by_extreme(extreme: Callable[..., torch.Tensor], widths: Widths, image: torch.Tensor) -> torch.Tensor:
    """As NumPy does it: axis by axis, with the extreme of each line."""
    for axis, pair in enumerate(widths, 1):
        if any(pair):
            line = extreme(image, axis, keepdim=True)
            before, after = (line.expand(*image.shape[:axis], width, *image.shape[axis + 1 :]) for width in pair)
            image = torch.cat([before, image, after], axis)
    return image


def add_padding(image: Volumes, prepared: Any, mode: Any, header: Record | None) -> Record | None:
    """Pad as `prepare_padding` said for all rows, or for each."""
    size = image.size
    widths, ops, matrices = map(Each, zip(*prepared, strict=True)) if type(prepared) is Each else prepared
    resample_rows(image, ops)
    image.move(as_array(matrices))
    return record(header, size, {"padded": Later(((0, 0),).__add__, widths), "mode": f"{mode}"})


@lowers(mt.SpatialPad, mt.SpatialPadd, mt.DivisiblePad, mt.DivisiblePadd, mt.BorderPad, mt.BorderPadd)
@lowers(mt.ResizeWithPadOrCrop, mt.ResizeWithPadOrCropd)
@foresees(lambda t: check_padding(values_of(t, "mode"), values_of(t, "kwargs")[0]))
def pad(t: Any, call: Call) -> None:
    inner, size = t if call.keys is None else t.padder, None
    padder, cropper = getattr(inner, "padder", inner), getattr(inner, "cropper", None)
    for image in on_copies(call, call.images()):
        if image.size != size:
            size = image.size
            box = centre_boxes(cropper.roi_size, size) if cropper else View.whole(size)
            widths = each(_widths, padder, box.shape)
        (mode,) = for_key(t, padder, image.slot, "mode")
        how = each(prepare_padding, widths, box.shape, image, mode, padder.kwargs)
        cropped = cropper and crop(image, box, call.header(cropper))
        padded = add_padding(image, how, mode, call.header(padder))
        push(image, record(call.header(inner), size, {"pad_info": padded, "crop_info": cropped}) if cropper else padded)


@undoes(mt.Crop)
def undo_crop(t: Any, recorded: Recorded) -> None:
    def prepare(size: Shape, cropped: list[int]) -> Any:
        margins = [max(margin, 0) for margin in cropped]
        widths = tuple(zip(margins[::2], margins[1::2], strict=True))
        if len(widths) != len(size) or set(map(type, margins)) != {int}:
            raise Decline("its record is of an image with other axes")
        return prepare_padding(widths, size, image, "constant", {})

    image = recorded.image
    add_padding(image, each(prepare, image.size, recorded.extra("cropped")), "constant", None)


@undoes(mt.Pad)
def undo_pad(t: Any, recorded: Recorded) -> None:
    image, widths = recorded.image, np.array(recorded.extra("padded"))
    if widths.shape[1:] != (image.ndim, 2) or widths[:, 0].any() or widths.min() < 0:
        raise Decline("its record is of an image with other axes")
    if (shape := image.size - widths[:, 1:].sum(2)).min() < 1:
        raise Decline("it would leave no voxel")
    image.view(View.crop(widths[:, 1:, 0], as_shapes(shape)))


@undoes(mt.ResizeWithPadOrCrop, mt.CropForeground)
def undo_pad_or_crop(t: Any, recorded: Recorded) -> None:
    undo_pad(t, recorded.inner("pad_info"))
    undo_crop(t, recorded if isinstance(t, mt.CropForeground) else recorded.inner("crop_info"))
