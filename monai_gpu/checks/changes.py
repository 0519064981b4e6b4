"""The changes to a loader that are worth timing. Nothing here says which of them helps."""

from __future__ import annotations

import copy
import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import monai.data as md
import monai.transforms as mt
import torch
from torch.utils.data import ConcatDataset, Subset

from monai_gpu.checks.compare import compare
from monai_gpu.checks.copies import READERS, empty_cache, first_random, with_steps
from monai_gpu.checks.trials import Trial
from monai_gpu.data.datasets.members import (
    cached_steps,
    chain_attribute,
    datasets_in,
    holds_in_memory,
    joins,
    locate_all,
    members,
    selects,
)
from monai_gpu.data.placement import CROPS, why_it_falls_back
from monai_gpu.engine.single.compose import fusing
from monai_gpu.tracing.chains import steps_in
from monai_gpu.transforms.device import Boundary, CopyToDevice, CopyToDeviced
from monai_gpu.utils import nested
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.memory import format_size, free_host_bytes

_MOST_WORKERS = 16
_ITEMS_IN_A_WORKER = 8  # what its steps and its queue may hold, for each item of a batch


Change = tuple[str, Trial]  # what the user would do, in words, and the trial as it would then be
Ranks = dict[Any, list[int]]  # of the tensors under each key of a batch


