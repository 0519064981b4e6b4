"""Private copies of a user's transforms."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import numpy as np
from monai.transforms import Randomizable, TraceableTransform, Transform

from monai_gpu.tracing.rebind import Rebinder

T = TypeVar("T")

_ID_METHODS = ("get_transform_info", "check_transforms_match", "_transforms_match")  # the first takes no record


def clone_chain(transform: T) -> T:
    """A copy of `transform` and the transforms in it, each with its own random state, from where it stands now.

    Anything else that they hold (a model, a cached grid) is shared, and so are functions that hold none of them.
    Nothing is reseeded. History records written by the copy name the original, so `transform.inverse` accepts them,
    also from another process.
    """
    twins: dict[int, Any] = {}
    cloned = _clone(transform, twins)
    steps = [twin for twin in twins.values() if isinstance(twin, Transform | Randomizable)]
    # Cloned containers are left out, as functions in them have yet to be rebound.
    rebind = Rebinder({key: twin for key, twin in twins.items() if type(twin) not in (list, tuple, dict)})
    for step in steps:
        vars(step).update({name: rebind(value) for name, value in vars(step).items()})
    rebound: T = rebind(cloned)
    return rebound


def _clone(item: Any, memo: dict[int, Any]) -> Any:
    if id(item) in memo:
        return memo[id(item)]
    if isinstance(item, np.random.RandomState | np.random.Generator):
        memo[id(item)] = _copy_generator(item)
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
    elif isinstance(item, MethodType) and _is_cloned(item):  # or it would use the original's draws
        memo[id(item)] = MethodType(item.__func__, _clone(item.__self__, memo))
    elif type(item) is partial and _is_cloned(item):
        memo[id(item)] = partial(_clone(item.func, memo), *item.args, **item.keywords)
    elif type(item) in (list, tuple) and any(map(_is_cloned, item)):
        memo[id(item)] = type(item)(_clone(part, memo) for part in item)
    elif type(item) is dict and any(map(_is_cloned, item.values())):
        memo[id(item)] = {name: _clone(part, memo) for name, part in item.items()}
    return memo.get(id(item), item)


def _copy_generator(generator: Any) -> Any:
    """`copy.deepcopy`, which would spend most of an epoch's start on seeding generators only to overwrite them."""
    state = generator.get_state(legacy=False) if type(generator) is np.random.RandomState else {}
    if state.get("bit_generator") != "MT19937":
        return copy.deepcopy(generator)
    state["state"]["key"] = state["state"]["key"].tolist()  # NumPy reads it item by item
    twin = np.random.RandomState(np.random.MT19937(_NoSeed()))  # type: ignore[arg-type]
    twin.set_state(state)
    return twin


class _NoSeed(np.random.bit_generator.ISeedSequence):
    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return [1] * n_words


def _is_cloned(item: Any) -> bool:
    if type(item) is partial:
        return _is_cloned(item.func)
    if isinstance(item, MethodType):
        return callable(item.__self__) and _is_cloned(item.__self__)
    return isinstance(item, Transform | Randomizable)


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
