"""Grid distortion and elastic deformation. As in MONAI, they leave the affine and the history as they were."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple_rep, fall_back_tuple

from monai_gpu.core.ops import Code, Dense, Displacement, Field, Filter, Op, Padding, Pointwise, Taps, Warp
from monai_gpu.core.rows import Each, Shape, each, first, shared, take
from monai_gpu.lowering.spatial.resampling import about_centres, affine, as_sampled
from monai_gpu.lowering.spatial.warps import centre
from monai_gpu.tracing import draws, taps
from monai_gpu.tracing.arguments import (
    check_uncompiled,
    check_warp_modes,
    fit,
    for_key,
    values_of,
    warp_mode,
    warp_padding,
)
from monai_gpu.tracing.call import Call, check_ranks
from monai_gpu.tracing.registry import Decline, foresees, lowers
from monai_gpu.tracing.volumes import Volumes, only

_TRUNCATED = 3.0  # sigmas, in the Gaussian of Rand3DElastic
_CELLS_PER_SIGMA = 2.0  # noise on finer cells than this looks the same once it is smoothed
_FEWEST_CELLS = 16  # along an axis, however wide the Gaussian


def _modes(mode: Any, padding: Any = "zeros") -> tuple[bool, Padding]:
    """Whether it is linear, and the padding."""
    if mode == "bicubic":
        raise Decline("mode='bicubic' is not fused for a deformation")
    return warp_mode(mode, 2) == "linear", warp_padding(padding)


_deforms = foresees(check_uncompiled, lambda t: list(map(_modes, values_of(t, "mode"))), check_warp_modes)


def _images(t: Any, defaults: Any, call: Call) -> tuple[list[Volumes], list[tuple[bool, Padding]]]:
    """The images and their modes: a dictionary transform's own for that key, else those of `defaults`."""
    check_uncompiled()
    check_ranks(images := call.images())
    return images, [_modes(*for_key(t, defaults, image.slot, "mode", "padding_mode")) for image in images]


def _distorted_axis(size: int, cells: int, steps: Sequence[float]) -> np.ndarray:
    """The coordinates that one axis samples, from its centre. They are rounded as MONAI's are, for the sake of ties."""
    points, width, previous = torch.zeros(size, dtype=torch.float32, device="cpu"), size // cells, 0.0
    for cell, step in enumerate(steps):
        start, stop = cell * width, min((cell + 1) * width, size)
        reached = size if start + width > size else previous + width * step
        torch.linspace(previous, reached, stop - start, out=points[start:stop])
        previous = reached
    return (points - (size - 1) / 2).numpy().astype(np.float64)


@lowers(mt.GridDistortion, mt.GridDistortiond)
@lowers(mt.RandGridDistortion, mt.RandGridDistortiond, needs="_do_transform")
@_deforms
def grid_distortion(t: Any, call: Call) -> None:
    inner = getattr(t, "rand_grid_distortion", t)
    fixed = getattr(inner, "grid_distortion", inner)
    images, modes = _images(t, fixed.resampler, call)
    cells, size = ensure_tuple_rep(fixed.num_cells, images[0].rank), None
    steps: Any
    if isinstance(t, mt.Randomizable):
        sizes = images[0].size
        fired, steps = draws.fire_each(t, inner, call.count, lambda x: inner.randomize(x) or inner.distort_steps, sizes)
    else:
        fired, given = draws.everyone(call.count), fixed.distort_steps
        if len(given) != len(cells) or any(len(own) <= count for own, count in zip(given, cells, strict=True)):
            raise Decline("its distort_steps do not suit its cells")
        steps = [list(own[: count + 1]) for own, count in zip(given, cells, strict=True)]
    for part, (linear, padding) in zip(only(images, fired), modes, strict=False):
        if part.size != size:
            size = part.size
            grids = each(lambda size, steps: list(map(_distorted_axis, size, cells, steps)), size, steps)
        part.resample(Filter(each(_distortion, size, grids, linear, padding)))
        part.cast(torch.float32)


def _distortion(size: Shape, grid: list[np.ndarray], linear: bool, padding: Padding) -> tuple[Taps, ...]:
    pairs = zip(size, grid, strict=True)
    return tuple(taps.linear(*pair, padding) if linear else taps.nearest(*pair, padding, len(size)) for pair in pairs)


def _deform(t: Any, inner: Any, call: Call, rank: int, draw_shifts: Callable[[Shape], Dense | None]) -> None:
    """Move each output voxel by a row's shifts and then by its affine. `draw_shifts` gives none if it does not fire."""
    (images, modes), grid = _images(t, inner, call), inner.rand_affine_grid
    if images[0].rank != rank or len(grid.rotate_range) > 3:
        raise Decline(f"it is for {rank}D images, or has more than three rotation ranges")
    shape = shared(each(fit, inner.spatial_size, images[0].size))
    taps.check_length(max(first(images[0].size)), max(first(shape)))

    def draw(shape: Shape) -> tuple[Any, ...] | None:
        if t is not inner:
            t.randomize(None)
        if not (dense := draw_shifts(shape)):
            return None
        grid.randomize()  # MONAI draws again as it builds the grid, and this draw counts
        return dense, grid.rotate_params, grid.shear_params, grid.translate_params, grid.scale_params

    fired, drawn = draws.fire_each(t, t, call.count, draw, shape)
    if fired:
        shifts, *parameters = zip(*drawn, strict=True)
        field, own = Field.of(Each(shifts)), shared(take(shape, fired.rows))
        matrices = affine(rank, *(np.array([one or () for one in kind], float) for kind in parameters))
    for image, (linear, padding) in zip(images, modes, strict=True):
        for part in only([image], ~fired):
            centre(part, shared(take(shape, (~fired).rows)), linear, padding)
        for part in only([image], fired):
            matrix = as_sampled(about_centres(matrices, part.size, own), part.size)
            part.resample(Warp(own, matrix, linear, padding, Displacement(field, matrix[:, :-1, :-1])))
        image.cast(torch.float32)


