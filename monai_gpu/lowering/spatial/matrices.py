"""The matrices of MONAI's rotations and affines, with one for each row."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from monai.transforms.utils import create_shear

from monai_gpu.core.rows import Shape, as_array, distinct, each, identity
from monai_gpu.core.views import translation
from monai_gpu.tracing.products import torch_product


def _turn_parts(rank: int, planes: Sequence[tuple[int, int]]) -> np.ndarray:
    """For a turn in each plane: what stays, what goes with its cosine, and what goes with its sine."""
    parts = np.zeros((3, len(planes), rank + 1, rank + 1))
    for place, (a, b) in enumerate(planes):
        parts[1, place, [a, b], [a, b]] = 1
        parts[2, place, [b, a], [a, b]] = 1, -1
    parts[0] = identity(rank) - parts[1]
    return parts


_TURNS = {2: tuple(_turn_parts(2, [(0, 1)])), 3: tuple(_turn_parts(3, [(1, 2), (2, 0), (0, 1)]))}
_COMPOSES_SHEARS = create_shear(2, (1, 1))[1, 1] == 2  # MONAI 1.5 puts them side by side in one matrix


def rotation(rank: int, angles: np.ndarray) -> np.ndarray:
    """MONAI's rotation for each row of `angles`: by the first in 2D, and about each axis in turn in 3D."""
    stays, cosine, sine = _TURNS[rank]
    used = min(len(stays), angles.shape[1])
    if not used:
        return identity(rank)[None].repeat(len(angles), 0)
    angles = angles[:, :used, None, None]
    turns = np.cos(angles) * cosine[:used] + np.sin(angles) * sine[:used] + stays[:used]
    matrix: np.ndarray = turns[:, 0]
    for axis in range(1, used):
        matrix = matrix @ turns[:, axis]
    return matrix


def affine(rank: int, angles: np.ndarray, shears: np.ndarray, shifts: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The float32 matrices of a `RandAffineGrid`'s parameters, which have a line for each row.

    They are rounded at each step as MONAI's are. Their errors stay in the affine when the step is undone, and settle
    the ties of a resampling that is undone next.
    """
    stays, cosine, sine = _TURNS[rank]
    eye, factors = identity(rank).astype(np.float32)[None].repeat(len(angles), 0), []
    if used := min(len(stays), angles.shape[1]):
        given = torch.from_numpy(angles.T[:used, :, None, None].astype(np.float32))
        turns = given.cos().numpy() * cosine[:used, None] + given.sin().numpy() * sine[:used, None] + stays[:used, None]
        factors += list(turns.astype(np.float32))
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
    matrix = reduce(torch_product, factors or [eye])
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
