"""One key of one sample on its way through a chain."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.core.executor import execute
from monai_gpu.core.ops import Apply, Cast, Filter, Measure, Op, Pointwise, Shape, View, Warp
from monai_gpu.core.planner import arithmetic_dtype, is_mergeable, merge_geometry
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.origins import Origin
from monai_gpu.utils.arrays import HostArray, for_reading, plain_torch
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.memory import allocate


class Volume:
    """A plain tensor that is never written to, the ops that wait to be applied to it, and what they will give.

    Attributes:
        stored: what the ops start from. `execute` takes it, and reads only the window that they need.
        shape: of the result, channels first. `dtype` and `device` are the result's too.
        metadata: None if the result is a plain tensor.
        step: the transform that is being lowered. `key` and `slot` are this volume's key and its place in `step.keys`.
        checked: whether it was found to be an image, and only steps for images have met it since.
        authors: the transforms behind each op.
        resized_by: the last transform that changed the shape.
        origin: set while `stored` is data that a loader keeps between batches.
    """

    __slots__ = (
        *("stored", "ops", "shape", "dtype", "device", "metadata"),
        *("step", "key", "slot", "checked", "authors", "resized_by", "origin", "_merged", "_seen", "_seen_dtype"),
    )

    def __init__(self, data: torch.Tensor | np.ndarray) -> None:
        self.metadata: Metadata | None = None
        if isinstance(data, MetaTensor):
            self.metadata = Metadata(vars(data), type(data))
            with plain_torch():
                data = data.as_subclass(torch.Tensor) if data.requires_grad else data.data  # at half the cost
        stored = for_reading(data) if isinstance(data, np.ndarray) else data
        self._restart(stored)
        self.shape: Shape = tuple(stored.shape)
        self.dtype: torch.dtype = stored.dtype
        self.device: torch.device = stored.device
        self.step: Any = None
        self.key: Hashable = None
        self.slot, self.checked = 0, False
        self.resized_by: Any = None

    def _restart(self, stored: torch.Tensor | HostArray) -> None:
        self.stored = stored
        self.origin: Origin | None = None
        self.ops: list[Op] = []
        self.authors: list[tuple[Any, ...]] = []
        self._merged = self._seen = 0
        self._seen_dtype = stored.dtype

    @property
    def source(self) -> torch.Tensor:
        """`stored` as a tensor, which may take a copy of all of it."""
        return self.stored.whole if isinstance(self.stored, HostArray) else self.stored

    @property
    def size(self) -> Shape:
        """The spatial shape."""
        return self.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _add(self, op: Op, shape: Shape | None = None) -> None:
        self.ops.append(op)
        self.authors.append((self.step,))
        if shape is not None and shape != self.shape:
            self.shape, self.resized_by = shape, self.step

    def view(self, view: View) -> None:
        self._add(view, (self.shape[0], *view.shape))
        if self.metadata:
            self.metadata.moves.append(view)

    def resample(self, op: Warp | Filter) -> None:
        """Add `op`. The caller says with `move` what becomes of the affine, as MONAI does not always follow the op."""
        self._add(op, self.shape[:1] + op.shape)
        if op.linear:
            self.dtype = arithmetic_dtype(self.dtype)

    def move(self, index_map: View | np.ndarray) -> None:
        if self.metadata:
            self.metadata.moves.append(index_map)

    def measure(self, channel_wise: bool = False, nonzero: bool = False) -> Measure:
        measure = Measure(bool(channel_wise), bool(nonzero))
        self._add(measure)
        return measure

    def compute(self, *ops: Pointwise) -> None:
        """Add `ops`. As with torch and a Python float, floats keep their dtype and all else becomes float32."""
        before, self.dtype = self.dtype, arithmetic_dtype(self.dtype)
        for op in ops:
            self._add(op)
        if before.is_floating_point:
            self.cast(before)

    def cast(self, dtype: torch.dtype | None) -> None:
        if dtype is not None and dtype is not self.dtype:
            self._add(Cast(dtype))
            self.dtype = dtype

    def apply(self, op: Apply) -> None:
        self._add(op, op.full_shape)
        self.dtype = op.dtype

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """Have the ops run on `device`. Nothing is copied yet, so a later crop still decides what is."""
        self.device = device
        self.cast(dtype)
        self.cast(supported_dtype(self.dtype, device))

    def fork(self) -> Volume:
        twin = object.__new__(Volume)
        for name in Volume.__slots__:
            setattr(twin, name, getattr(self, name))
        twin.ops, twin.authors = self.ops.copy(), self.authors.copy()
        twin.metadata = self.metadata and self.metadata.fork()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Volume:
        return self.fork()

    def compute_on(self, device: torch.device, backend: str | None) -> torch.Tensor:
        """The result so far, in memory of its own."""
        result = allocate(self.shape, self.dtype, device)
        execute([(self.stored, self.ops)], lambda _: result, device, backend)
        return result

    def settle(self, backend: str | None) -> None:
        """Run the waiting ops now, and go on from their result."""
        if self.ops:
            self._restart(self.compute_on(self.device, backend))

    def interrupts_geometry(self) -> bool:
        """Whether an op that cannot be merged was added since `mark` was last called."""
        return not all(map(is_mergeable, self.ops[self._seen :]))

    def mark(self) -> None:
        self._seen, self._seen_dtype = len(self.ops), self.dtype

    def merge(self, overrides: Mapping[str, Any]) -> None:
        """Merge the geometry from the last merge up to the mark, and keep later ops out of any future merge.

        Args:
            overrides: fields to replace in the warps that result.
        """
        span = slice(self._merged, self._seen)
        run = self.ops[span]
        merged = [op._replace(**overrides) if type(op) is Warp else op for op in merge_geometry(run, bool(overrides))]
        if len(merged) != len(run) or any(map(operator.is_not, merged, run)):
            merged.append(Cast(self._seen_dtype))  # a warp that changed its mode no longer gives that by itself
            self.authors[span] = [tuple(step for steps in self.authors[span] for step in steps)] * len(merged)
            self.ops[span] = merged
        self.mark()
        self._merged = self._seen
