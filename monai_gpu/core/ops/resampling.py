"""The ops that move voxels between grids."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import affine_grid, grid_sample

from monai_gpu.core.ops.fields import Field, Index
from monai_gpu.core.rows import Each, Shape, each, first, shared, take
from monai_gpu.core.views import View, take_matrices
from monai_gpu.utils.caching import array_cache
from monai_gpu.utils.devices import full_precision

_FLOAT = struct.Struct("f").pack
_FEWEST_POINTS = 64  # torch multiplies fewer with another kernel, which may round otherwise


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
            self.shape = shared(each(_lengths, self.taps))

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


def _lengths(taps: tuple[Taps, ...]) -> Shape:
    return tuple([len(axis.first) for axis in taps])


class Sampling(NamedTuple):
    """How `grid_sample` is called. `mode` is one of `warp_mode`'s, and `dtype` that of the coordinates."""

    mode: str
    padding: Padding
    align_corners: bool
    dtype: torch.dtype

    def __call__(self, source: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        mode = "bilinear" if self.mode == "linear" else self.mode
        return grid_sample(source[None], points[None], mode, self.padding.name.lower(), self.align_corners)[0]


class Grid(NamedTuple):
    """The points of `shape` that `affine_grid` makes of `theta`, and how they are sampled."""

    theta: torch.Tensor
    shape: Shape
    sampling: Sampling

    def axes(self) -> list[torch.Tensor]:
        """The coordinates from -1 to 1 that `affine_grid` starts from, along each axis."""
        return [grid_line(1, 0, length, 2, self.sampling)[0, :, 0] for length in self.shape]


@full_precision()
def grid_line(scale: float, offset: float, length: int, rank: int, sampling: Sampling) -> torch.Tensor:
    """The `length` points of an `affine_grid` along its last axis. Their other coordinates are 0."""
    theta, align_corners = torch.zeros(1, rank, rank + 1, dtype=sampling.dtype, device="cpu"), sampling.align_corners
    theta[0, 0, 0], theta[0, 0, -1] = scale, offset
    across = [max(2, _FEWEST_POINTS // length), 2][: rank - 1]
    if length == 1 and align_corners:  # torch warns of these, and puts the one point at 0
        theta[0, 0, 0], length, align_corners = 0, 1, False
    points = affine_grid(theta, [1, 1, *across, length], align_corners)
    return points[0, :1] if rank == 2 else points[0, :1, :1]
