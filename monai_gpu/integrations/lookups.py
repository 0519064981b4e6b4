"""How other libraries find our objects: torch's `get_worker_info()` in our workers, and a bundle's short names."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from monai_gpu.integrations.private import torch_worker


class _Worker(threading.local):
    info: Any = None


_monai_gpu_worker = _Worker()
_worker_info = None


def _get_worker_info() -> Any:
    return _monai_gpu_worker.info or _worker_info  # runs with the globals of torch's module


def become_worker(info: Any) -> None:
    """Be the worker `info` in this whole process."""
    torch_worker._worker_info = info


def in_worker_process() -> bool:
    """Thread workers have a worker info too, but live in the process that owns the device."""
    return torch_worker._worker_info is not None and torch.multiprocessing.parent_process() is not None


@contextmanager
def thread_worker(info: Any) -> Iterator[None]:
    """Be the worker `info` in this thread, or with None no thread worker."""
    if info is not None:
        # torch has one variable for the whole process, and modules import the function by name: so its code changes.
        vars(torch_worker)["_monai_gpu_worker"] = _monai_gpu_worker
        torch_worker.get_worker_info.__code__ = _get_worker_info.__code__
    outer, _monai_gpu_worker.info = _monai_gpu_worker.info, info
    try:
        yield
    finally:
        _monai_gpu_worker.info = outer


def without_short_name(namespace: dict[str, Any], *names: str) -> Callable[[], list[str]]:
    """A module's `__dir__` that hides classes which are named like MONAI's.

    A bundle looks for a short `_target_` in every module whose name begins with "monai", and so in ours too.
    """
    return lambda: [other for other in namespace if other not in names]
