"""Rotations and affine warps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai import config
from monai.networks.layers import AffineTransform
from monai.transforms.utils import create_shear
from monai.utils import TraceKeys
from torch.nn.functional import grid_sample

from monai_gpu.core.ops import Apply, Filter, Padding, Shape, Warp
from monai_gpu.core.planner import arithmetic_dtype
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import fit, warp_mode, warp_padding, working_dtype
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.history import nest, push, record, temporary
from monai_gpu.tracing.metadata import Record
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


def rotation(rank: int, x: float = 0.0, y: float = 0.0, z: float = 0.0) -> np.ndarray:
    """MONAI's homogeneous rotation: by `x` in 2D, and about each axis in turn in 3D."""
    sx, cx = math.sin(x), math.cos(x)
    if rank == 2:
        return np.array([cx, -sx, 0.0, sx, cx, 0.0, 0.0, 0.0, 1.0]).reshape(3, 3)
    sy, cy, sz, cz = math.sin(y), math.cos(y), math.sin(z), math.cos(z)
    first = cy * cz, -cy * sz, sy, 0.0
    second = sx * sy * cz + cx * sz, cx * cz - sx * sy * sz, -sx * cy, 0.0
    third = sx * sz - cx * sy * cz, cx * sy * sz + sx * cz, cx * cy, 0.0
    return np.array([*first, *second, *third, 0.0, 0.0, 0.0, 1.0]).reshape(4, 4)


def draw_angles(t: mt.RandRotate) -> None:
    """`t.randomize()`, at a third of its cost."""
    x, far_x, y, far_y, z, far_z = map(float, (*t.range_x[:2], *t.range_y[:2], *t.range_z[:2]))
    if not math.isfinite(far_x - x + far_y - y + far_z - z):
        t.randomize()  # for NumPy's error
        return
    t._do_transform = t.R.random_sample() < t.prob
    if t._do_transform:
        first, second, third = t.R.random_sample(3).tolist()
        t.x, t.y, t.z = x + (far_x - x) * first, y + (far_y - y) * second, z + (far_z - z) * third


def about_centres(matrix: np.ndarray, size: Shape, shape: Shape) -> np.ndarray:
    """The index map from `shape` to `size` for a `matrix` that has both their centres at the origin."""
    return _from_centre(size, 1).dot(matrix).dot(_from_centre(shape, -1))


@lru_cache(1024)
def _from_centre(size: Shape, sign: int) -> np.ndarray:
    shift = np.eye(len(size) + 1)
    shift[:-1, -1] = [sign * (whole - 1) / 2 for whole in size]
    return shift


def warp(image: Volume, shape: Shape, matrix: np.ndarray, mode: str, padding: Padding) -> None:
    """Resample in one of `warp_mode`'s modes."""
    op = Warp(shape, matrix, mode != "nearest", padding)
    if mode == "bicubic":
        image.cast(arithmetic_dtype(image.dtype))
        image.apply(Apply(partial(_bicubic, op=op), image.shape[:1] + shape, image.dtype, interpolates=True))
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


class _Sampling(NamedTuple):
    """How one key is rotated: as the transform spells it, and as ops do."""

    extra: dict[str, Any]
    mode: str
    padding: Padding
    align_corners: bool


def _sampling(image: Volume, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any) -> _Sampling:
    if align_corners and 1 in image.size:
        raise Decline("align_corners=True is not fused for an axis of one voxel")
    return _sampling_in(len(image.shape) - 1, mode, padding_mode, align_corners, working_dtype(dtype, image.dtype))


@lru_cache(256, typed=True)
def _sampling_in(rank: int, mode: Any, padding_mode: Any, align_corners: Any, dtype: torch.dtype) -> _Sampling:
    padding = warp_padding(padding_mode)
    extra = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": TraceKeys.NONE if align_corners is None else align_corners,
        "dtype": "float32" if dtype is torch.float32 else "float64",
    }
    if align_corners and padding is Padding.REFLECTION:
        padding = Padding.MIRROR
    return _Sampling(extra, warp_mode(mode, rank), padding, bool(align_corners))


def _rotate(t: mt.RandRotate, image: Volume, sampling: _Sampling, header: Record | None) -> Record | None:
    size = shape = image.size
    turn = rotation(len(size), t.x, t.y, t.z)
    if not t.keep_size:
        shape = tuple((np.abs(turn[:-1, :-1]).dot(size) + 0.5).astype(int).tolist())
    sampled = matrix = about_centres(turn, size, shape)
    if sampling.align_corners and _monai_shrinks_aligned_warps():
        sampled = np.linalg.inv(_corners_to_faces(size)) @ matrix @ _corners_to_faces(shape)
    warp(image, shape, sampled, sampling.mode, sampling.padding)
    image.cast(torch.float32)
    image.move(matrix)
    if header is None:
        return None
    inner = record(temporary("Rotate", header), size, {"rot_mat": matrix.copy(), **sampling.extra})
    return nest(header, image, inner)


