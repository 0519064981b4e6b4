"""The few operations that every lowered transform is written in.

An op acts on the rows of a group: channel-first samples with two or three spatial axes. Shapes and axes here are the
spatial ones. Its values are shared by all rows, or have one for each, as `rows` describes; `for_rows` picks some.
Ops that compute (a linear `Warp`, a weighted `Filter`, `Pointwise`) give float64 for float64 and float32 for all
else; the others keep the dtype.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.rows import Each, Shape, as_array, each, first, shared, take
from monai_gpu.core.tensors import split_shape
from monai_gpu.core.views import View, contiguous_strides, take_matrices
from monai_gpu.utils.caching import array_cache

CHANNEL_SOFTMAX = partial(torch.softmax, dim=0)
_FLOAT = struct.Struct("f").pack
Index = np.ndarray | int


def viewed_layout(offset: Any, strides: Any, view: View) -> tuple[Any, Any]:
    """Where element `offset + dot(strides, (c, *i))` lies for the indices `i` of `view`."""
    strides = np.asarray(strides)
    walked = view.walk(strides[..., 1:])
    result = np.empty_like(walked)
    result[..., 0], result[..., 1:] = strides[..., 0], walked[..., :-1]
    if walked.ndim == 1:
        return offset + int(walked[-1]), tuple(result.tolist())
    return offset + walked[:, -1], result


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

    dense: Any  # a `Dense`, or one for each row
    offset: Any
    strides: Any  # the channel's first

    @staticmethod
    def of(dense: Dense | Each) -> Field:
        """All of `dense`, repeated along its axes of size 1."""
        return Field(dense, 0, as_array(shared(each(_repeating_strides, dense))))

    def viewed(self, view: View) -> Field:
        return Field(self.dense, *viewed_layout(self.offset, self.strides, view))

    def for_rows(self, rows: Index) -> Field:
        return Field(*(take(value, rows) for value in self))


def _repeating_strides(dense: Dense) -> Shape:
    axes = zip(dense.full_shape, contiguous_strides(dense.full_shape), strict=True)
    return tuple([stride if size > 1 else 0 for size, stride in axes])


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of what an op computes from `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def class_dtype(classes: int) -> torch.dtype:
    return torch.uint8 if classes <= 256 else torch.int32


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

    @property
    def follows_places(self) -> bool:
        """Whether it matters where a voxel is."""
        return bool(self.stream or self.field or self.region)

    def viewed(self, view: View) -> Pointwise:
        """The op that does after `view` what this one does before it."""
        if not self.follows_places:
            return self
        return self._replace(
            stream=self.stream and self.stream.viewed(view),
            field=self.field and self.field.viewed(view),
            region=self.region and self.region.viewed(view),
            factors=self.factors and self.factors.viewed(view),
        )

    def for_rows(self, rows: Index) -> Pointwise:
        return Pointwise._make([one if one is None or type(one) is float else take(one, rows) for one in self])


class Cast(NamedTuple):
    """A conversion as `Tensor.to` does it."""

    dtype: torch.dtype


class Displacement(NamedTuple):
    """Adds `directions @ field[:, *i]` to a `Warp`'s coordinates for output `i`. Both have a row for each axis."""

    field: Field
    directions: np.ndarray

    def for_rows(self, rows: Index) -> Displacement:
        return Displacement(self.field.for_rows(rows), take_matrices(self.directions, rows))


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

    shape: Any
    matrix: np.ndarray
    linear: bool
    padding: Padding
    displacement: Displacement | None = None

    def viewed(self, view: View) -> Warp:
        """The warp that gives `view` of this one's result."""
        shifts = self.displacement and self.displacement._replace(field=self.displacement.field.viewed(view))
        return Warp(view.shape, self.matrix @ view.matrix, self.linear, self.padding, shifts)

    def for_rows(self, rows: Index) -> Warp:
        shape, matrix = shared(take(self.shape, rows)), take_matrices(self.matrix, rows)
        return Warp(shape, matrix, self.linear, self.padding, take(self.displacement, rows))


