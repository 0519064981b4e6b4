"""What an epoch does with a dataset: which chains it has, where they are cut, and what in them may change."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any

import monai.data as md
import monai.transforms as mt
from torch.utils.data import Dataset, IterableDataset

from monai_gpu import backends
from monai_gpu.data.datasets.chains import Cut, DatasetChain, draws, is_known_step
from monai_gpu.data.datasets.marks import Stateful
from monai_gpu.data.datasets.members import (
    Calls,
    cached_steps,
    datasets_in,
    head_of,
    holds_in_memory,
    is_known_dataset,
    members,
    part_chains,
    reseeds_for_each_item,
)
from monai_gpu.data.datasets.seeding import Place, Seeder, Seeds, places_in
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.order import is_library, is_monais
from monai_gpu.integrations import private
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.clone import pose_as
from monai_gpu.tracing.registry import is_transform
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.generators import slots_in
from monai_gpu.utils.objects import CACHES, Opaque, attributes_of, by_name, reach
from monai_gpu.utils.settings import Settings

DeviceTransform = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class Plan(Opaque):
    """A survey of the user's own objects. It changes none of them.

    Args:
        dataset: any dataset.
        steps: the `appended` ones, which every item goes through last, if there are to be such.
        collate: the user's collate function, which may use the dataset's steps too.
        init_fn: the user's `worker_init_fn`.

    Attributes:
        members: the datasets that hold the items, each once.
        outside: all that the dataset reaches without going into a transform.
        loose: the outermost transforms that are no plain chains, and all that those reach.
        chains: the outermost plain chains, and last the `appended` one.
        outer: what may change outside of those.
        beside: the identities of what the user's code can get at outside of the chains, whatever the cuts are.
        holds_collate: whether `collate` must run where the dataset is read.
        sharing: the identities of the chains that hold a random step of an earlier one.
    """

    stops_only_small_samples = False  # as larger ones are fused as quickly alone, where no thread or device waits
    trusts_datasets = False  # to return what their chains do, untouched; a state of version 1 may say so

    def __init__(self, dataset: Any, steps: DeviceTransform = None, collate: Any = None, init_fn: Any = None) -> None:
        self.dataset, self.appended_steps = dataset, steps
        self.members = list({id(member): member for member in members(dataset)}.values())
        self.outside = list(reach(dataset, enters=lambda part: not is_transform(part)))
        self.datasets = [part for part in self.outside if issubclass(type(part), Dataset)]
        for kind in set(map(type, self.datasets)):
            private.require(kind)
        outermost = list(filter(is_transform, self.outside))
        nested = {id(step) for one in outermost for step in _nested(one)}
        composes = [one for one in outermost if is_plain(one) and id(one) not in nested]
        self._closed = set(map(id, (*self.members, *self.datasets, *composes)))
        self._others = [(one, self._parts(one)) for one in outermost if id(one) not in self._closed]
        self.loose = [part for _, parts in self._others for part in parts]
        self.chains = [self._survey(compose, number) for number, compose in enumerate(composes)]
        self.by_compose = {id(chain.compose): chain for chain in self.chains}
        self.appended = None if steps is None else self._append(steps)
        for dataset in self.datasets:
            for chain in filter(None, (self.by_compose.get(id(value)) for value in vars(dataset).values())):
                chain.cached = max(chain.cached, cached_steps(dataset))
        self._name_state()
        self.holds_collate = collate is not None and self._needs_the_reader(collate, init_fn)
        collated_beside = (step for chain in self.by_compose.values() for step in chain.steps if self.holds_collate)
        self.beside = {id(part) for part in (*self.loose, *collated_beside)}
        self.beside |= {id(slot.generator) for slot in self.outer.slots.values()}
        held = self.beside | {id(part) for chain in self.chains for part in chain.users_reach(chain.whole)}
        for chain in self.chains:
            chain.copied = [known and not chain.is_among(held, k) for k, known in enumerate(chain.known)]
        self.ways: dict[int, Any] = {}  # for the readers, by the identity of a member
        self._links = _links(one for one in (*self.datasets, *composes) if not isinstance(one, IterableDataset))
        lists = [one for one in (*self._links[2], steps) if type(one) is list and any(map(callable, one[:1]))]
        self._lists = [(one, list(map(id, one))) for one in lists]
        if any(chain.steps for chain in self.chains):
            backends.prepare_host()  # or each epoch's forked workers would spend most of a second on that

    def _parts(self, step: Any) -> list[Any]:
        return list(reach(step, enters=lambda part: id(part) not in self._closed))

    def _needs_the_reader(self, collate: Any, init_fn: Any) -> bool:
        """Whether `collate` asks which worker it is in, or uses a step, or a container that `init_fn` may fill."""
        parts, chains = list(reach(collate)), self.by_compose.values()
        functions = (part for part in parts if type(part) is FunctionType and not is_library(part))
        asks = any("get_worker_info" in function.__code__.co_names for function in functions)
        reached = set(map(id, parts))
        is_filled = any(id(part) in reached for part in reach(init_fn) if type(part) in (dict, list, set))
        return asks or is_filled or any(chain.is_among(reached, k) for chain in chains for k in chain.whole)

    def _survey(self, compose: mt.Compose, number: int) -> DatasetChain:
        steps = tuple(vars(compose)["transforms"])
        parts = list(map(self._parts, steps))
        return DatasetChain(compose, number, steps, parts, list(map(is_known_step, steps, parts)))

    def _append(self, given: Any) -> DatasetChain:
        """The chain of a `device_transform`. It is seeded as the end of the dataset's, if that has just one."""
        compose = object.__new__(mt.Compose)  # `Compose(steps)` would reseed the user's objects
        vars(compose).update(vars(given if is_plain(given) else mt.Compose()))
        steps = given.transforms if is_plain(given) else given if isinstance(given, list | tuple) else [given]
        if not all(map(callable, steps)):
            raise TypeError(f"device_transform must be a transform, a Compose or a list of them, not {given!r}.")
        random = [chain for chain in self.chains if chain.is_random]
        before = tuple(map(stand_in_for, random[0].steps)) if len(random) == 1 else ()
        compose.transforms = (*before, *steps)
        self.chains.append(chain := self._survey(compose, len(self.chains)))
        chain.cut = Cut(len(before))
        return chain

    def _name_state(self) -> None:
        """Name what may change by where it is first found, so that a step which chains share has one name."""
        names: dict[tuple[int, str | None], str] = {}

        def stateful(prefix: str, parts: list[Any]) -> Stateful:
            slots = slots_in(part for part in parts if not _has_idle_generator(part))
            idle = {id(part.R) for part in parts if _has_idle_generator(part)}
            slots = {name: slot for name, slot in slots.items() if slot.key or id(slot.holder) not in idle}
            keepers = by_name(filter(_may_keep_state, parts))
            return Stateful(
                {names.setdefault((id(one.holder), one.key), prefix + name): one for name, one in slots.items()},
                {names.setdefault((id(one), ""), prefix + name): one for name, one in keepers.items()},
            )

        self.sharing: set[int] = set()
        self.stateful = Stateful()
        generators: set[int] = set()
        for chain in self.chains:
            chain.stateful = [stateful(f"{chain.number}.{k}.", parts) for k, parts in enumerate(chain.reached)]
            own = chain.stateful_of(chain.whole)
            ids = {id(slot.generator) for slot in own.slots.values() if slot.generator is not mt.Randomizable.R}
            if ids & generators or own.slots.keys() & self.stateful.slots.keys():
                self.sharing.add(id(chain.compose))
            generators |= ids
            self.stateful.add(own)
        self.outer = stateful("", self.outside + self.loose)
        self.stateful.add(self.outer)

    def chains_of(self, member: Any) -> list[DatasetChain]:
        """Those that make a stock member's items, or the parts of those."""
        composes = part_chains(member) if (head := head_of(member)) is None else [head]
        return [chain for compose in composes if (chain := self.by_compose.get(id(compose)))]

    @property
    def cut_chains(self) -> list[DatasetChain]:
        return [chain for chain in self.chains if chain.cut is not None]

    @cached_property
    def reads_users_code(self) -> bool:
        """Whether any of the user's code runs before the boundary."""
        resident = all(map(holds_in_memory, self.members))
        running = [(chain, k) for chain in self.chains for k in chain.head[chain.cached if resident else 0 :]]
        return not (
            is_known_dataset(self.dataset)
            and all(chain.known[k] for chain, k in running if chain is not self.appended)
            and all(is_known_step(one, parts) for one, parts in self._others)
        )

    @cached_property
    def has_boundary(self) -> bool:
        """Whether any step is one, be the chain cut there or not."""
        parts = (*self.loose, *(part for chain in self.chains for part in chain.reached_by(chain.whole)))
        return any(issubclass(type(part), Boundary) for part in parts)

    @cached_property
    def reads_only_copies(self) -> bool:
        """Whether reading can be taken back: all that draws or could be changed before the boundary can be a copy."""
        running = ((chain, k) for chain in self.by_compose.values() for k in chain.head[chain.cached :])
        outer = set(map(id, self.members))
        inner = (one for one in self.datasets if id(one) not in outer)
        fills = any(isinstance(one, md.PersistentDataset) or vars(one).get("runtime_cache") for one in inner)
        return not (self.shared.slots or fills) and all(chain.copied[k] for chain, k in running)

    @cached_property
    def has_several_random_chains(self) -> bool:
        """Whether a dataset has, as for its images and its masks."""
        held = ([self.by_compose.get(id(value)) for value in vars(dataset).values()] for dataset in self.datasets)
        return any(len({chain for chain in chains if chain and chain.is_random}) > 1 for chains in held)

    @cached_property
    def shared(self) -> Stateful:
        """What may change before the boundary, in objects that are never copied."""
        heads = (chain.stateful[k] for chain in self.chains for k in chain.head if not chain.copied[k])
        return Stateful().add(self.outer, *heads)

    def settings(self, with_tails: bool = True) -> dict[int, Settings]:
        """For each chain, the settings that it and its copied steps have now."""
        found = {}
        for chain in self.chains:
            places = [k for k in (chain.whole if with_tails else chain.head) if chain.copied[k]]
            found[chain.number] = Settings([chain.compose, *(part for k in places for part in chain.reached[k])])
        return found

    def lasting_generators(self) -> list[Any]:
        """The generators that stay the same objects unless the user seeds a step."""
        reseeding = [one for dataset in self.datasets if reseeds_for_each_item(dataset) for one in datasets_in(dataset)]
        reseeded = {id(value) for dataset in reseeding for value in vars(dataset).values()}
        chains = [chain for chain in self.chains if id(chain.compose) not in reseeded]
        return [slot.generator for chain in chains for slot in chain.stateful_of(chain.whole).slots.values()]

    def is_current(self) -> bool:
        """Whether the datasets hold the same chains and members, and the chains the same steps."""
        holders, keys, values = self._links
        is_linked = all(map(operator.is_, map(dict.get, holders, keys), values))
        return is_linked and not (self._lists and any(list(map(id, steps)) != ids for steps, ids in self._lists))

    def check_limits(self) -> None:
        """Raise if a step asks for absurdly much, on either side of the boundary."""
        for transform in (*(chain.compose for chain in self.chains), *(one for one, _ in self._others)):
            check_limits(transform)

    @cached_property
    def seeder(self) -> Seeder:
        places = places_in(self.dataset)
        if self.appended is not None:
            random = [(target, place) for target, place in places if callable(target) and draws(target)]
            follows_one = len(random) == 1 and is_plain(random[0][0])
            places.append((self.appended.compose, random[0][1] if follows_one else Place(offset=None if random else 0)))
        # A dataset's own generator may have to give all workers one order. That of a source of new samples may not.
        own = slots_in(part for part in self.outside if not (is_transform(part) or isinstance(self.dataset, Calls)))
        ordering = (slot for slot in own.values() if slot.key != "R" or isinstance(slot.holder, IterableDataset))
        spared, slots = {id(slot.generator) for slot in ordering}, self.stateful.slots
        names = {name for name, slot in slots.items() if not (slot.is_own and id(slot.generator) in spared)}
        owners = {name: chain.compose for chain in self.chains for name in chain.stateful_of(chain.whole).slots}
        return Seeder(places, self.sharing, slots, {name: owners.get(name) for name in names})

    def seed(self, seeds: Seeds, worker: int, spares_seeded: bool = False) -> None:
        """Seed the user's own objects. With `spares_seeded`, generators that MONAI would not seed go on as they are."""
        slots = {name: slot for name, slot in self.stateful.slots.items() if not (spares_seeded and slot.is_own)}
        self.seeder.seed(slots, {key: target for key, (target, _) in self.seeder.places.items()}, seeds, worker)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker surveys its own copy, in which functions find the globals of its own modules."""
        outline = [(_outline(chain), chain.cut, list(map(id, _traceable(chain)))) for chain in self.chains]
        return _survey_again, (self.dataset, self.appended_steps, outline), {"trusts_datasets": self.trusts_datasets}

    def replaced(self, **attributes: Any) -> Plan:
        twin = object.__new__(Plan)
        vars(twin).update(vars(self), **attributes)
        return twin


class _Skipped(mt.Randomizable, mt.Identity):
    """Uses up the seed of a step that runs elsewhere."""

    def set_random_state(self, seed: Any = None, state: Any = None) -> _Skipped:
        return self


_SKIPPED, _NOTHING = _Skipped(), mt.Identity()


def stand_in_for(step: Any) -> Any:
    """What takes the place of `step` in a chain that is only seeded, so that the other steps get their own seeds."""
    return _SKIPPED if isinstance(step, mt.Randomizable) else _NOTHING


def is_stand_in(step: Any) -> bool:
    return step is _SKIPPED or step is _NOTHING


def _may_keep_state(part: Any) -> bool:
    """MONAI's steps remember nothing from one sample to the next, but for the number in the name of a saved file."""
    is_users = callable(part) and hasattr(part, "__dict__") and not is_library(type(part))
    return is_users or issubclass(type(part), mt.SaveImage | IterableDataset)


