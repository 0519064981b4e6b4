"""Whether fusing some steps is quicker for one sample than running them as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.batch.steps import Step, walk
from monai_gpu.utils.arrays import plain_torch

_FEWEST_VOXELS = 1 << 16


def only_slices(transform: Any) -> bool:
    """Whether MONAI's `transform` returns a view of its input, at no cost for each voxel."""
    return (
        type(transform).__module__.startswith("monai.")
        and "Crop" in (name := type(transform).__name__)
        and "Foreground" not in name
    )


class Gain:
    """The rule for some steps."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._works = any(step.children is None and not only_slices(step.transform) for _, step in walk(steps))

    def is_worth_it(self, data: Any, chain: mt.Compose) -> bool:
        if type(data) is list and data and chain.map_items:
            data = data[0]
        return self._works and sum(map(_voxels, data.values() if type(data) is dict else [data])) >= _FEWEST_VOXELS


def _voxels(item: Any) -> int:
    if isinstance(item, torch.Tensor):
        with plain_torch():
            return item.numel()
    return item.size if isinstance(item, np.ndarray) else 0
