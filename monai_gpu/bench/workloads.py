"""The random part of real MONAI training chains, with inputs of their real size made from a real MRI."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
import torch
from monai.data import list_data_collate

from monai_gpu.checks.synthetic import KEYS, MODES, pair
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.transforms.rotate_flip import RandRotateFlipd

Size = tuple[int, ...]
Sample = dict[str, torch.Tensor]  # "image", and "label" where the workload has one

AXES = (0, 1, 2)
_SHRINK = 4
_TURN_AND_ZOOM: dict[str, Any] = {"rotate_range": (0.26,) * 3, "scale_range": (0.2,) * 3}
_rotation = partial(mt.RandRotated, KEYS, prob=1.0, mode=MODES)


class Chance(NamedTuple):
    """A step that fires with probability `prob`, by an amount from `low` to `high`."""

    prob: float
    low: float
    high: float


@dataclass(frozen=True)
class Outline:
    """The steps of a chain in their order, in words that belong to no library. Each peer builds its own from them.

    Images are interpolated linearly, and labels by nearest neighbour.

    Attributes:
        size: the spatial size of the result. After a rotation or zoom, the centre is kept.
        crop: whether a patch is cut at a random place.
        label_crops: how many patches are cut around voxels of the label, half of them foreground.
        rotate: in radians, about each axis.
        blur: the standard deviation, in voxels.
        normalise: whether each channel's nonzero voxels get mean 0 and variance 1.
        scale: a factor for the intensities.
        noise: its standard deviation.
        flips: the axes that each flip with `flip_prob`.
        turn: by quarter turns.
    """

    size: Size
    crop: bool = False
    label_crops: int = 0
    rotate: Chance | None = None
    zoom: Chance | None = None
    blur: Chance | None = None
    normalise: bool = False
    scale: Chance | None = None
    shift: Chance | None = None
    noise: Chance | None = None
    gamma: Chance | None = None
    flips: Size = ()
    flip_prob: float = 0.5
    turn: Chance | None = None

    @property
    def steps(self) -> set[str]:
        return {name for name, value in vars(self).items() if value} - {"size", "flip_prob"}


@dataclass(frozen=True)
class Workload:
    """A chain with one batch of inputs.

    Attributes:
        steps: makes the chain for the outline's size, in stock MONAI transforms.
        outline: the same chain, for the peers.
        sizes: of the inputs.
        batches: how many go into one timing, so that rare steps get their share.
        own: as `steps`, in monai_gpu's own transforms, where it has them.
    """

    title: str
    steps: Callable[[Size], list[Any]]
    outline: Outline
    sizes: list[Size]
    channels: int = 1
    labelled: bool = True
    batches: int = 1
    own: Callable[[Size], list[Any]] | None = None

    def samples(self, device: torch.device) -> list[Any]:
        pairs = {size: pair(size, self.channels) for size in set(self.sizes)}
        samples = [{key: item.clone().to(device) for key, item in pairs[size].items()} for size in self.sizes]
        return samples if self.labelled else [sample["image"] for sample in samples]

    def stock(self) -> list[Any]:
        return self.steps(self.outline.size)

    def ours(self, **options: Any) -> BatchCompose:
        return fused((self.own or self.steps)(self.outline.size), **options)


def plain(data: Any) -> Sample:
    """A sample or a batch as a dictionary of plain tensors."""
    items = data if isinstance(data, dict) else {"image": data}
    return {key: item.as_subclass(torch.Tensor) for key, item in items.items()}


def fused(steps: Any, **options: Any) -> BatchCompose:
    return BatchCompose(steps, strict=True, **options).set_random_state(0)


def per_sample(steps: list[Any], lazy: bool = False) -> Callable[[Any], Any]:
    """MONAI's way to a batch."""
    chain = mt.Compose(steps, lazy=lazy).set_random_state(0)
    return lambda samples: list_data_collate([chain(sample) for sample in samples])


def flips(prob: float, axes: Size = AXES) -> list[Any]:
    return [mt.RandFlipd(KEYS, prob, axis) for axis in axes]


