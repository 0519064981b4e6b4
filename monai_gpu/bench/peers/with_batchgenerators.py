"""batchgeneratorsv2, nnU-Net's augmentation: one sample at a time, with one grid the size of the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from batchgeneratorsv2.transforms.intensity.brightness import (
    BrightnessAdditiveTransform,
    MultiplicativeBrightnessTransform,
)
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

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.outline import Chance, Outline, Sample, stack

STEPS = {"rotate", "zoom", "blur", "scale", "shift", "noise", "gamma", "flips"}
_NEVER = Chance(0, 1, 1)
_NAMES = {"image": "image", "label": "segmentation"}


def build(outline: Outline) -> Contender:
    rotate, zoom = outline.rotate or _NEVER, outline.zoom or _NEVER
    spatial = SpatialTransform(
        outline.size,
        patch_center_dist_from_border=0,
        random_crop=False,
        p_rotation=rotate.prob,
        rotation=rotate[1:],
        p_scaling=zoom.prob,
        scaling=zoom[1:],
        p_synchronize_scaling_across_axes=1,
        mode_seg="nearest",  # its default interpolates each class, which is slower
        border_mode_seg="border",
        padding_mode_image="border",
    )
    makers: list[tuple[Chance | None, Any]] = [
        (outline.blur, lambda ends: GaussianBlurTransform(ends, synchronize_channels=True)),
        (outline.scale, lambda ends: MultiplicativeBrightnessTransform(ends, synchronize_channels=True)),
        (outline.shift, lambda ends: BrightnessAdditiveTransform(0, ends[1] / 2)),
        (outline.noise, lambda ends: GaussianNoiseTransform(ends, synchronize_channels=True)),
        (outline.gamma, lambda ends: GammaTransform(ends, 0, True, p_per_channel=1, p_retain_stats=0)),
    ]
    intensity = [RandomTransform(make(chance[1:]), chance.prob) for chance, make in makers if chance]
    chain = ComposeTransforms([spatial, *intensity, MirrorTransform(outline.flips)])

    def augment(sample: Sample) -> Sample:
        result = chain(**{_NAMES[key]: item for key, item in sample.items()})
        return {key: result[_NAMES[key]] for key in sample}

    return Contender(lambda samples: stack([augment(sample) for sample in samples]))


def nnunet_chain(patch: Sequence[int], angle: float, levels: int, label_mode: str) -> Callable[[Any], Any]:
    """nnU-Net's own chain and arguments, less the mask and the -1 label, which ours has no use for."""
    turn = {"p_rotation": 0.2, "rotation": (-angle, angle)}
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
            DownsampleSegForDSTransform([0.5**level for level in range(levels)]),
        ]
    )

    def batch(samples: Sequence[Sample]) -> Any:
        results = [chain(image=sample["image"], segmentation=sample["label"]) for sample in samples]
        pyramid = zip(*(result["segmentation"] for result in results), strict=True)
        return torch.stack([result["image"] for result in results]), [torch.stack(level) for level in pyramid]

    return batch
