"""A workload in words that belong to no library, from which each peer builds its own chain, and what peers share."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

Sample = dict[str, torch.Tensor]  # "image", and "label" where the workload has one


def plain(data: Any) -> Sample:
    """A sample or a batch as a dictionary of plain tensors."""
    items = data if isinstance(data, dict) else {"image": data}
    return {key: item.as_subclass(torch.Tensor) for key, item in items.items()}


class Chance(NamedTuple):
    """A step that fires with probability `prob`, by an amount from `low` to `high`."""

    prob: float
    low: float
    high: float


@dataclass(frozen=True)
class Outline:
    """The steps of a chain, in their order. Images are interpolated linearly, and labels by nearest neighbour.

    Attributes:
        size: the spatial size of the result. After a rotation or zoom, the centre is kept.
        crop: whether a patch is cut at a random place.
        label_crops: how many patches are cut around voxels of the label, half of them foreground.
        rotate: in radians, about each axis.
        blur: the standard deviation, in voxels.
        normalise: whether each channel's nonzero voxels get mean 0 and variance 1.
        scale: a factor for the intensities.
        noise: its standard deviation.
        flips: the axes that each flip with `flip_prob`.
        turn: by quarter turns.
    """

    size: tuple[int, ...]
    crop: bool = False
    label_crops: int = 0
    rotate: Chance | None = None
    zoom: Chance | None = None
    blur: Chance | None = None
    normalise: bool = False
    scale: Chance | None = None
    shift: Chance | None = None
    noise: Chance | None = None
    gamma: Chance | None = None
    flips: tuple[int, ...] = ()
    flip_prob: float = 0.5
    turn: Chance | None = None

    @property
    def steps(self) -> set[str]:
        return {one.name for one in fields(self) if getattr(self, one.name)} - {"size", "flip_prob"}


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
