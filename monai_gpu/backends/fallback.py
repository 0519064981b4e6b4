"""A kernel that cannot be compiled or launched gives way to a slower one, so that it does not end a training run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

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
