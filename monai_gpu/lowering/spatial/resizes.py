"""Zooms, resizes and lost resolution, by the rules of `F.interpolate`."""

from __future__ import annotations

import inspect
import math
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.spatial import functional
from monai.transforms.utils import scale_affine
from monai.utils import TraceKeys, ensure_tuple, ensure_tuple_rep

from monai_gpu.core.ops import Filter, Padding, Taps, Warp
from monai_gpu.core.rows import Each, Shape, Subset, as_array, as_shapes, distinct, each, shared
from monai_gpu.core.views import View, translation
from monai_gpu.lowering.croppad.crops import centre_box, margins
from monai_gpu.lowering.croppad.pads import WARP_PADDINGS, Widths, constant_of, undo_pad_or_crop
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.spatial.resampling import ARGUMENTS, resample_rows
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing import draws, taps
from monai_gpu.tracing.arguments import check_dtype, fit, for_key, pad_mode, resize_mode, values_of, working_dtype
from monai_gpu.tracing.call import Call, check_ranks
from monai_gpu.tracing.history import Later, Record, nest, push, push_skipped, record, temporary
from monai_gpu.tracing.registry import Decline, foresees, lowers, undoes
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.caching import array_cache


class _Scaling(NamedTuple):
    """A resize, then a centre crop and a padding."""

    op: Filter | None  # None if it changes nothing
    moves: np.ndarray  # of the affine, kept as three matrices because their product would round differently
    box: View
    cropped: list[int]
    widths: Widths


@cache
def _monai_takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


