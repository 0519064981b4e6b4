"""Copy a collated batch to a device."""

from __future__ import annotations

from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.data.workers.transport import is_dense
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.nested import leaves, map_leaves

_SMALL = 1 << 16  # bytes; such tensors, like the dozens in an image's header, cross together


def upload_batch(batch: Any, device: torch.device) -> Any:
    """Copy the tensors of a batch that is the loader's own, without blocking. Its metadata moves, uncopied."""
    sources = [_plain(leaf, device) for leaf in leaves(batch, subclasses=True) if isinstance(leaf, Tensor)]
    arrived = iter(_upload_apart(sources, device))

    def rewrap(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensor = next(arrived)
        if isinstance(leaf, MetaTensor):
            tensor = tensor.as_subclass(type(leaf))
            vars(tensor).update(vars(leaf))
        return tensor

    return map_leaves(rewrap, batch, subclasses=True)


def _upload_apart(sources: list[Tensor], device: torch.device) -> list[Tensor]:
    """Give each tensor memory of its own, which those of one transfer share.

    Otherwise a kept label would keep its images, writing to it would fail ``backward``, and ``torch.save`` would raise.
    """
    small = [i for i, source in enumerate(sources) if is_dense(source) and source.nbytes <= _SMALL]
    together = dict(zip(small, transfer.upload([sources[i] for i in small], device), strict=True))
    arrived = [together[i] if i in together else transfer.upload([one], device)[0] for i, one in enumerate(sources)]
    return [one.clone() if i in together and one is not sources[i] else one for i, one in enumerate(arrived)]


def _plain(tensor: Tensor, device: torch.device) -> Tensor:
    if isinstance(tensor, MetaTensor):
        tensor = tensor.as_tensor()
    return tensor.to(supported_dtype(tensor.dtype, device))
