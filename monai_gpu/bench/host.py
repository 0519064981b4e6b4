"""The host's work for a CUDA batch, which is the limit on a fast GPU, and how many kernels it launches.

Without a GPU, torch's "meta" device stands in for one: its tensors have shapes and no voxels.
"""

from __future__ import annotations

import importlib.util
import itertools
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
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from monai_gpu import backends
from monai_gpu.backends import torch_backend
from monai_gpu.bench import workloads
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, take_turns
from monai_gpu.bench.workloads import KEYS, MODES, Workload, flips, pair
from monai_gpu.core.searches import Masks
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.data.device import streams
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.engine.mixing import columns
from monai_gpu.tracing import device_locations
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
        f"the CUDA backend's launches for image and label on the device, the most in {_COUNTED_BATCHES} batches"
    )
    if importlib.util.find_spec("triton") is None:
        table.notes.append(_NO_TRITON)
        return table
    on_cuda = settings.device.type == "cuda"
    device = settings.device if on_cuda else CPU
    chains = {"ten steps": (_ten_steps, 10), "btcv": (workloads.shrunk("btcv", 12).stock, 12)}
    for (name, (chain, side)), count in itertools.product(chains.items(), (1, 4, 16, 64)):
        samples = [{key: item.to(device) for key, item in pair((side,) * 3).items()} for _ in range(count)]
        batcher, figures = BatchCompose(chain(), strict=True, backend="triton").set_random_state(0), []
        for _ in range(1 + _COUNTED_BATCHES):  # the first also has the backend check itself
            waits = mock.patch.object(device_locations, "download", wraps=device_locations.download)
            with _as_on_cuda(device, launch=on_cuda) as launched, _TorchOperations() as seen, waits as download:
                batcher(samples)
            figures.append((len(launched), seen.count, download.call_count))
        most = zip(("triton_kernels", "torch_ops", "waits"), map(max, zip(*figures[1:], strict=True)), strict=True)
        table.rows.append({"chain": name, "batch_size": count, **dict(most)})
    table.notes += [
        "The ten steps are a crop, a rotation, three flips, a quarter turn, scale, shift, noise and gamma.",
        "Torch's operations are all but views and allocations. The waits are a label crop's copies to the host.",
    ]
    if not on_cuda:
        table.notes.append("With no GPU, the kernels were counted but not run, and copies to or from it are not seen.")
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

    from monai_gpu.backends import triton_backend
    from monai_gpu.backends.triton_backend import counting as triton_counting

    launched: list[Any] = []
    with_grid, choose, running = KernelInterface.__getitem__, backends.choose, streams.SideStreams.running

    def noting(kernel: Any, grid: Any) -> Any:
        launched.append(kernel)
        return with_grid(kernel, grid) if launch else lambda *arguments, **constants: None

    def searching_inputs(self: streams.SideStreams, device: torch.device, inputs: Any) -> Any:
        streams.borrowed_tensors(inputs, device)
        return running(self, device, inputs)

    def counted_by_torch(masks: Masks, pack: Any = triton_backend.pack) -> None:
        """A label crop cannot go on without its counts."""
        pack(masks)
        with _disable_current_modes():
            torch_backend.pack(masks)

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
    if not launch:
        patches += [(triton_backend, "pack", counted_by_torch), (triton_counting, "_check", lambda *_: None)]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield launched


class _TorchOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not (func.is_view or "empty" in func.name())
        return func(*args, **(kwargs or {}))
