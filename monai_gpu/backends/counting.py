"""Counts and packs the masks of a batch's labels where they are, so that one copy can bring them to the host.

A label's voxels, in row-major order, are cut into blocks. A block has a count for each selection, and planes with a
bit for each voxel. Within a plane, bit i of a tile's byte j is voxel `i * TILE // 8 + j` of that tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.ops import Selection

TILE = 1024  # voxels
_LARGEST_BLOCK = 1 << 15  # voxels; a lookup on the host unpacks one
_SLAB = 1 << 25  # bits that torch makes at a time, each of which takes a few bytes on the way
_BITS = (1 << np.arange(8, dtype=np.uint8))[:, None]
_WIDER = {  # than what torch cannot compare, or would round a number to
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.uint16, torch.uint32), torch.int64),
    torch.uint64: torch.float64,
}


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
            valid = _exceeds(image, threshold)
        yield mask & valid if masked else mask


def _exceeds(image: Any, threshold: float) -> Any:
    return image[0] > threshold if len(image) == 1 else (image > threshold).any(0)


class Masks:
    """Room for the masks of `searches`, which are on one device and have the same numbers of channels.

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
        self.block = block or min(max(TILE, 1 << (max(voxels) - 1).bit_length()), _LARGEST_BLOCK)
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
        return (packed.reshape(-1, 1, TILE // 8) & _BITS).ravel() != 0


def fill(masks: Masks) -> None:
    """Write `masks` with torch's operations, none of which waits for the device."""
    device, length = masks.memory.device, max(1, _SLAB // (masks.planes * masks.block))
    shifts = torch.arange(8, dtype=torch.uint8, device=device)[:, None]
    for (label, image, threshold), (first, end) in zip(masks.searches, itertools.pairwise(masks.starts), strict=True):
        flat = [one.detach().flatten(1) for one in (label, image) if one is not None]
        for start in range(first, end, length):
            blocks, offset = slice(start, min(start + length, end)), (start - first) * masks.block
            slab = [one[:, offset : offset + length * masks.block] for one in flat]
            slab = [one.to(_WIDER.get(one.dtype, one.dtype)) for one in slab]
            make = _class_planes if masks.numbered else _selection_planes
            planes = make(masks, slab[0], None if image is None else slab[1], threshold, masks.counts[blocks])
            tiles = planes.view(masks.planes, planes.shape[1], -1, 8, TILE // 8)
            masks.bits[blocks] = (tiles << shifts).sum(3, dtype=torch.uint8).flatten(2).transpose(0, 1)


def _in_blocks(voxels: torch.Tensor, block: int) -> torch.Tensor:
    short = -voxels.shape[-1] % block
    return (torch.nn.functional.pad(voxels, (0, short)) if short else voxels).contiguous().unflatten(-1, (-1, block))


def _class_planes(masks: Masks, label: torch.Tensor, image: Any, threshold: float, counts: torch.Tensor) -> Any:
    """Write a slab's `counts`, and give its bits as bytes, shaped (plane, block, voxel)."""
    classes = len(masks.selections)
    numbers = label[0].to(torch.int32).clamp(0, classes - 1)
    chosen = numbers == label[0]
    if masks.selections[0].masked:
        chosen &= _exceeds(image, _comparable(threshold, image))
    codes = _in_blocks((numbers + 1) * chosen, masks.block)
    totals = codes.new_zeros(len(codes), classes + 1)
    counts.copy_(totals.scatter_add_(1, codes.long(), codes.new_ones(()).expand_as(codes))[:, 1:])
    digits = torch.arange(masks.planes, dtype=torch.int32, device=label.device)[:, None, None]
    return (codes >> digits).to(torch.uint8) & 1


def _selection_planes(masks: Masks, label: torch.Tensor, image: Any, threshold: float, counts: torch.Tensor) -> Any:
    """As `_class_planes`."""
    selections, masked = masks.selections, masks.selections[0].masked
    threshold = threshold if image is None else _comparable(threshold, image)
    if all(one == (number, number + 1, 0, False, masked) for number, one in enumerate(selections)):  # one-hot classes
        chosen = label[: len(selections)] != 0
        chosen = chosen & _exceeds(image, threshold) if masked else chosen
    else:
        chosen = torch.stack(list(select(label, image, threshold, selections)))
    planes = _in_blocks(chosen.view(torch.uint8), masks.block)
    counts.copy_(planes.sum(2, dtype=torch.int32).T)
    return planes


def _comparable(threshold: float, image: torch.Tensor) -> float:
    """Torch compares integers with a float in float32, and wraps an integer that is out of their range."""
    if image.is_floating_point() or image.dtype is torch.bool:
        return threshold
    bounds = torch.iinfo(image.dtype)
    return int(threshold) if bounds.min <= threshold <= bounds.max else threshold * math.inf
