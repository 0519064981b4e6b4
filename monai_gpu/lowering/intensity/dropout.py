"""Filling or shuffling boxes, or filling everything but boxes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Apply, Code, Dense, Field, Measured, Operand, Pointwise, Region, Statistic
from monai_gpu.core.rows import Each, Shape, Subset, as_array, each
from monai_gpu.core.views import contiguous_strides
from monai_gpu.lowering.croppad.crops import random_starts
from monai_gpu.lowering.intensity.scaling import as_value_of
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.utils.caching import array_cache

Box = tuple[list[int], list[int]]


def _draw_holes(t: mt.RandCoarseTransform, size: Shape) -> list[Box]:
    """The holes of `t.randomize`, which takes longer over each than the kernel does."""
    draw, least, boxes = t.R.randint, fit(t.spatial_size, size), []
    for _ in range(t.holes if t.max_holes is None else draw(t.holes, t.max_holes + 1)):
        if t.max_spatial_size is not None:  # as in MONAI, each hole's size is the minimum for the next hole
            least = tuple([draw(low, high + 1) for low, high in zip(least, fit(t.max_spatial_size, size), strict=True)])
        shape = tuple(map(min, least, size))
        starts = random_starts(t.R, shape, size)
        boxes.append((starts, list(map(operator.add, starts, shape))))
    t.hole_coords = [(slice(None), *map(slice, *box)) for box in boxes]
    return boxes


def _fire(t: Any, inner: Any, images: list[Volumes], for_key: Callable[..., Any] | None) -> tuple[Subset, Each]:
    """The rows that fire, each with its holes and then with what is drawn `for_key` of each of `images`."""
    if any(image.size != images[0].size for image in images):
        raise Decline("its keys differ in shape")

    def draw(size: Shape) -> tuple[Any, ...] | None:
        if not draws.open_gate(inner):
            return None
        holes = _draw_holes(inner, size)
        return holes, *[for_key(inner, holes, image.channels + size) for image in images if for_key]

    return draws.fire_each(t, inner, images[0].count, draw, images[0].size)


def _draw_fill(t: mt.RandCoarseDropout, holes: list[Box], shape: Shape) -> Dense:
    """MONAI's own numbers, drawn on the host: the holes of later samples come from the same generator."""
    boxes = [map(operator.sub, highs, lows) for lows, highs in holes] if t.dropout_holes else [shape[1:]]
    numbers = t.R.random_sample(shape[0] * sum(map(math.prod, boxes))).astype(np.float32)
    return Dense(numbers.shape, torch.from_numpy(numbers))


def _fill_at_random(t: mt.RandCoarseDropout, image: Volumes, holes: Region, numbers: Each) -> None:
    low: Operand
    span: Operand
    if isinstance(t.fill_value, Sequence):
        low, span = float(t.fill_value[0]), float(t.fill_value[1] - t.fill_value[0])
    else:
        measure = image.measure()
        low, span = Measured(measure, Statistic.MIN), Measured(measure, Statistic.RANGE)
    if holes.outside:
        field = Field(numbers, 0, as_array(each(contiguous_strides, image.shape)))
        image.compute(Pointwise(Code.MIX, b=span, d=low, field=field, region=holes))
        return
    # Each hole has numbers of its own, which follow those of the hole before.
    lows, highs = holes.boxes.transpose(2, 1, 0, 3)
    strides = np.concatenate([highs - lows, np.ones_like(lows[..., :1])], -1)[..., ::-1].cumprod(-1)[..., ::-1]
    counts = strides[..., 0] * image.channels[0]
    offsets = counts.cumsum(0) - counts - (lows * strides[..., 1:]).sum(-1)
    for hole, (offset, own) in enumerate(zip(offsets, strides, strict=True)):
        region = Region(holes.boxes[:, hole : hole + 1])
        image.compute(Pointwise(Code.MIX, b=span, d=low, field=Field(numbers, offset, own), region=region))


@lowers(mt.RandCoarseDropout, mt.RandCoarseDropoutd, needs="_do_transform")
def rand_coarse_dropout(t: Any, call: Call) -> None:
    inner, images = getattr(t, "dropper", t), call.images()
    fill = inner.fill_value
    if fill is not None and not all(isinstance(one, Real) for one in (fill if type(fill) in (tuple, list) else [fill])):
        raise Decline("its fill_value is neither a number nor a range")
    for image in images if isinstance(fill, Real) else ():
        as_value_of(image.dtype, fill)
    fired, drawn = _fire(t, inner, images, None if isinstance(fill, Real) else _draw_fill)
    if not fired:
        return
    boxes = np.zeros((len(drawn), max(len(holes) for holes, *_ in drawn), 2, images[0].rank), np.int64)
    for row, (holes, *_) in zip(boxes, drawn, strict=True):
        row[: len(holes)] = holes
    region = Region(boxes, outside=not inner.dropout_holes)
    for place, image in enumerate(only(images, fired)):
        own = image.make_exact()
        if isinstance(fill, Real):
            image.compute(Pointwise(Code.MIX, d=float(fill), region=region))
        else:
            _fill_at_random(inner, image, region, Each(numbers[place] for _, *numbers in drawn))
        image.cast(own)


@array_cache(256)
def _places(box: Shape, shape: Shape) -> np.ndarray:
    """The flat indices in `shape` of a `box` at its first corner, with a line for each channel."""
    return np.tensordot(contiguous_strides(shape), np.indices((shape[0], *box)), 1).reshape(shape[0], -1)


def _draw_shuffle(t: mt.RandCoarseShuffle, holes: list[Box], shape: Shape) -> np.ndarray:
    """The flat indices of the holes' voxels, and of those that take their places. Holes may overlap."""
    strides, origins = contiguous_strides(shape)[1:], np.empty(math.prod(shape), np.int64)
    places = [
        _places(tuple(map(operator.sub, highs, lows)), shape) + sum(map(operator.mul, lows, strides))
        for lows, highs in holes
    ]
    targets = np.concatenate(places, None)
    origins[targets] = targets
    for hole in places:
        channels = origins[hole]
        for channel in channels:
            t.R.shuffle(channel)
        origins[hole] = channels
    return np.stack([targets, origins[targets]])


def _shuffle(images: torch.Tensor, moves: torch.Tensor) -> torch.Tensor:
    flat = images.detach().flatten(1)
    return flat.scatter_(1, moves[:, 0], flat.gather(1, moves[:, 1])).view(images.shape)


@lowers(mt.RandCoarseShuffle, mt.RandCoarseShuffled, needs="_do_transform")
def rand_coarse_shuffle(t: Any, call: Call) -> None:
    inner, images = getattr(t, "shuffle", t), call.images()
    if not all(image.dtype.is_signed or image.dtype.itemsize == 1 for image in images):
        raise Decline("torch cannot gather the dtype of an image")
    fired, drawn = _fire(t, inner, images, _draw_shuffle)
    for place, image in enumerate(only(images, fired)):
        rows = [keys[place] for _, *keys in drawn]
        moves = np.empty((len(rows), 2, max(row.shape[1] for row in rows)), np.int64)
        for line, row in zip(moves, rows, strict=True):  # a row with fewer repeats its first
            line[:, : row.shape[1]], line[:, row.shape[1] :] = row, row[:, :1]
        image.apply(Apply(_shuffle, image.shape, image.dtype, operands=(moves,)))
