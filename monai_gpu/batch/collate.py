"""Makes the batch that `list_data_collate` would, with each sample's last pass writing straight into it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from monai.data import list_data_collate

from monai_gpu.batch.materialize import materialize
from monai_gpu.core.executor import execute
from monai_gpu.core.ops import Cast
from monai_gpu.tracing.context import Context, can_unwrap, unwrap
from monai_gpu.tracing.metadata import Metadata, wrap_batch
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.memory import allocate_batch


class Stacked(NamedTuple):
    """A batch that a mixing step made, and the views of it that the samples go on from."""

    batch: torch.Tensor
    rows: list[torch.Tensor]

    def holds(self, volumes: Sequence[Volume]) -> bool:
        """Whether `volumes` are still just these rows."""
        return len(volumes) == len(self.rows) and all(
            volume.stored is row and not volume.ops and volume.device == row.device
            for volume, row in zip(volumes, self.rows, strict=True)
        )


@dataclass
class Collator:
    """Collates the rows of one batch.

    Attributes:
        label: names a row in errors.
        resized_by: for each key, a step that changed its shape without a volume knowing.
        stacked: batches that can be results as they are, each for one key only.
    """

    context: Context
    keep_metadata: bool
    memory_format: torch.memory_format | None
    label: Callable[[int], str]
    resized_by: Mapping[Hashable, Any]
    stacked: dict[Hashable, Stacked] = field(default_factory=dict)

    def __call__(self, rows: Sequence[Any]) -> Any:
        first = rows[0]
        if all(isinstance(row, Mapping) for row in rows):
            return {key: self._column(self._items(rows, key), key) for key in first}
        if all(isinstance(row, tuple) and len(row) == len(first) for row in rows):
            columns = [self(column) for column in zip(*rows, strict=True)]
            return first._make(columns) if hasattr(first, "_make") else columns
        return self._column(rows, None)

    def _items(self, rows: Sequence[Mapping[Hashable, Any]], key: Hashable) -> list[Any]:
        for index, row in enumerate(rows):
            if key not in row:
                raise KeyError(
                    f"{self.label(index)} lacks the key {key!r}, which {self.label(0)} has. Give all samples the same "
                    "keys, or drop it with DeleteItemsd."
                )
        return [row[key] for row in rows]

    def _column(self, items: Sequence[Any], key: Hashable) -> Any:
        if all(map(can_unwrap, items)):
            return self._stack([unwrap(item) for item in items], key)
        return list_data_collate([{key: materialize(item, self.context, "", self.keep_metadata)} for item in items])[
            key
        ]

    def _stack(self, volumes: list[Volume], key: Hashable) -> torch.Tensor:
        self.unify(volumes, key)
        ready = [name for name, stacked in self.stacked.items() if stacked.holds(volumes)]
        batch = self.stacked.pop(ready[0]).batch if ready else self.fill(volumes, key)
        if not (self.keep_metadata and any(volume.metadata for volume in volumes)):
            return batch
        return wrap_batch(batch, [volume.metadata or Metadata.blank(volumes[0].ndim - 1) for volume in volumes])

    def unify(self, volumes: list[Volume], key: Hashable) -> torch.dtype:
        """Check that `volumes` can be stacked, and give them one dtype."""
        first = volumes[0]
        for index, volume in enumerate(volumes):
            if volume.shape != first.shape or volume.device != first.device:
                raise RuntimeError(self._mismatch(key, first, volume, index))
        dtype = reduce(torch.promote_types, {volume.dtype for volume in volumes})
        for volume in volumes:
            volume.cast(dtype)
        return dtype

    def fill(self, volumes: list[Volume], key: Hashable) -> torch.Tensor:
        """A new batch of unified `volumes`."""
        first = volumes[0]
        if self.context.watch:
            for volume in volumes:
                volume.key = key
                self.context.watch(volume, "")

        made: list[torch.Tensor] = []

        def batch() -> torch.Tensor:
            if not made:
                made.append(allocate_batch((len(volumes), *first.shape), first.dtype, first.device, self.memory_format))
            return made[0]

        if first.ndim < 3 and all(_is_cast_like(volume, first) for volume in volumes):  # classes, boxes, points
            stacked = torch.stack([volume.source for volume in volumes]).reshape(1, 1, -1)
            execute([(stacked, first.ops)], lambda _: batch().view(1, 1, -1), first.device, "torch")
        else:
            work = [(volume.stored, volume.ops) for volume in volumes]
            execute(work, lambda index: batch()[index], first.device, self.context.backend)
        return batch()

    def _mismatch(self, key: Hashable, first: Volume, other: Volume, index: int) -> str:
        def state(volume: Volume, index: int) -> str:
            if first.shape == other.shape:
                return f"{self.label(index)} is on {volume.device}"
            step = volume.resized_by or self.resized_by.get(key)
            return f"{self.label(index)} has shape {volume.shape} " + (
                f"after {name_step(step)}" if step else "as it came"
            )

        subject = "The samples" if key is None else f"Key {key!r}"
        fix = "Copy all samples to one device."
        if first.shape != other.shape:
            fix = (
                "A batch needs samples of equal size: end the chain with a crop or a pad, turn only planes that are "
                "square, or load with collate_fn=pad_list_data_collate."
            )
        return f"{subject} cannot be batched: {state(first, 0)}, but {state(other, index)}. {fix}"


def _is_cast_like(volume: Volume, first: Volume) -> bool:
    source, like = volume.source, first.source
    only_cast = all(type(op) is Cast for op in (*volume.ops, *first.ops))
    return only_cast and volume.ops == first.ops and (source.dtype, source.device) == (like.dtype, like.device)
