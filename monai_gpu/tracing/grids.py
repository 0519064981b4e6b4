"""Resampling from one grid to another, at the very coordinates that MONAI's `AffineTransform` works out.

Their rounding errors matter. From 1 mm to 1.5 mm every second point is a tie between two labels. Every other one lies
on a voxel, where an error of 1e-14 makes a zero beside the foreground nonzero, and later steps count such voxels.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from monai.networks.layers import AffineTransform
from monai.networks.utils import to_norm_affine
from torch.nn.functional import affine_grid, grid_sample

from monai_gpu import backends
from monai_gpu.backends import table
from monai_gpu.core.ops import Padding, Taps
from monai_gpu.core.rows import Shape
from monai_gpu.core.tensors import is_ordinary
from monai_gpu.tracing.taps import check_length
from monai_gpu.utils import transfer
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.precision import full_precision

_SLAB_VOXELS = {"cpu": 1 << 15}  # whose coordinates stay in the cache
_DEVICE_SLAB_VOXELS = 1 << 23
_FEWEST_POINTS = 64  # torch multiplies fewer with another kernel, which may round otherwise


class Sampling(NamedTuple):
    """How `grid_sample` is called. `mode` is one of `warp_mode`'s, and `dtype` that of the coordinates."""

    mode: str
    padding: Padding
    align_corners: bool
    dtype: torch.dtype

    def __call__(self, source: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        mode = "bilinear" if self.mode == "linear" else self.mode
        return grid_sample(source[None], points[None], mode, self.padding.name.lower(), self.align_corners)[0]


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


@full_precision()
def _line(scale: float, offset: float, length: int, rank: int, align_corners: bool, dtype: torch.dtype) -> torch.Tensor:
    """The `length` points of an `affine_grid` along its last axis. Their other coordinates are 0."""
    theta = torch.zeros(1, rank, rank + 1, dtype=dtype, device="cpu")
    theta[0, 0, 0], theta[0, 0, -1] = scale, offset
    across = [max(2, _FEWEST_POINTS // length), 2][: rank - 1]
    if length == 1 and align_corners:  # torch warns of these, and puts the one point at 0
        theta[0, 0, 0], length, align_corners = 0, 1, False
    points = affine_grid(theta, [1, 1, *across, length], align_corners)
    return points[0, :1] if rank == 2 else points[0, :1, :1]


@array_cache(256)
def axis_taps(scale: float, offset: float, size: int, length: int, rank: int, sampling: Sampling) -> Taps:
    """One axis of a resampling whose `theta` has just this `scale` and `offset` for it. torch itself is asked."""
    points = _line(scale, offset, length, rank, sampling.align_corners, sampling.dtype)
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


def axis_points(shape: Shape, sampling: Sampling) -> list[torch.Tensor]:
    """The coordinates from -1 to 1 that `affine_grid` starts from, along each axis of `shape`."""
    return [_line(1, 0, length, 2, sampling.align_corners, sampling.dtype)[0, :, 0] for length in shape]


def sample(source: torch.Tensor, theta: torch.Tensor, shape: Shape, sampling: Sampling) -> torch.Tensor:
    """MONAI's own sums for any `theta`, without the coordinates of all voxels at once. The result is float32."""
    has_kernel = sampling.dtype is torch.float64 and sampling.padding is not Padding.REFLECTION and len(shape) == 3
    is_readable = source.is_cpu and source.dtype in table.DTYPES and is_ordinary(source)
    if has_kernel and is_readable and (fuses := _torch_fuses_sums()) is not None:
        return _sample_in_kernel(source, theta, shape, sampling, fuses)
    return _sample_in_slabs(source, theta, shape, sampling)


@cache
def _torch_fuses_sums() -> bool | None:
    """Whether torch multiplies a point by `theta` with fused multiply-adds. None if the kernel cannot do as it does.

    That is up to its BLAS: MKL does on Intel's CPUs, and not on AMD's.
    """
    if backends.choose(None, torch.device("cpu")) != "numba":
        return None
    matrix = np.diag([1.5, 0.5, 2.5, 1]) + np.pad(np.sin(np.arange(12.0)).reshape(3, 4), ((0, 1), (0, 0))) * 1e-16
    sampling, size, shape = Sampling("nearest", Padding.BORDER, False, torch.float64), (29, 11, 47), (19, 21, 18)
    voxels = torch.arange(math.prod(size), dtype=torch.float32, device="cpu").view(1, *size)
    given = voxels, normalised(matrix, size, shape, sampling), shape, sampling
    wanted = _sample_in_slabs(*given)
    return next((fuses for fuses in (True, False) if torch.equal(_sample_in_kernel(*given, fuses), wanted)), None)


def _sample_in_kernel(
    source: torch.Tensor, theta: torch.Tensor, shape: Shape, sampling: Sampling, fuses: bool
) -> torch.Tensor:
    from monai_gpu.backends.numba_backend import grid_sampling

    options = sampling.mode == "linear", sampling.padding is Padding.BORDER, sampling.align_corners
    return grid_sampling.sample(source, theta, axis_points(shape, sampling), *options, fuses)


@full_precision()
def _sample_in_slabs(source: torch.Tensor, theta: torch.Tensor, shape: Shape, sampling: Sampling) -> torch.Tensor:
    theta, *axes = transfer.upload([theta, *axis_points(shape, sampling)], source.device)
    source, rank = source.to(theta.dtype), len(shape)
    theta = theta.double() if theta.is_cuda else theta  # so that not even the last digit depends on TF32
    result = source.new_empty((len(source), *shape), dtype=torch.float32)
    height = max(1, _SLAB_VOXELS.get(source.device.type, _DEVICE_SLAB_VOXELS) // math.prod(shape[1:]))
    base = theta.new_ones((min(height, shape[0]), *shape[1:], rank + 1))
    for axis in range(1, rank):
        base[..., rank - 1 - axis] = axes[axis].view(-1, *[1] * (rank - 1 - axis))
    for top in range(0, shape[0], height):
        part = base[: shape[0] - top]
        part[..., rank - 1] = axes[0][top : top + height].view(-1, *[1] * (rank - 1))
        points = part.view(1, -1, rank + 1).bmm(theta.T[None]).to(source.dtype)
        result[:, top : top + height] = sampling(source, points.view(*part.shape[:-1], rank))
    return result
