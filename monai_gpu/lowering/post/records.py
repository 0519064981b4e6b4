"""The history records that an inverse is lowered from, and the transforms that only pass theirs on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
from monai.transforms.croppad.dictionary import Cropd, Padd
from monai.utils import TraceKeys

from monai_gpu.core.ops import Measure
from monai_gpu.core.rows import Each, Subset, each, listed, take
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.registry import Decline, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import written_histories


class Recorded(NamedTuple):
    """Some rows of an image, each with the record of the step that is being undone."""

    whole: Volumes
    rows: Subset
    records: Each

    @property
    def image(self) -> Volumes:
        """The rows as they are now. Their affine has made its moves one at a time, and so rounds as MONAI's does."""
        if self.whole.metadata:
            self.whole.metadata.apply_moves()
        return self.whole.only(self.rows)

    def extra(self, name: str) -> Each:
        if not all(name in record.get("extra_info", ()) for record in self.records):
            raise Decline(f"its record lacks {name!r}")
        return Each(record["extra_info"][name] for record in self.records)

    def sizes(self) -> Each:
        """What the step met."""
        sizes = Each(tuple(map(int, record["orig_size"])) for record in self.records)
        if any(len(size) != self.whole.rank or min(size) < 1 for size in sizes):
            raise Decline("its record is of an image with other axes")
        return sizes

    def where(self, flags: Iterable[Any]) -> Iterator[Recorded]:
        """The rows whose `flags` are set, or nothing if there are none."""
        if chosen := Subset.of(np.array(list(map(bool, flags)))):
            yield Recorded(self.whole, self.rows.within(chosen), take(self.records, chosen.rows))

    def by(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """Each set of rows that have one dtype and agree in some items of `extra_info`, and then those items."""
        kinds = list(zip(listed(self.image.dtype, len(self.rows)), *map(self.extra, names), strict=True))
        for kind in dict.fromkeys(kinds):
            yield next(self.where(one == kind for one in kinds)), *kind[1:]

    def inner(self, name: str | None = None, owner: Any = None) -> Recorded:
        """With the records that stand in, or for, each `extra_info`. They must be the `owner`'s, if one is given."""
        records = self.extra(name) if name else Each(record["extra_info"] for record in self.records)
        for record in records if owner else ():
            _pop(owner, [record])
        return self._replace(records=records)

    def fired(self, owner: Any = None) -> Iterator[Recorded]:
        """The rows for which a random step fired, with the records of the transform that did its work."""
        return (part.inner(owner=owner) for part in self.where(record["do_transforms"] for record in self.records))


Undo = Callable[[Any, Recorded], None]


@undoes(Cropd, mt.SpatialCropd, Padd, mt.Flipd, mt.Rotate90d, mt.Resized, mt.Zoomd, mt.Rotated, mt.Affined, mt.Lambdad)
@undoes(mt.Orientationd, mt.Spacing, mt.Spacingd, mt.SpatialResampled, mt.ResampleToMatchd, mt.NormalizeIntensityd)
def inner_step(t: Any) -> Any:
    """The one invertible transform that `t` holds. For the classes above, the walk undoes that in its place."""
    found = [one for one in vars(t).values() if isinstance(one, mt.InvertibleTransform)]
    if len(found) != 1:
        raise Decline("it holds other transforms in this version of MONAI")
    return found[0]


def if_fired(undo: Undo, nested: bool = False) -> Undo:
    """For a random step, whose record holds the one that `undo` reads. If `nested`, that is its `inner_step`'s."""

    def undo_fired(t: Any, recorded: Recorded) -> None:
        step = inner_step(t) if nested else t
        for fired in recorded.fired(step if nested else None):
            undo(step, fired)

    return undo_fired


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
