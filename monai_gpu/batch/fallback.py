"""Runs a step that has no lowering: one sample at a time, on a finished copy."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.transforms.lazy.functional import apply_pending_transforms

from monai_gpu.batch.materialize import materialize, materialize_column
from monai_gpu.core.rows import Each
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.reading import can_trace
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.errors import name_step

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

    def run(self, function: Callable[[Any], Any], group: Group, reason: str) -> Group:
        """The group of what `function` makes of each sample, which it may write to. An error notes its `row`."""
        self.ran, samples, results = True, group.data, Each()
        if not group.private:
            self.context.end_runs(group.volumes())
            samples = materialize(group, self.context, reason)
        for row in range(len(samples)):  # not `each`, which would take a StopIteration for the end
            sample, samples[row] = samples[row], None
            try:
                results.append(function(sample))
            except Exception as error:
                vars(error)["row"] = row
                raise
        return Group(group.paths, results, private=True)

    def _call(self, transform: Any, data: Any, unpack: bool) -> Any:
        given, before = _items(data), _shapes(data)
        overrides = self.context.overrides if self.context.lazy else None  # only MONAI's lazy mode can follow these
        options = {"lazy": self.lazy if overrides else False} if isinstance(transform, mt.LazyTrait) else {}
        data = transform(*data, **options) if unpack and isinstance(data, tuple) else transform(data, **options)
        if overrides:
            data = apply_pending_transforms(data, None, dict(overrides))
        if _runs_user_code(transform):
            data = self._without_buffers(data, given)
        after = _shapes(data[0] if isinstance(data, list) and data else data)
        self.resized_by |= {key: transform for key, shape in after.items() if before.get(key) != shape}
        return data

    def _without_buffers(self, data: Any, given: Mapping[Hashable, Any]) -> Any:
        """Copy the arrays that a user's function replaced: it may overwrite them for the next sample."""
        buffers = {key: item for key, item in _items(data).items() if _may_be_buffer(item, given.get(key))}
        if not buffers:
            return data
        quiet = replace(self.context, watch=None)
        copies = {key: materialize_column(Each([item]), quiet)[0] for key, item in buffers.items()}
        return data | copies if type(data) is dict else copies.get(None, data)


def _may_be_buffer(item: Any, given: Any) -> bool:
    if not (can_trace(item) and can_trace(given)):
        return False
    with plain_torch():
        starts = {one.ctypes.data if isinstance(one, np.ndarray) else one.data_ptr() for one in (item, given)}
        return len(starts) > 1 and item.nbytes <= _BUFFER_BYTES


def _runs_user_code(transform: Any) -> bool:
    return isinstance(transform, (mt.Lambda, mt.Lambdad)) or not type(transform).__module__.startswith("monai")


def _items(data: Any) -> dict[Hashable, Any]:
    return dict(data) if isinstance(data, Mapping) else {None: data}


def _shapes(data: Any) -> dict[Hashable, Any]:
    with plain_torch():
        return {key: item.shape for key, item in _items(data).items() if hasattr(item, "shape")}
