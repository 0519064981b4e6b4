"""What goes to a worker and what comes back, and the dealing of tasks, which is as in torch's loader."""

from __future__ import annotations

import atexit
import itertools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.seeding import Seeds
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.workers.threads import Cancelled, end_threads, join_threads, pausing_threads, start_thread
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.objects import Opaque

Task = Sequence[Any]
"""The indices of one batch. An iterable dataset only takes their number from it."""
InitFn = Callable[[int], Any] | None
GRACE = 5.0  # seconds for a read to end, so that stopping does not cut a cache file short
_SHORT_GRACE = 0.2  # the same, when the user or a timeout has given up on it

_interrupted = threading.Event()
_running: set[Producer] = set()


@dataclass
class Response:
    """A reader's answer to a task.

    Attributes:
        items: the uncollated items, or None if the reader has collated them into ``batch``.
        has_ended: whether an iterable dataset has run out, so that there is no batch.
        in_parts: whether the items hold others, each for a part that needs a tail.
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
    """Tells a worker that an epoch starts.

    Attributes:
        seed: the one that torch would have drawn for all workers.
        seeds: for its generators. With None, a persistent worker goes on from where it is.
        marks: where it resumes from.
    """

    seed: int
    seeds: Seeds | None
    marks: Marks


class Workers:
    """Readers that each answer their tasks in order."""

    size = 1

    def send(self, worker: int, order: Any) -> None:
        """Queue a `Begin` or a task, or give the marks that the worker is `Asking` for."""
        raise NotImplementedError

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer] | None:
        """The next answer from one of ``workers``, or None after ``timeout`` seconds. Raises what the reader raised."""
        raise NotImplementedError

    def is_alive(self) -> bool:
        return True

    def cancel(self) -> None:
        """End the epoch and drop its remaining tasks, without waiting."""

    def close(self, grace: float) -> None:
        """Stop for good, giving items that are being read ``grace`` seconds."""


@dataclass(eq=False)
class Producer(Opaque):
    """A thread that takes the `responses` of workers. It is stopped once, with them, and at the latest at the exit.

    The loop's thread deals and says what is `done`, because samplers draw from generators that it shares.

    Attributes:
        tasks: those that are still to be dealt, or None.
        poll: seconds between a waiting thread's checks that it should still wait.
        timeout: the longest wait for a worker, or 0.
        in_order: whether task k goes to worker ``(first + k) % size``, or else to the one that is free.
        prepare: makes what is sent of a task.
        waiting: by number, the tasks that were dealt and are not done.
        error: what drawing a task raised.
    """

    workers: Workers
    tasks: Iterator[Task] | None
    poll: float
    _: KW_ONLY
    timeout: float = 0
    in_order: bool = True
    first: int = 0
    prepare: Callable[[Task], Task] | None = None

    def __post_init__(self) -> None:
        self._turns, self._numbers = itertools.count(self.first), itertools.count()
        self._ended: set[int] = set()
        self._dealt: queue.SimpleQueue[tuple[int, Task, int] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.waiting: dict[int, Task] = {}
        self.error: Exception | None = None
        self.is_stopped, self._owner = False, os.getpid()
        _running.add(self)
        _interrupted.clear()

    def start(self, name: str, run: Callable[[], None], fail: Callable[[BaseException], None]) -> None:
        """Call `run` in the thread, and `fail` with what it raises."""

        def guarded() -> None:
            try:
                with suppress(Cancelled):
                    run()
            except SystemExit as request:  # in the loop it would end the script, perhaps with the status of success
                failure = RuntimeError(f"The dataset, a transform or collate_fn called sys.exit({request.code!r}).")
                failure.__cause__ = request
                fail(failure)
            except BaseException as error:
                fail(error)

        self._threads.append(start_thread(name, guarded))

    def deal(self, worker: int | None = None) -> None:
        if self.tasks is None:
            return
        try:
            task = next(self.tasks, None) if len(self._ended) < self.workers.size else None
        except Exception as error:
            task, self.error = None, error
        if task is None:
            self.deal_no_more()
            return
        while worker is None or worker in self._ended:
            worker = next(self._turns) % self.workers.size
        self.waiting[number := next(self._numbers)] = task
        self.workers.send(worker, task if self.prepare is None else self.prepare(task))
        self._dealt.put((worker, task, number))

    def done(self, worker: int, number: int, has_ended: bool) -> None:
        """Note that a response was used, and deal the next task. A worker whose iterable `has_ended` gets no more."""
        del self.waiting[number]
        if has_ended:
            self._ended.add(worker)
        self.deal(None if self.in_order else worker)

    def deal_no_more(self) -> None:
        self.tasks = None
        self._dealt.put(None)

    def responses(self, tell: Callable[[int], Marks] = lambda _: {}) -> Iterator[Response]:
        """Those to all tasks that are dealt. A worker that asks is answered with `tell`."""
        pending: list[tuple[int, Task, int]] = []
        is_open, deadline, timeout = True, math.inf, self.timeout
        while is_open or pending:
            while is_open and not (pending and self._dealt.empty()):
                dealt = self._dealt.get()
                is_open, pending = dealt is not None, [*pending, dealt] if dealt else pending
            if self.is_stopped:
                raise Cancelled
            if not pending:
                return
            if timeout and (deadline == math.inf or pausing_threads()):
                deadline = time.monotonic() + timeout
            if time.monotonic() > deadline:
                worker, task, _ = pending[0]
                items = "" if isinstance(task, range) else f" to load items {list(task)}"
                raise WorkerTimeout(f"DataLoader timed out after {timeout} seconds waiting for worker {worker}{items}")
            wanted = [pending[0][0]] if self.in_order else list(dict.fromkeys(worker for worker, _, _ in pending))
            worker, answer = self.workers.receive(wanted, self.poll) or (0, None)
            if isinstance(answer, Asking):
                self.workers.send(worker, tell(worker))
            elif answer is not None:
                place = next(k for k, (owner, _, _) in enumerate(pending) if owner == worker)
                answer.worker, answer.number, deadline = worker, pending.pop(place)[2], math.inf
                if not (is_open or pending):
                    self.workers.cancel()  # they wind down while the last batch is finished and trained on
                yield answer

    def stop(self, error: BaseException | None = None, grace: float = GRACE, keeps_workers: bool = False) -> None:
        """End the thread and the workers, giving what they are reading `grace` seconds."""
        if os.getpid() != self._owner or self.is_stopped:  # a forked child has a copy of this, without the thread
            return
        self.is_stopped = True
        _running.discard(self)
        if isinstance(error, KeyboardInterrupt):
            _interrupted.set()
        grace = _SHORT_GRACE if isinstance(error, KeyboardInterrupt | WorkerTimeout) else grace
        deadline, is_kept = time.monotonic() + grace, False
        try:
            self.workers.cancel()
            self.deal_no_more()
            is_kept = self._join(grace) and keeps_workers
        except BaseException:
            deadline = 0
            raise
        finally:
            if not is_kept:
                self.workers.close(max(deadline - time.monotonic(), 0))

    def _join(self, grace: float) -> bool:
        return join_threads(self._threads, grace)


@atexit.register
def _stop_all() -> None:
    is_interrupted = _interrupted.is_set() or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for producer in list(_running):
        producer.stop(grace=_SHORT_GRACE if is_interrupted else GRACE)
    end_threads(is_interrupted)
