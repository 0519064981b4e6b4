"""Keeps `torch.set_default_device` away from our own work, whose tables and affines belong on the host.

Setting it to the CPU would not do: `torch.as_tensor`, which MONAI's helpers call, would then move device tensors there.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from monai_gpu.integrations.private import DeviceContext, function_modes, pop_function_mode, push_function_mode


class _Users(threading.local):
    default: torch.device | None = None


_users = _Users()


@contextmanager
def without_default_device() -> Iterator[None]:
    modes, outer = function_modes(), _users.default
    if not (defaults := [mode.device for mode in modes if isinstance(mode, DeviceContext)]):
        yield
        return
    _users.default = defaults[-1]
    _set_modes([mode for mode in modes if not isinstance(mode, DeviceContext)])
    try:
        yield
    finally:
        _users.default = outer
        _set_modes(modes)


def users_default_device() -> AbstractContextManager[Any]:
    """Brings the default back, for code that is not ours."""
    return _users.default or nullcontext()


def _set_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)
