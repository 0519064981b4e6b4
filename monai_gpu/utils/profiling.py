"""Ranges for torch's profiler, and how long a thread has held the interpreter."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.profiler import record_function

_NOTHING = nullcontext()


def profiled(name: str) -> AbstractContextManager[object]:
    """A named range while the profiler runs. Otherwise nothing, as a range lets go of the interpreter."""
    return record_function(name) if getattr(torch.autograd.profiler, "_is_profiler_enabled", True) else _NOTHING


class Stopwatch(threading.local):
    """Adds up, for each thread, the `seconds` by `clock` that it spends in `with` blocks."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self.seconds = clock, 0.0

    def __enter__(self) -> None:
        self.seconds -= self._clock()

    def __exit__(self, *error: object) -> None:
        self.seconds += self._clock()


unlocked = Stopwatch(time.thread_time)
"""Marks work that keeps a thread busy without the interpreter lock, such as a CPU kernel."""


def interpreter_seconds() -> float:
    """The calling thread's CPU time, less what it spent `unlocked`. Other libraries' native code counts too."""
    return time.thread_time() - unlocked.seconds
