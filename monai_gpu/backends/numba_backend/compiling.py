"""Compiles the pieces that kernels are put together from, each once, and keeps them on disk.

Pieces call each other by address. So a new dtype costs one small loader or storer, not a whole kernel.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import platform
import threading
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numba.extending

if platform.machine() in ("x86_64", "AMD64"):
    _features = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    if "+f16c" not in (llvmlite.binding.get_host_cpu_features().flatten() if _features is None else _features):
        raise ImportError("the kernels need a CPU with the F16C instructions")  # LLVM would abort at a float16

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child forked in mid-compilation would inherit numba's lock, held for good
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_INLINE_OPTIONS: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline: Callable[[Callable[..., Any]], Any] = numba.njit(**_INLINE_OPTIONS)
intrinsic: Callable[..., Any] = numba.extending.intrinsic  # whose own annotations count the typing context


@cache
def _source_digest() -> str:
    """Changes with any code that pieces are made of; numba itself watches only the file that defines each."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), here.parent / "table.py", here.parents[1] / "core" / "ops.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).hexdigest()[:12]


def names(*dtypes: object) -> list[str]:
    """What pieces call these torch dtypes."""
    return [str(dtype).removeprefix("torch.") for dtype in dtypes]


def piece(factory: Callable[..., Callable[..., None]]) -> Callable[..., Any]:
    """Turn a factory of functions of int64s into one of compiled functions, with an `address` and a `ctypes`."""

    @cache
    @wraps(factory)
    def compiled(*variant: Any) -> Any:
        function = factory(*variant)
        # A cache file for each variant: processes that share one could overwrite each other's entries.
        function.__qualname__ = "_".join([factory.__name__, *map(str, variant), _source_digest()])
        signature = numba.void(*[numba.int64] * len(inspect.signature(function).parameters))
        with _lock:
            try:
                return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
            except (RuntimeError, OSError):  # nowhere to keep the cache
                return numba.cfunc(signature, **_OPTIONS)(function)

    return compiled
