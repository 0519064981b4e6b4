"""One item that stays on the device, and is handed to batch after batch without ever being written to."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.data.resident.packing import Packed
from monai_gpu.tracing.origins import Origin
from monai_gpu.tracing.reading import Stored
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.nested import leaves, map_leaves
from monai_gpu.utils.profiling import profiled

_CUDA_GRANULE = 512  # bytes; the allocator rounds up to it
_SAFE = (Stored, Tensor, np.ndarray, str, int, float, type(None), np.generic)  # immutable, or copied by the engine


class Resident:
    """A packed item, copied to memory of its own: a view would keep a worker's whole message, and its file, alive.

    Make it and read it on one stream.

    Args:
        memory: bytes of a CUDA device, as many as `size_of` says, to hold the arrays that go there.
    """

    def __init__(self, sample: Any, device: torch.device, memory: Tensor | None = None) -> None:
        self.nbytes = sum(size_of(sample, device))
        self._origins: list[Origin] = []

        def keep(leaf: Any) -> Any:
            nonlocal memory
            if type(leaf) is not Packed:
                return _own(leaf)
            self._origins.append(Origin())
            if memory is not None and leaf.moves:
                voxels, memory = transfer.copy_into(memory, leaf.voxels), memory[_aligned(leaf.voxels) :]
            else:
                voxels = _place(leaf.voxels, device if leaf.moves else leaf.voxels.device)
            return Stored(voxels, leaf.dtype, leaf.kind, map_leaves(_own, leaf.state), self._origins[-1])

        with profiled("monai_gpu.copy"):
            self._sample = map_leaves(keep, sample)
        self._is_safe = all(isinstance(leaf, _SAFE) for leaf in leaves(self._sample))

    def sample(self, packed: Any = None) -> Any:
        """The item, for one batch.

        Args:
            packed: what this was made from, if it is still on the host. A label crop then finds its locations there,
                without waiting for the device.
        """
        if packed is None and self._is_safe:
            return self._sample
        hosted = (leaf.voxels for leaf in leaves(packed) if type(leaf) is Packed)

        def fetch(leaf: Any) -> Any:
            if type(leaf) is Stored and (voxels := next(hosted, None)) is not None and not leaf.voxels.is_cpu:
                return replace(leaf, voxels=voxels)
            return leaf if isinstance(leaf, _SAFE) else _own(leaf)

        return map_leaves(fetch, self._sample)

    @property
    def location_bytes(self) -> int:
        return sum([mask.nbytes for origin in self._origins for masks in origin.answers.values() for mask in masks])


def unpack(sample: Any) -> Any:
    """A packed item that is not kept, for one batch."""
    return map_leaves(
        lambda one: Stored(one.voxels, one.dtype, one.kind, one.state) if type(one) is Packed else one, sample
    )


def size_of(sample: Any, device: torch.device) -> tuple[int, int]:
    """The bytes of a packed item's arrays on a CUDA device, and elsewhere. Those count too, or nothing limits them."""
    on_cuda = others = 0
    for leaf in leaves(sample):
        if type(leaf) is Packed and leaf.moves and device.type == "cuda":
            on_cuda += _aligned(leaf.voxels)
        elif type(leaf) is Packed:
            others += leaf.voxels.nbytes
        elif isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and leaf.layout == torch.strided):
            others += leaf.nbytes
    return on_cuda, others


def _aligned(voxels: Tensor) -> int:
    return -(-voxels.nbytes // _CUDA_GRANULE) * _CUDA_GRANULE


def is_out_of_memory(error: BaseException) -> bool:
    """Whether ``error`` says that an allocation failed. Only CUDA has a type for it."""
    said = isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def _place(voxels: Tensor, device: torch.device) -> Tensor:
    voxels = voxels.to(supported_dtype(voxels.dtype, device))
    if voxels.device == device:
        return allocate(tuple(voxels.shape), voxels.dtype, device).copy_(voxels)
    return transfer.upload([voxels], device)[0]


def _own(leaf: Any) -> Any:
    if isinstance(leaf, MetaTensor):
        twin = leaf.as_subclass(Tensor).clone().as_subclass(type(leaf))
        vars(twin).update(map_leaves(_own, vars(leaf)))
        return twin
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if isinstance(leaf, np.ndarray):
        return np.array(leaf)
    try:
        return copy.deepcopy(leaf)
    except TypeError:  # an open file or a lock, which is no data
        return leaf
