"""Whether a dataset has changed since workers or a cache took what they need of it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import monai.data as md
from torch.utils.data import Subset

from monai_gpu.data.datasets.members import (
    ANNOTATIONS,
    datasets_in,
    records_of,
)


class Snapshot:
    """Tells whether a dataset's items were swapped, which workers that hold an older copy would miss.

    Args:
        indices: also tell whether a `Subset` selects other items.
        records: also tell whether an entry of a dataset's list was replaced or edited.
        settings: whatever else must stay equal.
        objects: whatever else must stay the same objects.
    """

    def __init__(
        self,
        dataset: Any,
        indices: bool = False,
        records: bool = False,
        settings: Any = None,
        objects: Sequence[Any] = (),
    ) -> None:
        self._objects = list(objects)
        self._values: list[Any] = [settings]
        for member in datasets_in(dataset) or [dataset]:
            if isinstance(member, Subset):
                self._values += [_listed(member.indices)] * indices
                continue
            state = getattr(member, "__dict__", {})
            self._objects += [member, *map(state.get, ("data", "_cache", "image_files", *ANNOTATIONS))]
            if isinstance(member, md.SmartCacheDataset):  # `shutdown` rewinds its position, but not its cache
                self._objects += member._cache[:1]
            if records:
                self._objects += itertools.chain.from_iterable(records_of(member))
            data = state.get("data")
            self._values += [state.get("_start_pos"), len(data) if type(data) is list else None]

    def matches(self, other: Snapshot) -> bool:
        alike = self._values == other._values and len(self._objects) == len(other._objects)
        return alike and all(map(operator.is_, self._objects, other._objects))


def _listed(indices: Any) -> list[Any]:
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)
