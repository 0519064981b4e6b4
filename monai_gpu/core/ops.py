"""The few operations that every lowered transform is written in.

An op acts on one channel-first sample with two or three spatial axes. Shapes and axes here are the spatial ones.
Ops that compute (a linear `Warp`, a weighted `Filter`, `Pointwise`) give float64 for float64 and float32 for all
else; the others keep the dtype. Most are named tuples because thousands are made for each batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch

Shape = tuple[int, ...]


class View(NamedTuple):
    """A crop, flips and a permutation: output axis `k` walks input axis `axes[k]` from `starts[k]` by `steps[k]`."""

    shape: Shape
    axes: Shape
    starts: Shape
    steps: Shape  # 1 or -1

    @staticmethod
    def crop(starts: Shape, shape: Shape) -> View:
        return View(shape, tuple(range(len(shape))), starts, (1,) * len(shape))

    @staticmethod
    @lru_cache(1024)
    def whole(shape: Shape) -> View:
        return View.crop((0,) * len(shape), shape)

    @staticmethod
    @lru_cache(1024)
    def flip(shape: Shape, axes: Shape) -> View:
        every = tuple(range(len(shape)))
        starts = tuple(shape[axis] - 1 if axis in axes else 0 for axis in every)
        return View(shape, every, starts, tuple(-1 if axis in axes else 1 for axis in every))

    @staticmethod
    @lru_cache(1024)
    def rot90(shape: Shape, k: int, plane: tuple[int, int]) -> View:
        """The view that `torch.rot90` copies."""
        a, b = plane
        flipped = View.flip(shape, ((), (b,), (a, b), (a,))[k % 4])
        if k % 2 == 0:
            return flipped
        order = [{a: b, b: a}.get(axis, axis) for axis in range(len(shape))]
        return View(*(tuple(field[axis] for axis in order) for field in flipped))

    def then(self, later: View) -> View:
        """The one view that equals this one followed by `later`."""
        if self is View.whole(self.shape):
            return later
        axes, starts, steps = [], [], []
        for axis, start, step in zip(later.axes, later.starts, later.steps, strict=True):
            mine = self.steps[axis]
            axes.append(self.axes[axis])
            starts.append(self.starts[axis] + mine * start)
            steps.append(mine * step)
        return View(later.shape, tuple(axes), tuple(starts), tuple(steps))

    def locate(self, strides: Sequence[int]) -> tuple[int, list[int]]:
        """The offset and strides of this view of an array with `strides`."""
        offset, walked = 0, []
        for axis, start, step in zip(self.axes, self.starts, self.steps, strict=True):
            offset += start * strides[axis]
            walked.append(step * strides[axis])
        return offset, walked

    def scatter(self, strides: Sequence[int]) -> tuple[int, list[int]]:
        """For flips and a permutation: the offset and strides that visit a result with `strides` in input order."""
        offset, walked = 0, list(strides)
        for axis, start, step, stride in zip(self.axes, self.starts, self.steps, strides, strict=True):
            offset += start * stride
            walked[axis] = step * stride
        return offset, walked

    def split(self) -> tuple[View, View]:
        """A plain crop and the flips and permutation after it, which together equal this view."""
        lows, sizes = list(self.starts), list(self.shape)
        for size, axis, start, step in zip(*self, strict=True):
            lows[axis], sizes[axis] = start if step > 0 else start - size + 1, size
        ends = tuple(0 if step > 0 else size - 1 for size, step in zip(self.shape, self.steps, strict=True))
        return View.crop(tuple(lows), tuple(sizes)), View(self.shape, self.axes, ends, self.steps)

    @property
    def matrix(self) -> np.ndarray:
        """The homogeneous matrix from output indices to input indices. It is shared: do not write to it."""
        return _view_matrix(self.axes, self.starts, self.steps)


@lru_cache(1024)
def _view_matrix(axes: Shape, starts: Shape, steps: Shape) -> np.ndarray:
    matrix = np.zeros((len(axes) + 1,) * 2)
    matrix[-1, -1] = 1
    for column, axis in enumerate(axes):
        matrix[axis, column], matrix[axis, -1] = steps[column], starts[column]
    return matrix


def contiguous_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@dataclass(eq=False)
class Dense:
    """A float32 array that ops read beside their input: what `ops` make of `source`, on the device that needs it.

    Without a `source` it is the input itself at an earlier point, where an `Apply` of `keep` stood.
    """

    full_shape: Shape
    source: torch.Tensor | None = None
    ops: Sequence[Op] = ()
    shared: bool = False  # whether it is worth holding on to for other keys
    result: torch.Tensor | None = None  # contiguous; set before the ops that read it run

    def keep(self, data: torch.Tensor) -> torch.Tensor:
        self.result = data.contiguous()
        return data


class Field(NamedTuple):
    """An operand with a value per voxel: `(c, *i)` reads element `offset + dot(strides, (c, *i))` of `dense`."""

    dense: Dense
    offset: int
    strides: Shape  # the channel's first

    @staticmethod
    def of(dense: Dense) -> Field:
        """All of `dense`, repeated along its axes of size 1."""
        axes = zip(dense.full_shape, contiguous_strides(dense.full_shape), strict=True)
        return Field(dense, 0, tuple([stride if size > 1 else 0 for size, stride in axes]))

    def viewed(self, view: View) -> Field:
        offset, strides = view.locate(self.strides[1:])
        return Field(self.dense, self.offset + offset, (self.strides[0], *strides))


class Displacement(NamedTuple):
    """Adds `directions @ field[:, *i]` to a `Warp`'s coordinates for output `i`. Both have a row for each axis."""

    field: Field
    directions: np.ndarray

    def viewed(self, view: View) -> Displacement:
        return Displacement(self.field.viewed(view), self.directions)


