"""The settings of one batch's way through a chain, and running waiting ops before its end."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import get_track_meta

from monai_gpu import backends
from monai_gpu.core.executor import Work, execute
from monai_gpu.core.merging import RunEnd
from monai_gpu.core.ops import Apply, Argmax, Warp
from monai_gpu.core.rows import Each, Entry, each, masks_by_kind, rows_of, shared, take
from monai_gpu.core.tensors import Tensors, are_ordinary
from monai_gpu.tracing.arguments import warp_overrides
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.history import Record
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import add_context, name_step


@dataclass(slots=True)
class Context:
    """What all steps share.

    Attributes:
        follows: whether images are MetaTensors between steps, which fallbacks may rely on.
        records: whether steps write history.
        overrides: for each key, the `mode` and `padding_mode` of merged geometry, as in `Compose(overrides=...)`.
        watch: told of the volumes whose ops are about to run, and why that is before the end of the chain.
        watch_step: told of each step that ran, and if it fell back, why.
        watch_mix: told of each `MixedKey`, and of the step that mixed it.
        headers: for the `id` of a transform, itself and what it starts its records with. They may outlast the batch.
        in_metadata: all that the batch's metadata and history may hold on a device.
        may_wait: whether a check may wait for the device, which a single sample can afford and a batch cannot.
    """

    backend: str | None = None
    follows: bool = field(default_factory=get_track_meta)
    records: bool = field(default_factory=get_track_meta)
    lazy: bool = False
    overrides: Mapping[Any, Any] | None = None
    watch: Callable[[Volumes, str], None] | None = None
    watch_step: Callable[[Any, str | None], None] | None = None
    watch_mix: Callable[[Any, Any], None] | None = None
    devices: dict[DeviceLike, torch.device] = field(default_factory=dict)
    headers: dict[int, tuple[Any, Record]] = field(default_factory=dict)
    in_metadata: list[Any] = field(default_factory=list)
    may_wait: bool = False

    def device(self, device: DeviceLike) -> torch.device:
        if device not in self.devices:
            self.devices[device] = resolve_device(device)
        return self.devices[device]

    def header(self, transform: Any) -> Record | None:
        """What `transform` starts its history records with when it fires, or None if it writes none."""
        if not (self.records and transform.tracing):
            return None
        if (known := self.headers.get(id(transform))) is None:
            known = self.headers[id(transform)] = transform, transform.get_transform_info() | {"do_transforms": True}
        return known[1]

    def run_end(self, volumes: Volumes) -> RunEnd:
        """What ends a run of lazy geometry for `volumes`, and merges it."""
        given, volumes.lazy = self.overrides or {}, True
        return RunEnd(warp_overrides(given if volumes.key is None else given.get(volumes.key, {})))

    def end_runs(self, *groups: Group) -> None:
        """End the runs of lazy geometry. They end for all keys at once, or those would no longer line up."""
        for group in groups if self.lazy else ():
            for volumes in group.volumes():
                volumes.ops.append(Entry(self.run_end(volumes), volumes.mask))

    def compute(self, volumes: Volumes, apart: bool = False, any_order: bool = False) -> list[tuple[int, Tensors]]:
        """The result so far in memory of its own, for the rows of each mask.

        Rows that are `apart` share no storage. They are contiguous, unless their axes may lie in `any_order`.
        """
        strides = volumes.source_strides() if any_order and _keeps_order(volumes) else None
        entries, results = volumes.resolved(), []
        ordinary = are_ordinary(entries)
        kinds = each(lambda *kind: kind, volumes.dtype, volumes.device)
        for (dtype, device), mask in masks_by_kind(kinds, volumes.count).items():
            size = shared(take(volumes.size, rows_of(mask)))
            try:
                form = mask.bit_count(), volumes.channels, size, dtype
                if strides is None or device.type != "cpu":
                    result = Tensors.empty(*form, device, apart or not ordinary)
                else:
                    result = Tensors.empty_like(strides, *form)
            except (MemoryError, RuntimeError) as error:
                if volumes.resized_by:
                    add_context(error, f"after {name_step(volumes.resized_by)}")
                raise
            execute([Work(entries, volumes.count, mask, result)], device, backends.provider(self.backend))
            result.ordinary = ordinary
            results.append((mask, result))
        return results

    def tensors(self, volumes: Volumes) -> list[torch.Tensor]:
        """The result so far of each row, as a tensor of its own."""
        rows: dict[int, torch.Tensor] = {}
        for mask, result in self.compute(volumes, apart=True):
            rows.update(zip(rows_of(mask).tolist(), result.bases, strict=True))
        return [rows[row] for row in range(volumes.count)]

    def settle(self, volumes: Volumes, reason: str, any_order: bool = False) -> None:
        """Run the waiting ops now, and go on from their result."""
        if volumes.has_ops():
            if self.watch:
                self.watch(volumes, reason)
            volumes.restart(self.compute(volumes, any_order=any_order))


def _keeps_order(volumes: Volumes) -> bool:
    """Whether the first row starts from a transposed array, and reads that along its axes."""
    (source, _), *ops = volumes.row_ops(0)
    return source.is_transposed(volumes.size) and not any(type(op) in (Warp, Apply, Argmax) for op, _ in ops)


class LaterArrays(Sequence[Any]):
    """The rows of `volumes` as arrays, which are made when one is first read."""

    def __init__(self, volumes: Volumes, context: Context) -> None:
        self._volumes, self._context = volumes, context

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        if self._context.watch:
            self._context.watch(self._volumes, "it becomes a NumPy array")
        return [tensor.numpy(force=True) for tensor in self._context.tensors(self._volumes)]

    def __len__(self) -> int:
        return self._volumes.count

    def __getitem__(self, row: Any) -> Any:
        return self._arrays[row]

    def for_rows(self, rows: np.ndarray | int) -> Any:
        return self[rows] if isinstance(rows, int) else LaterArrays(self._volumes.for_rows(rows), self._context)


def made_now(column: Volumes | Each) -> Volumes | Each:
    """`column`, or its arrays if it has `LaterArrays`. A batch of those is on the host."""
    return Each(column.arrays) if type(column) is Volumes and type(column.arrays) is LaterArrays else column


def as_arrays(volumes: Volumes, context: Context) -> None:
    """Have `volumes` count as NumPy arrays from here on."""
    volumes.metadata = volumes.arrays = None
    if not are_ordinary(volumes.ops):  # arrays have no gradient
        volumes.restart(
            (mask, Tensors.of([row.detach() for row in rows.tensors()])) for mask, rows in context.compute(volumes)
        )
    volumes.arrays = LaterArrays(copy.deepcopy(volumes), context)