def _has_idle_generator(part: Any) -> bool:
    """Whether `part` has an `R` that reading never draws from."""
    is_stock = isinstance(part, md.Dataset) and isinstance(part, mt.Randomizable) and is_monais(part)
    return part is _SKIPPED or is_plain(part) or is_stock


def _nested(transform: Any) -> list[Any]:
    steps = attributes_of(transform).get("transforms", ()) if isinstance(transform, mt.Compose) else ()
    return [one for step in steps for one in (step, *_nested(step))]


def _links(holders: Iterable[Any]) -> tuple[list[dict[str, Any]], list[str], list[Any]]:
    links = [
        (vars(holder), key, value)
        for holder in holders
        for key, value in vars(holder).items()
        if (key != "R" and key not in CACHES if is_plain(holder) else _is_link(key, value))
    ]
    return [link[0] for link in links], [link[1] for link in links], [link[2] for link in links]


def _is_link(key: str, value: Any) -> bool:
    return callable(value) or isinstance(value, Dataset) or key in ("data", "datasets", "_cache") or "transform" in key


def _outline(chain: DatasetChain) -> list[str]:
    return [type(step).__name__ for step in chain.steps]


def held_by_steps(root: Any) -> Iterator[Any]:
    """What transforms and plain containers hold, without the globals and closures that differ between processes."""
    return reach(root, enters=lambda part: is_transform(part) or type(part) in (list, tuple, dict))


def _traceable(chain: DatasetChain) -> list[Any]:
    return [one for one in held_by_steps(chain.compose) if isinstance(one, mt.TraceableTransform)]


def _survey_again(
    dataset: Any, appended: DeviceTransform, outline: list[tuple[list[str], Cut | None, list[int]]]
) -> Plan:
    plan = Plan(dataset, appended)
    for chain, (steps, cut, identities) in zip(plan.chains, outline, strict=False):
        if _outline(chain) == steps:
            chain.cut = cut
            for transform, identity in zip(_traceable(chain), identities, strict=False):
                pose_as(transform, identity)
    if plan.appended is not None:
        plan.appended.number = len(outline) - 1
    return plan
