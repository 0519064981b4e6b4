"""The points at which torch's `affine_grid` and `grid_sample` resample, to their last digit."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn.functional import affine_grid, grid_sample

from monai_gpu.core.ops.resampling import Padding
from monai_gpu.core.rows import Shape
from monai_gpu.utils.precision import full_precision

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


class Grid(NamedTuple):
    """The points of `shape` that `affine_grid` makes of `theta`, and how they are sampled."""

    theta: torch.Tensor
    shape: Shape
    sampling: Sampling

    def axes(self) -> list[torch.Tensor]:
        """The coordinates from -1 to 1 that `affine_grid` starts from, along each axis."""
        return [grid_line(1, 0, length, 2, self.sampling)[0, :, 0] for length in self.shape]


@full_precision()
def grid_line(scale: float, offset: float, length: int, rank: int, sampling: Sampling) -> torch.Tensor:
    """The `length` points of an `affine_grid` along its last axis. Their other coordinates are 0."""
    theta, align_corners = torch.zeros(1, rank, rank + 1, dtype=sampling.dtype, device="cpu"), sampling.align_corners
    theta[0, 0, 0], theta[0, 0, -1] = scale, offset
    across = [max(2, _FEWEST_POINTS // length), 2][: rank - 1]
    if length == 1 and align_corners:  # torch warns of these, and puts the one point at 0
        theta[0, 0, 0], length, align_corners = 0, 1, False
    points = affine_grid(theta, [1, 1, *across, length], align_corners)
    return points[0, :1] if rank == 2 else points[0, :1, :1]
