"""The two walks: `map_leaves` over nested data, and `reach` over all that a dataset or a step can get at."""

from __future__ import annotations

import copy
import inspect
import itertools
import logging
import os
import site
import sys
import sysconfig
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

CACHES = ("_tracing", "_plans")  # attributes that a transform fills as it runs, and that change no result
CONTAINERS = (list, tuple, set, frozenset, deque, dict)
ARRAYS = (torch.Tensor, np.ndarray)
_FEW = 64  # items of a container; one with more holds records
_LIBRARIES = map(find_spec, ("monai", "monai_gpu", "torch", "numpy", "nibabel", "torchvision", "torchio"))
_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
    *(f"{Path(spec.origin).parent}{os.sep}" for spec in _LIBRARIES if spec and spec.origin),  # also as checkouts
)


class Opaque:
    """Marks our own machinery, which the walk does not enter."""


_VALUES = (
    *(str, bytes, int, float, complex, type(None), range, slice, Enum, PurePath),
    *(np.generic, np.dtype, torch.dtype, torch.device),
    *(ModuleType, logging.Logger, threading.Thread, torch.utils.data.DataLoader, Opaque),
)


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


def reach(root: Any, enters: Callable[[Any], bool] | None = None, seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """`root` and what it can get at, depth first: through items, attributes, closures and the globals that code names.

    Numbers, strings and other values are left out, and so are the arrays and inner containers of a long container.
    The code of installed libraries is not followed, but their objects are.

    Args:
        root: any object.
        enters: says whether to go on into an object. It is yielded either way.
        seen: by their identities, the objects that earlier walks have yielded. They are not met again.
    """
    todo, seen = [root], {} if seen is None else seen
    while todo:
        part = todo.pop()
        if not issubclass(type(part), _VALUES) and id(part) not in seen:
            seen[id(part)] = part
            yield part
            if enters is None or enters(part):
                todo += reversed(_inside(part))


def wrapped_in(root: Any, wraps: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`root` and the instances that it `wraps`, however deep, each once."""
    found, todo = {}, [root]
    while todo:
        if id(one := todo.pop()) not in found and hasattr(one, "__dict__"):
            found[id(one)] = one
            todo += wraps(one)
    return list(found.values())


def by_name(objects: Iterable[Any]) -> dict[str, Any]:
    """Each of `objects` once, under a name that it will have in another process too: "RandFlip 2"."""
    counts: Counter[str] = Counter()
    named = {}
    for one in {id(one): one for one in objects}.values():
        kind = type(one).__name__
        counts[kind] += 1
        named[f"{kind} {counts[kind]}"] = one
    return named


def attributes_of(part: Any) -> dict[str, Any]:
    """An instance's own dictionary. That of anything else is empty."""
    found = None if issubclass(type(part), ARRAYS) else getattr(part, "__dict__", None)
    return found if type(found) is dict and type(part) is not MethodType else {}


def _inside(part: Any) -> list[Any]:
    kind: Any = type(part)
    if issubclass(kind, ARRAYS):
        return _items(part.ravel()) if kind is np.ndarray and part.dtype == object else []
    if kind in CONTAINERS:
        return _items(part)
    if kind is MethodType:
        return [part.__func__, part.__self__]
    if kind is FunctionType:
        return _closure(part) + ([] if part.__code__.co_filename.startswith(_INSTALLED) else _globals(part))
    if kind in (staticmethod, classmethod, property):
        return [part.fget if kind is property else part.__func__]
    if issubclass(kind, type):
        return [] if _is_installed(part) else [*vars(part).values(), *part.__bases__]
    found = [value for name, value in attributes_of(part).items() if name not in CACHES]
    if issubclass(kind, CONTAINERS):
        found += _items(part)
    elif issubclass(kind, partial):
        found += [part.func, *part.args, *part.keywords.values()]
    if _is_installed(kind):
        return found
    return [*found, *(getattr(part, name, None) for name in _slots(kind)), kind]


def _items(container: Any) -> list[Any]:
    """Of a long one, what is neither a value, an array nor a plain container. A million records take a moment."""
    if len(items := list(_values(container))) <= _FEW:
        return items
    found: list[Any] = []
    for level, kinds in levels(items):
        if odd := {kind for kind in kinds.difference(CONTAINERS) if not issubclass(kind, _VALUES + ARRAYS)}:
            found += [item for item in level if type(item) in odd]
    return found


def _values(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def levels(items: list[Any]) -> Iterator[tuple[list[Any], set[type]]]:
    """`items`, then what their plain containers hold, and so on, with the classes on each level. Records may loop."""
    seen: set[int] = set()
    while items:
        yield items, (kinds := set(map(type, items)))
        inner = kinds.intersection(CONTAINERS)
        level = {id(item): item for item in items if type(item) in inner and id(item) not in seen} if inner else {}
        seen.update(level)
        items = list(itertools.chain.from_iterable(map(dict.values if inner == {dict} else _values, level.values())))


@lru_cache(1024)
def _is_installed(thing: Any) -> bool:
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(getattr(thing, "__module__", ""))
    if module is None or module.__name__ == "__main__":
        return False
    return str(vars(module).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED)


@lru_cache(1024)
def _slots(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name, value in vars(base).items() if inspect.ismemberdescriptor(value)]


def _closure(function: FunctionType) -> list[Any]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *vars(function).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            found.append(cell.cell_contents)
    return found


def _globals(function: FunctionType) -> list[Any]:
    """The globals that `function` names, and what it names of those that are the user's modules."""
    names = dict.fromkeys(_names(function.__code__))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(one) for one in found if type(one) is ModuleType and not _is_installed(one)]
    return found + [module[name] for module in modules for name in names if name in module]


def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*code.co_names, *inner]
