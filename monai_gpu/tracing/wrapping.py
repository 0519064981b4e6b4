"""Makes MetaTensors of finished voxels and their `Metadata`: one for each row, or one for the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys
from torch.utils.data import default_collate

from monai_gpu.core.rows import Each, first, listed
from monai_gpu.tracing import history
from monai_gpu.tracing.metadata import BLANK, Metadata, State, attribute, copy_item, meta_of
from monai_gpu.utils.caching import LazyList
from monai_gpu.utils.objects import map_leaves


def wrap_rows(tensors: Sequence[torch.Tensor], metadata: Metadata) -> list[MetaTensor]:
    affines = metadata.current_affines()
    metas, states = metadata.current_metas(affines), listed(metadata.states, metadata.count)
    wrapped = []
    for tensor, affine, given, state, records in zip(
        tensors, affines, metas, states, written_histories(metadata), strict=True
    ):
        meta = {name: copy_item(value) for name, value in given.items() if name != "affine"}
        meta["affine"] = torch.from_numpy(affine.copy())
        wrapped.append(_wrap(tensor, metadata.kind, state, meta, records, state.get("_is_batch", False)))
    return wrapped


def wrap_batch(tensor: torch.Tensor, parts: Sequence[Metadata], others: list[Any]) -> MetaTensor:
    """`tensor` with the metadata that MONAI's collation would make of the rows of `parts`.

    Its history is written out when it is first read. Items of its `meta` that may be on a device are added to `others`.
    """
    notes: dict[str, Each] = {}
    if len(parts) == 1 and parts[0].notes:  # they are columns already
        parts = [parts[0].copy()]
        notes, parts[0].notes = parts[0].notes, {}
    histories, affines = list(map(later_histories, parts)), list(map(Metadata.current_affines, parts))
    state = parts[0].collated
    if state is not None and len(parts) == 1 and not (parts[0].moved and "pixdim" in meta_of(state)):
        meta = {name: map_leaves(copy_item, value) for name, value in meta_of(state).items() if name != "affine"}
        others.append(list(meta.values()))
    else:
        metas = list(chain.from_iterable(map(Metadata.current_metas, parts, affines)))
        state, meta = first(parts[0].states), _collate_metas(metas, others)
        if "_spatial_ndim" in BLANK:
            ranks = [min(attribute(listed(part.states, 1), "_spatial_ndim", 3)) for part in parts]
            state = {**state, "_spatial_ndim": min(*ranks, max(tensor.ndim - 1, 1))}
    for name, values in notes.items():
        meta[name] = collate_items(values, others)
    meta["affine"] = torch.from_numpy(affines[0] if len(affines) == 1 else np.concatenate(affines))
    records = LazyList.of(lambda: [row or TraceKeys.NONE for part in histories for row in part()])
    return _wrap(tensor, parts[0].kind, state, meta, records, is_batch=True)


def _wrap(
    tensor: torch.Tensor, kind: type[MetaTensor], state: State, meta: dict[Any, Any], records: list[Any], is_batch: bool
) -> MetaTensor:
    wrapped = tensor.as_subclass(kind)
    own = {"_meta": meta, "_applied_operations": records, "_pending_operations": [], "_is_batch": is_batch}
    wrapped.__dict__ = state | own
    return wrapped


def written_histories(metadata: Metadata) -> list[list[Any]]:
    return later_histories(metadata)()


def later_histories(metadata: Metadata) -> Callable[[], list[list[Any]]]:
    """A function that writes out each row's history as of now. It holds no voxels."""
    if metadata.collated is None:
        given = attribute(listed(metadata.states, metadata.count), "_applied_operations")
    else:
        given = metadata.collated.get("_applied_operations", [])
    earlier: Any = given.source if type(given) is LazyList else None
    if earlier is None:
        rows = [row.copy() if row and isinstance(row, list) else () for row in given] if any(given) else []
        earlier = rows.copy
    records, count = metadata.records.copy(), metadata.count

    def write_out() -> list[list[Any]]:
        # Inverses write to the records that they pop, and the old ones may belong to a cache.
        copies = [list(map(history.copy_record, row)) if isinstance(row, list) else [] for row in earlier()]
        return history.fill(copies if len(copies) == count else [[] for _ in range(count)], records)

    return write_out


def _collate_metas(metas: list[dict[Any, Any]], others: list[Any]) -> dict[Any, Any]:
    collated = {}
    for name in metas[0]:
        if name != "affine":
            try:
                values = list(map(itemgetter(name), metas))
            except KeyError:  # MONAI keeps what all samples have
                continue
            collated[name] = collate_items(values, others)
    return collated


def collate_items(values: Sequence[Any], others: list[Any]) -> Any:
    """`default_collate`, many times faster on what a header holds. What it cannot vouch for is added to `others`."""
    like = values[0]
    if isinstance(like, str):
        return list(values)
    if len(set(map(type, values))) == 1:
        if type(like) in (int, float):
            try:
                return torch.from_numpy(np.fromiter(values, np.int64 if type(like) is int else np.float64, len(values)))
            except OverflowError:  # torch says so
                pass
        elif type(like) is np.ndarray and like.dtype.kind in "iuf" and like.dtype.isnative:
            shape, dtype = like.shape, like.dtype
            if all(one.shape == shape and one.dtype == dtype for one in values):
                return torch.from_numpy(np.array(values))
        elif type(like) is tuple and len(set(map(len, values))) == 1:
            return [collate_items(column, others) for column in zip(*values, strict=True)]
    others.append(default_collate(list(values)))
    return others[-1]
