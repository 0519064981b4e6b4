"""The host's work for a CUDA batch, which is the limit on a fast GPU: its Python, its launches and its copies.

Without a GPU, torch's "meta" device stands in for one: its tensors have shapes and no voxels.
"""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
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
from monai_gpu.bench.comparing import CPU, OURS, Bench, Contender, Row, Table, timed
from monai_gpu.bench.workloads import flips, fused, plain
from monai_gpu.checks.synthetic import KEYS, MODES, pair
from monai_gpu.core.executor import upload
from monai_gpu.core.searches import Masks
from monai_gpu.core.stages import Upload
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.data.device import streams
from monai_gpu.engine.mixing import edits
from monai_gpu.tracing import locations
from monai_gpu.transforms.device import CopyToDevice, CopyToDeviced
from monai_gpu.transforms.mixing import RandCutMixd, RandMixUpd

_META = torch.device("meta")
_NO_TRITON = "Not measured: Triton is not installed."
_BATCHES = 20  # an epoch
_MIXED = 16  # samples
_COUNTED = 10  # batches


def host(bench: Bench) -> Table:
    table = Table("all that the host does for one CUDA batch with metadata, less the launches of the kernels")
    if importlib.util.find_spec("triton") is None:
        return Table(table.title, notes=[_NO_TRITON])
    on_cuda = bench.device.type == "cuda"
    with _as_on_cuda(device := bench.device if on_cuda else _META, launch=False):
        for name in workloads.NAMES:
            table.rows += _loading(bench, name, device)
    with _as_on_cuda(device := bench.device if on_cuda else CPU, launch=False):  # torch's own calls are slow on "meta"
        classes = torch.eye(_MIXED, device=device)
        batch = list_data_collate([{"image": MetaTensor(one.new_ones(3, 8, 8)), "label": one} for one in classes])
        for name, step in {"mixup": RandMixUpd(KEYS), "cutmix": RandCutMixd("image", label_keys="label")}.items():
            contender = Contender(fused(step), lambda _: batch, calls=50)
            table.rows += bench.compare({OURS: contender}, 7, workload=name)
    table.notes += [
        "A workload goes through the loader, from the sampler to the hand-over. Its items are on the device "
        "(device_cache), or in host memory, where their windows are packed for the copy.",
        "`interpreter_ms` is the part that a training loop cannot overlap with.",
        f"Mixing is BatchCompose on a collated batch of {_MIXED} tiny pictures with one-hot classes.",
        *([] if on_cuda else ["With no GPU, calls into CUDA itself (copies, events, its allocator) are not seen."]),
    ]
    return table


def _loading(bench: Bench, name: str, device: torch.device) -> list[Row]:
    workload = workloads.load(name, bench.small)
    samples, copy = workload.samples(CPU), CopyToDeviced(KEYS, device) if workload.labelled else CopyToDevice(device)
    dataset = Dataset(samples, mt.Compose([copy, *workload.ours().transforms]))
    make = partial(ThreadDataLoader, dataset, batch_sampler=[range(len(samples))] * _BATCHES, strict=True)
    with make(device_cache="8GB") as on_device, make() as from_host:
        ways = {"items on the device": partial(_epoch, on_device), "items on the host": partial(_epoch, from_host)}
        return bench.compare(ways, 7, warm_up=1, workload=name)


def _epoch(loader: ThreadDataLoader) -> Row:
    """For each batch after the first, which also starts the epoch."""
    for _ in loader:
        pass
    stats = loader.stats
    ms = 1e3 * (stats.elapsed - stats.startup) / (_BATCHES - 1)
    return {"ms": ms, "interpreter_ms": 1e3 * stats.interpreter / _BATCHES}


def launches(bench: Bench) -> Table:
    table = Table(f"the CUDA backend's launches for image and label on the device, the most in {_COUNTED} batches")
    if importlib.util.find_spec("triton") is None:
        return Table(table.title, notes=[_NO_TRITON])
    on_cuda = bench.device.type == "cuda"
    device = bench.device if on_cuda else CPU
    chains = {"ten steps": (_ten_steps, 10), "btcv": (workloads.shrunk("btcv", 12).stock, 12)}
    for (name, (chain, side)), count in itertools.product(chains.items(), (1, 4, 16, 64)):
        samples = [{key: item.to(device) for key, item in pair((side,) * 3).items()} for _ in range(count)]
        batcher, figures = fused(chain(), backend="triton"), []
        for _ in range(1 + _COUNTED):  # the first also has the backend check itself
            waits = mock.patch.object(locations, "download", wraps=locations.download)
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
            (edits, "works_by_row", lambda batch: False),
            (streams, "_uses_cuda", lambda: True),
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


def _pinned(parts: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    staged = torch.empty((len(parts), *parts[0].shape), dtype=parts[0].dtype, device=CPU, pin_memory=True)
    return torch.stack(list(parts), out=staged).to(device, non_blocking=True)


def _packed(parts: Sequence[torch.Tensor], device: torch.device) -> object:
    source = Tensors.of(parts)
    (arrived,) = upload([Upload(0, source, View.whole(source.size), source.dtype)], device, backends.provider(None))
    return arrived.stacked()


# Each starts from pageable samples and ends with them on the device.
COPIES: dict[str, Callable[[Sequence[torch.Tensor], torch.device], object]] = {
    "per batch, packed (monai_gpu)": _packed,
    "per batch, pinned": _pinned,
    "per batch, pageable": lambda parts, device: torch.stack(list(parts)).to(device),
    "per sample, pinned": lambda parts, device: [_pinned([part], device) for part in parts],
    "per sample, pageable": lambda parts, device: [part.to(device) for part in parts],
}


def copies(bench: Bench) -> Table:
    table, device = Table("copying a batch of images from ordinary host memory to the device"), bench.device
    if device.type != "cuda":
        return Table(table.title, notes=["Not measured: it needs an NVIDIA GPU."])
    for name in ("mednist", "tiles2d", "rotate3d"):
        images = [plain(sample)["image"] for sample in workloads.load(name, bench.small).samples(CPU)]
        ways = {way: timed(device, copy, images, device) for way, copy in COPIES.items()}
        table.rows += bench.compare(ways, 30, warm_up=3, inputs=name)
    return table
