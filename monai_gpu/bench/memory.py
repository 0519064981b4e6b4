"""Measure memory from outside the allocators, so that torch's, NumPy's and any other library's all count."""

from __future__ import annotations

import ctypes
import gc
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import release_spares

MB = 1e6
SEES_HOST_MEMORY = platform.libc_ver()[0] == "glibc" and Path("/proc/self/smaps_rollup").exists()


def peak_mb(device: torch.device, run: Callable[..., Any], *arguments: Any) -> float | None:
    """The most memory that `run` takes on `device` beyond what was in use, its result included. It runs in any case.

    On the CPU that is the rise of the process's resident memory, which only Linux with glibc can tell; else None.
    """
    free_unused()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run(*arguments)
        synchronize(device)
        return (torch.cuda.max_memory_allocated(device) - before) / MB
    if device.type != "cpu" or not SEES_HOST_MEMORY:
        run(*arguments)
        return None
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    start = _read("self/status")["VmRSS"]
    result = run(*arguments)
    after = _read("self/status")  # the mark is kept less exactly than the current figure, so keep the result
    del result
    return max(after["VmHWM"], after["VmRSS"], start) - start


def free_unused() -> None:
    """Freed memory that we or malloc still hold would be reused unseen."""
    gc.collect()
    release_spares()
    if SEES_HOST_MEMORY:
        ctypes.CDLL(None).malloc_trim(0)


def unshared_mb(pid: int) -> float:
    """The memory that only this process has (its USS)."""
    fields = _read(f"{pid}/smaps_rollup")
    return fields["Private_Clean"] + fields["Private_Dirty"]


def proportional_mb(pid: int) -> float:
    """The process's memory with each shared page divided among its users (its PSS), so that sums count it once."""
    return _read(f"{pid}/smaps_rollup")["Pss"]


def _read(name: str) -> dict[str, float]:
    lines = [line.split() for line in Path("/proc", name).read_text().splitlines() if line.endswith(" kB")]
    return {title.rstrip(":"): 1024 * int(size) / MB for title, size, _ in lines}
