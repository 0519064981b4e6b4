"""Finishes items whose parts have a tail each, such as an image and its mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import list_data_collate

from monai_gpu.data.datasets.endings import Unfinished
from monai_gpu.data.workers.collate import Collate
from monai_gpu.data.workers.reader import Item
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils.nested import leaves, map_leaves, rebuilt

Rows = list[tuple[int, Any]]
"""What one tail has to finish: parts, each with the number of its item."""


def _marked(item: Item) -> Any:
    return item.sample if item.tail is None or item.sample is None else Unfinished(item.sample, item.tail)


def rows_by_tail(items: Sequence[Item]) -> dict[int, Rows]:
    rows: dict[int, Rows] = {}
    for number, item in enumerate(items):
        for part in leaves(_marked(item)):
            if type(part) is Unfinished:
                rows.setdefault(part.tail, []).append((number, part.sample))
    return rows


def finish_parts(
    items: Sequence[Item], run: Callable[[int, Rows, Collate], Any], collate: Collate, device: torch.device
) -> Any:
    """The batch. `run` takes a tail's rows through it, and collates them with the function that it is given."""
    samples, rows = list(map(_marked, items)), rows_by_tail(items)
    if collate is list_data_collate and (columns := _columns(samples, rows)) is not None:
        batch = {
            place: run(column[0].tail, rows[column[0].tail], collate)
            if type(column[0]) is Unfinished
            else collate([(value,) for value in column])[0]
            for place, column in columns.items()
        }
        if isinstance(first := samples[0], tuple):
            return rebuilt(first, batch.values()) if hasattr(first, "_make") else list(batch.values())
        return batch if type(first) is dict else batch[None]
    finished = {tail: iter(run(tail, own, list)) for tail, own in rows.items()}

    def finish(part: Any) -> Any:
        if type(part) is Unfinished:
            return next(finished[part.tail])
        return copy_to_device(part, device) if isinstance(part, torch.Tensor) else part  # it may be stacked with those

    return collate(map_leaves(finish, samples))


def _columns(samples: list[Any], rows: dict[int, Rows]) -> dict[Any, list[Any]] | None:
    """The values at each place of the items, if each tail has one such column to itself."""
    opened: list[dict[Any, Any]] = [
        one if type(one) is dict else dict(enumerate(one)) if isinstance(one, tuple) else {None: one} for one in samples
    ]
    if any(one.keys() != opened[0].keys() or isinstance(one.get(None), list) for one in opened):
        return None
    columns = {place: [one[place] for one in opened] for place in opened[0]}
    tails = [{part.tail if type(part) is Unfinished else None for part in column} for column in columns.values()]
    own = sorted(tail for found in tails if len(found) == 1 for tail in found if tail is not None)
    return columns if own == sorted(rows) and all(len(one) == len(samples) for one in rows.values()) else None
