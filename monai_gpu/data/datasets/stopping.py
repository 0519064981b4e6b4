"""The class that a dataset's own `Compose` has for the time of a read. It hands each use to the thread's `Reading`."""

from __future__ import annotations

import threading
from functools import cache
from typing import TYPE_CHECKING, Any

import monai.transforms as mt

from monai_gpu.data.datasets.cuts import DatasetChain
from monai_gpu.engine.steps import plain
from monai_gpu.utils.objects import CACHES

if TYPE_CHECKING:
    from monai_gpu.data.datasets.reading import Reading


class _Active(threading.local):
    reading: Reading | None = None


active = _Active()


def _reading_of(compose: Any) -> tuple[Reading, DatasetChain] | None:
    """In any thread but the reading one, the chain is what it was."""
    reading = active.reading
    chain = None if reading is None else reading.plan.by_compose.get(id(compose))
    return None if reading is None or chain is None else (reading, chain)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


@cache
def stopping(kind: type) -> type:
    """The class that a `Compose` of this `kind` has while it is read."""
    if hasattr(kind, "_own_class"):
        return kind
    base: Any = kind

    class Stopping(base):
        _own_class = kind

        def __call__(
            self, input_: Any, start: int = 0, end: int | None = None, threading: bool = False, lazy: Any = None
        ) -> Any:
            if found := _reading_of(self):
                return found[0].run(found[1], input_, start, end, threading, lazy)
            return base.__call__(self, input_, start, end, threading, lazy)

        @property
        def transforms(self) -> Any:
            found = _reading_of(self)
            return found[0].touch(found[1]) if found else vars(self)["transforms"]

        @transforms.setter
        def transforms(self, steps: Any) -> None:
            found = _reading_of(self)
            if found:
                found[0].touch(found[1])
            (found[0].steps_of(found[1]) if found else self).__dict__["transforms"] = steps

        def set_random_state(self, seed: int | None = None, state: Any = None) -> mt.Compose:
            found = _reading_of(self)
            found[0].seed(found[1], seed, state) if found else base.set_random_state(self, seed, state)
            return self

        def get_index_of_first(self, predicate: Any) -> Any:
            found = _reading_of(self)
            return base.get_index_of_first(found[0].steps_of(found[1]) if found else self, predicate)

        def __len__(self) -> int:
            found = _reading_of(self)
            return found[0].count(found[1]) if found else base.__len__(self)

        def __reduce_ex__(self, protocol: Any) -> Any:
            state = {name: value for name, value in vars(self).items() if name not in CACHES}
            return _blank, (kind,), state | {"transforms": self.transforms}

    Stopping.__name__, Stopping.__qualname__, Stopping.__module__ = kind.__name__, kind.__qualname__, kind.__module__
    return plain(Stopping)
