"""From the arrays and dtypes that users have to plain tensors."""

from __future__ import annotations

from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.utils import get_equivalent_dtype

from monai_gpu.integrations import private
from monai_gpu.utils import mapped

# Inside this, a MetaTensor acts as a plain tensor, at a plain tensor's speed.
plain_torch = private.DisableTorchFunctionSubclass


def is_numeric(item: Any) -> bool:
    """Whether `item` is a tensor, or an array that can become one."""
    return isinstance(item, torch.Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "biufc")


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor with the values and dtype of `array` that is safe to write to, sharing its memory where torch can."""
    if not _has_torch_layout(array):
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    return torch.from_numpy(array if array.flags.writeable else mapped.private_copy(array))


def for_reading(array: np.ndarray) -> torch.Tensor | HostArray:
    """`array` in a form that is only read from, without copying any of it now."""
    if array.ndim > 2 and (array.nbytes >= mapped.HUGE or not (array.flags.writeable and _has_torch_layout(array))):
        return HostArray(array)
    return from_numpy(array)


class HostArray:
    """A channel-first array of which only the windows that are read get converted to what torch can address.

    Its tensors may share read-only memory, where a write would crash the process.
    """

    device = torch.device("cpu")

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.needs_converting = array, array.shape, not _has_torch_layout(array)
        self.dtype = torch.from_numpy(np.empty(0, array.dtype.newbyteorder("="))).dtype

    def read(self, starts: tuple[int, ...], size: tuple[int, ...]) -> torch.Tensor:
        """All channels of a box."""
        box = (slice(start, start + length) for start, length in zip(starts, size, strict=True))
        window = np.asarray(self.array)[(slice(None), *box)]
        if window.flags.writeable or not (window.size and _has_torch_layout(window)):
            return from_numpy(window)
        # torch has no read-only tensors, and warns of such arrays.
        interface = window.__array_interface__ | {"data": (window.ctypes.data, False)}
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=window)))

    def data_ptr(self) -> int:
        return 0 if self.needs_converting else self.array.ctypes.data

    def stride(self) -> tuple[int, ...]:
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    @cached_property
    def whole(self) -> torch.Tensor:
        return self.read((0,) * (len(self.shape) - 1), self.shape[1:])


def _has_torch_layout(array: np.ndarray) -> bool:
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return array.dtype.isnative and array.flags.aligned and not odd_strides


@lru_cache(None)
def torch_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype for a torch dtype, a NumPy one or a name."""
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype.removeprefix("torch."), dtype)
    try:
        found = get_equivalent_dtype(dtype, torch.Tensor)
    except (TypeError, ValueError):
        found = None
    if not isinstance(found, torch.dtype):
        raise ValueError(f'{dtype!r} is not a dtype that torch has. Use one such as torch.float32 or "uint8".')
    return found


def value_range(dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest finite value of `dtype`."""
    if dtype is torch.bool:
        return 0, 1
    bounds = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return bounds.min, bounds.max


def count_axes(item: Any) -> int:
    with plain_torch():
        return int(item.ndim) if isinstance(item, torch.Tensor | np.ndarray) else 0


def count_rows(item: Any) -> int:
    """The length of an array's first axis, or 0 for anything else."""
    with plain_torch():
        return int(item.shape[0]) if isinstance(item, torch.Tensor | np.ndarray) and item.ndim else 0


def unbind(tensor: torch.Tensor) -> list[torch.Tensor]:
    with plain_torch():
        return list(tensor.as_subclass(torch.Tensor).unbind())
