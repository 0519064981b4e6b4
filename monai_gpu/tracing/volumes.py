"""One key of a group's samples on its way through a chain."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.core.merging import RunEnd, merge_runs
from monai_gpu.core.ops import (
    Apply,
    Argmax,
    Cast,
    Filter,
    Measure,
    Pointwise,
    Warp,
    arithmetic_dtype,
    class_dtype,
    is_lossless,
)
from monai_gpu.core.rows import Each, Entry, Subset, first, full_mask, join_values, put, shared, take, take_entries
from monai_gpu.core.tensors import Tensors, split_shape
from monai_gpu.core.views import View, product
from monai_gpu.tracing.metadata import Metadata, Product
from monai_gpu.utils.devices import supported_dtype


class Volumes:
    """Arrays that are never written to, the ops that wait to be applied to them, and what those will give.

    Attributes:
        count: of rows.
        ops: each row's first holds the `Tensors` that it starts from.
        size: the spatial shape of the result, for all rows or for each. So are `dtype` and `device`, but most
            lowerings only meet rows that agree in those. All rows have the same `channels` and `rank`.
        metadata: None if the result is a plain tensor.
        arrays: the NumPy arrays that the rows are, until a step makes tensors of them. They may be `LaterArrays`.
        origins: of the rows that start from data which a loader keeps between batches.
        step: the transform that is being lowered. `key` and `slot` are this key and its place in `step.keys`.
        checked: whether the rows were found to be images, and only steps for images have met them since.
        lazy: whether the ops will be merged in runs.
        resized_by: the last transform that changed a shape.
    """

    def __init__(self, source: Tensors) -> None:
        self.count, self.channels, self.size = len(source.layout), source.channels, source.size
        self.rank = len(first(source.size))
        self.dtype: Any = source.dtype
        self.device: Any = source.device
        self.mask = full_mask(self.count)
        self.ops = [Entry(source, self.mask)]
        self.metadata: Metadata | None = None
        self.arrays: Any = None
        self.origins: Any = None
        self.step: Any = None
        self.key: Hashable = None
        self.slot, self.checked, self.lazy = 0, False, False
        self.resized_by: Any = None
        self._whole: Volumes | None = None  # what `only` made this of,
        self._subset: Subset | None = None  # and of which rows

    @property
    def shape(self) -> Any:
        return Each(map(self.channels.__add__, self.size)) if type(self.size) is Each else self.channels + self.size

    @property
    def ndim(self) -> int:
        return len(self.channels) + self.rank

    @property
    def rows(self) -> Any:
        """An index of these rows among those of their `metadata`."""
        return slice(None) if self._subset is None else self._subset.rows

    def only(self, subset: Subset) -> Volumes:
        """Some rows, through which ops are added for those alone. Its values, and theirs, have a row for each."""
        if subset.is_all:
            return self
        part = self._copy()
        part._whole, part._subset = self._whole or self, self._subset.within(subset) if self._subset else subset
        part.count, part.mask = len(subset), part._subset.mask
        part._take_forms(subset.rows)
        return part

    def _take_forms(self, rows: np.ndarray) -> None:
        if Each in (type(self.size), type(self.dtype), type(self.device)):
            forms = self.size, self.dtype, self.device
            self.size, self.dtype, self.device = (shared(take(one, rows)) for one in forms)

    def entry(self, op: Any) -> Entry:
        return Entry(op, self.mask, None if self._subset is None else self._subset.places, (self.step,))

    def _set(self, name: str, value: Any) -> None:
        setattr(self, name, value)
        if self._whole is not None and self._subset is not None:
            setattr(self._whole, name, put(getattr(self._whole, name), self._whole.count, self._subset.rows, value))

    def _resize(self, size: Any) -> None:
        if size != self.size:
            self._set("size", size)
            (self._whole or self).resized_by = self.step

    def _filled(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self._subset is None else self._subset.filled(matrix)

    def view(self, view: View, moves: bool = True, by: Product = np.matmul) -> None:
        """Add `view`, which usually `moves` the affine too. Views that follow each other become one."""
        self._resize(view.shape)
        self.view_rows(self._filled(view.matrix), self.mask, by if moves else None)

    def view_rows(self, matrix: np.ndarray, mask: int, by: Product | None) -> None:
        """Add a view that keeps the size. Its `matrix` is for the whole group, and the identity outside `mask`."""
        steps, last = (self.step,), self.ops[-1]
        if type(last.op) is not View or last.places is not None or self.lazy:
            self.ops.append(Entry(View((self._whole or self).size, matrix), mask, None, steps))
        else:
            total = product(last.op.matrix, matrix)
            self.ops[-1] = Entry(View((self._whole or self).size, total), last.mask | mask, None, last.steps + steps)
        if by and self.metadata:
            self.metadata.move(matrix, mask, by)

    def resample(self, op: Warp | Filter) -> None:
        """Add `op`. The caller says with `move` what becomes of the affine, as MONAI does not always follow the op."""
        self.ops.append(self.entry(op))
        self._resize(op.shape)
        if op.linear:
            self._set("dtype", arithmetic_dtype(self.dtype))

    def move(self, matrix: np.ndarray, by: Product = np.matmul) -> None:
        """Note in the affine that `matrix` leads from the new indices to the old. `by` multiplies as MONAI's step."""
        if self.metadata:
            self.metadata.move(self._filled(matrix), self.mask, by)

    def measure(self, channel_wise: bool = False, nonzero: bool = False) -> Measure:
        measure = Measure(bool(channel_wise), bool(nonzero))
        self.ops.append(self.entry(measure))
        return measure

    def compute(self, *ops: Pointwise) -> None:
        """Add `ops`. As with torch and a Python float, floats keep their dtype and all else becomes float32."""
        before = self.dtype
        for op in ops:
            self.ops.append(self.entry(op))
        if before is not torch.float32:
            self._set("dtype", arithmetic_dtype(before))
            self.cast(before if before.is_floating_point else None)

    def cast(self, dtype: torch.dtype | None) -> None:
        if dtype is not None and dtype is not self.dtype:
            self.ops.append(self.entry(Cast(dtype)))
            self._set("dtype", dtype)

    def make_exact(self) -> torch.dtype:
        """Widen integers that pointwise ops would round, for ops that keep most voxels. Returns the dtype before."""
        own: torch.dtype = self.dtype
        self.cast(None if is_lossless(own, torch.float32) else torch.float64)
        return own

    def cast_each(self, function: Callable[[torch.dtype], torch.dtype]) -> None:
        """Cast each row to what `function` makes of its dtype."""
        if type(self.dtype) is not Each:
            self.cast(function(self.dtype))
            return
        for dtype in set(self.dtype):
            if function(dtype) is not dtype:
                self.only(Subset.of(np.array([one is dtype for one in self.dtype]))).cast(function(dtype))

    def apply(self, op: Apply) -> None:
        """Add `op`, which may change the channels or the rank only if it is for all rows."""
        self.ops.append(self.entry(op))
        self.channels, size = split_shape(first(op.full_shape))
        self.rank = len(size)
        self._resize(op.shape)
        self._set("dtype", op.dtype)

    def argmax(self) -> None:
        """Add an `Argmax`, for all rows."""
        self.channels, self.dtype = (1,), class_dtype(self.channels[0])
        self.ops.append(self.entry(Argmax(self.dtype)))

    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
        """Have the ops run on `device`. Nothing is copied yet, so a later crop still decides what is."""
        if device is not None:
            self._set("device", device)
        self.cast(dtype)
        self.cast_each(lambda own: supported_dtype(own, first(self.device)))

    def has_ops(self) -> bool:
        return not {type(entry.op) for entry in self.ops} <= {Tensors, RunEnd}

    def resolved(self) -> list[Entry]:
        """The ops as they will run."""
        return merge_runs(self.ops, self.count) if self.lazy else self.ops

    def row_ops(self, row: int) -> list[tuple[Any, tuple[Any, ...]]]:
        """The `Tensors` that one row starts from and then its ops, each with the steps that it comes from."""
        return [(entry.at(row), entry.steps) for entry in self.resolved() if entry.mask >> row & 1]

    def source_strides(self) -> np.ndarray:
        """The stride in its source of each spatial axis of the first row, whose ops keep to those axes."""
        (source, _), *ops = self.row_ops(0)
        strides: np.ndarray = source.layout[0, -self.rank :]
        for op, _ in ops:
            strides = op.walk(strides)[:-1] if type(op) is View else strides
        return strides

    def restart(self, results: Iterable[tuple[int, Tensors]]) -> None:
        """Go on from `results`, which hold what the ops give for the rows of each mask."""
        self.ops, self.origins = [Entry.on(tensors, mask, self.count) for mask, tensors in results], None

    def _copy(self) -> Volumes:
        twin = object.__new__(Volumes)
        twin.__dict__ = self.__dict__.copy()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Volumes:
        """A copy that shares the voxels, and the ops so far."""
        twin = self._copy()
        twin.ops, twin.metadata = self.ops.copy(), self.metadata and self.metadata.copy()
        return twin

    def for_rows(self, rows: Any) -> Volumes:
        """The volumes of a group that is made of some `rows`, which may repeat."""
        twin = self._copy()
        twin.count, twin.mask, twin.ops = len(rows), full_mask(len(rows)), take_entries(self.ops, self.count, rows)
        twin._take_forms(rows)
        twin.arrays, twin.origins = take(self.arrays, rows), take(self.origins, rows)
        twin.metadata = self.metadata and self.metadata.for_rows(rows)
        return twin

    def form(self) -> Hashable:
        """What volumes must have in common to be joined."""
        metadata = self.metadata and (self.metadata.kind, self.metadata.affines.shape[-2:], self.metadata.rank)
        return self.channels, self.rank, self.arrays is None, metadata

    @staticmethod
    def join(parts: Sequence[Volumes]) -> Volumes:
        """The rows of `parts`, end to end."""
        whole, counts = parts[0]._copy(), [part.count for part in parts]
        whole.count, whole.mask = sum(counts), full_mask(sum(counts))
        whole.ops = Entry.join([part.ops for part in parts], counts)
        for name in ("size", "dtype", "device", "origins"):
            setattr(whole, name, shared(join_values([getattr(part, name) for part in parts], counts)))
        whole.arrays = whole.arrays and Each(array for part in parts for array in part.arrays)
        whole.metadata = whole.metadata and Metadata.join([part.metadata for part in parts if part.metadata])
        whole.checked, whole.lazy = all(part.checked for part in parts), any(part.lazy for part in parts)
        whole.resized_by = max(parts, key=lambda part: part.size != parts[0].size).resized_by
        return whole


def only(images: Iterable[Volumes], subset: Subset) -> Iterator[Volumes]:
    """The rows of `subset` of each of `images`, or nothing if there are none."""
    return (image.only(subset) for image in (images if subset else ()))
