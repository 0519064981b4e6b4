"""Resampling from one grid to another, at the very coordinates that MONAI's `AffineTransform` works out.

Their rounding errors matter. From 1 mm to 1.5 mm every second point is a tie between two labels. Every other one lies
on a voxel, where an error of 1e-14 makes a zero beside the foreground nonzero, and later steps count such voxels.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from monai.networks.layers import AffineTransform
from monai.networks.utils import to_norm_affine

from monai_gpu.core.ops import Taps
from monai_gpu.core.ops.resampling import Sampling, grid_line
from monai_gpu.core.rows import Shape
from monai_gpu.tracing.taps import check_length
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.devices import full_precision


@cache
@full_precision()
def monai_shrinks_aligned_warps() -> bool:
    """Older versions build the matrix for `align_corners=False` whatever they sample with."""
    ramp = torch.arange(4.0, device="cpu").expand(1, 1, 4, 4)
    shift = torch.tensor([[1.0, 0, 0], [0, 1, 1], [0, 0, 1]], device="cpu")
    return bool(AffineTransform(align_corners=True)(ramp, shift)[0, 0, 1, 0] < 0.9)


@full_precision()
def normalised(matrix: np.ndarray, size: Shape, shape: Shape, sampling: Sampling) -> torch.Tensor:
    """What `affine_grid` takes for an index `matrix`: for coordinates from -1 to 1, with the last axis first."""
    for pair in zip(size, shape, strict=True):
        check_length(*pair)
    corners = sampling.align_corners and not monai_shrinks_aligned_warps()
    theta = to_norm_affine(torch.from_numpy(matrix).to(sampling.dtype)[None], size, shape, corners)[0]
    order = list(reversed(range(len(size))))
    return theta[order][:, [*order, len(size)]]


def index_matrix(theta: torch.Tensor, size: Shape, shape: Shape, align_corners: bool) -> np.ndarray:
    """The map from output indices to input coordinates that sampling by `theta` amounts to."""

    def to_indices(lengths: Shape) -> np.ndarray:
        halves = (np.array(lengths) - align_corners) / 2
        matrix = np.diag([*halves, 1.0])
        matrix[:-1, -1] = (np.array(lengths) - 1) / 2
        return matrix

    order, matrix = list(reversed(range(len(size)))), np.eye(len(size) + 1)
    matrix[:-1] = theta.double().numpy()[order][:, [*order, len(size)]]
    result: np.ndarray = to_indices(size) @ matrix @ np.linalg.pinv(to_indices(shape))
    return result


@array_cache(256)
def axis_taps(scale: float, offset: float, size: int, length: int, rank: int, sampling: Sampling) -> Taps:
    """One axis of a resampling whose `theta` has just this `scale` and `offset` for it. torch itself is asked."""
    points = grid_line(scale, offset, length, rank, sampling)
    numbers = torch.arange(1, size + 1, dtype=sampling.dtype, device="cpu")

    def sampled(*lines: torch.Tensor) -> np.ndarray:
        return sampling(torch.stack(lines).view(len(lines), *[1] * (rank - 1), size), points).flatten(1).numpy()

    if sampling.mode == "nearest":
        return Taps.copying(sampled(numbers)[0].astype(int) - 1)
    # Of two neighbours one is odd and one even, so sampling each kind alone shows its weight and its number.
    odd = numbers % 2
    weights, sums = np.split(sampled(odd, 1 - odd, numbers * odd, numbers * (1 - odd)).astype(np.float64), 2)
    found = np.rint(np.divide(sums, weights, out=np.full_like(sums, size + 1), where=weights > 0)).astype(int) - 1
    first, inside = found.min(0), weights.any(0)
    weights = np.where(found[0] < found[1], weights, weights[::-1])
    rounded = np.rint(weights * 2**24) / 2**24  # they add up to exactly 1 in float32, so equal labels stay whole
    count = np.minimum(size - first, np.where((weights[1] > 0) | (weights[0] == 1), 2, 1))
    rounded = np.where(rounded > 0, rounded, weights).astype(np.float32)
    return Taps(first * inside, count * inside, rounded, unrounded=weights)
