"""The planner's rule for an argmax: it goes where it meets the fewest scores. Nothing here touches a voxel.

Crops, flips, pads and nearest neighbours give the same labels after it as before it, so it moves ahead of them. It
cannot pass an interpolation, so it takes that in, and the executor carries it out on a few classes at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from monai_gpu.core.ops import CHANNEL_SOFTMAX, Apply, Argmax, Cast, Filter, Op, Pointwise, Warp
from monai_gpu.core.rows import Each, Entry, each, first, rows_of, shared, take
from monai_gpu.core.stages import Contest, forms_along
from monai_gpu.core.tensors import count_voxels
from monai_gpu.core.views import View

_MOST_GROWTH = 2  # ops run on all classes together as long as they make the scores no larger than this


def place_argmaxes(entries: Sequence[Entry], count: int, mask: int) -> list[Entry]:
    """`entries` in which each `Argmax` of the rows of `mask` has become an `Apply` of a `Contest`."""
    placed: list[Entry] = []
    for entry in entries:
        if type(entry.op) is not Argmax:
            placed.append(entry)
        elif entry.mask & mask:
            before, after = _postpone_copies(_within(placed, entry.mask), count, entry.op.dtype)
            placed = [*_within(placed, ~entry.mask), *_take_in(before, entry, count, entry.mask & mask), *after]
    return placed


def _within(entries: list[Entry], mask: int) -> list[Entry]:
    return [Entry(one.op, one.mask & mask, one.places, one.steps) for one in entries if one.mask & mask]


def _copies(op: Op) -> bool:
    if type(op) is Apply:
        return op.resamples and not op.interpolates
    return type(op) is View or (isinstance(op, Warp | Filter) and not op.linear)


def _blends(op: Op) -> bool:
    return op.resamples and op.interpolates if type(op) is Apply else isinstance(op, Warp | Filter) and op.linear


def _is_softmax(op: Op) -> bool:
    return type(op) is Apply and op.function is CHANNEL_SOFTMAX


def _is_voxelwise(op: Op) -> bool:
    """Whether `op` makes a voxel's scores of those alone, and keeps them equal if they are."""
    if type(op) is Pointwise:
        alike = all(type(one) is float or (type(one) is np.ndarray and one[0].size == 1) for one in op[1:5])
        return alike and not op.follows_places
    return type(op) is Cast or (type(op) is Apply and op.activates)


def _run_start(entries: list[Entry], stop: int, *tests: Callable[[Op], bool]) -> int:
    """Where the entries before `stop` begin that each pass one of `tests`."""
    while any(test(entries[stop - 1].op) for test in tests):
        stop -= 1
    return stop


def _postpone_copies(entries: list[Entry], count: int, numbers: torch.dtype) -> tuple[list[Entry], list[Entry]]:
    """`entries` as those that come before the argmax, and those that can come after it, on its one channel."""
    sizes, _ = forms_along(entries, count)
    places = range(_run_start(entries, len(entries), _copies, _is_voxelwise), len(entries) + 1)
    cut = min(places, key=lambda place: count_voxels(count, (), sizes[place]))
    before, after = entries[:cut], []
    for entry in entries[cut:]:
        if _copies(entry.op):
            after += [Entry(op, entry.mask, entry.places, entry.steps) for op in _for_labels(entry.op, numbers)]
        elif type(entry.op) is Apply:
            shape = each(first(entry.op.full_shape)[:1].__add__, sizes[cut])
            before.append(Entry(entry.op._replace(full_shape=shape), entry.mask, None, entry.steps))
        else:
            before.append(entry)
    return before, after


def _for_labels(op: Op, numbers: torch.dtype) -> list[Op]:
    """What copies labels as `op` copies scores. Any padding has equal scores, and so the class 0."""
    if type(op) is Apply:
        return [op._replace(full_shape=each(lambda shape: (1, *shape[1:]), op.full_shape)), Cast(numbers)]
    return [replace(op, fill=0.0) if type(op) is Filter else op]


def _take_in(entries: list[Entry], argmax: Entry, count: int, mask: int) -> list[Entry]:
    """`entries` and then the argmax, which takes in the last interpolation and leaves out a softmax at the end."""
    sizes, dtypes = forms_along(entries, count)
    cut = stop = len(entries) - _is_softmax(entries[-1].op)
    start = _run_start(entries, stop, _copies, _blends, lambda op: _is_voxelwise(op) and not _is_softmax(op))
    if blends := [place for place in range(start, stop) if _blends(entries[place].op)]:
        most = _MOST_GROWTH * count_voxels(count, (), sizes[start])
        grown = (place for place in range(start, blends[-1]) if count_voxels(count, (), sizes[place + 1]) > most)
        cut = _run_start(entries, next(grown, blends[-1]), _copies)
    softmax, contests = entries[-1].mask if stop < len(entries) else 0, Each()
    for row in rows_of(mask).tolist():
        ops = [entry.at(row) for entry in entries[cut:stop] if entry.mask >> row & 1]
        contests.append(Contest(ops, take(sizes[-1], row), take(dtypes[-1], row), bool(softmax >> row & 1)))
    op = Apply(contests, shared(Each((1, *one.size) for one in contests)), argmax.op.dtype)
    steps = tuple(step for entry in (*entries[cut:], argmax) for step in entry.steps)
    return [*entries[:cut], Entry.on(op, mask, count, steps)]
