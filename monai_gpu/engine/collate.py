"""Makes the batch that `list_data_collate` would, with each row's last pass writing straight into it."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, list_data_collate
from torch.utils.data import default_collate

from monai_gpu import backends
from monai_gpu.core.executor import Work, execute
from monai_gpu.core.ops import Cast
from monai_gpu.core.rows import Each, distinct, listed
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.materialize import materialize, materialize_column
from monai_gpu.tracing.context import Context, made_now
from monai_gpu.tracing.group import Column, Group, Path, opened
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.reading import trace_runs
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import collate_items, wrap_batch
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.errors import add_context, name_step
from monai_gpu.utils.memory import allocate_batch

_SCALARS = {int, float, bool, str}
_FORM = attrgetter("channels", "size", "device")
_ABSENT = object()


@dataclass(slots=True)
class Collator:
    """Collates the groups of one batch. The voxels of all keys are made together, when `flush` is called.

    Attributes:
        describe: names a sample in errors, given its number.
        resized_by: for each key, a step that changed its shape without the volumes knowing.
        stacked: batches that a mixing step made. Each can be the result for one key, if no later step changes it.
        groups: that are being collated.
    """

    context: Context
    memory_format: torch.memory_format | None
    describe: Callable[[int], str]
    resized_by: Mapping[Hashable, Any]
    stacked: list[Tensors] = field(default_factory=list)
    groups: Sequence[Group] = ()
    _works: dict[torch.device, list[Work]] = field(default_factory=dict)

    def __call__(self, groups: Sequence[Group]) -> Any:
        self.groups = groups = opened(groups)
        if all(type(group.data) is dict for group in groups):
            return {key: self._column(self._parts(key), key) for key in groups[0].data}
        columns = [Each(self.samples(group)) if type(group.data) is dict else group.data for group in groups]
        rows = list(itertools.chain(*columns)) if set(map(type, columns)) == {Each} else []
        if not (rows and all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows)):
            return self._column(columns, None)
        paths = [path for group in groups for path in group.paths]
        places = [self([Group(paths, Each(place))]) for place in zip(*rows, strict=True)]
        return getattr(rows[0], "_make", list)(places)

    def samples(self, group: Group) -> list[Any]:
        return materialize(group, self.context, "", self.context.records)

    def label(self, row: int) -> str:
        return self._name([path for group in self.groups for path in group.paths][row])

    def _name(self, path: Path) -> str:
        return "".join(f"patch {place} of " for place in reversed(path[1:])) + self.describe(path[0])

    def _parts(self, key: Hashable) -> list[Column]:
        """Each group's column of `key`."""
        for group in self.groups:
            if key not in group.data:
                raise KeyError(
                    f"{self._name(group.paths[0])} lacks the key {key!r}, which {self.label(0)} has. Give all "
                    "samples the same keys, or drop it with DeleteItemsd."
                )
        return [group.data[key] for group in self.groups]

    def _column(self, columns: Sequence[Column], key: Hashable) -> Any:
        parts: list[Any] = []
        for column in columns:
            parts += trace_runs(made_now(column))
        if Each in map(type, parts):
            return self._loose_column(parts, key)
        self.unify(parts, key)
        batch = self._take_stacked(parts) if self.stacked else None
        batch = self.fill(parts, key) if batch is None else batch
        if not (self.context.records and any(part.metadata for part in parts)):
            return batch
        metadata = [part.metadata or Metadata.blank(part.count, part.ndim - 1) for part in parts]
        try:
            return wrap_batch(batch, metadata, self.context.in_metadata)
        except Exception as error:
            metas = [
                {**meta, "affine": affine}
                for part in metadata
                for meta, affine in zip(part.current_metas(part.affines), part.affines, strict=True)
            ]
            self._add_cause(error, key, metas, "its meta")
            raise

    def _loose_column(self, parts: list[Any], key: Hashable) -> Any:
        """The batch of items that are not all arrays."""
        if scalars := all(type(part) is Each and set(map(type, part)) <= _SCALARS for part in parts):
            items = list(itertools.chain(*parts))
        else:
            items = [one for part in parts for one in materialize_column(part, self.context, "", self.context.records)]
        try:
            if scalars:
                return collate_items(items, [])
            self.context.in_metadata.append(list_data_collate([{key: item} for item in items])[key])
            return self.context.in_metadata[-1]
        except Exception as error:
            self._add_cause(error, key, items, "its value")
            raise

    def _add_cause(self, error: Exception, key: Hashable, items: list[Any], place: str) -> None:
        add_context(error, f"{_subject(key)} cannot be batched: {_describe_uncollatable(items, self.label, place)}")

    def _take_stacked(self, parts: list[Volumes]) -> torch.Tensor | None:
        """The stacked batch whose rows `parts` are, in its order and on its device, if no op waits for them."""
        source = parts[0].ops[0].op
        places: list[int] = []
        for part in parts:
            entry = part.ops[0]
            if entry.op is not source or entry.mask != part.mask or part.device != source.device or part.has_ops():
                return None
            places += range(part.count) if entry.places is None else entry.places.tolist()
        if source not in self.stacked or places != list(range(len(source))):
            return None
        self.stacked.remove(source)
        return source.bases

    def unify(self, parts: list[Volumes], key: Hashable) -> torch.dtype:
        """Check that `parts` can be stacked, and give them one dtype."""
        like = parts[0]
        for part in parts:
            if Each in (type(part.size), type(part.device)) or (part is not like and _FORM(part) != _FORM(like)):
                raise RuntimeError(self._mismatch(key, parts))
        if len(parts) > 1 or type(like.dtype) is Each:
            dtype = reduce(torch.promote_types, {dtype for part in parts for dtype in distinct(part.dtype)})
            for part in parts:
                part.cast(dtype)
        return like.dtype

    def fill(self, parts: list[Volumes], key: Hashable) -> torch.Tensor:
        """A new batch for unified `parts`, which holds their voxels after the next `flush`."""
        like, count = parts[0], sum([part.count for part in parts])
        if self.context.watch:
            for part in parts:
                part.key = key
                self.context.watch(part, "")
        try:
            batch = allocate_batch((count, *like.shape), like.dtype, like.device, self.memory_format)
        except (MemoryError, RuntimeError) as error:
            add_context(error, f"{_subject(key)} cannot be batched {self._origin(like, key)}.")
            raise
        if len(parts) == 1 and (voxels := _only_cast(like)) is not None:
            return batch.copy_(voxels)
        start, works = 0, self._works.setdefault(like.device, [])
        for part in parts:
            target = Tensors.of_batch(batch)
            target = target if len(parts) == 1 else target.for_rows(np.arange(start, start := start + part.count))
            works.append(Work(part.resolved(), part.count, part.mask, target))
        return batch

    def flush(self) -> None:
        while self._works:
            device, works = self._works.popitem()
            execute(works, device, backends.provider(self.context.backend))

    def _mismatch(self, key: Hashable, parts: list[Volumes]) -> str:
        rows = [
            (shape, device, part)
            for part in parts
            for shape, device in zip(listed(part.shape, part.count), listed(part.device, part.count), strict=True)
        ]
        other = next(row for row in range(len(rows)) if rows[row][:2] != rows[0][:2])
        one_shape = rows[0][0] == rows[other][0]

        def state(row: int) -> str:
            shape, device, part = rows[row]
            if one_shape:
                return f"{self.label(row)} is on {device}"
            return f"{self.label(row)} has shape {shape} {self._origin(part, key)}"

        fix = "Copy all samples to one device."
        if not one_shape:
            fix = (
                "A batch needs samples of equal size: end the chain with a crop or a pad, turn only planes that are "
                "square, or load with collate_fn=pad_list_data_collate."
            )
            fix += "" if parts[0].channels else " Boxes and their labels need collate_fn=no_collation."
        return f"{_subject(key)} cannot be batched: {state(0)}, but {state(other)}. {fix}"

    def _origin(self, part: Volumes, key: Hashable) -> str:
        step = part.resized_by or self.resized_by.get(key)
        return f"after {name_step(step)}" if step else "as it came"


