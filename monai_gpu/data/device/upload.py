"""Copy a collated batch to a device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.data.workers.transport import is_dense
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import from_numpy, is_numeric

_SMALL = 1 << 16  # bytes; such tensors, like the dozens in an image's header, cross together


def upload_batch(batch: Any, device: torch.device) -> Any:
    """``copy_to_device`` without blocking, for a batch that is the loader's own: its metadata moves, uncopied."""
    sources: list[Tensor] = []
    _map(batch, lambda leaf: sources.append(_plain(leaf, device)))
    arrived = iter(_upload_apart(sources, device))

    def rewrap(leaf: Any) -> Tensor:
        tensor = next(arrived)
        if isinstance(leaf, MetaTensor):
            tensor = tensor.as_subclass(type(leaf))
            vars(tensor).update(vars(leaf))
        return tensor

    return _map(batch, rewrap)


def _upload_apart(sources: list[Tensor], device: torch.device) -> list[Tensor]:
    """Give each tensor memory of its own, which those of one transfer share.

    Otherwise a kept label would keep its images, writing to it would fail ``backward``, and ``torch.save`` would raise.
    """
    small = [i for i, source in enumerate(sources) if is_dense(source) and source.nbytes <= _SMALL]
    together = dict(zip(small, transfer.upload([sources[i] for i in small], device), strict=True))
    arrived = [together[i] if i in together else transfer.upload([one], device)[0] for i, one in enumerate(sources)]
    return [one.clone() if i in together and one is not sources[i] else one for i, one in enumerate(arrived)]


def _plain(leaf: Any, device: torch.device) -> Tensor:
    tensor = from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf
    if isinstance(tensor, MetaTensor):
        tensor = tensor.as_tensor()
    return tensor.float() if device.type == "mps" and tensor.dtype is torch.float64 else tensor  # MPS has no float64


def _map(item: Any, function: Callable[[Any], Any]) -> Any:
    if is_numeric(item):
        return function(item)
    if isinstance(item, Mapping):
        mapped = copy.copy(item) if isinstance(item, dict) else {}
        mapped.update({key: _map(value, function) for key, value in item.items()})
        return mapped
    if isinstance(item, list | tuple):
        parts = [_map(part, function) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return item
