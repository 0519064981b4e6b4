"""Affine warps with given and with random parameters."""

from __future__ import annotations

import copy
import operator
from itertools import accumulate
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai import config

from monai_gpu.core.backend import Sampling
from monai_gpu.core.ops import Filter, Padding, Taps, Warp
from monai_gpu.core.rows import Each, Shape, Subset, as_shapes, each, identity, listed, shared, take
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.spatial.resampling import (
    ON_TIES,
    Modes,
    about_centres,
    affine,
    as_sampled,
    has_many_ties,
    modes_of,
    move_affine_alone,
    resample_rows,
    spatial_affine,
    tied_axes,
    warp,
)
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing import draws, taps
from monai_gpu.tracing.arguments import check_dtype, check_uncompiled, check_warp_modes, fit, for_key, working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Later, Record, nest, push, push_skipped, record
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers, undoes
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.devices import full_precision


def _parameters(grid: mt.RandAffineGrid) -> tuple[draws.Ranges, list[int]]:
    """Where `grid` draws its angles, shears, shifts and scales from, and where each kind ends among them."""
    check_uncompiled()
    if len(grid.rotate_range) > 3:
        raise Decline("it has more than three rotation ranges")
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
    return draws.ranges(*pairs), stops


def _draw_affines(grid: mt.RandAffineGrid, parameters: Any, calls: list[int], fired: Subset, rank: int) -> Any:
    """Use up so many `calls` of `grid.randomize()` for each row. MONAI builds a matrix from the second."""
    (bounds, (a, b, c, width)), seconds = parameters, list(accumulate(calls, initial=1))
    numbers = grid.R.random_sample((seconds[-1] - 1, width))
    if not fired.mask:
        return None
    drawn = draws.to_ranges(numbers.take([seconds[row] for row in fired.rows.tolist()], 0), bounds)
    drawn[:, c:] += 1
    last = drawn[-1].tolist()
    grid.rotate_params, grid.shear_params = last[:a], last[a:b]
    grid.translate_params, grid.scale_params = last[b:c], last[c:]
    return affine(rank, drawn[:, :a], drawn[:, a:b], drawn[:, b:c], drawn[:, c:])


def _record(header: Record | None, size: Any, drawn: Any, modes: Modes, resamples: bool) -> Record | None:
    matrix = Later(_identity_tensor, size) if drawn is None else Later(torch.from_numpy, drawn)
    extra = {"affine": matrix, "do_resampling": resamples, **modes.extra}
    del extra["dtype"]
    return header and record(header, size, extra)


def _identity_tensor(size: Shape) -> torch.Tensor:
    return torch.eye(len(size) + 1, dtype=torch.float32, device="cpu")


def _resample_affine(images: list[tuple[Volumes, Modes]], drawn: np.ndarray | None, shape: Any) -> None:
    """Resample to `shape` along the `drawn` matrices, or without them about the centre."""
    size, centred = None, identity(images[0][0].rank) if drawn is None else drawn
    for image, (mode, padding, _, _) in images:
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
    centre(image, as_shapes(np.where(tied, shape, image.size)), False, padding)


def centre(image: Volumes, shape: Shape | Each, linear: bool, padding: Padding) -> None:
    """MONAI's resampling of the image's centre to `shape`. The affine stays as it is."""
    if shape != image.size:
        resample_rows(image, each(_centring, image.size, shape, linear, padding))


@array_cache(256)
def _centring(size: Shape, shape: Shape, linear: bool, padding: Padding) -> Filter | Warp | None:
    if size == shape:
        return None
    pairs = list(zip(size, shape, strict=True))
    op = Warp(shape, as_sampled(about_centres(identity(len(size)), size, shape), size), linear, padding)
    if linear and any((whole - length) % 2 or whole == 1 for whole, length in pairs):
        return op
    return Filter(tuple(taps.centred(*pair, padding, len(size)) for pair in pairs), as_warp=op)