def changes_to(trial: Trial, ranks: Ranks) -> Iterator[Change]:
    """Each change that suits the trial and fits this machine, those first that ask least of the user."""
    size, is_repeatable = _measure_items(trial)
    boundaries = [step for step in trial.steps if isinstance(step, Boundary)]
    casts = any(dtype is not None for one in boundaries for dtype in nested.leaves(one.dtype))
    if boundaries and not casts:
        text = f'Take {type(boundaries[0]).__name__} out of the chain, and pass the loader device="{trial.device.type}"'
        yield text, trial.edited(_without_boundaries)
    yield from _more_workers(trial, size)
    if is_repeatable:
        yield from _caches(trial, size * sum(map(len, members(trial.dataset))))
    if len(boundaries) < 2 and not casts and len(trial.chains) == 1 and trial.device_transform is None:
        yield from _other_boundaries(trial, boundaries, ranks)
    if trial.workers and not trial.least_workers and not trial.is_stream:
        yield "Pass num_workers=0", trial.having(num_workers=0)
    yield from _without_slow_steps(trial)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _more_workers(trial: Trial, size: float) -> Iterator[Change]:
    # Persistent workers would miss a call of `set_epoch`, and each worker may repeat the whole of a stream.
    persist = not any(hasattr(one, "set_epoch") for one in datasets_in(trial.dataset))
    is_new, persistent = persist and not trial.arguments["persistent_workers"], trial.having(persistent_workers=True)
    if trial.workers and is_new:
        yield "Pass persistent_workers=True", persistent
    if trial.is_stream and trial.workers < 2:
        return
    fitting = free_host_bytes() / max(_ITEMS_IN_A_WORKER * size * (trial.arguments["batch_size"] or 1), 1)
    most = int(min(usable_cores(), _MOST_WORKERS, fitting))
    kept, also = (persistent, ", persistent_workers=True") if is_new else (trial, "")
    for count in (most // 2, most) if most >= 8 else (most,):
        if count and count != trial.workers:
            yield f"Pass num_workers={count}{also}", kept.having(num_workers=count)


def _is_listed(member: Any) -> bool:
    """Whether another of MONAI's datasets, made of its list and its chain, would give the same items."""
    fits = isinstance(member, md.Dataset) and not isinstance(member, md.SmartCacheDataset | md.CacheNTransDataset)
    return fits and chain_attribute(member) is not None and type(member.data) in (list, tuple)


def _measure_items(trial: Trial) -> tuple[float, bool]:
    """The bytes of an item before its first random step, and whether a cache could stand in for those steps."""
    if not all(map(_is_listed, members(trial.dataset))):
        return 0, False

    def read(index: Any) -> Any:
        ((member, place),) = locate_all(trial.dataset, [index])
        return fusing(member.transform)(copy.deepcopy(member.data[place]), end=first_random(member.transform))

    def size_of(item: Any) -> int:
        return sum(array.nbytes for array in nested.leaves(item) if is_numeric(array))

    with trial.isolated(), suppress(Exception):  # some items cannot be copied
        item = read(trial.indices[0])
        is_repeatable = not any(one.problem for one in compare(read(trial.indices[0]), item))
        others = trial.indices[len(trial.indices) // 2], trial.indices[-1]
        return statistics.mean([size_of(item), *(size_of(read(index)) for index in others)]), is_repeatable
    return 0, False


def _caches(trial: Trial, size: float) -> Iterator[Change]:
    parts, about = list(members(trial.dataset)), f"about {format_size(size)}"
    can_cache = any(first_random(member.transform) for member in parts)
    if can_cache and not all(isinstance(member, md.CacheDataset) and holds_in_memory(member) for member in parts):
        if size < free_host_bytes() / 2:
            cached = _cached(trial.dataset, empty_cache)
            yield f"Use a CacheDataset that holds every item ({about})", replace(trial, dataset=cached)
        elif not any(isinstance(member, md.PersistentDataset) for member in parts):
            sample = size * min(len(trial.batches) / (trial.length or 1), 1)
            if sample < shutil.disk_usage(trial.scratch).free / 2:
                cached = _cached(trial.dataset, partial(md.PersistentDataset, cache_dir=trial.scratch))
                yield f"Use a PersistentDataset ({about} on disk)", replace(trial, dataset=cached)
    free = torch.cuda.mem_get_info(trial.device)[0] if trial.device.type == "cuda" else free_host_bytes()
    if size < free / 2 and not trial.arguments.get("device_cache"):
        budget = format_size(max(1.25 * size, 1e8)).replace(" ", "")
        yield f'Pass device_cache="{budget}"', trial.having(device_cache=budget)


def _cached(dataset: Any, make: Callable[[Any, Any], md.Dataset]) -> Any:
    """`dataset` with what `make` gives for the items and the chain of each member."""
    if selects(dataset):
        return Subset(_cached(dataset.dataset, make), dataset.indices)
    if joins(dataset):
        return ConcatDataset(_cached(member, make) for member in dataset.datasets)
    return make(dataset.data, dataset.transform)


def _without_boundaries(chain: Any) -> Any:
    if not isinstance(chain, mt.Compose):
        return chain
    return with_steps(chain, (_without_boundaries(step) for step in chain.transforms if not isinstance(step, Boundary)))


def _other_boundaries(trial: Trial, found: list[Boundary], ranks: Ranks) -> Iterator[Change]:
    """For a trial with one chain, in which at most one boundary was `found`."""
    (chain,), parts = trial.chains, list(members(trial.dataset))
    if not all(map(chain_attribute, parts)) or any(one not in chain.transforms for one in found):
        return
    steps = [step for step in chain.transforms if not isinstance(step, Boundary)]
    named = {key for step in steps_in(chain) if isinstance(step, mt.MapTransform) for key in step.keys}
    keys = [key for key, own in ranks.items() if own and (key in named or max(own) > 3)]
    boundary = found[0] if found else CopyToDevice() if None in ranks else CopyToDeviced(keys)
    code = name_step(boundary, with_keys=False) + ("" if found else "()" if None in ranks else f"({keys})")

    def after(test: Callable[[Any], Any]) -> list[int]:
        return [end for end, step in enumerate(steps, 1) if any(map(test, steps_in(step)))]

    places = {first_random(with_steps(chain, steps)), len(steps)}
    places |= {*after(lambda step: isinstance(step, CROPS) and isinstance(step, mt.Randomizable))[:1]}
    places |= {*after(_falls_back)[-1:]}
    least = max([0, *after(lambda step: isinstance(step, READERS)), *map(cached_steps, parts)])
    with trial.running() as twin, twin.ours([]) as loader:
        places -= {start for _, start in loader.boundaries()}
    for place in sorted(place for place in places if steps and place >= least):
        moved = with_steps(chain, (*steps[:place], boundary, *steps[place:]))
        where = f"before {_name(chain, steps[place])}" if place < len(steps) else f"after {_name(chain, steps[-1])}"
        yield f"{'Move' if found else 'Put'} {code} {where}", trial.edited({chain: moved}.get)


def _name(chain: Any, step: Any) -> str:
    """With its place, if it has one in `chain` itself."""
    places = [place for place, one in enumerate(getattr(chain, "transforms", ())) if one is step]
    return f"{name_step(step, with_keys=False)}{f' (step {places[0]})' if places else ''}"


def _falls_back(step: Any) -> bool:
    return not isinstance(step, (Boundary, *READERS)) and why_it_falls_back(step) is not None


def _without_slow_steps(trial: Trial) -> Iterator[Change]:
    """Leaving a step out tells the most that a faster one could gain."""
    cached = set()
    for member in members(trial.dataset):
        if (count := cached_steps(member)) and (isinstance(member, md.PersistentDataset) or holds_in_memory(member)):
            cached |= {id(leaf) for step in member.transform.transforms[:count] for leaf in steps_in(step)}
    for chain in trial.chains:
        for step in steps_in(chain):
            if id(step) not in cached and _falls_back(step):
                text = f"Replace or speed up {_name(chain, step)}, which runs on each sample; timed without it"
                yield text, trial.changed(partial(_skipping, step))


def _skipping(slow: Any, step: Any) -> Any:
    return mt.Compose() if step is slow else step
