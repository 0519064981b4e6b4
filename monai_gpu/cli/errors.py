"""Faults in a command's input, which are shown as one line each rather than as a traceback."""

from __future__ import annotations


class InputError(ValueError):
    """One or more problems that the user can fix, each a line that names its file or option."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def one_line(error: BaseException) -> str:
    """The message of the error at the root of ``error``: MONAI wraps that in layers that say little."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    return " ".join(text.split()) or type(error).__name__
