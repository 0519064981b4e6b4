"""Walks one sample through a chain as `Compose` would, piling up ops wherever a step has a lowering."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.data import MetaTensor
from monai.transforms.lazy.functional import apply_pending_transforms

from monai_gpu.batch.materialize import materialize
from monai_gpu.batch.steps import Step
from monai_gpu.tracing.context import Call, Context, can_unwrap, unwrap, volumes_in
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.registry import Decline, NoKeys
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.errors import add_context, name_step

_BUFFER_BYTES = 1 << 30  # anything larger is a source that a function looked up, not a buffer that it fills


class Tracer:
    """Runs the samples of one batch, in turn, so that every draw falls where MONAI's would.

    Attributes:
        label: names the current sample in errors.
        watch: told of each step that ran, and if it fell back, why.
        resized_by: for each key, the last step that fell back and changed its shape.
    """

    def __init__(self, context: Context, strict: bool = False, lazy: bool | None = False) -> None:
        self.context, self.strict = context, strict
        self.lazy = lazy  # None leaves it to each transform's own flag
        self.label: Callable[[], str] = lambda: "the sample"
        self.watch: Callable[[Any, str | None], None] | None = None
        self.resized_by: dict[Hashable, Any] = {}
        self._private: dict[int, Any] = {}  # what fallbacks returned, and the next may write to

    def __call__(self, steps: Sequence[Step], chain: mt.Compose, data: Any) -> Any:
        data = self._sequence(steps, chain, data)
        self._private.clear()
        if self.context.lazy:
            self.context.merge(volumes_in(data))
        return data

    def _sequence(self, steps: Sequence[Step], chain: mt.Compose, data: Any) -> Any:
        depth = int(chain.map_items)
        for step in steps:
            data = self._map(step, chain, data, depth)
        return data

    def _map(self, step: Step, chain: mt.Compose, data: Any, depth: int) -> Any:
        if depth > 0 and isinstance(data, (list, tuple)) and not step.takes_lists:
            return [self._map(step, chain, item, depth - 1) for item in data]
        if step.children is not None:
            return self._nested(step.transform, step.children, data)
        try:
            return self._step(step, data, chain.unpack_items)
        except Exception as error:
            add_context(error, f"in {name_step(step.transform)} on {self.label()}")
            raise

    def _nested(self, chain: Any, children: Sequence[Step], data: Any) -> Any:
        context, outer = self.context, self.context.overrides
        if not (context.lazy and chain.overrides):
            return self._container(chain, children, data)
        context.overrides = chain.overrides
        data = self._container(chain, children, data)
        context.merge(volumes_in(data))
        context.overrides = outer
        return data

    def _container(self, chain: Any, children: Sequence[Step], data: Any) -> Any:
        if type(chain) is mt.Compose or not children:
            return self._sequence(children, chain, data)
        order: Any
        if type(chain) is mt.OneOf:
            order = [chain.R.multinomial(1, chain.weights).argmax()]
        elif type(chain) is mt.RandomOrder:
            order = chain.R.permutation(range(len(children)))
        else:
            count = chain.R.randint(chain.min_num_transforms, chain.max_num_transforms + 1)
            order = chain.R.choice(len(children), count, replace=chain.replace, p=chain.weights).tolist()
        return self.note_order(chain, order, self._sequence([children[index] for index in order], chain, data))

    def note_order(self, chain: Any, order: Any, data: Any) -> Any:
        """Record which of its steps a `OneOf`, `SomeOf` or `RandomOrder` ran, for its inverse."""
        header = self.context.header(chain)
        if header is None:
            return data

        def noted(item: Any) -> Any:
            if isinstance(item, Volume | MetaTensor):
                item = unwrap(item)
                extra = {"index": order[0]} if type(chain) is mt.OneOf else {"applied_order": order}
                push(item, record(header, item.size, extra))
            return item

        return {key: noted(item) for key, item in data.items()} if isinstance(data, Mapping) else noted(data)

    def _step(self, step: Step, data: Any, unpack: bool) -> Any:
        transform, reason = step.transform, step.lowering
        if callable(reason):
            call = Call(transform, data, self.context)
            try:
                reason(transform, call)
            except Decline as declined:
                if isinstance(declined, NoKeys) and not isinstance(transform, mt.MultiSampleTrait):
                    return transform(call.data)  # for its draws
                data, reason = call.data, str(declined)
            else:
                if self.context.lazy:
                    self._extend_geometry(transform, volumes_in(call.data))
                if self.watch:
                    self.watch(transform, None)
                return call.data
        return self._fall_back(transform, data, reason, unpack)

    def _extend_geometry(self, transform: Any, volumes: list[Volume]) -> None:
        eager = self.lazy is None and not getattr(transform, "lazy", False)
        interrupted = eager or any(volume.interrupts_geometry() for volume in volumes)
        if interrupted:
            self.context.merge(volumes)  # which takes in this step's ops, unmerged
        for volume in volumes:
            volume.mark()

    def _fall_back(self, transform: Any, data: Any, reason: str, unpack: bool) -> Any:
        if self.strict:
            raise RuntimeError(
                f"{name_step(transform)} would run one sample at a time, because {reason}. Move it before the copy "
                "to the device, replace it, or pass strict=False."
            )
        if self._private.pop(id(data), None) is None:
            if self.context.lazy:
                self.context.merge(volumes_in(data))
            data = materialize(data, self.context, f"{name_step(transform)} needs it")
        if self.watch:
            self.watch(transform, reason)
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
        self._private[id(data)] = data
        return data

    def _without_buffers(self, data: Any, given: Mapping[Hashable, Any]) -> Any:
        """Copy the arrays that a user's function replaced: it may overwrite them for the next sample."""
        quiet = replace(self.context, watch=None)
        copies = {
            key: materialize(item, quiet) for key, item in _items(data).items() if _may_be_buffer(item, given.get(key))
        }
        return (data | copies if type(data) is dict else copies.get(None, data)) if copies else data


def _may_be_buffer(item: Any, given: Any) -> bool:
    if not (can_unwrap(item) and can_unwrap(given)):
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
