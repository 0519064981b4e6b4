"""The three kinds of workers: processes, threads, and a stand-in that reads in whichever thread asks for the answer.

torch's own workers do not serve here. Its iterator cannot be stopped from another thread, reports a dead worker through
a signal handler at any point of the training loop, and hangs if a spawned one dies before it has read its dataset.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from monai.data import get_track_meta, set_track_meta

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.seeding import worker_globals
from monai_gpu.data.workers import transport
from monai_gpu.data.workers.collate import stack_small_tensors_privately
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Answer, Asking, Begin, InitFn, Task, Workers
from monai_gpu.data.workers.threads import Cancelled, join_threads, paused, start_thread
from monai_gpu.data.workers.transport import RemoteError
from monai_gpu.integrations.private import WorkerInfo, become_worker, thread_worker
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.generators import GLOBAL, set_state
from monai_gpu.utils.mapped import spawning_by_name
from monai_gpu.utils.profiling import interpreter_seconds

_SIGNAL_HINTS = {
    "SIGKILL": " That is usually the system running out of memory: lower num_workers or prefetch_factor.",
    "SIGBUS": " That is usually shared memory (/dev/shm) being full: in Docker, use --shm-size=8g or --ipc=host.",
}


class InlineWorkers(Workers):
    """One `reader` that answers for `size` workers. It stands in for them where all items are at hand."""

    def __init__(self, reader: Reader, size: int = 1) -> None:
        self.size, self._reader = size, reader
        self._tasks: list[deque[Task]] = [deque() for _ in range(size)]
        self._cancelled = False

    def send(self, worker: int, order: Task | Begin) -> None:
        if isinstance(order, Begin):
            self._cancelled = False
        else:
            self._tasks[worker].append(order)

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
        self._inboxes = [_Inbox() for _ in range(1 if readers[0].plan.shared.slots else self.size)]
        self._answers: list[deque[Answer | BaseException]] = [deque() for _ in readers]
        self._answered = threading.Condition()
        works = [partial(self._work, inbox) for inbox in self._inboxes]
        self._threads = [start_thread(f"monai_gpu-worker-{number}", work) for number, work in enumerate(works)]

    def send(self, worker: int, order: Task | Marks | Begin) -> None:
        self._inboxes[worker % len(self._inboxes)].put((worker, order))

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer] | None:
        with self._answered:
            ready = self._answered.wait_for(lambda: [worker for worker in workers if self._answers[worker]], timeout)
        if not ready:
            return None
        if isinstance(answer := self._answers[ready[0]].popleft(), BaseException):
            raise answer
        return ready[0], answer

    def cancel(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)

    def close(self, grace: float) -> None:
        self.cancel()
        join_threads(self._threads, grace)

    def _work(self, inbox: _Inbox) -> None:
        infos = {}
        for k, order in inbox:
            reader, answer, start = self._readers[k], partial(self._answer, k), interpreter_seconds()
            try:
                if isinstance(order, Begin):
                    infos[k] = WorkerInfo(id=k, num_workers=self.size, seed=order.seed + k, dataset=reader.plan.dataset)
                    init = self._init_fn and partial(self._init_fn, k)
                    with thread_worker(infos[k]):
                        reader.begin(self._copies(k), order.marks, partial(inbox.ask, answer), init)
                    continue
                with thread_worker(infos[k]):
                    response = reader.read(order, inbox.is_closed)
                response.interpreter = interpreter_seconds() - start
                answer(response)
            except BaseException as error:
                if not inbox.is_closed():
                    answer(error)

    def _answer(self, worker: int, answer: Answer | BaseException) -> None:
        with self._answered:
            self._answers[worker].append(answer)
            self._answered.notify()


class _Inbox:
    """What a thread or process has been told, each with the number of its worker. None closes it."""

    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[int, Marks] | None] = queue.SimpleQueue()
        self._is_closed = False

    def put(self, order: tuple[int, Any] | None) -> None:
        if order is None:
            self._is_closed = True
            self._replies.put(None)
        (self._replies if order and isinstance(order[1], dict) else self._orders).put(order)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while (order := self._orders.get()) and not self._is_closed:
            yield order

    def is_closed(self) -> bool:
        return self._is_closed

    def ask(self, answer: Callable[[Asking], None]) -> Marks:
        answer(Asking())
        if (reply := self._replies.get()) is None:
            raise Cancelled
        return reply[1]


class ProcessWorkers(Workers):
    """One process per worker, each with a copy of ``reader``. `persistent` ones serve epoch after epoch."""

    def __init__(self, reader: Reader, size: int, init_fn: InitFn, context: Any, persistent: bool) -> None:
        self.size, self._persistent = size, persistent
        self._owner = os.getpid()
        self._telling = threading.RLock()  # the loop's thread cancels while the producer sends tasks
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.Process] = []
        self._heard: set[int] = set()
        context = context or multiprocessing.get_context()
        self._method = context.get_start_method()
        parcels = [_Parcel(partial(_serve, reader, k, size, init_fn, get_track_meta())) for k in range(size)]
        try:
            with paused() if self._method == "fork" else spawning_by_name():
                for parcel in parcels:
                    ours, theirs = context.Pipe()
                    self._pipes.append(ours)
                    with theirs:
                        (process := context.Process(target=_run, args=(parcel, theirs), daemon=True)).start()
                    self._processes.append(process)
            for pipe, parcel in zip(self._pipes, parcels, strict=True):
                with contextlib.suppress(OSError):  # a dead worker is reported when its batch is due
                    pipe.send_bytes(parcel.pickled)
        except BaseException as error:
            self.close(0)
            if isinstance(error, Exception) and "pickle" in str(error).lower():
                advice = "need a picklable dataset: no lambdas or open files."
                add_context(error, f"Workers started by {self._method} {advice}")
            raise

    def is_alive(self) -> bool:
        return os.getpid() == self._owner and sum(process.is_alive() for process in self._processes) == self.size

    def send(self, worker: int, order: Task | Marks | Begin | None) -> None:
        with self._telling, contextlib.suppress(OSError):  # a dead worker is reported when its batch is due
            self._pipes[worker].send(None if order is None else (worker, order))

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer] | None:
        ready = wait([self._pipes[worker] for worker in workers], timeout)
        for worker in workers:
            if self._pipes[worker] in ready:
                try:
                    answer = transport.receive(self._pipes[worker])
                except (EOFError, ConnectionError, FileNotFoundError) as error:
                    raise self._death(worker) from error
                self._heard.add(worker)
                if isinstance(answer, RemoteError):
                    raise answer.rebuild()
                return worker, answer
            # The pipe stays open if a process that the worker forked has inherited it.
            if not ready and not self._processes[worker].is_alive() and not self._pipes[worker].poll():
                raise self._death(worker)
        return None

    def cancel(self) -> None:
        for worker in () if self._persistent else range(len(self._processes)):
            self.send(worker, None)

    def close(self, grace: float) -> None:
        if os.getpid() != self._owner:
            return
        self._persistent = False
        self.cancel()
        processes, self._processes = self._processes, []
        deadline = time.monotonic() + grace
        try:
            for pipe in self._pipes:
                transport.hang_up(pipe)
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join(5)  # even a killed process lingers while the kernel waits for a file server

    def _death(self, worker: int) -> RuntimeError:
        process = self._processes[worker]
        process.join(1)
        how = f"exited unexpectedly with code {process.exitcode}."
        with contextlib.suppress(ValueError):
            name = signal.Signals(-(process.exitcode or 0)).name
            how = f"was killed by {name}.{_SIGNAL_HINTS.get(name, '')}"
        advice = "Use num_workers=0 to debug it."
        if self._method != "fork" and worker not in self._heard and process.exitcode == 1:
            advice = (
                f"Workers started by {self._method} import your script anew, and that fails if it does not keep its "
                'work under `if __name__ == "__main__":`. The worker printed its error to standard error.'
            )
        return RuntimeError(f"DataLoader worker {worker} (pid {process.pid}) {how} {advice}")


class _Parcel:
    """Takes a worker to its process. A spawned one gets it through our pipe, where a failure can be reported.

    It is still pickled as the process starts, as only then can locks and queues be.
    """

    def __init__(self, serve: Callable[[Connection], None] | None) -> None:
        self.serve, self.pickled = serve, b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = bytes(ForkingPickler.dumps(self.serve))
        return _Parcel, (None,)


def _run(parcel: _Parcel, pipe: Connection) -> None:
    gc.freeze()  # the parent's garbage is for the parent to finalize
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is for the parent to decide
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(ConnectionError, EOFError):
        pickled = pipe.recv_bytes()
        try:
            serve = parcel.serve or pickle.loads(pickled)
        except Exception as error:
            add_context(
                error,
                "A spawned worker could not load the dataset. It imports each class and function anew, so define them "
                'in a module, and not in a notebook or under `if __name__ == "__main__":`.',
            )
            transport.send(pipe, RemoteError(error, "a DataLoader worker"), inline=True)
            while pipe.recv():  # closing a pipe with unread orders would discard the message
                pass
        else:
            serve(pipe)


def _serve(reader: Reader, number: int, size: int, init_fn: InitFn, tracks_meta: bool, pipe: Connection) -> None:
    """The child's side. A thread listens to the parent, so that a slow item can neither block it nor outlive it."""
    torch.set_num_threads(1)
    torch.set_default_device(None)  # a fork inherits it
    set_track_meta(tracks_meta)  # a spawned process would start from the default
    stack_small_tensors_privately()
    threading.Thread(target=_listen, args=(pipe, inbox := _Inbox()), daemon=True).start()
    init, plan = init_fn and partial(init_fn, number), reader.plan
    for _, order in inbox:
        try:
            if not isinstance(order, Begin):
                transport.send(pipe, reader.read(order, inbox.is_closed))
            elif order.seeds is None:
                reader.restart()
            else:
                become_worker(WorkerInfo(id=number, num_workers=size, seed=order.seed + number, dataset=plan.dataset))
                if (seed := order.seeds.start_of(plan.dataset)) is not None:
                    for name, state in worker_globals(seed, number).items():
                        set_state(GLOBAL[name], state)
                plan.seed(order.seeds, number)
                reader.begin(Copies(plan), order.marks, partial(inbox.ask, pipe.send), init, owns_globals=True)
                init = None
        except BaseException as error:
            if "shared memory" in str(error) and "No space left" in str(error):  # torch's, from `collate_fn`
                error = transport.shared_memory_full(str(error))
            if not inbox.is_closed():
                transport.send(pipe, RemoteError(error, f"DataLoader worker {number}"), inline=True)


def _listen(pipe: Connection, inbox: _Inbox) -> None:
    parent = os.getppid()
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent and not inbox.is_closed():
            if pipe.poll(1):
                inbox.put(pipe.recv())
    if not inbox.is_closed():
        os._exit(1)
