"""Steps with a smooth random field. MONAI draws the few numbers of each, and they are enlarged on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import GridSampleMode, GridSamplePadMode, InterpolateMode, look_up_option
from torch.nn.functional import grid_sample, interpolate

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import Shape, Subset, distinct
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import for_key
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.transfer import upload_array

Enlarge = Callable[[torch.Tensor], torch.Tensor]


def _range(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The least value of each row, and how far its largest is from that."""
    axes = tuple(range(1, batch.ndim))
    low = batch.amin(axes, keepdim=True)
    return low, batch.amax(axes, keepdim=True) - low


@array_cache(64)
def _neighbours(count: int, length: int, by_area: bool, align_corners: bool) -> np.ndarray:
    """For each of `length` voxels, the one or two of `count` cells that it blends, and the share of the second."""
    places = np.arange(length)
    if by_area:
        lines = places * count // length, ((places + 1) * count - 1) // length, np.full(length, 0.5)
    else:
        points = np.linspace(0, count - 1, length) if align_corners else (places + 0.5) * count / length - 0.5
        points = points.clip(0, count - 1)
        lines = np.floor(points), np.ceil(points), points % 1
    return np.array(lines, np.float32)


def _by_axes(size: Shape, by_area: bool, align_corners: bool, fields: torch.Tensor) -> torch.Tensor:
    """What `interpolate` gives where every axis grows, but several times quicker on the CPU."""
    for axis, length in enumerate(reversed(size), 1):
        lines = upload_array(_neighbours(fields.shape[-axis], length, by_area, align_corners), fields.device)
        first, second = (fields.index_select(-axis, line) for line in lines[:2].long())
        fields = first.lerp_(second, lines[2].view(-1, *[1] * (axis - 1)))
    return fields


def _enlarge(resize: Enlarge, fields: torch.Tensor) -> torch.Tensor:
    """Each field keeps its range."""
    large = resize(fields)
    (low, span), (reached, reached_span) = _range(fields), _range(large)
    return large.sub_(reached).div_(reached_span).mul_(span).add_(low)


def _enlarging(field: Any, mode: Any, exact: bool = False) -> Enlarge:
    """With `exact`, it makes MONAI's rounding errors too."""
    mode = look_up_option(mode, InterpolateMode).value
    by_area = mode == "area" and field.align_corners is None
    is_linear = (mode, len(field.spatial_zoom)) in (("bilinear", 2), ("trilinear", 3))
    if (by_area or is_linear) and min(field.spatial_zoom) >= 1 and not exact:
        return partial(_enlarge, partial(_by_axes, field.spatial_size, by_area, bool(field.align_corners)))
    options = {"mode": mode, "align_corners": field.align_corners, "recompute_scale_factor": False}
    return partial(_enlarge, partial(interpolate, scale_factor=field.spatial_zoom, **options))


def _size_of(field: Any) -> Shape:
    if field.spatial_size is None or not field.field.is_cpu:
        raise Decline("it has no spatial_size, or keeps its field on a device")
    size = tuple(math.floor(n * zoom) for n, zoom in zip(field.total_rand_size, field.spatial_zoom, strict=False))
    if size != field.spatial_size or len(size) != len(field.rand_size):
        raise Decline(f"a field of {field.total_rand_size} is not enlarged to {field.spatial_size}")
    return size


_has_size = foresees(lambda t: _size_of(getattr(t, "trans", t).sfield))


def _draw(t: Any, field: Any, count: int) -> tuple[Subset, np.ndarray]:
    """The rows for which `t` fires, and their small fields."""
    fired, fields = draws.fire_each(t, t, count, lambda: t.randomize() or field.field.numpy()[0].copy())
    return fired, np.array(fields, np.float32)


def _scale(enlarge: Enlarge, images: torch.Tensor, fields: torch.Tensor) -> torch.Tensor:
    return images.mul_(enlarge(fields).to(images.dtype))


