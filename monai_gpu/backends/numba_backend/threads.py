"""The threads that kernels run on. numba's own `parallel=True` aborts under forks and concurrent use."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="monai_gpu-kernel")  # starts threads on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_together(work: Callable[[], None], threads: int) -> None:
    """Call `work` here and on up to `threads - 1` others. Any one call must be able to do all that is left."""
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
