"""Which seed each transform gets, for each epoch, rank and worker. docs/seeding.md is the contract."""

from __future__ import annotations

import os
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from monai.utils import MAX_SEED

from monai_gpu.batch.steps import is_plain
from monai_gpu.utils.generators import set_state, state_of

_Generator = np.random.RandomState | np.random.Generator
_RANK, _MEMBER, _UNPLACED, _LOOSE = range(4)  # keep seeds that are derived for different reasons apart


def draw_epoch_seed(generator: torch.Generator | None) -> int:
    """Make the one draw that torch's ``DataLoader`` makes per epoch. Ranks other than 0 mix their rank in."""
    device = "cpu" if generator is None else generator.device
    return for_rank(int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)))


def for_rank(seed: int) -> int:
    return _derive(seed, _RANK, rank()) if rank() else seed


def rank() -> int:
    return torch.distributed.get_rank() if _in_group() else int(os.environ.get("RANK") or 0)


def world_size() -> int:
    return torch.distributed.get_world_size() if _in_group() else int(os.environ.get("WORLD_SIZE") or 1)


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def seed_process(seed: int, worker: int) -> None:
    """Seed the global generators of a worker process with the values that torch's workers use."""
    random.seed(seed + worker)
    torch.manual_seed(seed + worker)
    np.random.seed(np.random.SeedSequence([worker, seed & 0xFFFFFFFF, seed >> 32, 0]).generate_state(4))  # noqa: NPY002


def draws(transform: Any) -> bool:
    """Whether ``transform`` is random itself or, for a plain ``Compose``, holds a step that is."""
    if is_plain(transform):
        return any(map(draws, transform.transforms))
    return hasattr(transform, "set_random_state")


@dataclass(frozen=True)
class Place:
    """Where an object sits in a dataset, as far as seeding goes.

    Attributes:
        member: its position in each enclosing ``ConcatDataset``; empty for first members and other datasets.
        offset: what ``monai.data.utils.set_rnd`` adds to the seed by the time it gets there, or None if it never does.
    """

    member: tuple[int, ...] = ()
    offset: int | None = 0


class Seeder:
    """Seeds private copies of transforms as ``set_rnd`` would, and closes the gaps that it leaves.

    Args:
        targets: the objects to seed, with their places.
        stride: the distance between two workers' seeds. ``set_rnd`` counts up from its seed, so with several
            chains, worker 1's first one would otherwise repeat worker 0's second.
        salt: tells apart seeders that get the same seed, for the generators which ``set_rnd`` does not reach.
    """

    def __init__(self, targets: Iterable[tuple[Any, Place]], stride: int = 1, salt: int = 0) -> None:
        self._stride, self._salt = stride, salt
        self._targets: list[tuple[Any, Place, int]] = []
        self._generators: list[tuple[_Generator, Place, int]] = []
        # Generators that the user left in step (one for images, one for labels) share a number and so stay in step.
        numbers: dict[bytes, int] = {}
        unseeded = _state(Randomizable.R)
        for target, place in targets:
            own = position = len(self._generators) + len(self._targets)
            for number, generator in enumerate(_generators(target), position):
                if (state := _state(generator)) != unseeded:
                    number = numbers.setdefault(state, number)
                if generator is getattr(target, "R", None):
                    own = number
                self._generators.append((generator, place, number))
            self._targets.append((target, place, own))

    @property
    def targets(self) -> list[Any]:
        return [target for target, _, _ in self._targets]

    def seed(self, seed: int, worker: int = 0) -> None:
        # A random transform inside a wrapper is out of `set_random_state`'s reach, and would replay every epoch.
        for generator, place, number in self._generators:
            _reseed(generator, _derive(seed, _LOOSE, self._salt, worker, number, *place.member) % MAX_SEED)
        for target, place, number in self._targets:
            if not hasattr(target, "set_random_state"):
                continue
            if place.offset is None:
                start = _derive(seed, _UNPLACED, self._salt, worker, number, *place.member)
            else:
                start = _derive(seed, _MEMBER, *place.member) if place.member else seed
                start += worker * self._stride + place.offset
            target.set_random_state(seed=start % MAX_SEED)


def checkpoint(transforms: Iterable[Any]) -> Callable[[], None]:
    """A function that takes the generators of ``transforms`` back to where they are now."""
    states = [(one, state_of(one)) for transform in transforms for one in _generators(transform)]

    def rewind() -> None:
        for generator, state in states:
            set_state(generator, state)

    return rewind


def _derive(seed: int, *reasons: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=reasons).generate_state(1, np.uint64)[0]) >> 1


def _generators(item: Any) -> list[_Generator]:
    """The NumPy generators that ``clone_chain`` made for a transform. A dataset has none of those."""
    return list({id(part): part for part in _parts(item, set()) if isinstance(part, _Generator)}.values())


def transforms_in(items: Iterable[Any]) -> list[Any]:
    """Those of ``items`` that are transforms, and all that ``clone_chain`` clones inside them."""
    seen: set[int] = set()
    return [part for item in items for part in _parts(item, seen) if not isinstance(part, _Generator)]


def _parts(item: Any, seen: set[int]) -> Iterator[Any]:
    while isinstance(item, partial | MethodType):  # the transform behind a stored method is cloned too
        item = item.func if isinstance(item, partial) else item.__self__
    if id(item) in seen or not isinstance(item, Transform | Randomizable) or not callable(item):
        return
    seen.add(id(item))
    yield item
    for value in vars(item).values():
        if isinstance(value, _Generator):
            yield value
        for part in value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]:
            yield from _parts(part, seen)


def _state(generator: _Generator) -> bytes:
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False)["state"])
    return pickle.dumps(generator.bit_generator.state["state"])


def _reseed(generator: _Generator, seed: int) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.seed(seed)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