def _corners_to_faces(size: Shape) -> np.ndarray:
    matrix = np.diag([*(whole / max(whole - 1, 1) for whole in size), 1.0])
    matrix[:-1, -1] = -0.5
    return matrix


@cache
def _monai_shrinks_aligned_warps() -> bool:
    """Older versions build the matrix for `align_corners=False` whatever they sample with."""
    ramp = torch.arange(4.0, device="cpu").expand(1, 1, 4, 4)
    shift = torch.tensor([[1.0, 0, 0], [0, 1, 1], [0, 0, 1]], device="cpu")
    return bool(AffineTransform(align_corners=True)(ramp, shift)[0, 0, 1, 0] < 0.9)


def skip_as_float(image: Volume, header: Record | None) -> None:
    """What a resampling step does when it does not fire."""
    image.cast(torch.float32)
    push(image, nest(header, image, None))


@lowers(mt.RandRotate, needs="_do_transform")
def rand_rotate(t: Any, call: Call) -> None:
    (image,) = call.images()
    sampling = _sampling(image, t.mode, t.padding_mode, t.align_corners, t.dtype)
    draw_angles(t)
    if t._do_transform:
        push(image, _rotate(t, image, sampling, call.header(t)))
    else:
        skip_as_float(image, call.header(t))


@lowers(mt.RandRotated, needs="_do_transform")
def rand_rotate_d(t: Any, call: Call) -> None:
    inner, cases = t.rand_rotate, []
    for image in call.images():
        i = image.slot
        given = t.mode[i] or inner.mode, t.padding_mode[i] or inner.padding_mode, t.align_corners[i] or False
        cases.append((image, _sampling(image, *given, t.dtype[i] or inner.dtype)))
    t.randomize(None)
    draw_angles(inner)
    header, inner_header = call.header(t), call.header(inner) if t._do_transform else None
    for image, sampling in cases:
        if t._do_transform:
            push(image, nest(header, image, _rotate(inner, image, sampling, inner_header)))
        else:
            skip_as_float(image, header)


def _intervals(grid: mt.RandAffineGrid) -> list[list[tuple[float, float]]]:
    """Where `grid` draws its angles, shears, shifts and scales from."""
    groups = []
    for given in (grid.rotate_range, grid.shear_range, grid.translate_range, grid.scale_range):
        entries = [one.tolist() if hasattr(one, "tolist") else one for one in given if one is not None]
        pairs = [(-one, one) if isinstance(one, (float, int)) else one for one in entries]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 and math.isfinite(sum(pair)) for pair in pairs):
            raise Decline(f"{given} are not finite numbers or pairs of them")
        groups.append(pairs)
    return groups


def _draw_second(grid: mt.RandAffineGrid, intervals: list[list[tuple[float, float]]], draws: int) -> None:
    """Use up `draws` calls of `grid.randomize()`, and keep the parameters of the second, which MONAI builds from."""
    count = sum(map(len, intervals))
    shares = iter(grid.R.random_sample(draws * count).tolist()[count:])
    if draws > 1:
        drawn = [[low + (high - low) * next(shares) for low, high in group] for group in intervals]
        grid.rotate_params, grid.shear_params, grid.translate_params = drawn[:3]
        grid.scale_params = [scale + 1 for scale in drawn[3]]


def drawn_affine(grid: mt.RandAffineGrid, rank: int) -> np.ndarray:
    """The float32 matrix of the parameters that `grid` drew last."""
    matrix = rotation(rank, *(grid.rotate_params or ())[:3])
    if grid.shear_params:
        matrix = matrix.dot(create_shear(rank, grid.shear_params))
    if shift := (grid.translate_params or [])[:rank]:
        matrix[:, -1] += matrix[:, : len(shift)].dot(shift)
    if scale := (grid.scale_params or [])[:rank]:
        matrix *= scale + [1.0] * (rank + 1 - len(scale))
    return matrix.astype(np.float32)


