"""Rotations and affine warps."""

from __future__ import annotations

import operator
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import TraceKeys
from torch.nn.functional import grid_sample

from monai_gpu.core.ops import Apply, Filter, Padding, Warp, arithmetic_dtype
from monai_gpu.core.rows import Each, Shape, Subset, as_array, as_shapes, distinct, each, identity, shared, take
from monai_gpu.lowering.spatial.matrices import about_centres, affine, as_sampled, rotation
from monai_gpu.tracing import draws, taps
from monai_gpu.tracing.arguments import (
    check_dtype,
    check_uncompiled,
    check_warp_modes,
    fit,
    warp_mode,
    warp_padding,
    working_dtype,
)
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.grids import monai_shrinks_aligned_warps
from monai_gpu.tracing.history import Later, Record, nest, push, push_skipped, record, temporary
from monai_gpu.tracing.registry import Decline, foresees, lowers
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.caching import array_cache


def warp(image: Volumes, shape: Any, matrix: np.ndarray, mode: str, padding: Padding) -> None:
    """Resample in one of `warp_mode`'s modes."""
    op = Warp(shape, matrix, mode != "nearest", padding)
    if mode == "bicubic":
        image.cast(arithmetic_dtype(image.dtype))
        functions = Each(partial(_bicubic, op=op.for_rows(row)) for row in range(image.count))
        image.apply(Apply(functions, each(image.channels.__add__, shape), image.dtype, True, resamples=True))
    else:
        image.resample(op)


def _bicubic(image: torch.Tensor, op: Warp) -> torch.Tensor:
    rows, columns = (torch.arange(length, dtype=image.dtype, device=image.device) for length in op.shape)
    corners, grid = op.padding is Padding.MIRROR, []
    for (by_row, by_column, start), size in zip(op.matrix[:2].tolist(), image.shape[1:], strict=True):
        points = rows[:, None] * by_row + columns * by_column + start
        grid.append(points * (2 / (size - 1)) - 1 if corners else (2 * points + 1) / size - 1)
    padding = "reflection" if corners else op.padding.name.lower()
    return grid_sample(image[None], torch.stack(grid[::-1], -1)[None], "bicubic", padding, corners)[0]


class Modes(NamedTuple):
    """How one key is sampled: as the transform spells it, and as ops do."""

    extra: dict[str, Any]
    mode: str
    padding: Padding
    align_corners: bool


def modes_of(image: Volumes, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any) -> Modes:
    if align_corners and any(1 in size for size in distinct(image.size)):
        raise Decline("align_corners=True is not fused for an axis of one voxel")
    return _modes_in(image.rank, mode, padding_mode, align_corners, working_dtype(dtype, image.dtype))


@lru_cache(256, typed=True)
def _modes_in(rank: int, mode: Any, padding_mode: Any, align_corners: Any, dtype: torch.dtype) -> Modes:
    padding = warp_padding(padding_mode)
    extra = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": TraceKeys.NONE if align_corners is None else align_corners,
        "dtype": "float32" if dtype is torch.float32 else "float64",
    }
    if align_corners and padding is Padding.REFLECTION:
        padding = Padding.MIRROR
    return Modes(extra, warp_mode(mode, rank), padding, bool(align_corners))


def _corners_to_faces(size: Shape) -> np.ndarray:
    matrix = np.diag([*(whole / max(whole - 1, 1) for whole in size), 1.0])
    matrix[:-1, -1] = -0.5
    return matrix


def draw_angles(t: Any, count: int) -> tuple[Subset, np.ndarray]:
    """The rows for which a `RandRotate` or `RandRotated` fires, and their three angles."""
    inner = getattr(t, "rand_rotate", t)
    bounds = draws.ranges(inner.range_x, inner.range_y, inner.range_z)
    fired, angles, drawn = draws.fire_after_drawing(t, inner, count, bounds)
    draws.keep_last(inner, "x y z", drawn)
    return fired, angles


def rotation_maps(turn: np.ndarray, size: Any, keep_size: bool) -> tuple[Any, np.ndarray]:
    """The shape of a rotation's result, and its index map."""
    shape = size
    if not keep_size:
        shape = as_shapes((np.abs(turn[:, :-1, :-1]) @ np.array(size)[..., None])[..., 0] + 0.5)
    return shape, about_centres(turn, size, shape)


def rotate(image: Volumes, shape: Any, matrix: np.ndarray, modes: Modes, header: Record | None) -> Record | None:
    size, sampled = image.size, matrix
    if modes.align_corners and monai_shrinks_aligned_warps():
        before, after = (as_array(each(_corners_to_faces, one)) for one in (size, shape))
        sampled = np.linalg.inv(before) @ matrix @ after
    warp(image, shape, sampled, modes.mode, modes.padding)
    image.move(matrix)
    return record(header, size, {"rot_mat": matrix, **modes.extra})


