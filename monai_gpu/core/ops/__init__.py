"""The few operations that every lowered transform is written in.

An op acts on the rows of a group: channel-first samples with two or three spatial axes. Shapes and axes here are the
spatial ones. Its values are shared by all rows, or have one for each, as `rows` describes; `for_rows` picks some.
Ops that compute (a linear `Warp`, a weighted `Filter`, `Pointwise`) give float64 for float64 and float32 for all
else; the others keep the dtype.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.ops.fields import Dense, Field, Index
from monai_gpu.core.ops.pointwise import (
    Cast,
    Code,
    Measure,
    Measured,
    Operand,
    Pointwise,
    RandomStream,
    Region,
    Statistic,
    arithmetic_dtype,
    is_lossless,
)
from monai_gpu.core.ops.resampling import Displacement, Filter, Padding, Taps, Warp
from monai_gpu.core.rows import shared, take
from monai_gpu.core.views import View

__all__ = [
    "CHANNEL_SOFTMAX",
    "Apply",
    "Argmax",
    "Cast",
    "Code",
    "Dense",
    "Displacement",
    "Field",
    "Filter",
    "Measure",
    "Measured",
    "Op",
    "Operand",
    "Padding",
    "Pointwise",
    "RandomStream",
    "Region",
    "Selection",
    "Statistic",
    "Taps",
    "Warp",
    "arithmetic_dtype",
    "class_dtype",
    "is_lossless",
]

CHANNEL_SOFTMAX = partial(torch.softmax, dim=0)


class Apply(NamedTuple):
    """Work that torch does as well as a kernel would. `function` must not read its argument back.

    It takes one row's tensor, and must not write to that. With `operands`, which are arrays with a line for each row,
    it takes a stacked copy of many rows, which it may write to, and then their lines as tensors on the device.
    A `Grid` or a `Contest` may stand in the place of the function, and is carried out by the backend.
    """

    function: Any
    full_shape: Any  # of the result, channels included
    dtype: torch.dtype
    interpolates: bool = False
    free: bool = False  # whether it touches no voxel
    resamples: bool = False  # whether it does what a `Warp` does, for any number of channels
    operands: tuple[np.ndarray, ...] | None = None
    activates: bool = False  # whether it makes a voxel's scores of those alone, and keeps them equal if they are

    def for_rows(self, rows: Index) -> Apply:
        function, shape = take(self.function, rows), shared(take(self.full_shape, rows))
        operands = self.operands and tuple(lines[np.atleast_1d(rows)] for lines in self.operands)
        return self._replace(function=function, full_shape=shape, operands=operands)


class Argmax(NamedTuple):
    """One channel with the number of the highest channel. The first wins a tie, and the first NaN beats all."""

    dtype: torch.dtype  # the `class_dtype` of the channels


def class_dtype(classes: int) -> torch.dtype:
    return torch.uint8 if classes <= 256 else torch.int32


class Selection(NamedTuple):
    """The voxels at which a label's channels from `start` to `stop` all hold `value`, or without `equal` the others.

    It is no op: crops count such voxels. If `masked`, only those count where an image exceeds a threshold.
    """

    start: int
    stop: int
    value: int
    equal: bool
    masked: bool


Op = View | Warp | Filter | Measure | Pointwise | Cast | Apply | Argmax
