"""What MONAI's own `MixUp`, `CutMix` and `CutOut` draw for a batch."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.rows import Shape
from monai_gpu.integrations import private


class Draw(NamedTuple):
    """The share that each sample keeps, its partner, and the corner that all boxes have in common."""

    weights: np.ndarray
    partners: np.ndarray
    corner: list[int]

    def boxes(self, size: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Each row's box, as starts and sizes. MONAI takes a square root whatever the rank, and adds in float32."""
        cut = min(len(size), len(self.corner))
        sizes = np.array([size] * len(self.weights), np.int64)
        starts = np.zeros_like(sizes)
        starts[:, :cut] = np.minimum(self.corner[:cut], size[:cut])
        sides = np.sqrt((np.float32(1) - self.weights).astype(np.float64))[:, None] * size[:cut]
        stops = np.ceil(starts[:, :cut].astype(np.float32) + sides.astype(np.float32))
        sizes[:, :cut] = np.minimum(stops, size[:cut]) - starts[:, :cut]
        return starts, sizes


def draw(mixer: Any, count: int, shape: Shape | None) -> Draw:
    """Draw for `count` samples of `shape`, which MixUp does not look at, whatever `mixer.batch_size` says."""
    private.require(type(mixer))
    twin = copy.copy(mixer)  # which shares the generator
    twin.batch_size = count
    twin.randomize(None if shape is None else torch.empty(count, *shape, device="meta"))
    weights, partners, corner = twin._params
    return Draw(weights.numpy(), np.asarray(partners), [int(start) for start in corner])
