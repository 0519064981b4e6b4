"""Where a plan's chains are cut. A cut changes nothing that the user's code could see, and never depends on timing."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import monai.data as md
import monai.transforms as mt
import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.transforms import Compose, Randomizable, RandomizableTrait, Transform
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.chains import Cut, DatasetChain, can_finish_a_part, draws, has_one_form, leaves_of
from monai_gpu.data.datasets.members import head_of, holds_in_memory, is_known_dataset, reads_as_stock
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.wiring import Wiring
from monai_gpu.data.workers.collate import is_users
from monai_gpu.engine.engine import Options
from monai_gpu.engine.order import draws_as_stock, holds_foreign_code
from monai_gpu.engine.steps import Mixing, bind, is_mixing
from monai_gpu.lowering.utility.lambdas import variables_of
from monai_gpu.tracing.chains import both_forms, is_plain
from monai_gpu.tracing.registry import draws_dense_field, has_users_lowering, kind_of, refusal
from monai_gpu.transforms.device import Boundary
from monai_gpu.transforms.valid_crop import RandValidCrop, RandValidCropd
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.objects import leaves

_READING = (mt.LoadImage, mt.LoadImaged, mt.EnsureChannelFirst, mt.EnsureChannelFirstd)
CROPS = (
    *both_forms("Crop ResizeWithPadOrCrop GridPatch RandGridPatch RandSpatialCropSamples RandWeightedCrop"),
    *both_forms("RandCropByPosNegLabel RandCropByLabelClasses"),
    *(RandValidCrop, RandValidCropd, dt.RandCropBoxByPosNegLabeld),
)
_RESIZES = (mt.Resize, mt.Resized, mt.Spacing, mt.Spacingd, mt.SpatialResample, mt.ResampleToMatchd)
_TAKE_ANY_CLASS = (mt.Lambda, mt.Lambdad, mt.RandLambda)  # RandLambdad hands its function a MetaTensor
_GIVE_TENSORS = (*_READING, mt.LazyTransform, mt.EnsureType, mt.EnsureTyped, mt.ToTensor, mt.ToTensord)
_WORTH_A_BATCH = 16  # steps on small images, in a whole batch, that take MONAI as long as a batch takes us at least
_SMALL = 1 << 15  # voxels for which a step costs MONAI about as much as its Python does

Bound = tuple[int, str]
"""How many steps stay before the boundary, and why."""


@dataclass
class Use:
    """How a chain is used. `members` are the stock datasets that return its result, alone or as a part of an item."""

    members: list[Any]
    is_part: bool


def plan_for(wiring: Wiring, workers: int, version_1: Mapping[str, Any] | None = None) -> Plan:
    """The dataset's chains with their cuts. The marks of a state of `version_1` ask for the cuts that it had."""
    loader, kept, may_last = wiring.loader, wiring.kept, not (workers or version_1 is not None or wiring.in_a_thread)
    made_by = [loader.dataset, wiring.collate_fn, *map(vars(loader).get, loader.option_names())]
    if may_last and kept.plan and all(map(operator.is_, made_by, kept.plan[1])) and kept.plan[0].is_current():
        return kept.plan[0]
    collate_fn, steps = wiring.collate_fn if is_users(wiring.collate) else None, loader.device_transform
    plan = Plan(loader.dataset, steps, collate_fn, wiring.init_fn if workers else None)
    is_placed = loader.device is not None and steps is None and not (wiring.in_a_thread or plan.holds_collate)
    placer = Placer(wiring, plan, workers, version_1 is not None) if is_placed else None
    any_dataset = steps is None and not wiring.budget and (version_1 is None or "tail" in version_1)
    cut_chains(plan, placer, any_dataset, keeps_items=bool(wiring.budget))
    plan.stops_only_small_samples = bool(placer and placer.is_alone and not placer.always) and plan.reads_users_code
    plan.trusts_datasets = version_1 is not None
    if wiring.budget:
        check_repeatable(plan, loader.device)
        plan = plan if plan.cut_chains else Plan(loader.dataset, [])  # items are kept one by one
    may_last &= plan.reads_users_code or not plan.cut_chains  # or a thread is sure to need a fresh one
    kept.plan = (plan, made_by) if may_last else None
    kept.checkpoints.follow(loader, plan)
    return plan


