"""The one walk over nested data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], data: Any, subclasses: bool = False) -> Any:
    """`data` in new containers, with `function` applied to all that is no dictionary, list, tuple or named tuple.

    With `subclasses`, other mappings and other kinds of list and tuple are opened too. Such a mapping becomes a `dict`.
    """
    if isinstance(data, Mapping if subclasses else dict):
        mapped = copy.copy(data) if isinstance(data, dict) else {}
        mapped.update({key: map_leaves(function, item, subclasses) for key, item in data.items()})
        return mapped
    if isinstance(data, list | tuple) and (subclasses or type(data) in (list, tuple) or hasattr(data, "_make")):
        return rebuilt(data, [map_leaves(function, item, subclasses) for item in data])
    return function(data)


def leaves(data: Any, subclasses: bool = False) -> list[Any]:
    """What `map_leaves` would call its function with, in order."""
    found: list[Any] = []
    map_leaves(found.append, data, subclasses)
    return found


def rebuilt(like: Any, items: Iterable[Any]) -> Any:
    """`items` in a list, tuple or named tuple of the type of `like`."""
    return getattr(like, "_make", type(like))(items)
