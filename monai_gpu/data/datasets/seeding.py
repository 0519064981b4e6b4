"""Which seed each transform gets, for each epoch, rank and worker. docs/seeding.md is the contract."""

from __future__ import annotations

import os
import pickle
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.utils import MAX_SEED
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, IterableDataset

from monai_gpu.data.datasets.chains import draws
from monai_gpu.tracing.registry import is_transform
from monai_gpu.utils.generators import Slots, State, reseed, seeded_state, state_of
from monai_gpu.utils.objects import attributes_of

RANK, MEMBER, UNPLACED, LOOSE, APART = range(5)  # keep seeds that are derived for different reasons apart


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's `DataLoader` makes when it starts workers, or an epoch without them."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def peek_seed(generator: torch.Generator | None) -> int:
    """What `draw_seed` would give. MONAI's constructor draws that, and then rewinds the generator to its first seed."""
    source = generator or torch.default_generator
    return draw_seed(torch.Generator(source.device).set_state(source.get_state()))


def derive(seed: int, *reasons: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=reasons).generate_state(1, np.uint64)[0]) >> 1


def rank() -> int:
    return torch.distributed.get_rank() if _in_group() else int(os.environ.get("RANK") or 0)


def world_size() -> int:
    return torch.distributed.get_world_size() if _in_group() else int(os.environ.get("WORLD_SIZE") or 1)


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Seeds(NamedTuple):
    """What is seeded with what.

    Attributes:
        own: for transforms. It differs between ranks.
        common: torch's, for iterable datasets, whose ranks may share out one order. With None they go on as they are.
    """

    own: int
    common: int | None

    @staticmethod
    def of(seed: int, epoch: int = 0) -> Seeds:
        """From torch's `seed`. With the number of an `epoch`, for what MONAI does not seed anew."""
        if epoch:
            return Seeds(derive(seed, RANK, rank(), epoch), None)
        return Seeds(derive(seed, RANK, rank()) if rank() else seed, seed)

    def start_of(self, target: Any) -> int | None:
        return self.common if isinstance(target, IterableDataset) else self.own


def worker_globals(seed: int, worker: int) -> dict[str, State]:
    """The states that torch gives the global generators of a worker process."""
    words = np.random.SeedSequence([worker, seed & 0xFFFFFFFF, seed >> 32, 0]).generate_state(4)
    seeds = {"random": seed + worker, "numpy.random": words, "torch": seed + worker}
    return {name: seeded_state(name, one) for name, one in seeds.items()}


@dataclass(frozen=True)
class Place:
    """Where an object sits in a dataset, as far as seeding goes.

    Attributes:
        member: its position in each enclosing `ConcatDataset`; empty for first members and other datasets.
        offset: what `monai.data.utils.set_rnd` adds to the seed by the time it gets there, or None if it never does.
        owner: the identity of the innermost dataset that holds it.
    """

    member: tuple[int, ...] = ()
    offset: int | None = 0
    owner: int = 0

    def next(self) -> Place:
        return self if self.offset is None else replace(self, offset=self.offset + 1)

    def seed(self, seed: int, worker: int, stride: int) -> int:
        start = derive(seed, MEMBER, *self.member) if self.member else seed
        return (start + worker * stride + (self.offset or 0)) % MAX_SEED


def places_in(dataset: Any) -> list[tuple[Any, Place]]:
    """The outermost transforms and the datasets that can be seeded, in the order of MONAI's `set_rnd`."""
    found: list[tuple[Any, Place]] = []
    seen: set[int] = set()

    def visit(item: Any, place: Place, joined: bool = False) -> Place:
        if id(item) in seen or isinstance(item, type | ModuleType):
            return place
        seen.add(id(item))
        if isinstance(item, list | tuple):
            starts = (replace(place, member=(*place.member, len(place.member), k)) for k in range(len(item)))
            pairs = zip(item, starts, strict=True) if joined else ((one, place) for one in _objects(item))
            ends = [visit(one, start if k else place).offset for k, (one, start) in enumerate(pairs)]
            return place.next() if set(ends) - {place.offset} else place
        seeds_itself, inner = hasattr(type(item), "set_random_state"), place
        inner = replace(inner, owner=id(item)) if isinstance(item, Dataset) else inner
        inner = replace(inner, offset=None) if seeds_itself else inner
        for name, value in () if is_transform(item) else list(attributes_of(item).items()):
            if not name.startswith("__"):
                inner = visit(value, inner, name == "datasets" and isinstance(item, ConcatDataset | ChainDataset))
        if seeds_itself or is_transform(item):
            found.append((item, place))
        return place.next() if seeds_itself else replace(place, offset=inner.offset)

    visit(dataset, Place())
    return found


def _objects(items: Any) -> list[Any]:
    """Those of a list's `items` that `set_rnd` looks into. It takes a dictionary for a record."""
    kinds = {kind for kind in set(map(type, items)) if kind.__dictoffset__ or issubclass(kind, list | tuple)}
    return [item for item in items if type(item) in kinds] if kinds else []


class Seeder:
    """Seeds as `set_rnd` would, and closes the gaps that it leaves.

    Args:
        places: as `places_in` gives them.
        sharing: the identities of the chains that hold a random step of an earlier one. It has one stream for all.
        slots: all generators. Those that the user left in step, as for images and labels, stay so.
        owners: for the name of each that may be seeded, the chain that holds it, if any.
    """

    def __init__(
        self, places: list[tuple[Any, Place]], sharing: Container[int], slots: Slots, owners: Mapping[str, Any]
    ) -> None:
        self.places = {
            id(target): (target, replace(place, member=()) if id(target) in sharing else place)
            for target, place in places
            if place.offset is not None and hasattr(target, "set_random_state")
        }
        members, first = {id(target): place.member for target, place in places}, dict[Any, int]()
        self._streams = {}
        for number, (name, slot) in enumerate(slots.items()):
            stream = first.setdefault(pickle.dumps(state_of(slot.generator)) if slot.is_own else name, number)
            if name in owners:
                self._streams[name] = stream, *members.get(id(owners[name]), ())
        # `set_rnd` counts up from a worker's seed. So with one dataset inside another, worker 1's inner chain would
        # repeat worker 0's outer one.
        offsets = [(at.owner, at.offset or 0) for one, at in self.places.values() if callable(one) and draws(one)]
        firsts, counts = set(dict(reversed(offsets)).values()), [offset for _, offset in offsets]
        self._stride = max(counts) - min(counts) + 1 if len(firsts) > 1 else 1

    def seed(self, slots: Slots, targets: Mapping[int, Any], seeds: Seeds, worker: int) -> None:
        """Give each of the `targets` the seed that `set_rnd` has for the object with that identity, if any.

        First come the `slots`, which `set_random_state` may not reach, and would repeat in every worker and epoch.
        """
        for name in filter(self._streams.__contains__, slots):
            slot, seed = slots[name], derive(seeds.own, LOOSE, worker, *self._streams[name]) % MAX_SEED
            if slot.is_own:
                reseed(slot.generator, seed)
            else:
                setattr(slot.holder, str(slot.key), np.random.RandomState(seed))
        for key, target in targets.items():
            if key in self.places and (start := seeds.start_of(target)) is not None:
                target.set_random_state(seed=self.places[key][1].seed(start, worker, self._stride))
