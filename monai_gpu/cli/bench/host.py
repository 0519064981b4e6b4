"""The host's work for a batch, which is the limit on a fast GPU, and how many kernels it launches."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import monai.transforms as mt
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from monai_gpu import backends
from monai_gpu.batch.compose import BatchCompose
from monai_gpu.checks.pipeline import synchronize
from monai_gpu.cli.bench.tables import Settings, Table
from monai_gpu.cli.bench.timing import take_turns
from monai_gpu.cli.bench.workloads import KEYS, MODES, flips, pair

_SIZE, _PATCH = (10, 10, 10), (8, 8, 8)  # so small that the voxels take next to no time
_BATCH_SIZE = 4
_COUNTED_BATCHES = 10


def _batcher(track_meta: bool) -> BatchCompose:
    steps = [
        mt.RandSpatialCropd(KEYS, _PATCH),
        mt.RandRotated(KEYS, 0.5, 0.5, 0.5, prob=1.0, mode=MODES),
        *flips(0.5),
        mt.RandRotate90d(KEYS, 0.5),
        mt.RandScaleIntensityd("image", 0.3, prob=1.0),
        mt.RandShiftIntensityd("image", 0.1, prob=1.0),
        mt.RandGaussianNoised("image", 1.0, std=0.1),
        mt.RandAdjustContrastd("image", 1.0, (0.7, 1.5)),
    ]
    return BatchCompose(steps, strict=True, track_meta=track_meta).set_random_state(0)


def _samples(count: int, device: torch.device) -> list[Any]:
    return [{key: item.to(device) for key, item in pair(_SIZE).items()} for _ in range(count)]


def host_work(settings: Settings) -> Table:
    device = settings.device
    samples = _samples(_BATCH_SIZE, device)

    def timer(batcher: BatchCompose) -> float:
        synchronize(device)
        started = time.perf_counter()
        batcher(samples)
        return 1e3 * (time.perf_counter() - started)

    timers = {"track_meta=False": partial(timer, _batcher(False)), "with metadata": partial(timer, _batcher(True))}
    times = take_turns(timers, settings.rounds or 500, warm_up=20)
    return Table(
        f"until the call returns, for a 3D batch of {_BATCH_SIZE} with image and label, through ten steps",
        [{"batch": name, "ms": statistics.median(times[name])} for name in times],
        [
            "The steps are a crop, a rotation, three flips, a quarter turn, scale, shift, noise and gamma.",
            f"The patches have {_PATCH[0]}^3 voxels; on the CPU, the time of their kernels is included.",
        ],
    )


def launches(settings: Settings) -> Table:
    table = Table(f"the CUDA backend's launches for the chain of `host`, the most in {_COUNTED_BATCHES} batches")
    if importlib.util.find_spec("triton") is None:
        table.notes.append("Not measured: Triton is not installed.")
        return table
    on_cuda = settings.device.type == "cuda"
    for count in (1, 4, 16, 64):
        samples, batcher = _samples(count, settings.device if on_cuda else torch.device("cpu")), _batcher(False)
        kernels, operations = [], []
        for _ in range(1 + _COUNTED_BATCHES):  # the first also has the backend check itself
            with _triton_launches(run=on_cuda) as launched, _TorchOperations() as seen:
                batcher(samples)
            kernels.append(len(launched))
            operations.append(seen.count)
        table.rows.append({"batch_size": count, "triton_kernels": max(kernels[1:]), "torch_ops": max(operations[1:])})
    table.notes.append("Torch's operations are all but views and allocations.")
    if not on_cuda:
        table.notes.append("With no GPU, the kernels were counted but not run, and copies to the device are not seen.")
    return table


@contextmanager
def _triton_launches(run: bool) -> Iterator[list[Any]]:
    """Note each launch. Unless they `run`, the Triton backend is given CPU tensors, and its results are never read."""
    from triton.runtime import KernelInterface

    launched: list[Any] = []
    with_grid = KernelInterface.__getitem__

    def noting(kernel: Any, grid: Any) -> Any:
        launched.append(kernel)
        return with_grid(kernel, grid) if run else lambda *arguments, **constants: None

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(KernelInterface, "__getitem__", noting))
        if not run:
            patches.enter_context(mock.patch.object(backends, "choose", lambda name, device: name or "triton"))
        yield launched


class _TorchOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not (func.is_view or "empty" in func.name())
        return func(*args, **(kwargs or {}))
