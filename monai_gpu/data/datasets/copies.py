"""The steps that one worker runs: the user's own or, in a thread beside the loop, copies of the known ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai_gpu.data.datasets.chains import DatasetChain
from monai_gpu.data.datasets.marks import Stateful
from monai_gpu.data.datasets.plan import Plan, stand_in_for
from monai_gpu.data.datasets.seeding import Seeds
from monai_gpu.engine.single.compose import Compose
from monai_gpu.tracing.clone import Cloner
from monai_gpu.utils.generators import Slot, State, own_state
from monai_gpu.utils.objects import CACHES, Opaque
from monai_gpu.utils.settings import Settings


class Copies(Opaque):
    """Makes each copy when it is first needed. The user's code is never copied.

    Args:
        plan: the epoch's.
        settings: for each chain, those that the copies get. With None, the steps are the user's own.
        seeds: what to seed the steps of `worker` with. With None they go on from where the user's own are.

    Attributes:
        origins: by name, where each copied generator was when it was copied, if it was not seeded.
    """

    def __init__(
        self, plan: Plan, settings: Mapping[int, Settings] | None = None, seeds: Seeds | None = None, worker: int = 0
    ) -> None:
        self._plan, self.settings, self.seeds, self._worker = plan, settings, seeds, worker
        self._clone = Cloner()
        self._spans: dict[tuple[int, range], tuple[Compose, Stateful]] = {}
        self._wholes: dict[int, Compose] = {}
        self.origins: dict[str, State] = {}

    def seed_shared(self) -> None:
        """Seed what lies outside of the chains, and is the user's own."""
        if self.seeds is not None:
            seeder, slots = self._plan.seeder, self._plan.outer.slots
            holders = {id(slot.holder): slot.holder for slot in slots.values()}
            seeder.seed(slots, {key: holders[key] for key in seeder.places if key in holders}, self.seeds, self._worker)

    def whole(self, chain: DatasetChain) -> Compose:
        """The chain as ours."""
        if chain.number not in self._wholes:
            if self.settings is None:
                twin = object.__new__(Compose)
                twin.__dict__ = vars(chain.compose)
            else:
                tail = self.span(chain, chain.tail).transforms if chain.has_copied_tail else chain.steps
                head = self.span(chain, chain.head).transforms
                twin = self._compose(chain, [*head[: chain.start], *tail[chain.start :]])
            self._wholes[chain.number] = twin
        return self._wholes[chain.number]

    def span(self, chain: DatasetChain, span: range) -> Compose:
        """The chain with stand-ins for all steps but these, so that seeding it reaches only them."""
        return self._made(chain, span)[0]

    def stateful(self, chain: DatasetChain, span: range) -> Stateful:
        """What may change in these steps."""
        return self._made(chain, span)[1]

    def _made(self, chain: DatasetChain, span: range) -> tuple[Compose, Stateful]:
        if (chain.number, span) not in self._spans:
            # A step that chains share has the seed that it gets last, so all of those are seeded at once.
            for one in self._plan.chains if self._plan.sharing and self.seeds else [chain]:
                self._make(one, one.tail if span == chain.tail and span != chain.head else one.head)
        return self._spans[chain.number, span]

    def _make(self, chain: DatasetChain, span: range) -> None:
        if (chain.number, span) in self._spans:
            return
        if self.settings is not None:
            self._clone.recall(self.settings[chain.number])
        steps = list(map(stand_in_for, chain.steps))
        for k in span:
            steps[k] = self._clone(chain.steps[k]) if self.settings is not None and chain.copied[k] else chain.steps[k]
        twin, own, twins = self._compose(chain, steps), chain.stateful_of(span), self._clone.twins
        slots = {name: Slot(twins.get(id(holder), holder), key) for name, (holder, key) in own.slots.items()}
        keepers = {name: twins.get(id(keeper), keeper) for name, keeper in own.keepers.items()}
        self._spans[chain.number, span] = twin, Stateful(slots, keepers)
        if self.seeds is not None and span:
            self._plan.seeder.seed(slots, {id(chain.compose): twin}, self.seeds, self._worker)
        elif self.settings is not None:
            copied = [name for name, slot in slots.items() if slot.holder is not own.slots[name].holder]
            self.origins |= {name: own_state(slots[name].generator) for name in copied if name not in self.origins}

    def _compose(self, chain: DatasetChain, steps: list[Any]) -> Compose:
        saved = vars(chain.compose) if self.settings is None else self.settings[chain.number].saved[id(chain.compose)]
        twin = object.__new__(Compose)
        vars(twin).update({name: value for name, value in saved.items() if name not in CACHES}, transforms=tuple(steps))
        return twin
