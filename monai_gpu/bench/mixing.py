"""Batch mixing and random erasing against torchvision's and MONAI's, on collated batches."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.bench.timing import milliseconds
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.transforms.erase import RandErased
from monai_gpu.transforms.mixing import RandCutMix, RandCutMixd, RandMixUpd
from monai_gpu.utils.devices import DeviceLike, resolve_device

PICTURES = (16, 3, 400, 400)
VOLUMES = (8, 1, 96, 96, 96)
CLASSES = 10


def against_torchvision(device: DeviceLike = "cpu", rounds: int = 9) -> dict[str, float]:
    """Milliseconds per batch of pictures with one-hot classes, for torchvision v2 and for ours. Needs torchvision.

    Erasing always fires. torchvision draws one weight, box and noise field for a whole batch, and ours one for each
    sample. In the cases that end in ``_each``, torchvision erases each sample in turn and so does the same work.
    """
    from torchvision.transforms import v2

    device = resolve_device(device)
    images = torch.rand(PICTURES, device=device)
    classes = torch.eye(CLASSES, device=device)[torch.arange(len(images)) % CLASSES]
    batch = {"image": images, "label": classes}
    mix_up, cut_mix = v2.MixUp(num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)
    erase, erase_noise = v2.RandomErasing(1.0), v2.RandomErasing(1.0, value="random")
    cases = {
        "mixup": (lambda: mix_up(images, classes), RandMixUpd(["image", "label"])),
        "cutmix": (lambda: cut_mix(images, classes), RandCutMixd("image", label_keys="label")),
        "erase": (lambda: erase(images), RandErased("image", 1.0)),
        "erase_noise": (lambda: erase_noise(images), RandErased("image", 1.0, value="random")),
        "erase_each": (lambda: torch.stack([erase(one) for one in images]), RandErased("image", 1.0)),
        "erase_noise_each": (
            lambda: torch.stack([erase_noise(one) for one in images]),
            RandErased("image", 1.0, value="random"),
        ),
    }
    return _compare(cases, batch, "torchvision", device, rounds)


def against_monai(device: DeviceLike = "cpu", rounds: int = 5) -> dict[str, float]:
    """Milliseconds per batch of volumes for MONAI's CutMix, called on the batch, and for ours.

    ``stock_cutmix`` is MONAI's own object in ``BatchCompose``, which gives the same values.
    """
    device = resolve_device(device)
    images, stock = torch.rand(VOLUMES, device=device), mt.CutMix(VOLUMES[0])
    stock.set_random_state(0)
    cases = {
        "cutmix": (lambda: stock(images), RandCutMix()),
        "stock_cutmix": (lambda: stock(images), mt.CutMix(len(images))),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a non-tuple sequence")  # MONAI's way of indexing
        return _compare(cases, images, "monai", device, rounds)


def _compare(
    cases: Mapping[str, tuple[Callable[[], Any], Any]], batch: Any, peer: str, device: torch.device, rounds: int
) -> dict[str, float]:
    """The sides take turns, so that a drift in the machine's speed hits both."""
    figures: dict[str, float] = {}
    for name, (theirs, transform) in cases.items():
        ours = partial(BatchCompose(transform, strict=True).set_random_state(0), batch)
        times = [(_milliseconds(theirs, device), _milliseconds(ours, device)) for _ in range(rounds)]
        slow, fast = map(statistics.median, zip(*times, strict=True))
        figures |= {f"{name}_{peer}_ms": slow, f"{name}_ours_ms": fast, f"{name}_speedup": slow / fast}
    return figures


def _milliseconds(run: Callable[[], Any], device: torch.device, calls: int = 8) -> float:
    """The mean of some calls, after others in which the other side's threads go to sleep and kernels compile."""
    for _ in range(calls // 2):
        run()
    return statistics.mean(milliseconds(device, run) for _ in range(calls))
