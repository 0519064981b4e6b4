"""Filling boxes, or everything but boxes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import (
    Code,
    Dense,
    Field,
    Measured,
    Operand,
    Pointwise,
    Region,
    Shape,
    Statistic,
    contiguous_strides,
)
from monai_gpu.core.planner import is_lossless
from monai_gpu.lowering.croppad.crops import random_box
from monai_gpu.lowering.intensity.scaling import fires
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.context import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volume import Volume


def _draw_holes(t: mt.RandCoarseDropout, size: Shape) -> Region:
    """The holes of `t.randomize`, which takes longer over each than the kernel does."""
    draw, least, boxes = t.R.randint, fit(t.spatial_size, size), []
    for _ in range(t.holes if t.max_holes is None else draw(t.holes, t.max_holes + 1)):
        if t.max_spatial_size is not None:  # as in MONAI, each hole's size is the least of the next
            least = tuple([draw(low, high + 1) for low, high in zip(least, fit(t.max_spatial_size, size), strict=True)])
        box = random_box(t.R, least, size)
        boxes.append((box.starts, tuple(map(operator.add, box.starts, box.shape))))
    t.hole_coords = [(slice(None), *map(slice, *box)) for box in boxes]
    return Region(tuple(boxes), outside=not t.dropout_holes)


def _random_fills(t: mt.RandCoarseDropout, image: Volume, holes: Region) -> list[Pointwise]:
    """MONAI's own numbers, drawn on the host: the holes of later samples come from the same generator."""
    low: Operand
    span: Operand
    if isinstance(t.fill_value, Sequence):
        low, span = float(t.fill_value[0]), float(t.fill_value[1] - t.fill_value[0])
    else:
        measure = image.measure()
        low, span = Measured(measure, Statistic.MIN), Measured(measure, Statistic.RANGE)
    if holes.outside:
        parts = [(holes, (0,) * len(image.size), image.shape)]
    else:
        parts = [
            (Region(((lows, highs),)), lows, (image.shape[0], *np.subtract(highs, lows).tolist()))
            for lows, highs in holes.boxes
        ]
    numbers = t.R.random_sample(sum(math.prod(shape) for _, _, shape in parts)).astype(np.float32)
    dense, start, fills = Dense(numbers.shape, torch.from_numpy(numbers)), 0, []
    for region, corner, shape in parts:
        strides = contiguous_strides(shape)
        first = start - sum(index * stride for index, stride in zip(corner, strides[1:], strict=True))
        fills.append(Pointwise(Code.MIX, b=span, d=low, field=Field(dense, first, strides), region=region))
        start += math.prod(shape)
    return fills


@lowers(mt.RandCoarseDropout, mt.RandCoarseDropoutd, needs="_do_transform")
def rand_coarse_dropout(t: Any, call: Call) -> None:
    inner, images = getattr(t, "dropper", t), call.images()
    fill = inner.fill_value
    if any(image.size != images[0].size for image in images):
        raise Decline("its keys differ in shape")
    if fill is not None and not all(isinstance(one, Real) for one in (fill if type(fill) in (tuple, list) else [fill])):
        raise Decline("its fill_value is neither a number nor a range")
    for image in images:
        if isinstance(fill, Real) and not image.dtype.is_floating_point and image.dtype is not torch.bool:
            bounds = torch.iinfo(image.dtype)
            if not bounds.min <= float(fill) <= bounds.max:
                raise Decline(f"its fill_value does not fit {image.dtype}")
    if not fires(t, inner, images, lambda: mt.RandomizableTransform.randomize(inner, None)):
        return
    holes = _draw_holes(inner, images[0].size)
    for image in images:
        own = image.dtype
        if not is_lossless(own, torch.float32):
            image.cast(torch.float64)  # so that the voxels that stay are not rounded
        if isinstance(fill, Real):
            image.compute(Pointwise(Code.MIX, d=float(fill), region=holes))
        else:
            image.compute(*_random_fills(inner, image, holes))
        image.cast(own)
