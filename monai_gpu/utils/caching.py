"""Results that are computed once: caches of arrays with a common bound, and a list that is filled on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_BYTES = 64 << 20
_caches: list[Any] = []
_bytes = 0  # added since all were empty. It has no lock, which a fork could inherit: a race only miscounts one result.
_LIST_METHODS = (
    "__add__ __contains__ __delitem__ __eq__ __ge__ __getitem__ __gt__ __iadd__ __imul__ __iter__ __le__ __len__ "
    "__lt__ __mul__ __ne__ __repr__ __reversed__ __rmul__ __setitem__ append clear copy count extend index insert "
    "pop remove reverse sort"
)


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


class LazyList(list[Any]):
    """Acts as the list that `source` returns. Its copies and pickles are plain lists."""

    source: Callable[[], list[Any]] | None = None  # None once it is filled

    @staticmethod
    def of(source: Callable[[], list[Any]]) -> LazyList:
        lazy = LazyList()
        lazy.source = source
        return lazy

    def _fill(self) -> None:
        if (source := self.source) is not None:
            items = source()
            if self.source is not None:  # or another thread was faster
                list.__setitem__(self, slice(None), items)
                self.source = None

    def __radd__(self, other: Any) -> Any:
        self._fill()
        return NotImplemented  # `other` then reads the items by itself

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def _filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def filled(*arguments: Any, **keywords: Any) -> Any:
        for argument in arguments:
            if type(argument) is LazyList:
                argument._fill()
        return method(*arguments, **keywords)

    return filled


for _name in _LIST_METHODS.split():
    setattr(LazyList, _name, _filling(getattr(list, _name)))