def _subject(key: Hashable) -> str:
    return "The samples" if key is None else f"Key {key!r}"


def _only_cast(volumes: Volumes) -> torch.Tensor | None:
    """The voxels of small items that are only cast, such as classes, boxes and points. One torch call stacks those."""
    read, *casts = volumes.resolved()
    if volumes.channels or any(entry.mask != volumes.mask or type(entry.op) is not Cast for entry in casts):
        return None
    voxels, device = read.at(None).stacked(), volumes.device
    voxels = transfer.upload([voxels.to(supported_dtype(voxels.dtype, device))], device)[0]
    return reduce(torch.Tensor.to, [entry.op.dtype for entry in casts], voxels)


def _describe_uncollatable(items: Sequence[Any], label: Callable[[int], str], place: str) -> str:
    """Say which entry of which of `items` is at fault, and what to do. `place` is what the message calls an item."""
    row = next((row for row, item in enumerate(items) if not _collates(items[0], item)), None)
    if row is None:
        return f"{place} differs between the samples. Give it one type and shape in all samples."
    first, other, trail = items[0], items[row], ""
    while (name := _entry_at_fault(first, other)) is not _ABSENT:
        trail += f"{'.meta' * isinstance(first, MetaTensor)}[{name!r}]"
        first, other = _entries(first)[name], _entries(other).get(name, _ABSENT)
    found = f"{place}{trail} is {_show(first)} in {label(0)}"
    if row:
        return f"{found}, but {_show(other)} in {label(row)}. Give it one type and shape in all samples, or delete it."
    return f"{found}, which cannot be collated. Make it a number, a string or an array, or delete it."


def _entries(item: Any) -> Mapping[Any, Any]:
    return item.meta if isinstance(item, MetaTensor) else item if isinstance(item, Mapping) else {}


def _entry_at_fault(first: Any, other: Any) -> Any:
    ours, theirs = _entries(first), _entries(other)
    if not theirs:
        return _ABSENT
    names = [name for name in ours if name in theirs or not isinstance(first, MetaTensor)]  # MONAI drops the others
    return next((name for name in names if not _collates(ours[name], theirs.get(name, _ABSENT))), _ABSENT)


def _collates(first: Any, other: Any) -> bool:
    try:
        default_collate([first, other])
    except Exception:
        return False
    return other is not _ABSENT


def _show(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, np.ndarray | torch.Tensor):
        kind = "an array" if isinstance(value, np.ndarray) else "a tensor"
        return f"{kind} of shape {tuple(value.shape)} and {value.dtype}"
    return reprlib.repr(value)
