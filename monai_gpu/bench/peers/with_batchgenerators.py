"""batchgeneratorsv2, nnU-Net's augmentation: one sample at a time, with one grid the size of the result."""

from __future__ import annotations

from typing import Any

from batchgeneratorsv2.transforms.intensity.brightness import (
    BrightnessAdditiveTransform,
    MultiplicativeBrightnessTransform,
)
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform

from monai_gpu.bench.outline import Chance, Contender, Outline, Sample
from monai_gpu.bench.peers.common import stack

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
