"""Readers in the main process: in whichever thread asks for the answer, or in threads of their own."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.workers.dealing import Answer, Asking, Begin, InitFn
from monai_gpu.data.workers.prefetch import ThreadState, join_threads, start_thread
from monai_gpu.data.workers.reader import Cancelled, Reader, Task
from monai_gpu.integrations.private import WorkerInfo
from monai_gpu.integrations.worker_info import thread_worker
from monai_gpu.utils.profiling import interpreter_seconds


class InlineWorkers:
    """One `reader` that answers for `size` workers. It stands in for them where all items are at hand."""

    def __init__(self, reader: Reader, size: int = 1) -> None:
        self.size, self._reader = size, reader
        self._tasks: list[deque[Task]] = [deque() for _ in range(size)]
        self._cancelled = False

    def begin(self, begin: Begin) -> None:
        self._cancelled = False

    def send(self, worker: int, task: Task) -> None:
        self._tasks[worker].append(task)

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer]:
        return workers[0], self._reader.read(self._tasks[workers[0]].popleft(), lambda: self._cancelled)

    def reply(self, worker: int, marks: Marks) -> None:
        """Its reader never asks."""

    def cancel(self) -> None:
        self._cancelled = True

    def close(self, grace: float) -> None:
        """Nothing runs here."""


class ThreadWorkers:
    """A thread for each reader, for one epoch. They leave the global generators alone.

    Each has its own copies of the known steps. If the user's own objects have generators, one thread takes the readers
    in turn, and gives those the state of the reader at hand.

    Args:
        copies: gives a worker's steps, from its number.
    """

    def __init__(self, readers: Sequence[Reader], copies: Callable[[int], Copies], init_fn: InitFn) -> None:
        self.size, self._readers, self._copies, self._init_fn = len(readers), readers, copies, init_fn
        count = 1 if readers[0].plan.shared.slots else self.size
        self._tasks: list[queue.SimpleQueue[tuple[int, Task] | None]] = [queue.SimpleQueue() for _ in range(count)]
        self._replies: list[queue.SimpleQueue[Marks | None]] = [queue.SimpleQueue() for _ in readers]
        self._answers: list[deque[Answer | BaseException]] = [deque() for _ in readers]
        self._answered = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._cancelled = False

    def begin(self, begin: Begin) -> None:
        state = ThreadState()
        for number in range(len(self._tasks)):
            self._threads.append(start_thread(f"monai_gpu-worker-{number}", self._work, number, begin, state))

    def send(self, worker: int, task: Task) -> None:
        self._tasks[worker % len(self._tasks)].put((worker, task))

    def receive(self, workers: Collection[int], timeout: float) -> tuple[int, Answer] | None:
        with self._answered:
            ready = self._answered.wait_for(lambda: [worker for worker in workers if self._answers[worker]], timeout)
        if not ready:
            return None
        answer = self._answers[ready[0]].popleft()
        if isinstance(answer, BaseException):
            raise answer
        return ready[0], answer

    def reply(self, worker: int, marks: Marks) -> None:
        self._replies[worker].put(marks)

    def cancel(self) -> None:
        self._cancelled = True
        for tasks in self._tasks:
            tasks.put(None)
        for replies in self._replies:
            replies.put(None)

    def close(self, grace: float) -> None:
        self.cancel()
        join_threads(self._threads, grace)

    def _work(self, number: int, begin: Begin, state: ThreadState) -> None:
        dataset, worker = self._readers[0].plan.dataset, number
        infos = [
            WorkerInfo(id=k, num_workers=self.size, seed=begin.seed + k, dataset=dataset) for k in range(self.size)
        ]
        try:
            with state.applied(), contextlib.suppress(Cancelled):
                for worker in range(number, self.size, len(self._tasks)):
                    init = self._init_fn and partial(self._init_fn, worker)
                    with thread_worker(infos[worker]):
                        self._readers[worker].begin(
                            self._copies(worker), begin.marks.get(worker, {}), partial(self._ask, worker), init
                        )
                while (order := self._tasks[number].get()) is not None:
                    (worker, task), start = order, interpreter_seconds()
                    with thread_worker(infos[worker]):
                        response = self._readers[worker].read(task, lambda: self._cancelled)
                    response.interpreter = interpreter_seconds() - start
                    self._answer(worker, response)
        except BaseException as error:
            for waiting in range(number, self.size, len(self._tasks)):
                self._answer(waiting, error)

    def _ask(self, worker: int) -> Marks:
        self._answer(worker, Asking())
        if (marks := self._replies[worker].get()) is None:
            raise Cancelled
        return marks

    def _answer(self, worker: int, answer: Any) -> None:
        with self._answered:
            self._answers[worker].append(answer)
            self._answered.notify()