def cut_chains(plan: Plan, placer: Placer | None, any_dataset: bool, keeps_items: bool) -> None:
    """Give the plan's chains their cuts.

    Args:
        plan: a fresh one.
        placer: None cuts only at the user's own boundaries.
        any_dataset: whether to cut the chains of hand-written datasets, and those that make parts of items.
        keeps_items: whether items are kept on the device as they are at the boundary.
    """
    any_dataset = any_dataset and not plan.sharing  # parts would meet a step that they share in another order
    uses = _uses(plan, any_dataset, keeps_items)
    by_hand = any_dataset and not all(map(reads_as_stock, plan.members))
    others = Use([], plan.has_several_random_chains)
    uses = {chain: uses.get(chain, others) for chain in plan.by_compose.values() if chain in uses or by_hand}
    bounds = dict.fromkeys(uses, (0, ""))
    while bounds:  # a step that stays in one head may keep a step that it shares a generator with in another
        for chain, bound in bounds.items():
            chain.cut = _cut(chain, uses[chain], placer, bound)
            if chain.cut is not None:
                can_wait = (chain.known[k] and has_one_form(chain.steps[k]) for k in chain.tail)  # so nobody can tell
                is_lazy = by_hand and bool(chain.tail) and all(can_wait)
                chain.cut = replace(chain.cut, is_lazy=is_lazy) if is_lazy or uses[chain].members else None
        held = _held_before_the_boundary(plan)
        bounds = {chain: last for chain in uses if (last := _last_held(chain, held))}
    if plan.appended is not None and len(plan.cut_chains) > 1:
        raise ValueError(
            "The dataset's chain has a CopyToDevice step and device_transform is given too, so it is unclear where the "
            "device's steps start. Put them all after the CopyToDevice step, or all in device_transform."
        )


def _uses(plan: Plan, any_dataset: bool, keeps_items: bool) -> dict[DatasetChain, Use]:
    uses: dict[DatasetChain, Use] = {}
    for member in plan.members:
        is_whole = head_of(member) is not None
        for chain in plan.chains_of(member) if is_whole or any_dataset else ():
            use = uses.setdefault(chain, Use([], False))
            use.members.append(member)
            use.is_part |= not is_whole or (_adds_class(member) and not (keeps_items or _needs_class(chain)))
    return uses


def _adds_class(member: Any) -> bool:
    return isinstance(member, md.ImageDataset) and member.labels is not None


def _needs_class(chain: DatasetChain) -> bool:
    return any(isinstance(step, Boundary) or bind(step).mixes for step in chain.steps)


def _cut(chain: DatasetChain, use: Use, placer: Placer | None, bound: Bound) -> Cut | None:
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
    if placer is None or any(isinstance(part, Boundary) for part in chain.reached_by(chain.whole)):
        return None
    placed = placer(chain, use, bound)
    return placed and Cut(placed[0], True, placed[1], use.is_part, with_class)


def _held_before_the_boundary(plan: Plan) -> set[int]:
    """The identities of what the dataset's code and the user's steps can get at, and of the generators in heads."""
    held = set(plan.beside)
    for chain in plan.chains:
        held.update(map(id, chain.users_reach(chain.head)))
        for slot in chain.stateful_of(chain.head).slots.values():
            held |= {id(slot.holder), id(slot.generator)}
    return held


def _last_held(chain: DatasetChain, held: set[int]) -> Bound | None:
    """The last step of the tail that must run beside the head: the two share it, or it looks at the head's draws."""
    drawing = {id(slot.holder) for slot in chain.stateful_of(chain.head).slots.values()}
    for place in reversed(chain.tail):
        if chain.is_among(held, place) or not drawing.isdisjoint(map(id, chain.reached[place])):
            return place + 1, f"{name_step(chain.steps[place])} is used before it too"
    return None


