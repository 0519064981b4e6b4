"""Values with a row for each sample of a group, and sets of rows.

A value that all rows share stands as it is. One that differs is an array with a leading axis of rows, or an `Each`. A
set of rows is a *mask*: an integer with one bit for each row.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from monai_gpu.utils.caching import array_cache

Shape = tuple[int, ...]
_FEW_ROWS = 32  # among so few, the same subsets come again and again
FAILED_ROW = "_monai_gpu_row"  # the attribute under which an error notes the row that raised it
_DIGITS = b"0" + b"1" * 255  # for `bytes.translate`
_FLAGS = bytes.maketrans(b"01", b"\0\1")
_numbers = itertools.count()


class Each(list[Any]):
    """A value for each row, where an array would not hold them."""

    __slots__ = ()


def each(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` of each row's arguments, or one call if no argument is an `Each`. An error notes its row."""
    if Each not in map(type, arguments):
        return function(*arguments)
    results = Each()
    try:
        results.extend(map(function, *[one if type(one) is Each else itertools.repeat(one) for one in arguments]))
        if len(results) < len(arguments[list(map(type, arguments)).index(Each)]):
            raise StopIteration  # `map` took it for the end
    except Exception as error:
        vars(error).setdefault(FAILED_ROW, len(results))
        raise
    return results


def shared(value: Any) -> Any:
    """The one value of an `Each` whose rows are all equal, and anything else as it is."""
    return value[0] if type(value) is Each and value.count(value[0]) == len(value) else value


def first(value: Any) -> Any:
    return value[0] if type(value) is Each else value


def distinct(value: Any) -> Iterable[Any]:
    return dict.fromkeys(value) if type(value) is Each else (value,)


def listed(value: Any, count: int) -> list[Any]:
    return value if type(value) is Each else [value] * count


def as_array(value: Any) -> Any:
    """An `Each` as an array. A shared value stays as it is."""
    return np.array(value) if type(value) is Each else value


def as_shapes(sizes: np.ndarray) -> Any:
    """The shape in an array of whole numbers, or the shapes in its rows."""
    values = sizes.astype(np.int64, copy=False).tolist()
    if sizes.ndim == 1:
        return tuple(values)
    return tuple(values[0]) if values.count(values[0]) == len(values) else Each(map(tuple, values))


def take(value: Any, rows: np.ndarray | int) -> Any:
    """What `value` is for some `rows`, or for one. Ops take part through their method `for_rows`."""
    kind = type(value)
    if kind is Each:
        return value[rows] if isinstance(rows, int) else Each(map(value.__getitem__, rows.tolist()))
    if kind is np.ndarray:
        return value[rows].tolist() if isinstance(rows, int) else value.take(rows, 0)
    return value.for_rows(rows) if hasattr(value, "for_rows") else value


def put(value: Any, count: int, rows: np.ndarray, new: Any) -> Any:
    """`value`, which is for `count` rows, with `new` in some `rows`. Both can be compared, as shapes can."""
    if type(new) is not Each and new == value:
        return value
    values = Each(listed(value, count))
    for row, one in zip(rows.tolist(), listed(new, len(rows)), strict=True):
        values[row] = one
    return shared(values)


def join_values(values: Sequence[Any], counts: Sequence[int]) -> Each:
    """The rows of groups of so many `counts`, end to end."""
    return Each(itertools.chain.from_iterable(map(listed, values, counts)))


def runs(kinds: Sequence[Any]) -> list[np.ndarray]:
    """The rows of each stretch of neighbours that are of one kind."""
    starts = [row for row in range(len(kinds)) if not row or kinds[row] != kinds[row - 1]]
    return [np.arange(start, stop) for start, stop in itertools.pairwise([*starts, len(kinds)])]


def full_mask(count: int) -> int:
    return (1 << count) - 1


def mask_of(flags: np.ndarray) -> int:
    return int(b"0" + flags.astype(bool, copy=False).tobytes()[::-1].translate(_DIGITS), 2)


@lru_cache(256)
def flags_of(mask: int, count: int) -> np.ndarray:
    """Whether each row is in `mask`. They cannot be written to."""
    return np.frombuffer(f"{mask:0{count}b}".encode()[::-1].translate(_FLAGS), bool, count)


@array_cache(1024)
def rows_of(mask: int) -> np.ndarray:
    """The numbers of the rows in `mask`, ascending. Do not write to them."""
    return flags_of(mask, mask.bit_length()).nonzero()[0]


def take_mask(mask: int, count: int, rows: np.ndarray) -> int:
    """Which of `rows` are in `mask`."""
    if mask in (0, full_mask(count)):
        return mask and full_mask(len(rows))
    return mask_of(flags_of(mask, count)[rows])


def masks_by_kind(kinds: Any, count: int) -> dict[Any, int]:
    """The rows that have each value of `kinds`."""
    if type(kinds) is not Each:
        return {kinds: full_mask(count)}
    masks: dict[Any, int] = {}
    for row, kind in enumerate(kinds):
        masks[kind] = masks.get(kind, 0) | 1 << row
    return masks


