"""The threads that kernels run on. numba's own `parallel=True` aborts under forks and concurrent use.

After each of torch's operations its OpenMP threads spin for milliseconds, on the very cores that other threads would
need. So the main thread hands its kernels to that team. Every other caller uses a pool that sleeps when it is idle.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_gpu.backends.encoding import Table
from monai_gpu.backends.numba_backend import tiles
from monai_gpu.utils.profiling import unlocked

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags
_IMPORTED_IN = os.getpid()
_VOXELS_PER_THREAD = 1 << 16  # waking a thread costs about as much as this many voxels
_BRIEF_VOXELS = 1 << 14  # these take microseconds, which are not worth the timing in `run_together`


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


def call(kernel: Any, threads: int, *items: torch.Tensor | np.ndarray | int | None) -> None:
    """Run a piece on a word for each item: an integer, a tensor's or an array's address, or 0 for None.

    An array is passed as contiguous float64 or int64. The first word is a counter for the threads to `claim` work by.
    """
    kept = [
        torch.from_numpy(np.ascontiguousarray(one, f"{one.dtype.kind}8")) if isinstance(one, np.ndarray) else one
        for one in items
    ]
    words = np.array([0, *[one.data_ptr() if isinstance(one, torch.Tensor) else one or 0 for one in kept]], np.int64)
    run_together(kernel, address(words), threads, (kept, words))


def launch(table: Table, recipes: bytes, voxels: int, scratch_bytes: int, memory: object) -> None:
    """Run a job table, given a recipe for each of its rows, and each thread's scratch."""
    threads = threads_for(voxels // _VOXELS_PER_THREAD)
    scratch = np.zeros(threads * scratch_bytes, np.uint8) if scratch_bytes else None
    request = address(schedule := table.joined(bytes(tiles.DEAL.size), recipes))
    rows = request + tiles.DEAL.size + len(recipes), len(recipes) // (8 * tiles.RECIPE_WORDS)
    tiles.DEAL.pack_into(schedule, 0, 0, 0, *rows, 0 if scratch is None else address(scratch), scratch_bytes)
    if voxels < _BRIEF_VOXELS:
        tiles.scheduler().ctypes(request)
    else:
        run_together(tiles.scheduler(), request, threads, (memory, scratch, schedule))


def address(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # at a third of the cost of `ndarray.ctypes.data`
