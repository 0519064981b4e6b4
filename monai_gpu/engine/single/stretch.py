"""Runs neighbouring steps that all have a lowering on one sample, and copies no more than MONAI would."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import monai.transforms as mt
from monai.transforms import apply_transform
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.transforms.traits import ThreadUnsafe

from monai_gpu.engine.order import Order
from monai_gpu.engine.runner import Runner
from monai_gpu.engine.single.gain import Gain, only_rearranges
from monai_gpu.engine.single.samples import SampleFallbacks, run_samples
from monai_gpu.engine.single.sharing import Sharing
from monai_gpu.engine.steps import Step, identities, walk
from monai_gpu.lowering.io.loading import LOADERS, can_read, finish_sample, is_unfinished, read_sample
from monai_gpu.lowering.utility.lambdas import LAMBDAS, only_computes
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.history import Record
from monai_gpu.tracing.registry import draws_dense_field, kind_of
from monai_gpu.utils.devices import without_default_device
from monai_gpu.utils.errors import name_step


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
        self.steps, self.start, self.gain = steps, start, Gain(steps)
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
            data = self._read(data)
            if not (is_unfinished(data) and self.gain.is_worth_it(data, chain)):
                return finish_sample(data), self.start + 1
        elif not self.gain.is_worth_it(data, chain):
            return data, self.start
        return self.fuse(data, chain), self.start + len(self.steps)

    def _read(self, data: Any) -> Any:
        try:
            return read_sample(self.steps[0].transform, data, maps=self._may_crop)
        except Exception as error:
            return raise_as_monai(self.steps[0].transform, error, data)

    def fuse(self, data: Any, chain: mt.Compose) -> Any:
        """What the steps make of `data`, whether or not that gains."""
        transform = None

        def work(runner: Runner, group: Group) -> list[Group]:
            nonlocal transform
            runner.in_turn, groups = bool(self.order.turns(self.steps).stop), [group]
            for step in self.steps:
                transform = step.transform
                groups = runner.sequence([step], chain, groups, 1)
            return groups

        with without_default_device():
            data = apply_pending_transforms(data, None, chain.overrides)
        try:
            return run_samples(
                [data], work, SampleFallbacks(Context(headers=self._headers, may_wait=True), self._sharing)
            )[0]
        except Exception as error:
            if transform is None:
                raise
            return raise_as_monai(transform, error, data)


def raise_as_monai(transform: Any, error: Exception, data: Any) -> Any:
    return apply_transform(_Failure(transform, error), data, map_items=False)


class _Failure:
    """Stands for a step and raises its `error` again, so that MONAI wraps that as it does any other."""

    def __init__(self, transform: Any, error: Exception) -> None:
        self.__name__, self.keys, self._error = name_step(transform, False), getattr(transform, "keys", None), error
        self._text = f"{transform}: {error}"

    def __call__(self, _: Any) -> NoReturn:
        raise self._error

    def __repr__(self) -> str:
        return self._text
