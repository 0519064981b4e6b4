"""Faults in a command's input, which are shown as one line each rather than as a traceback."""

from __future__ import annotations


class InputError(ValueError):
    """One or more problems that the user can fix, each a line that names its file or option."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
