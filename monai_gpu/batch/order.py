"""Whether a chain may run step by step for all samples, or must take each sample through all steps in turn.

Both give the same draws as long as every step has its generators to itself.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.batch.steps import Step, is_plain, walk
from monai_gpu.lowering.utility.lambdas import LAMBDAS, variables_of
from monai_gpu.tracing.registry import PARENTS, find, kind_of

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"monai", "monai_gpu", "torch", "numpy", "scipy"}
_LIBRARIES |= {"torchvision", "torchio", "cucim"}
_DRAWING_MODULES = ("torchvision.", "torchio.", "cucim.", "monai.transforms.signal.", "monai.apps.deepedit.")
_VALUES = (str, bytes, int, float, type(None), np.generic, torch.dtype)
_ARRAYS = (torch.Tensor, np.ndarray)
_STATEFUL = (list, dict, set, *_ARRAYS, np.random.RandomState, np.random.Generator, mt.Transform)
_GENERATOR = attrgetter("R")
_MOST_PARTS = 2000  # what holds more is not searched to its end, and may hold anything


class Order:
    """What ties the steps of a chain together. In a loader, stock steps are `redirected` from the global generators."""

    def __init__(self, steps: Sequence[Step], redirected: bool = False) -> None:
        self._redirected = redirected
        self._leaves = [step for _, step in walk(steps) if step.children is None]
        choosers = [one.transform for _, one in walk(steps) if one.children and not is_plain(one.transform)]
        reached = [list(reach(step.transform)) for step in self._leaves]
        self._drawers = [part for parts in reached for part in parts if _draws(part)] + choosers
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
        states, unseen, pure = self._states.copy(), {}, []
        for place in self._falling_back:
            if _is_pure(self._leaves[place].transform):
                pure.append(place)
                continue
            parts = list(reach(self._leaves[place].transform))
            if len(parts) > _MOST_PARTS:
                return {id(step.transform) for step in self._leaves}
            states[place] = _states(parts)
            if _is_unseen(self._leaves[place], parts):
                unseen[place] = self._redirected and draws_as_stock(parts)  # which generators it would draw from
        # Code that we cannot see into may use a global generator, and so may a second such step.
        tied = {place for place, own in unseen.items() if [*unseen.values()].count(own) * images > 1}
        for place in unseen:
            if sharing := {other for other, own in enumerate(states) if other != place and own.keys() & states[place]}:
                tied |= sharing | {place}
            reading = {other for other in pure if variables_of(self._leaves[other].transform)}
            if reading and holds_foreign_code(self._leaves[place].transform):  # which may assign to those
                tied |= reading | {place}
        return {id(self._leaves[place].transform) for place in tied}


def is_monais(part: Any) -> bool:
    """Whether a function or an object's class is MONAI's own, or ours."""
    return module_of(part).partition(".")[0] in ("monai", "monai_gpu")


def is_library(part: Any) -> bool:
    """Whether a function or an object's class comes from a library that is known to hold none of the user's state."""
    return module_of(PARENTS.get(type(part), part)).partition(".")[0] in _LIBRARIES


def draws_as_stock(parts: Sequence[Any]) -> bool:
    """Whether a step that reaches `parts` is all library code, of which some may draw from a global generator."""
    code = list(filter(callable, parts))
    return any(module_of(part).startswith(_DRAWING_MODULES) for part in code) and all(map(is_library, code))


def holds_foreign_code(step: Any) -> bool:
    """Whether `step` may call a function of the user's, other than one that is proven to be pure."""
    return not _is_pure(step) and any(callable(part) and not is_library(part) for part in reach(step))


def _is_pure(step: Any) -> bool:
    return kind_of(step) in LAMBDAS and callable(find(step))


def _states(parts: list[Any]) -> dict[int, Any]:
    """Those of `parts` through which one step could change what another does, by their identities."""
    return {id(part): part for part in parts if isinstance(part, _STATEFUL)}


def _draws(part: Any) -> bool:
    """Whether `part` is a transform that draws from its `R`. Some have one only to seed their parts with."""
    return isinstance(part, mt.Randomizable) and not is_plain(part) and kind_of(part) is not mt.RandSpatialCropSamples


def _is_unseen(step: Step, parts: list[Any]) -> bool:
    """Whether a step may run code that is not MONAI's own, or draws in a way that no lowering has shown."""
    foreign = any(callable(part) and not is_monais(part) for part in parts)
    return foreign or isinstance(step.transform, mt.RandomizableTrait)


def module_of(part: Any) -> str:
    return str(getattr(part if isinstance(part, FunctionType | MethodType | type) else type(part), "__module__", ""))


def reach(root: Any) -> Iterator[Any]:
    """`root` and what it can get at, through attributes, closures and the globals that its code names."""
    todo = [root]
    seen: dict[int, Any] = {}
    while todo and len(seen) <= _MOST_PARTS:
        part = todo.pop()
        if id(part) not in seen and not isinstance(part, _VALUES):
            seen[id(part)] = part
            yield part
            todo += () if isinstance(part, _ARRAYS) else _inside(part)


def _inside(part: Any) -> list[Any]:
    if isinstance(part, list | tuple | set | dict):
        return list(part.values() if isinstance(part, dict) else part)
    if isinstance(part, partial):
        return [part.func, *part.args, *part.keywords.values()]
    if isinstance(part, MethodType):
        return [part.__func__, part.__self__]
    if isinstance(part, staticmethod | classmethod | property):
        return [part.fget if isinstance(part, property) else part.__func__]
    if isinstance(part, FunctionType):
        return _closure(part) + ([] if is_library(part) else _globals(part))
    if isinstance(part, type):
        return [] if is_library(part) else [*vars(part).values(), *part.__bases__]
    if isinstance(part, ModuleType):
        return []  # `_globals` has taken what is named
    slots = [getattr(part, name, None) for base in type(part).__mro__ for name in vars(base).get("__slots__", ())]
    return [*getattr(part, "__dict__", {}).values(), *([] if is_library(part) else [type(part), *slots])]


def _closure(function: FunctionType) -> list[Any]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *vars(function).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            found.append(cell.cell_contents)
    return found


def _globals(function: FunctionType) -> list[Any]:
    """The globals that `function` names, and what it names of those that are the user's modules."""
    names = set(_names(function.__code__))
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [one for one in found if isinstance(one, ModuleType) and one.__name__.partition(".")[0] not in _LIBRARIES]
    return found + [vars(module)[name] for module in modules for name in names & vars(module).keys()]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
