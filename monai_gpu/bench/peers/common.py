"""What several peers need."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch
from torch.utils.data import default_collate

from monai_gpu.bench.outline import Chance, Sample


def amount(chance: Chance | None) -> float | None:
    """The amount of a step, or None if it does not fire."""
    return random.uniform(chance.low, chance.high) if chance and random.random() < chance.prob else None


def stack(samples: Sequence[Sample]) -> Sample:
    batch: Sample = default_collate(list(samples))
    return batch


def centre(data: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """A view of the middle of the last axes."""
    for axis, length in enumerate(size, -len(size)):
        data = data.narrow(axis, data.shape[axis] // 2 - length // 2, length)
    return data
