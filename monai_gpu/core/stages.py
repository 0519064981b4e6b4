"""What the planner makes of ops. Each stage is for the rows of its `mask`, and has values for those alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.ops import Apply, Cast, Dense, Filter, Measure, Op, Pointwise, Warp
from monai_gpu.core.rows import Entry, Shape, distinct, take
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View

_SOFTMAX_TIE = 2.0**-25  # scores that are no further apart come out of a float32 softmax equal
_BLEND_TIE = 2.0**-21  # the share by which float32 may part blends that are equal in MONAI's float64
Ties = tuple[float, float]  # scores tie if they are no further apart than this share of their size plus this gap


class Instruction(NamedTuple):
    """A pointwise op of a pass, for the rows whose `gate` is set. None is for all."""

    op: Pointwise
    gate: np.ndarray | None = None


@dataclass(slots=True)
class Pass:
    """One read and one write: `window` of the input, `sampler`, `crop`, `program`, `turn`, and a cast to `dtype`."""

    mask: int
    channels: Shape
    window: View
    dtype: torch.dtype
    arithmetic: torch.dtype | None = None  # None where voxels are only moved and cast
    sampler: Warp | Filter | None = None  # pads at the window's edge
    crop: View | None = None  # like `turn`, only after a Filter: a Warp takes later views into its matrix
    program: Sequence[Instruction] = ()
    turn: View | None = None
    entries: Sequence[Entry] = ()  # the ops that it carries out
    prologue: Pass | None = None  # whose program and cast come before the sampler; backends never meet one

    @property
    def visited(self) -> Any:
        """The spatial shape that a kernel walks through."""
        return (self.crop or self.sampler or self.window).shape

    @property
    def size(self) -> Any:
        """The spatial shape of the result."""
        return self.turn.shape if self.turn else self.visited

    def needs(self) -> list[Dense]:
        """What the sampler and the program read beside the window."""
        needed: list[Dense] = []
        for op, gate in self.program:
            if op.field:
                needed += distinct(op.field.dense if gate is None else take(op.field.dense, gate.nonzero()[0]))
        if type(self.sampler) is Warp and self.sampler.displacement:
            needed += distinct(self.sampler.displacement.field.dense)
        return needed


@dataclass(slots=True)
class Reduction:
    """One read and no write: `measure` of a `window` of the input, which stays the input of the next stage."""

    mask: int
    window: View
    measure: Measure
    entries: Sequence[Entry] = ()


@dataclass(slots=True)
class Application:
    """An `Apply`, one row at a time."""

    mask: int
    op: Apply
    entries: Sequence[Entry] = ()


@dataclass(slots=True, frozen=True)
class Contest:
    """One row's argmax of what `ops` make of its scores. They treat all channels alike, and give `size` and `dtype`.

    A `softmax` that follows them is not computed: it keeps the order of the scores, unless they are nearly equal or
    one is NaN or infinite.
    """

    ops: Sequence[Op]
    size: Shape
    dtype: torch.dtype
    softmax: bool

    @property
    def ties(self) -> Ties:
        last = [op for op in self.ops if type(op) not in (View, Cast)][-1:]
        is_blended = self.dtype is torch.float32 and any(type(op) in (Warp, Filter) for op in last)
        return _BLEND_TIE * is_blended, _SOFTMAX_TIE * self.softmax


@dataclass(slots=True)
class Upload:
    """A `box` of a `source` that the device cannot read as it is, copied there as `dtype`. A row's first stage."""

    mask: int
    source: Tensors
    box: View
    dtype: torch.dtype


Stage = Pass | Reduction | Application | Upload
