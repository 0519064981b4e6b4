"""Takes groups back through a chain as its `inverse` would take each sample, piling up ops."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
from monai import config
from monai.data import MetaTensor
from monai.transforms.croppad.dictionary import Cropd, Padd

from monai_gpu.core.rows import Each
from monai_gpu.lowering.records import Recorded, pop
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.chains import CONTAINERS, is_plain, leaves_of
from monai_gpu.tracing.draws import everyone
from monai_gpu.tracing.group import Group, evenly, in_order
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, find_inverse, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.devices import full_precision
from monai_gpu.utils.errors import add_context, name_step

_ERASED = (
    "ToTensord has erased the history of the steps before it. Put EnsureTyped in its place, or run both the chain "
    "and Invertd in a monai_gpu.Compose."
)


def undo(transform: Any, group: Group, call: Call, in_chain: bool = False) -> list[Group]:
    """`group` after `transform.inverse`, in the order of its rows. An error names a step that is `in_chain`."""
    if type(transform) in (mt.ApplyPending, mt.ApplyPendingd):
        return [group]
    if not is_plain(transform):
        return [done for part in evenly(lambda one: _undo_step(transform, one, call, in_chain), group) for done in part]
    steps = list(leaves_of(transform))
    if transform.lazy is True:
        warnings.warn("The chain is lazy, but its inverse undoes one step at a time.", stacklevel=1)
    if not any(isinstance(step, mt.InvertibleTransform) for step in steps):
        warnings.warn("inverse has been called on a chain that has no invertible transforms.", stacklevel=1)
    return _undo_all(steps, group, call, True)


def _undo_all(steps: Sequence[Any], group: Group, call: Call, in_chain: bool) -> list[Group]:
    groups = [group]
    for step in reversed(steps):
        if isinstance(step, mt.InvertibleTransform):
            groups = [done for one in groups for done in undo(step, one, call, in_chain)]
    return groups


def _undo_step(transform: Any, group: Group, call: Call, in_chain: bool) -> list[Group]:
    is_container = type(transform) in CONTAINERS
    if is_container and not transform.transforms:
        return [group]
    data = group.open().data
    trial = Group(group.paths, data.copy() if type(data) is dict else data)
    try:
        if not is_container:
            _lower(transform, trial, call)
            return [trial]
        choices = _pop_choices(transform, trial, call)
    except Decline as declined:
        reason = str(declined)
    else:
        return _undo_choices(transform, choices, trial, call)
    stock: Any = partial(_stock_inverse, transform, in_chain and not isinstance(transform, mt.Compose))
    stock.__name__ = f"the inverse of {name_step(transform)}"
    reason = f"{stock.__name__} is MONAI's own, as {reason}"
    try:
        return [call.fallbacks.part_of(call.transform, stock, group, reason)]
    except (RuntimeError, ValueError) as error:
        if any(volumes.arrays for volumes in group.volumes()):
            add_context(error, _ERASED)
        raise


def _lower(transform: Any, group: Group, call: Call) -> None:
    is_map = isinstance(transform, mt.MapTransform)
    if is_map != (type(group.data) is dict):
        raise Decline("it is for another kind of sample")
    if config.USE_META_DICT or not call.context.follows:
        raise Decline("MONAI's USE_META_DICT is set, or metadata is not tracked")
    keys = [key for key in transform.keys if key in group.data] if is_map else [None]
    if is_map and len(keys) < len(transform.keys) and not transform.allow_missing_keys:
        raise Decline("the sample lacks one of its keys")
    for key in keys:
        if (volumes := _own_copy(group, key)) is None:
            raise Decline("an image has no history")
        step, image = transform, call.image(0, key, volumes)
        while (function := find_inverse(step)) is inner_step:
            step = inner_step(step)
        for fired in Recorded(image, everyone(image.count), pop(step, image, call.context), call.context).fired():
            function(step, fired)


@undoes(Cropd, mt.SpatialCropd, Padd, mt.Flipd, mt.Rotate90d, mt.Resized, mt.Zoomd, mt.Rotated, mt.Affined, mt.Lambdad)
@undoes(mt.Orientationd, mt.Spacing, mt.Spacingd, mt.SpatialResampled, mt.ResampleToMatchd, mt.NormalizeIntensityd)
def inner_step(t: Any) -> Any:
    """The one invertible transform that `t` holds. For the classes above, that is undone in its place."""
    found = [one for one in vars(t).values() if isinstance(one, mt.InvertibleTransform)]
    if len(found) != 1:
        raise Decline("it holds other transforms in this version of MONAI")
    return found[0]


def _own_copy(group: Group, key: Hashable) -> Volumes | None:
    """Put a copy in the place of one key's volumes, and return it. None if they are no MetaTensors."""
    column = group.data[key] if type(group.data) is dict else group.data
    if type(column) is Each and any(isinstance(one, MetaTensor) for one in column):
        column = trace(column)
    if type(column) is not Volumes or not column.metadata:
        return None
    column = copy.deepcopy(column)
    group.data = group.data | {key: column} if type(group.data) is dict else column
    return column


def _pop_choices(chain: Any, group: Group, call: Call) -> list[tuple[int, ...]]:
    """The steps that a `OneOf`, `SomeOf` or `RandomOrder` ran on each row. Every MetaTensor has a record of that."""
    keys, found = list(group.data) if type(group.data) is dict else [None], None
    if any(chain.trace_key(key) in keys for key in keys):
        raise Decline("a history is kept under a key of its own")
    for volumes in filter(None, [_own_copy(group, key) for key in keys]):
        found = pop(chain, volumes, call.context)
    if found is None:
        raise Decline("no item has a history")
    extras = [record["extra_info"] for record in found]
    return [
        (int(one["index"]),) if type(chain) is mt.OneOf else tuple(map(int, one["applied_order"])) for one in extras
    ]


def _undo_choices(chain: Any, choices: list[tuple[int, ...]], group: Group, call: Call) -> list[Group]:
    done = []
    for choice in dict.fromkeys(choices):
        rows = np.array([row for row, one in enumerate(choices) if one == choice])
        part, steps = group if len(rows) == len(group) else group.for_rows(rows), chain.transforms
        done += _undo_all([steps[index] for index in choice], part, call, type(chain) is not mt.OneOf)
    return done if len(done) == 1 else in_order(done)


def _stock_inverse(transform: Any, in_chain: bool, data: Any) -> Any:
    """A step's own `inverse`, which raises what it would in MONAI's chain."""
    with full_precision() if type(transform).__module__.startswith("monai.") else nullcontext():
        return mt.apply_transform(transform.inverse, data, False, lazy=False) if in_chain else transform.inverse(data)
