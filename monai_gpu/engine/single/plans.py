"""Works out once how each step of a `Compose` runs: in a stretch, fused on its own, or by MONAI behind a guard."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from monai.data import MetaObj
from monai.transforms import LazyTrait, apply_transform

from monai_gpu.engine import guards
from monai_gpu.engine.single.stretch import Stretch, raise_as_monai
from monai_gpu.engine.steps import Step, is_plain
from monai_gpu.lowering.io.loading import LOADERS
from monai_gpu.tracing.chains import keys_of, makes_patches, steps_in
from monai_gpu.tracing.registry import kind_of
from monai_gpu.utils.devices import full_precision, is_lowered

_EAGER = {"lazy": False}
_ONE_ITEM_OF_EACH = ("monai.transforms.spatial", "monai.transforms.croppad", "monai.transforms.intensity")


class Way(NamedTuple):
    """How the step at `place` runs: by the first of these that applies.

    Attributes:
        stretch: the steps from here on, which are fused if that gains.
        fault: a test for the data that MONAI's step would get wrong, and the step as a stretch of its own.
        guard: gives the unfused step items that it may write to.
        mend: gives what is to be called in its place.
        apply: MONAI's `apply_transform`, or what takes its arguments and does the same for this step.
    """

    place: int
    step: Any
    stretch: Stretch | None
    fault: tuple[Callable[[Any], bool], Stretch] | None
    guard: guards.Guard | None
    mend: Callable[[Any], Any] | None
    apply: Callable[..., Any]


Plan = tuple[list[Way], bool]
"""The way of each step, and whether the chain has an `Invert(d)`."""


class Plans:
    """The plans for a chain's `steps`, by the arguments of a call.

    A stock `Compose` that has run as ours holds them too, so they are copied and pickled as None.
    """

    __slots__ = ("by_call", "steps")

    def __init__(self, steps: tuple[Any, ...]) -> None:
        self.steps = steps
        self.by_call: dict[Any, Plan] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def find_ways(steps: Sequence[Step], start: int, can_fuse: Callable[[Step], bool]) -> list[Way]:
    """For the `steps` of a chain from number `start` on."""
    ways: list[Way] = []
    patches: set[Hashable] = set()  # the keys under which patches may overlap
    for fuses, run in itertools.groupby(steps, can_fuse):
        own = list(run)
        stretches = _stretches(own, start + len(ways)) if fuses else {}
        guarded: set[Hashable] = set()  # the keys whose metadata is their own, after an earlier guard
        for step in own:
            place, transform = start + len(ways), step.transform
            test = guards.fault_of(transform) if fuses else None
            metadata = set(() if is_plain(transform) else guards.writes_metadata(transform))
            voxels = set(guards.writes_voxels(transform))
            if step.children is None and isinstance(step.lowering, str):  # unknown code may write to a patch
                voxels, patches = voxels | patches, set()
            patches |= {key for one in steps_in(transform) if makes_patches(one) for key in keys_of(one)}
            fault = (test, Stretch([step], place)) if test else None
            guard = guards.Guard(metadata - guarded, voxels) if voxels or metadata - guarded else None
            mend = guards.mended if guards.needs_mending(transform) else None
            apply = _apply_exactly if guards.computes_coordinates(transform) else apply_step
            ways.append(Way(place, transform, stretches.get(place), fault, guard, mend, apply))
            is_simple = type(transform).__module__.startswith(_ONE_ITEM_OF_EACH) and not makes_patches(transform)
            guarded = guarded | metadata if is_simple else set()
    return ways


def apply_step(step: Any, data: Any, maps: Any, unpacks: bool, logs: Any, lazy: bool | None, overrides: Any) -> Any:
    """`apply_transform`. It is quicker for a dictionary in an eager chain, which pays for the guards."""
    if type(data) is not dict or lazy is not False or logs is not False:
        return apply_transform(step, data, maps, unpacks, logs, lazy, overrides)
    for item in data.values():
        if isinstance(item, MetaObj) and item.pending_operations:
            return apply_transform(step, data, maps, unpacks, logs, lazy, overrides)
    try:
        return step(data, **(_EAGER if isinstance(step, LazyTrait) else {}))
    except Exception as error:
        return raise_as_monai(step, error, data)


def _apply_exactly(*arguments: Any) -> Any:
    """Without autocast and TF32."""
    if not is_lowered():
        return apply_step(*arguments)
    with full_precision():
        return apply_step(*arguments)


def _stretches(steps: list[Step], start: int) -> dict[int, Stretch]:
    """By their first step. What follows a loader may gain even if that does not."""
    loads = [offset for offset, step in enumerate(steps) if kind_of(step.transform) in LOADERS]
    offsets = {0, *loads, *(offset + 1 for offset in loads)} - {len(steps)}
    stretches = [Stretch(steps[offset:], start + offset) for offset in offsets]
    return {stretch.start: stretch for stretch in stretches if stretch.gain.is_possible}
