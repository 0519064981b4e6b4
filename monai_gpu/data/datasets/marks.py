"""Where a worker stands after a batch. The loader reads ahead, so a mark counts only once the loop has that batch."""

from __future__ import annotations

from typing import Any

from monai_gpu.data.datasets.attributes import FEW, Followed, assign, is_random_state
from monai_gpu.data.datasets.cuts import Stateful
from monai_gpu.utils.generators import own_state, set_state

Marks = dict[str, Any]
"""By name, the states of generators and, as "keeper:attribute", encoded attributes. Later marks update earlier ones."""

UNMARKED = "unmarked"
"""The mark of a worker whose objects have state that no mark holds."""


class Marker:
    """Says what has changed since it was last asked."""

    def __init__(self) -> None:
        self._last: Marks = {}
        self._followed: dict[str, Followed] = {}

    def follow(self, stateful: Stateful) -> None:
        """Note where those stand that are new."""
        for name in stateful.slots.keys() - self._last.keys():
            self._last[name] = own_state(stateful.slots[name].generator)
        for name in stateful.keepers.keys() - self._followed.keys():
            self._followed[name] = Followed(stateful.keepers[name], FEW)

    def __call__(self, stateful: Stateful) -> Marks:
        now: Marks = {name: own_state(slot.generator) for name, slot in stateful.slots.items()}
        for name in stateful.keepers:
            known = [key.partition(":")[2] for key in self._last if key.startswith(f"{name}:")]
            changed = self._followed[name].changed(known)
            now |= {f"{name}:{key}": value for key, value in changed.items() if not is_random_state(value)}
        moved = {name: state for name, state in now.items() if state != self._last.get(name, self)}
        self._last |= moved
        return moved


def standing(stateful: Stateful) -> Marks:
    """Where the generators are now, and the numbers that the keepers hold."""
    marks: Marks = {name: own_state(slot.generator) for name, slot in stateful.slots.items()}
    for name, keeper in stateful.keepers.items():
        marks |= {f"{name}:{key}": value for key, value in vars(keeper).items() if type(value) in (int, float)}
    return marks


def restore(marks: Marks, stateful: Stateful) -> None:
    """Put the generators and attributes that `marks` names where it says."""
    for name, value in marks.items():
        keeper, _, key = name.partition(":")
        if name in stateful.slots:
            set_state(stateful.slots[name].generator, value)
        elif key and keeper in stateful.keepers:
            assign(stateful.keepers[keeper], {key: value})
