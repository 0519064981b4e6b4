"""What a backend is given and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch

from monai_gpu.core.ops import Measure
from monai_gpu.core.stages import Pass, Reduction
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
    """A module that runs planned stages, all on one device, without waiting for that device."""

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill each job's target."""

    def moments(self, probes: Sequence[Probe]) -> torch.Tensor:
        """Partial `MOMENTS` of sources with one number of channels, shaped (row, channel, any parts, moment).

        They are float64 wherever the device has it. A part without voxels is (0, 0, 0, inf, -inf). A NaN voxel must
        reach the spread, and may or may not reach the minimum and maximum. Nothing else makes a spread NaN or negative.
        """

    def summarise(self, moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
        """Turn what `moments` gave into (row, channel or 1, `Statistic`), contiguous and on the same device."""


BackendFor = Callable[[torch.device], Backend]