@lowers(mt.RandAffine, needs="_do_transform")
@foresees(check_uncompiled, check_warp_modes)
def rand_affine(t: Any, call: Call) -> None:
    (image,), header = call.images(), call.header(t)
    modes, parameters = (
        modes_of(image.rank, t.mode, t.padding_mode, False, torch.float64),
        _parameters(t.rand_affine_grid),
    )
    shape = shared(each(fit, t.spatial_size, image.size))
    fired, resized = draws.gate(t, call.count), np.full(call.count, each(operator.ne, shape, image.size))
    drawn = _draw_affines(t.rand_affine_grid, parameters, (2 * fired.flags).tolist(), fired, image.rank)
    skipped = header and {**header, "do_transforms": False}
    for part in only([image], Subset.of(~fired.flags & ~resized)):
        push(part, _record(skipped, part.size, None, modes, False))
        part.move(identity(image.rank))
        part.to(None if t.resampler.device is None else call.context.device(t.resampler.device))
    for rows, matrices, own in (fired, drawn, header), (Subset.of(~fired.flags & resized), None, skipped):
        for part in only([image], rows):
            push(part, _record(own, part.size, matrices, modes, True))
            _resample_affine([(part, modes)], matrices, shared(take(shape, rows.rows)))
    image.cast(torch.float32)


@lowers(mt.RandAffined, needs="_do_transform")
@foresees(check_uncompiled, check_warp_modes)
def rand_affine_d(t: Any, call: Call) -> None:
    inner, images = t.rand_affine, call.images()
    names = "mode", "padding_mode"
    all_modes = [modes_of(one.rank, *for_key(t, inner, one.slot, *names), False, torch.float64) for one in images]
    size, rank, grid = images[0].size, images[0].rank, inner.rand_affine_grid
    shape, parameters = shared(each(fit, inner.spatial_size, size)), _parameters(grid)
    for image in images:
        if image.size != size and (image.rank != rank or shared(each(fit, inner.spatial_size, image.size)) != shape):
            raise Decline("its keys differ in shape")
    fired = done = draws.gate(t, call.count)
    if not fired.is_all and shape != size:
        done = Subset.of(fired.flags | np.array(each(operator.ne, shape, size)))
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
                push(part, nest(header, part, _record(inner_header, part.size, matrices, modes, True)))
            _resample_affine(parts, matrices, shared(take(shape, rows.rows)))
    for image in images:
        push_skipped(image, done, header)
        image.cast(torch.float32)


@array_cache(256)
def _plan(
    given: bytes, size: Shape, shape: Shape, sampling: Sampling, stretches: bool, grid: torch.dtype, is_fixed: bool
) -> tuple[Filter | None, np.ndarray | None]:
    """What picks MONAI's voxels along the axes that keep to themselves and have ties, and the index map after that.

    Args:
        given: the float64 matrix about the centres.
        size: of the input.
        shape: of the output.
        sampling: by the transform's `Resample`.
        stretches: whether its `AffineGrid` aligns the corners.
        grid: the dtype of that.
        is_fixed: whether the user gave the numbers, which may be round. If they only scale and shift, all is picked.
    """
    rank, lengths, centred = len(size), np.maximum(shape, 2), np.frombuffer(given).reshape(len(size) + 1, -1)
    stretch = np.diag([*(lengths / (lengths - stretches)), 1])
    shrink = np.diag([*((np.array(size) - sampling.align_corners) / np.maximum(size, 2)), 1])
    matrix = about_centres(shrink @ centred @ stretch, size, shape)
    if sampling.mode != "nearest":
        return None, matrix
    mixes: Any = (centred[:-1, :-1] * (1 - np.eye(rank))).any(1)
    axes = list(range(rank)) if (is_all := is_fixed and not mixes.any()) else tied_axes(matrix, shape)
    picked, picks = np.eye(rank + 1), [Taps.copying(np.arange(whole)) for whole in size]
    picked[axes], matrix[axes] = matrix[axes], picked[axes]
    if mixes[axes].any() or (is_fixed and has_many_ties(matrix.tobytes(), shape)):
        raise Decline(ON_TIES)
    for axis in axes:
        scale, offset = centred[axis, [axis, -1]].tolist()
        picks[axis] = _nearest(scale, offset, size[axis], shape[axis], rank, sampling, stretches, grid)
    op = Filter(tuple(picks), as_warp=Warp(tuple(map(len, picks)), picked, False, sampling.padding))
    return op if axes else None, None if is_all else matrix


