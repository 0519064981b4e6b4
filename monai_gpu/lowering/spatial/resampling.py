"""MONAI's `spatial_resample`: from the grid of an image's affine to that of another."""

from __future__ import annotations

from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data.utils import AFFINE_TOL
from monai.utils import TraceKeys

from monai_gpu.core.ops import Apply, Filter, Padding, Warp
from monai_gpu.core.ops.resampling import Grid, Sampling
from monai_gpu.core.rows import Each, Shape, Subset, each, identity, listed, shared, take
from monai_gpu.core.views import View
from monai_gpu.tracing import grids
from monai_gpu.tracing.arguments import check_uncompiled, warp_mode, warp_padding, working_dtype
from monai_gpu.tracing.history import Later, Record, push, record
from monai_gpu.tracing.products import torch_product
from monai_gpu.tracing.volumes import Volumes

_NEGLIGIBLE = 1e-4  # voxels, by which an axis may lean over the whole image and still count as shared


class Resampler(NamedTuple):
    """The arguments of a `SpatialResample`, as ops take them and as its history records them."""

    sampling: Sampling
    extra: dict[str, Any]


def resampler(image: Volumes, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any) -> Resampler:
    """Declines what is not fused."""
    check_uncompiled()
    precision = working_dtype(dtype, image.dtype)
    extra = {
        "dtype": str(precision).removeprefix("torch."),
        "mode": mode.value if isinstance(mode, Enum) else mode,
        "padding_mode": padding_mode.value if isinstance(padding_mode, Enum) else padding_mode,
        "align_corners": TraceKeys.NONE if align_corners is None else align_corners,
    }
    return Resampler(
        Sampling(warp_mode(mode, image.rank), warp_padding(padding_mode), bool(align_corners), precision), extra
    )


def spatial_affine(affine: Any, rank: int) -> np.ndarray:
    """An affine, or one for each row, cut or filled to `rank` axes."""
    affine = np.asarray(affine, np.float64)
    result, kept = np.tile(identity(rank), (*affine.shape[:-2], 1, 1)), min(rank, affine.shape[-1] - 1)
    result[..., :kept, :kept], result[..., :kept, -1] = affine[..., :kept, :kept], affine[..., :kept, -1]
    return result


def resample_to(
    image: Volumes, targets: Any, shape: Any, how: Resampler, header: Record | None, exact: bool = True
) -> None:
    """Bring `image`, which has metadata, to the grid of `shape` with the affine `targets`, as float32.

    Args:
        image: all rows of a key, or some.
        targets: an affine, or an array or an `Each` of one for each row.
        shape: for all rows or for each.
        how: from `resampler`.
        header: of the record to push, if any.
        exact: whether linear interpolation repeats MONAI's rounding errors even where no filter can. If not, it is
            always a `Filter` or a `Warp`.
    """
    assert image.metadata is not None
    size, rank = image.size, image.rank
    sources = spatial_affine(image.metadata.apply_moves()[image.rows], rank)
    targets = np.broadcast_to(spatial_affine(targets, rank), sources.shape)
    matrices = each(_index_map, Each(sources), Each(targets), size, shape)
    resample_along(image, matrices, shape, how.sampling, exact)
    if moved := Subset.of(np.array([matrix is not None for matrix in matrices])):
        image.only(moved).move(np.array(take(matrices, moved.rows)), torch_product)
    image.cast_each(lambda _: torch.float32)
    push(image, record(header, size, how.extra | {"src_affine": Later(torch.from_numpy, sources)}))


def resample_along(image: Volumes, matrices: Each, shape: Any, sampling: Sampling, exact: bool) -> None:
    """Add the ops of MONAI's `AffineTransform` for each row's index map, or None. The affine stays as it is."""
    found = each(_row, matrices, image.size, shape, sampling, exact and not image.lazy, image.channels)
    kinds = [row and (row.axes, type(row.op)) for row in found]
    for kind in dict.fromkeys(filter(None, kinds)):
        rows = Subset.of(np.array([one == kind for one in kinds]))
        _add(image.only(rows), kind[0], Each(row.op for row in take(found, rows.rows)))


