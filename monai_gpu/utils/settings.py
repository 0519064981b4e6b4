"""Whether objects still hold what they held."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from monai_gpu.utils.generators import is_generator
from monai_gpu.utils.objects import CACHES, attributes_of

_SMALL = 1 << 16  # bytes of an array that is a setting; a larger one is data
_SCALARS = (bool, int, float, str)


class Settings:
    """What some `parts`, as `reach` gives them, hold now. Generators are state, and no settings.

    Attributes:
        saved: by its identity, a shallow copy of each list and small array, and of each object's attributes.
        untraced: the identities of the transforms that write no history. MONAI keeps that for each thread.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        given = {id(part): part for part in parts}
        self.saved = {key: contents for key, part in given.items() if (contents := _contents(part)) is not None}
        self._parts = list(map(given.get, self.saved))
        tracing = ((part, attributes_of(part).get("_tracing")) for part in self._parts)
        self.untraced = {id(part) for part, local in tracing if not getattr(local, "value", True)}

    def changed(self) -> bool:
        return not all(map(_is_unchanged, self._parts, self.saved.values()))

    def restore(self) -> None:
        for part, contents in zip(self._parts, self.saved.values(), strict=True):
            if not _is_unchanged(part, contents):
                _put_back(part, contents)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the parts their old settings for the block."""
        now = Settings(self._parts)
        self.restore()
        try:
            yield
        finally:
            now.restore()


def _contents(part: Any) -> Any:
    if type(part) is list:
        return part.copy()
    if type(part) is np.ndarray:
        return part.copy() if part.nbytes <= _SMALL else None
    if isinstance(part, torch.Tensor):
        return version_of(part)
    is_instance = type(part).__module__ != "builtins" and type(getattr(part, "__dict__", None)) is dict
    return dict(entries) if (entries := _entries(part)) or type(part) is dict or is_instance else None


def _entries(part: Any) -> dict[Any, Any]:
    return part if type(part) is dict else attributes_of(part)


def version_of(tensor: torch.Tensor) -> int:
    """It goes up with each write."""
    return 0 if tensor.is_inference() else tensor._version


def _is_unchanged(part: Any, contents: Any) -> bool:
    if type(contents) is dict:
        now = _entries(part)
        if len(now) == len(contents) and all(map(operator.is_, now.values(), contents.values())):
            return True
        return all(_is_same(now.get(key, now), contents.get(key, now), key) for key in now.keys() | contents.keys())
    if type(contents) is list:
        return len(part) == len(contents) and all(map(operator.is_, part, contents))
    return contents == version_of(part) if type(contents) is int else bool(part.tobytes() == contents.tobytes())


def _is_same(now: Any, then: Any, key: Any) -> bool:
    is_equal = type(now) is type(then) and type(now) in _SCALARS and now == then
    return now is then or is_equal or key in CACHES or is_generator(now)


def _put_back(part: Any, contents: Any) -> None:
    if type(contents) is dict:
        entries = _entries(part)
        generators = {key: value for key, value in entries.items() if is_generator(value)}
        entries.clear()
        entries.update(contents | generators)
    elif type(contents) is not int:
        part[... if type(part) is np.ndarray else slice(None)] = contents
