"""Steps that the workloads lack: deformations and MRI artefacts, mixing and erasing, and nnU-Net's chain."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.bench.comparing import OURS, STOCK, Bench, Contender, Table
from monai_gpu.bench.peers import nnunet_chain, problem_with
from monai_gpu.bench.workloads import flips, fused, per_sample, plain
from monai_gpu.checks.synthetic import KEYS, MODES, pair
from monai_gpu.transforms.erase import RandErased
from monai_gpu.transforms.mixing import RandCutMix, RandCutMixd, RandMixUpd

Ways = dict[str, Callable[[Any], Any]]

_WARPS: dict[str, Any] = {"prob": 1.0, "mode": MODES}
_AFFINE: dict[str, Any] = {"rotate_range": (0.26,) * 3, "scale_range": (0.15,) * 3}
ARTEFACTS: dict[str, Callable[[], Any]] = {
    "elastic_3d": lambda: mt.Rand3DElasticd(KEYS, (5, 8), (100, 200), **_AFFINE, **_WARPS),
    "elastic_2d": lambda: mt.Rand2DElasticd(KEYS, (30, 30), (1, 3), rotate_range=0.26, **_WARPS),
    "grid_distortion": lambda: mt.RandGridDistortiond(KEYS, distort_limit=0.1, **_WARPS),
    "bias_field": lambda: mt.RandBiasFieldd("image", prob=1.0),
    "gibbs_noise": lambda: mt.RandGibbsNoised("image", prob=1.0),
    "rician_noise": lambda: mt.RandRicianNoised("image", prob=1.0),
    "histogram_shift": lambda: mt.RandHistogramShiftd("image", prob=1.0),
    "sharpen": lambda: mt.RandGaussianSharpend("image", prob=1.0),
    "low_resolution": lambda: mt.RandSimulateLowResolutiond("image", prob=1.0),
    "coarse_dropout": lambda: mt.RandCoarseDropoutd("image", holes=6, spatial_size=16, prob=1.0),
}
_PICTURES, _VOLUMES, _CLASSES = (16, 3, 400, 400), (8, 1, 96, 96, 96), 10
_LEVELS = 5  # of nnU-Net's label pyramid, the full size included
_ANGLE = math.radians(30)
_MARGIN = 205 / 128  # nnU-Net cuts 205 voxels a side for a patch of 128, so that a turn or a zoom stays inside


def artefacts(bench: Bench) -> Table:
    side = 24 if bench.small else 128
    table = Table(f"deformations and MRI artefacts on the CPU, each on two samples of {side}^3 or {4 * side}^2")
    for name, make in ARTEFACTS.items():
        whole = pair((4 * side,) * 2 if name.endswith("2d") else (side,) * 3)
        samples = [{key: whole[key].clone() for key in make().keys} for _ in range(2)]
        ways: Ways = {OURS: fused([make()]), STOCK: per_sample([make()])}
        contenders = {way: Contender(run, samples=samples) for way, run in ways.items()}
        table.rows += bench.compare_at_threads(contenders, 5, warm_up=1, step=name)
    return table


def mixing(bench: Bench) -> Table:
    table = Table(f"on a collated batch of volumes {_VOLUMES}, or of pictures {_PICTURES} with one-hot classes")

    def compare(step: str, batch: Any, ways: Ways) -> None:
        contenders = {way: Contender(run, lambda _: batch, device=bench.device, calls=8) for way, run in ways.items()}
        table.rows += bench.compare(contenders, 7, warm_up=1, step=step)

    ways: Ways = {OURS: fused(RandCutMix()), "MONAI's step, fused": fused(mt.CutMix(_VOLUMES[0]))}
    compare("cutmix, volumes", torch.rand(_VOLUMES, device=bench.device), ways | {STOCK: mt.CutMix(_VOLUMES[0])})
    if problem_with("torchvision"):
        return table
    from torchvision.transforms import v2

    classes = torch.eye(_CLASSES, device=bench.device)[torch.arange(_PICTURES[0]) % _CLASSES]
    batch = {"image": torch.rand(_PICTURES, device=bench.device), "label": classes}
    mixers = {"mixup": (RandMixUpd(KEYS), v2.MixUp), "cutmix": (RandCutMixd("image", label_keys="label"), v2.CutMix)}
    for step, (ours, kind) in mixers.items():
        compare(step, batch, {OURS: fused(ours), "torchvision": kind(num_classes=_CLASSES)})
    values: dict[str, Any] = {"erase": 0, "erase with noise": "random"}
    for step, value in values.items():
        erase = partial(_erase, v2.RandomErasing(1.0, value=value))
        ways = {"torchvision": partial(erase, False), "torchvision, each sample": partial(erase, True)}
        compare(step, batch, {OURS: fused(RandErased("image", 1.0, value=value)), **ways})
    table.notes.append("torchvision draws one weight, box and noise field for a batch, and we one for each sample.")
    return table


def _erase(step: Callable[[torch.Tensor], torch.Tensor], each: bool, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.stack([step(one) for one in batch["image"]]) if each else step(batch["image"])


def nnunet_steps(patch: Sequence[int]) -> list[Any]:
    """The chain of `examples/nnunet_recipe.py`, which explains it."""
    turn, zoom = {"rotate_range": (_ANGLE,) * 3}, {"scale_range": ((-0.3, 0.4),) * 3}
    warps = [mt.RandAffined(KEYS, patch, padding_mode="zeros", **_WARPS, **one) for one in (turn, zoom, turn | zoom)]
    pyramid = {f"label_{level}": [side >> level for side in patch] for level in range(1, _LEVELS)}
    return [
        mt.OneOf([mt.CenterSpatialCropd(KEYS, patch), *warps], weights=(0.64, 0.16, 0.16, 0.04)),
        mt.RandGaussianNoised("image", prob=0.1, std=0.1),
        mt.RandGaussianSmoothd("image", (0.5, 1.0), (0.5, 1.0), (0.5, 1.0), prob=0.1),
        mt.RandScaleIntensityd("image", 0.25, prob=0.15, channel_wise=True),
        mt.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        mt.RandSimulateLowResolutiond("image", prob=0.125, downsample_mode="nearest-exact", zoom_range=(0.5, 1.0)),
        mt.RandAdjustContrastd("image", prob=0.1, gamma=(0.7, 1.5), invert_image=True, retain_stats=True),
        mt.RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5), retain_stats=True),
        *flips(0.5),
        mt.CopyItemsd("label", times=len(pyramid), names=list(pyramid)),
        *(mt.Resized(name, size, mode="nearest-exact") for name, size in pyramid.items()),
        mt.CastToTyped(["label", *pyramid], torch.int16),
    ]


def nnunet(bench: Bench) -> Table:
    side, calls = (32, 2) if bench.small else (128, 20)
    patch, whole = (side,) * 3, plain(pair((round(side * _MARGIN),) * 3))
    samples = [{"image": whole["image"].clone(), "label": whole["label"].short()} for _ in range(2)]
    choice, *rare = nnunet_steps(patch)
    for step in rare:  # every step fires once, so that nothing is left to compile
        step.prob = 1.0
    for first in choice.transforms:
        fused([first, *rare])(samples)
    ways: Ways = {OURS: fused(nnunet_steps(patch)), STOCK: per_sample(nnunet_steps(patch))}
    if not problem_with("batchgeneratorsv2"):
        ways["batchgeneratorsv2"] = nnunet_chain(patch, _ANGLE, _LEVELS, "nearest")
        ways["batchgeneratorsv2, each class"] = nnunet_chain(patch, _ANGLE, _LEVELS, "bilinear")
    contenders = {way: Contender(run, samples=samples, calls=calls) for way, run in ways.items()}
    notes = [
        f"Steps rarely fire and the peer draws its own numbers, so a round is the mean of {calls} batches.",
        "We sample labels by nearest neighbour. nnU-Net has batchgeneratorsv2 interpolate each class.",
    ]
    rows = bench.compare_at_threads(contenders, 3, warm_up=1)  # at first the peer times its own ways of blurring
    return Table(f"nnU-Net's augmentation on the CPU, for two patches of {side}^3", rows, notes)
