"""Keeps coordinates from the training loop's autocast and TF32, which leave a matrix product three or four digits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_gpu.utils.nested import map_leaves

_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "bmm", "einsum", "affine_grid_generator"})
_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")


def is_lowered() -> bool:
    """Whether `full_precision` has anything to do."""
    return _allows_coarse_products() or any(map(torch.is_autocast_enabled, _DEVICE_TYPES))


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Have this thread's float32 products keep all their digits."""
    with without_autocast(), _WideProducts() if _allows_coarse_products() else nullcontext():
        yield


def _allows_coarse_products() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set for one backend only
        return True


class _WideProducts(TorchFunctionMode):
    """Multiplies in float64 where float32 is coarse. The setting cannot be undone, as it holds for all threads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _PRODUCTS or "out" in kwargs or not any(map(_is_coarse, args)):
            return func(*args, **kwargs)
        return func(*map_leaves(lambda one: one.double() if _is_float32(one) else one, args), **kwargs).float()


def _is_float32(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is torch.float32


def _is_coarse(item: Any) -> bool:
    """Most CPUs ignore the setting, and there the product stays as it is, since its last digit settles ties."""
    if not (_is_float32(item) and item.is_cpu):
        return _is_float32(item) and bool(item.is_cuda)
    probe = torch.full((32, 32), 1 + 2**-20, dtype=torch.float32, device="cpu")
    return bool(probe.mm(probe)[0, 0] == 32)
