"""Puts an argmax among the ops that wait for an image, where it meets the fewest scores.

Crops, flips, pads and nearest neighbours give the same labels after it as before it, so it moves ahead of them. It
cannot pass an interpolation, so it takes that in, and carries it out on a few classes or rows at a time.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import argmax as running
from monai_gpu.core.merging import size_after
from monai_gpu.core.ops import Apply, Cast, Filter, Pointwise, Warp
from monai_gpu.core.rows import Each, Entry, each, listed
from monai_gpu.core.tensors import count_voxels
from monai_gpu.core.views import View
from monai_gpu.lowering.post.activations import CHANNEL_SOFTMAX, ELEMENTWISE
from monai_gpu.tracing.volumes import Volumes

_MOST_GROWTH = 2  # ops run on all classes together as long as they make the scores no larger than this


def _copies(op: Any) -> bool:
    if type(op) is Apply:
        return op.resamples and not op.interpolates
    return type(op) is View or (type(op) in (Warp, Filter) and not op.linear)


def _blends(op: Any) -> bool:
    return op.resamples and op.interpolates if type(op) is Apply else type(op) in (Warp, Filter) and op.linear


def _is_softmax(op: Any) -> bool:
    return type(op) is Apply and op.function is CHANNEL_SOFTMAX


def _is_voxelwise(op: Any) -> bool:
    """Whether `op` makes a voxel's scores of those alone, and keeps them equal if they are."""
    if type(op) is Pointwise:
        alike = all(type(one) is float or (type(one) is np.ndarray and one[0].size == 1) for one in op[1:5])
        return alike and not (op.stream or op.field or op.region)
    return type(op) is Cast or _is_softmax(op) or (type(op) is Apply and op.function in ELEMENTWISE)


def _sizes(entries: list[Entry], count: int) -> list[Any]:
    """The spatial shape before each of `entries`, and after the last."""
    sizes: list[Any] = [None]
    for entry in entries:
        sizes.append(size_after(entry, sizes[-1], count))
    return sizes


def _run_start(entries: list[Entry], stop: int, *tests: Any) -> int:
    """Where the entries before `stop` begin that each pass one of `tests`."""
    while any(test(entries[stop - 1].op) for test in tests):
        stop -= 1
    return stop


def _again(entry: Entry, op: Any) -> Entry:
    """An entry that sorts after all that were made so far."""
    return Entry(op, entry.mask, entry.places, entry.steps)


def _for_labels(op: Any) -> Any:
    """A copying op for the one channel of an argmax. Any padding has equal scores, and so the class 0."""
    if type(op) is Apply:
        return op._replace(full_shape=each(lambda shape: (1, *shape[1:]), op.full_shape))
    return replace(op, fill=0.0) if type(op) is Filter else op


def _postpone_copies(image: Volumes) -> tuple[list[Entry], list[Entry]]:
    """The image's ops as those that come before the argmax, and those that can come after it."""
    entries, sizes = image.ops, _sizes(image.ops, image.count)
    places = range(_run_start(entries, len(entries), _copies, _is_voxelwise), len(entries) + 1)
    cut = min(places, key=lambda place: count_voxels(image.count, (), sizes[place]))
    before, after = entries[:cut], []
    for entry in entries[cut:]:
        if _copies(entry.op):
            after.append(entry)
        elif type(entry.op) is Apply:
            shape = each(image.channels.__add__, sizes[cut])
            before.append(Entry(entry.op._replace(full_shape=shape), entry.mask, None, entry.steps))
        else:
            before.append(_again(entry, entry.op))
    return before, after


def _split_at_growth(image: Volumes, entries: list[Entry]) -> tuple[list[Entry], list[Entry], int]:
    """The ops that run on all classes, those that the argmax takes in, and the rows whose last softmax it drops."""
    last, softmax = entries[-1], 0
    stop = len(entries) - _is_softmax(last.op)
    start = _run_start(entries, stop, _copies, _blends, lambda op: _is_voxelwise(op) and not _is_softmax(op))
    blends = [place for place in range(start, stop) if _blends(entries[place].op)]
    voxels = [size and count_voxels(image.count, image.channels, size) for size in _sizes(entries, image.count)]
    if stop < len(entries):
        softmax = last.mask
    if not blends:
        return entries[:stop], [], softmax
    grown = (place for place in range(start, blends[-1]) if voxels[place + 1] > _MOST_GROWTH * voxels[start])
    cut = _run_start(entries, next(grown, blends[-1]), _copies)
    return entries[:cut], entries[cut:stop], softmax


def argmax(image: Volumes, backend: str | None) -> None:
    """Replace the channels of a 2D or 3D image by one with the number of the highest."""
    count, final, numbers = image.count, image.size, running.class_dtype(math.prod(image.channels))
    before, after = (image.ops, []) if image.lazy else _postpone_copies(image)
    size = image.size if image.lazy else _sizes(before, count)[-1]
    outside, inside, softmax = (before, [], 0) if image.lazy else _split_at_growth(image, before)
    functions = Each(
        partial(
            running.argmax,
            ops=[entry.at(row) for entry in inside if entry.mask >> row & 1],
            size=own,
            dtype=image.dtype,
            softmax=bool(softmax >> row & 1),
            backend=backend,
        )
        for row, own in enumerate(listed(size, count))
    )
    steps = tuple(step for entry in before[len(outside) :] for step in entry.steps)
    image.ops[:] = outside
    resized_by = image.resized_by
    image.apply(Apply(functions, each((1,).__add__, size), numbers))
    image.ops[-1].steps = steps + image.ops[-1].steps
    if any(type(entry.op) is Apply for entry in after):
        image.cast(torch.float32)  # which that gives
    image.ops += [_again(entry, _for_labels(entry.op)) for entry in after]
    image.size, image.resized_by = final, resized_by
