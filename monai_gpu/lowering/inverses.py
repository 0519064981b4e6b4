"""Undoes a chain from its history records, as its `inverse` would. Each step's own part stands beside its lowering."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai import config
from monai.data import MetaTensor
from monai.transforms.croppad.dictionary import Cropd, Padd
from monai.utils import TraceKeys

from monai_gpu.core.ops import Measure
from monai_gpu.core.rows import Each, Subset, each, listed, take
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.chains import CONTAINERS, is_plain, leaves_of
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.draws import everyone
from monai_gpu.tracing.group import Group, evenly, in_order
from monai_gpu.tracing.history import Record
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, find_inverse, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import written_histories
from monai_gpu.utils.devices import full_precision
from monai_gpu.utils.errors import add_context, name_step

_ERASED = (
    "ToTensord has erased the history of the steps before it. Put EnsureTyped in its place, or run both the chain "
    "and Invertd in a monai_gpu.Compose."
)


class Recorded(NamedTuple):
    """Some rows of an image, each with the record of the step that is being undone."""

    whole: Volumes
    rows: Subset
    records: Each
    context: Context

    @property
    def image(self) -> Volumes:
        """The rows as they are now."""
        return self.whole.only(self.rows)

    def extra(self, name: str) -> Each:
        if not all(name in record.get("extra_info", ()) for record in self.records):
            raise Decline(f"its record lacks {name!r}")
        return Each(record["extra_info"][name] for record in self.records)

    def arrays(self, name: str) -> Each:
        return Each(one.numpy(force=True) if type(one) is torch.Tensor else np.asarray(one) for one in self.extra(name))

    def sizes(self) -> Each:
        """What the step met."""
        sizes = Each(tuple(map(int, record["orig_size"])) for record in self.records)
        if any(len(size) != self.whole.rank or min(size) < 1 for size in sizes):
            raise Decline("its record is of an image with other axes")
        return sizes

    def where(self, flags: Iterable[Any]) -> Iterator[Recorded]:
        """The rows whose `flags` are set, or nothing if there are none."""
        if chosen := Subset.of(np.array(list(map(bool, flags)))):
            yield self._replace(rows=self.rows.within(chosen), records=take(self.records, chosen.rows))

    def by(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """Each set of rows that have one dtype and agree in some items of `extra_info`, and then those items."""
        kinds = list(zip(listed(self.image.dtype, len(self.rows)), *map(self.extra, names), strict=True))
        for kind in dict.fromkeys(kinds):
            yield next(self.where(one == kind for one in kinds)), *kind[1:]

    def inner(self, name: str) -> Recorded:
        """With the records that stand in each `extra_info` under `name`."""
        return self._replace(records=self.extra(name))

    def fired(self) -> Iterator[Recorded]:
        """The rows for which the step did anything, with the records of the transform that did its work."""
        records = each(_innermost, self.records)
        flags = (record.get("do_transforms", True) or record.get("extra_info") for record in records)
        return self._replace(records=records).where(flags)


def _innermost(record: Record) -> Record:
    """A random step's record holds that of another transform as its `extra_info`."""
    return _innermost(record["extra_info"]) if "class" in record.get("extra_info", ()) else record


def histories(volumes: Volumes, context: Context) -> Each:
    """The list of records of each row. Neither is to be written to."""
    metadata = volumes.metadata
    assert metadata is not None
    if metadata.records:
        if any(type(entry.op) is Measure for entry in volumes.ops):
            context.settle(volumes, "its history holds statistics")
        metadata.replace_history(Each(written_histories(metadata)))
    given = (state.get("_applied_operations") for state in listed(metadata.states, volumes.count))
    return Each(history if isinstance(history, list) else [] for history in given)


def pop(transform: Any, volumes: Volumes, context: Context) -> Each:
    """Take the record of `transform` out of the history of each row."""
    assert volumes.metadata is not None
    left = Each(map(list, histories(volumes, context)))
    records: Each = each(_pop, transform, left)
    volumes.metadata.replace_history(left)
    return records


def _pop(transform: mt.TraceableTransform, history: list[Any]) -> Any:
    """The transform itself finds its record, as the rules for that differ between versions and start methods."""
    try:
        record = transform.pop_transform({transform.trace_key(): history})
    except (RuntimeError, ValueError):  # which is how MONAI says that it has none
        raise Decline("the history has no record of it") from None
    if record["id"] == TraceKeys.NONE and record["class"] != type(transform).__name__:  # a cache has erased the id
        raise Decline("the history has another step's record in its place")
    return record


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
