"""What a worker does, be it a process or a thread: read the items of one batch from its copy of the dataset."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from monai_gpu.data.datasets.item_errors import add_item_context, name_item
from monai_gpu.data.datasets.marks import Mark, Marker
from monai_gpu.data.datasets.members import (
    datasets_in,
    item_seed,
    items_in_memory,
    locate,
    locate_all,
    members,
    selects,
    tail_number,
)
from monai_gpu.data.datasets.seeding import transforms_in
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.data.workers.collate import Collate
from monai_gpu.data.workers.pausing import defer_pauses
from monai_gpu.data.workers.worker_info import thread_worker
from monai_gpu.transforms.device import Boundary, defer_copies
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.profiling import profiled

Task = Sequence[Any]
"""The indices of one batch. An iterable dataset only takes their number from it."""

_INDICES = frozenset({int, np.int64})


class Cancelled(BaseException):
    """Unwinds a worker or producer whose epoch is over."""


@dataclass(slots=True)
class Item:
    """One output of the head: its index, which tail it still needs, and that tail's seed if it has its own."""

    sample: Any
    index: Any
    tail: int | None = None
    seed: int | None = None


@dataclass
class Response:
    """A reader's answer to a task.

    Attributes:
        items: the uncollated items, or None if the reader has collated them into ``batch``.
        deferred: the boundaries that the loader could not cut at, and that left their data on the CPU.
        seconds: how long the reading took.
        interpreter: for how long other threads of this process held the interpreter to make it.
        mark: where the reader stood afterwards.
        worker, number: who answered, and the task's place among all that were dealt out.
    """

    items: list[Item] | None
    batch: Any
    deferred: list[Boundary]
    seconds: float
    interpreter: float = 0.0
    mark: Mark | None = None
    worker: int = 0
    number: int = 0


class Reader:
    """Turns tasks into responses.

    Args:
        split: a split that no other reader in this process uses.
        collate: makes the batch here, for when no tail follows.
        drop_last: whether to drop the short batch at the end of an iterable dataset.
        batched: False for `batch_size=None`, where torch does not use a dataset's `__getitems__`.
    """

    def __init__(self, split: SplitDataset, collate: Collate | None, drop_last: bool, batched: bool = True) -> None:
        self.split, self.collate, self._drop_last, self._batched = split, collate, drop_last, batched
        self._stream: Iterator[Item] | None = None
        self._tails: dict[int, int | None] = {}
        self._in_memory: dict[int, Sequence[Any] | None] = {}

    def begin(self, seed: int, worker: int) -> None:
        """Start an epoch."""
        self.split.seeder.seed(seed, worker)
        parts = {id(member): member for member in members(self.split.dataset)}
        self._tails = {number: tail_number(member) for number, member in parts.items()}
        self._in_memory = {number: items_in_memory(member) for number, member in parts.items()}
        if isinstance(self.split.dataset, IterableDataset):
            self._stream = _iterate(self.split.dataset)

    def follow(self, stored: Mapping[str, Any] | None, others: Mapping[str, Any] | None = None) -> None:
        """Start to make marks, once `worker_init_fn` has had its turn at seeding. The arguments are `Marker`'s."""
        seeded = self.split.seeder.targets
        holders = [*datasets_in(self.split.dataset), *seeded, *transforms_in(seeded)]
        self._mark = Marker(holders, self.split.assignments, stored, others)

    def answer(self, task: Task, cancelled: Callable[[], bool]) -> Response | None:
        """`read`, with a mark."""
        if (response := self.read(task, cancelled)) is not None:
            response.mark = self._mark()
        return response

    def read(self, task: Task, cancelled: Callable[[], bool]) -> Response | None:
        """Read one batch, or return None if an iterable dataset has run out."""
        start = time.perf_counter()
        with profiled("monai_gpu.read"), defer_copies() as called:
            if self._batched and self._stream is None and _reads_whole_batches(self.split.dataset):
                samples = _fetch_together(self.split.dataset, task)
                # Such a dataset may return a finished batch, in any form, for its own `collate_fn` to pass on.
                items = [] if self.collate else [Item(*pair) for pair in zip(samples, task, strict=True)]
            else:
                items = self._look_up(task) or self._items(task, cancelled)
                samples = [item.sample for item in items]
            if self._stream is not None and len(items) < (len(task) if self._drop_last else 1):
                return None
            try:
                with defer_pauses(), thread_worker(None):  # in a worker, torch would stack into shared memory
                    batch = self.collate(samples) if self.collate else None
            except Exception as error:
                _add_batch_context(error, self.split.dataset, items)
                raise
        deferred = list({id(boundary): boundary for boundary in called}.values())
        return Response(None if self.collate else items, batch, deferred, time.perf_counter() - start)

    def _look_up(self, task: Task) -> list[Item] | None:
        """The items, if all of them only have to be taken from a list."""
        if None in (lists := self._in_memory).values() or not _INDICES.issuperset(map(type, task)):
            return None
        try:
            places = zip(locate_all(self.split.dataset, task), task, strict=True)
            items = [Item(lists[id(part)][k], index, self._tails[id(part)]) for (part, k), index in places]  # type: ignore[index]
        except (LookupError, TypeError):  # the dataset will say what is wrong
            return None
        return None if any(item.sample is None for item in items) else items

    def _items(self, task: Task, cancelled: Callable[[], bool]) -> list[Item]:
        items = []
        for index in task:
            if cancelled():
                raise Cancelled
            with defer_pauses():
                item = _fetch(self.split.dataset, index) if self._stream is None else next(self._stream, None)
            if item is None:
                break
            items.append(item)
        return items


def _add_batch_context(error: BaseException, dataset: Any, items: Sequence[Item]) -> None:
    names = ", ".join(name_item(dataset, item.index, item.sample) for item in items[:8])
    add_context(error, f"Failed to collate {names or 'a batch'}{', ...' if len(items) > 8 else ''}")


def _reads_whole_batches(dataset: Any) -> bool:
    """Every ``Subset`` has ``__getitems__``, but it only counts if the dataset inside has one too."""
    return all(getattr(part, "__getitems__", None) for part in (dataset, *members(dataset)))


def _fetch(dataset: Any, index: Any) -> Item:
    try:
        sample = dataset[index]
    except Exception as error:
        add_item_context(error, dataset, index)
        if isinstance(error, StopIteration):  # it would end the training loop as if the epoch were whole
            raise RuntimeError(f"The dataset raised StopIteration: {error}") from error
        raise
    if isinstance(index, list | tuple | slice) and (isinstance(sample, Subset) or selects(dataset)):
        # The sampler gives whole batches, which no chain can be cut for.
        if any(tail_number(member) is not None for member in members(dataset)):
            raise TypeError(f"The sampler gave {index} as one index. Pass it as `batch_sampler` instead.")
        return Item(sample, index)
    member = locate(dataset, index)[0]
    tail = tail_number(member)
    return Item(sample, index, tail, item_seed(member))


def _fetch_together(dataset: Any, task: Task) -> Any:
    try:
        with defer_pauses():
            return dataset.__getitems__(task)
    except Exception as error:
        add_context(error, f"Failed to load items {list(task)}")
        raise


def _iterate(dataset: Any) -> Iterator[Item]:
    position = 0
    try:
        for member in members(dataset):
            tail = tail_number(member)
            for sample in member:
                yield Item(sample, position, tail)
                position += 1
    except Exception as error:
        add_item_context(error, None, position)
        raise
