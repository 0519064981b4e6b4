"""What goes to a worker, and what comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from monai_gpu.data.datasets.marks import Marks
from monai_gpu.transforms.device import Boundary

Task = Sequence[Any]
"""The indices of one batch. An iterable dataset only takes their number from it."""


class Cancelled(BaseException):
    """Unwinds a worker or producer whose epoch is over."""


@dataclass(slots=True)
class Item:
    """One output of the head: its index, the chain whose tail it still needs, and any seed for that."""

    sample: Any
    index: Any
    tail: int | None = None
    seed: int | None = None


@dataclass
class Response:
    """A reader's answer to a task.

    Attributes:
        items: the uncollated items, or None if the reader has collated them into ``batch``.
        has_ended: whether an iterable dataset has run out, so that there is no batch.
        in_parts: whether the items hold `Unfinished` parts.
        deferred: the boundaries that the loader could not cut at, and that left their data on the CPU.
        seconds: how long the reading took.
        interpreter: for how long other threads of this process held the interpreter to make it.
        marks: what the reading changed.
        starts: where the generators of the tails start from. The global ones have the prefix "tail ".
        used: the numbers of the chains that ran.
        worker, number: who answered, and the task's place among all that were dealt out.
    """

    items: list[Item] | None = None
    batch: Any = None
    has_ended: bool = False
    in_parts: bool = False
    deferred: list[Boundary] = field(default_factory=list)
    seconds: float = 0.0
    interpreter: float = 0.0
    marks: Marks = field(default_factory=dict)
    starts: Marks = field(default_factory=dict)
    used: Sequence[int] = ()
    worker: int = 0
    number: int = 0

    @property
    def needs_tails(self) -> bool:
        return self.in_parts or any(item.tail is not None for item in self.items or ())
