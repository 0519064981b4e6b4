"""OpenCV: rotation, zoom, crop and flips as one `warpAffine` for each plane, written straight into the batch."""

from __future__ import annotations

import math
import random
from typing import Any

import cv2
import numpy as np
import torch

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.outline import Outline, Sample, amount

STEPS = {"rotate", "zoom", "flips"}
_MODES = {"image": cv2.INTER_LINEAR, "label": cv2.INTER_NEAREST}


def build(outline: Outline) -> Contender:
    def run(samples: list[dict[str, np.ndarray]]) -> Sample:
        batch = {key: np.empty((len(samples), len(one), *outline.size), one.dtype) for key, one in samples[0].items()}
        for index, sample in enumerate(samples):
            matrix = _draw(outline, sample["image"].shape[1:])
            for key, planes in sample.items():
                flags = _MODES[key] | cv2.WARP_INVERSE_MAP
                for plane, target in zip(planes, batch[key][index], strict=True):
                    cv2.warpAffine(plane, matrix, outline.size[::-1], target, flags, cv2.BORDER_REPLICATE)
        return {key: torch.from_numpy(item) for key, item in batch.items()}

    return Contender(run, lambda samples: [{key: item.numpy() for key, item in one.items()} for one in samples])


def _draw(outline: Outline, size: tuple[int, ...]) -> Any:
    """The matrix from the result's (x, y) to the input's."""
    angle, zoom = amount(outline.rotate) or 0.0, amount(outline.zoom) or 1.0
    cos, sin = math.cos(angle) / zoom, math.sin(angle) / zoom
    x, y = (-1 if axis in outline.flips and random.random() < outline.flip_prob else 1 for axis in (1, 0))
    (from_y, from_x), (to_y, to_x) = (((side - 1) / 2 for side in sides) for sides in (size, outline.size))
    rows = [(cos * x, -sin * y, from_x), (sin * x, cos * y, from_y)]
    return np.array([(a, b, middle - a * to_x - b * to_y) for a, b, middle in rows])
