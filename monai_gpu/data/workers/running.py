"""The loaders' threads: how they start, and how they stop together with their workers."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from monai_gpu.data.workers.tasks import Cancelled, Dealer, WorkerTimeout
from monai_gpu.integrations import private
from monai_gpu.utils.objects import Opaque

GRACE = 5.0  # seconds for a read to end, so that stopping does not cut a cache file short
_SHORT_GRACE = 0.2  # the same, when the user or a timeout has given up on it

_interrupted = threading.Event()
_running: set[Running] = set()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_overdue: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Running(Opaque):
    """A thread with its workers. It is stopped once, by the process that made it, and at the latest when that exits."""

    def __init__(self, dealer: Dealer) -> None:
        self.dealer, self.workers, self.stopping, self._owner = dealer, dealer.workers, threading.Event(), os.getpid()
        self._thread: threading.Thread | None = None
        _running.add(self)
        _interrupted.clear()

    def start(self, name: str) -> None:
        self._thread = start_thread(name, self._run, self._fail)

    def _run(self) -> None:
        raise NotImplementedError

    def _fail(self, error: BaseException) -> None:
        """Take what `_run` has raised to the loop."""
        raise NotImplementedError

    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(self, error: BaseException | None = None, grace: float = GRACE, keeps_workers: bool = False) -> None:
        """End the thread and the workers, giving what they are reading `grace` seconds."""
        if os.getpid() != self._owner or self not in _running:  # a forked child only has a picture of it
            return
        _running.discard(self)
        if isinstance(error, KeyboardInterrupt):
            _interrupted.set()
        grace = _SHORT_GRACE if isinstance(error, KeyboardInterrupt | WorkerTimeout) else grace
        deadline, is_kept = time.monotonic() + grace, False
        try:
            self.stopping.set()
            self.workers.cancel()
            self.dealer.close()
            is_kept = self._join(grace) and keeps_workers
        except BaseException:
            deadline = 0
            raise
        finally:
            if not is_kept:
                self.workers.close(max(deadline - time.monotonic(), 0))

    def _join(self, grace: float) -> bool:
        return join_threads(filter(None, [self._thread]), grace)


def start_thread(name: str, run: Callable[[], None], fail: Callable[[BaseException], None]) -> threading.Thread:
    """Call `run` in a new thread that has this one's settings of torch, and `fail` with what it raises."""
    settings = _torch_settings()

    def guarded() -> None:
        try:
            with settings, contextlib.suppress(Cancelled):
                run()
        except SystemExit as request:  # in the loop it would end the script, perhaps with the status of success
            failure = RuntimeError(f"The dataset, a transform or collate_fn called sys.exit({request.code!r}).")
            failure.__cause__ = request
            fail(failure)
        except BaseException as error:
            fail(error)

    _threads.add(thread := threading.Thread(target=guarded, name=name, daemon=True))
    thread.start()
    return thread


def _torch_settings() -> contextlib.AbstractContextManager[None]:
    """Gives another thread the settings that torch keeps for this one."""
    grad, kinds = torch.is_grad_enabled(), filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps"))
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    # Asking for the stream of a device that nobody uses, or setting it, would take half a gigabyte for a context.
    stream = torch.cuda.current_stream() if device is not None and private.has_cuda_context(device) else None

    @contextlib.contextmanager
    def applied() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if device:  # a new thread is on device 0
                torch.cuda.set_device(device)
            if stream is not None:
                torch.cuda.set_stream(stream)
            yield

    return applied()


def join_threads(threads: Iterable[threading.Thread], grace: float) -> bool:
    """Wait for up to `grace` seconds in all, and say whether every thread has ended. One cannot be killed."""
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


@atexit.register
def _stop_all() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    interrupted = _interrupted.is_set() or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for running in list(_running):
        running.stop(grace=_SHORT_GRACE if interrupted else GRACE)
    for thread in [thread for thread in _threads if interrupted and thread.is_alive()]:  # when it next runs Python
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Cancelled))
    join_threads(_threads, 1 if interrupted else 14)
