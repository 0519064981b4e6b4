"""The random part of real MONAI training chains, with inputs of their real size made from a real MRI."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import torch
from monai.data import list_data_collate

from monai_gpu.bench.outline import Chance, Outline
from monai_gpu.checks.synthetic import KEYS, MODES, pair
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.transforms.rotate_flip import RandRotateFlipd

AXES = (0, 1, 2)
_SHRINK = 4

Size = tuple[int, ...]
Fit = Callable[..., Size]  # from a real size to the one in use


@dataclass(frozen=True)
class Workload:
    """A chain with one batch of inputs.

    Attributes:
        stock: makes the chain, in stock MONAI transforms.
        outline: the same chain, for the peers.
        sizes: of the inputs.
        batches: how many go into one timing, so that rare steps get their share.
        own: makes the chain in monai_gpu's own transforms, where it has them.
    """

    title: str
    stock: Callable[[], list[Any]]
    outline: Outline
    sizes: list[Size]
    channels: int = 1
    labelled: bool = True
    batches: int = 1
    own: Callable[[], list[Any]] | None = None

    def samples(self, device: torch.device) -> list[Any]:
        pairs = {size: pair(size, self.channels) for size in set(self.sizes)}
        samples = [{key: item.clone().to(device) for key, item in pairs[size].items()} for size in self.sizes]
        return samples if self.labelled else [sample["image"] for sample in samples]

    def ours(self, **options: Any) -> BatchCompose:
        return fused((self.own or self.stock)(), **options)


def fused(steps: Any, **options: Any) -> BatchCompose:
    return BatchCompose(steps, strict=True, **options).set_random_state(0)


def per_sample(steps: list[Any], lazy: bool = False) -> Callable[[Any], Any]:
    """MONAI's way to a batch."""
    chain = mt.Compose(steps, lazy=lazy).set_random_state(0)
    return lambda samples: list_data_collate([chain(sample) for sample in samples])


def flips(prob: float, axes: Size = AXES) -> list[Any]:
    return [mt.RandFlipd(KEYS, prob, axis) for axis in axes]


def _rotate3d(fit: Fit) -> Workload:
    size = fit(128, 128, 128)
    return Workload(
        "rotation about all three axes, then flips",
        lambda: [mt.Compose([mt.RandRotated(KEYS, 0.5, 0.5, 0.5, prob=1.0, mode=MODES), *flips(0.5)])],
        Outline(size, rotate=Chance(1, -0.5, 0.5), flips=AXES),
        [size] * 2,
        own=lambda: [RandRotateFlipd(KEYS, 0.5, 0.5, 0.5, flip_axes=AXES, mode=MODES)],
    )


def _tiles2d(fit: Fit) -> Workload:
    size = fit(512, 512)

    def stock() -> list[Any]:
        rotate = mt.RandRotated(KEYS, math.pi, prob=1.0, mode=MODES)
        return [mt.Compose([rotate, mt.CenterSpatialCropd(KEYS, size), *flips(0.5, (1,))])]

    return Workload(
        "oversized tiles, rotated by any angle, cut to their centre and flipped",
        stock,
        Outline(size, rotate=Chance(1, -math.pi, math.pi), flips=(1,)),
        [fit(726, 726)] * 16,
        own=lambda: [RandRotateFlipd(KEYS, math.pi, flip_axes=(1,), spatial_size=size, mode=MODES)],
    )


def _mednist(fit: Fit) -> Workload:
    angle = math.pi / 12
    return Workload(
        "MedNIST classification, with array transforms on many tiny images",
        lambda: [mt.RandRotate(angle, prob=0.5), mt.RandFlip(0.5, 0), mt.RandZoom(0.5, 0.9, 1.1)],
        Outline((64, 64), rotate=Chance(0.5, -angle, angle), zoom=Chance(0.5, 0.9, 1.1), flips=(0,)),
        [(64, 64)] * fit(300)[0],
        labelled=False,
    )


