"""Time both loaders and the possible changes to ours, and name the change that gains most."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch

from monai_gpu.checks.changes import Change, Ranks, changes_to
from monai_gpu.checks.compare import Report
from monai_gpu.checks.trials import OutOfTimeError, Trial
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.nested import leaves

_TIMINGS = 40  # that should fit into the time for all changes
_LEAST_SECONDS = 0.5  # of one timing, unless five whole epochs take less
_FIRST_ROUND = 0.75  # the share of the time for all changes; the rest is for timing again
_PATIENCE = 4  # a change is given up once its timing takes so many times as long as that without it
_LEAST_GAIN = 1.15  # less may be noise
_AS_GOOD = 1.1  # an easier change wins if it is this near to the best
_ROUNDS = 3  # the fewest batches of each worker
_REPEATS = 5  # of an epoch that is short enough
_STREAM_LENGTH = 1000  # the batches in an epoch of unknown length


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
        except OutOfTimeError:
            raise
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
        count = min(length, _whole_rounds(max(_ROUNDS * stride, len(trial.batches)), stride))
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
                count, found = min(length, _whole_rounds(count * min(int(room / 1.5), 8), stride)), []


def _whole_rounds(count: int, stride: int) -> int:
    return math.ceil(count / stride) * stride


def _ranks(batch: Any) -> Ranks:
    entries = batch.items() if isinstance(batch, Mapping) else [(None, batch)]
    return {key: [one.ndim for one in leaves(value) if isinstance(one, torch.Tensor)] for key, value in entries}


def _format_time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
