"""Backends run planned stages: torch is the reference, numba serves the CPU and Triton serves CUDA."""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings
from functools import cache
from typing import cast

import torch

from monai_gpu.backends.fallback import Unsupported
from monai_gpu.core.backend import Backend, BackendFor

NAMES = ("torch", "numba", "triton")
_DEFAULTS = {"cpu": "numba", "cuda": "triton"}


@cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"monai_gpu.backends.{name}_backend"))


def available(device: torch.device) -> list[str]:
    """The backends for `device` whose library is installed, the reference first."""
    fast = _DEFAULTS.get(device.type)
    return ["torch", fast] if fast and importlib.util.find_spec(fast) else ["torch"]


@cache
def choose(name: str | None, device: torch.device) -> str:
    """The backend for data on `device`: `name` where it serves that device, else the device's default.

    One that cannot be imported, or that fails its check, gives way to torch with one warning.
    """
    if name == "torch":
        return name
    if name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return name
    return _default(device)


@cache
def _default(device: torch.device) -> str:
    name = _DEFAULTS.get(device.type)
    if name is None:
        return "torch"
    try:
        load(name)
    except Unsupported as error:
        problem: str | None = str(error)
    except Exception as error:  # a broken install fails in many ways besides ImportError
        problem = f"it cannot be loaded ({error}); `pip install {name}` should mend that"
    else:
        from monai_gpu.backends import selftest

        problem = selftest.first_use(name, device) if name == "triton" else None
    if problem:
        warnings.warn(f"monai_gpu uses its slower torch backend on {device}, not {name}: {problem}.", stacklevel=2)
        return "torch"
    return name


@cache
def provider(name: str | None) -> BackendFor:
    """What the executor asks for the backend of a device, given the user's choice of `name`."""
    return lambda device: load(choose(name, device))


@cache
def prepare_host() -> None:
    """Do what the first pass on the CPU would have to do whatever its ops."""
    if choose(None, torch.device("cpu")) == "numba":
        importlib.import_module("monai_gpu.backends.numba_backend.tiles").scheduler()
