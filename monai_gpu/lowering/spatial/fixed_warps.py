"""Rotations and affine warps with given parameters. Round numbers often put many points exactly between two voxels."""

from __future__ import annotations

import copy
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai import config
from monai.transforms.utils import create_rotate
from monai.utils import ensure_tuple_rep

from monai_gpu.core.ops import Filter, Padding, Warp
from monai_gpu.core.rows import Shape, each, listed, shared
from monai_gpu.lowering.spatial.matrices import about_centres, as_sampled
from monai_gpu.lowering.spatial.warps import Modes, affine_record, modes_of, rotate, rotation_maps, warp
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import (
    check_dtype,
    check_warp_modes,
    fit,
    for_key,
    warp_mode,
    warp_padding,
    working_dtype,
)
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import push
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.precision import full_precision

_POINTS = 1 << 14
_TIE_WIDTH = 2e-5  # in voxels; by chance, about one point in 8,000 lies so near to a tie
_MOST_TIES = 5e-4


def _check_ties(matrices: np.ndarray, shape: Any) -> None:
    """Decline where MONAI's rounding errors would settle more than a few nearest neighbours."""
    for one, matrix in dict(zip(listed(shape, len(matrices)), matrices, strict=True)).items():
        if has_many_ties(matrix, one):
            raise Decline("it puts many points halfway between two voxels, where rounding errors pick the nearest")


def has_many_ties(matrix: np.ndarray, shape: Shape) -> bool:
    return _share_of_ties(matrix.tobytes(), shape) > _MOST_TIES


@array_cache(256)
def _share_of_ties(matrix: bytes, shape: Shape) -> float:
    rows = np.frombuffer(matrix).reshape(len(shape) + 1, -1)[:-1]
    points = np.random.default_rng(0).integers(shape, size=(_POINTS, len(shape))) @ rows[:, :-1].T + rows[:, -1]
    return float((np.abs(points % 1 - 0.5) < _TIE_WIDTH).any(1).mean())


@lowers(mt.Rotate, mt.Rotated)
@foresees(check_warp_modes, check_dtype)
def fixed_rotate(t: Any, call: Call) -> None:
    inner, cases = getattr(t, "rotator", t), []
    order = {"rotate_order": inner.rotate_order} if hasattr(inner, "rotate_order") else {}
    for image in call.images():
        given = inner.mode, inner.padding_mode, inner.align_corners, inner.dtype
        if t is not inner:
            own = t.mode, t.padding_mode, t.align_corners, t.dtype
            given = tuple(values[image.slot] or default for values, default in zip(own, given, strict=True))
        turn = create_rotate(image.rank, ensure_tuple_rep(inner.angle, 1 if image.rank == 2 else 3), **order)
        modes = modes_of(image, *given)
        shape, matrix = rotation_maps(np.asarray(turn)[None].repeat(call.count, 0), image.size, inner.keep_size)
        if modes.mode == "nearest":
            _check_ties(matrix, shape)
        cases.append((image, shape, matrix, modes))
    for image, shape, matrix, modes in cases:
        push(image, rotate(image, shape, matrix, modes, call.header(inner)))
        image.cast(torch.float32)


@array_cache(256)
def _along_axes(size: Shape, shape: Shape, matrix: bytes, grid: Any, work: torch.dtype, padding: Padding) -> Filter:
    """MONAI's voxels for a `matrix` that only scales and shifts, in the dtypes of its `grid` and `work`."""
    centred, axes = np.frombuffer(matrix, grid).reshape(len(size) + 1, -1), []
    for axis, (whole, length) in enumerate(zip(size, shape, strict=True)):
        taps.check_length(whole, length)
        points = (np.arange(length) - (length - 1) / 2).astype(grid) * centred[axis, axis] + centred[axis, -1]
        axes.append(taps.nearest(whole, points, padding, len(size), work))
    return Filter(tuple(axes), as_warp=Warp(shape, about_centres(centred, size, shape), False, padding))


@full_precision()
def _matrix(grid: mt.AffineGrid, image: Volumes) -> np.ndarray:
    on_host = copy.copy(grid)
    on_host.device = torch.device("cpu")
    matrix = torch.as_tensor(on_host((2,) * image.rank, lazy=True)[1])
    if matrix.requires_grad:
        raise Decline("its affine needs a gradient")
    return matrix.to(working_dtype(grid.dtype, torch.float32)).numpy(force=True)


@lowers(mt.Affine, mt.Affined)
@foresees(check_warp_modes, check_dtype)
@declines(
    "MONAI's compiled resampler, align_corners and normalized are not fused",
    lambda s: config.USE_COMPILED or s.resampler.align_corners or not s.norm_coord,
    of="affine",
)
@declines("it returns its matrix too", lambda t: not getattr(t, "image_only", True))
def fixed_affine(t: Any, call: Call) -> None:
    inner, cases = t if call.keys is None else t.affine, []
    for image in call.images():
        mode, padding = for_key(t, inner, image.slot, "mode", "padding_mode")
        extra = {"mode": mode, "padding_mode": padding, "align_corners": inner.resampler.align_corners}
        modes = Modes(extra, warp_mode(mode, image.rank), warp_padding(padding), False)
        shape = shared(each(fit, inner.spatial_size, image.size))
        work = working_dtype(inner.resampler.dtype, image.dtype)
        given, op = _matrix(inner.affine_grid, image), None
        centred = given[None].repeat(call.count, 0)
        matrix = about_centres(centred, image.size, shape)
        if modes.mode == "nearest" and not (given[:-1, :-1] * (1 - np.eye(image.rank))).any():
            op = Filter.stack(each(_along_axes, image.size, shape, given.tobytes(), given.dtype, work, modes.padding))
        elif modes.mode == "nearest":
            _check_ties(as_sampled(matrix, image.size), shape)
        cases.append((image, modes, shape, centred, matrix, op))
    for image, modes, shape, centred, matrix, op in cases:
        push(image, affine_record(call.header(inner), image.size, centred, modes, True))
        if op:
            image.resample(op)
        else:
            warp(image, shape, as_sampled(matrix, image.size), modes.mode, modes.padding)
        image.move(matrix)
        image.cast(torch.float32)
