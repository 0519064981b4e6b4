"""MONAI's windows in the order of one axis, and the network's scores for each."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from monai.data.utils import dense_patch_slices
from monai.utils import ensure_tuple_rep, fall_back_tuple
from torch.nn import functional

from monai_gpu.core.rows import Shape
from monai_gpu.inferers.boxes import Box, as_index
from monai_gpu.utils.transfer import upload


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
        slices = dense_patch_slices(self.padded, self.shape, steps)
        self.boxes = sorted((tuple(range(one.start, one.stop) for one in box) for box in slices), key=self._start)
        self.layers = {start: list(layer) for start, layer in itertools.groupby(self.boxes, self._start)}

    def _start(self, box: Box) -> int:
        return box[self.axis].start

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


class Scores:
    """Runs the network on the next of `batches` whenever the scores of the last are used up."""

    def __init__(
        self,
        inputs: torch.Tensor,
        batches: Iterable[list[list[slice]]],
        network: Callable[[torch.Tensor, list[list[slice]]], Any],
        device: torch.device,
    ) -> None:
        self._inputs, self._batches, self._network, self._device = inputs, iter(batches), network, device
        self._waiting: deque[torch.Tensor] = deque()
        self._classes: int | None = None

    def classes(self) -> int | None:
        """How many the next window's scores have. None unless the network gives one tensor of the windows' size."""
        if not self._waiting:
            indices = next(self._batches)
            (batch,) = upload([torch.cat([self._inputs[tuple(index)] for index in indices])], self._device)
            scores = self._network(batch, indices)
            if not isinstance(scores, torch.Tensor) or scores.ndim != batch.ndim:
                return None
            self._classes = self._classes or scores.shape[1]
            if scores.shape != (len(batch), self._classes, *batch.shape[2:]):
                return None
            self._waiting.extend(scores.as_subclass(torch.Tensor).detach())
        return self._classes

    def pop(self) -> torch.Tensor:
        if self.classes() is None:
            raise ValueError("The network gave a later window scores of another kind or shape than the first.")
        return self._waiting.popleft()
