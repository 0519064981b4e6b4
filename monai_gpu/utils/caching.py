"""Results that are computed once: caches of arrays with a common bound, and containers that are filled on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_BYTES = 64 << 20
_caches: list[Any] = []
_bytes = 0  # added since all were empty. It has no lock, which a fork could inherit: a race only miscounts one result.
_SPARED = {"__class_getitem__", "__new__", "__init__", "__hash__", "__doc__", "__getattribute__", "fromkeys"}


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


class Lazy:
    """Mixed into `list` or `dict`, it acts as the one that `source` returns. Its copies and pickles are plain."""

    source: Callable[[], Any] | None = None  # None once it is filled

    def __init_subclass__(cls) -> None:
        """Have each method fill its operands first. With `__iter__` replaced, Python uses no short cut."""
        for base in {list, dict}.intersection(cls.__bases__):
            for name in vars(base).keys() - _SPARED:
                setattr(cls, name, _filling(getattr(base, name)))

    @classmethod
    def of(cls, source: Callable[[], Any]) -> Any:
        lazy = cls()
        lazy.source = source
        return lazy

    def fill(self) -> None:
        if (source := self.source) is not None:
            items = source()
            if self.source is not None:  # or another thread was faster
                super().__init__(items)  # type: ignore[call-arg]
                self.source = None

    def plain(self) -> Any:
        return dict(self) if isinstance(self, dict) else list(self)  # type: ignore[call-overload]

    def __radd__(self, other: Any) -> Any:
        self.fill()
        return NotImplemented  # `other` then reads the items by itself

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(plain := self.plain()), (plain,)


def _filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def filled(*arguments: Any, **keywords: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Lazy):
                argument.fill()
        return method(*arguments, **keywords)

    return filled


class LazyList(Lazy, list[Any]):
    """Stands for a list that may never be read, such as a batch's history."""
