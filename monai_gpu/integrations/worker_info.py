"""Makes torch's `get_worker_info()` answer in thread workers, and only there."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils import worker as torch_worker


class _Worker(threading.local):
    info: torch_worker.WorkerInfo | None = None


_monai_gpu_worker = _Worker()
_worker_info = None


def _get_worker_info() -> Any:
    return _monai_gpu_worker.info or _worker_info  # runs with the globals of torch's module


@contextmanager
def thread_worker(info: torch_worker.WorkerInfo | None) -> Iterator[None]:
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
