"""Copy host tensors to a device, through reused pinned memory where that lets the copy overlap with compute."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.integrations import private
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.objects import leaves, map_leaves
from monai_gpu.utils.profiling import Stopwatch, unlocked

_CPU = torch.device("cpu")
_ALIGNMENT = 256  # what CUDA gives a fresh allocation; kernels rely on it for vector loads
_SMALLEST_BUFFER = 1 << 16
_PINNED_BYTES = 1 << 30  # for the whole process; no buffer is larger than a quarter of it
_DIRECT_BYTES = 1 << 16  # up to here CUDA takes pageable memory into its command buffer, and waits for no kernel


class _PinnedPool:
    """Pinned buffers in power-of-two sizes, each kept with the event that marks the end of its last copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._returned: defaultdict[int, deque[tuple[Tensor, torch.cuda.Event]]] = defaultdict(deque)
        self._bytes = 0
        self._device: torch.device | None = None

    @contextmanager
    def borrow(self, nbytes: int, device: torch.device) -> Iterator[Tensor | None]:
        """Lend `nbytes` of pinned memory for one copy on the current stream of `device`, if the limit allows."""
        size = max(_SMALLEST_BUFFER, 1 << (nbytes - 1).bit_length())
        with torch.cuda.device(device):  # pinning, and asking an event, make a context on the current device
            self._device, buffer = device, self._take(size)
            try:
                yield None if buffer is None else buffer[:nbytes]
            finally:
                if buffer is not None:
                    copied = torch.cuda.current_stream(device).record_event()
                    with self._lock:
                        self._returned[size].append((buffer, copied))

    def _take(self, size: int) -> Tensor | None:
        # Large buffers come in pairs, one filling while the other drains. Small ones are many, so that the
        # tables of one batch never make the host wait for the kernels queued between them.
        depth = min(max((32 << 20) // size, 2), 32)
        with self._lock:
            returned, may_grow = self._returned[size], max(self._bytes + size, 4 * size) <= _PINNED_BYTES
            reuses = returned and (len(returned) >= depth or not may_grow or returned[0][1].query())
            oldest = returned.popleft() if reuses else None
            self._bytes += size if may_grow and not reuses else 0
        if oldest is None:
            with torch.inference_mode(False):  # the next borrower may be outside inference mode
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) if may_grow else None
        buffer, copied = oldest
        with unlocked:
            copied.synchronize()
        return buffer

    def release(self) -> None:
        with self._lock:
            idle = [entry for returned in self._returned.values() for entry in returned]
            self._returned.clear()
            self._bytes -= sum(len(buffer) for buffer, _ in idle)
        if idle:
            with torch.cuda.device(self._device):
                while idle:
                    idle.pop()[1].synchronize()
                private.free_pinned_memory()  # torch would keep them pinned for its next caller


_pool = _PinnedPool()
copying = Stopwatch(time.perf_counter)  # the host time that each thread has spent on copies to a device
if hasattr(os, "register_at_fork"):
    # A child holds on to the old buffers: freeing them would call CUDA, which it must not.
    os.register_at_fork(after_in_child=lambda: globals().update(_inherited=_pool, _pool=_PinnedPool()))


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy plain tensors of any dtype and strides to `device`, on its current stream.

    Copies are contiguous. Tensors that are on `device` already are returned as they are. Everything that goes
    from the host to a CUDA device travels in one non-blocking copy and shares one allocation there; the sources
    may be overwritten as soon as this returns.
    """
    out, packed = list(tensors), {}
    for i, tensor in enumerate(tensors):
        if device.type == "cuda" and tensor.is_cpu and _is_dense(tensor) and not tensor.requires_grad:
            packed[i] = tensor
        elif tensor.device != device:
            layout = torch.contiguous_format if _is_dense(tensor) else torch.preserve_format
            with copying:
                out[i] = tensor.to(device, memory_format=layout)
    for i, moved in zip(packed, _upload_packed(list(packed.values()), device) if packed else (), strict=True):
        out[i] = moved
    return out


def upload_batch(batch: Any, device: torch.device) -> Any:
    """Copy the tensors of a collated batch without blocking. Its metadata moves to the result, uncopied.

    Each gets memory of its own. Otherwise a kept label would keep its images, writing to it would fail ``backward``,
    and ``torch.save`` would raise.
    """
    tensors = [leaf for leaf in leaves(batch, subclasses=True) if isinstance(leaf, Tensor)]
    plain = [one.as_tensor() if isinstance(one, MetaTensor) else one for one in tensors]
    plain = [one.to(supported_dtype(one.dtype, device)) for one in plain]
    # Small ones, like the dozens in an image's header, cross together.
    small = [one for one in plain if one.is_cpu and _is_dense(one) and one.nbytes <= _DIRECT_BYTES]
    together = dict(zip(map(id, small), upload(small, device), strict=True)) if len(small) > 1 else {}
    sources = iter(plain)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        source = next(sources)
        tensor = together[id(source)] if id(source) in together else upload([source], device)[0]
        tensor = tensor.clone() if id(source) in together and tensor is not source else tensor
        if isinstance(leaf, MetaTensor):
            tensor = tensor.as_subclass(type(leaf))
            vars(tensor).update(vars(leaf))
        return tensor

    return map_leaves(moved, batch, subclasses=True)


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """`upload` for one contiguous array that is often small, such as a job table."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda" or array.nbytes > _DIRECT_BYTES:
        return tensor if device.type == "cpu" else upload([tensor], device)[0]
    with copying:
        return tensor.to(device, non_blocking=True)


def send(sizes: Sequence[int], device: torch.device, fill: Callable[[list[Tensor]], None]) -> list[Tensor]:
    """Have `fill` write parts of so many bytes on the host, and copy them to `device` in one piece."""
    *starts, total = itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)

    def parts(memory: Tensor) -> list[Tensor]:
        return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]

    with copying, _pool.borrow(total, device) if device.type == "cuda" else nullcontext() as pinned:
        staged = allocate((total,), torch.uint8, _CPU) if pinned is None else pinned
        fill(parts(staged))
        return parts(staged.to(device, non_blocking=pinned is not None))


def copy_into(memory: Tensor, tensor: Tensor) -> Tensor:
    """Copy a plain tensor to the first bytes of `memory`, which is on a CUDA device."""
    tensor, target = tensor.detach(), memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
    with copying, _pool.borrow(tensor.nbytes, memory.device) if tensor.is_cpu else nullcontext() as pinned:
        with unlocked:
            source = tensor if pinned is None else pinned.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return target.copy_(source, non_blocking=pinned is not None)


def release_pinned_memory() -> None:
    """Give the pinned buffers that no copy is being made into back to the system."""
    _pool.release()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _upload_packed(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    def typed(parts: list[Tensor]) -> list[Tensor]:
        return [part.view(like.dtype).view(like.shape) for part, like in zip(parts, tensors, strict=True)]

    def fill(parts: list[Tensor]) -> None:
        with unlocked:
            for part, tensor in zip(typed(parts), tensors, strict=True):
                part.copy_(tensor)

    return typed(send([tensor.nbytes for tensor in tensors], device, fill))
