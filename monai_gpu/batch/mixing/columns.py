"""What a mixing step is handed: all samples of the batch, to be read and edited one key at a time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.batch.collate import Collator, Stacked
from monai_gpu.batch.mixing import edits
from monai_gpu.batch.mixing.edits import Blend, Paste
from monai_gpu.tracing.context import can_unwrap, unwrap
from monai_gpu.tracing.keys import present_keys
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils.memory import allocate_batch


class Beside(NamedTuple):
    """The key of an item that follows the image in an `(image, class, ...)` tuple."""

    place: int

    def __repr__(self) -> str:
        return f"tuple[{self.place}]"


class Column:
    """One key of all samples, and the edits that wait for it. They all read the unmixed samples.

    Attributes:
        shape: of each sample. All have one `dtype` and one `device` too.
        blended: whether the step blends whole samples of this key, when it fires.
    """

    def __init__(self, key: Hashable, volumes: list[Volume], collator: Collator) -> None:
        self.key, self.volumes, self._collator = key, volumes, collator
        self.dtype = collator.unify(volumes, key)
        self.shape, self.device = volumes[0].shape, volumes[0].device
        self.blended = False
        self.blends: list[Blend] = []
        self.pastes: list[Paste] = []
        self._batch: torch.Tensor | None = None

    def __str__(self) -> str:
        return "its input" if self.key is None else f"key {self.key!r}"

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[1:]

    def make_float(self) -> None:
        if not self.dtype.is_floating_point:
            self.dtype = torch.float32
            self._batch = None if self._batch is None else self._batch.float()
            for volume in self.volumes:
                volume.cast(self.dtype)

    def unmixed(self) -> torch.Tensor:
        """The samples, stacked in the memory that will hold the result."""
        if self._batch is None:
            self._batch = self._collator.fill(self.volumes, self.key)
        return self._batch

    def replace(self, batch: torch.Tensor) -> None:
        """Take `batch`, which someone else made of `unmixed()`, for the result."""
        self._batch = allocate_batch(tuple(batch.shape), batch.dtype, batch.device, self._collator.memory_format)
        self._batch.copy_(batch)

    def finish(self, always: bool) -> Stacked | None:
        """Carry out the edits. Without any, and unless `always`, the samples' ops may go on waiting."""
        if not (always or self.blends or self.pastes or self._batch is not None):
            return None
        as_they_came = not any(volume.ops or volume.stored.device != self.device for volume in self.volumes)
        sources = [volume.source for volume in self.volumes] if as_they_came else None
        by_row = works_by_row(self) and not any(getattr(one.stored, "requires_grad", False) for one in self.volumes)
        if by_row and sources and self._batch is None:
            batch = allocate_batch((len(sources), *self.shape), self.dtype, self.device, self._collator.memory_format)
        else:
            batch, sources = self.unmixed(), None if by_row else sources
        if by_row:
            edits.edit_rows(rows := list(batch.unbind()), sources, self.blends, self.pastes)
            return Stacked(batch, rows)
        edits.edit_batch(batch, sources, self.blends, self.pastes, self._collator.context.backend)
        return Stacked(batch, list(batch.unbind()))


def works_by_row(column: Column) -> bool:
    """Whether a call for each sample costs little beside its voxels."""
    return column.device.type == "cpu" and len(column.shape) > 2


class Rows:
    """The samples of a batch, where each patch counts as one. The caller's containers are never written to."""

    def __init__(self, samples: Sequence[Any], collator: Collator) -> None:
        self._samples, self._collator = samples, collator
        self._items = [_items(sample) for sample in samples]
        self.columns: dict[Hashable, Column] = {}
        self.backend = collator.context.backend

    def __len__(self) -> int:
        return len(self._samples)

    def of(self, transform: Any) -> list[Column]:
        """The columns of a dictionary transform's keys, or the one of an array transform's image."""
        images = [sample[0] if isinstance(sample, tuple) else sample for sample in self._samples]
        if hasattr(transform, "keys"):
            found = {key for image in images for _, key in present_keys(transform, image)}
            return [self.column(key) for key in dict.fromkeys(transform.keys) if key in found]
        if any(isinstance(image, Mapping) for image in images):
            name = type(transform).__name__
            raise TypeError(f"{name} takes bare images, but the samples are dictionaries. Use {name}d(keys).")
        return [self.column(None)]

    def beside(self) -> list[Column]:
        """The numbers and arrays that follow the image in tuples. Names and the like are left alone."""
        first = self._items[0]
        return [self.column(key) for key in first if type(key) is Beside and _as_array(first[key]) is not None]

    def has(self, key: Hashable) -> bool:
        return any(key in items for items in self._items)

    def column(self, key: Hashable) -> Column:
        if key not in self.columns:
            self.columns[key] = Column(key, [self._volume(row, key) for row in range(len(self))], self._collator)
        return self.columns[key]

    def _volume(self, row: int, key: Hashable) -> Volume:
        items, name = self._items[row], self._collator.label
        if key not in items:
            raise KeyError(f"{name(row)} lacks the key {key!r}, and has only {list(items)}. All mixed samples need it.")
        array = _as_array(items[key])
        if array is None:
            raise TypeError(
                f"Only numbers and arrays can be mixed, but {name(row)} has a {type(items[key]).__name__}"
                f"{'' if key is None else f' under key {key!r}'}. Load it first, or leave it out of the keys."
            )
        return unwrap(array)

    def finish(self, always: bool) -> tuple[list[Any], dict[Hashable, Stacked]]:
        """Carry out all edits. Returns the samples, and the batches whose rows they now read."""
        batches = {}
        for key, column in self.columns.items():
            volumes = column.volumes
            if stacked := column.finish(always):
                batches[key] = stacked
                volumes = [_succeed(volume, row, key) for volume, row in zip(volumes, stacked.rows, strict=True)]
            for items, volume in zip(self._items, volumes, strict=True):
                items[key] = volume
        return [_rebuilt(sample, items) for sample, items in zip(self._samples, self._items, strict=True)], batches


def _as_array(item: Any) -> Any:
    if can_unwrap(item):
        return item
    numbers = item if isinstance(item, list | tuple) and item else [item]
    return np.array(item) if all(isinstance(one, Real | np.bool_) for one in numbers) else None


def _succeed(volume: Volume, row: torch.Tensor, key: Hashable) -> Volume:
    heir = Volume(row)
    heir.metadata, heir.resized_by, heir.key = volume.metadata, volume.resized_by, key
    return heir


def _items(sample: Any) -> dict[Hashable, Any]:
    if isinstance(sample, tuple):
        return _items(sample[0]) | {Beside(place): sample[place] for place in range(1, len(sample))}
    return dict(sample) if isinstance(sample, Mapping) else {None: sample}


def _rebuilt(sample: Any, items: dict[Hashable, Any]) -> Any:
    if isinstance(sample, tuple):
        parts = [_rebuilt(sample[0], items), *(items[Beside(place)] for place in range(1, len(sample)))]
        return getattr(sample, "_make", tuple)(parts)
    return {key: items[key] for key in sample} if isinstance(sample, Mapping) else items[None]
