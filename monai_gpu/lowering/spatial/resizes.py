"""Zooms and resizes, by the rules of `F.interpolate`."""

from __future__ import annotations

import inspect
import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.spatial import functional
from monai.transforms.utils import scale_affine
from monai.utils import TraceKeys, ensure_tuple

from monai_gpu.core.ops import Filter, Padding, Shape, Taps, View, Warp
from monai_gpu.lowering.croppad.crops import centre_box, margins
from monai_gpu.lowering.croppad.pads import WARP_PADDINGS, Widths, constant_of, pad_record
from monai_gpu.lowering.spatial.warps import skip_as_float
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import fit, pad_mode, resize_mode, working_dtype
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.history import nest, push, record, temporary
from monai_gpu.tracing.metadata import Record
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


class _Scaling(NamedTuple):
    """A resize, then a centre crop and a padding."""

    op: Filter | None  # None if it changes nothing
    matrix: np.ndarray  # for the affine
    box: View
    cropped: list[int]
    widths: Widths


@cache
def _monai_takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


@lru_cache(4096)
def _axis(size: int, scaled: int, final: int, mode: str, aligned: bool, padding: str, beside: Shape) -> Taps:
    resized = taps.resizing(size, scaled, mode, aligned, beside)
    if scaled >= final:
        return resized.pick(np.arange(final) + (scaled // 2 - final // 2))
    return resized.pick(taps.pad_rows(scaled, (final - scaled) // 2, (final - scaled + 1) // 2, padding))


@lru_cache(1024)
def scaling(size: Shape, scaled: Shape, final: Shape, mode: str, aligned: bool, padding: str = "edge") -> _Scaling:
    """Resize from `size` to `scaled`, then crop or pad about the centre to `final`."""
    box = centre_box(final, scaled)
    gaps = [wanted - length for wanted, length in zip(final, box.shape, strict=True)]
    widths = tuple((gap // 2, gap - gap // 2) for gap in gaps)
    shift = View.crop(tuple(start - gap // 2 for start, gap in zip(box.starts, gaps, strict=True)), final).matrix
    # Older versions of MONAI leave align_corners out of the affine.
    options = {"align_corners": aligned} if _monai_takes(scale_affine, "align_corners") else {}
    matrix = np.asarray(scale_affine(size, scaled, **options)).dot(shift)
    if size == scaled:
        return _Scaling(None, matrix, box, margins(scaled, box), widths)
    axes = tuple(
        _axis(*lengths, mode, aligned, padding, taps.resizing_context(scaled, axis, mode))
        for axis, lengths in enumerate(zip(size, scaled, final, strict=True))
    )
    as_warp = None
    if padding in WARP_PADDINGS and mode != "bicubic":
        edge = WARP_PADDINGS[padding] if any(gaps) else Padding.BORDER
        as_warp = Warp(final, matrix, not mode.startswith("nearest"), edge)
    return _Scaling(Filter(axes, as_warp=as_warp, pads=any(gaps)), matrix, box, margins(scaled, box), widths)


def _scale(image: Volume, how: _Scaling) -> None:
    if how.op:
        image.resample(how.op)
    image.cast(torch.float32)
    image.move(how.matrix)


def _extra(mode: Any, align_corners: Any, dtype: Any, own: torch.dtype) -> dict[str, Any]:
    return {
        "mode": mode,
        "align_corners": TraceKeys.NONE if align_corners is None else align_corners,
        "dtype": "float32" if working_dtype(dtype, own) is torch.float32 else "float64",
    }


class _Zooming(NamedTuple):
    extra: dict[str, Any]
    mode: str
    aligned: bool
    padding: str
    padding_mode: Any


def _zooming(t: mt.RandZoom, image: Volume, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any) -> _Zooming:
    size, smallest = image.size, min(t.min_zoom + t.max_zoom)
    if len(t.min_zoom) > len(size) or (min(size) * smallest < 1 and _may_vanish(t, size)):
        raise Decline(f"its zoom factors do not suit an image of size {size}")
    zooming = _zooming_in(len(size), mode, padding_mode, align_corners, dtype, t.keep_size and smallest < 1)
    if t.kwargs and _monai_takes(functional.zoom, "kwargs") and constant_of(zooming.padding, t.kwargs):
        raise Decline("padding a zoom with a constant other than 0 is not fused")
    return zooming


def _may_vanish(t: mt.RandZoom, size: Shape) -> bool:
    lows = _spread(list(map(min, t.min_zoom, t.max_zoom)), len(size))
    return any(whole * low < 1 for whole, low in zip(size, lows, strict=True))


@lru_cache(256, typed=True)
def _zooming_in(rank: int, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any, pads: bool) -> _Zooming:
    extra, padding = _extra(mode, align_corners, dtype, torch.float32), pad_mode(padding_mode) if pads else "edge"
    return _Zooming(extra, resize_mode(mode, align_corners, rank), bool(align_corners), padding, padding_mode)


def _draw(t: mt.RandZoom, rank: int) -> None:
    """`t.randomize`, at a third of its cost."""
    t._do_transform = t.R.random_sample() < t.prob
    if t._do_transform:
        drawn = [low + (high - low) * t.R.random_sample() for low, high in zip(t.min_zoom, t.max_zoom, strict=True)]
        t._zoom = _spread(drawn, rank)


def _spread(factors: list[float], rank: int) -> list[float]:
    """One factor is for all axes; of two, the second is for the last."""
    return factors[:1] * (rank - len(factors)) + factors


def _zoom(t: mt.RandZoom, image: Volume, zooming: _Zooming, header: Record | None) -> Record | None:
    size = image.size
    scaled = tuple([math.floor(whole * factor) for whole, factor in zip(size, t._zoom, strict=True)])
    how = scaling(size, scaled, size if t.keep_size else scaled, zooming.mode, zooming.aligned, zooming.padding)
    _scale(image, how)
    if header is None:
        return None
    refit = None
    if image.size != scaled:
        parts = {
            "pad_info": pad_record(temporary("SpatialPad", header), how.box.shape, how.widths, zooming.padding_mode),
            "crop_info": record(temporary("CenterSpatialCrop", header), scaled, {"cropped": how.cropped.copy()}),
        }
        refit = record(temporary("ResizeWithPadOrCrop", header), scaled, parts)
    extra = {**zooming.extra, "do_padcrop": refit is not None, "padcrop": refit or {}}
    return nest(header, image, record(temporary("Zoom", header), size, extra))


@lowers(mt.RandZoom, needs="_do_transform _zoom")
def rand_zoom(t: Any, call: Call) -> None:
    (image,) = call.images()
    zooming = _zooming(t, image, t.mode, t.padding_mode, t.align_corners, t.dtype)
    _draw(t, len(image.shape) - 1)
    if t._do_transform:
        push(image, _zoom(t, image, zooming, call.header(t)))
    else:
        skip_as_float(image, call.header(t))


@lowers(mt.RandZoomd, needs="_do_transform rand_zoom._zoom")
def rand_zoom_d(t: Any, call: Call) -> None:
    inner, images, cases = t.rand_zoom, call.images(), []
    for image in images:
        if image.ndim != images[0].ndim:
            raise Decline("its keys differ in their number of axes")
        i = image.slot
        given = t.mode[i] or inner.mode, t.padding_mode[i] or inner.padding_mode, t.align_corners[i], t.dtype[i]
        cases.append((image, _zooming(inner, image, *given)))
    t.randomize(None)
    _draw(inner, images[0].ndim - 1)
    header, inner_header = call.header(t), call.header(inner) if t._do_transform else None
    for image, zooming in cases:
        if t._do_transform:
            push(image, nest(header, image, _zoom(inner, image, zooming, inner_header)))
        else:
            skip_as_float(image, header)


def _resized_shape(resizer: mt.Resize, size: Shape) -> Shape:
    wanted = resizer.spatial_size
    if resizer.size_mode == "all" and len(ensure_tuple(wanted)) == len(size):
        return fit(wanted, size)
    if resizer.size_mode == "longest" and isinstance(wanted, int):
        shape = tuple(round(whole * (wanted / max(size))) for whole in size)
        if min(shape) > 0:
            return shape
    raise Decline(f"spatial_size={wanted} does not suit an image of size {size}")


def _anti_aliasing(size: Shape, shape: Shape, sigma: Any) -> Filter | None:
    factors = np.array(size, np.float32) / np.array(shape, np.float32)
    if (factors <= 1).all():
        return None
    sigmas = np.maximum(0, (factors - 1) / 2) if sigma is None else np.multiply(factors > 1, sigma)
    return Filter(tuple(map(taps.gaussian, size, sigmas)))


@lowers(mt.Resize, mt.Resized)
def resize(t: Any, call: Call) -> None:
    resizer, cases = getattr(t, "resizer", t), []
    for image in call.images():
        names = "mode", "align_corners", "dtype", "anti_aliasing", "anti_aliasing_sigma"
        own = [None if t is resizer else getattr(t, name)[image.slot] for name in names]
        mode, aligned, dtype, smooths, sigma = (
            getattr(resizer, name) if value is None else value for name, value in zip(names, own, strict=True)
        )
        shape = _resized_shape(resizer, image.size)
        extra = {**_extra(mode, aligned, dtype, image.dtype), "new_dim": 0}
        blur = _anti_aliasing(image.size, shape, sigma) if smooths else None
        cases.append((image, shape, resize_mode(mode, aligned, len(shape)), bool(aligned), blur, extra))
    header = call.header(resizer)
    for image, shape, mode, aligned, blur, extra in cases:
        push(image, record(header, image.size, extra))
        if blur:
            image.resample(blur)
        _scale(image, scaling(image.size, shape, shape, mode, aligned))
