"""Runs neighbouring steps that all have a lowering on one sample, and copies no more than MONAI would."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import monai.transforms as mt
import torch
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.transforms.traits import ThreadUnsafe
from monai.utils.misc import MONAIEnvVars

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.rows import Each, take
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.engine.materialize import materialize_column
from monai_gpu.engine.order import Order
from monai_gpu.engine.runner import Runner
from monai_gpu.engine.single.gain import PLUMBING, Gain, only_rearranges
from monai_gpu.engine.single.samples import SampleFallbacks, run_samples
from monai_gpu.engine.steps import Step, identities, walk
from monai_gpu.lowering.io.loading import LOADERS, can_read, finish_sample, is_unfinished, read_sample
from monai_gpu.lowering.utility.lambdas import LAMBDAS, only_computes
from monai_gpu.tracing.chains import both_forms, keys_of, makes_patches
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Column, Group
from monai_gpu.tracing.history import Record
from monai_gpu.tracing.registry import draws_dense_field, kind_of
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.devices import without_default_device

_SLICING = both_forms(
    "SpatialCrop CenterSpatialCrop RandSpatialCrop RandSpatialCropSamples CenterScaleCrop RandScaleCrop "
    "RandCropByPosNegLabel RandCropByLabelClasses RandWeightedCrop"
)
_PASSING_ON = both_forms("SelectItems DeleteItems CopyItems BoundingRect")
_MAY_DO_NOTHING = both_forms("SpatialPad BorderPad DivisiblePad FgBgToIndices ClassesToIndices")
_COPY_UNFIRED = both_forms("RandZoom RandLambda RandTorchVision")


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
    """The `steps` of a chain from number `start` on. They are fused if that gains, or for data that has a `fault`."""

    def __init__(self, steps: Sequence[Step], start: int, fault: Callable[[Any], bool] | None = None) -> None:
        self.steps, self.start, self.gain, self._fault = steps, start, Gain(steps), fault
        self._nested = [(step.transform, identities(step.transform)) for step in steps if step.children is not None]
        self._sharing = Sharing([step.transform for _, step in walk(steps) if step.children is None])
        self._loads = kind_of(steps[0].transform) in LOADERS
        self._may_crop = any(isinstance(step.transform, mt.LazyTrait) for _, step in walk(steps))
        self._headers: dict[int, tuple[Any, Record]] = {}

    @cached_property
    def order(self) -> Order:
        return Order(self.steps)

    def __call__(self, data: Any, chain: mt.Compose) -> tuple[Any, int]:
        """What the steps make of `data`, and the number of the next. Those that would not gain are left to do."""
        if any(identities(one) != known for one, known in self._nested):
            return data, self.start
        if self._loads:  # how large the images are is known only once they are read
            if not can_read(self.steps[0].transform, data):
                return data, self.start
            try:
                data = read_sample(self.steps[0].transform, data, maps=self._may_crop)
            except Exception as error:
                raise_as_monai(self.steps[0].transform, error)
            if not (is_unfinished(data) and self.gain.is_worth_it(data, chain)):
                return finish_sample(data), self.start + 1
        elif not (self._fault(data) if self._fault else self.gain.is_worth_it(data, chain)):
            return data, self.start
        return self.fuse(data, chain), self.start + len(self.steps)

    def fuse(self, data: Any, chain: mt.Compose) -> Any:
        """What the steps make of `data`, whether or not that gains."""
        transform = self.steps[0].transform

        def work(runner: Runner, group: Group) -> list[Group]:
            nonlocal transform
            runner.in_turn, groups = bool(self.order.turns(self.steps).stop), [group]
            for step in self.steps:
                transform = step.transform
                groups = runner.sequence([step], chain, groups, 1)
            return groups

        with without_default_device():
            data = apply_pending_transforms(data, None, chain.overrides)
        fallbacks = SampleFallbacks(Context(headers=self._headers, may_wait=True), self._sharing)
        try:
            return run_samples([data], work, fallbacks)[0]
        except Exception as error:
            raise_as_monai(transform, error)


def raise_as_monai(transform: Any, error: Exception) -> NoReturn:
    """Wrap the `error` of a step as MONAI's `apply_transform` does."""
    if MONAIEnvVars.debug():
        raise error
    raise RuntimeError(f"applying transform {transform}: {error}") from error


def _may_return_input(transform: Any) -> bool:
    """Whether MONAI's `transform` makes no copy of an image to which its lowering adds no op, or only a crop."""
    kind = kind_of(transform)
    if issubclass(kind, mt.RandomizableTransform) and getattr(transform, "prob", 1) < 1:
        return kind not in _COPY_UNFIRED
    return kind in _SLICING or kind in PLUMBING or kind in _MAY_DO_NOTHING or kind.__module__.startswith("monai_gpu.")


class Sharing:
    """Finishes the columns that some steps leave. A result shares memory with the input only where MONAI's does."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._makes_patches = any(map(makes_patches, transforms))
        self._copies = {name for one in transforms if kind_of(one) is mt.CopyItemsd for name in one.names}
        self._last = {key: one for one in transforms if kind_of(one) not in _PASSING_ON for key in keys_of(one)}
        self._written = {key for one in transforms if not _may_return_input(one) for key in keys_of(one)}

    def __call__(self, key: Hashable, column: Column, context: Context) -> list[Any]:
        is_made = key in self._copies
        if isinstance(column, Volumes):
            is_made = is_made or key in self._written or (column.step is not None and key not in self._last)
            if not (is_made or column.arrays) and (tensors := self._slices(key, column)):
                return wrap_rows(tensors, column.metadata) if column.metadata else tensors
        items = column if isinstance(column, Each) else column.arrays
        return materialize_column(column, context) if is_made or self._makes_patches or not items else items

    def _slices(self, key: Hashable, volumes: Volumes) -> list[torch.Tensor] | None:
        """Each row as a slice of the tensor that it starts from. MONAI's steps copy one that is not contiguous."""
        last = self._last.get(key)
        crop = (last,) if kind_of(last) in _SLICING else None
        if not all(type(one.op) is Tensors or (type(one.op) is View and one.steps == crop) for one in volumes.ops):
            return None
        tensors = []
        for row in range(volumes.count):
            (source, _), *views = volumes.row_ops(row)
            is_own = isinstance(take(source.bases, 0), torch.Tensor) and source.device == take(volumes.device, row)
            if not is_own or (self._makes_patches and not views):
                return None
            with plain_torch():
                if not (tensor := source.tensor(0)).is_contiguous() and last is not None:
                    return None
            tensors.append(apply_view(tensor, views[0][0]) if views else tensor)
        return tensors
