"""Runs a step that has no lowering: one sample at a time, on a finished copy."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.transforms.lazy.functional import apply_pending_transforms

from monai_gpu.batch.materialize import materialize, materialize_column
from monai_gpu.batch.order import is_monais
from monai_gpu.core.rows import FAILED_ROW, Each
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.reading import can_trace
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.nested import leaves, map_leaves

_BUFFER_BYTES = 1 << 30  # anything larger is a source that a function looked up, not a buffer that it fills


@dataclass(slots=True)
class Fallbacks:
    """The steps of one batch that fall back.

    Attributes:
        lazy: None leaves it to each transform's own flag.
        ran: whether any has.
        resized_by: for each key, the last one that changed its shape.
    """

    context: Context
    strict: bool
    lazy: bool | None = False
    ran: bool = False
    resized_by: dict[Hashable, Any] = field(default_factory=dict)

    def __call__(self, transform: Any, group: Group, reason: str, unpack: bool) -> Group:
        if self.strict:
            raise RuntimeError(
                f"{name_step(transform)} would run one sample at a time, because {reason}. Move it before the copy "
                "to the device, replace it, or pass strict=False."
            )
        return self.run(lambda sample: self._call(transform, sample, unpack), group, f"{name_step(transform)} needs it")

    def finished(self, group: Group, reason: str) -> Group:
        """The samples of `group` with all ops applied, in memory that a step may write to."""
        if group.private:
            return group
        self.context.end_runs(group.volumes())
        return Group(group.paths, Each(materialize(group, self.context, reason)), private=True)

    def run(self, function: Callable[[Any], Any], group: Group, reason: str) -> Group:
        """The group of what `function` makes of each sample, which it may write to. An error notes its row."""
        self.ran, samples, results = True, self.finished(group, reason).data, Each()
        for row in range(len(samples)):  # not `each`, which would take a StopIteration for the end
            sample, samples[row] = samples[row], None
            try:
                results.append(function(sample))
            except Exception as error:
                vars(error)[FAILED_ROW] = row
                raise
        return Group(group.paths, results, private=True)

    def _call(self, transform: Any, data: Any, unpack: bool) -> Any:
        given = list(filter(can_trace, leaves(data))) if _runs_user_code(transform) else None
        before = _shapes(data)
        overrides = self.context.overrides if self.context.lazy else None  # only MONAI's lazy mode can follow these
        options = {"lazy": self.lazy if overrides else False} if isinstance(transform, mt.LazyTrait) else {}
        data = transform(*data, **options) if unpack and isinstance(data, tuple) else transform(data, **options)
        if overrides:
            data = apply_pending_transforms(data, None, dict(overrides))
        if given is not None:
            data = self._without_buffers(data, given)
        after = _shapes(data[0] if isinstance(data, list) and data else data)
        self.resized_by |= {key: transform for key, shape in after.items() if before.get(key) != shape}
        return data

    def _without_buffers(self, data: Any, given: list[Any]) -> Any:
        """`data` in new containers, with copies of the arrays that a user's function put there: it may reuse those."""
        known, quiet = set(map(_address, given)), replace(self.context, watch=None)

        def own(leaf: Any) -> Any:
            is_buffer = _is_writable(leaf) and _address(leaf) not in known and _nbytes(leaf) <= _BUFFER_BYTES
            return materialize_column(Each([leaf]), quiet)[0] if is_buffer else leaf

        return map_leaves(own, data)


def _is_writable(item: Any) -> bool:
    return can_trace(item) and (not isinstance(item, np.ndarray) or item.flags.writeable)


def _address(array: Any) -> Any:
    with plain_torch():
        return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def _nbytes(array: Any) -> Any:
    with plain_torch():
        return array.nbytes


def _runs_user_code(transform: Any) -> bool:
    return isinstance(transform, (mt.Lambda, mt.Lambdad)) or not is_monais(transform)


def _items(data: Any) -> dict[Hashable, Any]:
    return dict(data) if isinstance(data, Mapping) else {None: data}


def _shapes(data: Any) -> dict[Hashable, Any]:
    with plain_torch():
        return {key: item.shape for key, item in _items(data).items() if hasattr(item, "shape")}
