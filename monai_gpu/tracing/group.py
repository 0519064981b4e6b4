"""The samples that go through a step together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from monai_gpu.core.rows import Each, runs, shared, take
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.volumes import Volumes

T = TypeVar("T")
Column = Volumes | Each
"""One key of a group: arrays with their waiting ops, or anything as it came."""
Path = tuple[int, ...]
"""The number of a sample in its batch and, where steps made lists of it, a row's place in each of those."""


class Group:
    """Neighbouring rows of a batch, as columns.

    Attributes:
        paths: of each row, ascending and all of one length.
        data: a dictionary with a `Column` for each key, or one `Column` of bare images or of samples as they came.
        private: whether these are samples that a fallback returned, and that the next may write to.
    """

    __slots__ = ("data", "paths", "private")

    def __init__(self, paths: list[Path], data: Any, private: bool = False) -> None:
        self.paths, self.data, self.private = paths, data, private

    @staticmethod
    def of(numbers: Iterable[int], data: Any) -> Group:
        """The samples that have these `numbers` in their batch."""
        return Group(list(zip(numbers, strict=True)), data)

    def __len__(self) -> int:
        return len(self.paths)

    def columns(self) -> dict[Hashable, Column]:
        """Bare items have the key None."""
        return self.data if type(self.data) is dict else {None: self.data}

    def get(self, key: Hashable) -> Any:
        """The column under `key` or, whatever that is, the one of bare items."""
        return self.data[key] if type(self.data) is dict else self.data

    def put(self, key: Hashable, column: Column) -> None:
        self.data, self.private = self.data | {key: column} if type(self.data) is dict else column, False

    def volumes(self) -> list[Volumes]:
        return [column for column in self.columns().values() if isinstance(column, Volumes)]

    def open(self) -> Group:
        """Make columns of samples that are dictionaries. Raises `Uneven` unless all have the same keys."""
        samples = self.data
        if type(samples) is Each:
            plain = set(map(type, samples)) == {dict}
            keys = shared(Each(map(tuple, samples) if plain else map(_keys, samples)))
            if type(keys) is Each:
                raise Uneven(keys)
            if keys is not None:
                self.data, self.private = {key: Each([sample[key] for sample in samples]) for key in keys}, False
        return self

    def samples(self, rows_of: Callable[[Hashable, Column], list[Any]]) -> Each:
        """The samples, given the `rows_of` each key and its column. Bare items have the key None."""
        if type(self.data) is not dict:
            return Each(rows_of(None, self.data))
        columns = {key: rows_of(key, column) for key, column in self.data.items()}
        return Each({key: column[row] for key, column in columns.items()} for row in range(len(self)))

    def for_rows(self, rows: np.ndarray) -> Group:
        return Group([self.paths[row] for row in rows.tolist()], self.data_of(rows), self.private)

    def data_of(self, rows: np.ndarray) -> Any:
        data = self.data
        return {key: take(column, rows) for key, column in data.items()} if type(data) is dict else take(data, rows)

    def split(self, kinds: Sequence[Any]) -> list[Group]:
        """A group for each run of rows of one kind."""
        parts = runs(kinds)
        return [self] if len(parts) == 1 else list(map(self.for_rows, parts))

    def _form(self) -> Hashable:
        forms = [column.form() if isinstance(column, Volumes) else None for column in self.columns().values()]
        return len(self.paths[0]), self.private, tuple(self.data) if type(self.data) is dict else None, *forms


def _keys(sample: Any) -> tuple[Hashable, ...] | None:
    return tuple(sample) if isinstance(sample, Mapping) else None


def evenly(function: Callable[[Group], T], group: Group) -> list[T]:
    """What `function` makes of `group`, or of the parts that it has to be split into."""
    try:
        return [function(group)]
    except Uneven as uneven:
        kinds = uneven.kinds
    return [result for part in group.split(kinds) for result in evenly(function, part)]


def opened(groups: Sequence[Group]) -> list[Group]:
    """`groups` with columns for samples that are dictionaries, split where their keys differ."""
    return [part for group in groups for part in (evenly(Group.open, group) if type(group.data) is Each else [group])]


def in_order(groups: Sequence[Group]) -> list[Group]:
    """The rows of `groups` in the order of their paths, joined wherever neighbours are of one form."""
    alike: dict[Hashable, list[Group]] = {}
    for group in groups:
        alike.setdefault(group._form(), []).append(group)
    joined = list(map(_join, alike.values()))
    rows = sorted((path, number, row) for number, group in enumerate(joined) for row, path in enumerate(group.paths))
    result = []
    for number, run in itertools.groupby(rows, lambda entry: entry[1]):
        picks, group = [row for _, _, row in run], joined[number]
        result.append(group if picks == list(range(len(group))) else group.for_rows(np.array(picks)))
    return result


def _join(groups: list[Group]) -> Group:
    if len(groups) == 1:
        return groups[0]
    columns = [
        Volumes.join(parts) if isinstance(parts[0], Volumes) else Each(itertools.chain(*parts))
        for parts in zip(*(group.columns().values() for group in groups), strict=True)
    ]
    data = dict(zip(groups[0].data, columns, strict=True)) if type(groups[0].data) is dict else columns[0]
    return Group([path for group in groups for path in group.paths], data, groups[0].private)
