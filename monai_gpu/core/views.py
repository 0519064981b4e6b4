"""Crops, flips and turns, as matrices from output indices to input indices."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from monai_gpu.core.rows import Each, Shape, as_shapes, identity, shared, take


class View:
    """A crop, flips and a permutation of the axes.

    Attributes:
        shape: of the result, for all rows or for each.
        matrix: homogeneous, for all rows or for each. It holds whole numbers, and is never written to.
    """

    __slots__ = ("matrix", "shape")

    def __init__(self, shape: Any, matrix: np.ndarray) -> None:
        self.shape, self.matrix = shape, matrix

    @staticmethod
    def of(shape: Shape, axes: Shape, starts: Shape, steps: Shape) -> View:
        """The view whose output axis `k` walks input axis `axes[k]` from `starts[k]` by `steps[k]`, 1 or -1."""
        matrix = np.zeros((len(axes) + 1,) * 2)
        matrix[-1, -1] = 1
        for column, axis in enumerate(axes):
            matrix[axis, column], matrix[axis, -1] = steps[column], starts[column]
        return View(shape, matrix)

    @staticmethod
    def whole(shape: Any) -> View:
        return View(shape, identity(len(shape[0] if type(shape) is Each else shape)))

    @staticmethod
    def crop(starts: Any, shape: Any) -> View:
        return View(shape, translation(starts))

    @staticmethod
    @lru_cache(1024)
    def flip(shape: Shape, axes: Shape) -> View:
        every = tuple(range(len(shape)))
        starts = tuple(shape[axis] - 1 if axis in axes else 0 for axis in every)
        return View.of(shape, every, starts, tuple(-1 if axis in axes else 1 for axis in every))

    @staticmethod
    @lru_cache(1024)
    def rot90(shape: Shape, k: int, plane: tuple[int, int]) -> View:
        """The view that `torch.rot90` copies."""
        a, b = plane
        flipped = View.flip(shape, ((), (b,), (a, b), (a,))[k % 4])
        if k % 2 == 0:
            return flipped
        order = [{a: b, b: a}.get(axis, axis) for axis in range(len(shape))]
        return View(tuple(shape[axis] for axis in order), flipped.matrix[:, [*order, -1]])

    @staticmethod
    def stack(views: View | Each) -> View:
        """One view with the rows of `views`."""
        if isinstance(views, View):
            return views
        return View(shared(Each([view.shape for view in views])), np.array([view.matrix for view in views]))

    def for_rows(self, rows: np.ndarray | int) -> View:
        return View(shared(take(self.shape, rows)), take_matrices(self.matrix, rows))

    @property
    def rank(self) -> int:
        return self.matrix.shape[-1] - 1

    @property
    def is_identity(self) -> bool:
        """Whether it is known, without a look at its numbers, to leave every index as it is."""
        return self.matrix is identity(self.matrix.shape[-1] - 1)

    def then(self, later: View) -> View:
        """The one view that equals this one followed by `later`."""
        return later if self.is_identity else View(later.shape, self.matrix @ later.matrix)

    def where(self, flags: np.ndarray) -> View:
        """This view for the rows whose `flags` are set. The others keep their indices."""
        return View(self.shape, np.where(flags[:, None, None], self.matrix, identity(self.rank)))

    def walk(self, strides: np.ndarray) -> np.ndarray:
        """The strides and then the offset of this view of arrays with spatial `strides`."""
        walked: np.ndarray = strides[..., None, :].astype(np.float64) @ self.matrix[..., :-1, :]
        return walked[..., 0, :].astype(np.int64)

    def split(self) -> tuple[View, View]:
        """A plain crop and the flips and permutation after it, which together equal this view."""
        if self.is_identity:
            return self, self
        turn, shape = self.matrix[..., :-1, :-1], np.array(self.shape)[..., None]
        lows = self.matrix[..., :-1, -1] + (np.minimum(turn, 0) @ (shape - 1))[..., 0]
        crop = View.crop(lows, as_shapes((np.abs(turn) @ shape)[..., 0]))
        return crop, View(self.shape, self.matrix - (crop.matrix - identity(self.rank)))

    def inverse(self, shape: Any) -> View:
        """For flips and a permutation: the view back to the input, which has `shape`."""
        return View(shape, np.linalg.inv(self.matrix))

    def axes(self) -> list[tuple[int, int, int]]:
        """For one row: the input axis, the start and the step of each output axis."""
        *rows, _ = self.matrix.tolist()
        found = [(column, axis, row) for axis, row in enumerate(rows) for column in range(len(rows)) if row[column]]
        return [(axis, int(row[-1]), int(row[column])) for column, axis, row in sorted(found)]

    @property
    def starts(self) -> np.ndarray:
        """The input indices of the first voxel."""
        return self.matrix[..., :-1, -1].astype(np.int64)


def translation(offsets: Any) -> np.ndarray:
    """The homogeneous matrix that adds `offsets`, or one for each of their rows."""
    offsets = np.asarray(offsets)
    *rows, rank = offsets.shape
    matrix = np.empty((*rows, rank + 1, rank + 1))
    matrix[...] = identity(rank)
    matrix[..., :-1, -1] = offsets
    return matrix


_last_product: list[tuple[Any, Any, Any]] = [(None, None, None)]


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, of matrices that are never written to. The keys of a step mostly ask for the same one."""
    known = _last_product[0]
    if known[0] is not left or known[1] is not right:
        known = _last_product[0] = left, right, left @ right
    return known[2]


def take_matrices(matrices: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    return matrices if matrices.ndim == 2 else matrices.take(rows, 0)


@lru_cache(1024)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
