"""Where readers run (in the producer thread, or in threads of their own), and how tasks are dealt to them."""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch.utils.data._utils.worker import WorkerInfo

from monai_gpu.data.workers.pausing import pausing_threads
from monai_gpu.data.workers.prefetch import ThreadState, join_threads, start_thread
from monai_gpu.data.workers.reader import Cancelled, Reader, Response, Task
from monai_gpu.data.workers.worker_info import thread_worker
from monai_gpu.utils.profiling import interpreter_seconds

InitFn = Callable[[int], Any] | None
Marks = Mapping[str, Any]
"""The stored marks that an epoch goes on from. A worker's is under its number."""


class WorkerTimeout(RuntimeError):
    """A worker took longer than the loader's ``timeout``. torch raises a ``RuntimeError`` too."""


class Workers(Protocol):
    """Readers that each answer their tasks in order."""

    size: int

    def begin(self, seed: int, marks: Marks) -> None:
        """Start an epoch. Called from the training loop's thread, before the producer exists."""

    def send(self, worker: int, task: Task) -> None:
        """Queue a task."""

    def receive(self, workers: Collection[int], timeout: float) -> tuple[int, Response | None] | None:
        """The next answer from one of ``workers``, or None after ``timeout`` seconds. Raises what the reader raised."""

    def cancel(self) -> None:
        """End the epoch and drop its remaining tasks, without waiting."""

    def close(self, grace: float) -> None:
        """Stop for good, giving items that are being read ``grace`` seconds."""


def dispatch(
    workers: Workers,
    tasks: Iterator[Task],
    *,
    depth: int,
    in_order: bool,
    timeout: float,
    poll: float,
    cancelled: Callable[[], bool],
    first: int = 0,
) -> Iterator[Response]:
    """Keep ``depth`` tasks queued with each worker, and yield their responses.

    The worker that answers gets the next task, so in order, task k goes to worker ``k % size`` as it does in torch.
    ``first`` is the k of the first task.
    """
    pending: deque[tuple[int, Task, int]] = deque()
    numbers = itertools.count()

    def assign(worker: int) -> None:
        if (task := next(tasks, None)) is not None:
            workers.send(worker, task)
            pending.append((worker, task, next(numbers)))

    for k in range(depth * workers.size):
        assign((first + k) % workers.size)
    while pending:
        deadline = time.monotonic() + (timeout or math.inf)
        wanted = [pending[0][0]] if in_order else list(dict.fromkeys(worker for worker, _, _ in pending))
        answer = None
        while answer is None:
            if cancelled():
                raise Cancelled
            if pausing_threads():
                deadline = time.monotonic() + (timeout or math.inf)
            if time.monotonic() > deadline:
                worker, task, _ = pending[0]
                items = "" if isinstance(task, range) else f" to load items {list(task)}"
                raise WorkerTimeout(f"DataLoader timed out after {timeout} seconds waiting for worker {worker}{items}")
            answer = workers.receive(wanted, poll)
        worker, response = answer
        place, number = next((k, number) for k, (owner, _, number) in enumerate(pending) if owner == worker)
        del pending[place]
        if response is not None:  # a worker whose iterable has run out gets no more tasks
            response.worker, response.number = worker, number
            assign(worker)
            if not pending:
                workers.cancel()  # they wind down while the last batch is finished and trained on
            yield response


class InlineWorker:
    """Reads in whichever thread asks for the answer."""

    size = 1

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._tasks: deque[Task] = deque()
        self._cancelled = False

    def begin(self, seed: int, marks: Marks) -> None:
        self._reader.begin(seed, 0)
        self._reader.follow(marks.get("0"))

    def send(self, worker: int, task: Task) -> None:
        self._tasks.append(task)

    def receive(self, workers: Collection[int], timeout: float) -> tuple[int, Response | None]:
        return 0, self._reader.answer(self._tasks.popleft(), lambda: self._cancelled)

    def cancel(self) -> None:
        self._cancelled = True

    def close(self, grace: float) -> None:
        self._reader.split.write_back()


class ThreadWorkers:
    """One thread per reader, for one epoch. They leave the global generators alone."""

    def __init__(self, readers: Sequence[Reader], init_fn: InitFn) -> None:
        self.size, self._readers, self._init_fn = len(readers), readers, init_fn
        self._tasks: list[queue.SimpleQueue[Task | None]] = [queue.SimpleQueue() for _ in readers]
        self._answers: list[deque[Response | BaseException | None]] = [deque() for _ in readers]
        self._answered = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._cancelled = False

    def begin(self, seed: int, marks: Marks) -> None:
        state = ThreadState()
        for worker in range(self.size):
            self._threads.append(start_thread(f"monai_gpu-worker-{worker}", self._work, worker, seed, marks, state))

    def send(self, worker: int, task: Task) -> None:
        self._tasks[worker].put(task)

    def receive(self, workers: Collection[int], timeout: float) -> tuple[int, Response | None] | None:
        with self._answered:
            ready = self._answered.wait_for(lambda: [worker for worker in workers if self._answers[worker]], timeout)
        if not ready:
            return None
        answer = self._answers[ready[0]].popleft()
        if isinstance(answer, BaseException):
            raise answer
        return ready[0], answer

    def cancel(self) -> None:
        self._cancelled = True
        for tasks in self._tasks:
            tasks.put(None)

    def close(self, grace: float) -> None:
        self.cancel()
        join_threads(self._threads, grace)
        self._readers[0].split.write_back()

    def _work(self, worker: int, seed: int, marks: Marks, state: ThreadState) -> None:
        reader = self._readers[worker]
        info = WorkerInfo(id=worker, num_workers=self.size, seed=seed + worker, dataset=reader.split.dataset)
        try:
            with state.applied(), thread_worker(info), contextlib.suppress(Cancelled):
                reader.begin(seed, worker)
                if self._init_fn is not None:
                    self._init_fn(worker)
                reader.follow(marks.get(str(worker)))
                while (task := self._tasks[worker].get()) is not None:
                    start = interpreter_seconds()
                    if response := reader.answer(task, lambda: self._cancelled):
                        response.interpreter = interpreter_seconds() - start
                    self._answer(worker, response)
        except BaseException as error:
            self._answer(worker, error)

    def _answer(self, worker: int, answer: Response | BaseException | None) -> None:
        with self._answered:
            self._answers[worker].append(answer)
            self._answered.notify()
