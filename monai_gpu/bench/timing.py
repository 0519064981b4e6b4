"""Time contenders in turns, so that a drift in the machine's speed hits all of them alike."""

from __future__ import annotations

import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from monai.data import get_track_meta, set_track_meta

from monai_gpu.bench.outline import Contender, Sample, plain
from monai_gpu.bench.peak import peak_bytes
from monai_gpu.utils.devices import synchronize

Name = TypeVar("Name")
CPU = torch.device("cpu")
_SPIN_SECONDS = 0.015


def milliseconds(device: torch.device, run: Callable[..., Any], *arguments: Any) -> float:
    """From calling `run` on an idle device until the device has finished, so the host's work counts too."""
    synchronize(device)
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream(device)
        start.record(stream)
        run(*arguments)
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end))
    started = time.perf_counter()
    run(*arguments)
    synchronize(device)
    return 1e3 * (time.perf_counter() - started)


@dataclass
class Entry:
    """A contender with the samples that it starts from, and the device that they are on."""

    contender: Contender
    samples: Any
    device: torch.device

    def inputs(self) -> Any:
        """New ones for each call, since some contenders write to theirs and none may remember anything."""
        inputs = self.contender.prepare(copy.deepcopy(self.samples))
        # torch's threads spin for a while after a copy, on cores that a contender with threads of its own needs.
        quiet = time.perf_counter() + (_SPIN_SECONDS if torch.get_num_threads() > 1 else 0)
        while time.perf_counter() < quiet:
            pass
        return inputs

    def batch(self) -> Sample:
        return plain(self.contender.run(self.inputs()))

    def milliseconds(self, batches: int = 1) -> float:
        return statistics.mean(milliseconds(self.device, self.contender.run, self.inputs()) for _ in range(batches))

    def peak_bytes(self) -> int | None:
        return peak_bytes(self.device, self.contender.run, self.inputs())


def take_turns(timers: Mapping[Name, Callable[[], float]], rounds: int, warm_up: int = 1) -> dict[Name, list[float]]:
    """What each timer returns in each round, after `warm_up` rounds that do not count."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(warm_up + rounds)]
    return {name: [one[name] for one in times[warm_up:]] for name in timers}


def ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


@contextmanager
def tracking(metadata: bool) -> Iterator[None]:
    before = get_track_meta()
    set_track_meta(metadata)
    try:
        yield
    finally:
        set_track_meta(before)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give `count` threads to torch, which our kernels follow, and to the loaded libraries with pools of their own."""
    pools: list[tuple[Callable[[], int], Callable[[int], Any]]] = [(torch.get_num_threads, torch.set_num_threads)]
    if cv2 := sys.modules.get("cv2"):
        pools.append((cv2.getNumThreads, cv2.setNumThreads))
    if itk := sys.modules.get("SimpleITK"):
        pools.append(
            (itk.ProcessObject.GetGlobalDefaultNumberOfThreads, itk.ProcessObject.SetGlobalDefaultNumberOfThreads)
        )
    before = [(set_count, get_count()) for get_count, set_count in pools]
    try:
        for set_count, _ in before:
            set_count(count)
        yield
    finally:
        for set_count, old in before:
            set_count(old)
