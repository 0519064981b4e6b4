"""An epoch's tasks, counted as they are drawn, so that another process can draw them again and tell if they agree."""

from __future__ import annotations

import copy
import itertools
import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, IterableDataset, Sampler, SequentialSampler

from monai_gpu.data.workers.tasks import Task
from monai_gpu.engine.order import module_of
from monai_gpu.utils.generators import State, copy_of, global_states, globals_at, is_generator
from monai_gpu.utils.objects import wrapped_in

# These draw all that they take from a global generator with their first index.
_SAMPLER_MODULES = ("torch.utils.data.", "monai.data.samplers", "accelerate.data_loader", "builtins", "numpy")


def samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler and all that it wraps."""
    return wrapped_in(_outermost(loader), _wrapped)


def _wrapped(sampler: Any) -> Iterator[Any]:
    for name, value in vars(sampler).items():
        if "sampler" in name:
            yield from value if type(value) in (list, tuple) else [value]
        elif name == "dataset":  # Lightning distributes a sampler as if it were a dataset
            yield from (inner for inner in getattr(value, "__dict__", {}).values() if isinstance(inner, Sampler))
        elif isinstance(value, Sampler):
            yield value


def can_guess(loader: Any) -> bool:
    """Whether a copy of the loader's sampler tells what that will give."""
    if is_sequential(loader):
        return True
    samplers = samplers_of(loader)
    inner = [vars(one)[name] for one in samplers for name in ("sampler", "batch_sampler") if name in vars(one)]
    every = [_outermost(loader), *inner, *samplers]
    return all(module_of(one).startswith(_SAMPLER_MODULES) and hasattr(one, "__len__") for one in every)


def is_sequential(loader: Any) -> bool:
    sampler = _outermost(loader)
    return type(sampler.sampler if type(sampler) is BatchSampler else sampler) is SequentialSampler


def _outermost(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _copied(sampler: Any) -> Any:
    """A known sampler that draws from generators of its own. Its lists and its dataset are shared."""
    if is_generator(sampler):
        return copy_of(sampler)
    if not hasattr(sampler, "__dict__"):
        return sampler
    twin, own = copy.copy(sampler), vars(sampler).items()
    vars(twin).update({name: _copied(one) for name, one in own if "sampler" in name or is_generator(one)})
    return twin


class Tasks(Iterator[Task]):
    """Iterates over a loader's sampler, calling it exactly when torch's loader would.

    Args:
        loader: whose sampler it is.
        guessing: whether `guesses` must leave the sampler alone.

    Attributes:
        drawn, checksum: of the tasks so far.
        first_globals: the global generators just before the first of them.
    """

    def __init__(self, loader: Any, guessing: bool = False) -> None:
        self._sampler, self._is_batched = _outermost(loader), loader.batch_sampler is not None
        if is_stream := isinstance(loader.dataset, IterableDataset):
            self._sampler, self._is_batched = itertools.repeat(range(loader.batch_size or 1)), True
        self._is_guessing = guessing and not is_stream
        self._waiting: deque[Task] = deque()
        self._error: Exception | None = None
        self._unused: Any = None  # a copy of the sampler from before its first draw
        self.drawn = self.checksum = 0
        self._is_random = not is_sequential(loader)
        self.first_globals: dict[str, State] = {}
        self.restart()

    def restart(self) -> None:
        self._source = self._tasks(self._sampler)

    def _tasks(self, sampler: Any) -> Iterator[Task]:
        return map(_listed if self._is_batched else lambda index: [index], iter(sampler))

    def __next__(self) -> Task:
        if self._waiting:
            return self._waiting.popleft()
        if self._error is not None:
            raise self._error
        return self._draw()

    def _draw(self) -> Task:
        if not self.drawn:
            self.first_globals = global_states() if self._is_random else {}
            self._unused = _copied(self._sampler) if self._is_guessing and self._is_random else self._sampler
        task = next(self._source)
        self.drawn += 1
        if type(task) is list:
            # Python hashes integers alike in every process, and strings not.
            indices = tuple(task) if task and type(task[0]) in (int, np.int64) else zlib.crc32(repr(task).encode())
            self.checksum = hash((self.checksum, indices)) & 0xFFFFFFFF
        return task

    def guesses(self) -> Iterator[Task]:
        """The tasks that are to come."""
        drawn = self.drawn
        yield from list(self._waiting)
        if not self._is_guessing:
            try:
                for task in iter(self._draw, None):
                    self._waiting.append(task)
                    yield task
            except Exception as error:  # it is raised in its turn
                self._error = error
        else:
            with globals_at(self.first_globals):
                guessed = self._tasks(_copied(self._unused))
                first = list(itertools.islice(guessed, 1))
            yield from itertools.islice(itertools.chain(first, guessed), drawn, None)

    def skip(self, stored: Mapping[str, Any]) -> None:
        """Draw what the `stored` epoch had, and drop what its loop consumed."""
        early, waiting = set(stored["early"]), []
        for number, task in enumerate(itertools.islice(self, stored["drawn"])):
            if number >= stored["batches"] and number not in early:
                waiting.append(task)
        if (self.drawn, self.checksum) != (stored["drawn"], stored["checksum"]):
            warnings.warn(
                "The sampler does not repeat the order that it had when the state was saved, so the rest of this epoch "
                "may repeat some items and miss others. Let it draw from a generator that it holds as an attribute.",
                stacklevel=1,
            )
        self._waiting.extend(waiting)


def _listed(indices: Any) -> Task:
    """A copy, since we read ahead and the sampler may reuse its list."""
    return indices if type(indices) is range else list(indices)