def _index_map(source: np.ndarray, target: np.ndarray, size: Shape, shape: Shape) -> np.ndarray | None:
    """From the new indices to the old, or None where MONAI takes the two grids for one."""
    try:
        matrix = spatial_affine(np.linalg.solve(source, target), len(size))
    except np.linalg.LinAlgError:
        raise ValueError(f"The image's affine cannot be inverted. Mend the header of its file:\n{source}") from None
    if not np.isfinite(matrix).all() or min(shape) < 1:
        raise ValueError(f"There is no resampling to the size {shape}, from the affine\n{source}\nto\n{target}")
    close = partial(np.allclose, atol=AFFINE_TOL)
    return None if size == shape and (close(source, target) or close(matrix, identity(len(size)))) else matrix


class _Row(NamedTuple):
    """One row's resampling: an order of its axes, and then an op."""

    axes: Shape
    op: Filter | Warp | Apply


def _row(
    matrix: np.ndarray | None, size: Shape, shape: Shape, sampling: Sampling, exact: bool, channels: Shape
) -> _Row | None:
    if matrix is None:
        return None
    rank, theta = len(size), grids.normalised(matrix, size, shape, sampling)
    linear, as_they_are = sampling.mode != "nearest", tuple(range(rank))
    factors = theta.numpy()[::-1, -2::-1]
    axes = tuple(np.abs(matrix[:-1, :-1]).argmax(0).tolist())  # the input axis that each output axis runs along
    leans = np.abs(factors).astype(np.float64)
    leans[axes, as_they_are] = 0
    leans = leans.sum(1) * size / 2
    mirrors = sampling.align_corners and sampling.padding is Padding.REFLECTION
    indices = grids.index_matrix(theta, size, shape, sampling.align_corners)
    warp = Warp(shape, indices, linear, Padding.MIRROR if mirrors else sampling.padding)
    is_shared = sampling.mode != "bicubic" and len(set(axes)) == rank and leans.max() < _NEGLIGIBLE
    if is_shared and (not leans.any() or (not exact if linear else _is_clear_of_ties(warp, leans))):
        offsets = theta.numpy()[::-1, -1]
        taps = tuple(
            grids.axis_taps(float(factors[axis, place]), float(offsets[axis]), size[axis], length, rank, sampling)
            for place, (axis, length) in enumerate(zip(axes, shape, strict=True))
        )
        return _Row(axes, Filter(taps, as_warp=warp._replace(matrix=indices[[*axes, rank]]), shape=shape))
    if sampling.mode == "linear" and not exact:
        return _Row(as_they_are, warp)
    return _Row(
        as_they_are, Apply(Grid(theta, shape, sampling), channels + shape, torch.float32, linear, resamples=True)
    )


def _is_clear_of_ties(warp: Warp, leans: np.ndarray) -> bool:
    """Whether axes that lean so far off their own pick the same voxels as if they did not."""
    for row, lean in zip(warp.matrix[:-1], leans, strict=True):
        place = np.abs(row[:-1]).argmax()
        points = row[place] * np.arange(warp.shape[place]) + row[-1]
        if lean and np.abs(points % 1 - 0.5).min() < 2 * lean + _NEGLIGIBLE:
            return False
    return True


def _add(image: Volumes, axes: Shape, ops: Each) -> None:
    if axes != tuple(range(image.rank)):
        turns = [
            View.of(tuple(size[axis] for axis in axes), axes, (0,) * image.rank, (1,) * image.rank)
            for size in listed(image.size, image.count)
        ]
        image.view(View.stack(Each(turns)), moves=False)  # the affine moves once, for the whole resampling
    like = ops[0]
    if type(like) is Filter:
        image.resample(Filter.stack(ops))
    elif type(like) is Warp:
        shape, matrices = shared(Each(op.shape for op in ops)), np.array([op.matrix for op in ops])
        image.resample(like._replace(shape=shape, matrix=matrices))
    else:
        shape = shared(Each(op.full_shape for op in ops))
        image.apply(like._replace(function=Each(op.function for op in ops), full_shape=shape))
