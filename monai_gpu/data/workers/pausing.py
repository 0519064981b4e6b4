"""Hold all loader threads of the process between two items: for a fork, or while the user captures a CUDA graph.

A child inherits every lock as it stands. Forking while a thread draws from torch's global generator, as happens when
validation starts its workers in the middle of an epoch, leaves a child that hangs at its first ``manual_seed``. So any
fork in this process, ours or another loader's, is a pause.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GRACE = 10.0  # seconds; a read that takes longer is waiting for something, and hardly holds a generator's lock


class _Gate:
    """Knows the threads that are ``busy``, with whether they use a device, and those that are ``pausing`` them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.busy: dict[int, bool] = {}
        self.pausing: list[int] = []

    def close(self) -> None:
        with self.changed:
            self.pausing.append(threading.get_ident())
            self.changed.notify_all()
            if self.pausing.count(threading.get_ident()) == 1:
                self.changed.wait_for(lambda: self.busy.keys() <= {*self.pausing}, _GRACE)

    def wait_for_devices(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not any(self.busy[thread] for thread in self.busy.keys() - self.pausing))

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
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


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
        if whole_batches:
            _gate.wait_for_devices()
        yield
    finally:
        _gate.open()


def pausing_threads() -> list[int]:
    return _gate.pausing
