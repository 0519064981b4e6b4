"""nnU-Net's training augmentation on the CPU: fused stock steps against batchgeneratorsv2 and against stock MONAI.

Every side turns the same oversized patches into a collated batch of images and a pyramid of labels.
They draw other numbers, so the figures are means over many batches.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import list_data_collate

from monai_gpu.bench.outline import Contender
from monai_gpu.bench.timing import CPU, Entry, take_turns
from monai_gpu.engine.compose import BatchCompose

KEYS = ("image", "label")
LEVELS = 5  # of the label pyramid, the full size included
_ANGLE = math.radians(30)
_MARGIN = 205 / 128  # nnU-Net cuts 205 voxels a side for a patch of 128, so that a turn or a zoom stays inside
_WARM_UP = 15  # batches, in which the peer times its own ways of blurring

Batcher = Callable[[Sequence[dict[str, torch.Tensor]]], Any]


def steps(patch: Sequence[int]) -> list[Any]:
    """The chain of `examples/nnunet_recipe.py`, which explains it."""
    turn, zoom = {"rotate_range": (_ANGLE,) * 3}, {"scale_range": ((-0.3, 0.4),) * 3}
    warps = [
        mt.RandAffined(KEYS, patch, prob=1.0, mode=("bilinear", "nearest"), padding_mode="zeros", **ranges)
        for ranges in (turn, zoom, turn | zoom)
    ]
    pyramid = {f"label_{level}": [side >> level for side in patch] for level in range(1, LEVELS)}
    return [
        mt.OneOf([mt.CenterSpatialCropd(KEYS, patch), *warps], weights=(0.64, 0.16, 0.16, 0.04)),
        mt.RandGaussianNoised("image", prob=0.1, std=0.1),
        mt.RandGaussianSmoothd("image", (0.5, 1.0), (0.5, 1.0), (0.5, 1.0), prob=0.1),
        mt.RandScaleIntensityd("image", 0.25, prob=0.15, channel_wise=True),
        mt.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        mt.RandSimulateLowResolutiond("image", prob=0.125, downsample_mode="nearest-exact", zoom_range=(0.5, 1.0)),
        mt.RandAdjustContrastd("image", prob=0.1, gamma=(0.7, 1.5), invert_image=True, retain_stats=True),
        mt.RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5), retain_stats=True),
        *(mt.RandFlipd(KEYS, prob=0.5, spatial_axis=axis) for axis in range(3)),
        mt.CopyItemsd("label", times=len(pyramid), names=list(pyramid)),
        *(mt.Resized(name, size, mode="nearest-exact") for name, size in pyramid.items()),
        mt.CastToTyped(["label", *pyramid], torch.int16),
    ]


def _peer(patch: Sequence[int], label_mode: str) -> Batcher:
    """nnU-Net's own chain and arguments, less the mask and the -1 label, which `steps` has no use for."""
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    turn = {"p_rotation": 0.2, "rotation": (-_ANGLE, _ANGLE)}
    zoom = {"p_scaling": 0.2, "scaling": (0.7, 1.4), "p_synchronize_scaling_across_axes": 1}
    factor, gamma = BGContrast((0.75, 1.25)), BGContrast((0.7, 1.5))
    chain = ComposeTransforms(
        [
            SpatialTransform(patch, 0, random_crop=False, mode_seg=label_mode, **turn, **zoom),
            RandomTransform(GaussianNoiseTransform((0, 0.1), synchronize_channels=True), 0.1),
            RandomTransform(GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5, benchmark=True), 0.2),
            RandomTransform(MultiplicativeBrightnessTransform(factor, False), 0.15),
            RandomTransform(ContrastTransform(factor, True, False), 0.15),
            RandomTransform(SimulateLowResolutionTransform((0.5, 1), False, True, None, p_per_channel=0.5), 0.25),
            RandomTransform(GammaTransform(gamma, 1, False, 1, 1), 0.1),
            RandomTransform(GammaTransform(gamma, 0, False, 1, 1), 0.3),
            MirrorTransform((0, 1, 2)),
            DownsampleSegForDSTransform([0.5**level for level in range(LEVELS)]),
        ]
    )

    def batch(samples: Sequence[dict[str, torch.Tensor]]) -> Any:
        results = [chain(image=sample["image"], segmentation=sample["label"]) for sample in samples]
        levels = zip(*(result["segmentation"] for result in results), strict=True)
        return torch.stack([result["image"] for result in results]), [torch.stack(level) for level in levels]

    return batch


def _samples(side: int, count: int) -> list[dict[str, torch.Tensor]]:
    """Noise, and a label of four classes in blocks."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(0, 4, (count, 1, 8, 8, 8), generator=generator).float()
    labels = torch.nn.functional.interpolate(blocks, (side,) * 3).to(torch.int16)
    return [{"image": torch.randn(label.shape, generator=generator), "label": label} for label in labels]


def nnunet(size: int = 128, batch_size: int = 2, batches: int = 60, with_monai: bool = True) -> dict[str, float]:
    """Mean milliseconds per batch of one-channel patches of `size` cubed, on torch's threads.

    ``speedup`` is over batchgeneratorsv2 sampling labels by nearest neighbour, as we do. nnU-Net has it interpolate
    each class, which is slower: that is ``per_class_speedup``. Both are missing if that package is.
    """
    patch = (size,) * 3
    stock = mt.Compose(steps(patch)).set_random_state(0)
    sides: dict[str, Batcher] = {"ours": BatchCompose(steps(patch), strict=True).set_random_state(0)}
    if with_monai:
        sides["monai"] = lambda samples: list_data_collate([stock(sample) for sample in samples])
    if find_spec("batchgeneratorsv2"):
        sides |= {"peer": _peer(patch, "nearest"), "per_class": _peer(patch, "bilinear")}
    samples = _samples(round(size * _MARGIN), batch_size)
    eager = steps(patch)  # every step fires, so that nothing is left to compile
    for step in eager[1:]:
        step.prob = 1.0
    for first in eager[0].transforms:
        BatchCompose([first, *eager[1:]])(samples)

    def timer(side: Batcher, seeds: Iterator[int]) -> float:
        # The peer draws from the global generators. Its two variants see the same numbers.
        torch.manual_seed(seed := next(seeds))
        np.random.seed(seed)  # noqa: NPY002
        return Entry(Contender(side), samples, CPU).milliseconds()

    timers = {name: partial(timer, side, itertools.count()) for name, side in sides.items()}
    figures = {f"{name}_ms": statistics.mean(times) for name, times in take_turns(timers, batches, _WARM_UP).items()}
    names = {"peer_ms": "speedup", "per_class_ms": "per_class_speedup", "monai_ms": "monai_speedup"}
    return figures | {names[name]: figures[name] / figures["ours_ms"] for name in names if name in figures}