def _btcv(fit: Fit) -> Workload:
    size = fit(96, 96, 96)
    return Workload(
        "Swin UNETR on BTCV, with label-driven crops from volumes of unequal size",
        lambda: [
            mt.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=4, image_key="image"),
            *flips(0.1),
            mt.RandRotate90d(KEYS, 0.1),
            mt.RandShiftIntensityd("image", 0.1, prob=0.5),
        ],
        Outline(size, label_crops=4, shift=Chance(0.5, -0.1, 0.1), flips=AXES, flip_prob=0.1, turn=Chance(0.1, 1, 4)),
        [fit(255, 223, 176), fit(226, 157, 113)],
        batches=2,
    )


def _brats(fit: Fit) -> Workload:
    size = fit(224, 224, 144)
    return Workload(
        "BraTS, with four channels and statistics taken after the crop",
        lambda: [
            mt.RandSpatialCropd(KEYS, size),
            *flips(0.5),
            mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
            mt.RandScaleIntensityd("image", 0.1, prob=1.0),
            mt.RandShiftIntensityd("image", 0.1, prob=1.0),
        ],
        Outline(size, crop=True, normalise=True, scale=Chance(1, 0.9, 1.1), shift=Chance(1, -0.1, 0.1), flips=AXES),
        [fit(240, 240, 155)],
        channels=4,
    )


def _dynunet(fit: Fit) -> Workload:
    size, sigma = fit(160, 192, 80), (0.5, 1.15)
    return Workload(
        "DynUNet, with zoom, noise and blur that rarely fire",
        lambda: [
            mt.RandZoomd(KEYS, 0.15, 0.9, 1.2, mode=("trilinear", "nearest"), align_corners=(True, None)),
            mt.RandGaussianNoised("image", 0.15, std=0.01),
            mt.RandGaussianSmoothd("image", sigma, sigma, sigma, prob=0.15),
            mt.RandScaleIntensityd("image", 0.3, prob=0.15),
            *flips(0.5),
            mt.CastToTyped(KEYS, (torch.float32, torch.uint8)),
        ],
        Outline(
            size,
            zoom=Chance(0.15, 0.9, 1.2),
            blur=Chance(0.15, *sigma),
            scale=Chance(0.15, 0.7, 1.3),
            noise=Chance(0.15, 0, 0.01),
            flips=AXES,
        ),
        [size] * 6,
        batches=4,
    )


def _segresnet(fit: Fit) -> Workload:
    size, sigma = fit(128, 128, 128), (0.5, 1.0)
    affine: dict[str, Any] = {"rotate_range": (0.26,) * 3, "scale_range": (0.2,) * 3, "padding_mode": "border"}
    return Workload(
        "Auto3DSeg's SegResNet, with every step firing",
        lambda: [
            mt.RandAffined(KEYS, size, 1.0, mode=MODES, cache_grid=True, **affine),
            mt.RandGaussianSmoothd("image", sigma, sigma, sigma, prob=1.0),
            mt.RandScaleIntensityd("image", 0.3, prob=1.0),
            mt.RandShiftIntensityd("image", 0.1, prob=1.0),
            mt.RandGaussianNoised("image", 1.0, std=0.1),
            mt.RandAdjustContrastd("image", 1.0, (0.7, 1.5)),
            *flips(0.5),
        ],
        Outline(
            size,
            rotate=Chance(1, -0.26, 0.26),
            zoom=Chance(1, 0.8, 1.2),
            blur=Chance(1, *sigma),
            scale=Chance(1, 0.7, 1.3),
            shift=Chance(1, -0.1, 0.1),
            noise=Chance(1, 0, 0.1),
            gamma=Chance(1, 0.7, 1.5),
            flips=AXES,
        ),
        [fit(160, 160, 160)] * 2,
    )


_BUILDERS = {one.__name__[1:]: one for one in (_rotate3d, _tiles2d, _mednist, _btcv, _brats, _dynunet, _segresnet)}
NAMES = tuple(_BUILDERS)


def load(name: str, small: bool = False) -> Workload:
    return shrunk(name, _SHRINK if small else 1)


def shrunk(name: str, by: int) -> Workload:
    return _BUILDERS[name](lambda *size: tuple(side // by for side in size))