_WORKLOADS = {
    "rotate3d": Workload(
        "rotation about all three axes, then flips",
        lambda _: [mt.Compose([_rotation(0.5, 0.5, 0.5), *flips(0.5)])],
        Outline((128, 128, 128), rotate=Chance(1, -0.5, 0.5), flips=AXES),
        [(128, 128, 128)] * 2,
        own=lambda _: [RandRotateFlipd(KEYS, 0.5, 0.5, 0.5, flip_axes=AXES, mode=MODES)],
    ),
    "tiles2d": Workload(
        "oversized tiles, rotated by any angle, cut to their centre and flipped",
        lambda size: [mt.Compose([_rotation(math.pi), mt.CenterSpatialCropd(KEYS, size), *flips(0.5, (1,))])],
        Outline((512, 512), rotate=Chance(1, -math.pi, math.pi), flips=(1,)),
        [(726, 726)] * 16,
        own=lambda size: [RandRotateFlipd(KEYS, math.pi, flip_axes=(1,), spatial_size=size, mode=MODES)],
    ),
    "mednist": Workload(
        "MedNIST classification, with array transforms on many tiny images",
        lambda _: [mt.RandRotate(math.pi / 12, prob=0.5), mt.RandFlip(0.5, 0), mt.RandZoom(0.5, 0.9, 1.1)],
        Outline((64, 64), rotate=Chance(0.5, -math.pi / 12, math.pi / 12), zoom=Chance(0.5, 0.9, 1.1), flips=(0,)),
        [(64, 64)] * 300,
        labelled=False,
    ),
    "btcv": Workload(
        "Swin UNETR on BTCV, with label-driven crops from volumes of unequal size",
        lambda size: [
            mt.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=4, image_key="image"),
            *flips(0.1),
            mt.RandRotate90d(KEYS, 0.1),
            mt.RandShiftIntensityd("image", 0.1, prob=0.5),
        ],
        Outline(
            (96,) * 3, label_crops=4, shift=Chance(0.5, -0.1, 0.1), flips=AXES, flip_prob=0.1, turn=Chance(0.1, 1, 4)
        ),
        [(255, 223, 176), (226, 157, 113)],
        batches=2,
    ),
    "brats": Workload(
        "BraTS, with four channels and statistics taken after the crop",
        lambda size: [
            mt.RandSpatialCropd(KEYS, size),
            *flips(0.5),
            mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
            mt.RandScaleIntensityd("image", 0.1, prob=1.0),
            mt.RandShiftIntensityd("image", 0.1, prob=1.0),
        ],
        Outline(
            (224, 224, 144),
            crop=True,
            normalise=True,
            scale=Chance(1, 0.9, 1.1),
            shift=Chance(1, -0.1, 0.1),
            flips=AXES,
        ),
        [(240, 240, 155)],
        channels=4,
    ),
    "dynunet": Workload(
        "DynUNet, with zoom, noise and blur that rarely fire",
        lambda _: [
            mt.RandZoomd(KEYS, 0.15, 0.9, 1.2, mode=("trilinear", "nearest"), align_corners=(True, None)),
            mt.RandGaussianNoised("image", 0.15, std=0.01),
            mt.RandGaussianSmoothd("image", (0.5, 1.15), (0.5, 1.15), (0.5, 1.15), prob=0.15),
            mt.RandScaleIntensityd("image", 0.3, prob=0.15),
            *flips(0.5),
            mt.CastToTyped(KEYS, (torch.float32, torch.uint8)),
        ],
        Outline(
            (160, 192, 80),
            zoom=Chance(0.15, 0.9, 1.2),
            blur=Chance(0.15, 0.5, 1.15),
            scale=Chance(0.15, 0.7, 1.3),
            noise=Chance(0.15, 0, 0.01),
            flips=AXES,
        ),
        [(160, 192, 80)] * 6,
        batches=4,
    ),
    "segresnet": Workload(
        "Auto3DSeg's SegResNet, with every step firing",
        lambda size: [
            mt.RandAffined(KEYS, size, 1.0, mode=MODES, padding_mode="border", cache_grid=True, **_TURN_AND_ZOOM),
            mt.RandGaussianSmoothd("image", (0.5, 1.0), (0.5, 1.0), (0.5, 1.0), prob=1.0),
            mt.RandScaleIntensityd("image", 0.3, prob=1.0),
            mt.RandShiftIntensityd("image", 0.1, prob=1.0),
            mt.RandGaussianNoised("image", 1.0, std=0.1),
            mt.RandAdjustContrastd("image", 1.0, (0.7, 1.5)),
            *flips(0.5),
        ],
        Outline(
            (128, 128, 128),
            rotate=Chance(1, -0.26, 0.26),
            zoom=Chance(1, 0.8, 1.2),
            blur=Chance(1, 0.5, 1.0),
            scale=Chance(1, 0.7, 1.3),
            shift=Chance(1, -0.1, 0.1),
            noise=Chance(1, 0, 0.1),
            gamma=Chance(1, 0.7, 1.5),
            flips=AXES,
        ),
        [(160, 160, 160)] * 2,
    ),
}
NAMES = tuple(_WORKLOADS)


def load(name: str, small: bool = False) -> Workload:
    return shrunk(name, _SHRINK if small else 1)


def shrunk(name: str, by: int) -> Workload:
    """With smaller images or, if they are tiny already, with fewer."""
    whole = _WORKLOADS[name]
    if name == "mednist":
        return replace(whole, sizes=whole.sizes[: len(whole.sizes) // by])
    size, *sizes = (tuple(side // by for side in size) for size in (whole.outline.size, *whole.sizes))
    return replace(whole, outline=replace(whole.outline, size=size), sizes=sizes)