class Padding(IntEnum):
    """What a `Warp` reads outside its input."""

    ZEROS = 0
    BORDER = 1
    REFLECTION = 2  # about the outer faces of the edge voxels
    MIRROR = 3  # about their centres


class Warp(NamedTuple):
    """Resampling along a homogeneous `matrix` from output indices to input coordinates, as `grid_sample` does it.

    Without `linear` the nearest voxel is copied, and ties go to the even index.
    """

    shape: Shape
    matrix: np.ndarray
    linear: bool
    padding: Padding
    displacement: Displacement | None = None


@dataclass(frozen=True, eq=False)
class Taps:
    """One axis of a `Filter`: output `i` is `sum(weights[k, i] * input[first[i] + k] for k < count[i]) / divisor[i]`.

    Taps may reach up to `len(weights)` voxels past either end of the input, where they read zero. Sums are divided
    last so that the mean of equal integers is exact. Without `weights`, output `i` is a copy of `input[first[i]]`,
    or the filter's `fill` where `count[i]` is 0.
    """

    first: np.ndarray
    count: np.ndarray
    weights: np.ndarray | None = None
    divisor: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.first)

    @staticmethod
    def copying(indices: np.ndarray) -> Taps:
        """Copy the voxels at `indices`; -1 stands for the fill."""
        return Taps(np.maximum(indices, 0), (indices >= 0).astype(np.int32))

    def pick(self, rows: np.ndarray) -> Taps:
        """The outputs at `rows`; -1 stands for an output without taps."""
        return Taps(
            self.first[rows],
            np.where(rows >= 0, self.count[rows], 0),
            None if self.weights is None else self.weights[:, rows],
            None if self.divisor is None else self.divisor[rows],
        )

    @cached_property
    def step(self) -> int:
        """How far apart the voxels lie that these taps copy. 0 if that varies, or if they do more than copy."""
        steps = np.diff(self.first) if len(self) > 1 else np.ones(1, int)
        return int(steps[0]) if self.weights is None and self.count.all() and (steps == steps[0]).all() else 0

    @cached_property
    def packed(self) -> np.ndarray:
        """`first` and `count` as int32, then `divisor` and `weights` as float32: one array with a row for each."""
        rows = np.empty((2 if self.weights is None else 3 + len(self.weights), len(self)), np.int32)
        rows[0], rows[1] = self.first, self.count
        if self.weights is not None:
            floats = rows.view(np.float32)
            floats[2], floats[3:] = 1 if self.divisor is None else self.divisor, self.weights
        return rows


