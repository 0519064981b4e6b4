"""Time both loaders and each change to ours that may help, and name the one that gains most."""

from __future__ import annotations

import copy
import itertools
import math
import operator
import shutil
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import monai.data as md
import monai.transforms as mt
import torch
from torch.utils.data import ConcatDataset, Subset

from monai_gpu.checks.compare import Report, compare
from monai_gpu.checks.copies import READERS, empty_cache, first_random, with_steps
from monai_gpu.checks.machine import usable_cores
from monai_gpu.checks.trials import OutOfTimeError, Trial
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
from monai_gpu.transforms.device import Boundary, CopyToDevice, CopyToDeviced, copy_to_device
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.memory import format_size, free_host_bytes
from monai_gpu.utils.objects import leaves

_TIMINGS = 40  # that should fit into the time for all changes
_LEAST_SECONDS = 0.5  # of one timing, unless five whole epochs take less
_FIRST_ROUND = 0.75  # the share of the time for all changes; the rest is for timing again
_PATIENCE = 4  # a change is given up once its timing takes so many times as long as that without it
_LEAST_GAIN = 1.15  # less may be noise
_AS_GOOD = 1.1  # an easier change wins if it is this near to the best
_ROUNDS = 3  # the fewest batches of each worker
_REPEATS = 5  # of an epoch that is short enough
_STREAM_LENGTH = 1000  # the batches in an epoch of unknown length
_MOST_WORKERS = 16
_ITEMS_IN_A_WORKER = 8  # what its steps and its queue may hold, for each item of a batch

Change = tuple[str, Trial]  # what the user would do, in words, and the trial as it would then be
Ranks = dict[Any, list[int]]  # of the tensors under each key of a batch


def report_speed(report: Report, trial: Trial, seconds: float) -> None:
    """Add both speeds, and what came of the changes that could be timed in `seconds`."""
    each = max(seconds / _TIMINGS, _LEAST_SECONDS)

    def time_stock(deadline: float = math.inf) -> float:
        with trial.running_stock() as stock:
            return time_loader(stock, each, deadline, stock=True)[0]

    def time_change(changed: Trial, deadline: float) -> float:
        """Infinite if the loader then fails, or its batches lack something."""
        if perf_counter() > deadline:
            raise OutOfTimeError
        try:
            with changed.running() as twin:
                twin.fill()
                time, own_ranks = time_loader(twin, each, min(deadline, perf_counter() + patience))
        except Exception:
            return math.inf
        return time if own_ranks == ranks else math.inf

    trial.fill()
    slow, started = time_stock(), perf_counter()
    with trial.running() as ours:
        fast, ranks = time_loader(ours, each)
    now = perf_counter()
    patience = _PATIENCE * max(now - started, each)
    times, untried = {}, []
    for text, changed in changes_to(trial, ranks) if seconds else ():
        try:
            times[text, changed] = time_change(changed, now + _FIRST_ROUND * seconds)
        except OutOfTimeError:
            untried.append(text)
    with suppress(OutOfTimeError):  # the machine may have been busy at first, and the best of many may be luck
        fast, confirmed = min(fast, time_change(trial, now + seconds)), set()
        while (best := _best(times, fast)) is not None and best not in confirmed:
            times[best] = max(times[best], time_change(best[1], now + seconds))
            confirmed.add(best)
        if perf_counter() < now + seconds:
            slow = min(slow, time_stock(now + seconds))

    report.speedup = slow / fast
    both = f"MONAI's DataLoader takes {_format_time(slow)} a batch, and monai_gpu's {_format_time(fast)}"
    report.add("speed", f"{report.speedup:.1f}x stock MONAI: {both}")
    if (best := _best(times, fast)) is not None:
        report.advice, time = best[0], times.pop(best)
        report.add("advice", f"{report.advice}: {_format_time(time)} a batch, another {fast / time:.1f}x")
    elif seconds:
        report.add("advice", f"No change that was timed gains {_LEAST_GAIN - 1:.0%} or more.")
    if others := sorted((time, text) for (text, _), time in times.items() if time < math.inf):
        report.add("also", "\n".join(f"{fast / time:.1f}x  {text}" for time, text in others))
    if untried:
        report.add("untimed", "\n".join([f"Much slower, or {seconds:g} seconds were too few:", *untried]))


