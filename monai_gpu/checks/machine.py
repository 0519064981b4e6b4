"""Check that this machine's device, backends and streams give right answers."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import monai.transforms as mt
import torch
from monai.data import Dataset, MetaTensor
from torch.utils.data import default_collate

from monai_gpu import backends
from monai_gpu.backends import selftest
from monai_gpu.checks.compare import Report
from monai_gpu.checks.synthetic import KEYS, MODES, ct
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.integrations import private
from monai_gpu.tracing.registry import lowers
from monai_gpu.transforms.device import CopyToDeviced
from monai_gpu.utils.errors import one_line

NO_STREAMS = " (threads only: this device has no streams)"
CASES = _SLOW_LOADER, _, _OWN_TYPE = "a slow loader", "a slow loop", "a batch of the user's own type"
_STALL_CYCLES = 4_000_000  # about two milliseconds of GPU time, so that the host runs well ahead
_BATCHES = {"cuda": 500}
_BATCH_SIZE = 2


def report_machine(report: Report, device: torch.device) -> None:
    def attempt(topic: str, run: Callable[[str, torch.device], tuple[str, bool]], name: str, place: Any) -> None:
        try:
            report.add(topic, *run(name, place))
        except Exception as error:  # a broken driver or compiler is a finding, and must not hide those after it
            report.add(topic, f"{name} on {place}: {type(error).__name__}: {one_line(error)}", False)

    report.add("versions", f"Python {platform.python_version()}, {versions()}")
    report.add("device", describe_device(device))
    if device.type != "cuda":
        report.add("cuda", "not checked: this run uses no NVIDIA GPU")
    for place in dict.fromkeys([torch.device("cpu"), device]):
        names = [name for name in backends.available(place) if name != "torch"]
        for name in names:
            attempt("backend", _check_backend, name, place)
        if not names:
            report.add("backend", f"only torch, the reference, is available on {place}")
    for case in CASES:
        attempt("ordering", check_ordering, case, device)
    report.add("chain", "crop, rotate, flip, smooth, normalise and gamma, on a synthetic CT")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device} ({platform.machine()}, {torch.get_num_threads()} threads)"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device} ({gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"


def versions(libraries: Sequence[str] = ("torch", "monai", "numpy", "numba", "triton")) -> str:
    """By the names that they are imported under."""
    installed = metadata.packages_distributions()
    found = {name: metadata.version(installed[name][0]) for name in libraries if name in installed}
    return ", ".join(f"{name} {found[name]}" if name in found else f"no {name}" for name in libraries)


def _check_backend(name: str, device: torch.device) -> tuple[str, bool]:
    problem = selftest.difference(name, device)
    return f"{name} on {device}: {problem or 'agrees with the torch reference'}", problem is None


def _stall(device: torch.device) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            private.find("torch.cuda:_sleep")(_STALL_CYCLES)


class _Stalling(mt.Transform):
    """A step of ours, and so one that runs on the loader's stream, that makes the kernels after it late."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, data: Any) -> Any:
        _stall(self.device)
        return data


lowers(_Stalling)(lambda step, call: step(None))


@dataclass(slots=True)
class _Slotted:
    image: torch.Tensor


def check_ordering(case: str, device: torch.device) -> tuple[str, bool]:
    """Verify every voxel of many batches on the device, while its memory is reused as fast as possible.

    With a stalled loader, a missing wait shows as a batch read too early. With a stalled loop, a missing
    ``record_stream`` or a pinned buffer reused too soon shows as a batch that was overwritten.
    """
    stalls_loader, count = case == _SLOW_LOADER, _BATCHES.get(device.type, 30)
    collate_fn = (lambda samples: _Slotted(default_collate(samples)["image"])) if case == _OWN_TYPE else None
    pattern = torch.arange(32**3, dtype=torch.float32, device="cpu").reshape(1, 32, 32, 32)
    wanted = pattern.flip(1).to(device)
    steps = [CopyToDeviced("image", device), *[_Stalling(device)] * stalls_loader, mt.Flipd("image", 0)]
    dataset = Dataset(range(count * _BATCH_SIZE), mt.Compose([lambda i: {"image": pattern + i}, *steps]))
    wrong, received = torch.zeros((), dtype=torch.int64, device=device), 0
    with ThreadDataLoader(dataset, 4, batch_size=_BATCH_SIZE, collate_fn=collate_fn, track_meta=False) as loader:
        for batch in loader:
            if not stalls_loader:
                _stall(device)
            image = batch.image if collate_fn else batch["image"]
            offsets = torch.arange(received * _BATCH_SIZE, (received + 1) * _BATCH_SIZE, device=device)
            wrong += (image != wanted + offsets.view(-1, 1, 1, 1, 1)).any()
            received += 1
            del batch, image
            for _ in range(4):  # take whatever was just freed, and spoil it
                torch.full((_BATCH_SIZE, *pattern.shape), -1.0, device=device)
    bad = int(wrong) + abs(count - received)
    outcome = f"{bad} of {count} batches were wrong or missing" if bad else f"{count} batches arrived intact"
    return f"{case}: {outcome}{'' if device.type == 'cuda' else NO_STREAMS}", not bad


def example_chain(device: torch.device) -> tuple[list[Any], list[Any]]:
    """The steps of a typical 3D segmentation chain, and an item for them."""
    size = 128 if device.type == "cuda" else 48
    image, label, _ = map(torch.from_numpy, ct((size + 16,) * 3))
    steps = [
        mt.RandSpatialCropd(KEYS, (size,) * 3),
        mt.RandRotated(KEYS, 0.5, 0.5, 0.5, prob=1.0, mode=MODES),
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.RandGaussianSmoothd("image", prob=0.5),
        mt.NormalizeIntensityd("image"),
        mt.RandAdjustContrastd("image", 0.5),
    ]
    return steps, [{"image": MetaTensor(image[None].float()), "label": MetaTensor(label[None])}]
