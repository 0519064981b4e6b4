"""What importing the package and compiling its kernels cost, each in a new process."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from monai_gpu.bench.tables import Settings, Table

# It runs from a string, since a module of this package would have been imported before the clock starts.
_SCRIPT = """
import sys, time
clock = [time.perf_counter()]
import monai
clock.append(time.perf_counter())
import monai_gpu
clock.append(time.perf_counter())

import torch
from monai_gpu.utils.devices import synchronize
from monai_gpu.bench import workloads
name, device, small = sys.argv[1], torch.device(sys.argv[2]), sys.argv[3] == "True"
workload = workloads.load(name, small)
samples, batcher, seconds = workload.samples(device), workload.ours(), []
for _ in range(2):
    synchronize(device)
    started = time.perf_counter()
    batcher(samples)
    synchronize(device)
    seconds.append(time.perf_counter() - started)
print(clock[1] - clock[0], clock[2] - clock[1], *seconds)
"""


def startup(settings: Settings) -> Table:
    table, imports = Table("seconds in a new process, with an empty cache of kernels and then with a filled one"), []
    for name in ("rotate3d",) if settings.small else ("rotate3d", "segresnet"):
        with tempfile.TemporaryDirectory() as folder:
            cold, *cached = (_run(name, settings, Path(folder)) for _ in range(1 + (settings.rounds or 2)))
        imports += [times[:2] for times in (cold, *cached)]
        table.rows += [
            {"figure": f"{name}: first batch, cold", "seconds": cold[2]},
            {"figure": f"{name}: first batch, cached", "seconds": statistics.median(times[2] for times in cached)},
            {"figure": f"{name}: second batch", "seconds": statistics.median(times[3] for times in cached)},
        ]
    for name, times in zip(("import monai", "import monai_gpu after it"), zip(*imports, strict=True), strict=True):
        table.rows.append({"figure": name, "seconds": statistics.median(times)})
    return table


def _run(name: str, settings: Settings, cache: Path) -> list[float]:
    caches = {"NUMBA_CACHE_DIR": str(cache / "numba"), "TRITON_CACHE_DIR": str(cache / "triton")}
    command = [sys.executable, "-c", _SCRIPT, name, str(settings.device), str(settings.small)]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"The process that times {name} failed: {done.stderr.strip().splitlines()[-1:]}")
    return [float(word) for word in done.stdout.splitlines()[-1].split()]
