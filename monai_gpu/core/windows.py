"""How much of its input a pass reads, so that no more than that is copied to a device."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from monai_gpu.core.ops import Filter, Padding, Taps, Warp
from monai_gpu.core.rows import Each, Shape, as_shapes, distinct, each, listed
from monai_gpu.core.stages import Pass
from monai_gpu.core.views import View, translation

_WORTH_TRIMMING = 1.5  # a warp's input over its output; below that, it reads nearly all of it anyway


def narrow(stage: Pass) -> View:
    """The box of the input that `stage` reads. The stage is changed to run on that box alone."""
    sampler = stage.sampler
    if isinstance(sampler, Warp) and not sampler.displacement:
        reads, writes = (list(map(math.prod, distinct(one.shape))) for one in (stage.window, sampler))
        if max(reads) > _WORTH_TRIMMING * min(writes) > 0:
            _trim_warp(stage, sampler)
    elif isinstance(sampler, Filter) and stage.crop:
        _trim_filter(stage, sampler, stage.crop)
    box, stage.window = stage.window.split()
    return box


def _trim_warp(stage: Pass, warp: Warp) -> None:
    sizes, origin = np.array(stage.window.shape), warp.matrix[..., :-1, -1]
    spans = warp.matrix[..., :-1, :-1] * (np.array(warp.shape)[..., None, :] - 1)
    low = np.floor(origin + np.minimum(spans, 0).sum(-1)) - 1
    high = np.ceil(origin + np.maximum(spans, 0).sum(-1)) + 2
    if warp.padding in (Padding.REFLECTION, Padding.MIRROR):
        reflects = (low < 0) | (high > sizes)
        low, high = np.where(reflects, 0, low), np.where(reflects, sizes, high)
    low = np.minimum(np.maximum(low, 0), sizes - 1) // 2 * 2  # an even start keeps the way that ties round
    high = np.minimum(np.maximum(high, low + 1), sizes)
    stage.sampler = warp._replace(matrix=translation(-low) @ warp.matrix)
    stage.window = stage.window.then(View.crop(low, as_shapes(high - low)))


def _trim_filter(stage: Pass, op: Filter, crop: View) -> None:
    count = stage.mask.bit_count()
    starts = Each(listed(as_shapes(crop.starts), count))
    rows = each(_trimmed_axes, op.taps, starts, crop.shape, stage.window.shape)
    taps, lows, sizes = zip(*rows, strict=True)
    stage.sampler, stage.crop = Filter(Each(taps), op.fill), None
    stage.window = stage.window.then(View.crop(lows, as_shapes(np.array(sizes))))


def _trimmed_axes(axes: tuple[Taps, ...], starts: Shape, shape: Shape, window: Shape) -> list[tuple]:
    """The taps of the outputs that a crop keeps, and the start and the size of what they read."""
    found = []
    for taps, start, length, size in zip(axes, starts, shape, window, strict=True):
        used = taps.pick(np.arange(start, start + length))
        live = used.count > 0
        low = min(max(int(used.first.min(where=live, initial=size)), 0), size - 1)
        high = min(max(int((used.first + used.count).max(where=live, initial=0)), low + 1), size)
        found.append((replace(used, first=np.where(live, used.first - low, 0)), low, high - low))
    return list(zip(*found, strict=True))
