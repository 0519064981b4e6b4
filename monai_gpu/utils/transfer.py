"""Copy host tensors to a device, through reused pinned memory where that lets the copy overlap with compute."""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_ALIGNMENT = 256  # what CUDA gives a fresh allocation; kernels rely on it for vector loads
_SMALLEST_BUFFER = 1 << 16


class _PinnedPool:
    """Pinned buffers in power-of-two sizes, each kept with the event that marks the end of its last copy."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._returned: defaultdict[int, deque[tuple[Tensor, torch.cuda.Event]]] = defaultdict(deque)

    def after_fork(self) -> None:
        self._inherited = self._returned  # freeing these would call CUDA, which a forked child must not
        self.reset()

    @contextmanager
    def borrow(self, nbytes: int, device: torch.device) -> Iterator[Tensor]:
        """Lend ``nbytes`` of pinned memory for one copy on the current stream of ``device``."""
        size = max(_SMALLEST_BUFFER, 1 << (nbytes - 1).bit_length())
        buffer = self._take(size)
        try:
            yield buffer[:nbytes]
        finally:
            copied = torch.cuda.current_stream(device).record_event()
            with self._lock:
                self._returned[size].append((buffer, copied))

    def _take(self, size: int) -> Tensor:
        # Large buffers come in pairs, one filling while the other drains. Small ones are many, so that the
        # tables of one batch never make the host wait for the kernels queued between them.
        depth = min(max((32 << 20) // size, 2), 32)
        with self._lock:
            returned = self._returned[size]
            oldest = returned.popleft() if returned and (len(returned) >= depth or returned[0][1].query()) else None
        if oldest is None:
            with torch.inference_mode(False):  # the next borrower may be outside inference mode
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        buffer, copied = oldest
        copied.synchronize()
        return buffer


class _Clock(threading.local):
    seconds = 0.0


_pool = _PinnedPool()
_clock = _Clock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.after_fork)


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy plain tensors of any dtype and strides to ``device``, on its current stream.

    Copies are contiguous. Tensors that are on ``device`` already are returned as they are. Everything that goes
    from the host to a CUDA device travels in one non-blocking copy and shares one allocation there; the sources
    may be overwritten as soon as this returns.
    """
    start = time.perf_counter()
    out = list(tensors)
    packed = []
    for i, tensor in enumerate(tensors):
        if tensor.device == device:
            continue
        if tensor.layout != torch.strided or tensor.is_quantized:
            out[i] = tensor.to(device)
        elif device.type == "cuda" and tensor.device.type == "cpu" and not tensor.requires_grad:
            packed.append(i)
        else:
            out[i] = tensor.to(device, memory_format=torch.contiguous_format)
    if packed:
        for i, moved in zip(packed, _upload_packed([tensors[i] for i in packed], device), strict=True):
            out[i] = moved
    _clock.seconds += time.perf_counter() - start
    return out


def seconds_copying() -> float:
    """Host time that the calling thread has spent in :func:`upload` so far."""
    return _clock.seconds


def _upload_packed(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    offsets, total = [], 0
    for tensor in tensors:
        offsets.append(total)
        total += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    with _pool.borrow(total, device) as staged:
        for tensor, offset in zip(tensors, offsets, strict=True):
            _view(staged, offset, tensor).copy_(tensor)
        arrived = staged.to(device, non_blocking=True)
    return [_view(arrived, offset, tensor) for tensor, offset in zip(tensors, offsets, strict=True)]


def _view(buffer: Tensor, offset: int, like: Tensor) -> Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