@lowers(mt.RandRotate, mt.RandRotated, needs="_do_transform")
@foresees(check_warp_modes, check_dtype)
def rand_rotate(t: Any, call: Call) -> None:
    inner, cases = getattr(t, "rand_rotate", t), []
    for image in call.images():
        given = t.mode, t.padding_mode, t.align_corners, t.dtype
        if t is not inner:
            mode, padding_mode, align_corners, dtype = (values[image.slot] for values in given)
            given = mode or inner.mode, padding_mode or inner.padding_mode, align_corners or False, dtype or inner.dtype
        cases.append((image, modes_of(image, *given)))
    (fired, angles), header, size = draw_angles(t, call.count), call.header(t), None
    for image, modes in cases:
        push_skipped(image, fired, header)
        if fired:
            part = image.only(fired)
            if part.size != size:
                size = part.size
                shape, matrix = rotation_maps(rotation(part.rank, angles), size, inner.keep_size)
            done = rotate(part, shape, matrix, modes, temporary("Rotate", header))
            push(part, nest(header, part, done if t is inner else nest(call.header(inner), part, done)))
        image.cast(torch.float32)


class _Parameters(NamedTuple):
    """Where a `RandAffineGrid` draws its angles, shears, shifts and scales from, and where each kind ends."""

    bounds: draws.Ranges
    stops: list[int]


def _parameters(grid: mt.RandAffineGrid) -> _Parameters:
    pairs: list[Any] = []
    stops = []
    for given in (grid.rotate_range, grid.shear_range, grid.translate_range, grid.scale_range):
        for one in given:
            one = one.tolist() if type(one) is not float and hasattr(one, "tolist") else one
            if isinstance(one, (float, int)):
                pairs.append((-one, one))
            elif isinstance(one, tuple | list) and len(one) == 2:
                pairs.append(one)
            elif one is not None:
                raise Decline(f"{given} are not numbers or pairs of them")
        stops.append(len(pairs))
    return _Parameters(draws.ranges(*pairs), stops)


def _draw_affines(grid: mt.RandAffineGrid, parameters: _Parameters, calls: list[int], fired: Subset, rank: int) -> Any:
    """Use up so many `calls` of `grid.randomize()` for each row. MONAI builds a matrix from the second."""
    (lows, lengths), (a, b, c, _), seconds = parameters.bounds, parameters.stops, list(accumulate(calls, initial=1))
    numbers = grid.R.random_sample((seconds[-1] - 1, len(lows)))
    if not fired:
        return None
    drawn = numbers.take([seconds[row] for row in fired.rows.tolist()], 0) * lengths + lows
    drawn[:, c:] += 1
    last = drawn[-1].tolist()
    grid.rotate_params, grid.shear_params = last[:a], last[a:b]
    grid.translate_params, grid.scale_params = last[b:c], last[c:]
    return affine(rank, drawn[:, :a], drawn[:, a:b], drawn[:, b:c], drawn[:, c:])


def _affine_modes(t: mt.RandAffine, image: Volumes, mode: Any, padding_mode: Any) -> Modes:
    check_uncompiled()
    if len(t.rand_affine_grid.rotate_range) > 3:
        raise Decline("it has more than three rotation ranges")
    mode, padding_mode = t.mode if mode is None else mode, t.padding_mode if padding_mode is None else padding_mode
    extra = {"mode": mode, "padding_mode": padding_mode, "align_corners": False}
    return Modes(extra, warp_mode(mode, image.rank), warp_padding(padding_mode), False)


def affine_record(header: Record | None, size: Any, drawn: Any, modes: Modes, resamples: bool) -> Record | None:
    matrix = Later(_identity_tensor, size) if drawn is None else Later(torch.from_numpy, drawn)
    return header and record(header, size, {"affine": matrix, "do_resampling": resamples, **modes.extra})


def _identity_tensor(size: Shape) -> torch.Tensor:
    return torch.eye(len(size) + 1, dtype=torch.float32, device="cpu")


def _resample_affine(images: list[tuple[Volumes, Modes]], drawn: np.ndarray | None, shape: Any) -> None:
    """Resample to `shape` along the `drawn` matrices, or without them about the centre."""
    size, centred = None, identity(images[0][0].rank) if drawn is None else drawn
    for image, (_, mode, padding, _) in images:
        if image.size != size:
            size = image.size
            matrix = about_centres(centred, size, shape)
        if mode == "nearest" and size != shape:
            _settle_ties(image, centred, shape, padding)
        if drawn is not None or mode != "nearest":
            sampled = matrix if image.size == size else about_centres(centred, image.size, shape)
            warp(image, shape, as_sampled(sampled, image.size), mode, padding)
        image.move(matrix)


