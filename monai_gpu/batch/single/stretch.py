"""Runs neighbouring steps that all have a lowering on one sample, and copies no more than MONAI would."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import monai.transforms as mt
import torch
from monai.transforms import apply_transform
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.transforms.traits import ThreadUnsafe

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.batch.chain import members
from monai_gpu.batch.fallback import Fallbacks
from monai_gpu.batch.materialize import as_lists, materialize_column
from monai_gpu.batch.order import Order
from monai_gpu.batch.single.gain import Gain, only_rearranges, only_slices
from monai_gpu.batch.steps import Step, walk
from monai_gpu.batch.tracer import Tracer
from monai_gpu.core.rows import Each, take
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.lowering.io.loading import LOADERS, can_read, finish_sample, is_unfinished, read_sample
from monai_gpu.lowering.utility.lambdas import LAMBDAS, only_computes
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Column, Group
from monai_gpu.tracing.history import Record
from monai_gpu.tracing.patches import makes_patches
from monai_gpu.tracing.registry import draws_dense_field, kind_of
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.default_device import without_default_device
from monai_gpu.utils.streams import refuse_capture

_ZOOMS = (mt.Zoom, mt.Zoomd, mt.RandZoom, mt.RandZoomd)


def can_fuse(step: Step, threading: bool, lazy: bool | None) -> bool:
    """Whether the fused form of `step` gives the result of MONAI's `Compose` with these arguments."""
    transform = step.transform
    if threading and isinstance(transform, ThreadUnsafe):  # MONAI draws from a copy
        return False
    if isinstance(transform, mt.MultiSampleTrait) and not kind_of(transform).__module__.startswith("monai."):
        return False  # our own crop is fused when it runs alone too, and knows when it need not copy
    if step.children is not None:
        return lazy is False and all(can_fuse(child, False, False) for child in step.children)
    if isinstance(transform, mt.LazyTrait) and (transform.lazy if lazy is None else lazy):
        return False
    if kind_of(transform) in LAMBDAS and not only_computes(transform):  # the others gain nothing on one sample
        return False
    return callable(step.lowering) and not (draws_dense_field(transform) or only_rearranges(transform))


class Stretch:
    """The `steps` of a chain from number `start` on."""

    def __init__(self, steps: Sequence[Step], start: int) -> None:
        self.steps, self.start, self.order, self.gain = steps, start, Order(steps), Gain(steps)
        transforms = [step.transform for _, step in walk(steps)]
        self._nested = [(step.transform, members(step.transform)) for step in steps if step.children is not None]
        self._makes_patches = any(map(makes_patches, transforms))
        self._copies = {name for one in transforms if kind_of(one) is mt.CopyItemsd for name in one.names}
        # MONAI copies also where a zoom leaves the size as it is, and so makes no op here.
        self._copies |= {key for one in transforms if isinstance(one, _ZOOMS) for key in getattr(one, "keys", [None])}
        self._loads = kind_of(steps[0].transform) in LOADERS
        self._headers: dict[int, tuple[Any, Record]] = {}

    def __call__(self, data: Any, chain: mt.Compose) -> tuple[Any, int]:
        """What the steps make of `data`, and the number of the next. Those that would not gain are left to do."""
        if any(members(one) != known for one, known in self._nested):
            return data, self.start
        if self._loads:  # how large the images are is known only once they are read
            if not can_read(self.steps[0].transform, data):
                return data, self.start
            data = self._read(data)
            if not (is_unfinished(data) and self.gain.is_worth_it(data, chain)):
                return finish_sample(data), self.start + 1
        elif not self.gain.is_worth_it(data, chain):
            return data, self.start
        refuse_capture()
        with without_default_device():
            data = apply_pending_transforms(data, None, chain.overrides)
            return self._run(data, chain), self.start + len(self.steps)

    def _read(self, data: Any) -> Any:
        try:
            return read_sample(self.steps[0].transform, data)
        except Exception as error:
            return apply_transform(_Failure(self.steps[0].transform, error), data, map_items=False)

    def _run(self, data: Any, chain: mt.Compose) -> Any:
        stock = Stock(Context(headers=self._headers, may_wait=True), self._copies, self._makes_patches)
        tracer, groups = Tracer(stock, lambda _: "the sample"), [Group([(0,)], Each([data]))]
        tracer.in_turn = bool(self.order.turns(self.steps).stop)
        try:
            for step in self.steps:
                transform = step.transform
                groups = tracer.sequence([step], chain, groups, 1)
            samples = [sample for group in groups for sample in stock.finished(group, "").data]
        except Exception as error:
            return apply_transform(_Failure(transform, error), data, map_items=False)
        return as_lists([path for group in groups for path in group.paths], samples, 1)[1][0]


class _Failure:
    """Stands for a step and raises its `error` again, so that MONAI wraps that as it does any other."""

    def __init__(self, transform: Any, error: Exception) -> None:
        self.__name__, self.keys, self._error = type(transform).__name__, getattr(transform, "keys", None), error
        self._text = f"{transform}: {error}"

    def __call__(self, _: Any) -> NoReturn:
        raise self._error

    def __repr__(self) -> str:
        return self._text


class Stock(Fallbacks):
    """Runs a step that its lowering declined as MONAI would: on the caller's own arrays where nothing changed them."""

    def __init__(self, context: Context, copies: set[Any], has_patches: bool) -> None:
        super().__init__(context, False, set())
        self._copies, self._makes_patches = copies, has_patches

    def __call__(self, transform: Any, group: Group, reason: str, unpack: bool) -> Group:
        options = {"lazy": False} if isinstance(transform, mt.LazyTrait) else {}
        return self.run(partial(transform, **options), group, "")

    def finished(self, group: Group, reason: str) -> Group:
        if group.private:
            return group
        if type(group.data) is not dict:
            return Group(group.paths, Each(self._rows(None, group.data)), private=True)
        columns = {key: self._rows(key, column) for key, column in group.data.items()}
        rows = Each({key: column[row] for key, column in columns.items()} for row in range(len(group)))
        return Group(group.paths, rows, private=True)

    def _rows(self, key: Any, column: Column) -> list[Any]:
        if isinstance(column, Each) or column.arrays:
            if self._makes_patches or key in self._copies:
                return materialize_column(column, self.context)
            return column if isinstance(column, Each) else column.arrays or []
        if key in self._copies or (tensors := _slices(column, self._makes_patches)) is None:
            return materialize_column(column, self.context)
        return wrap_rows(tensors, column.metadata) if column.metadata else tensors


def _slices(volumes: Volumes, needs_crop: bool) -> list[torch.Tensor] | None:
    """Each row as a slice of the tensor that it starts from, if MONAI's steps would have made no more than that."""
    for entry in volumes.ops:
        if type(entry.op) is not Tensors and not (type(entry.op) is View and all(map(only_slices, entry.steps))):
            return None
    tensors = []
    for row in range(volumes.count):
        (source, _), *views = volumes.row_ops(row)
        is_own = isinstance(take(source.bases, 0), torch.Tensor) and source.device == take(volumes.device, row)
        if not is_own or source.layout[0, -1] > 1 or (needs_crop and not views):
            return None
        tensor = source.tensor(0)
        for view, _ in views:
            tensor = apply_view(tensor, view)
        tensors.append(tensor)
    return tensors
