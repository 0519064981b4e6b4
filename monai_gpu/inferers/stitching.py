"""Blends the windows of one layer at a time, and runs the ops on the scores that no later window touches."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monai_gpu import backends
from monai_gpu.core.executor import Work, execute
from monai_gpu.core.rows import Shape
from monai_gpu.core.tensors import Tensors
from monai_gpu.inferers.boxes import Box, Windows, as_index, box_at, cut, with_axis
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.devices import without_autocast
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.transfer import upload

# How many scores go through the ops together: few enough for a CPU's cache, and enough to be worth a GPU's launches.
_TILE_ON_CPU, _TILE_ON_DEVICE = 1 << 22, 1 << 25
_FEW_SCORES = 1 << 19  # up to so many scores are quicker in one round than layer by layer


class _Round(NamedTuple):
    """The `windows` of one layer are added to scores that are held from the slice `first` on. Then `box` is made."""

    windows: list[Box]
    first: int
    box: Box


class Stitcher:
    """Makes one sample's prediction, which `pred` describes as ops on its whole scores.

    Attributes:
        held: the shape of what is held: the sums of each class and of the weights, for a layer and the slices before
            it that an interpolation still needs.
    """

    def __init__(self, windows: Windows, pred: Volumes) -> None:
        (self._source, _), *entries = pred.row_ops(0)
        self._windows, self._pred, self._ops = windows, pred, [op for op, _ in entries]
        self._rounds, axis = list(self._plan()), windows.axis
        depth = max(one.windows[-1][axis].stop - one.first for one in self._rounds)
        self.held: Shape = (self._source.channels[0] + 1, *windows.padded[:axis], depth, *windows.padded[axis + 1 :])

    def _cut(self, box: Box) -> tuple[list[Any], Box]:
        """The ops for a box of the prediction, and what they read of the padded scores."""
        ops, read = cut(self._ops, self._windows.size, box)
        margins = zip(read, self._windows.margins, strict=True)
        return ops, tuple(range(axis.start + margin, axis.stop + margin) for axis, margin in margins)

    def _plan(self) -> Iterator[_Round]:
        *layers, last = self._windows.layers.values()
        whole, first = box_at([0] * self._pred.rank, self._pred.size), 0
        if not layers or math.prod(self._source.shape) <= _FEW_SCORES:
            yield _Round(self._windows.boxes, first, whole)
            return

        def reads(axis: int, indices: range) -> range:
            return self._cut(with_axis(whole, axis, indices))[1][self._windows.axis]

        # The prediction's axis that runs along the layers, and its indices in the order in which they become final.
        slopes = [reads(axis, own[-1:]).start - reads(axis, own[:1]).start for axis, own in enumerate(whole)]
        axis = max(range(len(slopes)), key=lambda axis: abs(slopes[axis]))

        def split(indices: range, count: int) -> tuple[range, range]:
            place = len(indices) - count
            return (indices[:count], indices[count:]) if slopes[axis] >= 0 else (indices[place:], indices[:place])

        def final(indices: range, stop: int) -> int:
            """How many of `indices` read only slices before `stop`."""
            counts = range(1, len(indices) + 1)
            return bisect_left(counts, True, key=lambda count: reads(axis, split(indices, count)[0]).stop > stop)

        left = whole[axis]
        for layer, following in zip(layers, list(self._windows.layers)[1:], strict=True):
            done, left = split(left, final(left, following))
            yield _Round(layer, first, with_axis(whole, axis, done))
            first = min(reads(axis, left).start, following) if left else following
        yield _Round(last, first, with_axis(whole, axis, left))

    def run(self, scores: Iterator[Tensor], weights: Tensor | None, dtype: torch.dtype, device: torch.device) -> Any:
        """Take this sample's `scores`, and add them up in `dtype` on `device`. No `weights` stand for ones."""
        axis, origin = self._windows.axis, 0
        sums = allocate(self.held, dtype, device).zero_()
        result = allocate(self._pred.shape, self._pred.dtype, self._pred.device)
        scratch = sums.new_empty(0)

        def held(box: Box) -> Tensor:
            return sums[as_index(with_axis(box, axis, range(box[axis].start - origin, box[axis].stop - origin)))]

        for windows, first, box in self._rounds:
            _drop(sums, axis + 1, first - origin)
            origin = first
            for window in windows:
                _add(held(window), upload([next(scores)], device)[0], weights)
            for tile, ops, read in self._tiles(box, _TILE_ON_CPU if device.type == "cpu" else _TILE_ON_DEVICE):
                part = held(read)
                if len(scratch) < (size := part[:-1].numel()):  # reused, as fresh memory costs more than the division
                    scratch = allocate((size,), self._source.dtype, device)
                means = torch.div(part[:-1], part[-1], out=scratch[:size].view(part[:-1].shape))
                _finish(means, ops, result[as_index(tile)])
        return result

    def _tiles(self, box: Box, most: int) -> Iterator[tuple[Box, list[Any], Box]]:
        """Parts of `box` that read at most so many scores, with their `_cut`. Lines stay whole."""
        if not all(box):
            return
        ops, read = self._cut(box)
        axis = max(range(len(box) - 1), key=lambda axis: len(box[axis]))
        if self.held[0] * math.prod(map(len, read)) <= most or not (half := len(box[axis]) // 2):
            yield box, ops, read
            return
        for indices in box[axis][:half], box[axis][half:]:
            yield from self._tiles(with_axis(box, axis, indices), most)


def _add(sums: Tensor, scores: Tensor, weights: Tensor | None) -> None:
    """As in MONAI, weighted scores are rounded to the network's dtype."""
    if weights is None:
        sums[:-1].add_(scores)
    elif scores.dtype is sums.dtype:
        sums[:-1].addcmul_(scores, weights)
    else:
        sums[:-1].add_(torch.mul(scores, weights, out=torch.empty_like(scores)))
    sums[-1].add_(1 if weights is None else weights)


def _drop(sums: Tensor, dim: int, count: int) -> None:
    """Move the slices after the first `count` to the front, and make the others zero."""
    kept = sums.shape[dim] - count
    if not count:
        return
    for part in [sums] if kept <= count else sums.split(1):  # a copy between boxes that overlap needs a buffer
        moved = part.narrow(dim, count, kept)
        part.narrow(dim, 0, kept).copy_(moved if kept <= count else moved.clone())
        part.narrow(dim, kept, count).zero_()


def _finish(scores: Tensor, ops: list[Any], target: Tensor) -> None:
    device = scores.device
    made = target if target.device == device else allocate(tuple(target.shape), target.dtype, device)
    with without_autocast():
        execute([Work.of(Tensors.of([scores]), ops, Tensors.of([made]))], device, backends.provider(None))
    if made is not target:
        target.copy_(made)
