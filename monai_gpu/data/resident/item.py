"""Items that stay on the device without ever being written to, and the memory that holds them."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.data.device.streams import lasting_memory
from monai_gpu.data.resident.packing import PackedItem
from monai_gpu.tracing.reading import Origin, Stored, can_trace
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.nested import leaves, map_leaves
from monai_gpu.utils.profiling import profiled

_CUDA_GRANULE = 512  # bytes; the allocator rounds up to it
_STEP = 2 << 20
_SMALLEST, _LARGEST = 20 << 20, 512 << 20  # of the blocks that items share
_ALONE = 20 * _STEP  # rounding costs an item of this size less than sharing a block would
_GROWTH = 8  # a new block is this fraction of all the others, so that a small dataset leaves little of it unused
_SAFE = (Stored, Tensor, np.ndarray, str, int, float, type(None), np.generic)  # immutable, or copied by the engine


class Resident:
    """A packed item, copied to memory of its own: a view would keep a worker's whole message, and its file, alive.

    Make it and read it on one stream. It shares its `Origin`s with the packed item, so that what a label crop finds
    there on the host, without waiting for the device, holds for both.

    Args:
        memory: bytes of a CUDA device, as many as `size_of` says, to hold the arrays that go there.
    """

    def __init__(self, packed: PackedItem, device: torch.device, memory: Tensor | None = None) -> None:
        self.nbytes, moving = sum(size_of(packed, device)), set(map(id, packed.moving))
        self._origins: list[Origin] = []

        def keep(leaf: Any) -> Any:
            nonlocal memory
            if type(leaf) is not Stored:
                return _own(leaf)
            leaf.origin = Origin()
            self._origins.append(leaf.origin)
            if memory is not None and id(leaf) in moving:
                voxels, memory = transfer.copy_into(memory, leaf.voxels), memory[_aligned(leaf.voxels) :]
            else:
                voxels = _place(leaf.voxels, device if id(leaf) in moving else leaf.voxels.device)
            return replace(leaf, voxels=voxels, state=map_leaves(_own, leaf.state))

        with profiled("monai_gpu.copy"):
            self._sample = map_leaves(keep, packed.sample)
        self._is_safe = all(isinstance(leaf, _SAFE) for leaf in leaves(self._sample))

    def sample(self) -> Any:
        """The item, for one batch."""
        if self._is_safe:
            return self._sample
        return map_leaves(lambda leaf: leaf if isinstance(leaf, _SAFE) else _own(leaf), self._sample)

    @property
    def location_bytes(self) -> int:
        return sum([mask.nbytes for origin in self._origins for masks in origin.answers.values() for mask in masks])


@dataclass(eq=False)
class Block:
    """Memory on a CUDA device, of which so many `items` have `used` the first bytes."""

    memory: Tensor
    used: int = 0
    items: int = 0


class Arena:
    """Hands out at most ``budget`` bytes, counting what CUDA's allocator really takes for them.

    torch serves a tensor of 1 to 10 MiB from a segment of 20 MiB, and rounds a larger one up to 2 MiB. Items of their
    own would so take up to twice their size. They fill blocks instead, which are whole segments and are freed once all
    their items are gone.
    """

    def __init__(self, budget: int, device: torch.device) -> None:
        self._budget, self._device, self.nbytes = budget, device, 0
        self.blocks: list[Block] = []

    def claim(self, size: int, others: int) -> tuple[Block | None, Tensor | None] | None:
        """``size`` bytes of a CUDA device's memory with their block, if those and ``others`` anywhere else fit."""
        room = self._budget - self.nbytes - others
        block = next((one for one in self.blocks if one.used + size <= len(one.memory)), None) if size else None
        if room < 0 or (size and block is None and (block := self._grow(size, others, room)) is None):
            return None
        self.nbytes += others
        if block is None:
            return None, None
        block.used, block.items = block.used + size, block.items + 1
        return block, block.memory[block.used - size : block.used]

    def release(self, block: Block | None, others: int) -> None:
        self.nbytes -= others
        if block:
            block.items -= 1
            if not block.items:
                self.blocks.remove(block)
                self.nbytes -= len(block.memory)

    def _grow(self, size: int, others: int, room: int) -> Block | None:
        count = 1 if size >= _ALONE else -(-min(max(self.nbytes // _GROWTH, _SMALLEST), _LARGEST) // size)
        length = -(-count * size // _STEP) * _STEP
        share = (room + others) * size // (size + others)  # the block's items need room for their other bytes too
        if share < _SMALLEST:
            length = 0 if self.blocks else share  # a budget under one segment can only be taken at its word
        elif share - length < _SMALLEST:
            length = share // _STEP * _STEP
        if length < size:
            return None
        self.blocks.append(Block(lasting_memory(length, self._device)))
        self.nbytes += length
        return self.blocks[-1]


def size_of(packed: PackedItem, device: torch.device) -> tuple[int, int]:
    """The bytes of a packed item's arrays on a CUDA device, and elsewhere. Those count too, or nothing limits them."""
    parts = [leaf.voxels if type(leaf) is Stored else leaf for leaf in leaves(packed.sample)]
    arrays = [one for one in parts if isinstance(one, np.ndarray) or can_trace(one)]
    on_cuda = [stored.voxels for stored in packed.moving if device.type == "cuda"]
    return sum(map(_aligned, on_cuda)), sum(one.nbytes for one in arrays) - sum(one.nbytes for one in on_cuda)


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
