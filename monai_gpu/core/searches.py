"""What a crop looks for in a label, and the packed masks in which one copy brings a batch's findings to the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

TILE_VOXELS = 1024
COUNTED_BLOCK = 2048  # voxels; a block of each array stays in the first-level cache
_LARGEST_BLOCK = 1 << 15  # voxels; a lookup on the host unpacks one
_BITS = (1 << np.arange(8, dtype=np.uint8))[:, None]


class Selection(NamedTuple):
    """The voxels at which a label's channels from `start` to `stop` all hold `value`, or without `equal` the others.

    It is no op: crops count such voxels. If `masked`, only those count where an image exceeds a threshold.
    """

    start: int
    stop: int
    value: int
    equal: bool
    masked: bool


class Search(NamedTuple):
    """A label, and the image that masks it. The `threshold` must be a number that the image's dtype holds exactly."""

    label: torch.Tensor
    image: torch.Tensor | None
    threshold: float


def select(label: Any, image: Any, threshold: float, selections: Sequence[Selection]) -> Iterator[Any]:
    """The mask of each of `selections`, in NumPy or in torch."""
    valid = None
    for start, stop, value, equal, masked in selections:
        if stop - start == 1:
            mask = label[start] == value if equal else label[start] != value
        else:
            mask = (label[start:stop] == value).all(0) if equal else (label[start:stop] != value).any(0)
        if masked and valid is None:
            valid = exceeds(image, threshold)
        yield mask & valid if masked else mask


def exceeds(image: Any, threshold: float) -> Any:
    return image[0] > threshold if len(image) == 1 else (image > threshold).any(0)


class Masks:
    """Room for the masks of `searches`, which are on one device and have the same numbers of channels.

    One copy brings them all to the host. A label's voxels, in row-major order, are cut into blocks. A block has a count
    for each selection, and planes with a bit for each voxel. Within a plane, bit i of a tile's byte j is voxel
    `i * TILE_VOXELS // 8 + j` of that tile.

    Attributes:
        numbered: whether the selections are the classes 0, 1, ... of one channel. The planes then are the binary digits
            of 1 + a voxel's class, or of 0. Otherwise each selection has a plane.
        block: its length in voxels, which is a whole number of tiles. Unless it is given, it suits the labels.
        starts: each search's first block, and then the number of blocks.
        memory: the bytes of `bits`, shaped (block, plane, byte), and then of `counts`, shaped (block, selection).
    """

    def __init__(self, searches: Sequence[Search], selections: Sequence[Selection], block: int = 0) -> None:
        self.searches, self.selections = searches, selections
        self.numbered = all(one == (0, 1, number, True, selections[0].masked) for number, one in enumerate(selections))
        self.planes = len(selections).bit_length() if self.numbered else len(selections)
        voxels = [math.prod(search.label.shape[1:]) for search in searches]
        self.block = block or min(max(TILE_VOXELS, 1 << (max(voxels) - 1).bit_length()), _LARGEST_BLOCK)
        self.starts = list(itertools.accumulate((-(-count // self.block) for count in voxels), initial=0))
        size = self.starts[-1] * (self.planes * self.block // 8 + 4 * len(selections))
        self.memory = torch.empty(size, dtype=torch.uint8, device=searches[0].label.device)
        self.bits, self.counts = self.split(self.memory)

    def split(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The bits and the counts in `memory`, or in a copy of it."""
        blocks = self.starts[-1]
        end = blocks * self.planes * self.block // 8
        return memory[:end].view(blocks, self.planes, -1), memory[end:].view(torch.int32).view(blocks, -1)

    def unpack(self, bits: np.ndarray, selection: int) -> np.ndarray:
        """One selection's mask in the block that has `bits`."""
        if self.numbered:
            digits = (selection + 1) >> np.arange(self.planes)[:, None] & 1
            packed = np.bitwise_and.reduce(bits ^ (digits - 1).astype(np.uint8))
        else:
            packed = bits[selection]
        return (packed.reshape(-1, 1, TILE_VOXELS // 8) & _BITS).ravel() != 0
