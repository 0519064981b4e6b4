"""How much of an epoch the training loop has consumed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from monai_gpu.data.datasets.marks import Mark
from monai_gpu.data.device.streams import Handoff


class Made(NamedTuple):
    """A batch, with the number of its task among those dealt out, and the marks of the worker and the tail."""

    handoff: Handoff
    number: int
    marks: dict[str, Mark]


class Progress:
    """It starts at 0, or where an earlier process stopped.

    Attributes:
        batches: how many of the epoch's first batches are consumed, with all their repeats.
        early: the numbers of later ones that are, as `in_order=False` allows.
        repeats: how often the next one has been.
        marks: for each worker and the tail, that of its last consumed batch.
        complete: whether the loop is known to have had all.
        finished: whether it has been told so.
    """

    def __init__(self, in_order: bool = True, batches: int = 0, early: Iterable[int] = (), repeats: int = 0) -> None:
        self.batches, self.early, self.repeats = batches, set(early), repeats
        self.marks: dict[str, Mark] = {}
        self.complete = self.finished = False
        self._in_order, self._first, self._skipped = in_order, batches, sorted(self.early)

    def consume(self, number: int, marks: dict[str, Mark]) -> None:
        """Note that the loop has had a batch for the last time, and hand the user's steps their state."""
        self.repeats = 0
        self.marks.update(marks)
        for name in marks.keys() & {"tail", "0"}:  # of several threads, which each count alone, the first
            marks[name].write_back()
        number = self.batches if self._in_order else self._in_epoch(number)
        self.early.add(number)
        while self.batches in self.early:
            self.early.remove(self.batches)
            self.batches += 1

    def _in_epoch(self, number: int) -> int:
        number += self._first
        for skipped in self._skipped:
            number += skipped <= number
        return number
