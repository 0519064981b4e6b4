"""Tell an error where it happened without changing what it is, and raise those that only a device can find."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


class _Verbatim(str):
    """A message that stays readable inside `KeyError`, which prints its argument's `repr`."""

    def __repr__(self) -> str:
        return str(self)


def add_context(error: BaseException, text: str) -> None:
    """Append `text` to the message of `error`, or attach it as a note where the message cannot be changed.

    The error keeps its type, identity and traceback, so the caller's `except` clauses still match.
    """
    before = error.args
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror = f"{error.strerror} ({text})"
        if text in str(error):
            return
    elif len(before) < 2 and all(isinstance(one, str) for one in before):  # others are data that a handler may read
        message = f"{error}\n{text}" if before else text
        error.args = (_Verbatim(message) if isinstance(error, KeyError) else message,)
        if str(error) == message:
            return
        error.args = before  # the class builds its message some other way
    add_note(error, text)


def add_note(error: BaseException, text: str) -> None:
    """Attach `text` so that it shows in the printed traceback but not in `str(error)`."""
    if sys.version_info >= (3, 11):
        error.add_note(text)
    else:  # notes are not printed yet, but causes are
        note = Exception(text)
        note.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = note


def stop_iteration_is_an_error(function: Callable[P, T]) -> Callable[P, T]:
    """Around code that may run inside a loader's `__next__`, where one would end the epoch as if it were whole."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:
            raise RuntimeError(f"Your code raised StopIteration, as an exhausted iterator does: {error}") from error

    return guarded


def name_step(step: object, with_keys: bool = True) -> str:
    """How messages name a step of a chain: "RandFlipd(image, label)"."""
    name, keys = str(getattr(step, "__name__", type(step).__name__)), getattr(step, "keys", None)
    return f"{name}({', '.join(map(str, keys))})" if with_keys and isinstance(keys, tuple) else name


class InputError(ValueError):
    """Faults in a command's input that the user can fix, each a line that names its file or option."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


_pending: deque[tuple[torch.cuda.Event, torch.Tensor, str]] = deque()
_lock = threading.Lock()


def require(holds: torch.Tensor, message: str, wait: bool = False) -> None:
    """Raise a `RuntimeError` unless the boolean `holds`. On CUDA a later call may do that, unless this is to `wait`."""
    if wait or not holds.is_cuda:
        if not (holds.is_meta or holds):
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


def one_line(error: BaseException) -> str:
    """The message of the error at the root of `error`: MONAI wraps that in layers that say little."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if "\nOriginal Traceback" in text:  # torch's wrapper for an error in a worker
        text = next((line for line in text.splitlines()[2:] if line and not line.startswith(" ")), text)
    return " ".join(text.split()) or type(error).__name__
