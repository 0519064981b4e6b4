"""Caches of arrays whose size depends on the data. Together they hold a bounded number of bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_BYTES = 64 << 20
_caches: list[Any] = []
_bytes = 0  # added since all were empty. It has no lock, which a fork could inherit: a race only miscounts one result.


def array_cache(entries: int) -> Callable[[Function], Function]:
    """`lru_cache` for a function whose results hold arrays. Hits cost no more than with that.

    A result weighs its `nbytes` or, if it is a tuple, those of its parts. Any other large array that it refers to must
    come from such a cache too. Once `_MOST_BYTES` have been added to all of them, they are emptied together.
    """

    def decorate(function: Function) -> Function:
        @lru_cache(entries)
        @wraps(function)
        def cached(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            _make_room(sum([getattr(part, "nbytes", 0) for part in (result if type(result) is tuple else (result,))]))
            return result

        _caches.append(cached)
        return cast(Function, cached)

    return decorate


def _make_room(size: int) -> None:
    global _bytes  # noqa: PLW0603
    _bytes += size
    if _bytes > _MOST_BYTES:
        _bytes = size
        for cache in _caches:
            cache.cache_clear()
