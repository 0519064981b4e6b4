"""What a backend is given and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.functional import affine_grid, grid_sample

from monai_gpu.core.ops import Measure, Padding
from monai_gpu.core.rows import Shape
from monai_gpu.core.searches import Masks, Search, Selection
from monai_gpu.core.stages import Contest, Pass, Reduction, Ties
from monai_gpu.core.tensors import Tensors
from monai_gpu.utils.devices import full_precision

MOMENTS = 5  # count, sum, spread (the sum of squared distances from their own mean), minimum, maximum
_FEWEST_POINTS = 64  # torch multiplies fewer with another kernel, which may round otherwise


class Job(NamedTuple):
    """A pass with the arrays that its rows read and write, and the `statistics` that its program reads."""

    source: Tensors
    stage: Pass
    target: Tensors
    statistics: Mapping[Measure, Tensors] = MappingProxyType({})


class Probe(NamedTuple):
    """A reduction with the arrays that its rows read."""

    source: Tensors
    stage: Reduction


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


class Backend(Protocol):
    """A module that runs planned stages, all on one device, without waiting for that device.

    Attributes:
        always_packs: whether labels on the host go through `pack` too, as those on a device do, and not `count`.
    """

    always_packs: bool

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill each job's target."""

    def moments(self, probes: Sequence[Probe]) -> torch.Tensor:
        """Partial `MOMENTS` of sources with one number of channels, shaped (row, channel, any parts, moment).

        They are float64 wherever the device has it. A part without voxels is (0, 0, 0, inf, -inf). A NaN voxel must
        reach the spread, and may or may not reach the minimum and maximum. Nothing else makes a spread NaN or negative.
        """

    def summarise(self, moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
        """Turn what `moments` gave into (row, channel or 1, `Statistic`), contiguous and on the same device."""

    def sample(self, source: torch.Tensor, grid: Grid) -> torch.Tensor:
        """The channels of `source` at the points of `grid`, as float32 with any strides."""

    def argmax(self, scores: torch.Tensor, contest: Contest) -> torch.Tensor | None:
        """The winners, if one kernel can carry out the contest's ops too. Else None, and the classes `compete`."""

    def compete(
        self, scores: torch.Tensor, first: int, winners: torch.Tensor, best: torch.Tensor | None, ties: Ties
    ) -> None:
        """Let the contiguous `scores` of the classes from `first` on challenge the `winners` so far.

        `best` holds the winners' scores, and may be None if there are no other classes.
        """

    def count(self, search: Search, selections: Sequence[Selection]) -> np.ndarray | None:
        """How many voxels each selection has in each `COUNTED_BLOCK` of a search on the host, or None without a kernel.

        One more column, for the voxels after the last whole block, is the caller's to fill.
        """

    def pack(self, masks: Masks) -> None:
        """Write the bits and the counts of `masks`."""


BackendFor = Callable[[torch.device], Backend]
