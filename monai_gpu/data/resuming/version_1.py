"""Migrates a state of version 1.

Its loader seeded every epoch anew, even without workers, and ran the tails of all workers on one set of generators.
Its marks name only the generators that had moved, by their class and their count on each side of the boundary.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from monai.transforms import Randomizable
from monai.utils import MAX_SEED

from monai_gpu.data.datasets.chains import draws
from monai_gpu.data.datasets.marks import Marks
from monai_gpu.data.datasets.members import datasets_in
from monai_gpu.data.datasets.plan import Plan, held_by_steps
from monai_gpu.data.datasets.seeding import LOOSE, UNPLACED, Place, Seeds, derive, places_in
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.clone import Cloner
from monai_gpu.utils.generators import GLOBAL, is_generator, reseed, state_of
from monai_gpu.utils.objects import by_name


def upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """`state` in the present format, but for its marks, which `marks_of_version_1` reads once the seed is known."""
    if state["version"] != 1:
        return state
    epoch = state["epoch"]
    workers: dict[str, Any] = {"count": 0, "seed": None, "last": False, "marks": {}}
    if epoch is not None:
        marks = {side: mark for side, mark in epoch["marks"].items() if any(mark.values())}
        workers |= {"count": epoch["workers"], "marks": {0: dict.fromkeys(marks)}}
        epoch = epoch | {"first globals": {}, "last globals": {}, "calls": 1, "shares tails": True}
        epoch |= {"marks": {}, "version 1": marks}
    fit = state["fit"] | {"random steps": sorted(state["fit"].get("random steps", ()))}
    return {**state, "fit": fit, "workers": workers, "epoch": epoch}


def marks_of_version_1(plan: Plan, stored: Mapping[str, Any], seed: int, count: int, skips: bool) -> dict[int, Marks]:
    """Where each of `count` workers stood, or unless the loader `skips` what was consumed, where it had started."""
    seed, places = Seeds.of(seed).own, places_in(plan.dataset)
    offsets = [place.offset for one, place in places if callable(one) and draws(one) and place.offset is not None]
    stride = max(offsets) - min(offsets) + 1 if offsets else 1
    place_of = {id(one): place for one, place in [*places, *plan.seeder.places.values()]}
    tails = [part for chain in plan.cut_chains for part in chain.reached_by(chain.tail)]
    in_tails = set(map(id, tails))
    heads = [part for part in held_by_steps([one for one, _ in places if callable(one)]) if id(part) not in in_tails]
    marks: dict[int, Marks] = {}
    for worker in range(count):
        targets = [(one, place_of[id(one)]) for one, _ in places]
        marks[worker] = _seeded(plan, targets, in_tails, heads, (seed, 0, worker, stride))
        holders = [*datasets_in(plan.dataset), *(one for one, _ in places), *heads]
        marks[worker] |= _renamed(plan, stored.get(str(worker)) if skips else None, holders)
    for number, chain in enumerate(plan.cut_chains):
        target = [(chain.compose, place_of.get(id(chain.compose), Place(offset=None)))]
        marks[0] |= _seeded(plan, target, set(), tails, (seed, number + 1, 0, 1))
    marks[0] |= _renamed(plan, stored.get("tail") if skips else None, tails)
    return marks


def _seeded(
    plan: Plan, targets: list[tuple[Any, Place]], left_out: set[int], wanted: list[Any], how: tuple[int, int, int, int]
) -> Marks:
    """The states that the generators of the `wanted` parts started with. The `left_out` ones were not counted."""
    (seed, salt, worker, stride), clone = how, Cloner()
    numbers = {pickle.dumps(state_of(Randomizable.R)): -1}
    position = 0
    for target, place in targets:
        own, position = position, position + 1
        if not callable(target):
            continue
        twin = clone(target)
        found = [part for part in held_by_steps(target) if is_generator(part) and id(part) not in left_out]
        for number, generator in enumerate(found, own):
            number = numbers.setdefault(pickle.dumps(state_of(generator)), number)
            own = number if generator is getattr(target, "R", None) else own
            if isinstance(generator, np.random.RandomState | np.random.Generator):
                reseed(clone(generator), derive(seed, LOOSE, salt, worker, number, *place.member) % MAX_SEED)
        position += len(found)
        if hasattr(twin, "set_random_state"):
            unplaced = derive(seed, UNPLACED, salt, worker, own, *place.member) % MAX_SEED
            twin.set_random_state(seed=unplaced if place.offset is None else place.seed(seed, worker, stride))
    ids = set(map(id, wanted))
    slots = {name: slot for name, slot in plan.stateful.slots.items() if id(slot.holder) in ids & clone.twins.keys()}
    return {name: state_of(slot._replace(holder=clone(slot.holder)).generator) for name, slot in slots.items()}


def _renamed(plan: Plan, mark: Mapping[str, Any] | None, parts: list[Any]) -> Marks:
    if mark is None:
        return {}
    holders = by_name(part for part in parts if hasattr(part, "__dict__") and not is_plain(part))
    slots = {(id(slot.holder), slot.key): name for name, slot in plan.stateful.slots.items()}
    keepers = {id(keeper): name for name, keeper in plan.stateful.keepers.items()}
    marks = {name: state for name, state in mark["generators"].items() if name in GLOBAL}
    for name, state in mark["generators"].items():
        holder, _, key = name.rpartition(".")
        if found := slots.get((id(holders.get(holder)), key)):
            marks[found] = state
    for holder, values in mark["assigned"].items():
        if found := keepers.get(id(holders.get(holder))):
            marks |= {f"{found}:{key}": value for key, value in values.items()}
    return marks