class Placer:
    """Gives the number of steps that stay with the dataset and the reason, or None if the chain is left whole.

    Attributes:
        always: whether an option needs a boundary, even if that gains no time.
        is_alone: whether batches are made on the host and without workers.
    """

    def __init__(self, wiring: Wiring, plan: Plan, workers: int, is_version_1: bool) -> None:
        loader, self._wiring, self._moves_all = wiring.loader, wiring, is_version_1
        self.always = wiring.options != Options(track_meta=loader.track_meta) or is_version_1 or bool(wiring.budget)
        self.is_alone, self._collates = wiring.on_the_host and not workers, not is_users(wiring.collate)
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        self._share = max(batch_size // max(len(plan.chains), 1), 1)  # of a batch, for each chain
        # The only step that uses the global generators gets the same numbers anywhere, but costs the loop's thread.
        is_one = sum(chain.known.count(False) for chain in plan.chains) == 1 and not (plan.loose or plan.sharing)
        is_worth_it = self.always or not (wiring.on_the_host and workers)
        self._moves_one = is_one and is_worth_it and self._collates and is_known_dataset(plan.dataset)

    def __call__(self, chain: DatasetChain, use: Use, least: Bound) -> Bound | None:
        steps, cached, compose = chain.steps, chain.cached, chain.compose
        latest, needs_it = self._latest(steps)
        bounds = [(0, "every step is fused"), (cached, "the steps before it are cached"), least]
        bounds += [one for one in self._bounds(chain) if one[0] <= latest]
        start, reason = max(bounds, key=operator.itemgetter(0))
        while cached < start < latest and _is_lazy(steps[start - 1], compose) and _is_lazy(steps[start], compose):
            start, reason = start + 1, f"{name_step(steps[start])} shares a resampling with a step that cannot be fused"
        may_skip_workers = self._wiring.may_skip_workers and start == cached
        in_memory = may_skip_workers and bool(use.members) and all(map(holds_in_memory, use.members))
        if in_memory:
            reason += ", and the items are in memory, from where only the windows that crops need are read"
        elif compose.lazy is False and not self._wiring.options.lazy:  # a cut between lazy steps would resample twice
            start, reason = _after_shrinking(steps, start, latest) or (start, reason)
        if needs_it or self.always:
            return start, needs_it if needs_it and start == latest else reason
        if start == len(steps):
            return (start, reason) if in_memory and self._collates and not self.is_alone else None
        voxels = _voxels(use.members[0]) if in_memory else 0
        return None if self.is_alone and _is_slight(steps[start:], self._share, voxels) else (start, reason)

    def _latest(self, steps: Sequence[Any]) -> tuple[int, str | None]:
        for index, step in enumerate(steps):
            if any(isinstance(one, Mixing) for one in leaves_of(step)):
                return index, f"{name_step(step)} needs the whole batch"
            if self._wiring.budget and draws(step):
                return index, "device_cache keeps the items as they are before the first random step"
        return len(steps), None

    def _bounds(self, chain: DatasetChain) -> Iterator[Bound]:
        """The last step that must stay in the workers, for each end that the head may have."""
        for end, step in enumerate(chain.steps[chain.cached :], chain.cached + 1):
            is_known = chain.known[end - 1]
            for leaf in leaves_of(step):
                if isinstance(leaf, _READING):
                    yield end, "the steps before it read the files"
                elif not isinstance(leaf, Mixing) and (why := why_it_falls_back(leaf, is_known)):
                    yield end, f"{name_step(leaf)} cannot be fused: {why}"
                elif kind_of(leaf) in _TAKE_ANY_CLASS and not self._gets_tensors(leaf, _opened(chain.steps[:end])):
                    yield end, f"{name_step(leaf)} may get NumPy arrays, on which it may have to run on the host"
            if not (is_known or self._moves_all or (self._moves_one and draws_as_stock(chain.reached[end - 1]))):
                yield end, f"{name_step(step)} may use a global generator or have other effects"

    def _gets_tensors(self, leaf: Any, steps: list[Any]) -> bool:
        """Whether `steps` before it make tensors of all its items, and none after those may make anything else."""
        places = [place for place, step in enumerate(steps) if any(one is leaf for one in leaves_of(step))]
        keys = set(getattr(leaf, "keys", [None]))
        for step in reversed(steps[: places[-1] + 1]):
            leaves = [one for one in leaves_of(step) if one is not leaf and not isinstance(one, _READING)]
            if any(_gives_arrays(one) or why_it_falls_back(one) for one in leaves):
                return False
            if isinstance(step, _GIVE_TENSORS) and not isinstance(step, mt.Compose):
                keys -= set(getattr(step, "keys", [None]))
            if not keys:
                return len(places) == 1
        return False


def _is_slight(steps: Sequence[Any], batch_size: int, voxels: int) -> bool:
    """Whether MONAI would be done with these steps before a batch of ours had paid its fixed cost."""
    own = [leaf for step in steps for leaf in leaves_of(step)]
    if any(draws_dense_field(leaf) or has_users_lowering(leaf) for leaf in own):  # which may gain far more
        return False
    patches = math.prod(getattr(getattr(leaf, "cropper", leaf), "num_samples", 1) for leaf in own)
    return len(own) * batch_size * patches * (1 + voxels / _SMALL) < _WORTH_A_BATCH


def _voxels(member: Any) -> int:
    """Of the first item that a member has in memory."""
    items = vars(member).get("_cache") or member.data
    first = items[0] if type(items) in (list, tuple) and items else None
    return sum(math.prod(leaf.shape) for leaf in leaves(first) if isinstance(leaf, torch.Tensor | np.ndarray))


def _opened(steps: Sequence[Any]) -> list[Any]:
    return [one for step in steps for one in (_opened(step.transforms) if is_plain(step) else [step])]


def _gives_arrays(step: Any) -> bool:
    converter = getattr(step, "converter", step)
    return isinstance(converter, mt.ToNumpy) or getattr(converter, "data_type", "tensor") != "tensor"


def _is_lazy(step: Any, chain: mt.Compose) -> bool:
    return isinstance(step, mt.LazyTrait) and bool(step.lazy if chain.lazy is None else chain.lazy)


def _after_shrinking(steps: Sequence[Any], start: int, end: int) -> tuple[int, str] | None:
    """After the first random crop, or else after the last crop or resize that comes before any draw."""
    found, drew = None, False
    for index, step in enumerate(steps[:end]):
        crops = [leaf for leaf in leaves_of(step) if isinstance(leaf, CROPS)]
        if any(map(draws, crops)):
            found = index
            break
        if (crops or any(isinstance(leaf, _RESIZES) for leaf in leaves_of(step))) and (found is None or not drew):
            found = index
        drew = drew or draws(step)
    if found is None or found < start:
        return None
    return found + 1, f"the workers then send only what {name_step(steps[found])} leaves"


def why_it_falls_back(step: Any, is_known: bool = False) -> str | None:
    """Why a step that is no container would not be fused after the boundary, as far as it shows without samples.

    One that `is_known` holds none of the user's code, which saves the search for that.
    """
    if is_mixing(step):
        return "MONAI runs it on each sample"
    if (reason := refusal(step)) or is_known or has_users_lowering(step):
        return reason
    if variables := variables_of(step):
        return f"its function reads `{variables[0]}`, which each worker may have its own value of"
    return "it calls your own code" if holds_foreign_code(step) else None


def check_repeatable(plan: Plan, device: DeviceLike) -> None:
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
    if not plan.cut_chains and device is None:
        raise ValueError(
            "device_cache keeps what is copied to a device, but nothing is. Add CopyToDeviced to the dataset's chain, "
            "before its first random step, or pass device= or device_transform=."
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
