"""What goes to a worker and what comes back, and the dealing of tasks, which is as in torch's loader."""

from __future__ import annotations

import itertools
import math
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.seeding import Seeds
from monai_gpu.data.workers.pausing import pausing_threads
from monai_gpu.transforms.device import Boundary

Task = Sequence[Any]
"""The indices of one batch. An iterable dataset only takes their number from it."""
InitFn = Callable[[int], Any] | None


class Cancelled(BaseException):
    """Unwinds a worker or producer whose epoch is over."""


@dataclass(slots=True)
class Item:
    """One output of the head: its index, the chain whose tail it still needs, and any seed for that."""

    sample: Any
    index: Any
    tail: int | None = None
    seed: int | None = None


@dataclass
class Response:
    """A reader's answer to a task.

    Attributes:
        items: the uncollated items, or None if the reader has collated them into ``batch``.
        has_ended: whether an iterable dataset has run out, so that there is no batch.
        in_parts: whether the items hold `Unfinished` parts.
        deferred: the boundaries that the loader could not cut at, and that left their data on the CPU.
        seconds: how long the reading took.
        interpreter: for how long other threads of this process held the interpreter to make it.
        marks: what the reading changed.
        starts: where the generators of the tails start from. The global ones have the prefix "tail ".
        used: the numbers of the chains that ran.
        worker, number: who answered, and the task's place among all that were dealt out.
    """

    items: list[Item] | None = None
    batch: Any = None
    has_ended: bool = False
    in_parts: bool = False
    deferred: list[Boundary] = field(default_factory=list)
    seconds: float = 0.0
    interpreter: float = 0.0
    marks: Marks = field(default_factory=dict)
    starts: Marks = field(default_factory=dict)
    used: Sequence[int] = ()
    worker: int = 0
    number: int = 0

    @property
    def needs_tails(self) -> bool:
        return self.in_parts or any(item.tail is not None for item in self.items or ())


class WorkerTimeout(RuntimeError):
    """A worker took longer than the loader's ``timeout``. torch raises a ``RuntimeError`` too."""


class Asking:
    """A worker's answer when it is going to run the tails itself, and must know where their generators are."""


Answer = Response | Asking


class Begin(NamedTuple):
    """The start of an epoch.

    Attributes:
        seed: the one that torch would have drawn for these workers.
        seeds: for their generators. With None, persistent workers go on from where they are.
        marks: for each worker, where it resumes from.
    """

    seed: int
    seeds: Seeds | None
    marks: Mapping[int, Marks]


class Workers:
    """Readers that each answer their tasks in order."""

    size = 1

    def begin(self, begin: Begin) -> None:
        """Start an epoch."""

    def send(self, worker: int, task: Task) -> None:
        """Queue a task."""
        raise NotImplementedError

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer] | None:
        """The next answer from one of ``workers``, or None after ``timeout`` seconds. Raises what the reader raised."""
        raise NotImplementedError

    def reply(self, worker: int, marks: Marks) -> None:
        """Answer a worker that is `Asking`."""

    def is_alive(self) -> bool:
        return True

    def cancel(self) -> None:
        """End the epoch and drop its remaining tasks, without waiting."""

    def close(self, grace: float) -> None:
        """Stop for good, giving items that are being read ``grace`` seconds."""


class Dealer:
    """One thread deals and says what is `done`, and another may take the `responses`.

    The loop's thread deals, because samplers draw from generators that it shares.

    Args:
        workers: in order, task k goes to worker ``(first + k) % size``. Otherwise it goes to the one that is free.
        prepare: makes what is sent of a task.

    Attributes:
        waiting: by number, the tasks that were dealt and are not done.
        error: what drawing a task raised.
    """

    def __init__(
        self,
        workers: Workers,
        tasks: Iterator[Task],
        in_order: bool = True,
        first: int = 0,
        prepare: Callable[[Task], Task] | None = None,
    ) -> None:
        self.workers, self._in_order, self._prepare = workers, in_order, prepare
        self._tasks: Iterator[Task] | None = tasks
        self._turns = itertools.count(first)
        self._numbers = itertools.count()
        self._ended: set[int] = set()
        self._dealt: queue.SimpleQueue[tuple[int, Task, int] | None] = queue.SimpleQueue()
        self.waiting: dict[int, Task] = {}
        self.error: Exception | None = None

    def deal(self, worker: int | None = None) -> None:
        if self._tasks is None:
            return
        try:
            task = next(self._tasks, None) if len(self._ended) < self.workers.size else None
        except Exception as error:
            task, self.error = None, error
        if task is None:
            self.close()
            return
        while worker is None or worker in self._ended:
            worker = next(self._turns) % self.workers.size
        self.waiting[number := next(self._numbers)] = task
        self.workers.send(worker, task if self._prepare is None else self._prepare(task))
        self._dealt.put((worker, task, number))

    def done(self, worker: int, number: int, has_ended: bool) -> None:
        """Note that a response was used, and deal the next task. A worker whose iterable `has_ended` gets no more."""
        del self.waiting[number]
        if has_ended:
            self._ended.add(worker)
        self.deal(None if self._in_order else worker)

    def close(self) -> None:
        """Deal no more."""
        self._tasks = None
        self._dealt.put(None)

    def responses(
        self, timeout: float, poll: float, cancelled: Callable[[], bool], tell: Callable[[int], Marks] = lambda _: {}
    ) -> Iterator[Response]:
        """Those to all tasks that are dealt. A worker that asks is answered with `tell`."""
        pending: list[tuple[int, Task, int]] = []
        is_open, deadline = True, math.inf
        while is_open or pending:
            while is_open and not (pending and self._dealt.empty()):
                dealt = self._dealt.get()
                is_open, pending = dealt is not None, [*pending, dealt] if dealt else pending
            if cancelled():
                raise Cancelled
            if not pending:
                return
            if timeout and (deadline == math.inf or pausing_threads()):
                deadline = time.monotonic() + timeout
            if time.monotonic() > deadline:
                worker, task, _ = pending[0]
                items = "" if isinstance(task, range) else f" to load items {list(task)}"
                raise WorkerTimeout(f"DataLoader timed out after {timeout} seconds waiting for worker {worker}{items}")
            wanted = [pending[0][0]] if self._in_order else list(dict.fromkeys(worker for worker, _, _ in pending))
            worker, answer = self.workers.receive(wanted, poll) or (0, None)
            if isinstance(answer, Asking):
                self.workers.reply(worker, tell(worker))
            elif answer is not None:
                place = next(k for k, (owner, _, _) in enumerate(pending) if owner == worker)
                answer.worker, answer.number, deadline = worker, pending.pop(place)[2], math.inf
                if not (is_open or pending):
                    self.workers.cancel()  # they wind down while the last batch is finished and trained on
                yield answer
