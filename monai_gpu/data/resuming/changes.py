"""What has changed since the loader first saw it: in the user's objects, and in the global generators of a restart."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.marks import FEW, Followed, assign, is_random_state
from monai_gpu.data.datasets.members import datasets_in
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.sampling import samplers_of
from monai_gpu.utils.generators import GLOBAL, State, global_states, is_generator, seeded_state
from monai_gpu.utils.objects import by_name

_MANY = 1 << 24  # numbers in one attribute of a sampler, which has some for each item
_ORDER = ("epoch", "seed")  # with generators, they fix an epoch's order, whether or not they have changed
_KEPT_SEEDS = 100  # a script that seeds each epoch anew has no end of them
_SHARDS = ("num_replicas", "num_processes")

Stored = dict[str, dict[str, tuple[Any, int]]]
"""By object and attribute: its value, and a checksum of the one that it had at first."""


class Changes:
    """Follows a loader's and its datasets' generators, its samplers or iterable datasets, and steps that keep state."""

    def __init__(self) -> None:
        self._order: dict[str, Followed] = {}
        self._steps: dict[str, Followed] = {}
        self._is_sharded = False

    def follow(self, loader: Any, plan: Plan) -> None:
        """Take up the objects that the loader has now. Those that it had before keep their first values."""
        known = {id(one.target): one for one in [*self._order.values(), *self._steps.values()]}

        def followed(objects: Iterable[Any], limit: int) -> dict[str, Followed]:
            return {name: known.get(id(one)) or Followed(one, limit) for name, one in by_name(objects).items()}

        iterable = isinstance(loader.dataset, IterableDataset)
        datasets = datasets_in(loader.dataset)
        order = datasets if iterable else samplers_of(loader)
        held = [] if iterable else [one for dataset in datasets for key, one in vars(dataset).items() if key != "R"]
        order += filter(is_generator, [loader.generator, *held])
        steps = [one for one in plan.stateful.keepers.values() if callable(one)]
        self._order, self._steps = followed(order, 0 if iterable else _MANY), followed(steps, FEW)
        self._is_sharded = any(hasattr(one, key) for one in order for key in _SHARDS)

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
        for name, one in (self._order | self._steps if steps else self._order).items():
            values = stored.get(name, {})
            if own_rank:
                one.go_back({key: value for key, (value, _) in values.items()})
            else:
                assign(one.target, _fitting(one, values, self._is_sharded))

    def go_on(self, stored: Stored, own_rank: bool, order: bool = True) -> None:
        """From the end of a stored epoch, perhaps of another loader. An object that was built otherwise stays so."""
        for name, one in (self._order | self._steps if order else self._steps).items():
            values = _fitting(one, stored.get(name, {}), own_rank or self._is_sharded)
            if _is_later(getattr(one.target, "epoch", None), values.get("epoch")):
                del values["epoch"]
            assign(one.target, values)

    def have_moved_on(self, stored: Stored) -> bool:
        """Whether `set_epoch` has named a later epoch than the stored one."""
        return any(
            _is_later(getattr(one.target, "epoch", None), stored.get(name, {}).get("epoch", [None])[0])
            for name, one in self._order.items()
        )


def _fitting(followed: Followed, values: Mapping[str, tuple[Any, int]], any_order: bool) -> dict[str, Any]:
    """Those of the stored `values` that began as ours did. With `any_order`, also all that fix an epoch's order."""
    return {
        key: value
        for key, (value, checksum) in values.items()
        if checksum == followed.checksum(key) or (any_order and (key in _ORDER or is_random_state(value)))
    }


def _is_later(epoch: Any, other: Any) -> bool:
    return type(epoch) is int is type(other) and epoch > other


class Restarts:
    """Keeps a script that is restarted with its old seed from getting its first epochs again.

    An epoch uses a stand-in for each global generator that the script has not put back to where it was when the state
    was stored. For torch's, a seed that the run has never had is safe too.
    """

    def __init__(self) -> None:
        self.epochs = 0
        self._seeds: list[int] = []
        self.suspect: set[str] = set()
        self._old_seeds: set[int] | None = None  # None stands for any
        self._stored_at: Mapping[str, int] | None = None
        self._salt = 0

    def store(self) -> dict[str, Any]:
        at = {name: _checksum(state) for name, state in global_states().items()}
        return {"epochs": self.epochs, "seeds": list(self._seeds), "suspect": sorted(self.suspect), "at": at}

    def load(self, stored: Mapping[str, Any], own_rank: bool) -> None:
        self.epochs, self._seeds, self.suspect = stored["epochs"], list(stored["seeds"]), set(stored["suspect"])
        self._stored_at, self._salt = stored["at"], sum(stored["at"].values())
        self._old_seeds = set(self._seeds) if own_rank else None

    def catch_up(self, epochs: int) -> None:
        """Go on with a run that has had so many `epochs`, which this loader knows nothing of."""
        self.epochs, self.suspect, self._old_seeds = epochs, set(GLOBAL), None

    def look(self, is_needed: bool) -> dict[str, State]:
        """The global generators, as an epoch or the rest of one begins. If nothing needs them, none."""
        states = global_states() if is_needed or self.suspect or self._stored_at is not None else {}
        if self._stored_at is not None:
            self.suspect = self.suspect | {
                name for name, state in states.items() if _checksum(state) != self._stored_at.get(name)
            }
            self._stored_at = None
        return states

    def stand_ins(self, states: Mapping[str, State]) -> dict[str, State]:
        """Begin a new epoch. The states that it must use in the place of some of the global `states`."""
        self.epochs, seed = self.epochs + 1, torch.initial_seed()
        if seed not in self._seeds and len(self._seeds) < _KEPT_SEEDS:
            self._seeds.append(seed)
        names = self.suspect - ({"torch"} if self._old_seeds is not None and seed not in self._old_seeds else set())
        return {
            name: seeded_state(name, (_checksum(states[name]) + self._salt + self.epochs) % 2**32) for name in names
        }


def _checksum(state: State) -> int:
    return zlib.crc32(repr(state[1]).encode() if isinstance(state[1], dict) else state[1])
