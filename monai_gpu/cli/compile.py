"""Compile the kernels of common chains now, so that no later run waits for them.

Run it once after installing, as in a Dockerfile. The CPU's kernels serve the kind of CPU that compiled them. Those of
a GPU are compiled only where one is present.
"""

from __future__ import annotations

import argparse
import time

import torch

from monai_gpu import backends
from monai_gpu.bench import workloads
from monai_gpu.utils.devices import resolve_device, synchronize

_BATCHES = 8  # of each workload, so that most of its gates have been open and shut


def run(args: argparse.Namespace) -> int:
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
