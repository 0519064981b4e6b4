"""Volumes that a step leaves as NumPy arrays. Most often the next one makes tensors again, and no voxel has to move."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from monai_gpu.core.rows import Each
from monai_gpu.core.tensors import Tensors
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.volumes import Volumes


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
    if not all(entry.op.ordinary for entry in volumes.ops if type(entry.op) is Tensors):  # arrays have no gradient
        volumes.restart(
            (mask, Tensors.of([row.detach() for row in rows.tensors()])) for mask, rows in context.compute(volumes)
        )
    volumes.arrays = LaterArrays(copy.deepcopy(volumes), context)