@array_cache(256)
@full_precision()
def _nearest(scale: float, shift: float, size: int, length: int, rank: int, how: Any, aligns: bool, grid: Any) -> Taps:
    """One axis of an `Affine`. MONAI itself is asked, with an image that is thin along the others."""
    taps.check_length(size, length)
    matrix, thin = torch.zeros(rank + 1, rank + 1, dtype=grid, device="cpu"), (4,) * (rank - 1)
    matrix[-2, -2], matrix[-2, -1], matrix[-1, -1] = scale, shift, 1
    points, _ = mt.AffineGrid(affine=matrix, align_corners=aligns, dtype=grid)((*thin, length))
    numbers = torch.arange(1.0, size + 1, device="cpu").expand(1, *thin, size)
    sampler = mt.Resample("nearest", how.padding.name.lower(), align_corners=how.align_corners, dtype=how.dtype)
    return Taps.copying(np.asarray(sampler(numbers, points)).reshape(-1, length)[0].astype(int) - 1)


def _follow(image: Volumes, plans: Any, shape: Shape | Each, modes: Modes) -> None:
    """Add the ops of a `_plan` for all rows, or of one for each."""
    picks, matrices = zip(*listed(plans, image.count), strict=True)
    resample_rows(image, Each(picks))
    if matrices[0] is not None:
        warp(image, shape, np.array(matrices), modes.mode, modes.padding)
    image.cast(torch.float32)


@full_precision()
def _matrix(grid: mt.AffineGrid, rank: int, dtype: torch.dtype) -> np.ndarray:
    on_host = copy.copy(grid)
    on_host.device = torch.device("cpu")
    matrix = torch.as_tensor(on_host((2,) * rank, lazy=True)[1])
    if matrix.requires_grad:
        raise Decline("its affine needs a gradient")
    return matrix.to(dtype).numpy(force=True)


@lowers(mt.Affine, mt.Affined)
@foresees(check_warp_modes, check_dtype)
@declines(
    "MONAI's compiled resampler, align_corners and normalized are not fused",
    lambda s: config.USE_COMPILED or s.resampler.align_corners or not s.norm_coord,
    of="affine",
)
@declines("it returns its matrix too", lambda t: not getattr(t, "image_only", True))
def fixed_affine(t: Any, call: Call) -> None:
    inner = t if call.keys is None else t.affine
    grid = working_dtype(inner.affine_grid.dtype, torch.float32)
    for image in on_copies(call, call.images()):
        mode, padding_mode = for_key(t, inner, image.slot, "mode", "padding_mode")
        modes = modes_of(image.rank, mode, padding_mode, False, working_dtype(inner.resampler.dtype, image.dtype))
        shape, given = shared(each(fit, inner.spatial_size, image.size)), _matrix(inner.affine_grid, image.rank, grid)
        plans = each(_plan, given.astype(float).tobytes(), image.size, shape, modes.sampling, False, grid, True)
        centred = given[None].repeat(call.count, 0)
        push(image, _record(call.header(inner), image.size, centred, modes, True))
        image.move(about_centres(centred, image.size, shape))
        _follow(image, plans, shape, modes)


@undoes(mt.Affine, mt.RandAffine, mt.RandAffined)
def undo_affine(t: Any, recorded: Recorded) -> None:
    sampler, is_fixed = getattr(t, "rand_affine", t).resampler, isinstance(t, mt.Affine)
    if config.USE_COMPILED or not sampler.norm_coords:
        raise Decline("its resampler is compiled, or takes normalised coordinates")
    for resampled in [recorded] if is_fixed else recorded.where(recorded.extra("do_resampling")):
        for part, mode, padding_mode, corners in resampled.by("mode", "padding_mode", "align_corners"):
            image, size, shape = part.image, part.image.size, shared(part.sizes())
            how = is_fixed and bool(corners), torch.float32, is_fixed  # `nearest_interp` leaves a word, which is true
            dtype = working_dtype(sampler.dtype, image.dtype)
            modes = modes_of(image.rank, mode, padding_mode, is_fixed and corners, dtype)
            inverses = np.array([spatial_affine(np.linalg.inv(one), image.rank) for one in part.arrays("affine")])
            plans = each(_plan, Each(map(bytes, inverses)), size, shape, modes.sampling, *how)
            _follow(image, plans, shape, modes)
            move_affine_alone(image, about_centres(inverses, size, shape))
