"""What a check found."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Line:
    """One finding. ``passed`` is None for a plain fact, and for what could not be checked."""

    topic: str
    text: str
    passed: bool | None = None

    def __str__(self) -> str:
        mark = {True: "ok", False: "FAIL", None: ""}[self.passed]
        start = f"{mark:<5}{self.topic:<10}"
        return start + textwrap.indent(self.text, " " * len(start)).lstrip()


@dataclass(repr=False)
class Report:
    """The result of ``check``: print it to read it. It is true only if everything passed.

    Attributes:
        speedup: stock MONAI's time over ours.
        advice: the change to a loader that gained most, if one did.
        plan: what the loader's ``explain()`` says.
    """

    lines: list[Line] = field(default_factory=list)
    speedup: float | None = None
    advice: str | None = None
    plan: str | None = None

    def add(self, topic: str, text: str, passed: bool | None = None) -> None:
        self.lines.append(Line(topic, text, passed))

    @property
    def passed(self) -> bool:
        return all(line.passed is not False for line in self.lines)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.lines), "PASSED" if self.passed else "FAILED"])
