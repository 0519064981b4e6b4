"""Time both loaders and the possible changes to ours, and name the change that gains most."""

from __future__ import annotations

from contextlib import suppress
from time import perf_counter

from monai_gpu.checks.changes import Change, changes_to
from monai_gpu.checks.errors import OutOfTimeError
from monai_gpu.checks.report import Report
from monai_gpu.checks.timing import Timing, format_time, time_loader
from monai_gpu.checks.trials import Trial

_TIMINGS = 40  # that should fit into the time for all changes
_LEAST_SECONDS = 0.5  # of one timing, unless five whole epochs take less
_LEAST_GAIN = 1.15  # less may be noise
_AS_GOOD = 1.1  # an easier change wins if it is this near to the best


def report_speed(report: Report, trial: Trial, seconds: float) -> None:
    """Add both speeds, and what came of the changes that could be timed in `seconds`."""
    each = max(seconds / _TIMINGS, _LEAST_SECONDS)

    def time_both(deadline: float = float("inf")) -> tuple[Timing, Timing]:
        with trial.as_stock() as stock, stock.naming_failures():
            slow = time_loader(stock, each, deadline, stock=True)
        with trial.copied() as ours:
            return slow, time_loader(ours, each, deadline)

    def time_change(change: Change) -> float | None:
        """None if the loader then fails, or its batches lack something."""
        if perf_counter() > deadline:
            raise OutOfTimeError
        try:
            with change.applied() as changed:
                changed.fill()
                found = time_loader(changed, each, deadline)
        except OutOfTimeError:
            raise
        except Exception:
            return None
        return found.seconds if found.ranks == first[1].ranks else None

    trial.fill()
    first = time_both()
    slow, fast = (timing.seconds for timing in first)
    deadline, times, untried = perf_counter() + seconds, {}, []
    for change in changes_to(trial, first[1]) if seconds else ():
        try:
            if (found := time_change(change)) is not None:
                times[change] = found
        except OutOfTimeError:
            untried.append(change)
    with suppress(OutOfTimeError):  # the best of many timings may be luck, and the machine may have been busy at first
        if (best := _best(times, fast)) is not None:
            times[best] = max(times[best], time_change(best) or 0)
        if perf_counter() < deadline:
            slow, fast = map(min, (slow, fast), (timing.seconds for timing in time_both(deadline)))

    report.speedup = slow / fast
    both = f"MONAI's DataLoader takes {format_time(slow)} a batch, and monai_gpu's {format_time(fast)}"
    report.add("speed", f"{report.speedup:.1f}x stock MONAI: {both}")
    if seconds:
        _advise(report, times, fast)
    if untried:
        report.add("not run", "\n".join([f"{seconds:g} seconds were too few for:", *(one.text for one in untried)]))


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
        report.add("also run", "\n".join(f"{before / times[change]:.1f}x  {change.text}" for change in others))
