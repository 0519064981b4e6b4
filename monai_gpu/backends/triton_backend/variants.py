"""Keeps the lean variants that a process compiles few, and bounds their number.

A variant has straight-line code for some steps, and serves every program that leaves any of them out. A program that
no variant serves is merged with the last one of its kind, so gates soon stop asking for more.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import SequenceMatcher
from functools import lru_cache, reduce

from monai_gpu.backends import table

MOST_VARIANTS = 32

Forms = tuple[int, ...]  # a program, by `table.form_of`


class Selector:
    """The lean variants in use. Past `most` of them, launches that need another take the general kernel.

    Attributes:
        least_fill: the share of its blocks that a pass must fill, since the general kernel fits its tiles to any size.
        variants: the steps of each variant, by all else that it is compiled for.
    """

    def __init__(self, most: int = MOST_VARIANTS, least_fill: float = 0.5) -> None:
        self.most, self.least_fill = most, least_fill
        self.variants: dict[Hashable, list[Forms]] = {}
        self._lock = threading.Lock()
        self.admit = lru_cache(4096)(self._admit)

    def __len__(self) -> int:
        return sum(map(len, self.variants.values()))

    def _admit(self, kind: Hashable, programs: tuple[Forms, ...]) -> Forms | None:
        """The steps of a variant of `kind` that serves all `programs`. None if there can be none."""
        with self._lock:
            known = [steps for steps in self.variants.get(kind, []) if bool(steps) == any(programs)]
            serving = [steps for steps in known if all(_holds(steps, program) for program in programs)]
            if serving:
                return min(serving, key=len)
            for steps in (reduce(_merge, programs, start) for start in (*known[-1:], ())):
                if len(steps) <= table.MOST_STEPS and len(self) < self.most:
                    self.variants.setdefault(kind, []).append(steps)
                    return steps
            return None


def _holds(steps: Sequence[int], program: Forms) -> bool:
    remaining = iter(steps)
    return all(form in remaining for form in program)


def _merge(steps: Forms, program: Forms) -> Forms:
    """Steps that hold both, with most of what they share only once."""
    if _holds(steps, program) or _holds(program, steps):
        return max(steps, program, key=len)
    merged: Forms = ()
    for change, start, stop, first, last in SequenceMatcher(None, steps, program).get_opcodes():
        merged += steps[start:stop] + (() if change == "equal" else program[first:last])
    return merged


_default = Selector()
_chosen: ContextVar[Selector | None] = ContextVar("selector", default=None)


def current() -> Selector:
    chosen = _chosen.get()
    return _default if chosen is None else chosen


@contextmanager
def using(selector: Selector) -> Iterator[Selector]:
    """Have `selector` choose for this thread, so that a check uses up none of the process's variants."""
    token = _chosen.set(selector)
    try:
        yield selector
    finally:
        _chosen.reset(token)
