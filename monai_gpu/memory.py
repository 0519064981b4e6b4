"""Allocates what passes write to."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch

_HUGE_PAGE_BYTES = 4 << 20  # from this size NumPy asks Linux for huge pages, which halves the cost of a first write
_CHECKED_BYTES = 256 << 20  # smaller requests are not worth a look at the free memory
_ALIGNMENT = 64
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised contiguous tensor. One that cannot fit is refused here, not by the kernel's OOM killer."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)  # accelerators refuse by themselves
    if size >= _CHECKED_BYTES and size > (free := free_host_bytes()):
        raise MemoryError(
            f"A result of shape {shape} and dtype {dtype} needs {size / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB of "
            "memory are free. Check the sizes and zoom factors in the chain, or use a smaller batch."
        )
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape)


def allocate_batch(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, memory_format: torch.memory_format | None
) -> torch.Tensor:
    """Like `allocate`. Either channels-last format applies to both 2D and 3D batches, and to nothing else."""
    if memory_format in _CHANNELS_LAST and len(shape) in (4, 5):
        return allocate((shape[0], *shape[2:], shape[1]), dtype, device).movedim(-1, 1)
    return allocate(shape, dtype, device)


def free_host_bytes() -> float:
    """What Linux says this process can still get, within its container's limit. Infinite elsewhere."""
    machine = _read_fields("/proc/meminfo")
    free = 1024 * (machine.get("MemAvailable:", math.inf) + machine.get("SwapFree:", 0))
    try:
        limit, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
    except (OSError, ValueError):  # no cgroup, or "max" for no limit
        return free
    usage = _read_fields("/sys/fs/cgroup/memory.stat")
    return min(free, limit - used + usage.get("inactive_file", 0) + usage.get("active_file", 0))


def _read_fields(path: str) -> dict[str, int]:
    try:
        return {name: int(value) for name, value, *_ in map(str.split, Path(path).read_text().splitlines())}
    except (OSError, ValueError):
        return {}
