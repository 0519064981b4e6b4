"""Errors from a user's chain, cut down to what helps."""

from __future__ import annotations


class ChainError(ValueError):
    """The chain cannot run on the data, in stock MONAI either. The message is one line, and the cause is attached."""


def one_line(error: BaseException) -> str:
    """The message of the error at the root of ``error``: MONAI wraps that in layers that say little."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    return " ".join(text.split()) or type(error).__name__
