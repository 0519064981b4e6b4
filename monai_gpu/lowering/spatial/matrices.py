"""The matrices of MONAI's rotations and affines, with one for each row, and the ties that they put points on."""

from __future__ import annotations

import itertools
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
import torch
from monai.transforms.utils import create_shear

from monai_gpu.core.rows import Shape, as_array, distinct, each, identity
from monai_gpu.core.views import translation
from monai_gpu.tracing.metadata import torch_product
from monai_gpu.utils.caching import array_cache

_TIE_WIDTH = 1e-3  # voxels, within which rounding errors may pick either neighbour
_NARROW_TIE_WIDTH = 2e-5  # by chance, about one point in 8,000 lies so near to a tie
_NO_SLOPE = 1e-6  # what the cosine of a right angle comes to in float32, with room to spare
_POINTS, _MOST_TIES = 1 << 14, 5e-4
ON_TIES = "it puts many points halfway between two voxels, where rounding errors pick the nearest"
_PLANES = {2: [(0, 1)], 3: [(1, 2), (2, 0), (0, 1)]}
_COMPOSES_SHEARS = create_shear(2, (1, 1))[1, 1] == 2  # MONAI 1.5 puts them side by side in one matrix


def _turns(rank: int, cosines: np.ndarray, sines: np.ndarray) -> list[np.ndarray]:
    """The matrices of the turn in each plane, from a column of `cosines` and of `sines` for each."""
    count, planes = cosines.shape
    numbers = np.concatenate((_identities(count, 1)[:, 1], cosines, sines, -sines), 1)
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
        return identity(rank)[None].repeat(len(angles), 0)
    return reduce(np.matmul, _turns(rank, np.cos(used), np.sin(used)))


def affine(rank: int, angles: np.ndarray, shears: np.ndarray, shifts: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The float32 matrices of a `RandAffineGrid`'s parameters, which have a line for each row.

    They are rounded at each step as MONAI's are. Their errors stay in the affine when the step is undone, and settle
    the ties of a resampling that is undone next.
    """
    eye, factors = _identities(len(angles), rank), []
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


@array_cache(64)
def _identities(count: int, rank: int) -> np.ndarray:
    return identity(rank).astype(np.float32)[None].repeat(count, 0)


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
