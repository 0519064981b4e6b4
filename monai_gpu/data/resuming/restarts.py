"""Keeps a script that is restarted with its old seed from getting its first epochs again."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import torch

from monai_gpu.utils.generators import GLOBAL, State, global_states, seeded_state

_KEPT_SEEDS = 100  # a script that seeds each epoch anew has no end of them


class Restarts:
    """Says for which global generators an epoch must use a stand-in, as they may be going over old ground.

    That is any that the script has not put back to where it was when the state was stored. For torch's, a seed that
    the run has never had is safe too.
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
