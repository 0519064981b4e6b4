"""From what `BatchCompose` is given to a list of samples."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils.arrays import plain_torch


def split(batch: Any) -> tuple[Sequence[Any], dict[Hashable, Any]]:
    """The samples of a list of them or of a collated batch, and the batch's items that have no row for each sample.

    Each sample holds those items too. Nothing is copied.
    """
    if isinstance(batch, list | tuple):
        if not batch:
            raise ValueError("BatchCompose got an empty list. Give it at least one sample.")
        if not _looks_collated(batch):
            return batch, {}
        size = _length(batch[0])
        columns = [_rows(item, size, index) for index, item in enumerate(batch)]  # as in [images, classes]
        if all(columns):
            return list(zip(*columns, strict=True)), {}
    elif isinstance(batch, Mapping):
        arrays = [item for item in batch.values() if _length(item)]
        size = _length(max(arrays, key=_rank, default=None))
        found = {key: _rows(item, size, key) for key, item in batch.items()}
        if size:
            samples = [{key: rows[i] if rows else batch[key] for key, rows in found.items()} for i in range(size)]
            return samples, {key: batch[key] for key, rows in found.items() if not rows}
    elif rows := _rows(batch, _length(batch), None):
        return rows, {}
    raise TypeError(
        f"BatchCompose takes a list of samples or a collated batch, but this {type(batch).__name__} holds no arrays "
        "with a common first axis. Put a lone sample in a list."
    )


def _looks_collated(items: Sequence[Any]) -> bool:
    """Whether a list is the columns of a batch. Plain arrays of one rank cannot be told from samples, so are those."""
    if any(isinstance(item, MetaTensor) and item.is_batch for item in (items[0], items[-1])):
        return True
    return len(items) > 1 and _rank(items[0]) > 3 and _rank(items[0]) != _rank(items[-1])


def _rank(item: Any) -> int:
    with plain_torch():
        return int(item.ndim) if isinstance(item, torch.Tensor | np.ndarray) else 0


def _length(item: Any) -> int:
    with plain_torch():
        return len(item) if _rank(item) else 0


def _rows(item: Any, size: int, key: Hashable) -> list[Any] | None:
    """What collation made `item` of, or None if it cannot have."""
    if isinstance(item, MetaTensor) and _rank(item) > 2 and not item.is_batch:
        raise ValueError(
            f"BatchCompose got a MetaTensor{'' if key is None else f' under key {key!r}'} that is one sample, not a "
            "batch (`is_batch` is False). Put the sample in a list, or collate with monai.data.list_data_collate."
        )
    if isinstance(item, torch.Tensor | np.ndarray):
        if _length(item) != size:
            return None
        if isinstance(item, np.ndarray):
            return [item[i, ...] for i in range(size)]
        with plain_torch():
            rows = list(item.as_subclass(torch.Tensor).unbind())
        return _with_metadata(rows, item) if isinstance(item, MetaTensor) and item.is_batch else rows
    if isinstance(item, list | tuple) and len(item) == size and all(isinstance(one, str | bytes) for one in item):
        return list(item)
    if isinstance(item, Mapping | list | tuple) and item:
        columns = [_rows(one, size, key) for one in (item.values() if isinstance(item, Mapping) else item)]
        if all(columns):
            rows = list(zip(*columns, strict=True))
            return [dict(zip(item, row, strict=True)) if isinstance(item, Mapping) else list(row) for row in rows]
    return None


def _with_metadata(rows: list[torch.Tensor], batch: MetaTensor) -> list[Volume]:
    columns = {name: _rows(value, len(rows), name) for name, value in batch.meta.items()}
    histories: list[Any] = batch.applied_operations if len(batch.applied_operations) == len(rows) else [[]] * len(rows)
    volumes = []
    for index, (row, history) in enumerate(zip(rows, histories, strict=True)):
        meta = {name: column[index] if column else batch.meta[name] for name, column in columns.items()}
        volume = Volume(row)
        own = {"_meta": meta, "_applied_operations": history, "_is_batch": False}
        volume.metadata = Metadata(vars(batch) | own, type(batch))
        volumes.append(volume)
    return volumes
