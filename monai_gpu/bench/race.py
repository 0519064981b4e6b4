"""One workload, run in turns by us, by MONAI, and by every installed peer that can express it."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from monai.data import list_data_collate
from monai.transforms import Compose

from monai_gpu.bench import workloads
from monai_gpu.bench.outline import Contender, Sample, plain
from monai_gpu.bench.peak import megabytes
from monai_gpu.bench.peers import PEERS
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, Entry, ratio, take_turns, using_threads
from monai_gpu.bench.workloads import Workload
from monai_gpu.checks.errors import one_line

OURS, FLOOR = "monai_gpu", "floor: one copy"


def race(name: str, settings: Settings) -> Table:
    workload, device = workloads.load(name, settings.small), settings.device
    entries, notes = enter(workload, device)
    shape = " x ".join(map(str, entries[FLOOR].samples["image"].shape))
    table = Table(f"{workload.title}; a batch is {shape}", [{"contender": one} for one in entries], notes)
    timers = {one: partial(entry.milliseconds, workload.batches) for one, entry in entries.items()}
    for threads in settings.threads:
        with using_threads(threads):
            entries[OURS].batch()  # starts its threads; `enter` has warmed everything else up
            times = take_turns(timers, settings.rounds or 3, warm_up=0)
        for row, mine in zip(table.rows, times.values(), strict=True):
            row |= {f"ms@{threads}": statistics.median(mine), f"vs_ours@{threads}": ratio(mine, times[OURS])}
    for row, entry in zip(table.rows, entries.values(), strict=True):
        row["peak_mb"] = None if row["contender"] == FLOOR else megabytes(entry.peak_bytes())
    return table


def enter(workload: Workload, device: torch.device) -> tuple[dict[str, Entry], list[str]]:
    """The contenders that made a batch of the right shape, by name, and notes on the others."""
    samples = workload.samples(device)
    entries = {OURS: Entry(Contender(workload.ours()), samples, device)}
    for _ in range(3 * workload.batches):  # compiles the kernels of rare steps too
        wanted = entries[OURS].batch()
    unable, notes = [], []

    def admit(name: str, build: Callable[[], Contender | None], samples: Any, place: torch.device) -> None:
        try:
            if (contender := build()) is None:
                unable.append(name)
                return
            entry = Entry(contender, samples, place)
            shapes, right = ({key: tuple(one.shape) for key, one in x.items()} for x in (entry.batch(), wanted))
            if shapes != right:
                raise ValueError(f"it gave {shapes}, not {right}")
        except Exception as error:  # a peer's new version must not cost the figures of all the others
            notes.append(f"{name} failed: {one_line(error)}")
        else:
            entries[name if place == device else f"{name} (on the CPU)"] = entry

    admit("MONAI", partial(_stock, workload, False), samples, device)
    admit("MONAI lazy", partial(_stock, workload, True), samples, device)
    bare = {place: [{key: x.to(place) for key, x in plain(one).items()} for one in samples] for place in {device, CPU}}
    for peer in PEERS:
        if peer.problem() is None:
            place = CPU if peer.cpu_only else device
            admit(peer.name, partial(peer.build, workload.outline), bare[place], place)
    entries[FLOOR] = Entry(_floor(), wanted, device)
    return entries, [*notes, f"Cannot express it: {', '.join(unable)}"] if unable else notes


def _stock(workload: Workload, lazy: bool) -> Contender:
    chain = Compose(workload.stock(), lazy=lazy).set_random_state(0)
    return Contender(lambda samples: list_data_collate([chain(sample) for sample in samples]))


def _floor() -> Contender:
    """Copies a finished batch into memory that has been written before, which is the least that any contender does."""

    def prepare(batch: Sample) -> tuple[Sample, Sample]:
        return batch, {key: torch.zeros_like(item) for key, item in batch.items()}

    return Contender(lambda pair: {key: target.copy_(pair[0][key]) for key, target in pair[1].items()}, prepare)
