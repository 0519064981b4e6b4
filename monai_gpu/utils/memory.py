"""Allocates what passes write to.

The first write to fresh host memory costs more than most kernels. So large results come from NumPy, which asks Linux
for huge pages, and some that were freed are kept for the next batch, as CUDA's allocator does.
"""

from __future__ import annotations

import math
import re
import weakref
from collections import deque
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

_LARGE_BYTES = 1 << 20
_SPARE_BYTES = 2 << 30  # room for two batches of large tiles with many layers
_CHECKED_BYTES = 256 << 20  # smaller requests are not worth a look at the free memory
_ALIGNMENT = 64
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_spares: deque[np.ndarray] = deque()


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised contiguous tensor. One that cannot fit is refused here, not by the kernel's OOM killer."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)  # accelerators refuse by themselves
    if (block := _take_spare(size + _ALIGNMENT)) is None:
        if size >= _CHECKED_BYTES and size > (free := free_host_bytes()):
            raise MemoryError(
                f"A result of shape {shape} and dtype {dtype} needs {size / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB "
                "of memory are free. Check the sizes and zoom factors in the chain, or use a smaller batch."
            )
        block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    lease = block[start : start + size]  # lives exactly as long as the tensor's storage
    weakref.finalize(lease, _keep_spare, block).atexit = False
    return torch.from_numpy(lease).view(dtype).view(shape)


def _take_spare(size: int) -> np.ndarray | None:
    """A freed block of `size`. Failing that, as much is given back to the system, so spares never raise the peak."""
    with suppress(IndexError):  # the deque is shared with other threads, and with finalizers in this one
        for _ in range(len(_spares)):
            if len(block := _spares.popleft()) == size:
                return block
            _spares.append(block)
        while size > 0:
            size -= len(_spares.popleft())
    return None


def _keep_spare(block: np.ndarray) -> None:
    _spares.append(block)
    with suppress(IndexError):
        while sum(map(len, _spares.copy())) > _SPARE_BYTES:
            _spares.popleft()


def release_spares() -> None:
    """Give the freed host memory that is kept for reuse back to the system."""
    _spares.clear()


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


_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)


def parse_size(size: Any, name: str) -> int:
    """The bytes in a number, or in a string such as "8GB" (8 * 1000**3) or "1.5 GiB" (1.5 * 1024**3)."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        return round(float(number) * math.pow(1024 if binary else 1000, " kmgt".index((prefix or " ").lower())))
    if isinstance(size, Real) and not isinstance(size, bool) and float(size).is_integer() and float(size) >= 0:
        return int(float(size))
    raise ValueError(f'{name} must be a whole number of bytes, or a size with a unit such as "8GB", not {size!r}.')


def format_size(size: float) -> str:
    """`size` bytes in decimal units, to three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
