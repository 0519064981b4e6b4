"""An epoch's tasks, counted as they are drawn, so that another process can draw them again and tell if they agree."""

from __future__ import annotations

import itertools
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from monai_gpu.data.workers.reader import Task
from monai_gpu.utils.generators import State, global_states

_AT_ONCE = 100_000  # tasks; a sampler may have no end


class Tasks:
    """Iterates over a sampler's tasks, once it has begun. `checksum` is of the `drawn` ones so far."""

    def __init__(self) -> None:
        self.drawn = self.checksum = 0
        self._source: Iterator[Task] = iter(())
        self._waiting: Iterator[Task] = iter(())
        self._after_first: dict[str, State] | None = None

    def begin(self, source: Iterator[Task]) -> None:
        self._source = source

    def __iter__(self) -> Tasks:
        return self

    def __next__(self) -> Task:
        return task if (task := next(self._waiting, None)) is not None else self._draw()

    def _draw(self) -> Task:
        task = next(self._source)
        self.drawn += 1
        if self._after_first == {}:
            self._after_first = global_states()
        if type(task) is list:
            # Python hashes integers alike in every process, and strings not.
            indices = tuple(task) if task and type(task[0]) in (int, np.int64) else zlib.crc32(repr(task).encode())
            self.checksum = hash((self.checksum, indices)) & 0xFFFFFFFF
        return task

    def skip(self, stored: Mapping[str, Any]) -> None:
        """Draw what the `stored` epoch had, and drop what its loop consumed. The global generators are as they were."""
        waiting, early = [], set(stored["early"])
        for number, task in enumerate(itertools.islice(self, stored["drawn"])):
            if number >= stored["batches"] and number not in early:
                waiting.append(task)
        if (self.drawn, self.checksum) != (stored["drawn"], stored["checksum"]):
            warnings.warn(
                "The sampler does not repeat the order that it had when the state was saved, so the rest of this epoch "
                "may repeat some items and miss others. Let it draw from a generator that it holds as an attribute.",
                stacklevel=1,
            )
        self._waiting = iter(waiting)

    @contextmanager
    def drawing_at_once(self) -> Iterator[None]:
        """Around the first draws. A sampler that uses the global generators as it goes makes all its draws in here."""
        self._after_first = {}
        yield
        states, self._after_first = self._after_first, None
        if states and states != global_states():
            self._source = itertools.chain(list(itertools.islice(self._source, _AT_ONCE)), self._source)
