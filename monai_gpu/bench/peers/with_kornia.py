"""kornia: whole stacked batches. The label is replayed with the image's parameters, in nearest mode."""

from __future__ import annotations

import math
from typing import Any

import kornia.augmentation as ka
import torch
from kornia.constants import Resample

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.outline import Outline, Sample, centre, stack

STEPS = {"rotate", "zoom", "flips"}


def build(outline: Outline) -> Contender:
    planar = len(outline.size) == 2
    affine: Any = ka.RandomAffine if planar else ka.RandomAffine3D
    warps = []
    if rotate := outline.rotate:
        warps.append(affine((math.degrees(rotate.low), math.degrees(rotate.high)), p=rotate.prob))
    if zoom := outline.zoom:
        warps.append(affine(0.0, scale=zoom[1:], p=zoom.prob))
    kinds: list[Any] = [ka.RandomVerticalFlip, ka.RandomHorizontalFlip]
    if not planar:
        kinds = [ka.RandomDepthicalFlip3D, ka.RandomVerticalFlip3D, ka.RandomHorizontalFlip3D]
    flips = [kinds[axis](p=outline.flip_prob) for axis in outline.flips]

    def apply(steps: list[Any], batch: Sample, **label_flags: Any) -> Sample:
        for step in steps:
            params = step.forward_parameters(batch["image"].shape)
            batch = {key: step(item, params, **(label_flags if key == "label" else {})) for key, item in batch.items()}
        return batch

    def run(batch: Sample) -> Sample:
        batch = apply(warps, {key: item.float() for key, item in batch.items()}, resample=Resample.NEAREST)
        batch = apply(flips, {key: centre(item, outline.size) for key, item in batch.items()})
        return {key: item.to(torch.uint8) if key == "label" else item for key, item in batch.items()}

    return Contender(run, stack)
