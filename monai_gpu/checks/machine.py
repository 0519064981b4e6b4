"""Check that this machine's device, backends and streams give right answers."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor

from monai_gpu import backends
from monai_gpu.checks.ordering import CASES, check_ordering
from monai_gpu.checks.report import Report
from monai_gpu.checks.synthetic import KEYS, MODES, ct
from monai_gpu.utils.errors import one_line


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
    from monai_gpu.backends import selftest

    problem = selftest.difference(name, device)
    return f"{name} on {device}: {problem or 'agrees with the torch reference'}", problem is None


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
