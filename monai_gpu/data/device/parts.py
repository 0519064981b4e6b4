"""Finishes items whose parts have a tail each, such as an image and its mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import list_data_collate

from monai_gpu.data.datasets.unfinished import Item, substituted
from monai_gpu.data.workers.collate import Collate
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils.nested import map_leaves, rebuilt


def _marked(items: Sequence[Item]) -> list[Any]:
    return [one.sample if one.tail is None else one for one in items]


def rows_by_tail(items: Sequence[Item]) -> dict[int, list[Item]]:
    """For each tail, its parts in the order in which the chain returned them. They get the index of their item."""
    rows: dict[int, list[Item]] = {}
    for item, sample in zip(items, _marked(items), strict=True):
        parts: list[Item] = []
        substituted(sample, parts.append)
        for part in sorted(parts, key=lambda one: one.order):
            part.index = item.index
            rows.setdefault(part.tail or 0, []).append(part)
    return rows


def finish_parts(
    items: Sequence[Item],
    run: Callable[[list[Item], Collate], Any],
    collate: Collate,
    device: torch.device,
    makes_lists: bool,
) -> Any:
    """The batch. `run` takes a tail's rows through it, and collates them with the function that it is given."""
    rows, samples = rows_by_tail(items), _marked(items)
    makes_lists |= any(isinstance(part.sample, list | tuple) for own in rows.values() for part in own)
    if collate is list_data_collate and not makes_lists and (columns := _columns(samples, rows)) is not None:
        batch = {
            place: run(column, collate) if type(column[0]) is Item else collate([(value,) for value in column])[0]
            for place, column in columns.items()
        }
        if isinstance(first := samples[0], tuple):
            return rebuilt(first, batch.values()) if hasattr(first, "_make") else list(batch.values())
        return batch if type(first) is dict else batch[None]
    finished = {part: result for own in rows.values() for part, result in zip(own, run(own, list), strict=True)}

    def finish(part: Any) -> Any:
        if type(part) is Item:
            return finished[part]
        return copy_to_device(part, device) if isinstance(part, torch.Tensor) else part  # it may be stacked with those

    return collate(map_leaves(finish, samples))


def _columns(samples: list[Any], rows: dict[int, list[Item]]) -> dict[Any, list[Any]] | None:
    """The values at each place of the items, if each tail has one such column to itself."""
    opened: list[dict[Any, Any]] = [
        one if type(one) is dict else dict(enumerate(one)) if isinstance(one, tuple) else {None: one} for one in samples
    ]
    if any(one.keys() != opened[0].keys() or isinstance(one.get(None), list) for one in opened):
        return None
    columns = {place: [one[place] for one in opened] for place in opened[0]}
    tails = [{part.tail if type(part) is Item else None for part in column} for column in columns.values()]
    own = sorted(tail for found in tails if len(found) == 1 for tail in found if tail is not None)
    return columns if own == sorted(rows) and all(len(one) == len(samples) for one in rows.values()) else None
