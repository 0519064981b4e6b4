"""Decides which chains of a plan are cut. A cut must change nothing that the user's code could see."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import monai.data as md
from monai.transforms import Compose, Randomizable, RandomizableTrait, Transform
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.cuts import Cut, DatasetChain, can_finish_a_part, has_one_form
from monai_gpu.data.datasets.members import head_of, part_chains, reads_as_stock
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.engine.steps import bind, is_plain
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.errors import name_step

Bound = tuple[int, str]
"""How many steps stay before the boundary, and why."""


class Use(NamedTuple):
    """How a chain is used. `members` are the stock datasets that return its result, alone or as a part of an item."""

    members: list[Any]
    is_part: bool


Placing = Callable[[DatasetChain, Use, Bound], Bound | None]
"""Places the boundary of a chain that has none, at the given bound or later. None leaves the chain whole."""


def cut_chains(plan: Plan, placing: Placing | None, any_dataset: bool, keeps_items: bool) -> None:
    """Give the plan's chains their cuts.

    Args:
        plan: a fresh one.
        placing: None cuts only at the user's own boundaries.
        any_dataset: whether to cut the chains of hand-written datasets, and those that make parts of items.
        keeps_items: whether items are kept on the device as they are at the boundary.
    """
    any_dataset = any_dataset and not plan.sharing  # parts would meet a step that they share in another order
    uses = _uses(plan, any_dataset, keeps_items)
    by_hand = any_dataset and not all(map(reads_as_stock, plan.members))
    others = Use([], plan.has_several_random_chains)
    uses = {chain: uses.get(chain, others) for chain in plan.chains if chain in uses or by_hand}
    uses.pop(plan.appended, None)  # type: ignore[arg-type]
    bounds = dict.fromkeys(uses, (0, ""))
    while bounds:  # a step that stays in one head may keep a step that it shares a generator with in another
        for chain, bound in bounds.items():
            chain.cut = _cut(chain, uses[chain], placing, bound, keeps_items)
            is_lazy = by_hand and _can_wait(chain)
            if chain.cut is not None:
                chain.cut = replace(chain.cut, is_lazy=is_lazy) if is_lazy or uses[chain].members else None
        held = _held_before_the_boundary(plan)
        bounds = {chain: last for chain in uses if (last := _last_held(plan, chain, held))}
    if plan.appended is not None and len(plan.cut_chains) > 1:
        raise ValueError(
            "The dataset's chain has a CopyToDevice step and device_transform is given too, so it is unclear where the "
            "device's steps start. Put them all after the CopyToDevice step, or all in device_transform."
        )


def _uses(plan: Plan, any_dataset: bool, keeps_items: bool) -> dict[DatasetChain, Use]:
    uses: dict[DatasetChain, Use] = {}
    for member in plan.members:
        head = head_of(member)
        for compose in [head] if head is not None else part_chains(member) if any_dataset else []:
            if (chain := plan.by_compose.get(id(compose))) is not None:
                is_part = head is None or (_adds_class(member) and not _needs_class(chain, keeps_items))
                before = uses.get(chain, Use([], False))
                before.members.append(member)
                uses[chain] = before._replace(is_part=is_part or before.is_part)
    return uses


def _adds_class(member: Any) -> bool:
    return isinstance(member, md.ImageDataset) and member.labels is not None


def _needs_class(chain: DatasetChain, keeps_items: bool) -> bool:
    return keeps_items or any(isinstance(step, Boundary) or bind(step).mixes for step in chain.steps)


def _cut(chain: DatasetChain, use: Use, placing: Placing | None, bound: Bound, keeps_items: bool) -> Cut | None:
    with_class = not use.is_part and any(map(_adds_class, use.members))
    for place in chain.whole[bound[0] :] if use.is_part else ():
        if not can_finish_a_part(chain.steps[place], chain.reached[place]):
            bound = place + 1, f"{name_step(chain.steps[place])} stays before it, to keep the parts of an item in line"
    start = next((place for place, step in enumerate(chain.steps) if isinstance(step, Boundary)), None)
    if start is not None:
        if chain.cached > start:
            raise ValueError(
                f"cache_n_trans={chain.cached} caches the copy to the device, which is step {start + 1}. "
                f"Use cache_n_trans={start} or less, or move the copy further down the chain."
            )
        return Cut(start, False, "", use.is_part, with_class) if start >= bound[0] else None
    if placing is None or any(isinstance(part, Boundary) for part in chain.reached_by(chain.whole)):
        return None
    placed = placing(chain, use, bound)
    return placed and Cut(placed[0], True, placed[1], use.is_part, with_class)


def _can_wait(chain: DatasetChain) -> bool:
    """Whether the tail is known, so that nobody can tell when it runs."""
    return bool(chain.tail) and all(chain.known[k] and has_one_form(chain.steps[k]) for k in chain.tail)


def _held_before_the_boundary(plan: Plan) -> set[int]:
    """The identities of what the dataset's code and the user's steps can get at, and of the generators in heads."""
    held = set(plan.beside)
    for chain in plan.chains:
        held.update(map(id, plan.users_reach(chain, chain.head)))
        held.update(
            id(one) for slot in chain.stateful_of(chain.head).slots.values() for one in (slot.holder, slot.generator)
        )
    return held


def _last_held(plan: Plan, chain: DatasetChain, held: set[int]) -> Bound | None:
    """The last step of the tail that must run beside the head: the two share it, or it looks at the head's draws."""
    drawing = {id(slot.holder) for slot in chain.stateful_of(chain.head).slots.values()}
    for place in reversed(chain.tail):
        if plan.holds(held, chain, place) or not drawing.isdisjoint(map(id, chain.reached[place])):
            return place + 1, f"{name_step(chain.steps[place])} is used before it too"
    return None


