"""Points a user's functions at the clones of the transforms that they hold, whose draws they would otherwise miss."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from monai.transforms import Randomizable, Transform

_MOST_PARTS = 256  # a longer container holds data


class Rebinder:
    """Copies whatever leads to an object that has a twin, and returns all else as it is.

    Args:
        twins: for the `id` of each original, its clone.

    Attributes:
        copies: the callable objects that it met, each with its copy or, if it needs none, itself.
    """

    def __init__(self, twins: Mapping[int, Any]) -> None:
        self._done = dict(twins)
        self.copies: list[tuple[Any, Any]] = []
        self._kept: list[Any] = []  # so that no id is reused

    def __call__(self, item: Any) -> Any:
        if id(item) not in self._done:
            self._done[id(item)] = item  # ends cycles
            self._kept.append(item)
            self._done[id(item)] = self._rebound(item)
        return self._done[id(item)]

    def _rebound(self, item: Any) -> Any:
        if type(item) in (list, tuple, dict):
            return self._container(item) if len(item) <= _MOST_PARTS else item
        if type(item) is CellType:
            held = _contents(item)
            return item if self(held) is held else CellType(self(held))
        if not callable(item) or isinstance(item, type | torch.nn.Module | Transform | Randomizable):
            return item
        if type(item) is FunctionType:
            return self._function(item)
        if type(item) is MethodType:
            return item if self(item.__self__) is item.__self__ else MethodType(item.__func__, self(item.__self__))
        if type(item) is partial:
            function, arguments, keywords = parts = self(before := (item.func, item.args, item.keywords))
            return item if parts is before else partial(function, *arguments, **keywords)
        state = getattr(item, "__dict__", None)
        twin = item
        if self(state) is not state:
            twin = copy.copy(item)
            vars(twin).update(self(state))
        if state is not None:
            self.copies.append((item, twin))
        return twin

    def _container(self, item: Any) -> Any:
        before = list(item.values() if type(item) is dict else item)
        after = list(map(self, before))
        if all(map(operator.is_, before, after)):
            return item
        return dict(zip(item, after, strict=True)) if type(item) is dict else type(item)(after)

    def _function(self, function: FunctionType) -> Any:
        parts = self(before := (function.__closure__, function.__defaults__, function.__kwdefaults__))
        if parts is before:
            return function
        # Unlike a new function, this partial can be pickled for a spawned worker.
        return _with_parts(function, *parts) if function.__closure__ else partial(_call_with_parts, function, parts)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _with_parts(function: FunctionType, closure: Any, defaults: Any, keyword_defaults: Any) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
    twin.__kwdefaults__, twin.__dict__ = keyword_defaults, function.__dict__
    return twin


def _call_with_parts(function: FunctionType, parts: tuple[Any, ...], /, *arguments: Any, **keywords: Any) -> Any:
    return _with_parts(function, *parts)(*arguments, **keywords)
