"""One batch of a workload: against MONAI and every installed peer, at ten times its size, and in a new process."""

from __future__ import annotations

import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, MB, OURS, STOCK, Bench, Contender, Row, Table
from monai_gpu.bench.peers import PEERS, problem_with
from monai_gpu.bench.workloads import Sample, Workload, per_sample, plain
from monai_gpu.utils.errors import one_line

FLOOR = "floor: one copy"
_TIMES = 10

# It runs from a string, since a module of this package would have been imported before the clock starts.
_STARTUP = """
import json, sys, time
started = time.perf_counter()
import monai
with_monai = time.perf_counter()
import monai_gpu
figures = {"import_monai_s": with_monai - started, "import_ours_s": time.perf_counter() - with_monai}

import torch
from monai_gpu.bench import comparing, workloads
workload, device = workloads.load(sys.argv[1], sys.argv[2] == "True"), torch.device(sys.argv[3])
batch = device, workload.ours(), workload.samples(device)
print(json.dumps(figures | {name: comparing.milliseconds(*batch) / 1e3 for name in ("first_batch_s", "second_s")}))
"""


def race(name: str, bench: Bench) -> Table:
    workload = workloads.load(name, bench.small)
    contenders, notes = enter(workload, bench.device)
    rows = bench.compare_at_threads(contenders, 3)
    for row, contender in zip(rows, contenders.values(), strict=True):
        row["peak_mb"] = None if row["contender"] == FLOOR else contender.peak_mb()
    shape = " x ".join(map(str, contenders[FLOOR].samples["image"].shape))
    return Table(f"{workload.title}; a batch is {shape}", rows, notes)


def enter(workload: Workload, device: torch.device) -> tuple[dict[str, Contender], list[str]]:
    """The contenders that made a batch of the right shape, by name, and notes on the others."""
    ours = Contender(workload.ours(), samples=workload.samples(device), device=device, calls=workload.batches)
    for _ in range(3 * workload.batches):  # compiles the kernels of rare steps too
        wanted = plain(ours.result())
    contenders, notes = {OURS: ours}, []

    def admit(name: str, build: Callable[[], Contender], samples: Any, place: torch.device = device) -> None:
        try:
            contender = replace(build(), samples=samples, device=place, calls=workload.batches)
            if (shapes := _shapes(plain(contender.result()))) != _shapes(wanted):
                raise ValueError(f"it gave {shapes}, not {_shapes(wanted)}")
            contenders[name if place == device else f"{name} (on the CPU)"] = contender
        except Exception as error:  # a peer's new version must not cost the figures of all the others
            notes.append(f"{name} failed: {one_line(error)}")

    admit(STOCK, lambda: Contender(per_sample(workload.stock())), ours.samples)
    admit("MONAI lazy", lambda: Contender(per_sample(workload.stock(), lazy=True)), ours.samples)
    bare = {place: list(map(plain, workload.samples(place))) for place in {device, CPU}}
    for peer in PEERS:
        if peer.has(workload.outline) and not problem_with(peer.library):
            place = CPU if peer.cpu_only else device
            admit(peer.name, partial(peer.build, workload.outline), bare[place], place)
    admit(FLOOR, lambda: Contender(_copy, _with_targets), wanted)
    unable = ", ".join(peer.name for peer in PEERS if not peer.has(workload.outline))
    return contenders, [*notes, f"Cannot express it: {unable}"] if unable else notes


def _shapes(batch: Sample) -> dict[str, tuple[int, ...]]:
    return {key: tuple(item.shape) for key, item in batch.items()}


def _with_targets(batch: Sample) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    return {key: (item, torch.zeros_like(item)) for key, item in batch.items()}


def _copy(pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Sample:
    """A finished batch, into memory that has been written before. That is the least that any contender does."""
    return {key: target.copy_(item) for key, (item, target) in pairs.items()}


def scaling(bench: Bench) -> Table:
    table = Table(f"our time and peak memory for one batch, and for one {_TIMES} times its size")
    table.notes.append("Each size is timed on its second run in a row, when it reuses its memory as in training.")
    for name in workloads.NAMES:
        workload = workloads.load(name, bench.small)
        # With one seed, ten small batches draw what one large one does.
        one = Contender(workload.ours(), samples=workload.samples(bench.device), device=bench.device, calls=_TIMES)
        sizes = {"one batch": one, f"{_TIMES} times": replace(one, run=workload.ours(), prepare=_repeated, calls=1)}
        rows = bench.compare({size: partial(_settled, own) for size, own in sizes.items()}, 3, workload=name)
        for row, own in zip(rows, sizes.values(), strict=True):
            output = sum(item.nbytes for item in plain(own.result()).values()) / MB
            peak = max(filter(None, (own.peak_mb() for _ in range(min(workload.batches, own.calls)))), default=None)
            table.rows.append(row | {"output_mb": output, "peak_mb": peak, "peak/output": peak and peak / output})
    return table


def _settled(contender: Contender) -> Row:
    """The first batch of a new size pays for fresh pages, which ten small ones would share and one large one not."""
    contender()
    return contender()


def _repeated(samples: list[Any]) -> list[Any]:
    return samples + [sample for _ in range(_TIMES - 1) for sample in copy.deepcopy(samples)]


def startup(bench: Bench) -> Table:
    table = Table("seconds in a new process, with an empty cache of kernels and then with a filled one")
    for name in ("rotate3d",) if bench.small else ("rotate3d", "segresnet"):
        with tempfile.TemporaryDirectory() as folder:
            cold, *later = (_in_a_new_process(name, bench, folder) for _ in range(1 + (bench.rounds or 2)))
        cached = {key: median(one[key] for one in later) for key in cold}
        table.rows += [{"workload": name, "cache": "empty", **cold}, {"workload": name, "cache": "filled", **cached}]
    return table


def _in_a_new_process(name: str, bench: Bench, cache: str) -> Row:
    command = [sys.executable, "-c", _STARTUP, name, str(bench.small), str(bench.device)]
    caches = {"NUMBA_CACHE_DIR": f"{cache}/numba", "TRITON_CACHE_DIR": f"{cache}/triton"}
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise RuntimeError(f"The process that times {name} failed: {done.stderr.strip().splitlines()[-1:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))
