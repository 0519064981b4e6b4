"""What a mixing step is handed: all samples of the batch, to be read and edited one key at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.core.rows import Each, Shape, first
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.collate import Collator
from monai_gpu.engine.inputs import Samples, aligned
from monai_gpu.engine.mixing.edits import Blend, Paste, edit
from monai_gpu.tracing.call import present_keys
from monai_gpu.tracing.group import Group, evenly, opened
from monai_gpu.tracing.reading import can_trace, trace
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

    def blend(self, blend: Blend) -> None:
        """Blend whole samples. Integers become floats whether or not it has any rows."""
        self.make_float()
        self.blended = True
        self.blends += [blend] if len(blend.rows) else []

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
        context, count = self._collator.context, self.parts[0].count
        if source := self._source():
            self._batch = allocate_batch((count, *self.shape), self.dtype, self.device, self._collator.memory_format)
        edit(self.unmixed(), source, self.blends, self.pastes, backends.provider(context.backend)(self.device))
        return self._batch

    def _source(self) -> Tensors | None:
        """The unmixed rows, if they need not be stacked first, as kernels can read them where they came."""
        (part, *others), read = self.parts, self.parts[0].ops[0]
        is_as_it_came = not others and read.mask == part.mask and read.op.device == self.device and not part.has_ops()
        is_readable = read.op.ordinary and not read.op.converts and (read.op.is_batch or part.channels)
        return read.at(None) if is_as_it_came and is_readable and self._batch is None else None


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
            for group in groups:
                present_keys(transform, group.data)
            return self.named(transform.keys)
        if any(type(group.data) is dict for group in groups):
            name = type(transform).__name__
            raise TypeError(f"{name} takes bare images, but the samples are dictionaries. Use {name}d(keys).")
        return [self.column(None)]

    def beside(self) -> list[MixedKey]:
        """The numbers and arrays that follow the image in tuples. Names and the like are left alone."""
        places = self._samples.beside.items()
        return [self.column(Beside(place)) for place, (group, *_) in places if _as_array(first(group.data)) is not None]

    def named(self, keys: Iterable[Hashable], may_lack: bool = True) -> list[MixedKey]:
        """The columns of `keys`, without those that no sample has if they `may_lack` them."""
        found = {key for group in self._samples.groups if type(group.data) is dict for key in group.data}
        return [self.column(key) for key in dict.fromkeys(keys) if key in found or not may_lack]

    def column(self, key: Hashable) -> MixedKey:
        if key not in self.columns:
            groups = self._groups(key)
            if type(key) is Beside:
                groups[:] = aligned(groups, self._samples.groups)
                if sum(map(len, groups)) != len(self):
                    raise KeyError(f"Only some samples have a {key!r}. All mixed samples need it.")
            groups[:] = [part for group in groups for part in evenly(partial(self._traced, key), group)]
            self.columns[key] = MixedKey(key, [group.get(key) for group in groups], self._collator)
        return self.columns[key]

    def _groups(self, key: Hashable) -> list[Group]:
        return self._samples.beside[key.place] if type(key) is Beside else self._samples.groups

    def _traced(self, key: Hashable, group: Group) -> Group:
        """`group`, with volumes under `key`."""
        known, name = list(group.data) if type(group.data) is dict else [], self._collator.describe
        if key is not None and type(key) is not Beside and key not in known:
            raise KeyError(
                f"{name(group.paths[0][0])} lacks the key {key!r}, and has only {known}. All mixed samples need it."
            )
        if type(column := group.get(key)) is not Volumes:
            arrays = Each(map(_as_array, column))
            for path, item, array in zip(group.paths, column, arrays, strict=True):
                if array is None:
                    raise TypeError(
                        f"Only numbers and arrays can be mixed, but {name(path[0])} has a {type(item).__name__}"
                        f"{'' if key is None else f' under key {key!r}'}. Load it first, or leave it out of the keys."
                    )
            group.put(key, trace(arrays))
        return group

    def store(self, transform: Any) -> None:
        """Carry out the edits of `transform` in the groups, which a later key may have split further."""
        watch = self._collator.context.watch_mix
        for key, column in self.columns.items():
            start, groups = 0, self._groups(key)
            if (batch := column.mixed(always=watch is not None)) is None:
                for group in groups:
                    (own := group.get(key)).cast(column.dtype)
                    own.arrays = None
                continue
            self._collator.stacked.append(result := Tensors.of_batch(batch))
            for group in groups:
                own, heir = group.get(key), Volumes(result)
                heir = heir if len(groups) == 1 else heir.for_rows(np.arange(start, start := start + len(group)))
                heir.metadata, heir.resized_by, heir.key = own.metadata, own.resized_by, key
                group.put(key, heir)
            if watch:
                watch(column, transform)


def _as_array(item: Any) -> Any:
    if type(item) is Volumes or can_trace(item):
        return item
    numbers = item if isinstance(item, list | tuple) and item else [item]
    return np.array(item) if all(isinstance(one, Real | np.bool_) for one in numbers) else None