def _best(times: dict[Change, float], before: float) -> Change | None:
    limit = min(before / _LEAST_GAIN, _AS_GOOD * min(times.values(), default=0))
    return next((change for change, seconds in times.items() if seconds <= limit), None)


def time_loader(trial: Trial, seconds: float, deadline: float = math.inf, stock: bool = False) -> tuple[float, Ranks]:
    """Run ever longer epochs of the trial's batches for about `seconds`, and extend the last to a real one.

    Returns the seconds for a batch, with its share of the epoch's start, and the ranks of its tensors.
    """
    stride, length = max(trial.workers, 1), trial.length or _STREAM_LENGTH
    tasks: list[Any] = []
    with trial.stock(tasks) if stock else trial.ours(tasks) as loader:

        def run(count: int) -> tuple[list[float], float, Any]:
            tasks[:] = trial.tasks(count)
            times: list[float] = []
            started, batch = perf_counter(), None
            for batch in itertools.islice(loader, count) if trial.is_stream else loader:
                batch = copy_to_device(batch, trial.device) if stock and trial.device.type != "cpu" else batch
                if len(times) + 1 in (stride, count):  # the two times that the pace is taken from
                    synchronize(trial.device)
                times.append(perf_counter() - started)
                if perf_counter() > deadline:
                    raise OutOfTimeError
            synchronize(trial.device)
            return times, perf_counter() - started, batch

        # This compiles kernels, starts persistent workers and fills the device cache.
        ranks = _ranks(run(1 if stock else len(trial.batches))[2])
        count = min(length, stride * max(_ROUNDS, math.ceil(len(trial.batches) / stride)))
        end = perf_counter() + seconds
        found: list[float] = []
        while True:
            times, total, _ = run(count)
            if len(times) < count:  # a stream has ended
                length = count = len(times)
            # Workers deliver in bursts, so the pace is taken between the ends of two rounds.
            pace = (times[-1] - times[stride - 1]) / (count - stride) if count < length else 0
            found.append((total + (length - count) * pace) / length)
            room = (min(end, deadline) - perf_counter()) / max(total, 1e-9)
            if room < 1 or len(found) == _REPEATS:
                return statistics.median(found), ranks
            if count < length and room >= 3:
                count, found = min(length, count * min(int(room / 1.5), 8)), []


def _ranks(batch: Any) -> Ranks:
    entries = batch.items() if isinstance(batch, Mapping) else [(None, batch)]
    return {key: [one.ndim for one in leaves(value) if isinstance(one, torch.Tensor)] for key, value in entries}


def _format_time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def changes_to(trial: Trial, ranks: Ranks) -> Iterator[Change]:
    """Each change that suits the trial and fits this machine, those first that ask least of the user."""
    size, is_repeatable = _measure_items(trial)
    boundaries = [step for step in trial.steps if isinstance(step, Boundary)]
    casts = any(dtype is not None for one in boundaries for dtype in leaves(one.dtype))
    if boundaries and not casts:
        text = f'Take {type(boundaries[0]).__name__} out of the chain, and pass the loader device="{trial.device.type}"'
        yield text, trial.without(lambda step: isinstance(step, Boundary), keep_places=False)
    yield from _more_workers(trial, size)
    if is_repeatable:
        yield from _caches(trial, size * sum(map(len, members(trial.dataset))))
    if len(boundaries) < 2 and not casts and len(trial.chains) == 1 and trial.device_transform is None:
        yield from _other_boundaries(trial, boundaries, ranks)
    if trial.workers and not trial.least_workers and not trial.is_stream:
        yield "Pass num_workers=0", trial.having(num_workers=0)
    yield from _without_slow_steps(trial)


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
        return sum(array.nbytes for array in leaves(item) if is_numeric(array))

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
                yield text, trial.without(partial(operator.is_, step))
