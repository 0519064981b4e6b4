"""Readers in the main process: in whichever thread asks for the answer, or in threads of their own."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.running import join_threads, start_thread
from monai_gpu.data.workers.tasks import Answer, Asking, Begin, Cancelled, InitFn, Task, Workers
from monai_gpu.integrations.private import WorkerInfo
from monai_gpu.integrations.worker_info import thread_worker
from monai_gpu.utils.profiling import interpreter_seconds


class InlineWorkers(Workers):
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

    def cancel(self) -> None:
        self._cancelled = True


class ThreadWorkers(Workers):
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
        for number in range(count := len(self._tasks)):
            own = range(number, self.size, count)
            work, fail = partial(self._work, own, begin), partial(self._fail, own)
            self._threads.append(start_thread(f"monai_gpu-worker-{number}", work, fail))

    def send(self, worker: int, task: Task) -> None:
        self._tasks[worker % len(self._tasks)].put((worker, task))

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer] | None:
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

    def _work(self, workers: range, begin: Begin) -> None:
        dataset = self._readers[0].plan.dataset
        infos = {k: WorkerInfo(id=k, num_workers=self.size, seed=begin.seed + k, dataset=dataset) for k in workers}
        for worker in workers:
            init, ask = self._init_fn and partial(self._init_fn, worker), partial(self._ask, worker)
            with thread_worker(infos[worker]):
                self._readers[worker].begin(self._copies(worker), begin.marks.get(worker, {}), ask, init)
        for worker, task in iter(self._tasks[workers[0]].get, None):
            start = interpreter_seconds()
            with thread_worker(infos[worker]):
                response = self._readers[worker].read(task, lambda: self._cancelled)
            response.interpreter = interpreter_seconds() - start
            self._answer(worker, response)

    def _fail(self, workers: range, error: BaseException) -> None:
        for worker in workers:
            self._answer(worker, error)

    def _ask(self, worker: int) -> Marks:
        self._answer(worker, Asking())
        if (marks := self._replies[worker].get()) is None:
            raise Cancelled
        return marks

    def _answer(self, worker: int, answer: Answer | BaseException) -> None:
        with self._answered:
            self._answers[worker].append(answer)
            self._answered.notify()
