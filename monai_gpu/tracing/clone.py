"""Private copies of transforms."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

from monai.transforms import Randomizable, TraceableTransform

from monai_gpu.tracing.registry import ID_METHODS, is_transform
from monai_gpu.utils.generators import copy_of, is_generator
from monai_gpu.utils.objects import CACHES
from monai_gpu.utils.settings import Settings

T = TypeVar("T")


def clone_chain(transform: T) -> T:
    """A copy of `transform` and the transforms in it, each with its own random state, from where it stands now.

    Anything else that they hold (a model, a cached grid, a function) is shared. Nothing is reseeded. History records
    written by the copy name the original, so `transform.inverse` accepts them.
    """
    return Cloner()(transform)


class Cloner:
    """`clone_chain` for several transforms. An object that they share is one in their clones too.

    Attributes:
        twins: by its identity, the copy of each object.
    """

    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}
        self._saved: dict[int, Any] = {}
        self._untraced: set[int] = set()

    def recall(self, settings: Settings) -> None:
        """Copy the objects that `settings` knows as they were then."""
        self._saved |= settings.saved
        self._untraced |= settings.untraced

    def __call__(self, item: T) -> T:
        twin: T = self.twins[id(item)] if id(item) in self.twins else self._clone(item)
        if twin is not item:
            self.twins[id(item)] = twin
        return twin

    def _clone(self, item: Any) -> Any:
        contents = self._saved.get(id(item), item)
        if is_generator(item):
            return copy_of(item)
        if is_transform(item):
            return self._transform(item, vars(item) if contents is item else contents)
        if isinstance(item, MethodType) and _is_cloned(item):  # or it would use the original's draws
            return MethodType(item.__func__, self(item.__self__))
        if type(item) is partial and _is_cloned(item):
            return partial(self(item.func), *item.args, **item.keywords)
        if type(item) is dict and (contents is not item or any(map(_is_cloned, item.values()))):
            return {name: self(value) for name, value in contents.items()}
        if type(item) in (list, tuple) and (contents is not item or any(map(_is_cloned, item))):
            return type(item)(map(self, contents))
        return contents if type(contents) is type(item) else item

    def _transform(self, item: Any, attributes: dict[str, Any]) -> Any:
        twin = self.twins[id(item)] = copy.copy(item)
        twin.__dict__ = {name: self(value) for name, value in attributes.items() if name not in CACHES}
        if isinstance(item, Randomizable) and "R" not in attributes:
            twin.R = self(item.R)
        if isinstance(item, TraceableTransform):
            twin._tracing = SimpleNamespace(value=True)  # for all threads
            twin.tracing = item.tracing and id(item) not in self._untraced
            pose_as(twin, item.get_transform_info()["id"])
        return twin


def pose_as(transform: TraceableTransform, original_id: int) -> None:
    """Have `transform` write and accept history records under another one's identity."""
    methods = (name for name in ID_METHODS if hasattr(transform, name))
    vars(transform).update({name: _AsOriginal(transform, name, original_id) for name in methods})


def _is_cloned(item: Any) -> bool:
    if type(item) is partial:
        return _is_cloned(item.func)
    if isinstance(item, MethodType):
        return _is_cloned(item.__self__)
    return is_transform(item)


class _AsOriginal:
    """One of a clone's `ID_METHODS`, using the original's id. It holds the clone weakly, so there is no cycle."""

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
