"""From the arrays and dtypes that users have to plain tensors."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai.utils import get_equivalent_dtype

# Inside this, a MetaTensor acts as a plain tensor, at a plain tensor's speed.
plain_torch = torch._C.DisableTorchFunctionSubclass


def is_numeric(item: Any) -> bool:
    """Whether `item` is a tensor, or an array that can become one."""
    return isinstance(item, torch.Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "biufc")


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor with the values and dtype of `array`, sharing its memory where torch can."""
    native = array.dtype.newbyteorder("=")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or array.dtype != native or not (array.flags.writeable and array.flags.aligned):
        array = np.array(array, dtype=native, order="C")
    return torch.from_numpy(array)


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
