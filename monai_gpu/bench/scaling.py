"""How our own time and memory change with the number of threads and with the size of the batch."""

from __future__ import annotations

import copy
import statistics
from functools import partial
from typing import Any

from monai_gpu.bench import workloads
from monai_gpu.bench.outline import Contender
from monai_gpu.bench.peak import MB, megabytes
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, Entry, ratio, take_turns, using_threads

_TIMES = 10


def threads(settings: Settings) -> Table:
    """Always on the CPU, and always with 1 and 2 threads among the counts."""
    workload = workloads.load("rotate3d", settings.small)
    samples = workload.samples(CPU)
    entries = {count: Entry(Contender(workload.ours()), samples, CPU) for count in sorted({1, 2, *settings.threads})}

    def timer(count: int) -> float:
        with using_threads(count):
            return entries[count].milliseconds(1)

    times = take_turns({count: partial(timer, count) for count in entries}, settings.rounds or 40)
    rows = [{"threads": n, "ms": statistics.median(times[n]), "speedup": ratio(times[1], times[n])} for n in times]
    return Table("rotate3d on the CPU, with equal draws", rows)


def batch_size(settings: Settings) -> Table:
    table = Table(f"our time and peak memory for one batch, and for one {_TIMES} times its size")
    for name in workloads.NAMES:
        workload = workloads.load(name, settings.small)
        samples = workload.samples(settings.device)
        one = Entry(Contender(workload.ours()), samples, settings.device)
        many = Entry(Contender(workload.ours(), _unshared), samples, settings.device)
        # With one seed, ten small batches draw what one large one does.
        timers = {"one": partial(_settled, one, _TIMES), "many": partial(_settled, many, 1)}
        times = take_turns(timers, settings.rounds or 3)
        output = sum(item.nbytes for item in one.batch().values())
        peaks = [one.peak_bytes() for _ in range(workload.batches)]
        small, large = None if None in peaks else max(filter(None, peaks), default=0), many.peak_bytes()
        table.rows.append(
            {
                "workload": name,
                "ms": statistics.median(times["one"]),
                f"time_ratio_{_TIMES}x": ratio(times["many"], times["one"]),
                "output_mb": output / MB,
                "peak_mb": megabytes(small),
                "peak/output": None if small is None else small / output,
                f"peak/output_{_TIMES}x": None if large is None else large / (output * _TIMES),
            }
        )
    table.notes.append("Each size is timed on its second run in a row, when it reuses its memory as in training.")
    table.notes.append("The peak is all that a call adds to the memory in use, the output included.")
    return table


def _settled(entry: Entry, batches: int) -> float:
    """The first batch of a new size pays for fresh pages, which ten small ones would share and one large one not."""
    entry.milliseconds(batches)
    return entry.milliseconds(batches)


def _unshared(samples: list[Any]) -> list[Any]:
    return samples + [sample for _ in range(_TIMES - 1) for sample in copy.deepcopy(samples)]
