"""Whether a dataset has changed since workers, a cache or a thread took what they need of it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import monai.data as md
import numpy as np
import torch
from torch.utils.data import Subset

from monai_gpu.data.datasets.members import ANNOTATIONS, datasets_in, holds_in_memory, locate_all, records_of
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.objects import ARRAYS, attributes_of, levels
from monai_gpu.utils.settings import version_of

_SOURCES = ("data", "image_files", *ANNOTATIONS)
_SMALL = 4096  # bytes of a NumPy array that are worth comparing for each batch

Seen = tuple[list[Any], list[Any]]
"""The objects that some items are made from, and what tells whether each array among them was written to."""


class Snapshot:
    """Tells whether a dataset's items were swapped, which workers that hold an older copy would miss.

    Args:
        settings: whatever else must stay equal.
        objects: whatever else must stay the same objects.
        indices: also tell whether a `Subset` selects other items.
        records: also tell whether an entry of a dataset's list was replaced or edited.
    """

    def __init__(self, dataset: Any, settings: Any, objects: list[Any], indices: bool, records: bool = False) -> None:
        self._objects = list(objects)
        self._values: list[Any] = [settings]
        for member in datasets_in(dataset) or [dataset]:
            if isinstance(member, Subset):
                chosen: Any = member.indices if indices else ()
                self._values.append(list(chosen.tolist() if hasattr(chosen, "tolist") else chosen))
                continue
            state = getattr(member, "__dict__", {})
            self._objects += [member, *map(state.get, ("_cache", *_SOURCES))]
            if isinstance(member, md.SmartCacheDataset):  # `shutdown` rewinds its position, but not its cache
                self._objects += member._cache[:1]
            if records:
                self._objects += itertools.chain.from_iterable(records_of(member))
            data = state.get("data")
            self._values += [state.get("_start_pos"), len(data) if type(data) is list else None]

    def matches(self, other: Snapshot) -> bool:
        alike = self._values == other._values and len(self._objects) == len(other._objects)
        return alike and all(map(operator.is_, self._objects, other._objects))


class ItemWatch:
    """Tells whether items of these `members` of a known `dataset` were replaced or edited. A cache's are not edited."""

    def __init__(self, dataset: Any, members: Sequence[Any]) -> None:
        self._dataset, self._columns = dataset, {id(member): _columns(member) for member in members}
        self._opens = not all(map(_is_cache, members))

    def look(self, indices: Sequence[Any]) -> Seen:
        columns = self._columns
        try:
            places = locate_all(self._dataset, indices) if columns else ()
            records = [one if type(one) is not list else one[k] for at, k in places for one in columns[id(at)]]
        except (LookupError, TypeError):  # the dataset will say what is wrong
            return [], []
        if not self._opens:
            return records, []
        found = [one for level, _ in levels(records) for one in level]
        with plain_torch():
            arrays = [one for one in found if issubclass(type(one), ARRAYS)]
            return found, [version_of(one) if isinstance(one, torch.Tensor) else _stamp(one) for one in arrays]

    def is_unchanged(self, indices: Sequence[Any], before: Seen) -> bool:
        """That can never be said of a large NumPy array, unless it is read-only."""
        found, stamps = self.look(indices)
        return stamps == before[1] and len(found) == len(before[0]) and all(map(operator.is_, found, before[0]))


def _is_cache(member: Any) -> bool:
    return isinstance(member, md.CacheDataset) and holds_in_memory(member) and not member.hash_as_key


def _columns(member: Any) -> list[Any]:
    """The lists and arrays that have an entry for each item."""
    if _is_cache(member):
        return [member._cache]
    held = [attributes_of(one) for one in datasets_in(member)]
    found = [member, *(one.get(name) for one in held for name in _SOURCES)]
    found += [inner for one in held for inner in one.get("tensors", ())]
    return [one for one in found if isinstance(one, (list, *ARRAYS)) and len(one) == len(member)]


def _stamp(array: np.ndarray) -> object:
    if not array.flags.writeable:
        return None
    return array.tobytes() if array.nbytes <= _SMALL else object()
