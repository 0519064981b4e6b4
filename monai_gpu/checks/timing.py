"""How long a loader takes for a batch, over an epoch that is too long to run."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from monai_gpu.checks.trials import OutOfTimeError, Trial
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.nested import leaves

_ROUNDS = 3  # the fewest batches of each worker
_REPEATS = 5  # of an epoch that is short enough
_STREAM_LENGTH = 1000  # the batches in an epoch of unknown length


@dataclass(frozen=True)
class Timing:
    """The seconds for a batch, with its share of the epoch's start, and the ranks of the tensors under each key."""

    seconds: float
    ranks: dict[Any, list[int]]


def time_loader(trial: Trial, seconds: float, deadline: float = math.inf, stock: bool = False) -> Timing:
    """Run ever longer epochs of the trial's batches for about `seconds`, and extend the last to a real one."""
    stride, length = max(trial.workers, 1), trial.length or _STREAM_LENGTH
    tasks: list[Any] = []
    with trial.isolated(), ExitStack() as stack:
        loader = trial.stock(tasks) if stock else stack.enter_context(trial.ours(tasks))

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
            if count < length:  # workers deliver in bursts, so the pace is taken between the ends of two rounds
                found.append((total + (length - count) * (times[-1] - times[stride - 1]) / (count - stride)) / length)
            else:
                found.append(total / length)
            room = (min(end, deadline) - perf_counter()) / max(total, 1e-9)
            if room < 1 or len(found) == _REPEATS:
                return Timing(statistics.median(found), ranks)
            if count < length and room >= 3:
                count, found = min(length, _whole_rounds(count * min(int(room / 1.5), 8), stride)), []


def _whole_rounds(count: int, stride: int) -> int:
    return math.ceil(count / stride) * stride


def _ranks(batch: Any) -> dict[Any, list[int]]:
    entries = batch.items() if isinstance(batch, Mapping) else [(None, batch)]
    return {key: [one.ndim for one in leaves(value) if isinstance(one, torch.Tensor)] for key, value in entries}


def format_time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