class Filter(NamedTuple):
    """A separable map with `Taps` for each axis: padding, resizing or smoothing. All axes have weights, or none."""

    taps: tuple[Taps, ...]
    fill: float = 0.0
    as_warp: Warp | None = None  # the same geometry, for merging with its neighbours under `lazy=True`
    pads: bool = True  # if not, the padding of `as_warp` gives way to that of a neighbour

    @property
    def shape(self) -> Shape:
        return tuple([len(taps.first) for taps in self.taps])

    @property
    def linear(self) -> bool:
        return self.taps[0].weights is not None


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
    # Called with the result, the tensor, and the view of it that was measured.
    report: Callable[[torch.Tensor, torch.Tensor, View], None] | None = None
    # Set when the op runs, on the data's device: a contiguous row of `Statistic`s per channel, or one for all.
    result: torch.Tensor | None = None


class Measured(NamedTuple):
    """An operand that stays on the device: `scale * statistic + offset`."""

    measure: Measure
    statistic: Statistic
    scale: float | list[float] = 1.0  # a list has a value per channel
    offset: float = 0.0


Operand = float | Measured | list[float]  # a list has a value per channel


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
    CURVE = 10  # the polyline through the first c + 1 values of the field's array, spread over x from a to a + b


class Stream(NamedTuple):
    """Counter-based random numbers: voxel `(c, *i)` gets Philox2x32-10 of `counter + dot(strides, (c, *i))`.

    So a voxel's number depends neither on the backend nor on the views that are fused with the op.
    """

    key: int
    counter: int
    strides: Shape  # the channel's first

    def viewed(self, view: View) -> Stream:
        offset, strides = view.locate(self.strides[1:])
        return Stream(self.key, self.counter + offset, (self.strides[0], *strides))


class Region(NamedTuple):
    """The voxels in any of `boxes`, or those `outside` them all. A box is its first corner and the one past its end."""

    boxes: tuple[tuple[Shape, Shape], ...]
    outside: bool = False

    def viewed(self, view: View) -> Region:
        boxes = []
        for lows, highs in self.boxes:
            spans = [
                (lows[axis] - start, highs[axis] - start)
                if step > 0
                else (start + 1 - highs[axis], start + 1 - lows[axis])
                for axis, start, step in zip(view.axes, view.starts, view.steps, strict=True)
            ]
            boxes.append((tuple([low for low, _ in spans]), tuple([high for _, high in spans])))
        return Region(tuple(boxes), self.outside)


class Pointwise(NamedTuple):
    """One formula for each voxel, or for those of a `region`. The defaults leave `Code.SCALE` without effect.

    It has a `stream` or a `field`, not both. A field need only reach as far as the smallest box around the region.
    """

    code: Code
    a: Operand = 0.0
    b: Operand = 1.0
    c: Operand = 1.0
    d: Operand = 0.0
    stream: Stream | None = None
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


class Cast(NamedTuple):
    """A conversion as `Tensor.to` does it."""

    dtype: torch.dtype


class Apply(NamedTuple):
    """Work that torch does as well as a kernel would. `function` must not write to its argument, nor read it back."""

    function: Callable[[torch.Tensor], torch.Tensor]
    full_shape: Shape  # of the result, channels included
    dtype: torch.dtype
    interpolates: bool = False
    free: bool = False  # whether it touches no voxel


class Selection(NamedTuple):
    """The voxels at which a label's channels from `start` to `stop` all hold `value`, or without `equal` the others.

    It is no op: crops count such voxels. If `masked`, only those count where an image exceeds a threshold.
    """

    start: int
    stop: int
    value: int
    equal: bool
    masked: bool


Op = View | Warp | Filter | Measure | Pointwise | Cast | Apply