def _bend(enlarge: Enlarge, images: torch.Tensor, fields: torch.Tensor) -> torch.Tensor:
    low, span = _range(images)
    bent = (images - low).div_(span + 1e-10).pow_(enlarge(fields).to(images.dtype))
    return (bent * span if bent.requires_grad else bent.mul_(span)).add_(low)  # a power's gradient needs its result


def _broadcasts(one: Shape, other: Shape) -> bool:
    return one != other and all(a == b or 1 in (a, b) for a, b in zip(one[::-1], other[::-1], strict=False))


@lowers(mt.RandSmoothFieldAdjustIntensity, mt.RandSmoothFieldAdjustIntensityd, needs="_do_transform")
@lowers(mt.RandSmoothFieldAdjustContrast, mt.RandSmoothFieldAdjustContrastd, needs="_do_transform")
@_has_size
def rand_smooth_field_adjust(t: Any, call: Call) -> None:
    inner, images = getattr(t, "trans", t), call.images()
    field, size = inner.sfield, _size_of(inner.sfield)
    function = _scale if isinstance(inner, mt.RandSmoothFieldAdjustIntensity) else _bend
    for image in images:
        if not image.dtype.is_floating_point or any(_broadcasts(size, own) for own in distinct(image.size)):
            raise Decline("an image is not of floats, or meets its field only by broadcasting")
    functions = [partial(function, _enlarging(field, *for_key(t, field, image.slot, "mode"))) for image in images]
    fired, fields = _draw(t, field, call.count)
    for image, own in zip(images, functions, strict=True) if fired else ():
        if (part := image.only(fired)).size != size:
            other = next(one for one in distinct(part.size) if one != size)
            raise ValueError(f"An image has the size {other}, but spatial_size is {size}. Crop or resize it first.")
        part.apply(Apply(own, part.shape, part.dtype, operands=(fields,)))


def _deform(enlarge: Enlarge, options: dict[str, Any], images: torch.Tensor, fields: torch.Tensor) -> torch.Tensor:
    grid = enlarge(fields.flip(1))  # `grid_sample` takes the last axis first
    for axis, length in enumerate(reversed(grid.shape[2:])):
        line = upload_array(torch.linspace(-1, 1, length, device="cpu").numpy(), grid.device)  # rounded as on the host
        grid[:, axis] += line.view(-1, *[1] * axis)
    return grid_sample(images, grid.movedim(1, -1), **options)


@lowers(mt.RandSmoothDeform, mt.RandSmoothDeformd, needs="_do_transform")
@_has_size
@declines("its grid is not of float32", lambda s: s.grid_dtype is not torch.float32, of="trans")
def rand_smooth_deform(t: Any, call: Call) -> None:
    inner, images, cases = getattr(t, "trans", t), call.images(), []
    field, padding = inner.sfield, look_up_option(inner.grid_padding_mode, GridSamplePadMode).value
    size = _size_of(field)
    if any(image.rank != len(size) for image in images):
        raise Decline("its grid has other axes than an image")
    for image in images:
        mode = look_up_option(inner.grid_mode if t is inner else t.grid_mode[image.slot], GridSampleMode).value
        options = {"mode": mode, "padding_mode": padding, "align_corners": inner.grid_align_corners}
        # Rounding decides whether the rim lies inside the image, and what a blend of integers is truncated to.
        exact = padding == "zeros" if mode == "nearest" else not image.dtype.is_floating_point
        function = partial(
            _deform, _enlarging(field, field.mode if t is inner else t.field_mode[image.slot], exact), options
        )
        cases.append((image, Apply(function, image.channels + size, torch.float32, mode != "nearest")))
    fired, fields = _draw(t, field, call.count)
    for image, op in cases if fired else ():
        part, own = image.only(fired), image.dtype
        part.cast(torch.float32)
        part.apply(op._replace(operands=(fields,)))
        part.cast(own)