def _settle_ties(image: Volumes, centred: np.ndarray, shape: Any, padding: Padding) -> None:
    """Bring the axes that `centred` leaves alone to their final length, with the voxels that MONAI would pick.

    Where such an axis changes its length by an odd number, every point on it is a tie. With no other motion, this is
    all the resampling that there is.
    """
    if 1 not in centred[..., :-1, :-1].ravel().tolist():
        return
    still = (centred == identity(image.rank)).all(-1)[..., :-1]
    gaps = np.broadcast_to(np.subtract(image.size, shape), (image.count, image.rank))
    tied = still.all(-1, keepdims=True) | (still & (gaps % 2 == 1))
    if rows := Subset.of(tied.any(1) & gaps.any(1)):
        part, cut = image.only(rows), as_shapes(np.where(tied, shape, image.size)[rows.rows])
        part.resample(Filter.stack(each(centring, part.size, cut, padding)))


@array_cache(256)
def centring(size: Shape, shape: Shape, padding: Padding) -> Filter:
    """MONAI's resampling of the centre of `size` to `shape`, by nearest neighbour."""
    axes = tuple(taps.centred(*pair, padding, len(size)) for pair in zip(size, shape, strict=True))
    return Filter(axes, as_warp=Warp(shape, about_centres(identity(len(size)), size, shape), False, padding))


def _resized(shape: Any, size: Any, count: int) -> np.ndarray:
    """Which rows have another `shape` than `size`."""
    return np.full(count, each(operator.ne, shape, size))


@lowers(mt.RandAffine, needs="_do_transform")
@foresees(check_uncompiled, check_warp_modes)
def rand_affine(t: Any, call: Call) -> None:
    (image,), header = call.images(), call.header(t)
    modes, parameters = _affine_modes(t, image, None, None), _parameters(t.rand_affine_grid)
    shape = shared(each(fit, t.spatial_size, image.size))
    fired, resized = draws.gate(t, call.count), _resized(shape, image.size, call.count)
    drawn = _draw_affines(t.rand_affine_grid, parameters, (2 * fired.flags).tolist(), fired, image.rank)
    skipped = header and {**header, "do_transforms": False}
    for part in only([image], Subset.of(~fired.flags & ~resized)):
        push(part, affine_record(skipped, part.size, None, modes, False))
        part.move(identity(image.rank))
        part.to(None if t.resampler.device is None else call.context.device(t.resampler.device))
    for rows, matrices, own in (fired, drawn, header), (Subset.of(~fired.flags & resized), None, skipped):
        for part in only([image], rows):
            push(part, affine_record(own, part.size, matrices, modes, True))
            _resample_affine([(part, modes)], matrices, shared(take(shape, rows.rows)))
    image.cast(torch.float32)


@lowers(mt.RandAffined, needs="_do_transform")
@foresees(check_uncompiled, check_warp_modes)
def rand_affine_d(t: Any, call: Call) -> None:
    inner, images = t.rand_affine, call.images()
    all_modes = [_affine_modes(inner, image, t.mode[image.slot], t.padding_mode[image.slot]) for image in images]
    size, rank, grid = images[0].size, images[0].rank, inner.rand_affine_grid
    shape, parameters = shared(each(fit, inner.spatial_size, size)), _parameters(grid)
    for image in images:
        if image.size != size and (image.rank != rank or shared(each(fit, inner.spatial_size, image.size)) != shape):
            raise Decline("its keys differ in shape")
    fired = done = draws.gate(t, call.count)
    if not fired.is_all and shape != size:
        done = Subset.of(fired.flags | _resized(shape, size, call.count))
        t._do_transform = bool(done.flags[-1])
    inner.R.random_sample(call.count)  # a gate that always opens
    # MONAI draws that gate and the parameters once more for each key, and ignores them.
    flags = zip(fired.flags.tolist(), done.flags.tolist(), strict=True)
    drawn = _draw_affines(grid, parameters, [1 + fires + len(images) * does for fires, does in flags], fired, rank)
    inner.R.random_sample(len(images) * len(done))
    cases = [(fired, drawn)] if done is fired else [(fired, drawn), (Subset.of(done.flags & ~fired.flags), None)]
    header, inner_header = call.header(t), call.header(inner)
    for rows, matrices in cases:
        if rows.mask:
            parts = [(image.only(rows), modes) for image, modes in zip(images, all_modes, strict=True)]
            for part, modes in parts:
                push(part, nest(header, part, affine_record(inner_header, part.size, matrices, modes, True)))
            _resample_affine(parts, matrices, shared(take(shape, rows.rows)))
    for image in images:
        push_skipped(image, done, header)
        image.cast(torch.float32)