def _control_points(length: int, spacing: float) -> int:
    if length % 2:
        return 2 * math.ceil((length - 1) / (2 * spacing)) + 3
    return 2 * math.ceil((length - 1) / (2 * spacing) + 0.5) + 2


def _spline_shifts(offsets: np.ndarray, spacing: Sequence[float], shape: Shape) -> Dense:
    """The shifts of `Rand2DElastic`, given those of its control points."""
    axes, ops = [], []
    for axis, (count, step, length) in enumerate(zip(offsets.shape[1:], spacing, shape, strict=True)):
        scaled = math.floor(count * step)
        rows = np.arange(length) + (scaled // 2 - length // 2)
        axes.append(taps.resizing(count, scaled, "bicubic", False, ()).pick(rows))
        # MONAI interpolates the points' positions, and its cubic does not keep straight lines straight. So do we, and
        # then take each voxel's own position away.
        along = (-1, 1) if axis == 0 else (1, -1)
        offsets[axis] += ((np.arange(count) - (count - 1) / 2) * step).reshape(along)
        own = np.zeros((2, length), np.float32)
        own[axis] = np.arange(length) - (length - 1) / 2
        positions = torch.from_numpy(own.reshape(2, *along))
        ops.append(Pointwise(Code.MIX, 1.0, -1.0, field=Field.of(Dense(tuple(positions.shape), positions))))
    return Dense((2, *shape), torch.from_numpy(offsets), [Filter(tuple(axes)), *ops], shared=True)


@lowers(mt.Rand2DElastic, mt.Rand2DElasticd, needs="_do_transform", dense=True)
@_deforms
def rand_2d_elastic(t: Any, call: Call) -> None:
    inner = getattr(t, "rand_2d_elastic", t)
    points, spacing = inner.deform_grid, fall_back_tuple(inner.deform_grid.spacing, (1.0, 1.0))

    def draw(shape: Shape) -> Dense | None:
        if draws.open_gate(inner):
            inner.rand_affine_grid.randomize()  # MONAI also draws an offset for every pixel here, and drops them
        if not t._do_transform:
            return None
        points.randomize(tuple(map(_control_points, shape, spacing)))
        return _spline_shifts(np.float32(points.rand_mag) * points.random_offset, spacing, shape)

    _deform(t, inner, call, 2, draw)


def smoothing_from_cells(size: int, sigma: float) -> tuple[int, Taps]:
    """A number of equal cells that cover `size` voxels, and the taps that smooth white noise on them to the voxels.

    The result has the covariance of MONAI's Gaussian over white noise on the voxels, fading towards the edges as that
    does. A wide Gaussian needs few cells, so the cost does not grow with `sigma`.
    """
    cells = size if sigma <= _CELLS_PER_SIGMA else math.ceil(size * _CELLS_PER_SIGMA / sigma)
    cells = max(cells, min(size, _FEWEST_CELLS))
    fine = taps.gaussian(size, sigma, truncated=_TRUNCATED)
    if cells == size:
        return size, fine
    assert fine.weights is not None
    width, reach = size / cells, len(fine.weights) / 2
    voxels = np.arange(size) + 0.5
    first = np.ceil((voxels - reach) / width - 0.5).astype(int)
    distances = (first + np.arange(math.ceil(2 * reach / width))[:, None] + 0.5) * width - voxels
    variance = sigma**2 + 1 / 12  # MONAI integrates the Gaussian over each voxel
    weights = np.exp(-(distances**2) / (2 * variance)) * math.sqrt(width / (math.tau * variance))
    return cells, Taps(first, np.full(size, len(weights)), weights)


def _smooth_noise(generator: np.random.RandomState, shape: Shape, sigma: float, magnitude: float) -> Dense:
    """The shifts of `Rand3DElastic`: uniform noise in [-magnitude, magnitude), smoothed."""
    cells, axes = zip(*(smoothing_from_cells(size, sigma) for size in shape), strict=True)
    ops: list[Op] = [
        Filter(tuple(Taps.copying(np.zeros(count, int)) for count in cells)),
        Pointwise(Code.MIX, b=2 * magnitude, d=-magnitude, stream=draws.stream(draws.seed(generator), (3, *cells))),
    ]
    if cells[-1] < shape[-1]:  # taps along rows cost the most, so they are applied while there are few rows
        ops.append(Filter((*map(taps.unchanged, cells[:-1]), axes[-1])))
        axes = (*axes[:-1], taps.unchanged(shape[-1]))
    zeros = torch.zeros(3, 1, 1, 1, dtype=torch.float32, device="cpu")
    return Dense((3, *shape), zeros, [*ops, Filter(axes)], shared=True)


@lowers(mt.Rand3DElastic, mt.Rand3DElasticd, needs="_do_transform", dense=True)
@_deforms
def rand_3d_elastic(t: Any, call: Call) -> None:
    inner = getattr(t, "rand_3d_elastic", t)

    def draw(shape: Shape) -> Dense | None:
        inner.randomize((0, 0, 0))  # makes all of MONAI's draws except the field
        return _smooth_noise(inner.R, shape, inner.sigma, inner.magnitude) if t._do_transform else None

    _deform(t, inner, call, 3, draw)
