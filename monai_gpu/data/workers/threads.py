"""The loaders' threads: how they start and end, and how they pause between two items.

They pause while the user captures a CUDA graph, and for any fork in this process, ours or another loader's. A child
inherits every lock as it stands. Forking while a thread draws from torch's global generator, as happens when validation
starts its workers in the middle of an epoch, leaves a child that hangs at its first ``manual_seed``.
"""

from __future__ import annotations

import ctypes
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from monai_gpu.integrations import private

_GRACE = 10.0  # seconds; a read that takes longer is waiting for something, and hardly holds a generator's lock
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_overdue: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Cancelled(BaseException):
    """Unwinds a worker or producer whose epoch is over."""


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    """Call `run` in a new thread, with the settings that torch keeps for this one."""
    grad, kinds = torch.is_grad_enabled(), filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps"))
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    # Asking for the stream of a device that nobody uses, or setting it, would take half a gigabyte for a context.
    stream = torch.cuda.current_stream() if device is not None and private.has_cuda_context(device) else None

    def with_settings() -> None:
        with suppress(Cancelled), torch.set_grad_enabled(grad), ExitStack() as stack:
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if device:  # a new thread is on device 0
                torch.cuda.set_device(device)
            if stream is not None:
                torch.cuda.set_stream(stream)
            run()

    _threads.add(thread := threading.Thread(target=with_settings, name=name, daemon=True))
    thread.start()
    return thread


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


def end_threads(is_interrupted: bool) -> None:
    """For the exit. A thread that is inside torch when the interpreter ends would abort the process."""
    for thread in [thread for thread in _threads if is_interrupted and thread.is_alive()]:  # when it next runs Python
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Cancelled))
    join_threads(_threads, 1 if is_interrupted else 14)


class _Gate:
    """Knows the threads that are ``busy``, with whether they use a device, and those that are ``pausing`` them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.busy: dict[int, bool] = {}
        self.pausing: list[int] = []

    def close(self) -> None:
        with self.changed:
            self.pausing.append(threading.get_ident())
            self.changed.notify_all()
            if self.pausing.count(threading.get_ident()) == 1:
                self.changed.wait_for(lambda: self.busy.keys() <= {*self.pausing}, _GRACE)

    def open(self) -> None:
        with self.changed:
            if threading.get_ident() in self.pausing:
                self.pausing.remove(threading.get_ident())
            self.changed.notify_all()


class _Garbage(threading.local):
    """Keeps a child from collecting its parent's garbage. Freeing a batch calls CUDA, which aborts a forked process."""

    uses_cuda = collects = False

    def before_fork(self) -> None:
        self.uses_cuda, self.collects = torch.cuda.is_initialized(), gc.isenabled()
        if self.uses_cuda:
            gc.disable()  # other libraries' handlers run in the child before ours

    def in_parent(self) -> None:
        if self.collects:
            gc.enable()

    def in_child(self) -> None:
        if self.uses_cuda:
            gc.freeze()
        self.in_parent()


_gate, _garbage = _Gate(), _Garbage()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_garbage.before_fork, after_in_parent=_garbage.in_parent, after_in_child=_garbage.in_child
    )
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=lambda: _Gate.__init__(_gate))


@contextmanager
def defer_pauses(uses_device: bool = False) -> Iterator[None]:
    """Wait for any pause to end, and make the next one wait until the block ends."""
    me = threading.get_ident()
    with _gate.changed:
        nested = me in _gate.busy
        _gate.changed.wait_for(lambda: nested or not _gate.pausing)
        _gate.busy.setdefault(me, uses_device)
    try:
        yield
    finally:
        if not nested:
            with _gate.changed:
                _gate.busy.pop(me, None)
                _gate.changed.notify_all()


@contextmanager
def paused(whole_batches: bool = False) -> Iterator[None]:
    """Hold the loader threads for the block. With ``whole_batches``, wait for their work on a device without limit."""
    try:
        _gate.close()
        with _gate.changed:
            busy, pausing = _gate.busy, _gate.pausing
            _gate.changed.wait_for(lambda: not (whole_batches and any(map(busy.get, busy.keys() - pausing))))
        yield
    finally:
        _gate.open()


def pausing_threads() -> list[int]:
    return _gate.pausing
