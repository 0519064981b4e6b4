"""What has changed in the user's own objects since the loader first saw them: an epoch, a shuffled list, a counter."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from monai_gpu.data.datasets.attributes import FEW, by_name, decode, encode_all, is_random_state, standing_alone
from monai_gpu.data.datasets.members import datasets_in
from monai_gpu.utils.generators import is_generator, set_state

_MANY = 1 << 24  # numbers in one attribute of a sampler, which has some for each item
_DATA = frozenset({"data", "dataset", "data_source", "R"})  # `R` is seeded anew in each epoch
_ORDER = ("epoch", "seed")  # with generators, they fix an epoch's order, whether or not they have changed
_SHARDS = ("num_replicas", "num_processes")

Stored = dict[str, dict[str, tuple[Any, int]]]
"""By object and attribute: its value, and a checksum of the one that it had at first."""


def samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler and all that it wraps."""
    found: dict[int, Any] = {}
    todo = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while todo:
        if id(sampler := todo.pop()) not in found and hasattr(sampler, "__dict__"):
            found[id(sampler)] = sampler
            todo += _wrapped(sampler)
    return list(found.values())


def _wrapped(sampler: Any) -> Iterator[Any]:
    for name, value in vars(sampler).items():
        if "sampler" in name:
            yield from value if type(value) in (list, tuple) else [value]
        elif name == "dataset":  # Lightning distributes a sampler as if it were a dataset
            yield from (inner for inner in getattr(value, "__dict__", {}).values() if isinstance(inner, Sampler))
        elif isinstance(value, Sampler):
            yield value


@dataclass
class _Followed:
    target: Any
    limit: int

    def __post_init__(self) -> None:
        self._first, self._first_others = self._read()
        self._checksums: dict[str, int] = {}

    def _attributes(self) -> dict[str, Any]:
        return {"generator": self.target} if is_generator(self.target) else vars(self.target)

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return encode_all({key: one for key, one in self._attributes().items() if key not in _DATA}, self.limit)

    def checksum(self, key: str) -> int:
        if key not in self._checksums:
            self._checksums[key] = zlib.crc32(repr(self._first.get(key)).encode())
        return self._checksums[key]

    def changed(self, always: Iterable[str]) -> dict[str, Any]:
        plain, others = self._read()
        kept = {key for key in plain if key in always or is_random_state(plain[key])}
        changed = {key: one for key, one in plain.items() if key in kept or (key, one) not in self._first.items()}
        lost = any(one is not self._first_others.get(key) for key, one in others.items())
        return standing_alone(changed) if lost else changed

    def fitting(self, values: Mapping[str, tuple[Any, int]], any_order: bool) -> dict[str, Any]:
        """Those of the stored `values` that began as ours did. With `any_order`, also all that fix an epoch's order."""
        return {
            key: value
            for key, (value, checksum) in values.items()
            if checksum == self.checksum(key) or (any_order and (key in _ORDER or is_random_state(value)))
        }

    def restore(self, values: Mapping[str, Any], exactly: bool) -> None:
        if exactly:  # all else was as it had been at first
            values = {key: self._first[key] for key in self.changed(()) if key in self._first} | dict(values)
        attributes = self._attributes()
        for key, stored in values.items():
            current, value = attributes.get(key), decode(stored)
            if is_generator(value) and type(current) is type(value):  # in place, since others may hold it too
                set_state(current, stored["generator"])
            elif type(current) is list is type(value):
                current[:] = value
            else:
                attributes[key] = value


class Changes:
    """Follows a loader's and its datasets' generators, its samplers or iterable datasets, and steps that keep state."""

    def __init__(self) -> None:
        self._order: dict[str, _Followed] = {}
        self._steps: dict[str, _Followed] = {}

    def follow(self, loader: Any, steps: Iterable[Any]) -> None:
        """Take up the objects that the loader has now. Those that it had before keep their first values."""
        known = {id(one.target): one for one in [*self._order.values(), *self._steps.values()]}

        def followed(objects: Iterable[Any], limit: int) -> dict[str, _Followed]:
            return {name: known.get(id(one)) or _Followed(one, limit) for name, one in by_name(objects).items()}

        iterable = isinstance(loader.dataset, IterableDataset)
        datasets = datasets_in(loader.dataset)
        order = datasets if iterable else samplers_of(loader)
        held = [] if iterable else [one for dataset in datasets for key, one in vars(dataset).items() if key != "R"]
        order += filter(is_generator, [loader.generator, *held])
        self._order, self._steps = followed(order, 0 if iterable else _MANY), followed(steps, FEW)

    def store(self, within_epoch: bool) -> Stored:
        always = _ORDER if within_epoch else _ORDER[:1]
        parts = [(self._order, always), (self._steps, ())]
        return {
            name: {key: (value, one.checksum(key)) for key, value in changed.items()}
            for followed, keys in parts
            for name, one in followed.items()
            if (changed := one.changed(keys))
        }

    def go_back(self, stored: Stored, own_rank: bool, steps: bool = True) -> None:
        """To the start of a stored epoch. Another rank's gives what began alike on both, and what ranks must share."""
        sharded = any(hasattr(one.target, key) for one in self._order.values() for key in _SHARDS)
        for name, one in (self._order | self._steps if steps else self._order).items():
            values = stored.get(name, {})
            own = {key: value for key, (value, _) in values.items()}
            one.restore(own if own_rank else one.fitting(values, sharded), exactly=own_rank)

    def go_on(self, stored: Stored, own_rank: bool) -> None:
        """From the end of a stored epoch, perhaps of another loader. An object that was built otherwise stays so."""
        sharded = any(hasattr(one.target, key) for one in self._order.values() for key in _SHARDS)
        for name, one in (self._order | self._steps).items():
            values = one.fitting(stored.get(name, {}), own_rank or sharded)
            if _is_later(getattr(one.target, "epoch", None), values.get("epoch")):
                del values["epoch"]
            one.restore(values, exactly=False)

    def have_moved_on(self, stored: Stored) -> bool:
        """Whether `set_epoch` has named a later epoch than the stored one."""
        return any(
            _is_later(getattr(one.target, "epoch", None), stored.get(name, {}).get("epoch", [None])[0])
            for name, one in self._order.items()
        )


def _is_later(epoch: Any, other: Any) -> bool:
    return type(epoch) is int is type(other) and epoch > other
