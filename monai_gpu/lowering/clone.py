"""Private copies of a user's transforms."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
from monai.transforms import Randomizable, TraceableTransform, Transform

T = TypeVar("T")

_ID_METHODS = ("get_transform_info", "check_transforms_match", "_transforms_match")  # the first takes no record


def clone_chain(transform: T) -> T:
    """A copy of `transform` and the transforms in it, each with its own random state, from where it stands now.

    Anything else that they hold (a model, a cached grid) is shared. Nothing is reseeded. History records
    written by the copy name the original, so `transform.inverse` accepts them, also from another process.
    """
    cloned: T = _clone(transform, {})
    return cloned


def _clone(item: Any, memo: dict[int, Any]) -> Any:
    if id(item) in memo:
        return memo[id(item)]
    if isinstance(item, np.random.RandomState | np.random.Generator):
        memo[id(item)] = copy.deepcopy(item)
    elif isinstance(item, Transform | Randomizable):
        twin: Any = copy.copy(item)
        memo[id(item)] = twin
        state = vars(twin)
        state.update({name: _clone(value, memo) for name, value in state.items()})
        if isinstance(item, Randomizable):
            state["R"] = _clone(item.R, memo)  # until it is seeded, a transform uses its class's generator
        if isinstance(item, TraceableTransform):
            twin.tracing = item.tracing
            original_id = item.get_transform_info()["id"]
            state |= {name: _AsOriginal(twin, name, original_id) for name in _ID_METHODS if hasattr(item, name)}
    elif isinstance(item, MethodType) and _is_cloned(item, memo):  # or it would use the original's draws
        memo[id(item)] = MethodType(item.__func__, _clone(item.__self__, memo))
    elif type(item) is FunctionType and _is_cloned(item, memo):
        memo[id(item)] = _rebound(item, memo)
    elif type(item) is partial and _is_cloned(item, memo):
        keywords = {name: _twin(value, memo) for name, value in item.keywords.items()}
        memo[id(item)] = partial(_clone(item.func, memo), *(_twin(value, memo) for value in item.args), **keywords)
    elif type(item) in (list, tuple) and any(_is_cloned(part, memo) for part in item):
        memo[id(item)] = type(item)(_clone(part, memo) for part in item)
    elif type(item) is dict and any(_is_cloned(part, memo) for part in item.values()):
        memo[id(item)] = {name: _clone(part, memo) for name, part in item.items()}
    return memo.get(id(item), item)


def _is_cloned(item: Any, memo: dict[int, Any]) -> bool:
    """A function is, if it holds a transform that was cloned before it, as a lambda that reads `self` does."""
    if type(item) is partial:
        given = *item.args, *item.keywords.values()
        return _is_cloned(item.func, memo) or any(_has_twin(value, memo) for value in given)
    if type(item) is FunctionType:
        held = *map(_held, item.__closure__ or ()), *(item.__defaults__ or ())
        return any(_has_twin(value, memo) for value in held)
    if isinstance(item, MethodType):
        return callable(item.__self__) and _is_cloned(item.__self__, memo)
    return isinstance(item, Transform | Randomizable)


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    cells = [
        CellType(_twin(_held(cell), memo)) if _has_twin(_held(cell), memo) else cell
        for cell in function.__closure__ or ()
    ]
    defaults = tuple(_twin(value, memo) for value in function.__defaults__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, tuple(cells))
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
    return twin


def _has_twin(item: Any, memo: dict[int, Any]) -> bool:
    return id(item) in memo and isinstance(item, Transform | Randomizable)


def _twin(item: Any, memo: dict[int, Any]) -> Any:
    return memo[id(item)] if _has_twin(item, memo) else item


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


class _AsOriginal:
    """One of a clone's `_ID_METHODS`, using the original's id. It holds the clone weakly, so there is no cycle."""

    def __init__(self, clone: TraceableTransform, method: str, original_id: int) -> None:
        self._clone, self._method, self._id = weakref.ref(clone), method, original_id

    def __call__(self, record: dict[str, Any] | None = None) -> Any:
        clone = self._clone()
        method = getattr(type(clone), self._method)
        if record is None:
            info = method(clone)
            info["id"] = self._id
            return info
        return method(clone, record | {"id": id(clone)} if record.get("id") == self._id else record)

    def __reduce__(self) -> tuple[Any, ...]:
        return _AsOriginal, (self._clone(), self._method, self._id)
