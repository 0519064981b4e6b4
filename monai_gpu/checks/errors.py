"""Errors from a user's chain, cut down to what helps."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_NAMES = 4


class ChainError(ValueError):
    """The chain cannot run on the data, in stock MONAI either. The message is one line, and the cause is attached."""


class OutOfTimeError(Exception):
    """The deadline passed before a timing had a figure."""


def one_line(error: BaseException) -> str:
    """The message of the error at the root of ``error``: MONAI wraps that in layers that say little."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if "\nOriginal Traceback" in text:  # torch's wrapper for an error in a worker
        text = next((line for line in text.splitlines()[2:] if line and not line.startswith(" ")), text)
    return " ".join(text.split()) or type(error).__name__


def stock_failure(names: Iterable[str], error: BaseException) -> ChainError:
    """For a failure of stock MONAI on these items, so that it is not put down to this package."""
    listed, cause = list(dict.fromkeys(names)), one_line(error)
    items = ", ".join(listed[:_MOST_NAMES]) + (", ..." if listed[_MOST_NAMES:] else "")
    is_uneven = "equal size" in cause or "not resizable" in cause  # a worker's error says the latter
    hint = "; crop or pad to one size, or use batch size 1" if is_uneven else ""
    return ChainError(f"{items}: stock MONAI cannot make a batch of these ({cause}){hint}")
