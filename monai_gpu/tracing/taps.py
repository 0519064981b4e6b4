"""The `Taps` of paddings, of `F.interpolate`'s modes, of MONAI's Gaussian and of its resampling between grids.

Rounding errors matter in the last. From 1 mm to 1.5 mm every second point is a tie between two labels. Every other one
lies on a voxel, where an error of 1e-14 makes a zero beside the foreground nonzero, and later steps count such voxels.
"""

from __future__ import annotations

import itertools
import math
from array import array
from functools import cache

import numpy as np
import torch
from monai.networks.layers import AffineTransform, gaussian_1d
from monai.networks.utils import to_norm_affine
from torch.nn.functional import grid_sample, interpolate

from monai_gpu.core.backend import Sampling, grid_line
from monai_gpu.core.ops import Padding, Taps
from monai_gpu.core.rows import Shape
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.devices import full_precision

_cached = array_cache(2048)
_LONGEST_AXIS = 1_000_000


def check_length(size: int, length: int) -> None:
    """Refuse to make an axis of `size` absurdly long. Its taps alone could take all memory."""
    if length > max(size, _LONGEST_AXIS):
        raise ValueError(
            f"An axis of {size:,} voxels would grow to {length:,}, but the limit is {_LONGEST_AXIS:,}. Check the "
            "step's sizes, spacings and zoom factors."
        )


@_cached
def pad_rows(size: int, before: int, after: int, mode: str) -> np.ndarray:
    """The input index of each voxel after `np.pad`; -1 stands for the constant."""
    check_length(size, size + before + after)
    if mode == "constant":
        return np.pad(np.arange(size), (before, after), constant_values=-1)
    return np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]


@_cached
def padding(size: int, before: int, after: int, mode: str) -> Taps:
    return Taps.copying(pad_rows(size, before, after, mode))


def _banded(indices: np.ndarray, weights: np.ndarray, size: int) -> Taps:
    """Taps from a row of `indices` and `weights` for each tap, where indices past the ends mean the edge voxel."""
    indices = indices.clip(0, size - 1)
    merged = np.zeros(weights.shape, np.float32)
    np.add.at(merged, (indices - indices[0], np.arange(indices.shape[1])), weights)
    return Taps(indices[0], indices[-1] - indices[0] + 1, merged)


@_cached
def resizing(size: int, length: int, mode: str, align_corners: bool, beside: tuple[int, ...]) -> Taps:
    """One axis of `F.interpolate` from `size` to `length`. `beside` is what `resizing_context` gives."""
    check_length(size, length)
    outputs = np.arange(length)
    if mode.startswith("nearest"):
        # Where a voxel's edge meets a sampling point, rounding moves a whole plane. So torch itself is asked.
        ramp = torch.arange(size, dtype=torch.float32, device="cpu").view(1, 1, size, *[1] * len(beside))
        return Taps.copying(interpolate(ramp, (length, *beside), mode=mode).view(length, -1)[:, 0].long().numpy())
    if mode == "area":
        first = outputs * size // length
        count = -(-(outputs + 1) * size // length) - first
        return Taps(first, count, np.ones((count.max(), length), np.float32), count)
    if size == length and mode == "linear":
        return unchanged(size)
    if align_corners:
        points = outputs.astype(np.float32) * np.float32((size - 1) / max(length - 1, 1) if length > 1 else 0)
    else:
        points = (outputs + 0.5).astype(np.float32) * np.float32(size / length) - np.float32(0.5)
    if mode == "linear":
        points = np.maximum(points, 0)
    below = np.floor(points)
    offsets = np.array([[0], [1]] if mode == "linear" else [[-1], [0], [1], [2]])
    distance = np.abs(points - below - offsets)
    return _banded(below.astype(int) + offsets, 1 - distance if mode == "linear" else _cubic(distance), size)


def resizing_context(shape: tuple[int, ...], axis: int, mode: str) -> tuple[int, ...]:
    """Stand-ins for an output's other axes. In 2D their size selects between two kernels that round differently."""
    if not mode.startswith("nearest"):
        return ()
    return (min(shape[1 - axis], 129),) if len(shape) == 2 else (1, 1)


def _cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


@_cached
def centred(size: int, length: int, padding: Padding, rank: int) -> Taps:
    """One axis of MONAI's nearest-neighbour identity grid of `length` over `size`.

    Where the two differ in parity, every point is a tie that rounding errors settle. So this repeats MONAI's sums.
    """
    check_length(size, length)
    return nearest(size, np.arange(length) - (length - 1) / 2, padding, rank)


def nearest(size: int, centred: np.ndarray, padding: Padding, rank: int) -> Taps:
    """One axis of MONAI's `Resample` by nearest neighbour, at coordinates from the centre of `size`."""
    points = torch.from_numpy(centred) * (2.0 / max(2, size))
    grid = torch.stack([points, *[torch.zeros_like(points)] * (rank - 1)], -1).view(*[1] * rank, -1, rank)
    ramp = torch.arange(1, size + 1, dtype=points.dtype, device="cpu").view(*[1] * (rank + 1), size)
    found = grid_sample(ramp, grid, "nearest", padding.name.lower(), align_corners=False)
    return Taps.copying(found.flatten().long().numpy() - 1)


def linear(size: int, centred: np.ndarray, padding: Padding) -> Taps:
    """Like `nearest`, with linear interpolation."""
    points = centred * (size / max(2, size)) + (size - 1) / 2
    if padding is Padding.REFLECTION:
        points = np.abs((points + 0.5 + size) % (2 * size) - size) - 0.5
    points = points.clip(-1, size) if padding is Padding.ZEROS else points.clip(0, size - 1)
    below = np.floor(points)
    return Taps(below.astype(int), np.full(len(points), 2), np.stack([1 - (points - below), points - below]))


@_cached
def unchanged(size: int) -> Taps:
    """The axis of a weighted filter that changes nothing."""
    return Taps(np.arange(size), np.ones(size, int), np.ones((1, size), np.float32))


def gaussian(size: int, sigma: float, approx: str = "erf", truncated: float = 4.0) -> Taps:
    """One axis of MONAI's `GaussianFilter`, which pads with zeros. The numbers are rounded to float32 as its are."""
    (sigma,) = array("f", [sigma])
    if approx != "erf" or sigma <= 0:
        return Taps.sliding(size, gaussian_1d(torch.tensor(sigma, device="cpu"), truncated, approx).tolist())
    reach, scale = int(max(sigma * truncated, 0.5) + 0.5), sigma * math.sqrt(2)
    edges = array("f", [math.erf((face + 0.5) / scale) for face in range(reach + 1)])
    side = [(far - near) / 2 for near, far in itertools.pairwise(edges)]
    return Taps.sliding(size, [*side[::-1], edges[0], *side])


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
