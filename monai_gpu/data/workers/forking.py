"""Keep ``fork`` away from loader threads that are inside user code.

A child inherits every lock as it stands. Forking while a thread draws from torch's global generator, as happens when
validation starts its workers in the middle of an epoch, leaves a child that hangs at its first ``manual_seed``. So any
fork in this process, ours or another loader's, waits until our threads are between two items.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE = 10.0  # seconds; a read that takes longer is waiting for something, and hardly holds a generator's lock


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.busy: set[int] = set()
        self.forking: list[int] = []

    def close(self) -> None:
        with self.changed:
            self.forking.append(threading.get_ident())
            self.changed.notify_all()
            if self.forking.count(threading.get_ident()) == 1:
                self.changed.wait_for(lambda: self.busy.issubset(self.forking), _GRACE)

    def open(self) -> None:
        with self.changed:
            if threading.get_ident() in self.forking:
                self.forking.remove(threading.get_ident())
            self.changed.notify_all()


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


@contextmanager
def defer_forks() -> Iterator[None]:
    """Make forks from other threads wait until the block ends."""
    me = threading.get_ident()
    with _gate.changed:
        nested = me in _gate.busy
        _gate.changed.wait_for(lambda: nested or not _gate.forking)
        _gate.busy.add(me)
    try:
        yield
    finally:
        if not nested:
            with _gate.changed:
                _gate.busy.discard(me)
                _gate.changed.notify_all()


@contextmanager
def forking() -> Iterator[None]:
    """Wait for the loader threads once for all the forks in the block, rather than once for each."""
    try:
        _gate.close()
        yield
    finally:
        _gate.open()
