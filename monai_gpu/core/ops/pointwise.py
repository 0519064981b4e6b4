"""The ops that work on each voxel where it is, and the statistics that they read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.ops.fields import Field, Index, viewed_layout
from monai_gpu.core.rows import take
from monai_gpu.core.views import View


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of what an op computes from `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


@cache
def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `target` holds every value of `source`."""
    if source in (target, torch.bool):
        return True
    if target is torch.bool or source.is_complex or target.is_complex:
        return False
    if source.is_floating_point:
        return target.is_floating_point and target.itemsize > source.itemsize
    low, high = torch.iinfo(source).min, torch.iinfo(source).max
    if target.is_floating_point:
        return high <= 2 / torch.finfo(target).eps
    return torch.iinfo(target).min <= low and high <= torch.iinfo(target).max


class Statistic(IntEnum):
    """The columns of a `Measure`'s result. One NaN voxel makes them all NaN; no voxels at all give a mean of 0."""

    MIN = 0
    MAX = 1
    RANGE = 2
    MEAN = 3
    STD = 4
    SAMPLE_STD = 5  # with Bessel's correction
    RANGE_OR_ONE = 6  # 1 where all voxels are equal
    STD_OR_ONE = 7  # likewise
    FLAT_VALUE_OR_ONE = 8  # the value where all voxels are equal, else 1


@dataclass(eq=False)
class Measure:
    """Statistics of the data at this point, for later `Pointwise` ops. The data passes unchanged."""

    channel_wise: bool = False
    nonzero: bool = False
    # Called with the op's rows that were measured, their results, their `Tensors`, and the view that was measured.
    # A row's result is a line of `Statistic`s for each channel, or one for all.
    report: Callable[[np.ndarray, torch.Tensor, Any, View], None] | None = None
    # If set, it makes the columns in the place of the `Statistic`s, from the voxels of a row or a channel in any order.
    function: Callable[[torch.Tensor], torch.Tensor] | None = None


class Measured(NamedTuple):
    """An operand that stays on the device: `scale * statistic + offset`."""

    measure: Measure
    statistic: Statistic | int
    scale: float | list[float] | np.ndarray = 1.0
    offset: float = 0.0

    def for_rows(self, rows: Index) -> Measured:
        return self._replace(scale=take(self.scale, rows)) if type(self.scale) is np.ndarray else self


# A list has a value per channel. An array has a line for each row, with one value or one per channel.
Operand = float | Measured | list[float] | np.ndarray


class Code(IntEnum):
    """What a `Pointwise` op makes of a voxel `x`."""

    SCALE = 0  # (x - a) / b * c + d
    SCALE_NONZERO = 1  # likewise, but 0 stays 0
    CLAMP = 2  # x limited to [a, b]; NaN in any of the three gives NaN
    POWER = 3  # x ** a, for x >= 0
    NOISE = 4  # x + a + b * (a standard normal number)
    THRESHOLD = 5  # 1 where x >= a, else 0
    ROUND = 6  # to the nearest integer, ties to even
    QUADRATURE = 7  # the hypotenuse of x and a + b * (a standard normal number)
    MIX = 8  # a * x + b * v + d, where v is the field, a uniform number in [0, 1) or 0; a = 0 drops even a NaN
    GAIN = 9  # x * exp(the sum of field * factors over their first c channels, for every channel of x)
    CURVE = 10  # the polyline through the first c + 1 values from the field's offset on, spread over x from a to a + b
    REPLACE = 11  # d where a <= x <= b, and unless c is 0 also where x is NaN; else x


class RandomStream(NamedTuple):
    """Counter-based random numbers: voxel `(c, *i)` gets Philox2x32-10 of `counter + dot(strides, (c, *i))`.

    So a voxel's number depends neither on the backend nor on the views that are fused with the op.
    """

    key: Any
    counter: Any
    strides: Any  # the channel's first

    def viewed(self, view: View) -> RandomStream:
        return RandomStream(self.key, *viewed_layout(self.counter, self.strides, view))

    def for_rows(self, rows: Index) -> RandomStream:
        return RandomStream(*(take(value, rows) for value in self))


class Region(NamedTuple):
    """The voxels in any of `boxes`, or those `outside` them all. A box is its first corner and the one past its end.

    Boxes that differ by row are an array of (row, box, corner, axis), with empty ones where a row has fewer.
    """

    boxes: Any
    outside: bool = False

    def corners(self, rank: int) -> np.ndarray:
        boxes = self.boxes
        return boxes if isinstance(boxes, np.ndarray) else np.array(boxes, np.int64).reshape(-1, 2, rank)

    def viewed(self, view: View) -> Region:
        matrix = view.matrix[..., None, :-1, :]
        faces = (self.corners(view.rank) - 0.5 - matrix[..., None, :, -1]) @ matrix[..., :-1]
        boxes = (np.sort(faces, -2) + 0.5).astype(np.int64)
        return Region(boxes if boxes.ndim == 4 else boxes.tolist(), self.outside)

    def for_rows(self, rows: Index) -> Region:
        return Region(take(self.boxes, rows), self.outside)


class Pointwise(NamedTuple):
    """One formula for each voxel, or for those of a `region`. The defaults leave `Code.SCALE` without effect.

    It has a `stream` or a `field`, not both. A field need only reach as far as the smallest box around the region.
    """

    code: Code
    a: Operand = 0.0
    b: Operand = 1.0
    c: Operand = 1.0
    d: Operand = 0.0
    stream: RandomStream | None = None
    field: Field | None = None
    region: Region | None = None
    factors: Field | None = None  # in the array of `field`. Two flat fields can so stand for a full one.

    def viewed(self, view: View) -> Pointwise:
        """The op that does after `view` what this one does before it."""
        stream, field, region = self.stream, self.field, self.region
        if not (stream or field or region):
            return self
        return self._replace(
            stream=stream and stream.viewed(view),
            field=field and field.viewed(view),
            region=region and region.viewed(view),
            factors=self.factors and self.factors.viewed(view),
        )

    def for_rows(self, rows: Index) -> Pointwise:
        return Pointwise._make([one if one is None or type(one) is float else take(one, rows) for one in self])


class Cast(NamedTuple):
    """A conversion as `Tensor.to` does it."""

    dtype: torch.dtype
