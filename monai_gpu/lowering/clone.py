"""Private copies of a user's transforms."""

from __future__ import annotations

import copy
import weakref
from typing import Any, TypeVar

import numpy as np
from monai.transforms import Randomizable, TraceableTransform, Transform

T = TypeVar("T")


def clone_chain(transform: T) -> T:
    """A copy of `transform` and the transforms in it, each with its own random state, from where it stands now.

    Anything else that they hold (a model, a cached grid, a function) is shared. Nothing is reseeded. History records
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
            state["get_transform_info"] = _OriginalInfo(twin, item.get_transform_info()["id"])
    elif type(item) in (list, tuple) and any(isinstance(part, Transform | Randomizable) for part in item):
        memo[id(item)] = type(item)(_clone(part, memo) for part in item)
    elif type(item) is dict and any(isinstance(part, Transform | Randomizable) for part in item.values()):
        memo[id(item)] = {name: _clone(part, memo) for name, part in item.items()}
    return memo.get(id(item), item)


class _OriginalInfo:
    """Stands in for a clone's `get_transform_info`. It holds the clone weakly, so no cycle keeps either alive."""

    def __init__(self, clone: TraceableTransform, original_id: int) -> None:
        self._clone, self._id = weakref.ref(clone), original_id

    def __call__(self) -> dict[str, Any]:
        clone = self._clone()
        assert clone is not None, "only the clone calls this"
        info = type(clone).get_transform_info(clone)
        info["id"] = self._id
        return info

    def __reduce__(self) -> tuple[Any, ...]:
        return _OriginalInfo, (self._clone(), self._id)
