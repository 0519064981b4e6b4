"""Boxes of an image: MONAI's windows, and the ops that make one box of a result with the box that they read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data.utils import dense_patch_slices
from monai.utils import ensure_tuple_rep, fall_back_tuple
from torch.nn import functional

from monai_gpu.core.ops import Apply, Argmax, Cast, Filter, Pointwise, Taps
from monai_gpu.core.rows import Shape
from monai_gpu.core.views import View
from monai_gpu.utils.caching import array_cache

Box = tuple[range, ...]  # the indices along each spatial axis


class Windows:
    """The windows on an image of `size`, which is padded by `margins` wherever it is smaller than one.

    Attributes:
        axis: the one that is the most windows long.
        layers: the windows that start at each place along that axis, in its order.
    """

    def __init__(self, size: Shape, roi_size: Any, overlap: Any) -> None:
        if hasattr(roi_size, "__len__") and len(roi_size) != len(size):
            raise ValueError(
                f"roi_size={roi_size} has {len(roi_size)} axes, but the inputs have the {len(size)} of {size} after "
                "their batch and channel axes. Give a batch of channel-first images, such as image[None]."
            )
        overlaps = ensure_tuple_rep(overlap, len(size))
        if not all(0 <= share < 1 for share in overlaps):
            raise ValueError(f"overlap must be >= 0 and < 1, got {overlap}.")
        self.size, self.shape = size, tuple(map(int, fall_back_tuple(roi_size, size)))
        self.padded = tuple(map(max, size, self.shape))
        self.margins = [(full - own) // 2 for full, own in zip(self.padded, size, strict=True)]
        self.axis = max(range(len(size)), key=lambda axis: self.padded[axis] / self.shape[axis])
        steps = [max(int(length * (1 - share)), 1) for length, share in zip(self.shape, overlaps, strict=True)]
        self.layers: dict[int, list[Box]] = {}
        for box in dense_patch_slices(self.padded, self.shape, steps):
            self.layers.setdefault(box[self.axis].start, []).append(tuple(range(one.start, one.stop) for one in box))
        self.boxes = [box for layer in self.layers.values() for box in layer]

    def pad(self, inputs: torch.Tensor, mode: Any, value: float) -> torch.Tensor:
        axes = zip(self.margins, self.size, self.padded, strict=True)
        widths = [width for low, own, full in reversed(list(axes)) for width in (low, full - own - low)]
        return functional.pad(inputs, widths, str(mode), value) if any(widths) else inputs

    def batches(self, samples: int, length: int) -> list[list[list[slice]]]:
        """The indices of the windows in a batch of `samples`, in batches of `length`."""
        if length < 1:
            raise ValueError(f"sw_batch_size must be at least 1, got {length}.")
        indices = [[slice(row, row + 1), *as_index(box)] for row in range(samples) for box in self.boxes]
        return [indices[start : start + length] for start in range(0, len(indices), length)]


def can_cut(op: Any, by_voxel: bool) -> bool:
    """Whether `cut` takes `op`. A torch function must be known to work on each voxel alone, `by_voxel`."""
    if type(op) is Apply:
        return by_voxel and not op.resamples
    if type(op) is Pointwise:
        return not op.follows_places
    return type(op) in (View, Filter, Cast, Argmax)


def cut(ops: Sequence[Any], size: Shape, box: Box) -> tuple[list[Any], Box]:
    """For one row's `ops` on an input of `size`: ops that give `box` of their result, and the box that those read.

    What a box reads lies within what any box around it reads.
    """
    sizes, found = [size], []
    for op in ops:
        sizes.append(op.full_shape[1:] if type(op) is Apply else op.shape if type(op) in (View, Filter) else sizes[-1])
    for op, before in zip(reversed(ops), reversed(sizes[:-1]), strict=True):
        own, shape = op, tuple(map(len, box))
        if type(op) is View:
            crop, own = op.then(View.crop([axis.start for axis in box], shape)).split()
            box = box_at(crop.starts.tolist(), crop.shape)
        elif type(op) is Filter:
            taps, box = zip(*map(_cut_taps, op.taps, before, box), strict=True)
            own = Filter(taps, op.fill)
        elif type(op) is Apply:
            own = op._replace(full_shape=(op.full_shape[0], *shape))
        found.append(own)
    return found[::-1], box


def box_at(starts: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(range(start, start + length) for start, length in zip(starts, shape, strict=True))


def with_axis(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


def as_index(box: Box) -> tuple[slice, ...]:
    """The index of `box` in all channels of an image."""
    return slice(None), *(slice(axis.start, axis.stop) for axis in box)


@array_cache(256)
def _cut_taps(taps: Taps, size: int, outputs: range) -> tuple[Taps, range]:
    """An output that is padding counts as reading what the nearest other one does."""
    rows, live = np.arange(outputs.start, outputs.stop), np.flatnonzero(taps.count)
    reading = live[live.searchsorted(rows).clip(max=len(live) - 1)] if len(live) else rows
    firsts = taps.first[reading].clip(0, size - 1)
    low, high = int(firsts.min()), int(np.maximum((taps.first + taps.count)[reading], firsts + 1).max())
    kept, unrounded = taps.pick(rows), None if taps.unrounded is None else taps.unrounded[:, rows]
    kept = replace(kept, first=np.where(kept.count > 0, kept.first - low, 0), unrounded=unrounded)
    return kept, range(low, min(high, size))
