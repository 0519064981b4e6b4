"""Tell an error where it happened without changing what it is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Verbatim(str):
    """A message that stays readable inside ``KeyError``, which prints its argument's ``repr``."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def add_context(error: BaseException, text: str) -> None:
    """Append ``text`` to the message of ``error``, or attach it as a note where the message cannot be changed.

    The error keeps its type, identity and traceback, so the caller's ``except`` clauses still match.
    """
    if not _extend_message(error, text):
        add_note(error, text)


def add_note(error: BaseException, text: str) -> None:
    """Attach ``text`` so that it shows in the printed traceback but not in ``str(error)``."""
    if sys.version_info >= (3, 11):
        error.add_note(text)
    else:  # notes are not printed yet, but causes are
        note = Exception(text)
        note.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = note


def _extend_message(error: BaseException, text: str) -> bool:
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror = f"{error.strerror} ({text})"
        return text in str(error)
    before = error.args
    if len(before) > 1 or (before and not isinstance(before[0], str)):
        return False  # the arguments are data that a handler may read
    message = f"{error}\n{text}" if before else text
    error.args = (_Verbatim(message) if isinstance(error, KeyError) else message,)
    if str(error) == message:
        return True
    error.args = before  # the class builds its message some other way
    return False


def stop_iteration_is_an_error(function: Callable[P, T]) -> Callable[P, T]:
    """Around code that may run inside a loader's ``__next__``, where one would end the epoch as if it were whole."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:
            raise RuntimeError(f"A step raised StopIteration, as an exhausted iterator does: {error}") from error

    return guarded


def name_step(step: object, with_keys: bool = True) -> str:
    """How messages name a step of a chain: "RandFlipd(image, label)"."""
    name, keys = str(getattr(step, "__name__", type(step).__name__)), getattr(step, "keys", None)
    return f"{name}({', '.join(map(str, keys))})" if with_keys and isinstance(keys, tuple) else name


class InputError(ValueError):
    """Faults in a command's input that the user can fix, each a line that names its file or option."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
