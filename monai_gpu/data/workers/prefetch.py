"""The producer thread: it runs an iterator ahead of its consumer, and never loses an item or an error."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from monai_gpu.data.workers.reader import Cancelled
from monai_gpu.integrations import private

T = TypeVar("T")

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_overdue: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def start_thread(name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    _threads.add(thread)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread], grace: float) -> bool:
    """Wait for up to ``grace`` seconds in all, and say whether every thread has ended."""
    deadline = time.monotonic() + grace
    threads = list(threads)
    for thread in threads:
        if thread is not threading.current_thread():  # the garbage collector closes an epoch from any thread
            thread.join(max(deadline - time.monotonic(), 0))
    _overdue.update(alive := [thread for thread in threads if thread.is_alive()])
    return not alive


def join_overdue() -> None:
    """Give threads that did not end when they were told to a last few seconds."""
    join_threads(_overdue, 4)
    _overdue.clear()


def join_all(interrupted: bool) -> None:
    """Wait for our threads at exit: one that is inside torch when the interpreter ends would abort the process.

    After Ctrl-C they are interrupted too, which takes effect when they next run Python.
    """
    for thread in [thread for thread in _threads if interrupted and thread.is_alive()]:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Cancelled))
    join_threads(_threads, 1 if interrupted else 14)


class ThreadState:
    """The settings that torch keeps per thread, taken from the one that makes this object."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "mps") if _autocasts_on(kind)
        }
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        # Asking for the stream of a device that nobody uses, or setting it, would take half a gigabyte for a context.
        in_use = self._device is not None and private.has_cuda_context(self._device)
        self._stream = torch.cuda.current_stream() if in_use else None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if self._device:  # a new thread is on device 0
                torch.cuda.set_device(self._device)
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            yield


def _autocasts_on(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


class Prefetcher(Generic[T]):
    """Runs ``source`` in a thread, at most ``slots`` items ahead.

    Items, an error and the end all travel through one queue, so they arrive in the order they happened.
    """

    def __init__(self, source: Iterator[T], slots: int, poll: float) -> None:
        self._poll = poll
        # Simple queues, because `stop` may be called by the garbage collector, in the middle of anything.
        self._slots: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[T] | BaseException | None] = queue.SimpleQueue()
        self._stopped, self._taken = False, slots
        self._thread = start_thread("monai_gpu-producer", self._produce, source, ThreadState())
        self.refill()

    def _produce(self, source: Iterator[T], state: ThreadState) -> None:
        try:
            with state.applied():
                self._slots.get()
                while not self._stopped:
                    try:
                        self._results.put((next(source),))
                    except StopIteration:
                        self._results.put(None)
                        return
                    self._slots.get()
        except Cancelled:
            pass
        except SystemExit as request:  # in the loop it would end the script, perhaps with the status of success
            failure = RuntimeError(f"The dataset, a transform or collate_fn called sys.exit({request.code!r}).")
            failure.__cause__ = request
            self._results.put(failure)
        except BaseException as error:
            self._results.put(error)

    def take(self) -> T:
        """The next item. Raises the source's error, or ``StopIteration``, in its place."""
        while True:
            alive = self._thread.is_alive() and not self._stopped
            try:
                result = self._results.get(timeout=self._poll)
                break
            except queue.Empty:
                if not alive:
                    raise RuntimeError("The loader was closed, or its thread died, before the epoch ended.") from None
        if result is None:
            raise StopIteration
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # or the traceback and this frame would keep each other, and the batches, alive
        self._taken += 1
        return result[0]

    def refill(self, more: int = 0) -> None:
        """Let the thread replace what was taken, and make `more`. Do this last, as it competes for the interpreter."""
        self._taken += more
        while self._taken:
            self._taken -= 1
            self._slots.put(None)

    def stop(self) -> None:
        self._stopped = True
        self._slots.put(None)

    def join(self, grace: float) -> bool:
        """Wait for the stopped thread and drop what it made. A thread cannot be killed: say whether it has ended."""
        ended = join_threads([self._thread], grace)
        self._results = queue.SimpleQueue()
        return ended
