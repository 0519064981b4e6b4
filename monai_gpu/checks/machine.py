"""Check that this machine's device, backends and streams give right answers."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from importlib import metadata

import monai.transforms as mt
import torch
from monai.data import MetaTensor

from monai_gpu import backends
from monai_gpu.checks.errors import one_line
from monai_gpu.checks.loaders import check_chain
from monai_gpu.checks.ordering import CASES, check_ordering
from monai_gpu.checks.report import Line, Report
from monai_gpu.transforms.device import CopyToDeviced

_KEYS = ("image", "label")


def check_machine(device: torch.device, seed: int) -> Report:
    report = Report()
    report.add("versions", f"Python {platform.python_version()}, {versions()}")
    report.add("device", describe_device(device))
    for place in dict.fromkeys([torch.device("cpu"), device]):
        names = [name for name in backends.available(place) if name != "torch"]
        for name in names:
            report.lines.append(_attempt("backend", _check_backend, name, place))
        if not names:
            report.add("backend", f"only torch, the reference, is available on {place}")
    report.lines += [_attempt("ordering", check_ordering, case, device) for case in CASES]
    try:
        chain = _check_example_chain(device, seed)
    except Exception as error:
        report.add("values", one_line(error), False)
    else:
        report.lines += [line for line in chain.lines if line.topic not in ("plan", "data")]
        report.speedup = chain.speedup
    if device.type != "cuda":
        report.add("cuda", "not checked: this run used no NVIDIA GPU")
    return report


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


def _attempt(topic: str, run: Callable[..., tuple[str, bool]], *args: object) -> Line:
    """A broken driver or compiler is a finding, and must not hide the findings after it."""
    try:
        return Line(topic, *run(*args))
    except Exception as error:
        return Line(topic, f"{' on '.join(map(str, args))}: {type(error).__name__}: {one_line(error)}", False)


def _check_backend(name: str, device: torch.device) -> tuple[str, bool]:
    from monai_gpu.backends import selftest

    problem = selftest.difference(name, device)
    return f"{name} on {device}: {problem or 'agrees with the torch reference'}", problem is None


def _check_example_chain(device: torch.device, seed: int) -> Report:
    """A typical 3D segmentation chain, on a synthetic volume."""
    size = 128 if device.type == "cuda" else 48
    x, y, z = torch.meshgrid(*[torch.linspace(0, 1, size + 16)] * 3, indexing="ij")
    image = (torch.sin(9 * x) * torch.cos(7 * y) + z)[None]
    item = {"image": MetaTensor(image), "label": MetaTensor((image > 0.5).to(torch.uint8) + (image > 1.2))}
    chain = [
        CopyToDeviced(_KEYS, device),
        mt.RandSpatialCropd(_KEYS, (size,) * 3),
        mt.RandRotated(_KEYS, 0.5, 0.5, 0.5, prob=1.0, mode=("bilinear", "nearest")),
        mt.RandFlipd(_KEYS, 0.5, 0),
        mt.RandGaussianSmoothd("image", prob=0.5),
        mt.NormalizeIntensityd("image"),
        mt.RandAdjustContrastd("image", 0.5),
    ]
    report = Report()
    report.add("chain", f"crop to {size}^3, rotate, flip, smooth, normalise and gamma, on a synthetic volume")
    checked = check_chain(chain, [item], device, 2, 2, seed)
    return Report(report.lines + checked.lines, checked.speedup)
