"""Time both loaders and the possible changes to ours, and name the change that gains most."""

from __future__ import annotations

import math
from contextlib import suppress
from time import perf_counter

from monai_gpu.checks.changes import Change, changes_to
from monai_gpu.checks.report import Report
from monai_gpu.checks.timing import format_time, time_loader
from monai_gpu.checks.trials import OutOfTimeError, Trial

_TIMINGS = 40  # that should fit into the time for all changes
_LEAST_SECONDS = 0.5  # of one timing, unless five whole epochs take less
_FIRST_ROUND = 0.75  # the share of the time for all changes; the rest is for timing again
_PATIENCE = 4  # a change is given up once its timing takes so many times as long as that without it
_LEAST_GAIN = 1.15  # less may be noise
_AS_GOOD = 1.1  # an easier change wins if it is this near to the best


def report_speed(report: Report, trial: Trial, seconds: float) -> None:
    """Add both speeds, and what came of the changes that could be timed in `seconds`."""
    each = max(seconds / _TIMINGS, _LEAST_SECONDS)

    def time_stock(deadline: float = math.inf) -> float:
        with trial.as_stock() as stock, stock.naming_failures():
            return time_loader(stock, each, deadline, stock=True).seconds

    def time_change(change: Change, deadline: float) -> float:
        """Infinite if the loader then fails, or its batches lack something."""
        if perf_counter() > deadline:
            raise OutOfTimeError
        try:
            with change.applied() as changed:
                changed.fill()
                found = time_loader(changed, each, min(deadline, perf_counter() + patience))
        except OutOfTimeError:
            raise
        except Exception:
            return math.inf
        return found.seconds if found.ranks == first.ranks else math.inf

    trial.fill()
    slow, started = time_stock(), perf_counter()
    with trial.copied() as ours:
        first = time_loader(ours, each)
    fast, now = first.seconds, perf_counter()
    patience = _PATIENCE * max(now - started, each)
    times, untried = {}, []
    for change in changes_to(trial, first) if seconds else ():
        try:
            times[change] = time_change(change, now + _FIRST_ROUND * seconds)
        except OutOfTimeError:
            untried.append(change)
    with suppress(OutOfTimeError):  # the machine may have been busy at first, and the best of many may be luck
        fast, confirmed = min(fast, time_change(Change("", trial.copied), now + seconds)), set()
        while (best := _best(times, fast)) is not None and best not in confirmed:
            times[best] = max(times[best], time_change(best, now + seconds))
            confirmed.add(best)
        if perf_counter() < now + seconds:
            slow = min(slow, time_stock(now + seconds))

    report.speedup = slow / fast
    both = f"MONAI's DataLoader takes {format_time(slow)} a batch, and monai_gpu's {format_time(fast)}"
    report.add("speed", f"{report.speedup:.1f}x stock MONAI: {both}")
    if seconds:
        _advise(report, {change: time for change, time in times.items() if time < math.inf}, fast)
    if untried:
        report.add(
            "untimed", "\n".join([f"Much slower, or {seconds:g} seconds were too few:", *(one.text for one in untried)])
        )


def _best(times: dict[Change, float], before: float) -> Change | None:
    limit = min(before / _LEAST_GAIN, _AS_GOOD * min(times.values(), default=0))
    return next((change for change, seconds in times.items() if seconds <= limit), None)


def _advise(report: Report, times: dict[Change, float], before: float) -> None:
    if (best := _best(times, before)) is not None:
        report.advice = best.text
        report.add("advice", f"{best.text}: {format_time(times[best])} a batch, another {before / times[best]:.1f}x")
    else:
        report.add("advice", f"No change that was timed gains {_LEAST_GAIN - 1:.0%} or more.")
    if others := [change for change in sorted(times, key=times.__getitem__) if change is not best]:
        report.add("also", "\n".join(f"{before / times[change]:.1f}x  {change.text}" for change in others))
