"""What MONAI's own `MixUp`, `CutMix` and `CutOut` draw for a batch."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.ops import Shape, View


class Draw(NamedTuple):
    """The share that each sample keeps, its partner, and the corner that all boxes have in common."""

    weights: np.ndarray
    partners: list[int]
    corner: list[int]

    def box(self, row: int, size: Shape) -> View:
        """MONAI takes a square root whatever the rank, and adds in float32."""
        side = math.sqrt(np.float32(1) - self.weights[row])
        starts = [min(start, length) for start, length in zip(self.corner, size, strict=False)]
        stops = [math.ceil(np.float32(a) + np.float32(n * side)) for a, n in zip(starts, size, strict=False)]
        shape = [min(stop, length) - start for start, stop, length in zip(starts, stops, size, strict=False)]
        return View.crop((*starts, *[0] * (len(size) - len(starts))), (*shape, *size[len(starts) :]))


def draw(mixer: Any, count: int, shape: Shape | None) -> Draw:
    """Draw for `count` samples of `shape`, which MixUp does not look at, whatever `mixer.batch_size` says."""
    twin = copy.copy(mixer)  # which shares the generator
    twin.batch_size = count
    twin.randomize(None if shape is None else torch.empty(count, *shape, device="meta"))
    weights, partners, corner = twin._params
    return Draw(weights.numpy(), partners.tolist(), [int(start) for start in corner])
