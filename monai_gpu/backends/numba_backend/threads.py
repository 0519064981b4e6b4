"""The threads that kernels run on. numba's own `parallel=True` aborts under forks and concurrent use.

After each of torch's operations its OpenMP threads spin for milliseconds, on the very cores that other threads would
need. So the main thread hands its kernels to that team. Every other caller uses a pool that sleeps when it is idle.
"""

from __future__ import annotations

import ctypes
import operator
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.utils.profiling import unlocked

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags
_IMPORTED_IN = os.getpid()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="monai_gpu-kernel")  # starts threads on demand


@cache
def _torch_team() -> Callable[[int, int, int, int], None] | None:
    """What starts a parallel region in torch's OpenMP runtime. None in a forked child, where that would hang."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):  # not Linux, or a torch without OpenMP
        return None
    start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return None if flags & _FORKED_WITHOUT_EXEC or os.getpid() != _IMPORTED_IN else start


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_torch_team.cache_clear)


def threads_for(shares: int) -> int:
    """How many threads to run on, given how many `shares` of the work are each worth waking one."""
    if not shares:
        return 1
    threads = torch.get_num_threads()
    return threads if _team_of_caller() else min(threads, 1 + shares)  # OpenMP ends threads that a team lacks


def _team_of_caller() -> Callable[[int, int, int, int], None] | None:
    return _torch_team() if threading.current_thread() is threading.main_thread() else None


def run_together(kernel: Any, request: int, threads: int, memory: object) -> None:
    """Call a piece with the address `request` on up to `threads_for` threads, this one included, without the GIL.

    Any one call must be able to do all that is left. `memory` is kept until all have returned.
    """

    def work(keep_alive: object = memory) -> None:  # should Ctrl-C unwind the caller while a thread still writes
        kernel.ctypes(request)

    with unlocked:
        if threads == 1:
            work()
        elif start := _team_of_caller():
            start(kernel.address, request, threads, 0)
        else:
            _run_on_pool(work, threads)


def _run_on_pool(work: Callable[[], None], threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            try:
                helpers.append(_pool().submit(work))
            except RuntimeError:  # the interpreter is shutting down, or may start no more threads
                break
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


class Read(NamedTuple):
    """An array, and the dtype that the kernel reads it as. NumPy's default for integers differs between platforms."""

    array: np.ndarray
    dtype: type


def call(kernel: Any, threads: int, *items: Any) -> None:
    """Run a piece on a word for each item. A tensor or an array gives its address, a float its bits, and None 0."""
    words, kept = np.zeros(len(items), np.int64), list[Any](items)
    for place, item in enumerate(items):
        if isinstance(item, Read):
            kept[place] = np.ascontiguousarray(item.array, item.dtype)
            words[place] = kept[place].ctypes.data
        elif isinstance(item, torch.Tensor):
            words[place] = item.data_ptr()
        elif isinstance(item, float):
            words.view(np.float64)[place] = item
        elif item is not None:
            words[place] = operator.index(item)  # which refuses an array without a stated dtype
    run_together(kernel, words.ctypes.data, threads, (kept, words))
