"""What the steps that sample at coordinates share: MONAI's matrices, their ties, and the ops that follow them."""

from __future__ import annotations

import itertools
from functools import cache, lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data.utils import AFFINE_TOL
from monai.transforms.utils import create_shear
from monai.utils import TraceKeys
from torch.nn.functional import grid_sample

from monai_gpu.core.backend import Grid, Sampling
from monai_gpu.core.ops import Apply, Filter, Padding, Warp, arithmetic_dtype
from monai_gpu.core.rows import Each, Shape, Subset, as_array, distinct, each, identities, listed, shared, take
from monai_gpu.core.views import View, translation
from monai_gpu.lowering.spatial.flips import transposition
from monai_gpu.tracing import taps
from monai_gpu.tracing.arguments import warp_mode, warp_padding
from monai_gpu.tracing.history import Later, Record, push, record
from monai_gpu.tracing.metadata import torch_product
from monai_gpu.tracing.volumes import Volumes

_TIE_WIDTH = 1e-3  # voxels, within which rounding errors may pick either neighbour
_NARROW_TIE_WIDTH = 2e-5  # by chance, about one point in 8,000 lies so near to a tie
_NO_SLOPE = 1e-6  # what the cosine of a right angle comes to in float32, with room to spare
_POINTS, _MOST_TIES = 1 << 14, 5e-4
ON_TIES = "it puts many points halfway between two voxels, where rounding errors pick the nearest"
_PLANES = {2: [(0, 1)], 3: [(1, 2), (2, 0), (0, 1)]}
_COMPOSES_SHEARS = create_shear(2, (1, 1))[1, 1] == 2  # MONAI 1.5 puts them side by side in one matrix
ARGUMENTS = "mode", "padding_mode", "align_corners", "dtype"  # of a step that samples, and the items of its record
_NEGLIGIBLE = 1e-4  # voxels, by which an axis may lean over the whole image and still count as shared


def _turns(rank: int, cosines: np.ndarray, sines: np.ndarray) -> list[np.ndarray]:
    """The matrices of the turn in each plane, from a column of `cosines` and of `sines` for each."""
    count, planes = cosines.shape
    numbers = np.concatenate((identities(count, 1, np.float32)[:, 1], cosines, sines, -sines), 1)
    return [numbers.take(places, 1) for places in _turn_places(rank, planes)]


@cache
def _turn_places(rank: int, planes: int) -> list[np.ndarray]:
    """For each plane, where its matrix finds its entries among 0, 1, the cosines, the sines and their negatives."""
    matrices = [np.eye(rank + 1, dtype=np.intp) for _ in range(planes)]
    for plane, (a, b) in enumerate(_PLANES[rank][:planes]):
        matrices[plane][[a, b, b, a], [a, b, a, b]] = 2 + plane + planes * np.array([0, 0, 1, 2])
    return matrices


def rotation(rank: int, angles: np.ndarray) -> np.ndarray:
    """MONAI's rotation for each row of `angles`: by the first in 2D, and about each axis in turn in 3D."""
    if not (used := angles[:, : len(_PLANES[rank])]).shape[1]:
        return identities(len(angles), rank).copy()
    return reduce(np.matmul, _turns(rank, np.cos(used), np.sin(used)))


