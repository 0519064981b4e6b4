"""The arrays of a group's rows, by address and strides, so that no row needs a tensor of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from monai_gpu.core.rows import Each, Entry, Shape, as_shapes, each, first, listed, shared, take
from monai_gpu.core.views import contiguous_strides
from monai_gpu.utils.arrays import HostArray, plain_torch
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.memory import allocate

LARGE_VOXELS = 1 << 18  # from here on a volume does not fit in the cache, and is read in the order of its memory


def split_shape(shape: Sequence[int]) -> tuple[Shape, Shape]:
    """The channel axis and the spatial ones. What is too flat for an image, such as classes, has no channel axis."""
    return (tuple(shape[:1]), tuple(shape[1:])) if len(shape) > 2 else ((), tuple(shape))


@dataclass(slots=True, eq=False)
class Tensors:
    """An array for each row. They have one dtype, device, rank and number of channels.

    Attributes:
        bases: the tensor or `HostArray` that holds all rows, or that holds each.
        layout: for each row, its address and then its strides in elements. It is never written to.
        size: the spatial shape, for all rows or for each.
        ordinary: False if only torch can read them, as when they need a gradient.
        converts: whether they are `HostArray`s that have no address until a window of them is converted.
        is_batch: whether they are all rows of `bases`, in its order.
    """

    bases: Any
    layout: np.ndarray
    channels: Shape
    size: Any
    dtype: torch.dtype
    device: torch.device
    ordinary: bool = True
    converts: bool = False
    is_batch: bool = False

    @staticmethod
    def of(items: Sequence[Any], shapes: Any = None) -> Tensors:
        """Separate tensors, or `HostArray`s, that are all of the first one's kind. Their `shapes` may be known."""
        with plain_torch():
            like = items[0]
            shapes = shared(Each([item.shape for item in items])) if shapes is None else shapes
            layout = np.empty((len(items), 1 + len(first(shapes))), np.int64)
            layout[:, 0] = [item.data_ptr() for item in items]
            layout[:, 1:] = shared(Each([item.stride() for item in items]))
            size: Any
            channels, size = split_shape(first(shapes))
            if type(shapes) is Each:
                size = Each([tuple(shape)[len(channels) :] for shape in shapes])
            converts = type(like) is HostArray and like.needs_converting
            return Tensors(Each(items), layout, channels, size, like.dtype, like.device, is_ordinary(like), converts)

    @staticmethod
    def of_batch(batch: torch.Tensor) -> Tensors:
        """The rows of one plain tensor."""
        dtype, ordinary = batch.dtype, not (batch.requires_grad or batch.is_neg())
        layout, channels, size = _batch_layout(batch.data_ptr(), batch.shape, batch.stride(), dtype.itemsize)
        return Tensors(batch, layout, channels, size, dtype, batch.device, ordinary, False, True)

    @staticmethod
    def packed(memory: torch.Tensor, count: int, channels: Shape, size: Any) -> Tensors:
        """Contiguous arrays, end to end in flat `memory`."""
        if type(size) is not Each:
            return Tensors.of_batch(memory.view(count, *channels, *size))
        shapes = np.array([(*channels, *one, 1) for one in size], np.int64)
        layout = shapes[:, ::-1].cumprod(1)[:, ::-1].copy()
        layout[:, 0] = (layout[:, 0].cumsum() - layout[:, 0]) * memory.itemsize + memory.data_ptr()
        return Tensors(memory, layout, channels, size, memory.dtype, memory.device)

    @staticmethod
    def empty(
        count: int, channels: Shape, size: Any, dtype: torch.dtype, device: torch.device, apart: bool = False
    ) -> Tensors:
        """New contiguous arrays. Those that are made `apart` share no storage."""
        if apart:
            return Tensors.of([allocate(channels + one, dtype, device) for one in listed(size, count)])
        if type(size) is not Each:
            batch = allocate(shape := (count, *channels, *size), dtype, device)
            layout, channels, size = _batch_layout(batch.data_ptr(), shape, contiguous_strides(shape), dtype.itemsize)
            return Tensors(batch, layout, channels, size, dtype, batch.device, True, False, True)
        return Tensors.packed(allocate((count_voxels(count, channels, size),), dtype, device), count, channels, size)

    @staticmethod
    def empty_like(
        strides: np.ndarray,
        count: int,
        channels: Shape,
        size: Any,
        dtype: torch.dtype,
        memory: torch.Tensor | None = None,
    ) -> Tensors:
        """Arrays on the host whose spatial axes lie in the order of these `strides`: new ones, or one in `memory`."""
        order = np.argsort(-np.abs(strides), kind="stable").tolist()
        back = [*range(len(channels)), *(len(channels) + np.argsort(order)).tolist()]
        shapes = [channels + tuple(one[axis] for axis in order) for one in listed(size, count)]
        if memory is not None:
            return Tensors.of([memory[: math.prod(shapes[0])].view(shapes[0]).permute(back)])
        return Tensors.of([allocate(shape, dtype, torch.device("cpu")).permute(back) for shape in shapes])

    @staticmethod
    def scattered(count: int, parts: Sequence[tuple[np.ndarray, Tensors]]) -> Tensors:
        """`count` rows, of which each part gives some. Rows that none gives must not be used."""
        like = parts[0][1]
        layout = np.zeros((count, like.layout.shape[1]), np.int64)
        bases, sizes = Each([first(like.bases)] * count), Each([first(like.size)] * count)
        for rows, part in parts:
            layout[rows] = part.layout
            given = zip(rows.tolist(), listed(part.bases, len(rows)), listed(part.size, len(rows)), strict=True)
            for row, base, size in given:
                bases[row], sizes[row] = base, size
        return Tensors(bases, layout, like.channels, shared(sizes), like.dtype, like.device, like.ordinary)

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def shape(self) -> Any:
        """The full shape, for all rows or for each."""
        return each(self.channels.__add__, self.size)

    def is_transposed(self, window: Any) -> bool:
        """Whether a `window` of this size is large and strided on the host along its last axis, as in a scan's file."""
        if math.prod(first(window)) < LARGE_VOXELS:
            return False
        return self.layout.item(0, -1) > 1 and first(self.size)[-1:] > (1,) and self.device.type == "cpu"

    def for_rows(self, rows: np.ndarray | int) -> Tensors:
        rows = np.array([rows]) if isinstance(rows, int) else rows
        size, kind = shared(take(self.size, rows)), (self.dtype, self.device, self.ordinary, self.converts)
        return Tensors(take(self.bases, rows), self.layout.take(rows, 0), self.channels, size, *kind)

    def cropped(self, starts: np.ndarray, sizes: np.ndarray) -> Tensors:
        """A box of each row, along all axes but the first."""
        layout, size = self.layout.copy(), as_shapes(sizes)
        layout[:, 0] += (starts * layout[:, 2:]).sum(1) * self.dtype.itemsize
        if not self.channels:
            size = each(first(self.size)[:1].__add__, size)
        return Tensors(self.bases, layout, self.channels, size, self.dtype, self.device, self.ordinary)

    def tensor(self, row: int) -> torch.Tensor:
        """One row as a plain tensor, which may take a conversion of all of a `HostArray`."""
        base, shape = take(self.bases, row), self.channels + take(self.size, row)
        if self.converts:
            return base.whole
        base, (address, *strides) = base.whole if type(base) is HostArray else base, self.layout[row].tolist()
        with plain_torch():
            offset = (address - base.data_ptr()) // self.dtype.itemsize
            if not offset and base.shape == shape:
                return base if type(base) is torch.Tensor else base.as_subclass(torch.Tensor)
            return base.as_strided(shape, strides, base.storage_offset() + offset)

    def stacked(self) -> torch.Tensor:
        """All rows, which have one shape, as one plain tensor. It may be their own memory."""
        if self.is_batch:
            return self.bases
        with plain_torch():
            are_rows = type(self.bases) is Each and all(base.shape == self.shape for base in self.bases)
            return torch.stack(self.bases if are_rows else self.tensors())

    def tensors(self) -> list[torch.Tensor]:
        return list(map(self.tensor, range(len(self.layout))))


@array_cache(256)  # allocators hand out the same few blocks for batch after batch
def _batch_layout(address: int, shape: Shape, strides: Shape, itemsize: int) -> tuple[np.ndarray, Shape, Shape]:
    layout = np.array((address, *strides[1:]), np.int64)[None].repeat(shape[0], 0)
    if pitch := strides[0] * itemsize:
        layout[:, 0] = np.arange(address, address + shape[0] * pitch, pitch, dtype=np.int64)
    return layout, *split_shape(shape[1:])


def is_ordinary(item: torch.Tensor | HostArray) -> bool:
    """Whether kernels can read `item` by its address. Call it under `plain_torch`."""
    return isinstance(item, HostArray) or not (item.requires_grad or item.is_neg())


def are_ordinary(entries: Iterable[Entry]) -> bool:
    """Whether kernels can read all the sources among `entries`."""
    return all(entry.op.ordinary for entry in entries if type(entry.op) is Tensors)


def count_voxels(count: int, channels: Shape, size: Any) -> int:
    """Of all rows and channels together."""
    return math.prod(channels) * (sum(map(math.prod, size)) if type(size) is Each else count * math.prod(size))
