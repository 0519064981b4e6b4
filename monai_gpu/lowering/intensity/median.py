"""Median filters. Small windows go through a sorting network, in which neighbours share their sorted lines."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple_rep

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import Shape
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, lowers

_LARGEST_NETWORK = 49  # voxels in a window
_CPU_VALUES, _DEVICE_VALUES = 1 << 20, 1 << 27  # in all windows of one part: about a cache, and half a gigabyte
Sorted = list[torch.Tensor]  # ascending at each voxel


def _merge(one: Sorted, other: Sorted) -> Sorted:
    """Batcher's odd-even merge."""
    if not (one and other):
        return one or other
    if len(one) == len(other) == 1:
        return [torch.minimum(*one, *other), torch.maximum(*one, *other)]
    even, odd = _merge(one[::2], other[::2]), _merge(one[1::2], other[1::2])
    pairs = [value for low, high in zip(odd, even[1:], strict=False) for value in _merge([low], [high])]
    return [even[0], *pairs, *odd[len(even) - 1 :], *even[len(odd) + 1 :]]


def _by_network(flat: torch.Tensor, window: Shape, strides: Shape, count: int) -> torch.Tensor:
    """The medians of the windows that start at the first `count` places of `flat`."""
    ranks = [flat]
    rest: Sorted = []  # the last of the lines that meet along an axis
    for axis, (width, stride) in enumerate(zip(window, strides, strict=True)):
        ranks = _merge(ranks, rest)
        length = count + _reach(window[axis + 1 :], strides[axis + 1 :])
        *lines, rest = ([one[step * stride :][:length] for one in ranks] for step in range(width))
        ranks = reduce(_merge, lines)
    # The last merge need only give its middle.
    middle = math.prod(window) // 2
    bounds = map(torch.maximum, rest, ranks[middle - 1 :: -1])
    return reduce(torch.minimum, bounds, ranks[middle])


def _reach(window: Shape, strides: Shape) -> int:
    return sum((width - 1) * stride for width, stride in zip(window, strides, strict=True))


def _by_selection(flat: torch.Tensor, window: Shape, strides: Shape, count: int) -> torch.Tensor:
    windows = flat.as_strided((count, *window), (1, *strides)).flatten(1)
    if flat.is_cuda and torch.are_deterministic_algorithms_enabled():  # torch then refuses `median`
        ranked = windows.sort(1).values
        return ranked[:, ranked.shape[1] // 2].masked_fill(ranked[:, -1].isnan(), math.nan)
    return windows.median(1).values


def _median(radii: Shape, images: torch.Tensor) -> torch.Tensor:
    """The padded images are one flat array, in which a step along any axis is an offset."""
    padded = torch.nn.functional.pad(images, [radius for radius in radii[::-1] for _ in range(2)], "replicate")
    padded = padded.contiguous()
    # A window is one voxel wide along the axes that are left out.
    axes = [(2 * radius + 1, stride) for radius, stride in zip(radii, padded.stride()[2:], strict=True) if radius]
    window, strides = zip(*axes, strict=True)
    flat, result, voxels = padded.view(-1), torch.empty_like(padded), math.prod(window)
    select = _by_network if voxels <= _LARGEST_NETWORK else _by_selection
    total, step = len(flat) - _reach(window, strides), (_CPU_VALUES if images.is_cpu else _DEVICE_VALUES) // voxels + 1
    for start in range(0, total, step):
        count = min(step, total - start)
        result.view(-1)[start : start + count] = select(flat[start:], window, strides, count)
    return result[tuple(map(slice, images.shape))]


@lowers(mt.MedianSmooth, mt.MedianSmoothd)
def median_smooth(t: Any, call: Call) -> None:
    for image in on_copies(call, call.images()):
        radii = ensure_tuple_rep(getattr(t, "converter", t).radius, image.rank)
        if not all(isinstance(radius, int | np.integer) and radius >= 0 for radius in radii):
            raise Decline("a radius is no whole number from 0 on")
        image.cast(torch.float32)
        if any(radii):
            image.apply(Apply(partial(_median, tuple(map(int, radii))), image.shape, image.dtype, operands=()))