@dataclass(eq=False)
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
    unrounded: np.ndarray | None = None  # the float64 weights that `weights` stand for, if those were rounded
    slides: bool = False  # whether `sliding` made them

    def __len__(self) -> int:
        return len(self.first)

    @property
    def nbytes(self) -> int:
        """An upper bound, which leaves room for `packed`."""
        return 36 * len(self.first) + (0 if self.weights is None else 4 * self.weights.nbytes)

    @staticmethod
    def copying(indices: np.ndarray) -> Taps:
        """Copy the voxels at `indices`; -1 stands for the fill."""
        return Taps(np.maximum(indices, 0), (indices >= 0).astype(np.int32))

    @staticmethod
    def sliding(size: int, kernel: Sequence[float]) -> Taps:
        """One centred `kernel` for each of `size` outputs. A blur draws new ones for each row, so they come packed."""
        if (beyond := len(kernel) // 2 - size + 1) > 0:  # these taps would read nothing but zeros
            kernel = kernel[beyond:-beyond]
        first, count, head = _sliding(size, len(kernel))
        memory = bytearray().join([head, *[_FLOAT(weight) * size for weight in kernel]])
        packed = np.ndarray((3 + len(kernel), size), np.int32, memory)
        taps = Taps(first, count, np.ndarray((len(kernel), size), np.float32, memory, len(head)), slides=True)
        taps.packed = packed
        return taps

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


@array_cache(256)
def _sliding(size: int, width: int) -> tuple[np.ndarray, np.ndarray, memoryview]:
    taps = Taps(np.arange(size) - width // 2, np.full(size, width), np.zeros((0, size)))
    return taps.first, taps.count, taps.packed.data.cast("B")


@dataclass(slots=True, eq=False)
class Filter:
    """A separable map with `Taps` for each axis: padding, resizing or smoothing. All axes have weights, or none."""

    taps: Any  # a tuple of `Taps`, or one for each row
    fill: float = 0.0
    as_warp: Any = None  # the same geometry, for merging with its neighbours under `lazy=True`
    pads: Any = True  # if not, the padding of `as_warp` gives way to that of a neighbour
    shape: Any = None

    def __post_init__(self) -> None:
        if self.shape is None:
            self.shape = shared(each(lambda axes: tuple(map(len, axes)), self.taps))

    @staticmethod
    def stack(filters: Filter | Each) -> Filter:
        """One filter with the rows of `filters`, which have one fill."""
        filters = shared(filters)
        if isinstance(filters, Filter):
            return filters
        taps, warps, pads, shapes = map(
            Each, zip(*[(f.taps, f.as_warp, f.pads, f.shape) for f in filters], strict=True)
        )
        return Filter(taps, filters[0].fill, warps[0] and warps, shared(pads), shared(shapes))

    @property
    def linear(self) -> bool:
        return first(self.taps)[0].weights is not None

    def for_rows(self, rows: Index) -> Filter:
        if type(self.taps) is not Each:
            return self
        pads, shape = shared(take(self.pads, rows)), shared(take(self.shape, rows))
        warp = take(self.as_warp, rows) if type(self.as_warp) is Each else self.as_warp
        return Filter(take(self.taps, rows), self.fill, warp, pads, shape)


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

    @property
    def shape(self) -> Any:
        return shared(each(lambda shape: split_shape(shape)[1], self.full_shape))

    def for_rows(self, rows: Index) -> Apply:
        function, shape = take(self.function, rows), shared(take(self.full_shape, rows))
        operands = self.operands and tuple(lines[np.atleast_1d(rows)] for lines in self.operands)
        return self._replace(function=function, full_shape=shape, operands=operands)


class Argmax(NamedTuple):
    """One channel with the number of the highest channel. The first wins a tie, and the first NaN beats all."""

    dtype: torch.dtype  # the `class_dtype` of the channels


Op = View | Warp | Filter | Measure | Pointwise | Cast | Apply | Argmax
