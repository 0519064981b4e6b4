"""A list that is filled when it is first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_METHODS = (
    "__add__ __contains__ __delitem__ __eq__ __ge__ __getitem__ __gt__ __iadd__ __imul__ __iter__ __le__ __len__ "
    "__lt__ __mul__ __ne__ __repr__ __reversed__ __rmul__ __setitem__ append clear copy count extend index insert "
    "pop remove reverse sort"
)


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


for _name in _METHODS.split():
    setattr(LazyList, _name, _filling(getattr(list, _name)))
