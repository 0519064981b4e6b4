"""Where a worker stands after a batch: its generators, and the attributes that the user's objects have assigned.

The loader reads ahead, so a mark counts only once the loop has that batch. Marks hold only plain values, which
`torch.load(weights_only=True)` accepts.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from monai_gpu.utils.generators import Slot, from_state, is_generator, own_state, set_state, state_of
from monai_gpu.utils.objects import CACHES

Marks = dict[str, Any]
"""By name, the states of generators and, as "keeper:attribute", encoded attributes. Later marks update earlier ones."""

UNMARKED = "unmarked"
"""The mark of a worker whose objects have state that no mark holds."""
FEW = 4096  # numbers in one attribute of a transform; more are data, or a sample's noise
_DATA = frozenset({"data", "dataset", "data_source", "R", *CACHES})  # `R` is stored with the other generators
_SCALARS = frozenset({type(None), bool, int, float, str})


@dataclass
class Stateful:
    """What may change as some steps run, by names that hold in another process too.

    Attributes:
        slots: the generators.
        keepers: the user's objects, which may keep state such as a counter.
    """

    slots: dict[str, Slot] = field(default_factory=dict)
    keepers: dict[str, Any] = field(default_factory=dict)

    def add(self, *others: Stateful) -> Stateful:
        for other in others:
            self.slots |= other.slots
            self.keepers |= other.keepers
        return self

    def states(self) -> Marks:
        """Where the generators are now."""
        return {name: own_state(slot.generator) for name, slot in self.slots.items()}

    def numbers(self) -> Marks:
        """Those that the keepers hold now."""
        held = ((f"{name}:{key}", one) for name, keeper in self.keepers.items() for key, one in vars(keeper).items())
        return {name: one for name, one in held if type(one) in (int, float)}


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
        now = stateful.states()
        for name in stateful.keepers:
            known = [key.partition(":")[2] for key in self._last if key.startswith(f"{name}:")]
            changed = self._followed[name].changed(known)
            now |= {f"{name}:{key}": value for key, value in changed.items() if not is_random_state(value)}
        moved = {name: state for name, state in now.items() if state != self._last.get(name, self)}
        self._last |= moved
        return moved


def restore(marks: Marks, stateful: Stateful) -> None:
    """Put the generators and attributes that `marks` names where it says."""
    for name, value in marks.items():
        keeper, _, key = name.partition(":")
        if name in stateful.slots:
            set_state(stateful.slots[name].generator, value)
        elif key and keeper in stateful.keepers:
            assign(stateful.keepers[keeper], {key: value})


class Followed:
    """What has changed in an object's plain attributes, of at most `limit` numbers each, since this was made."""

    def __init__(self, target: Any, limit: int) -> None:
        self.target, self._limit = target, limit
        self._first, self._first_others = self._read()
        self._checksums: dict[str, int] = {}

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The plain attributes, encoded, and then the others."""
        plain, others = {}, {}
        for key, value in _attributes(self.target).items():
            try:
                if key not in _DATA:
                    plain[key] = _encode(value, self._limit)
            except TypeError:
                others[key] = value
        return plain, others

    def checksum(self, key: str) -> int:
        """Of the value that an attribute had at first."""
        if key not in self._checksums:
            self._checksums[key] = zlib.crc32(repr(self._first.get(key)).encode())
        return self._checksums[key]

    def changed(self, always: Iterable[str] = ()) -> dict[str, Any]:
        """The encoded attributes that have changed, with the generators and those that are named in `always`."""
        plain, others = self._read()
        kept = {key for key in plain if key in always or is_random_state(plain[key])}
        changed = {key: one for key, one in plain.items() if key in kept or (key, one) not in self._first.items()}
        if all(one is self._first_others.get(key) for key, one in others.items()):
            return changed
        # An attribute that cannot be stored has changed too. A flag may say that it, an open file perhaps, is ready.
        return {key: one for key, one in changed.items() if type(one) in (int, float) or is_random_state(one)}

    def go_back(self, values: Mapping[str, Any]) -> None:
        """Make `values` all that has changed."""
        assign(self.target, {key: self._first[key] for key in self.changed() if key in self._first} | dict(values))


def assign(target: Any, encoded: Mapping[str, Any]) -> None:
    """Give `target` these attributes. Generators and lists change in place, since others may hold them too."""
    attributes = _attributes(target)
    for key, stored in encoded.items():
        current, value = attributes.get(key), decode(stored)
        if is_generator(value) and type(current) is type(value):
            set_state(current, stored["generator"])
        elif type(current) is list is type(value):
            current[:] = value
        else:
            attributes[key] = value


def _attributes(target: Any) -> dict[str, Any]:
    return {"generator": target} if is_generator(target) else vars(target)


def is_random_state(encoded: Any) -> bool:
    return type(encoded) is dict and "generator" in encoded


def _encode(value: Any, limit: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if is_generator(value):
        return {"generator": state_of(value)}
    if kind in (list, tuple) and len(value) <= limit:
        flat = _SCALARS.issuperset(map(type, value))
        return kind(value) if flat else kind(_encode(part, limit // len(value)) for part in value)
    if kind is dict and len(value) <= limit:
        return {"items": _encode(list(value.items()), 2 * limit)}
    if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
        return {"tensor": _encode(value.numpy(), limit)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size <= limit:
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"dtype": value.dtype.str, "shape": shape, "bytes": value.tobytes() or None}  # torch refuses b""
    raise TypeError(f"{kind.__name__} is not plain")


def decode(encoded: Any) -> Any:
    if type(encoded) is not dict:
        return type(encoded)(map(decode, encoded)) if type(encoded) in (list, tuple) else encoded
    if "generator" in encoded:
        return from_state(encoded["generator"])
    if "items" in encoded:
        return dict(decode(encoded["items"]))
    if "tensor" in encoded:
        return torch.from_numpy(decode(encoded["tensor"]))
    values = np.frombuffer(encoded["bytes"] or b"", encoded["dtype"]).copy()
    return values[0] if encoded["shape"] is None else values.reshape(encoded["shape"])
