"""Errors that only a device can find. They are raised once it has got that far, so a good batch waits for nothing."""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque

import torch

_pending: deque[tuple[torch.cuda.Event, torch.Tensor, str]] = deque()
_lock = threading.Lock()


def require(holds: torch.Tensor, message: str, wait: bool = False) -> None:
    """Raise a `RuntimeError` unless the boolean `holds`. On CUDA a later call may do that, unless this is to `wait`."""
    if holds.is_meta:
        return
    if wait or not holds.is_cuda:
        if not holds:
            raise RuntimeError(message)
        return
    with torch.cuda.device(holds.device):
        answer = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True).copy_(holds, non_blocking=True)
        _pending.append((torch.cuda.current_stream(holds.device).record_event(), answer, message))
    raise_late_errors()


def raise_late_errors(wait: bool = False) -> None:
    """Raise for what the device has found so far. With `wait`, it first finishes all that was asked of it."""
    while _pending:
        with _lock:
            if not (_pending and (wait or _pending[0][0].query())):
                return
            answered, answer, message = _pending.popleft()
        if wait:
            answered.synchronize()
        if not answer:
            raise RuntimeError(f"{message} The device found this in one of the last batches.")


def _forget_after_fork() -> None:
    """The child must not call CUDA, which freeing the parent's events would do."""
    globals().update(_inherited=_pending, _pending=deque(), _lock=threading.Lock())


atexit.register(raise_late_errors, wait=True)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
