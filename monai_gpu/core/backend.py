"""What a backend is given and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
import torch

from monai_gpu.core.ops import Measure, Selection
from monai_gpu.core.ops.resampling import Grid
from monai_gpu.core.searches import Masks, Search
from monai_gpu.core.stages import Contest, Pass, Reduction, Ties
from monai_gpu.core.tensors import Tensors

MOMENTS = 5  # count, sum, spread (the sum of squared distances from their own mean), minimum, maximum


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
