"""The host's work for a CUDA batch, which is the limit on a fast GPU, and how many kernels it launches.

Without a GPU, torch's "meta" device stands in for one: its tensors have shapes and no voxels.
"""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import monai.transforms as mt
import torch
from monai.data import Dataset, MetaTensor, list_data_collate
from torch.utils._python_dispatch import TorchDispatchMode

from monai_gpu import backends
from monai_gpu.batch.compose import BatchCompose
from monai_gpu.batch.mixing import columns
from monai_gpu.bench import workloads
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, take_turns
from monai_gpu.bench.workloads import KEYS, MODES, Workload, flips, pair
from monai_gpu.data.device import streams
from monai_gpu.data.loader import ThreadDataLoader
from monai_gpu.transforms.device import CopyToDevice, CopyToDeviced
from monai_gpu.transforms.mixing import RandCutMixd, RandMixUpd
from monai_gpu.utils import streams as cuda_streams

_META = torch.device("meta")
_NO_TRITON = "Not measured: Triton is not installed."
_BATCHES = 20  # an epoch
_MIXED = 16  # samples
_COUNTED_BATCHES = 10


def host_work(settings: Settings) -> Table:
    table = Table("all that the host does for one CUDA batch with metadata, less the launches of the kernels")
    if importlib.util.find_spec("triton") is None:
        table.notes.append(_NO_TRITON)
        return table
    device, rounds = settings.device if settings.device.type == "cuda" else _META, settings.rounds or 7
    with _as_on_cuda(device, launch=False):
        for name in workloads.NAMES:
            table.rows.append({"workload": name, **_loading(workloads.load(name, settings.small), device, rounds)})
    small = CPU if device is _META else device  # torch's own calls are slow on "meta"
    with _as_on_cuda(small, launch=False):
        for name, ms in _mixing(small, 50 * rounds).items():
            table.rows.append({"workload": name, "on_device_ms": ms})
    table.notes += [
        "A workload goes through ThreadDataLoader, from the sampler to the hand-over. Its items are on the device "
        "(device_cache), or in host memory, where their windows are packed for the copy.",
        "`interpreter` is the part of `from_host` that a training loop cannot overlap with.",
        f"Mixing is BatchCompose on a collated batch of {_MIXED} tiny pictures with one-hot classes.",
    ]
    if device is _META:
        table.notes.append("With no GPU, calls into CUDA itself (copies, events, its allocator) are not seen.")
    return table


def _loading(workload: Workload, device: torch.device, rounds: int) -> dict[str, float]:
    samples = workload.samples(CPU)
    copy = CopyToDeviced(KEYS, device) if workload.labelled else CopyToDevice(device)
    dataset = Dataset(samples, mt.Compose([copy, *workload.ours().transforms]))
    make = partial(ThreadDataLoader, dataset, batch_sampler=[range(len(samples))] * _BATCHES, strict=True)
    with make(device_cache="8GB") as on_device, make() as from_host:
        timers: dict[str, Callable[[], float]] = {
            "on_device_ms": partial(_epoch, on_device),
            "from_host_ms": partial(_epoch, from_host),
            "interpreter_ms": lambda: 1e3 * from_host.stats.interpreter / _BATCHES,
        }
        return {name: statistics.median(times) for name, times in take_turns(timers, rounds).items()}


def _epoch(loader: ThreadDataLoader) -> float:
    """Milliseconds for each batch after the first, which also starts the epoch."""
    for _ in loader:
        pass
    return 1e3 * (loader.stats.elapsed - loader.stats.startup) / (_BATCHES - 1)


def _mixing(device: torch.device, rounds: int) -> dict[str, float]:
    classes = torch.eye(_MIXED, device=device)
    batch = list_data_collate(
        [{"image": MetaTensor(torch.rand(3, 8, 8, device=device)), "label": one} for one in classes]
    )
    steps = {"mixup": RandMixUpd(KEYS), "cutmix": RandCutMixd("image", label_keys="label")}
    timers = {name: partial(_until_return, BatchCompose(step, strict=True), batch) for name, step in steps.items()}
    return {name: statistics.median(times) for name, times in take_turns(timers, rounds, warm_up=20).items()}


def _until_return(function: Callable[[Any], Any], argument: Any) -> float:
    started = time.perf_counter()
    function(argument)
    return 1e3 * (time.perf_counter() - started)


def launches(settings: Settings) -> Table:
    table = Table(
        f"the CUDA backend's launches for ten steps on image and label, the most in {_COUNTED_BATCHES} batches"
    )
    if importlib.util.find_spec("triton") is None:
        table.notes.append(_NO_TRITON)
        return table
    on_cuda = settings.device.type == "cuda"
    device = settings.device if on_cuda else CPU
    for count in (1, 4, 16, 64):
        samples = [{key: item.to(device) for key, item in pair((10, 10, 10)).items()} for _ in range(count)]
        batcher, kernels, operations = BatchCompose(_ten_steps(), strict=True).set_random_state(0), [], []
        for _ in range(1 + _COUNTED_BATCHES):  # the first also has the backend check itself
            with _as_on_cuda(device, launch=on_cuda) as launched, _TorchOperations() as seen:
                batcher(samples)
            kernels.append(len(launched))
            operations.append(seen.count)
        table.rows.append({"batch_size": count, "triton_kernels": max(kernels[1:]), "torch_ops": max(operations[1:])})
    table.notes.append("The steps are a crop, a rotation, three flips, a quarter turn, scale, shift, noise and gamma.")
    table.notes.append("Torch's operations are all but views and allocations.")
    if not on_cuda:
        table.notes.append("With no GPU, the kernels were counted but not run, and copies to the device are not seen.")
    return table


def _ten_steps() -> list[Any]:
    return [
        mt.RandSpatialCropd(KEYS, (8, 8, 8)),
        mt.RandRotated(KEYS, 0.5, 0.5, 0.5, prob=1.0, mode=MODES),
        *flips(0.5),
        mt.RandRotate90d(KEYS, 0.5),
        mt.RandScaleIntensityd("image", 0.3, prob=1.0),
        mt.RandShiftIntensityd("image", 0.1, prob=1.0),
        mt.RandGaussianNoised("image", 1.0, std=0.1),
        mt.RandAdjustContrastd("image", 1.0, (0.7, 1.5)),
    ]


@contextmanager
def _as_on_cuda(device: torch.device, launch: bool) -> Iterator[list[Any]]:
    """Treat `device` as CUDA, and note each Triton launch. Unless they `launch`, no result may be read."""
    from triton.runtime import KernelInterface

    launched: list[Any] = []
    with_grid, choose, running = KernelInterface.__getitem__, backends.choose, streams.SideStreams.running

    def noting(kernel: Any, grid: Any) -> Any:
        launched.append(kernel)
        return with_grid(kernel, grid) if launch else lambda *arguments, **constants: None

    def searching_inputs(self: streams.SideStreams, device: torch.device, inputs: Any) -> Any:
        streams.borrowed_tensors(inputs, device)
        return running(self, device, inputs)

    patches: list[tuple[Any, str, Any]] = [(KernelInterface, "__getitem__", noting)]
    if device.type == "cuda":
        choose(None, device)  # its self-test needs real launches
    else:
        patches += [
            (backends, "choose", lambda name, own: "triton" if own == device else choose(name, own)),
            (columns, "works_by_row", lambda column: False),
            (cuda_streams, "_uses_cuda", lambda: True),
            (streams.SideStreams, "running", searching_inputs),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield launched


class _TorchOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not (func.is_view or "empty" in func.name())
        return func(*args, **(kwargs or {}))
