"""Whatever produces samples, as a dataset that workers can read."""

from __future__ import annotations

import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, IterDataPipe


class Calls(Dataset[Any]):
    """Every item is the result of a new call."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __getitem__(self, index: int) -> Any:
        return self.function()


class Iterated(IterableDataset[Any]):
    """A plain iterable. It cannot be shared out among workers, and goes on where it was when its reader restarts."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        lock, items = threading.Lock(), iter(iterable)

        def take(end: Any) -> Any:
            with lock:  # the reader of an epoch that was stopped may still be inside
                return next(items, end)

        self._take = take

    def __iter__(self) -> Iterator[Any]:
        end = object()
        while (item := self._take(end)) is not end:
            yield item


def as_dataset(source: Any) -> Any:
    """``source`` as a map-style or iterable dataset."""
    if isinstance(source, IterDataPipe):
        raise TypeError("DataPipes are not supported. Use a monai.data.IterableDataset, which shards by worker.")
    if isinstance(source, IterableDataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        return source
    if isinstance(source, Iterable):
        return Iterated(source)
    if inspect.isgeneratorfunction(source):
        raise TypeError("The source is a generator function, whose calls return no sample. Pass its result: `f()`.")
    if callable(source):
        return Calls(source)
    raise TypeError(
        f"The source must be a dataset with a length, an iterable, or a function that returns a sample, not "
        f"{type(source).__name__}."
    )


def indices_of(dataset: Any, shuffle: bool, seed: int, start: int) -> Iterator[int]:
    """What to read, without end: all items over and over, or running numbers where there are no indices."""
    if isinstance(dataset, Calls | IterableDataset):
        return itertools.count(start)
    size, rng = len(dataset), np.random.default_rng(seed)
    if not shuffle:
        return (number % size for number in itertools.count(start))
    return (int(index) for _ in itertools.count() for index in rng.permutation(size))