@lru_cache(None)
def identity(rank: int) -> np.ndarray:
    """The homogeneous identity matrix. It is shared: do not write to it."""
    return np.eye(rank + 1)


@array_cache(64)
def identities(count: int, rank: int, dtype: type = np.float64) -> np.ndarray:
    """An `identity` for each row. They are shared too."""
    return identity(rank).astype(dtype)[None].repeat(count, 0)


class Subset:
    """The rows of a group whose `flags` are set, such as those for which a step fired. It is false if empty.

    Attributes:
        rows: their numbers.
    """

    __slots__ = ("_filled", "_places", "flags", "is_all", "mask", "rows")

    def __init__(self, flags: np.ndarray) -> None:
        self.flags, self.rows, self.mask = flags, flags.nonzero()[0], mask_of(flags)
        self.is_all = len(self.rows) == len(flags)
        self._places: np.ndarray | None = None
        self._filled: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    @staticmethod
    def of(flags: np.ndarray) -> Subset:
        return _small_subset(flags.tobytes()) if len(flags) <= _FEW_ROWS else Subset(flags)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def places(self) -> np.ndarray:
        """For each row of the group, its place among these. Other rows have that of a neighbour."""
        if self._places is None:
            self._places = np.add.accumulate(self.flags.astype(np.intp)) - 1
        return self._places

    @property
    def nbytes(self) -> int:
        return self.flags.nbytes + self.rows.nbytes + self.places.nbytes

    def __invert__(self) -> Subset:
        return Subset.of(~self.flags)

    def within(self, inner: Subset) -> Subset:
        """Those of these rows that are in `inner`, which counts among them."""
        if inner.is_all:
            return self
        flags = self.flags.copy()
        flags[self.rows] = inner.flags
        return Subset.of(flags)

    def filled(self, matrices: np.ndarray) -> np.ndarray:
        """A matrix for each row of the group: `matrices` for these rows, and the identity for the others."""
        for given, result in self._filled:  # every key of a step asks the same, and flips do so in every batch
            if given is matrices:
                return result
        result = identities(len(self.flags), matrices.shape[-1] - 1).copy()
        result[self.rows] = matrices
        self._filled = (matrices, result), *self._filled[:2]
        return result


@lru_cache(1024)
def _small_subset(flags: bytes) -> Subset:
    return Subset(np.frombuffer(flags, bool))


class Entry:
    """An op, or a history record, with the rows of a group that it is for.

    Attributes:
        mask: those rows.
        places: for each row of the group, the row of `op` that has its values. None if they are the same.
        steps: the transforms that it comes from.
        number: orders entries, and tells that those of two groups are one.
    """

    __slots__ = ("mask", "number", "op", "places", "steps")

    def __init__(
        self, op: Any, mask: int, places: np.ndarray | None = None, steps: tuple[Any, ...] = (), number: int = -1
    ) -> None:
        self.op, self.mask, self.places, self.steps = op, mask, places, steps
        self.number = next(_numbers) if number < 0 else number

    @staticmethod
    def on(op: Any, mask: int, count: int, steps: tuple[Any, ...] = ()) -> Entry:
        """For an `op` that has values for the rows of `mask` alone."""
        return Entry(op, mask, None if mask == full_mask(count) else Subset.of(flags_of(mask, count)).places, steps)

    @staticmethod
    def join(parts: Sequence[Sequence[Entry]], counts: Sequence[int]) -> list[Entry]:
        """The entries of groups that are put end to end. What they had in common before a split is one again."""
        joined: dict[int, Entry] = {}
        start, total = 0, sum(counts)
        for entries, count in zip(parts, counts, strict=True):
            own = np.arange(count)
            for one in entries:
                if one.number not in joined:
                    joined[one.number] = Entry(one.op, 0, np.zeros(total, np.int64), one.steps, one.number)
                whole: Any = joined[one.number]
                whole.mask |= one.mask << start
                whole.places[start : start + count] = own if one.places is None else one.places
            start += count
        return [joined[number] for number in sorted(joined)]

    def at(self, rows: np.ndarray | int | None) -> Any:
        """The op with the values of some `rows` of the group; None is all. Those outside `mask` get any values."""
        places = self.places
        if places is None:
            return self.op if rows is None else take(self.op, rows)
        return take(self.op, places if rows is None else int(places[rows]) if isinstance(rows, int) else places[rows])


def take_entries(entries: Sequence[Entry], count: int, rows: np.ndarray) -> list[Entry]:
    """The entries of the group that is made of some `rows`, which may repeat."""
    return [
        Entry(one.op, mask, rows if one.places is None else one.places[rows], one.steps, one.number)
        for one in entries
        if (mask := take_mask(one.mask, count, rows))
    ]
