"""The history records that an inverse is lowered from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import TraceKeys

from monai_gpu.core.ops import Measure
from monai_gpu.core.rows import Each, Subset, each, listed, take
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.history import Record
from monai_gpu.tracing.registry import Decline
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import written_histories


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
