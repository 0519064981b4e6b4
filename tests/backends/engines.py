"""Every backend with the device that it is tested on. Import this before anything imports Triton.

Without a GPU, Triton's kernels run in its interpreter, so `backend="triton"` works on CPU tensors.
"""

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
if INTERPRETED:
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    if not hasattr(InterpreterBuilder, "get_int1_ty"):  # Triton 3.2 compiles this type, but cannot interpret it
        InterpreterBuilder.get_int1_ty = lambda self: tl.int1

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


class Engine(NamedTuple):
    name: str
    device: torch.device


TORCH, NUMBA = Engine("torch", torch.device("cpu")), Engine("numba", torch.device("cpu"))
TRITON = Engine("triton", torch.device("cpu") if INTERPRETED else torch.device("cuda", 0))
TRITON_PARAM = pytest.param(TRITON, id="triton", marks=[] if INTERPRETED else [needs_triton, pytest.mark.cuda])

ENGINES = [pytest.param(TORCH, id="torch"), pytest.param(NUMBA, id="numba"), TRITON_PARAM]
if torch.cuda.is_available():
    ENGINES.append(pytest.param(Engine("torch", torch.device("cuda", 0)), id="torch-cuda", marks=pytest.mark.cuda))
