"""Carry an error out of a worker process with its type, its causes and its traceback."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import traceback
from collections.abc import Iterator

from monai_gpu.data.datasets.item_errors import causes_of
from monai_gpu.utils.errors import add_note


class RemoteError:
    """A picklable account of an error, even of one that does not pickle."""

    def __init__(self, error: BaseException, where: str) -> None:
        self._links = [_Link(cause) for cause in causes_of(error)]
        self._traceback = f"\nTraceback in {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"

    def rebuild(self) -> BaseException:
        errors = [link.rebuild() for link in self._links]
        for error, cause in itertools.pairwise(errors):
            error.__cause__ = cause
        add_note(errors[0], self._traceback)
        return errors[0]


class _Link:
    def __init__(self, error: BaseException) -> None:
        self._message = str(error)
        self._lineage = [(cls.__module__, cls.__qualname__) for cls in type(error).__mro__]
        self._pickle = self._attributes = b""
        with contextlib.suppress(Exception):
            self._pickle = pickle.dumps(error)
        with contextlib.suppress(Exception):
            self._attributes = pickle.dumps(vars(error))

    def rebuild(self) -> BaseException:
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self._pickle)
            if str(error) == self._message:
                return error
        # The class is local to a function, or its constructor takes other arguments than it stores.
        known = {(cls.__module__, cls.__qualname__): cls for cls in _descendants(BaseException)}
        for cls in (known[name] for name in self._lineage if name in known):
            with contextlib.suppress(Exception):
                error = cls.__new__(cls)
                error.args = (self._message,)
                with contextlib.suppress(Exception):
                    vars(error).update(pickle.loads(self._attributes))
                str(error)  # fails if the class's own `__str__` needs what was lost
                return error
        return RuntimeError(self._message)


def _descendants(cls: type[BaseException]) -> Iterator[type[BaseException]]:
    yield cls
    for child in cls.__subclasses__():
        yield from _descendants(child)
