"""Private copies of a user's transforms."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import numpy as np
from monai.transforms import Compose, Randomizable, TraceableTransform, Transform

from monai_gpu.tracing.rebind import Rebinder

T = TypeVar("T")

_ID_METHODS = ("get_transform_info", "check_transforms_match", "_transforms_match")  # the first takes no record


def clone_chain(transform: T) -> T:
    """A copy of `transform` and the transforms in it, each with its own random state, from where it stands now.

    Anything else that they hold (a model, a cached grid) is shared, and so are functions that hold none of them.
    Nothing is reseeded. History records written by the copy name the original, so `transform.inverse` accepts them,
    also from another process.
    """
    return Cloner()(transform)


class Cloner:
    """`clone_chain` for several chains. A step that they share is one step in their clones too.

    Attributes:
        pairs: each transform or other callable object, with its copy or, if that is shared, itself.
        shares: whether the last chain holds a random step of an earlier one.
    """

    def __init__(self) -> None:
        self.pairs: list[tuple[Any, Any]] = []
        self.shares = False
        self._steps: dict[int, Any] = {}
        self._twins: dict[int, Any] = {}

    def __call__(self, transform: T) -> T:
        self._twins, self.shares, known = {}, False, len(self.pairs)
        if isinstance(transform, Compose):
            self._steps.pop(id(transform), None)  # the caller may cut the outermost chain, so it is never shared
        cloned = self._clone(transform)
        # Cloned containers are left out, as functions in them have yet to be rebound.
        rebind = Rebinder({key: twin for key, twin in self._twins.items() if type(twin) not in (list, tuple, dict)})
        for original, step in self.pairs[known:]:
            vars(step).update({name: rebind(value) for name, value in vars(step).items()})
            if not (original is transform and isinstance(step, Compose)):
                self._steps[id(original)] = step
        rebound: T = rebind(cloned)
        self.pairs += rebind.copies
        return rebound

    def _clone(self, item: Any) -> Any:
        twins = self._twins
        if id(item) in twins:
            return twins[id(item)]
        if id(item) in self._steps:
            twins[id(item)] = self._steps[id(item)]
            self.shares |= isinstance(item, Randomizable)
        elif isinstance(item, np.random.RandomState | np.random.Generator):
            twins[id(item)] = _copy_generator(item)
        elif isinstance(item, Transform | Randomizable):
            twin: Any = copy.copy(item)
            twins[id(item)] = twin
            self.pairs.append((item, twin))
            state = vars(twin)
            state.update({name: self._clone(value) for name, value in state.items()})
            if isinstance(item, Randomizable):
                state["R"] = self._clone(item.R)  # until it is seeded, a transform uses its class's generator
            if isinstance(item, TraceableTransform):
                twin.tracing = item.tracing
                original_id = item.get_transform_info()["id"]
                state |= {name: _AsOriginal(twin, name, original_id) for name in _ID_METHODS if hasattr(item, name)}
        elif isinstance(item, MethodType) and _is_cloned(item):  # or it would use the original's draws
            twins[id(item)] = MethodType(item.__func__, self._clone(item.__self__))
        elif type(item) is partial and _is_cloned(item):
            twins[id(item)] = partial(self._clone(item.func), *item.args, **item.keywords)
        elif type(item) in (list, tuple) and any(map(_is_cloned, item)):
            twins[id(item)] = type(item)(map(self._clone, item))
        elif type(item) is dict and any(map(_is_cloned, item.values())):
            twins[id(item)] = {name: self._clone(part) for name, part in item.items()}
        return twins.get(id(item), item)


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
