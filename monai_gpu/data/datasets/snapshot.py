"""Whether a dataset has changed since workers or a cache took what they need of it."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import monai.data as md
import torch
from torch.utils.data import Subset

from monai_gpu.data.datasets.members import (
    ANNOTATIONS,
    RECORDS,
    joins,
    members,
    records_of,
)


class Snapshot:
    """Tells whether a dataset's items or chain were swapped, which workers that hold an older copy would miss.

    Args:
        indices: also tell whether a `Subset` selects other items.
        records: also tell whether an entry of a dataset's list was replaced or edited.
        settings: whatever else must stay equal.
    """

    def __init__(self, dataset: Any, indices: bool = False, records: bool = False, settings: Any = None) -> None:
        self._indices, self._records = indices, records
        self._objects: list[Any] = []
        self._values: list[Any] = [settings]
        self._note(dataset, set())

    def _note(self, dataset: Any, seen: set[int]) -> None:
        if self._indices:
            self._values += _selections(dataset)
        for member in members(dataset):
            if id(member) in seen:
                continue
            seen.add(id(member))
            state = getattr(member, "__dict__", {})
            self._objects += [member, *map(state.get, ("data", "_cache", "transform", "image_files", *ANNOTATIONS))]
            self._objects += getattr(state.get("transform"), "transforms", ())
            if isinstance(member, md.SmartCacheDataset):  # `shutdown` rewinds its position, but not its cache
                self._objects += member._cache[:1]
            if self._records:
                self._objects += itertools.chain.from_iterable(records_of(member))
            data = state.get("data")
            self._values += [state.get("_start_pos"), len(data) if type(data) is list else None]
            for value in state.values():
                for inner in value if type(value) in (list, tuple) and len(value) <= RECORDS else [value]:
                    if isinstance(inner, torch.utils.data.Dataset):
                        self._objects.append(inner)
                        self._values += _selections(inner)
                        self._note(inner, seen)

    def matches(self, other: Snapshot) -> bool:
        alike = self._values == other._values and len(self._objects) == len(other._objects)
        return alike and all(map(operator.is_, self._objects, other._objects))


def _selections(dataset: Any) -> list[list[Any]]:
    """The indices of each `Subset` on the way to the members."""
    if isinstance(dataset, Subset):
        indices: Any = dataset.indices
        return [indices.tolist() if hasattr(indices, "tolist") else list(indices), *_selections(dataset.dataset)]
    return [found for member in dataset.datasets for found in _selections(member)] if joins(dataset) else []
