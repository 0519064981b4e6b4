"""Measure memory from outside the allocators, so that torch's, NumPy's and any other library's all count."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import release_spares

MB = 1e6
_PROC = Path("/proc")


def peak_bytes(device: torch.device, run: Callable[..., Any], *arguments: Any) -> int | None:
    """The most memory that `run` takes on `device` beyond what was in use, its result included.

    On the CPU that is the rise of the process's resident memory, which only Linux with glibc can tell; else None.
    """
    gc.collect()
    release_spares()
    synchronize(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run(*arguments)
        synchronize(device)
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or not _reset_high_water_mark():
        return None
    before = _fields("self/status")["VmRSS"]
    result = run(*arguments)
    after = _fields("self/status")  # the mark is kept less exactly than the current figure, so keep the result
    del result
    return max(after["VmHWM"], after["VmRSS"], before) - before


def _reset_high_water_mark() -> bool:
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that malloc still holds would be reused unseen
        (_PROC / "self/clear_refs").write_text("5")
    except (AttributeError, OSError, TypeError):
        return False
    return True


def unshared_bytes(pid: int) -> int | None:
    """The memory that only this process has (its USS). None where Linux cannot be asked."""
    try:
        fields = _fields(f"{pid}/smaps_rollup")
    except OSError:
        return None
    return fields["Private_Clean"] + fields["Private_Dirty"]


def proportional_bytes(pid: int) -> int | None:
    """The process's memory with each shared page divided among its users (its PSS), so that sums count it once."""
    try:
        return _fields(f"{pid}/smaps_rollup")["Pss"]
    except OSError:
        return None


def _fields(name: str) -> dict[str, int]:
    lines = [line.split() for line in (_PROC / name).read_text().splitlines() if line.endswith(" kB")]
    return {title.rstrip(":"): 1024 * int(size) for title, size, _ in lines}


def megabytes(size: float | None) -> float | None:
    return None if size is None else size / MB