@array_cache(4096)
def _axis(size: int, scaled: int, final: int, mode: str, aligned: bool, padding: str, beside: Shape) -> Taps:
    resized = taps.resizing(size, scaled, mode, aligned, beside)
    if scaled >= final:
        return resized.pick(np.arange(final) + (scaled // 2 - final // 2))
    return resized.pick(taps.pad_rows(scaled, (final - scaled) // 2, (final - scaled + 1) // 2, padding))


@array_cache(1024)
def _scaling(size: Shape, scaled: Shape, final: Shape, mode: str, aligned: bool, padding: str = "edge") -> _Scaling:
    """Resize from `size` to `scaled`, then crop or pad about the centre to `final`."""
    box = centre_box(final, scaled)
    gaps = [wanted - length for wanted, length in zip(final, box.shape, strict=True)]
    widths = tuple((gap // 2, gap - gap // 2) for gap in gaps)
    # Older versions of MONAI leave align_corners out of the affine.
    options = {"align_corners": aligned} if _monai_takes(scale_affine, "align_corners") else {}
    shifts = translation(box.starts), translation(-(np.array(gaps) // 2))
    moves = np.array([scale_affine(size, scaled, **options), *shifts])
    if size == scaled:
        return _Scaling(None, moves, box, margins(scaled, box), widths)
    axes = tuple(
        _axis(*lengths, mode, aligned, padding, taps.resizing_context(scaled, axis, mode))
        for axis, lengths in enumerate(zip(size, scaled, final, strict=True))
    )
    as_warp = None
    if padding in WARP_PADDINGS and mode != "bicubic":
        edge = WARP_PADDINGS[padding] if any(gaps) else Padding.BORDER
        as_warp = Warp(final, moves[0] @ (moves[1] @ moves[2]), not mode.startswith("nearest"), edge)
    return _Scaling(Filter(axes, as_warp=as_warp, pads=any(gaps)), moves, box, margins(scaled, box), widths)


def _scale(image: Volumes, how: _Scaling | Each) -> None:
    resample_rows(image, each(attrgetter("op"), how))
    moves = as_array(each(attrgetter("moves"), how))
    image.move(moves[..., 0, :, :])
    for shift in moves[..., 1, :, :], moves[..., 2, :, :]:
        if shift[..., :-1, -1].any():
            image.move(shift)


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


def zooming_of(t: Any, inner: Any, image: Volumes, lows: list[float]) -> _Zooming:
    """How one key is zoomed, by factors that are `lows` at least."""
    mode, padding_mode, align_corners, dtype = for_key(t, inner, image.slot, *ARGUMENTS)
    smallest = min(lows)
    for size in distinct(image.size):
        if len(lows) > len(size) or (min(size) * smallest < 1 and min(np.multiply(size, spread(lows, len(size)))) < 1):
            raise Decline(f"its zoom factors do not suit an image of size {size}")
    dtype = working_dtype(dtype, image.dtype)
    zooming = _zooming_in(image.rank, mode, padding_mode, align_corners, dtype, inner.keep_size and smallest < 1)
    _check_fill(inner, zooming.padding)
    return zooming


def _check_fill(inner: Any, padding: str) -> None:
    if inner.kwargs and _monai_takes(functional.zoom, "kwargs") and constant_of(padding, inner.kwargs):
        raise Decline("padding a zoom with a constant other than 0 is not fused")


def check_zoom_padding(t: Any) -> None:
    inner = getattr(t, "rand_zoom", getattr(t, "zoomer", t))
    pads = inner.keep_size and np.min(inner.min_zoom if hasattr(inner, "min_zoom") else inner.zoom) < 1
    for mode in values_of(t, "padding_mode"):
        _check_fill(inner, pad_mode(mode) if pads else "edge")


@lru_cache(256, typed=True)
def _zooming_in(rank: int, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any, pads: bool) -> _Zooming:
    extra, padding = _extra(mode, align_corners, dtype, torch.float32), pad_mode(padding_mode) if pads else "edge"
    return _Zooming(extra, resize_mode(mode, align_corners, rank), bool(align_corners), padding, padding_mode)


def spread(factors: list[Any], rank: int) -> list[Any]:
    """One factor is for all axes; of two, the second is for the last."""
    return factors[:1] * (rank - len(factors)) + factors


def zoom_image(
    image: Volumes, factors: np.ndarray, keep_size: bool, zooming: _Zooming, header: Record | None
) -> Record | None:
    size, scaled = image.size, as_shapes(factors * image.size)
    how = each(_scaling, size, scaled, size if keep_size else scaled, zooming.mode, zooming.aligned, zooming.padding)
    _scale(image, how)
    return header and record(header, size, Later(_zoom_extra, zooming, scaled, how, header))


def _zoom_extra(zooming: _Zooming, scaled: Shape, how: _Scaling, header: Record) -> dict[str, Any]:
    refit = None
    if any(how.cropped) or any(map(any, how.widths)):
        padded = {"padded": ((0, 0), *how.widths), "mode": f"{zooming.padding_mode}"}
        records = {
            "pad_info": record(temporary("SpatialPad", header), how.box.shape, padded),
            "crop_info": record(temporary("CenterSpatialCrop", header), scaled, {"cropped": how.cropped.copy()}),
        }
        refit = record(temporary("ResizeWithPadOrCrop", header), scaled, records)
    return {**zooming.extra, "do_padcrop": refit is not None, "padcrop": refit or {}}


@lowers(mt.Zoom, mt.Zoomd)
@foresees(check_dtype, check_zoom_padding)
def zoom(t: Any, call: Call) -> None:
    inner = getattr(t, "zoomer", t)
    for image in on_copies(call, call.images()):
        factors = [float(factor) for factor in ensure_tuple_rep(inner.zoom, image.rank)]
        zooming = zooming_of(t, inner, image, factors)
        push(image, zoom_image(image, np.array(factors), inner.keep_size, zooming, call.header(inner)))
        image.cast(torch.float32)


@lowers(mt.RandZoom, needs="_do_transform _zoom")
@lowers(mt.RandZoomd, needs="_do_transform rand_zoom._zoom")
@foresees(check_dtype, check_zoom_padding)
def rand_zoom(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_zoom", t), call.images()
    check_ranks(images)
    cases = [(image, zooming_of(t, inner, image, list(map(min, inner.min_zoom, inner.max_zoom)))) for image in images]
    bounds = draws.ranges(*zip(inner.min_zoom, inner.max_zoom, strict=True))
    fired, factors, last = draws.fire_after_drawing(t, inner, call.count, bounds)
    factors = factors[:, spread(list(range(factors.shape[1])), images[0].rank)]
    if len(last):
        inner._zoom = spread(last[-1].tolist(), images[0].rank)
    header = call.header(t)
    for image, zooming in cases:
        push_skipped(image, fired, header)
        if fired:
            part = image.only(fired)
            done = zoom_image(part, factors, inner.keep_size, zooming, temporary("Zoom", header))
            push(part, nest(header, part, done if t is inner else nest(call.header(inner), part, done)))
        image.cast(torch.float32)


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
@foresees(check_dtype)
def resize(t: Any, call: Call) -> None:
    resizer = getattr(t, "resizer", t)
    for image in on_copies(call, call.images()):
        names = "mode", "align_corners", "dtype", "anti_aliasing", "anti_aliasing_sigma"
        mode, aligned, dtype, smooths, sigma = for_key(t, resizer, image.slot, *names)
        shape = shared(each(_resized_shape, resizer, image.size))
        extra = {**_extra(mode, aligned, dtype, image.dtype), "new_dim": 0}
        how = each(_scaling, image.size, shape, shape, resize_mode(mode, aligned, image.rank), bool(aligned))
        push(image, record(call.header(resizer), image.size, extra))
        if smooths:
            resample_rows(image, each(_anti_aliasing, image.size, shape, sigma))
        _scale(image, how)
        image.cast(torch.float32)


@undoes(mt.Resize, mt.Zoom, mt.RandZoom, mt.RandZoomd)
def undo_resize(t: Any, recorded: Recorded) -> None:
    if not isinstance(t, mt.Resize):
        for refitted in recorded.where(recorded.extra("do_padcrop")):
            undo_pad_or_crop(None, refitted.inner("padcrop"))
    elif any(recorded.extra("new_dim")):
        raise Decline("it added axes")
    for part, mode, aligned, dtype in recorded.by("mode", "align_corners", "dtype"):
        image, shape, corners = part.image, shared(part.sizes()), None if aligned == TraceKeys.NONE else aligned
        working_dtype(getattr(torch, dtype), image.dtype)
        _scale(image, each(_scaling, image.size, shape, shape, resize_mode(mode, corners, image.rank), bool(corners)))
    recorded.image.cast(torch.float32)


@cache
def _monai_aligns_downsampling() -> bool:
    """Older versions give `align_corners` to the upsampling alone."""
    step = mt.RandSimulateLowResolution(1.0, "bilinear", "bilinear", (0.5, 0.5), align_corners=True)
    return bool(step(torch.arange(4.0, device="cpu").expand(1, 4, 4))[0, 0, 0] == 0)


def _resizing(size: Shape, shape: Shape, mode: str, aligned: bool) -> tuple[Taps, ...]:
    axes = enumerate(zip(size, shape, strict=True))
    return tuple(taps.resizing(*pair, mode, aligned, taps.resizing_context(shape, axis, mode)) for axis, pair in axes)


@lowers(mt.RandSimulateLowResolution, mt.RandSimulateLowResolutiond, needs="_do_transform")
def rand_simulate_low_resolution(t: Any, call: Call) -> None:
    inner = getattr(t, "sim_lowres_tfm", t)
    was_plain = t is inner and getattr(call.get(None), "metadata", None) is None
    images, aligned = call.images(), bool(inner.align_corners)
    for size in (size for image in images for size in distinct(image.size)):
        if any(length > 1 and length * min(inner.zoom_range) <= 0.5 for length in size):
            raise Decline(f"its zoom_range could leave nothing of an image of size {size}")
    given = inner.downsample_mode, inner.upsample_mode
    modes = [[resize_mode(mode, None, image.rank) for mode in given] for image in images]
    outer = draws.everyone(call.count) if t is inner else draws.gate(t, call.count)

    def draw() -> float:
        inner.randomize()
        return inner.zoom_factor if inner._do_transform else math.nan

    zooms = np.array([[draw() for _ in images] for _ in outer.rows]).T  # each key has a zoom of its own, as in MONAI
    for whole, (down, up), drawn in zip(images, modes, zooms, strict=False):
        fired = outer.within(Subset.of(~np.isnan(drawn)))
        if was_plain and not fired:  # the array form then returns what it was given
            whole.metadata, whole.checked = None, False
        for image in only([whole], fired):
            image.cast(torch.float32)
            size, low = image.size, as_shapes(np.maximum(1, np.rint(drawn[~np.isnan(drawn), None] * image.size)))
            # These filters have no `as_warp`, because merging them would undo the loss of resolution.
            image.resample(Filter(each(_resizing, size, low, down, aligned and _monai_aligns_downsampling())))
            image.resample(Filter(each(_resizing, low, size, up, aligned)))
    if t is not inner:
        for whole in images:
            whole.cast(torch.float32)
