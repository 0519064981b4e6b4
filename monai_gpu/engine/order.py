"""Whether a chain may run step by step for all samples, or must take each sample through all steps in turn.

Both give the same draws as long as every step has its generators to itself.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import monai.transforms as mt
import numpy as np

from monai_gpu.engine.steps import Step, walk
from monai_gpu.lowering.utility.lambdas import LAMBDAS, variables_of
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.registry import PARENTS, find, kind_of
from monai_gpu.utils.objects import ARRAYS, reach

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"monai", "monai_gpu", "torch", "numpy", "scipy"}
_LIBRARIES |= {"torchvision", "torchio", "cucim"}
_DRAWING_MODULES = ("torchvision.", "torchio.", "cucim.", "monai.transforms.signal.", "monai.apps.deepedit.")
_STATEFUL = (list, dict, set, *ARRAYS, np.random.RandomState, np.random.Generator, mt.Transform)
_GENERATOR = attrgetter("R")
_MOST_OBJECTS = 2000  # what holds more is not searched to its end, and may hold anything


class Order:
    """What ties the steps of a chain together."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._leaves = [step for _, step in walk(steps) if step.children is None]
        choosers = [one.transform for _, one in walk(steps) if one.children and not is_plain(one.transform)]
        reached = [_objects_in(step.transform) for step in self._leaves]
        self._drawers = [item for objects in reached for item in objects if _draws(item)] + choosers
        self._states = list(map(_states, reached))
        self._falling_back = [
            place
            for place, step in enumerate(self._leaves)
            if not (callable(step.lowering) or step.mixes)
            or draws_as_stock(reached[place])
            or kind_of(step.transform) in LAMBDAS
        ]

    def turns(self, steps: Sequence[Step], images: int = 1) -> slice:
        """Those of `steps` through which samples, which are tuples of so many `images`, must take turns.

        Generators and the user's code are looked at anew for each batch, as they may have been given other objects.
        """
        if len(set(map(id, map(_GENERATOR, self._drawers)))) < len(self._drawers):
            return slice(0, len(steps))
        if not (self._falling_back and (tied := self._tied(images))):
            return slice(0, 0)
        places = [place for place, step in enumerate(steps) if tied & {id(one.transform) for _, one in walk([step])}]
        return slice(places[0], places[-1] + 1) if places else slice(0, 0)

    def _tied(self, images: int) -> set[int]:
        """The identities of the transforms that may share state."""
        states, unseen, pure = self._states.copy(), [], []
        for place in self._falling_back:
            if is_pure(self._leaves[place].transform):
                pure.append(place)
                continue
            objects = _objects_in(self._leaves[place].transform)
            if len(objects) > _MOST_OBJECTS:
                return {id(step.transform) for step in self._leaves}
            states[place] = _states(objects)
            if _is_unseen(self._leaves[place], objects):
                unseen.append(place)
        # Code that we cannot see into may use a global generator, and so may a second such step.
        tied = set(unseen) if len(unseen) * images > 1 else set()
        for place in unseen:
            if sharing := {other for other, own in enumerate(states) if other != place and own.keys() & states[place]}:
                tied |= sharing | {place}
            reading = {other for other in pure if variables_of(self._leaves[other].transform)}
            if reading and holds_foreign_code(self._leaves[place].transform):  # which may assign to those
                tied |= reading | {place}
        return {id(self._leaves[place].transform) for place in tied}


def is_monais(item: Any) -> bool:
    """Whether a function or an object's class is MONAI's own, or ours."""
    return module_of(item).partition(".")[0] in ("monai", "monai_gpu")


def is_library(item: Any) -> bool:
    """Whether a function or an object's class comes from a library that is known to hold none of the user's state."""
    return module_of(PARENTS.get(item if isinstance(item, type) else type(item), item)).partition(".")[0] in _LIBRARIES


def draws_as_stock(objects: Sequence[Any]) -> bool:
    """Whether a step that reaches `objects` is all library code, of which some may draw from a global generator."""
    code = list(filter(callable, objects))
    return any(module_of(item).startswith(_DRAWING_MODULES) for item in code) and all(map(is_library, code))


def holds_foreign_code(step: Any) -> bool:
    """Whether `step` may call a function of the user's, other than one that is proven to be pure."""
    objects = reach(step, enters=lambda item: not (isinstance(item, type) and item in PARENTS))
    return not is_pure(step) and any(callable(item) and not is_library(item) for item in objects)


def is_pure(step: Any) -> bool:
    """Whether `step` is a `Lambda` whose functions are proven to have no effect but their results."""
    return kind_of(step) in LAMBDAS and callable(find(step))


def _objects_in(step: Any) -> list[Any]:
    return list(itertools.islice(reach(step), _MOST_OBJECTS + 1))


def _states(objects: list[Any]) -> dict[int, Any]:
    """Those of `objects` through which one step could change what another does, by their identities."""
    return {id(item): item for item in objects if isinstance(item, _STATEFUL)}


def _draws(item: Any) -> bool:
    """Whether `item` is a transform that draws from its `R`. Some have one only to seed those inside them."""
    return isinstance(item, mt.Randomizable) and not is_plain(item) and kind_of(item) is not mt.RandSpatialCropSamples


def _is_unseen(step: Step, objects: list[Any]) -> bool:
    """Whether a step may run code that is not MONAI's own, or draws in a way that no lowering has shown."""
    foreign = any(callable(item) and not is_monais(item) for item in objects)
    return foreign or isinstance(step.transform, mt.RandomizableTrait)


def module_of(item: Any) -> str:
    return str(getattr(item if isinstance(item, FunctionType | MethodType | type) else type(item), "__module__", ""))
