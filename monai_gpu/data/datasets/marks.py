"""Where an epoch's private transforms stand after each batch: their generators, and what they assigned to themselves.

The loader reads ahead, so each batch carries its mark to the loop. Only then does the mark count.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from monai.transforms import SaveImage

from monai_gpu.batch.order import is_monais, reach
from monai_gpu.batch.steps import is_plain
from monai_gpu.data.datasets.attributes import by_name, decode, encode_all, standing_alone
from monai_gpu.utils.bundles import without_short_name
from monai_gpu.utils.generators import State, is_generator, set_state, state_reader

_UNSET = object()

Assigned = dict[str, dict[str, Any]]
"""By the name of a step, the attributes that it has assigned to itself."""


def may_keep_state(step: Any) -> bool:
    """MONAI's steps remember nothing from one sample to the next, but for the number in the name of a saved file."""
    return not is_monais(step) or isinstance(step, SaveImage)


class Assignments:
    """Follows the clones of steps that may keep state, such as a counter.

    Args:
        pairs: each original with its clone. A plain callable object is its own.
        steps: those that run on this side of the boundary.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Any]], steps: Iterable[Any] = ()) -> None:
        pairs = [pair for pair in pairs if may_keep_state(pair[1])]
        if any(original is clone for original, clone in pairs):
            here = {id(part) for step in steps for part in reach(step)}
            pairs = [(original, clone) for original, clone in pairs if original is not clone or id(clone) in here]
        originals = {id(clone): original for original, clone in pairs}
        self._clones = by_name(clone for _, clone in pairs)
        self.originals = {name: originals[id(clone)] for name, clone in self._clones.items()}
        self._first = {name: dict(vars(clone)) for name, clone in self._clones.items()}
        self._written = {name: dict(first) for name, first in self._first.items()}
        self._assigned: Assigned = {name: {} for name in self._clones}

    def __reduce__(self) -> tuple[Any, ...]:
        return Assignments, ([(None, clone) for clone in self._clones.values()],)  # a worker has no use for originals

    def so_far(self) -> Assigned:
        for name, clone in self._clones.items():
            first, known = self._first[name], self._assigned[name]
            self._assigned[name] = {
                key: value
                for key, value in vars(clone).items()
                if key in known or (value is not first.get(key, _UNSET) and not is_generator(value))
            }
        return {name: values for name, values in self._assigned.items() if values}

    def write_back(self, assigned: Assigned) -> None:
        """Assign the same to the originals, where their owner has not assigned something else meanwhile."""
        for name, values in assigned.items():
            if self.originals[name] is self._clones[name]:
                continue
            state, written = vars(self.originals[name]), self._written[name]
            for key, value in values.items():
                if state.get(key, _UNSET) is written.get(key, _UNSET):
                    state[key] = written[key] = value

    def restore(self, stored: Assigned) -> None:
        for name in stored.keys() & self._clones.keys():
            vars(self._clones[name]).update({key: decode(value) for key, value in stored[name].items()})


@dataclass(slots=True)
class Mark:
    """The generators that have moved in this epoch, and what was assigned. `source` is None in another process."""

    generators: dict[str, State]
    assigned: Assigned
    source: Assignments | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.generators, self.stored()["assigned"], None)

    def write_back(self) -> None:
        if self.assigned and self.source is not None:
            self.source.write_back(self.assigned)

    def stored(self) -> dict[str, Any]:
        """The plain values that `Marker` takes."""
        assigned = self.assigned
        if self.source is not None:
            parts = {name: encode_all(values) for name, values in assigned.items()}
            assigned = {name: standing_alone(plain) if lost else plain for name, (plain, lost) in parts.items()}
        return {"generators": self.generators, "assigned": assigned}


class Marker:
    """Makes the marks of one epoch. Make it once everything is seeded.

    Args:
        holders: the objects whose attributes may be generators.
        others: further generators, by name.
        stored: a mark of the same epoch to go on from.
    """

    def __init__(
        self,
        holders: Iterable[Any],
        assignments: Assignments,
        stored: Mapping[str, Any] | None,
        others: Mapping[str, Any] | None = None,
    ) -> None:
        generators = {
            f"{name}.{key}": value
            for name, holder in by_name(one for one in holders if not is_plain(one)).items()
            for key, value in getattr(holder, "__dict__", {}).items()
            if is_generator(value)
        } | dict(others or {})
        readers = {name: state_reader(generator) for name, generator in generators.items()}
        self._readers = [(name, read, read()) for name, read in readers.items()]
        self._assignments = assignments
        if stored is not None:
            assignments.restore(stored["assigned"])
            for name in stored["generators"].keys() & generators.keys():  # a thread owns no global ones
                set_state(generators[name], stored["generators"][name])

    def __call__(self) -> Mark:
        moved = {name: state for name, read, first in self._readers if (state := read()) != first}
        return Mark(moved, self._assignments.so_far(), self._assignments)


__dir__ = without_short_name(globals(), "Mark")
