"""Every backend with the device that it is tested on. Import this before anything imports Triton.

Without a GPU, Triton's kernels run in its interpreter, so `backend="triton"` works on CPU tensors, slowly.
"""

import dataclasses
import importlib.util
import os
import sys
from typing import NamedTuple

import pytest
import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    assert "triton" not in sys.modules, "Triton reads TRITON_INTERPRET as it is imported"
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
TRITON_VERSION = (0, 0)
if HAS_TRITON:
    import triton

    TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
if INTERPRETED:
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder

    if not hasattr(InterpreterBuilder, "get_int1_ty"):  # Triton 3.2 compiles this type, but cannot interpret it
        InterpreterBuilder.get_int1_ty = lambda self: tl.int1

    def fused(self, *operands, unfused=InterpreterBuilder.create_fma):
        """Older interpreters round the product, which a GPU does not. That of two float32 is exact in float64."""
        result = unfused(self, *operands)
        x, y, z = (operand.data for operand in operands)
        result.data = (x.astype("float64") * y + z).astype(z.dtype) if z.dtype == "float32" else result.data
        return result

    if TRITON_VERSION < (3, 9):
        InterpreterBuilder.create_fma = fused

    # Two things take half of the interpreter's time and change no result. It prepares checks for overflow that it makes
    # only when debugging, and it patches the language anew for each call of a device function.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patched, run = set(), interpreter.GridExecutor.__call__

    def patch_once(function, patch=interpreter._patch_lang):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch(self, /, *arguments, **constants):
        patched.clear()
        return run(self, *arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


class Engine(NamedTuple):
    name: str
    device: torch.device


TORCH, NUMBA = Engine("torch", torch.device("cpu")), Engine("numba", torch.device("cpu"))
TRITON = Engine("triton", torch.device("cpu") if INTERPRETED else torch.device("cuda", 0))
_TRITON_MARKS = [pytest.mark.slow] if INTERPRETED else [needs_triton, pytest.mark.cuda]
TRITON_PARAM = pytest.param(TRITON, id="triton", marks=_TRITON_MARKS)

ENGINES = [pytest.param(TORCH, id="torch"), pytest.param(NUMBA, id="numba"), TRITON_PARAM]
if torch.cuda.is_available():
    ENGINES.append(pytest.param(Engine("torch", torch.device("cuda", 0)), id="torch-cuda", marks=pytest.mark.cuda))
