"""Readers in worker processes.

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
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from monai.data import get_track_meta, set_track_meta
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.seeding import worker_globals
from monai_gpu.data.workers import transport
from monai_gpu.data.workers.collate import collating_to_send
from monai_gpu.data.workers.pausing import paused
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Answer, Asking, Begin, Cancelled, InitFn, Response, Task, Workers
from monai_gpu.data.workers.transport import RemoteError
from monai_gpu.integrations.private import WorkerInfo
from monai_gpu.integrations.worker_info import become_worker
from monai_gpu.utils.errors import add_context
from monai_gpu.utils.generators import GLOBAL, set_state
from monai_gpu.utils.mapped import spawning_by_name

_SIGNAL_HINTS = {
    "SIGKILL": " That is usually the system running out of memory: lower num_workers or prefetch_factor.",
    "SIGBUS": " That is usually shared memory (/dev/shm) being full: in Docker, use --shm-size=8g or --ipc=host.",
}


class ProcessWorkers(Workers):
    """One process per worker, each with a copy of ``reader``. ``persistent`` ones serve epoch after epoch."""

    def __init__(self, reader: Reader, size: int, init_fn: InitFn, context: Any, persistent: bool) -> None:
        self.size, self._persistent = size, persistent
        self._epoch = 0
        self._owner = os.getpid()
        self._telling = threading.RLock()  # the loop's thread cancels while the producer sends tasks
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.Process] = []
        self._heard: set[int] = set()
        context = context or multiprocessing.get_context()
        self._method = context.get_start_method()
        parcels = [_Parcel(_Worker(reader, number, size, init_fn)) for number in range(size)]
        try:
            with paused() if self._method == "fork" else spawning_by_name():
                for parcel in parcels:
                    self._start(context, parcel)
            for pipe, parcel in zip(self._pipes, parcels, strict=True):
                with contextlib.suppress(OSError):  # a dead worker is reported when its batch is due
                    pipe.send_bytes(parcel.pickled)
        except BaseException as error:
            self.close(0)
            if isinstance(error, Exception) and "pickle" in str(error).lower():
                advice = "need a picklable dataset: no lambdas or open files."
                add_context(error, f"Workers started by {self._method} {advice}")
            raise

    def _start(self, context: Any, parcel: _Parcel) -> None:
        ours, theirs = context.Pipe()
        self._pipes.append(ours)
        with theirs:
            process = context.Process(target=_run, args=(parcel, theirs), daemon=True)
            process.start()
        self._processes.append(process)

    def is_alive(self) -> bool:
        return os.getpid() == self._owner and sum(process.is_alive() for process in self._processes) == self.size

    def begin(self, begin: Begin) -> None:
        self._epoch += 1
        for worker in range(self.size):
            self._tell(worker, ("begin", self._epoch, begin._replace(marks={worker: begin.marks.get(worker, {})})))

    def send(self, worker: int, task: Task) -> None:
        self._tell(worker, ("read", self._epoch, task))

    def receive(self, workers: Sequence[int], timeout: float) -> tuple[int, Answer] | None:
        ready = wait([self._pipes[worker] for worker in workers], timeout)
        for worker in workers:
            if self._pipes[worker] in ready:
                try:
                    epoch, answer = transport.receive(self._pipes[worker])
                except (EOFError, ConnectionError, FileNotFoundError) as error:
                    raise self._death(worker) from error
                self._heard.add(worker)
                if epoch not in (self._epoch, None):  # left over from an epoch that ended early
                    return None
                if isinstance(answer, RemoteError):
                    raise answer.rebuild()
                return worker, answer
            # The pipe stays open if a process that the worker forked has inherited it.
            if not ready and not self._processes[worker].is_alive() and not self._pipes[worker].poll():
                raise self._death(worker)
        return None

    def reply(self, worker: int, marks: Marks) -> None:
        self._tell(worker, ("reply", self._epoch, marks))

    def cancel(self) -> None:
        self._tell_all(("cancel" if self._persistent else "exit", self._epoch, None))

    def close(self, grace: float) -> None:
        if os.getpid() != self._owner:
            return
        self._tell_all(("exit", self._epoch, None))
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

    def _tell(self, worker: int, message: tuple[str, int, Any]) -> None:
        with self._telling, contextlib.suppress(OSError):  # a dead worker is reported when its batch is due
            self._pipes[worker].send(message)

    def _tell_all(self, message: tuple[str, int, Any]) -> None:
        for worker in range(len(self._processes)):
            self._tell(worker, message)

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

    def __init__(self, worker: _Worker | None) -> None:
        self.worker, self.pickled = worker, b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = bytes(ForkingPickler.dumps(self.worker))
        return _Parcel, (None,)


def _run(parcel: _Parcel, pipe: Connection) -> None:
    gc.freeze()  # the parent's garbage is for the parent to finalize
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is for the parent to decide
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(ConnectionError, EOFError):
        pickled = pipe.recv_bytes()
        try:
            worker = parcel.worker or pickle.loads(pickled)
        except Exception as error:
            add_context(
                error,
                "A spawned worker could not load the dataset. It imports each class and function anew, so define them "
                'in a module, and not in a notebook or under `if __name__ == "__main__":`.',
            )
            transport.Message((None, RemoteError(error, "a DataLoader worker")), inline=True).send(pipe)
            while pipe.recv()[0] != "exit":  # closing a pipe with unread orders would discard the message
                pass
        else:
            worker.run(pipe)


class _Worker:
    """The child's side: a thread listens to the parent, so that a slow item can neither block it nor outlive it."""

    def __init__(self, reader: Reader, number: int, size: int, init_fn: InitFn) -> None:
        self._reader, self._number, self._size, self._init_fn = reader, number, size, init_fn
        self._track_meta = get_track_meta()  # a spawned process would start from the default
        self._cancelled = self._epoch = 0  # the last epoch that is over, and the one at hand

    def run(self, pipe: Connection) -> None:
        torch.set_num_threads(1)
        torch.set_default_device(None)  # a fork inherits it
        set_track_meta(self._track_meta)
        self._pipe, self._reader.collate = pipe, collating_to_send(self._reader.collate)
        self._replies: queue.SimpleQueue[Marks | None] = queue.SimpleQueue()
        orders: queue.SimpleQueue[tuple[str, int, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(orders,), daemon=True).start()
        while (order := orders.get())[0] != "exit":
            if (message := self._obey(*order)) is not None:
                message.send(pipe)

    def _listen(self, orders: queue.SimpleQueue[tuple[str, int, Any]]) -> None:
        parent = os.getppid()
        with contextlib.suppress(EOFError, OSError):
            while os.getppid() == parent:
                if self._pipe.poll(1):
                    kind, epoch, argument = order = self._pipe.recv()
                    if kind in ("cancel", "exit"):
                        self._cancelled = epoch
                    if kind in ("reply", "exit"):
                        self._replies.put(argument)
                    orders.put(order)
                    if kind == "exit":
                        return
        os._exit(1)

    def _obey(self, kind: str, epoch: int, argument: Any) -> transport.Message | None:
        def cancelled() -> bool:
            return epoch <= self._cancelled

        self._epoch = epoch
        try:
            if kind == "begin":
                self._begin(argument)
            elif kind == "read" and not cancelled():
                return _pack(epoch, self._reader.read(argument, cancelled))
        except Cancelled:
            pass
        except BaseException as error:
            if "shared memory" in str(error) and "No space left" in str(error):  # torch's, from `collate_fn`
                error = transport.shared_memory_full(str(error))
            return transport.Message((epoch, RemoteError(error, f"DataLoader worker {self._number}")), inline=True)
        return None

    def _begin(self, begin: Begin) -> None:
        plan, number, seeds = self._reader.plan, self._number, begin.seeds
        if seeds is None:
            self._reader.restart()
            return
        become_worker(WorkerInfo(id=number, num_workers=self._size, seed=begin.seed + number, dataset=plan.dataset))
        if (seed := seeds.common if isinstance(plan.dataset, IterableDataset) else seeds.own) is not None:
            for name, state in worker_globals(seed, number).items():
                set_state(GLOBAL[name], state)
        plan.seed(seeds, number)
        init, self._init_fn = self._init_fn and partial(self._init_fn, number), None
        self._reader.begin(Copies(plan), begin.marks[number], self._ask, init, owns_globals=True)

    def _ask(self) -> Marks:
        transport.Message((self._epoch, Asking())).send(self._pipe)
        if (marks := self._replies.get()) is None:
            raise Cancelled
        return marks


def _pack(epoch: int, response: Response) -> transport.Message:
    try:
        return transport.Message((epoch, response))
    except Exception as error:
        if not isinstance(error, OSError):
            add_context(error, "A worker could not send its batch: everything in an item must be picklable.")
        raise
