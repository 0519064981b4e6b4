"""The memory of the device cache, which counts what CUDA's allocator really takes for it.

torch serves a tensor of 1 to 10 MiB from a segment of 20 MiB, and rounds a larger one up to 2 MiB. Items of their own
would so take up to twice their size. The cache asks for blocks that are whole segments instead, and fills those.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_gpu.utils.streams import lasting_memory

_STEP = 2 << 20
_SMALLEST, _LARGEST = 20 << 20, 512 << 20  # of the blocks that items share
_ALONE = 20 * _STEP  # rounding costs an item of this size less than sharing a block would
_GROWTH = 8  # a new block is this fraction of all the others, so that a small dataset leaves little of it unused


@dataclass(eq=False)
class _Block:
    memory: Tensor
    used: int = 0
    items: int = 0


@dataclass
class Claim:
    """An item's part of the budget: ``memory`` on a CUDA device, and ``others`` bytes anywhere else."""

    memory: Tensor | None
    others: int
    block: _Block | None = None


class Arena:
    """Hands out at most ``budget`` bytes. A block's memory is freed, and used again, once all its items are gone."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self._budget, self._device = budget, device
        self._blocks: list[_Block] = []
        self.nbytes = 0

    @property
    def is_full(self) -> bool:
        return self.nbytes >= self._budget and all(block.used == len(block.memory) for block in self._blocks)

    def claim(self, size: int, others: int) -> Claim | None:
        """``size`` bytes of a CUDA device's memory, if those and ``others`` fit."""
        room = self._budget - self.nbytes - others
        block = next((one for one in self._blocks if one.used + size <= len(one.memory)), None) if size else None
        if room < 0 or (size and block is None and (block := self._grow(size, others, room)) is None):
            return None
        self.nbytes += others
        if block is None:
            return Claim(None, others)
        block.used, block.items = block.used + size, block.items + 1
        return Claim(block.memory[block.used - size : block.used], others, block)

    def release(self, claim: Claim) -> None:
        self.nbytes -= claim.others
        if block := claim.block:
            block.items -= 1
            if not block.items:
                self._blocks.remove(block)
                self.nbytes -= len(block.memory)

    def is_in_first_block(self, claim: Claim) -> bool:
        return claim.block in self._blocks[:1]

    def _grow(self, size: int, others: int, room: int) -> _Block | None:
        count = 1 if size >= _ALONE else -(-min(max(self.nbytes // _GROWTH, _SMALLEST), _LARGEST) // size)
        length = -(-count * size // _STEP) * _STEP
        share = (room + others) * size // (size + others)  # the block's items need room for their other bytes too
        if share < _SMALLEST:
            length = 0 if self._blocks else share  # a budget under one segment can only be taken at its word
        elif share - length < _SMALLEST:
            length = share // _STEP * _STEP
        if length < size:
            return None
        self._blocks.append(_Block(lasting_memory(length, self._device)))
        self.nbytes += length
        return self._blocks[-1]
