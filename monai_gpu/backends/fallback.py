"""What the user is told of kernels that compile, are lacking or fail. One that fails gives way to a slower one."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from torch.utils.data import get_worker_info

TORCH, GENERAL = "torch backend", "general kernel"

_failed: set[Hashable] = set()
_forbidden = ContextVar("forbidden", default=False)


class Unsupported(ImportError):
    """Raised by importing a backend that is properly installed, but that this machine or its settings rule out."""


def attempt(kernel: Hashable, launch: Callable[[], None], instead: str = TORCH) -> bool:
    """Call `launch`, and say whether that worked. A `kernel` that fails is warned about once and not tried again."""
    if _forbidden.get():
        launch()
        return True
    if kernel in _failed:
        return False
    try:
        launch()
    except Exception as error:  # compilers, linkers and drivers each have their own
        # Torch would need more memory still. Triton reports the driver's shortage as a plain RuntimeError.
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "OutOfMemory" in type(error).__name__:
            raise
        give_up([kernel], describe(error), instead)
        return False
    return True


def give_up(kernels: Sequence[Hashable], problem: str, instead: str) -> None:
    """Let no `attempt` run these `kernels`, and warn once of those that are new."""
    if new := [str(kernel) for kernel in kernels if kernel not in _failed]:
        warnings.warn(f"monai_gpu uses its slower {instead} for {', '.join(new)}: {problem}", stacklevel=3)
        _failed.update(kernels)


@contextmanager
def forbidden() -> Iterator[None]:
    """Let this thread's kernels raise, so that a check cannot end up comparing torch with itself."""
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def describe(error: BaseException) -> str:
    """One line for `error`. Triton wraps the cause in an error that quotes the source, for each function above it."""
    while error.__cause__ is not None:
        error = error.__cause__
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])


@cache
def say_compiling() -> None:
    """Once in a process, and in only the first of a loader's workers."""
    if (worker := get_worker_info()) is None or worker.id == 0:
        logging.getLogger("monai_gpu").warning(
            "monai_gpu is compiling kernels, which are kept for later runs. `monai-gpu compile` does that beforehand."
        )


def unknown(kind: str, value: object, backend: str) -> NotImplementedError:
    """The error for an opcode, padding or sampler that a backend lacks. Guessing would give a wrong sample."""
    return NotImplementedError(f"monai_gpu's {backend} cannot run the unknown {kind} {value!r}.")
