"""Packs and counts the masks of labels, and finds the class with the highest score. Nothing here waits for a device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.core.searches import TILE_VOXELS, Masks, Search, Selection, exceeds, select
from monai_gpu.core.stages import Contest, Ties

_SLAB = 1 << 25  # bits that torch makes at a time, each of which takes a few bytes on the way
_WIDER = {  # than what torch cannot compare, or would round a number to
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.uint16, torch.uint32), torch.int64),
    torch.uint64: torch.float64,
}


def count(search: Search, selections: Sequence[Selection]) -> np.ndarray | None:
    return None  # NumPy compares faster than torch does


def pack(masks: Masks) -> None:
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
            tiles = planes.view(masks.planes, planes.shape[1], -1, 8, TILE_VOXELS // 8)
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
        chosen &= exceeds(image, _comparable(threshold, image))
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
        chosen = chosen & exceeds(image, threshold) if masked else chosen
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


_COMPARABLE = {torch.bool: torch.uint8, torch.uint16: torch.int32, torch.uint32: torch.int64}  # for torch's argmax


def argmax(scores: torch.Tensor, contest: Contest) -> torch.Tensor | None:
    return None


def compete(scores: torch.Tensor, first: int, winners: torch.Tensor, best: torch.Tensor | None, ties: Ties) -> None:
    scores = scores.to(_COMPARABLE.get(scores.dtype, scores.dtype))
    if best is None and not any(ties):
        winners[0] = scores.argmax(0)
        return
    (share, gap), top = ties, scores.amax(0) if len(scores) > 1 else scores[0]
    floor = torch.minimum(top * (1 - share), top * (1 + share)).sub_(gap) if any(ties) else top
    found: Any = first + ((scores >= floor) | scores.isnan()).byte().argmax(0) if len(scores) > 1 else first
    if first and best is not None:
        held = best.to(top.dtype)
        found, top = torch.where((held >= floor) | held.isnan(), winners[0], found), torch.maximum(held, top)
    winners[0] = found
    if gap:  # it stands for a softmax, all of which one NaN or infinity makes NaN
        winners.masked_fill_(~(top < math.inf), 0)
    if best is not None:
        best.copy_(top)