def check_repeatable(plan: Plan) -> None:
    """Raise unless an index stands for the same head output in every epoch, as far as that can be seen beforehand."""
    for member in plan.members:
        if isinstance(member, IterableDataset):
            raise ValueError(
                f"device_cache finds items by their index, which those of {type(member).__name__} lack. Use a "
                "map-style dataset, or ContinuousDataLoader."
            )
    check_cut(plan, "device_cache")
    for dataset in plan.datasets:
        if hasattr(dataset, "set_epoch"):
            raise ValueError(
                f"device_cache would serve the first epoch's items for ever, but {type(dataset).__name__} has a "
                "set_epoch method, so they may change. Leave device_cache out, or use ContinuousDataLoader."
            )
    for part in filter(_is_random, _before_the_boundary(plan)):
        raise ValueError(
            f"device_cache would freeze the draws of {name_step(part)}, which runs before the copy to the device. "
            "Move the random steps after CopyToDeviced or into device_transform, or leave device_cache out."
        )


def check_cut(plan: Plan, keeper: str) -> None:
    """Raise if the steps after a boundary would run before items are kept, and so only once."""
    for part in _before_the_boundary(plan):
        if isinstance(part, Boundary):
            raise ValueError(
                f"{keeper} keeps items as they are at {name_step(part)}, but cannot split this dataset's chain there. "
                "Take the copy and the steps after it out of the chain, and pass the steps as device_transform=."
            )


def _before_the_boundary(plan: Plan) -> list[Any]:
    heads = [part for chain in plan.by_compose.values() for part in chain.reached_by(chain.head)]
    return [part for part in (*heads, *plan.outside, *plan.loose) if not isinstance(part, type)]


def _is_random(part: Any) -> bool:
    if isinstance(part, Compose):  # OneOf and its kin are Composes too
        return not is_plain(part) and type(part).__call__ is not Compose.__call__
    if isinstance(part, Randomizable) and not callable(part):  # MONAI's datasets only draw a split, or a seed
        return not getattr(getattr(type(part), "__getitem__", None), "__module__", "").startswith("monai.")
    foreign = callable(part) and not isinstance(part, Transform) and type(part).__name__.startswith("Rand")
    return foreign or isinstance(part, RandomizableTrait)
