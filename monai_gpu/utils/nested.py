"""The one walk over nested data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any


def map_leaves(function: Callable[[Any], Any], data: Any, subclasses: bool = False) -> Any:
    """`data` in new containers, with `function` applied to all that is no dictionary, list, tuple or named tuple.

    With `subclasses`, other mappings and other kinds of list and tuple are opened too. Such a mapping becomes a `dict`.
    """
    if isinstance(data, Mapping if subclasses else dict):
        items = {key: map_leaves(function, item, subclasses) for key, item in data.items()}
        return _with_items(data, items) if type(data) is not dict and isinstance(data, dict) else items
    if isinstance(data, list | tuple) and (subclasses or type(data) in (list, tuple) or hasattr(data, "_make")):
        return rebuilt(data, [map_leaves(function, item, subclasses) for item in data])
    return function(data)


def _with_items(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of a subclass of `dict`, with other values. Attributes that mirror its items, as in TorchIO, follow."""
    cls = type(like)
    # A `__copy__` in Python may construct the object anew, which fails once it holds a batch in place of a sample.
    twin = cls.__new__(cls) if isinstance(getattr(cls, "__copy__", None), FunctionType) else copy.copy(like)
    twin.update(items)
    for name, value in getattr(like, "__dict__", {}).items():
        vars(twin)[name] = items[name] if name in items and value is dict.get(like, name) else value
    return twin


def leaves(data: Any, subclasses: bool = False) -> list[Any]:
    """What `map_leaves` would call its function with, in order."""
    if isinstance(data, Mapping if subclasses else dict):
        data = data.values()
    elif not (isinstance(data, list | tuple) and (subclasses or type(data) in (list, tuple) or hasattr(data, "_make"))):
        return [data]
    return [leaf for item in data for leaf in leaves(item, subclasses)]


def rebuilt(like: Any, items: Iterable[Any]) -> Any:
    """`items` in a list, tuple or named tuple of the type of `like`."""
    return getattr(like, "_make", type(like))(items)
