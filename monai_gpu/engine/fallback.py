"""Runs a step that has no lowering: one sample at a time, on a finished copy."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.lazy.functional import apply_pending_transforms

from monai_gpu.core.rows import FAILED_ROW, Each
from monai_gpu.engine.guards import mended
from monai_gpu.engine.host_code import HostWhenRefused, accelerator_of
from monai_gpu.engine.materialize import materialize, materialize_column
from monai_gpu.engine.order import is_monais
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.reading import can_trace, trace
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.devices import full_precision, users_default_device
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.objects import leaves, map_leaves

_BUFFER_BYTES = 1 << 30  # anything larger is a source that a function looked up, not a buffer that it fills
_PLACE_DATA = (mt.ToDevice, mt.ToDeviced, mt.EnsureType, mt.EnsureTyped, mt.ToTensor, mt.ToTensord, mt.Invertd)


@dataclass(slots=True)
class Fallbacks:
    """The steps of one batch that fall back.

    Attributes:
        reported: the steps that were warned of.
        lazy: None leaves it to each transform's own flag.
        ran: whether any has.
        resized_by: for each key, the last one that changed its shape.
        left_device: for each key that one took to the host, where it was.
        seconds: for each, by name, how long its calls took.
    """

    context: Context
    strict: bool
    reported: set[str]
    lazy: bool | None = False
    ran: bool = False
    resized_by: dict[Hashable, Any] = field(default_factory=dict)
    left_device: dict[Hashable, torch.device] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def __call__(self, transform: Any, group: Group, reason: str, unpack: bool) -> Group:
        if self.strict:
            raise RuntimeError(
                f"{name_step(transform)} would run one sample at a time, because {reason}. Move it before the copy "
                "to the device, replace it, or pass strict=False."
            )
        return self.run(partial(self._call, transform, unpack), group, f"{name_step(transform)} needs it")

    def part_of(self, transform: Any, function: Any, group: Group, reason: str, unpack: bool = False) -> Group:
        """Run `function`, which does all or a part of the work of `transform`, one sample at a time."""
        if self.context.watch_step:
            self.context.watch_step(transform, reason)
        return self(function, group, reason, unpack)

    def on_batch(self, name: str, call: Callable[[Any], Any], batch: Any) -> Any:
        """`call` the user's code, which has this `name`, with a whole batch."""
        self.ran = True
        return self._anywhere(name, call, batch)

    def send_back(self, group: Group) -> Group:
        """Have what a step left on the host go back to the device for the next pass."""
        for key, column in group.open().columns().items():
            if key in self.left_device and type(column) is Each and type(column := trace(column)) is Volumes:
                column.to(self.left_device[key])
                group.put(key, column)
        return group

    def finished(self, group: Group, reason: str) -> Group:
        """The samples of `group` with all ops applied, in memory that a step may write to."""
        if group.private:
            return group
        self.context.end_runs(group)
        return Group(group.paths, Each(materialize(group, self.context, reason)), private=True)

    def run(self, function: Callable[[Any], Any], group: Group, reason: str) -> Group:
        """The group of what `function` makes of each sample, which it may write to. An error notes its row."""
        self.ran, samples, results = True, self.finished(group, reason).data, Each()
        for row in range(len(samples)):  # not `each`, as a sample is freed once it is done
            sample, samples[row] = samples[row], None
            try:
                results.append(function(sample))
            except Exception as error:
                vars(error)[FAILED_ROW] = row
                raise
        return Group(group.paths, results, private=True)

    def _anywhere(self, name: str, function: Callable[[Any], Any], data: Any, places_data: bool = False) -> Any:
        """`function(data)`, on the host in as far as torch refuses to do it on the device.

        What it leaves on the host returns to a device that the chain has asked for, unless it `places_data`.
        """
        if not any(map(accelerator_of, leaves(data, subclasses=True))):
            return function(data)
        devices = {key: device for key, item in _items(data).items() if (device := accelerator_of(item))}
        with HostWhenRefused() as mode:
            result = function(data)
        for items in () if places_data else map(_items, result if isinstance(result, list) else [result]):
            for key, device in devices.items():
                if not accelerator_of(items.get(key)) and (mode.reason or device in self.context.devices.values()):
                    self.left_device[key] = device
        if mode.reason is not None and name not in self.reported:
            self.reported.add(name)
            warnings.warn(
                f"{name} runs on the host, wholly or in part, as torch refuses it on the device ({mode.reason}). "
                "The result is right, but each call copies its data and waits. A step like that is faster before "
                "the copy to the device, where workers run it.",
                stacklevel=1,
            )
        if any(map(_is_foreign, leaves(result))):
            return map_leaves(lambda leaf: leaf.clone() if _is_foreign(leaf) else leaf, result)
        return result

    def _call(self, transform: Any, unpack: bool, data: Any) -> Any:
        given = list(filter(can_trace, leaves(data))) if _runs_user_code(transform) else None
        before = _shapes(data)
        overrides = self.context.overrides if self.context.lazy else None  # only MONAI's lazy mode can follow these
        options = {"lazy": self.lazy if overrides else False} if isinstance(transform, mt.LazyTrait) else {}

        def call(data: Any) -> Any:
            step = mended(transform)
            data = step(*data, **options) if unpack and isinstance(data, tuple) else step(data, **options)
            return apply_pending_transforms(data, None, dict(overrides)) if overrides else data

        # MONAI's own steps fail under a default device.
        with full_precision() if given is None else users_default_device():
            name, start = name_step(transform), time.perf_counter()
            data = self._anywhere(name, call, data, isinstance(transform, _PLACE_DATA))
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
        if given is not None:
            data = self._without_buffers(data, given)
        after = _shapes(data[0] if isinstance(data, list) and data else data)
        self.resized_by |= {key: transform for key, shape in after.items() if before.get(key) != shape}
        return data

    def _without_buffers(self, data: Any, given: list[Any]) -> Any:
        """`data` in new containers, with copies of the arrays that a user's function put there: it may reuse those."""
        known, quiet = set(map(_address, given)), replace(self.context, watch=None)

        def own(leaf: Any) -> Any:
            is_buffer = _may_be_buffer(leaf) and _address(leaf) not in known
            return materialize_column(Each([leaf]), quiet)[0] if is_buffer else leaf

        return map_leaves(own, data)


def _may_be_buffer(item: Any) -> bool:
    with plain_torch():
        is_read_only = isinstance(item, np.ndarray) and not item.flags.writeable
        return can_trace(item) and not is_read_only and item.nbytes <= _BUFFER_BYTES


def _is_foreign(item: Any) -> bool:
    """Whether `item` is in another library's device memory, which that reuses without regard to our stream."""
    with plain_torch():
        return bool(accelerator_of(item)) and can_trace(item) and not item.untyped_storage().resizable()


def _address(array: Any) -> Any:
    with plain_torch():
        return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def _runs_user_code(transform: Any) -> bool:
    return isinstance(transform, (mt.Lambda, mt.Lambdad)) or not is_monais(transform)


def _items(data: Any) -> dict[Hashable, Any]:
    return dict(data) if isinstance(data, Mapping) else {None: data}


def _shapes(data: Any) -> dict[Hashable, Any]:
    with plain_torch():
        return {key: item.shape for key, item in _items(data).items() if hasattr(item, "shape")}
