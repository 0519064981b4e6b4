"""What a kernel is asked: numbers and addresses, as 64-bit words."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.backends.numba_backend.threads import run_together


class Read(NamedTuple):
    """An array, and the dtype that the kernel reads it as. NumPy's default for integers differs between platforms."""

    array: np.ndarray
    dtype: type


def call(kernel: Any, threads: int, *items: Any) -> None:
    """Run a piece on a word for each item. A tensor or an array gives its address, a float its bits, and None 0."""
    words, kept = np.zeros(len(items), np.int64), list[Any](items)
    for place, item in enumerate(items):
        if isinstance(item, Read):
            kept[place] = np.ascontiguousarray(item.array, item.dtype)
            words[place] = kept[place].ctypes.data
        elif isinstance(item, torch.Tensor):
            words[place] = item.data_ptr()
        elif isinstance(item, float):
            words.view(np.float64)[place] = item
        elif item is not None:
            words[place] = operator.index(item)  # which refuses an array without a stated dtype
    run_together(kernel, words.ctypes.data, threads, (kept, words))
