"""torchvision's v2 transforms: one sample at a time, since a batch would get one draw for all of its images."""

from __future__ import annotations

import math

from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.outline import Outline, Sample, stack

STEPS = {"rotate", "zoom", "flips"}


def build(outline: Outline) -> Contender:
    steps, linear = [], InterpolationMode.BILINEAR
    if rotate := outline.rotate:
        degrees = math.degrees(rotate.low), math.degrees(rotate.high)
        steps.append(v2.RandomApply([v2.RandomRotation(degrees, linear)], rotate.prob))
    if zoom := outline.zoom:
        steps.append(v2.RandomApply([v2.RandomAffine(0, scale=zoom[1:], interpolation=linear)], zoom.prob))
    flips = [(v2.RandomVerticalFlip, v2.RandomHorizontalFlip)[axis](outline.flip_prob) for axis in outline.flips]
    chain = v2.Compose([*steps, v2.CenterCrop(outline.size), *flips])

    def prepare(samples: list[Sample]) -> list[Sample]:
        return [
            {key: tv_tensors.Mask(item) if key == "label" else item for key, item in one.items()} for one in samples
        ]

    return Contender(lambda samples: stack([chain(sample) for sample in samples]), prepare)
