"""The rows of something that was collated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from monai_gpu.core.rows import Each
from monai_gpu.utils.arrays import plain_torch

_ARRAYS = (torch.Tensor, np.ndarray)


def count_axes(item: Any) -> int:
    with plain_torch():
        return int(item.ndim) if isinstance(item, _ARRAYS) else 0


def count_rows(item: Any) -> int:
    """The length of an array's first axis, or 0 for anything else."""
    with plain_torch():
        return int(item.shape[0]) if isinstance(item, _ARRAYS) and item.ndim else 0


def unbind(tensor: torch.Tensor) -> list[torch.Tensor]:
    with plain_torch():
        return list(tensor.as_subclass(torch.Tensor).unbind())


def uncollate(item: Any, count: int, split: Callable[[Any], list[Any]] = unbind) -> Each | None:
    """What collation made `item` of, or None if it cannot have. `split` takes a tensor apart. Nothing is copied."""
    if isinstance(item, _ARRAYS):
        if count_rows(item) != count:
            return None
        return Each([item[row, ...] for row in range(count)] if isinstance(item, np.ndarray) else split(item))
    if isinstance(item, list | tuple) and len(item) == count and all(isinstance(one, str | bytes) for one in item):
        return Each(item)
    if isinstance(item, Mapping | list | tuple) and item:
        columns = [uncollate(one, count, split) for one in (item.values() if isinstance(item, Mapping) else item)]
        if all(columns):
            rows = zip(*columns, strict=True)
            return Each(dict(zip(item, row, strict=True)) if isinstance(item, Mapping) else list(row) for row in rows)
    return None
