"""What a mixing step is handed: all samples of the batch, to be read and edited one key at a time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.core.rows import Each, Shape, first, runs
from monai_gpu.core.tensors import Tensors, are_ordinary
from monai_gpu.engine.collate import Collator
from monai_gpu.engine.inputs import Samples, aligned
from monai_gpu.engine.mixing import edits
from monai_gpu.engine.mixing.edits import Blend, Paste
from monai_gpu.tracing.call import present_keys
from monai_gpu.tracing.group import Group, opened
from monai_gpu.tracing.reading import can_trace, trace_runs
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.memory import allocate_batch


class Beside(NamedTuple):
    """The key of an item that follows the image in an `(image, class, ...)` tuple."""

    place: int

    def __repr__(self) -> str:
        return f"tuple[{self.place}]"


class MixedKey:
    """One key of all rows, and the edits that wait for it. They all read the unmixed rows.

    Attributes:
        shape: of each row. All have one `dtype` and one `device` too.
        blended: whether the step blends whole samples of this key, when it fires.
    """

    def __init__(self, key: Hashable, parts: list[Volumes], collator: Collator) -> None:
        self.key, self.parts, self._collator = key, parts, collator
        self.dtype = collator.unify(parts, key)
        self.shape: Shape = parts[0].shape
        self.size, self.device = self.shape[1:], parts[0].device
        self.blended = False
        self.blends: list[Blend] = []
        self.pastes: list[Paste] = []
        self._batch: torch.Tensor | None = None

    def __str__(self) -> str:
        return "its input" if self.key is None else f"key {self.key!r}"

    def make_float(self) -> None:
        if not self.dtype.is_floating_point:
            self.dtype = torch.float32
            self._batch = None if self._batch is None else self._batch.float()
            for part in self.parts:
                part.cast(self.dtype)

    def unmixed(self) -> torch.Tensor:
        """The rows, stacked in the memory that will hold the result."""
        if self._batch is None:
            self._batch = self._collator.fill(self.parts, self.key)
            self._collator.flush()
        return self._batch

    def replace(self, batch: torch.Tensor) -> None:
        """Take `batch`, which someone else made of `unmixed()`, for the result."""
        self._batch = allocate_batch(tuple(batch.shape), batch.dtype, batch.device, self._collator.memory_format)
        self._batch.copy_(batch)

    def mixed(self, always: bool) -> torch.Tensor | None:
        """Carry out the edits. Without any, and unless `always`, the rows' ops may go on waiting."""
        if not (always or self.blends or self.pastes or self._batch is not None):
            return None
        source, in_place = self._source(), self._batch is not None
        ordinary = all(are_ordinary(part.ops) for part in self.parts)
        if works_by_row(self) and ordinary:
            sources = None if source is None or in_place else source.tensors()
            batch = self._empty() if sources else self.unmixed()
            edits.edit_rows(list(batch.unbind()), sources, self.blends, self.pastes)
            return batch
        if source and source.is_batch and ordinary and not in_place:
            self._batch = self._empty()
            if not self.pastes and edits.blend_into(self._batch, source.bases, self.blends):
                return self._batch
            self._batch.copy_(source.bases)
        backend = backends.provider(self._collator.context.backend)(self.device)
        edits.edit_batch(self.unmixed(), source, self.blends, self.pastes, backend)
        return self._batch

    def _source(self) -> Tensors | None:
        """The unmixed rows, if they are on the device as they came."""
        (part, *others), read = self.parts, self.parts[0].ops[0]
        is_as_it_came = not others and read.mask == part.mask and read.op.device == self.device and not part.has_ops()
        return read.at(None) if is_as_it_came and not read.op.converts else None

    def _empty(self) -> torch.Tensor:
        return allocate_batch((self.parts[0].count, *self.shape), self.dtype, self.device, self._collator.memory_format)


def works_by_row(column: MixedKey) -> bool:
    """Whether a call for each row costs little beside its voxels."""
    return column.device.type == "cpu" and len(column.shape) > 2


