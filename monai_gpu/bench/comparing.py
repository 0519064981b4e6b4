"""The one way to measure contenders and to tabulate them. They take turns, so a drift in speed hits all alike."""

from __future__ import annotations

import copy
import ctypes
import gc
import platform
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from monai.data import get_track_meta, set_track_meta

from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import release_spares

CPU = torch.device("cpu")
OURS, STOCK = "monai_gpu", "MONAI"
MB = 1e6
SEES_HOST_MEMORY = platform.libc_ver()[0] == "glibc" and Path("/proc/self/smaps_rollup").exists()
_SPIN_SECONDS = 0.015

Row = dict[str, Any]
Measure = Callable[[], Row]
"""One turn of a contender. It returns its figures by their columns, and the first of them is its time."""


@dataclass
class Table:
    """A section's figures, which print as Markdown. A row may leave columns out, and None could not be measured."""

    title: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        columns = []
        for name in dict.fromkeys(name for row in self.rows for name in row):
            cells = [name, "---", *(_cell(row.get(name)) for row in self.rows)]
            align = str.ljust if any(isinstance(row.get(name), str) for row in self.rows) else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
        return "\n\n".join(filter(None, [self.title, grid, "\n".join(self.notes)]))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


@dataclass(frozen=True)
class Bench:
    """The command's options, and the comparisons that are made with them.

    Attributes:
        threads: the thread counts to compare at, in ascending order.
        rounds: None leaves the number to each section.
        small: shrink the inputs, to try the command out.
        training_workers: of MONAI's loader in `training`. None takes nearly all cores.
    """

    device: torch.device
    threads: tuple[int, ...]
    workers: int
    rounds: int | None = None
    layers: int = 4
    small: bool = False
    training_workers: int | None = None

    def compare(self, contenders: Mapping[str, Measure], rounds: int, warm_up: int = 0, **case: Any) -> list[Row]:
        """A row for each contender: the columns of `case`, the medians of its figures, and its time over ours.

        The first contender is ours, which has a turn beforehand to compile. Then `warm_up` rounds do not count.
        """
        next(iter(contenders.values()))()
        turns = [[one() for one in contenders.values()] for _ in range(warm_up + (self.rounds or rounds))][warm_up:]
        rows, clock = [], next(iter(turns[0][0]))
        for name, own in zip(contenders, zip(*turns, strict=True), strict=True):
            figures = {key: None if own[0][key] is None else median(one[key] for one in own) for key in own[0]}
            ratio = median(one[clock] / ours[clock] for one, (ours, *_) in zip(own, turns, strict=True))
            rivalry = {"contender": name, clock: figures[clock], "vs_ours": ratio} if len(contenders) > 1 else {}
            rows.append(case | rivalry | figures)
        return rows

    def compare_at_threads(self, contenders: Mapping[str, Measure], rounds: int, **more: Any) -> list[Row]:
        """As `compare`, with the columns `ms@N` and `vs_ours@N` for each number of threads."""
        rows: list[Row] = [{} for _ in contenders]
        for count in self.threads:
            with using_threads(count):
                for row, found in zip(rows, self.compare(contenders, rounds, **more), strict=True):
                    row |= {f"{key}@{count}" if key in ("ms", "vs_ours") else key: found[key] for key in found}
        return rows


@dataclass(frozen=True)
class Contender:
    """A `Measure` of the time that `run` takes on `device`, as the mean of so many `calls`.

    Each call gets a new copy of the `samples`, since some contenders write to theirs and none may remember anything.
    `prepare` gives that the form that the contender likes best, and is not timed.
    """

    run: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = lambda samples: samples
    samples: Any = None
    device: torch.device = CPU
    calls: int = 1

    def __call__(self) -> Row:
        return {"ms": mean(milliseconds(self.device, self.run, self.inputs()) for _ in range(self.calls))}

    def inputs(self) -> Any:
        inputs = self.prepare(copy.deepcopy(self.samples))
        # torch's threads spin for a while after a copy, on cores that a contender with threads of its own needs.
        quiet = time.perf_counter() + (_SPIN_SECONDS if torch.get_num_threads() > 1 else 0)
        while time.perf_counter() < quiet:
            pass
        return inputs

    def result(self) -> Any:
        return self.run(self.inputs())

    def peak_mb(self) -> float | None:
        """The most memory that `run` takes beyond what was in use, its result included. It runs in any case.

        On the CPU that is the rise of the process's resident memory, which only Linux with glibc can tell; else None.
        """
        inputs, device = self.inputs(), self.device
        free_unused()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            self.run(inputs)
            synchronize(device)
            return (torch.cuda.max_memory_allocated(device) - before) / MB
        if device.type != "cpu" or not SEES_HOST_MEMORY:
            self.run(inputs)
            return None
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        start = read_sizes("self/status")["VmRSS"]
        result = self.run(inputs)
        after = read_sizes("self/status")  # the mark is less exact than the current figure, so keep the result
        del result
        return max(after["VmHWM"], after["VmRSS"], start) - start


def timed(device: torch.device, run: Callable[..., Any], *arguments: Any) -> Contender:
    """A contender that gets the same `arguments` each time."""
    return Contender(lambda _: run(*arguments), device=device)


def milliseconds(device: torch.device, run: Callable[..., Any], *arguments: Any) -> float:
    """From calling `run` on an idle device until the device has finished, so the host's work counts too."""
    synchronize(device)
    started = time.perf_counter()
    run(*arguments)
    synchronize(device)
    return 1e3 * (time.perf_counter() - started)


@contextmanager
def tracking(metadata: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(set_track_meta, get_track_meta())
        set_track_meta(metadata)
        yield


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give `count` threads to torch, which our kernels follow, and to the loaded libraries with pools of their own."""
    pools = [(torch.get_num_threads, torch.set_num_threads)]
    if cv2 := sys.modules.get("cv2"):
        pools.append((cv2.getNumThreads, cv2.setNumThreads))
    if itk := getattr(sys.modules.get("SimpleITK"), "ProcessObject", None):
        pools.append((itk.GetGlobalDefaultNumberOfThreads, itk.SetGlobalDefaultNumberOfThreads))
    with ExitStack() as stack:
        for get, put in pools:
            stack.callback(put, get())
            put(count)
        yield


def free_unused() -> None:
    """Freed memory that we or malloc still hold would be reused unseen."""
    gc.collect()
    release_spares()
    if SEES_HOST_MEMORY:
        ctypes.CDLL(None).malloc_trim(0)


def read_sizes(name: str) -> dict[str, float]:
    """The MB that a file of /proc lists. Seen from outside the allocators, every library's memory counts."""
    lines = [line.split() for line in Path("/proc", name).read_text().splitlines() if line.endswith(" kB")]
    return {title.rstrip(":"): 1024 * int(size) / MB for title, size, _ in lines}
