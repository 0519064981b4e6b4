"""What a backend is given and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from monai_gpu.core.planner import Pass, Reduction

MOMENTS = 5  # count, sum, sum of squares, minimum, maximum


class Job(NamedTuple):
    """A pass with the plain tensors that it reads and writes. Both are channel-first, with any strides."""

    source: torch.Tensor
    stage: Pass
    target: torch.Tensor


class Probe(NamedTuple):
    """A reduction with the plain tensor that it reads."""

    source: torch.Tensor
    stage: Reduction


class Backend(Protocol):
    """A module that runs planned stages, all on one device, without waiting for that device."""

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill each job's target."""

    def moments(self, probes: Sequence[Probe]) -> torch.Tensor:
        """Partial `MOMENTS` of sources with one number of channels, shaped (probe, channel, any parts, moment).

        They are float64 wherever the device has it. A part without voxels is (0, 0, 0, inf, -inf). A NaN voxel must
        reach the sum of squares, and may or may not reach the minimum and maximum.
        """

    def summarise(self, moments: torch.Tensor, channel_wise: bool) -> torch.Tensor:
        """Turn what `moments` gave into (probe, channel or 1, `Statistic`), contiguous and on the same device."""