def _affine_modes(t: mt.RandAffine, image: Volume, mode: Any, padding_mode: Any) -> _Sampling:
    if config.USE_COMPILED:
        raise Decline("MONAI's compiled resampler is in use")
    if len(t.rand_affine_grid.rotate_range) > 3:
        raise Decline("it has more than three rotation ranges")
    mode, padding_mode = t.mode if mode is None else mode, t.padding_mode if padding_mode is None else padding_mode
    extra = {"mode": mode, "padding_mode": padding_mode, "align_corners": False}
    return _Sampling(extra, warp_mode(mode, image.ndim - 1), warp_padding(padding_mode), False)


def _affine(
    image: Volume, drawn: np.ndarray | None, shape: Shape, sampling: _Sampling, resamples: bool, header: Record | None
) -> Record | None:
    size = image.size
    centred = np.eye(len(size) + 1, dtype=np.float32) if drawn is None else drawn
    matrix = about_centres(centred, size, shape)
    if resamples and sampling.mode == "nearest" and size != shape:
        _settle_ties(image, centred, shape, sampling.padding)
    if resamples and (drawn is not None or sampling.mode != "nearest"):
        sampled = matrix if image.size == size else about_centres(centred, image.size, shape)
        warp(image, shape, as_sampled(sampled, image.size), sampling.mode, sampling.padding)
    image.cast(torch.float32)
    image.move(matrix)
    extra = header and {"affine": torch.from_numpy(centred), "do_resampling": resamples, **sampling.extra}
    return record(header, size, extra)


def _settle_ties(image: Volume, centred: np.ndarray, shape: Shape, padding: Padding) -> None:
    """Bring the axes that `centred` leaves alone to their final length, with the voxels that MONAI would pick.

    Where such an axis changes its length by an odd number, every point on it is a tie. With no other motion, this is
    all the resampling that there is.
    """
    size, still = image.size, (centred == np.eye(len(centred))).all(1)
    tied = [still.all() or (still[axis] and (size[axis] - shape[axis]) % 2) for axis in range(len(size))]
    if any(tied):
        cut = tuple(length if tie else whole for whole, length, tie in zip(size, shape, tied, strict=True))
        axes = tuple(taps.centring(*pair, padding, len(size)) for pair in zip(size, cut, strict=True))
        image.resample(Filter(axes, as_warp=Warp(cut, about_centres(np.eye(len(centred)), size, cut), False, padding)))


def as_sampled(matrix: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """MONAI normalises an axis of one voxel as if it had two, which halves its coordinates."""
    return matrix * np.array([[0.5 if whole == 1 else 1] for whole in (*size, 0)]) if 1 in size else matrix


@lowers(mt.RandAffine, needs="_do_transform")
def rand_affine(t: Any, call: Call) -> None:
    (image,) = call.images()
    sampling, shape, drawn = _affine_modes(t, image, None, None), fit(t.spatial_size, image.size), None
    intervals = _intervals(t.rand_affine_grid)
    mt.RandomizableTransform.randomize(t, None)
    if t._do_transform:
        _draw_second(t.rand_affine_grid, intervals, 2)
        drawn = drawn_affine(t.rand_affine_grid, len(shape))
    elif shape == image.size and t.resampler.device is not None:
        image.to(call.context.device(t.resampler.device))
    push(image, _affine(image, drawn, shape, sampling, t._do_transform or shape != image.size, call.header(t)))


@lowers(mt.RandAffined, needs="_do_transform")
def rand_affine_d(t: Any, call: Call) -> None:
    inner, images = t.rand_affine, call.images()
    samplings = [_affine_modes(inner, image, t.mode[image.slot], t.padding_mode[image.slot]) for image in images]
    shape = fit(inner.spatial_size, images[0].size)
    others = {image.size for image in images} - {images[0].size}
    if any(len(size) != len(shape) or fit(inner.spatial_size, size) != shape for size in others):
        raise Decline("its keys differ in shape")
    grid, intervals = inner.rand_affine_grid, _intervals(inner.rand_affine_grid)
    t.randomize(None)
    fired, t._do_transform = t._do_transform, t._do_transform or shape != images[0].size
    repeats = len(images) if t._do_transform else 0  # MONAI draws once more for each key, and ignores the result
    inner.R.random_sample(1 + repeats)  # a gate that always opens
    _draw_second(grid, intervals, 1 + fired + repeats)
    drawn = drawn_affine(grid, len(shape)) if fired else None
    header, inner_header = call.header(t), call.header(inner)
    for image, sampling in zip(images, samplings, strict=True):
        if t._do_transform:
            push(image, nest(header, image, _affine(image, drawn, shape, sampling, True, inner_header)))
        else:
            skip_as_float(image, header)
