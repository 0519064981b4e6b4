"""Arrays that ops read beside their input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.rows import Each, Shape, as_array, each, shared, take
from monai_gpu.core.views import View, contiguous_strides

if TYPE_CHECKING:
    from monai_gpu.core.ops import Op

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
