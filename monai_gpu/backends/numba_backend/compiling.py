"""Compiles the pieces that kernels are put together from, each once, and keeps them on disk.

Pieces call each other by address. So a new dtype costs one small loader or storer, not a whole kernel.
"""

from __future__ import annotations

import gc
import hashlib
import inspect
import os
import platform
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numba.extending
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from monai_gpu.backends.fallback import Unsupported
from monai_gpu.backends.numba_backend import pipelines

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise Unsupported("NUMBA_DISABLE_JIT is set, and the kernels cannot run uncompiled")
if platform.machine() in ("x86_64", "AMD64"):
    _features = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    if "+f16c" not in (llvmlite.binding.get_host_cpu_features().flatten() if _features is None else _features):
        raise Unsupported("the kernels need a CPU with the F16C instructions")  # LLVM would abort at a float16

_OPTIONS: dict[str, Any] = pipelines.OPTIONS | {"pipeline_class": pipelines.PieceCompiler}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child forked in mid-compilation would inherit numba's lock, held for good
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

inline = pipelines.inline
intrinsic: Callable[..., Any] = numba.extending.intrinsic  # whose own annotations count the typing context


@cache
def _digest() -> str:
    """Changes with any code that pieces are made of, with the compiler, and with the kind of CPU.

    numba itself watches only the file that defines each piece. It numbers a piece's files for different CPUs in an
    index that it does not lock, so two machines can take one number, and then run each other's code.
    """
    patterns = "backends/numba_backend/*.py", "backends/table.py", "core/*.py"
    files = [file for pattern in patterns for file in sorted(Path(__file__).parents[2].glob(pattern))]
    target = numba.__version__, llvmlite.__version__, cpu_target.target_context.codegen().magic_tuple()
    sources = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(sources + repr(target).encode()).hexdigest()[:12]


def names(*dtypes: object) -> list[str]:
    """What pieces call these torch dtypes."""
    return [str(dtype).removeprefix("torch.") for dtype in dtypes]


def piece(factory: Callable[..., Callable[..., None]]) -> Callable[..., Any]:
    """Turn a factory of functions of int64s into one of compiled functions, with an `address` and a `ctypes`."""

    @cache
    @wraps(factory)
    def compiled(*variant: Any) -> Any:
        # numba finds a cached function by the pickle of its closure, which tells equal strings from identical ones.
        function = factory(*(sys.intern(one) if type(one) is str else one for one in variant))
        with _lock:
            # A cache file for each variant: processes that share one could overwrite each other's entries.
            function.__qualname__ = "_".join([factory.__name__, *map(str, variant), _digest()])
            collects = gc.isenabled()
            gc.disable()  # numba makes millions of objects, and each full collection walks all of torch's too
            try:
                return _compile(function)
            finally:
                if collects:
                    gc.enable()

    return compiled


def _compile(function: Callable[..., None]) -> Any:
    """Load `function` from the cache or compile it. A damaged entry is written anew, if the folder allows that."""
    signature = numba.void(*[numba.int64] * len(inspect.signature(function).parameters))
    with suppress(Exception):  # unpickling a damaged file can raise anything
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    with suppress(Exception):
        FunctionCache(function).flush()
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    return numba.cfunc(signature, **_OPTIONS)(function)  # a fault in the function itself is raised here