def affine(rank: int, angles: np.ndarray, shears: np.ndarray, shifts: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The float32 matrices of a `RandAffineGrid`'s parameters, which have a line for each row.

    They are rounded at each step as MONAI's are. Their errors stay in the affine when the step is undone, and settle
    the ties of a resampling that is undone next.
    """
    eye, factors = identities(len(angles), rank, np.float32), []
    if angles.shape[1]:
        given = torch.from_numpy(angles[:, : len(_PLANES[rank])].astype(np.float32))
        factors = _turns(rank, given.cos().numpy(), given.sin().numpy())
        factors[:2] = [reduce(np.matmul, factors[:2])]  # which adds nothing but zeros
    if shears.shape[1]:
        shear = eye
        for (a, b), amounts in zip(itertools.permutations(range(rank), 2), shears.T, strict=False):
            single = (eye if _COMPOSES_SHEARS else shear).copy()
            single[:, a, b] = amounts
            shear = torch_product(single, shear) if _COMPOSES_SHEARS else single
        factors.append(shear)
    if used := min(shifts.shape[1], rank):
        factors.append(eye.copy())
        factors[-1][:, :used, -1] = shifts[:, :used]
    matrix = reduce(torch_product, factors or [eye.copy()])
    if used := min(scales.shape[1], rank):
        matrix[..., :used] *= scales[:, None, :used].astype(np.float32)
    return matrix


def about_centres(matrix: np.ndarray, size: Any, shape: Any) -> np.ndarray:
    """The index map from `shape` to `size` for a `matrix` that has both their centres at the origin."""
    moved: np.ndarray = as_array(each(_from_centre, size, 1)) @ matrix @ as_array(each(_from_centre, shape, -1))
    return moved


@lru_cache(1024)
def _from_centre(size: Shape, sign: int) -> np.ndarray:
    return translation([sign * (whole - 1) / 2 for whole in size])


def as_sampled(matrix: np.ndarray, size: Any) -> np.ndarray:
    """MONAI normalises an axis of one voxel as if it had two, which halves its coordinates."""
    if not any(1 in one for one in distinct(size)):
        return matrix
    factors = np.array(each(lambda one: [[0.5 if whole == 1 else 1] for whole in (*one, 0)], size))
    return matrix * factors


def tied_axes(matrix: np.ndarray, shape: Shape) -> list[int]:
    """The input axes of an index map that run along one axis of the output, and have whole planes of ties."""
    found = []
    for axis, (*slopes, start) in enumerate(matrix[:-1].tolist()):
        along = [place for place, slope in enumerate(slopes) if abs(slope) > _NO_SLOPE]
        if len(along) == 1:
            points = slopes[along[0]] * np.arange(shape[along[0]]) + start
            found += [axis] if np.abs(points % 1 - 0.5).min() < _TIE_WIDTH else []
    return found


@lru_cache(256)
def has_many_ties(matrix: bytes, shape: Shape) -> bool:
    """Whether an index map puts more points on ties than chance would, as round numbers often do."""
    rows = np.frombuffer(matrix).reshape(len(shape) + 1, -1)[:-1]
    points = np.random.default_rng(0).integers(shape, size=(_POINTS, len(shape))) @ rows[:, :-1].T + rows[:, -1]
    return bool((np.abs(points % 1 - 0.5) < _NARROW_TIE_WIDTH).any(1).mean() > _MOST_TIES)


class Modes(NamedTuple):
    """How one key is sampled: as `warp` takes it, as `grid_sample` does, and as the history records it."""

    mode: str
    padding: Padding
    sampling: Sampling
    extra: dict[str, Any]


@lru_cache(256, typed=True)
def modes_of(rank: int, mode: Any, padding_mode: Any, align_corners: Any, dtype: torch.dtype) -> Modes:
    """From a transform's arguments or from its record. Declines what is not fused."""
    corners = TraceKeys.NONE if align_corners is None else align_corners
    aligned = corners not in (False, TraceKeys.NONE)
    sampling = Sampling(warp_mode(mode, rank), warp_padding(padding_mode), aligned, dtype)
    mirrors = aligned and sampling.padding is Padding.REFLECTION
    extra = {"mode": mode, "padding_mode": padding_mode, "align_corners": corners, "dtype": str(dtype).split(".")[1]}
    return Modes(sampling.mode, Padding.MIRROR if mirrors else sampling.padding, sampling, extra)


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


def resample_rows(image: Volumes, ops: Any) -> None:
    """Add a `Filter`, a `Warp` or an `Apply` for all rows, or one for each. None leaves a row as it is."""
    if type(ops) is Filter:
        image.resample(ops)
        return
    kinds = list(map(type, ops := Each(listed(ops, image.count))))
    for kind in filter(kinds.__contains__, (Filter, Warp, Apply)):
        rows = Subset.of(np.array([one is kind for one in kinds]))
        part, own = image.only(rows), take(ops, rows.rows)
        if kind is Filter:
            part.resample(Filter.stack(own))
        elif kind is Warp:
            shape, matrices = shared(Each(op.shape for op in own)), np.array([op.matrix for op in own])
            part.resample(own[0]._replace(shape=shape, matrix=matrices))
        else:
            shape = shared(Each(op.full_shape for op in own))
            part.apply(own[0]._replace(function=Each(op.function for op in own), full_shape=shape))


def move_affine_alone(image: Volumes, matrices: np.ndarray) -> None:
    """Move the affine but not the header's `pixdim`, as MONAI's inverses of rotations and affines do."""
    assert image.metadata is not None
    image.metadata.set_affines(image.metadata.current_affines(), None)
    image.move(matrices, torch_product)
    image.metadata.moved = 0


def spatial_affine(affine: Any, rank: int) -> np.ndarray:
    """An affine, or one for each row, cut or filled to `rank` axes."""
    affine = np.asarray(affine, np.float64)
    result, kept = np.tile(np.eye(rank + 1), (*affine.shape[:-2], 1, 1)), min(rank, affine.shape[-1] - 1)
    result[..., :kept, :kept], result[..., :kept, -1] = affine[..., :kept, :kept], affine[..., :kept, -1]
    return result


def resample_to(
    image: Volumes, targets: Any, shape: Any, how: Modes, header: Record | None, exact: bool = True
) -> None:
    """Bring `image`, which has metadata, to the grid of `shape` with the affine `targets`, as float32.

    Args:
        image: all rows of a key, or some.
        targets: an affine, or an array or an `Each` of one for each row.
        shape: for all rows or for each.
        how: from `modes_of`.
        header: of the record to push, if any.
        exact: whether linear interpolation repeats MONAI's rounding errors even where no filter can. If not, it is
            always a `Filter` or a `Warp`.
    """
    assert image.metadata is not None
    size, rank = image.size, image.rank
    sources = spatial_affine(image.metadata.apply_moves()[image.rows], rank)
    targets = np.broadcast_to(spatial_affine(targets, rank), sources.shape)
    matrices = each(_index_map, Each(sources), Each(targets), size, shape)
    resample_along(image, matrices, shape, how, exact)
    if moved := Subset.of(np.array([matrix is not None for matrix in matrices])):
        image.only(moved).move(np.array(take(matrices, moved.rows)), torch_product)
    image.cast_each(lambda _: torch.float32)
    push(image, record(header, size, how.extra | {"src_affine": Later(torch.from_numpy, sources)}))


def resample_along(image: Volumes, matrices: Each, shape: Any, how: Modes, exact: bool) -> None:
    """Add the ops of MONAI's `AffineTransform` for each row's index map, or None. The affine stays as it is."""
    rows = each(_row, matrices, image.size, shape, how, exact and not image.lazy, image.channels)
    axes, ops = map(Each, zip(*rows, strict=True))
    if shared(axes) != tuple(range(image.rank)):
        image.view(View.stack(each(transposition, image.size, axes)), moves=False)
    resample_rows(image, ops)


def _index_map(source: np.ndarray, target: np.ndarray, size: Shape, shape: Shape) -> np.ndarray | None:
    """From the new indices to the old, or None where MONAI takes the two grids for one."""
    try:
        matrix = spatial_affine(np.linalg.solve(source, target), len(size))
    except np.linalg.LinAlgError:
        raise ValueError(f"The image's affine cannot be inverted. Mend the header of its file:\n{source}") from None
    if not np.isfinite(matrix).all() or min(shape) < 1:
        raise ValueError(f"There is no resampling to the size {shape}, from the affine\n{source}\nto\n{target}")
    close = partial(np.allclose, atol=AFFINE_TOL)
    return None if size == shape and (close(source, target) or close(matrix, np.eye(len(size) + 1))) else matrix


def _row(
    matrix: np.ndarray | None, size: Shape, shape: Shape, how: Modes, exact: bool, channels: Shape
) -> tuple[Shape, Filter | Warp | Apply | None]:
    """One row's resampling: an order of its axes, and then an op."""
    rank, sampling, as_they_are = len(size), how.sampling, tuple(range(len(size)))
    if matrix is None:
        return as_they_are, None
    linear, theta = how.mode != "nearest", taps.normalised(matrix, size, shape, sampling)
    factors = theta.numpy()[::-1, -2::-1]
    axes = tuple(np.abs(matrix[:-1, :-1]).argmax(0).tolist())  # the input axis that each output axis runs along
    leans = np.abs(factors).astype(np.float64)
    leans[axes, as_they_are] = 0
    leans = leans.sum(1) * size / 2
    indices = taps.index_matrix(theta, size, shape, sampling.align_corners)
    warp = Warp(shape, indices, linear, how.padding)
    is_shared = sampling.mode != "bicubic" and len(set(axes)) == rank and leans.max() < _NEGLIGIBLE
    if is_shared and (not leans.any() or (not exact if linear else _is_clear_of_ties(warp, leans))):
        offsets = theta.numpy()[::-1, -1]
        lines = tuple(
            taps.axis_taps(float(factors[axis, place]), float(offsets[axis]), size[axis], length, rank, sampling)
            for place, (axis, length) in enumerate(zip(axes, shape, strict=True))
        )
        return axes, Filter(lines, as_warp=warp._replace(matrix=indices[[*axes, rank]]), shape=shape)
    if sampling.mode == "linear" and not exact:
        return as_they_are, warp
    return as_they_are, Apply(Grid(theta, shape, sampling), channels + shape, torch.float32, linear, resamples=True)


def _is_clear_of_ties(warp: Warp, leans: np.ndarray) -> bool:
    """Whether axes that lean so far off their own pick the same voxels as if they did not."""
    for row, lean in zip(warp.matrix[:-1], leans, strict=True):
        place = np.abs(row[:-1]).argmax()
        points = row[place] * np.arange(warp.shape[place]) + row[-1]
        if lean and np.abs(points % 1 - 0.5).min() < 2 * lean + _NEGLIGIBLE:
            return False
    return True