class Rows:
    """The rows of a batch: its samples, where each patch counts as one."""

    def __init__(self, samples: Samples, collator: Collator) -> None:
        self._samples, self._collator = samples, collator
        samples.groups = collator.groups = opened(samples.groups)
        self._count = sum(map(len, samples.groups))
        self.columns: dict[Hashable, MixedKey] = {}
        self.backend = collator.context.backend

    def __len__(self) -> int:
        return self._count

    def of(self, transform: Any) -> list[MixedKey]:
        """The columns of a dictionary transform's keys, or the one of an array transform's image."""
        groups = self._samples.groups
        if hasattr(transform, "keys"):
            found = {key for group in groups for _, key in present_keys(transform, group.data)}
            return [self.column(key) for key in dict.fromkeys(transform.keys) if key in found]
        if any(type(group.data) is dict for group in groups):
            name = type(transform).__name__
            raise TypeError(f"{name} takes bare images, but the samples are dictionaries. Use {name}d(keys).")
        return [self.column(None)]

    def beside(self) -> list[MixedKey]:
        """The numbers and arrays that follow the image in tuples. Names and the like are left alone."""
        places = self._samples.beside.items()
        return [self.column(Beside(place)) for place, (group, *_) in places if _as_array(first(group.data)) is not None]

    def has(self, key: Hashable) -> bool:
        return any(type(group.data) is dict and key in group.data for group in self._samples.groups)

    def column(self, key: Hashable) -> MixedKey:
        if key not in self.columns:
            samples = self._samples
            if type(key) is Beside:
                groups = samples.beside[key.place] = aligned(samples.beside[key.place], samples.groups)
                if sum(map(len, groups)) != len(self):
                    raise KeyError(f"Only some samples have a {key!r}. All mixed samples need it.")
            parts = [part for group in self._groups(key) for part in self._volumes(group, key)]
            self.columns[key] = MixedKey(key, parts, self._collator)
        return self.columns[key]

    def _groups(self, key: Hashable) -> list[Group]:
        return self._samples.beside[key.place] if type(key) is Beside else self._samples.groups

    def _volumes(self, group: Group, key: Hashable) -> list[Any]:
        column, name = group.data, self._collator.describe
        if key is not None and type(key) is not Beside:
            if type(column) is not dict or key not in column:
                known = list(column) if type(column) is dict else []
                raise KeyError(
                    f"{name(group.paths[0][0])} lacks the key {key!r}, and has only {known}. All mixed samples need it."
                )
            column = column[key]
        if type(column) is Volumes:
            return [column]
        arrays = Each(map(_as_array, column))
        for path, item, array in zip(group.paths, column, arrays, strict=True):
            if array is None:
                raise TypeError(
                    f"Only numbers and arrays can be mixed, but {name(path[0])} has a {type(item).__name__}"
                    f"{'' if key is None else f' under key {key!r}'}. Load it first, or leave it out of the keys."
                )
        return trace_runs(arrays)

    def store(self, always: bool) -> None:
        """Carry out all edits, and put the results in the place of the columns."""
        for key, column in self.columns.items():
            parts = column.parts
            if (batch := column.mixed(always)) is not None:
                self._collator.stacked.append(result := Tensors.of_batch(batch))
                parts = _reading(result, parts, key)
            self._put(key, parts)

    def _put(self, key: Hashable, parts: list[Volumes]) -> None:
        """Give the groups `parts` for their column. Both are cut wherever the others are."""
        groups = self._groups(key)
        if [len(group) for group in groups] != [part.count for part in parts]:
            kinds = [
                np.repeat(range(len(one)), one) for one in (list(map(len, groups)), [part.count for part in parts])
            ]
            groups[:], parts = _cut(groups, kinds[0], kinds[1]), _cut(parts, kinds[1], kinds[0])
        for group, part in zip(groups, parts, strict=True):
            group.data, group.private = group.data | {key: part} if type(group.data) is dict else part, False
            part.arrays = None


def _cut(wholes: Sequence[Any], own: np.ndarray, other: np.ndarray) -> list[Any]:
    """`wholes` in parts that each lie within one of another division. Both give the number of each row's whole."""
    return [whole.for_rows(rows) for number, whole in enumerate(wholes) for rows in runs(other[own == number].tolist())]


def _as_array(item: Any) -> Any:
    if type(item) is Volumes or can_trace(item):
        return item
    numbers = item if isinstance(item, list | tuple) and item else [item]
    return np.array(item) if all(isinstance(one, Real | np.bool_) for one in numbers) else None


def _reading(result: Tensors, parts: Sequence[Volumes], key: Hashable) -> list[Volumes]:
    """Volumes like `parts` that start from the rows of `result`."""
    whole, start, heirs = Volumes(result), 0, []
    for part in parts:
        heir = whole if len(parts) == 1 else whole.for_rows(np.arange(start, start := start + part.count))
        heir.metadata, heir.resized_by, heir.key = part.metadata, part.resized_by, key
        heirs.append(heir)
    return heirs
