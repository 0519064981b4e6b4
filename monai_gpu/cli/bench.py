"""The commands that run the benchmark's workloads: `bench` to time them, and `compile` for their kernels."""

from __future__ import annotations

import argparse
import dataclasses
import json
import platform
import re
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import monai_gpu
from monai_gpu import backends
from monai_gpu.bench import batches, fusing, host, kernels, loaders, memory, scans, training, workloads
from monai_gpu.bench.comparing import Bench, Table, using_threads
from monai_gpu.bench.peers import PEERS, problem_with
from monai_gpu.checks.machine import describe_device, usable_cores, versions
from monai_gpu.checks.trials import seeded
from monai_gpu.utils.devices import resolve_device, synchronize
from monai_gpu.utils.errors import InputError, one_line
from monai_gpu.utils.memory import free_host_bytes

_OTHERS = (
    *(scans.jobs, scans.scans, training.training, memory.ranks, memory.huge),
    *(loaders.epochs, loaders.placement, loaders.overlap, loaders.continuous),
    *(batches.artefacts, batches.mixing, batches.nnunet, batches.scaling, batches.startup),
    *(fusing.fusing, fusing.small, host.host, host.launches, host.copies, kernels.kernels),
)
SECTIONS: dict[str, Callable[[Bench], Table]] = {
    **{name: partial(batches.race, name) for name in workloads.NAMES},
    **{section.__name__: section for section in _OTHERS},
}
GROUPS = {"workloads": workloads.NAMES, "threads": ["rotate3d"], "transport": ["epochs"], "device_cache": ["epochs"]}
_MOST_WORKERS = 8
_BATCHES = 8  # of each workload, so that most of its gates have been open and shut


def bench(args: argparse.Namespace) -> int:
    """Time monai_gpu beside MONAI and every installed peer.

    Contenders take turns in one run, so compare the figures within a run, on a machine that does nothing else. A time
    is the median of the rounds. `ms@N` is per batch with N threads, and `vs_ours` is a contender's time over ours.
    """
    names = list(dict.fromkeys(one for name in args.sections or SECTIONS for one in GROUPS.get(name, [name])))
    if unknown := [name for name in names if name not in SECTIONS]:
        raise InputError(*(f"there is no section {name!r}; choose from {', '.join(SECTIONS)}" for name in unknown))
    threads = tuple(sorted(set(args.threads or [1, torch.get_num_threads()])))
    workers = args.workers or min(threads[-1], _MOST_WORKERS)
    setup = Bench(resolve_device(args.device), threads, workers, args.rounds, args.layers, args.small, args.workers)
    with warnings.catch_warnings():
        # Of all warnings only ours are shown, as they tell when a slower backend is being timed.
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", module="monai_gpu")
        report: dict[str, Any] = {"machine": describe_machine(setup.device), "sections": {}, "failed": []}
        report["settings"] = dataclasses.asdict(setup) | {"device": str(setup.device)}
        _save(report, args.json)  # finds a bad path before the long part
        for topic, text in report["machine"].items():
            print(f"{topic:9} {text}")
        print("ms@N: median ms with N threads. vs_ours: a contender's time over monai_gpu's; above 1 is slower.")
        if setup.small:
            print("The inputs are shrunk (--small): do not quote these figures.")
        for name in names:
            try:
                with seeded(0), using_threads(threads[-1]):  # the peers draw from the global generators
                    table = SECTIONS[name](setup)
            except Exception as error:  # the sections after it are still worth having
                traceback.print_exc()
                table = Table(f"failed: {type(error).__name__}: {one_line(error)}")
                report["failed"].append(name)
            print(f"\n{name}: {table}", flush=True)
            report["sections"][name] = dataclasses.asdict(table)
            _save(report, args.json)
    return 1 if report["failed"] else 0


def _save(report: dict[str, Any], file: Path | None) -> None:
    if file is not None:
        file.write_text(json.dumps(report, indent=1) + "\n", "utf-8")


def describe_machine(device: torch.device) -> dict[str, str]:
    """The hardware and the versions that figures were measured with."""
    listing = file.read_text() if (file := Path("/proc/cpuinfo")).exists() else ""
    processor = match[1] if (match := re.search(r"model name\s*: (.*)", listing)) else platform.processor()
    found = {
        "cpu": f"{processor}, {usable_cores()} cores, {free_host_bytes() / 2**30:.0f} GiB free, {platform.system()}",
        "device": describe_device(device),
        "versions": f"monai_gpu {monai_gpu.__version__}, Python {platform.python_version()}, {versions()}",
    }
    if usable := [peer.library for peer in PEERS if peer.library != "torch" and not problem_with(peer.library)]:
        found["peers"] = versions(usable)
    if missing := [f"{peer.name} ({problem})" for peer in PEERS if (problem := problem_with(peer.library))]:
        found["left out"] = f"{', '.join(missing)}; pip install 'monai_gpu[bench]' adds them"
    return found


def compile(args: argparse.Namespace) -> int:
    """Compile the kernels of common chains now, so that no later run waits for them.

    Run it once after installing, as in a Dockerfile. The CPU's kernels serve the kind of CPU that compiled them. Those
    of a GPU are compiled only where one is present.
    """
    device, started = args.device or resolve_device(None), time.perf_counter()
    if backends.choose(None, torch.device("cpu")) != "numba":
        print("The CPU's kernels cannot be compiled here, for the reason in the warning above.")
        return 1
    from monai_gpu.backends.numba_backend import compile_common

    compile_common()
    print("The CPU's kernels are ready.", flush=True)
    if backends.choose(None, device) == "triton":
        for workload in map(workloads.load, workloads.NAMES):  # Triton compiles a kernel for the very steps of a pass
            chain, samples = workload.ours(), workload.samples(device)
            for _ in range(_BATCHES):
                chain(samples)
        synchronize(device)
        print(f"The kernels of {device} are ready.")
    print(f"That took {time.perf_counter() - started:.0f} s.")
    return 0
