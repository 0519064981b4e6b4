"""Turns groups with waiting ops back into the samples that MONAI works on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.core.rows import Each, first
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Column, Group, Path, evenly
from monai_gpu.tracing.reading import can_trace, trace_runs
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils import mapped
from monai_gpu.utils.arrays import HostArray, from_numpy
from monai_gpu.utils.objects import map_leaves


def materialize(group: Group, context: Context, reason: str, keep_metadata: bool = True) -> list[Any]:
    """The group's samples with all ops applied. Their arrays and containers are new, and may be written to."""
    if type(group.data) is Each and set(map(type, group.data)) == {dict}:
        return [one for part in evenly(Group.open, group) for one in materialize(part, context, reason, keep_metadata)]
    return list(group.samples(lambda _, column: materialize_column(column, context, reason, keep_metadata)))


def materialize_column(column: Column, context: Context, reason: str = "", keep_metadata: bool = True) -> list[Any]:
    def finish(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return mapped.private_copy(leaf)
        if can_trace(leaf):
            return materialize_column(Each([leaf]), context, reason, keep_metadata)[0]
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    rows: list[Any] = []
    for part in [column] if type(column) is Each and isinstance(column[0], np.ndarray) else trace_runs(column):
        if isinstance(part, Each) or part.arrays:
            rows += [map_leaves(finish, item) for item in (part if isinstance(part, Each) else part.arrays or ())]
            continue
        if context.watch:
            context.watch(part, reason)
        tensors = _mapped_anew(part) or context.tensors(part)
        rows += wrap_rows(tensors, part.metadata) if part.metadata and keep_metadata else tensors
    return rows


def _mapped_anew(volumes: Volumes) -> list[torch.Tensor] | None:
    """Copies of untouched NumPy arrays, which for huge ones in a file are only made as they are written to."""
    if volumes.has_ops() or volumes.device != torch.device("cpu"):
        return None
    bases = [first(volumes.row_ops(row)[0][0].bases) for row in range(volumes.count)]
    if set(map(type, bases)) != {HostArray}:
        return None
    return [from_numpy(mapped.private_copy(base.array)) for base in bases]


def as_lists(paths: Sequence[Path], items: Sequence[Any], depth: int) -> tuple[list[Path], Each]:
    """The paths of length `depth` that `paths` start with, each with its item or with the lists that its rows make."""
    outer, nested = [], Each()
    for path, run in itertools.groupby(zip(paths, items, strict=True), lambda row: row[0][:depth]):
        own, parts = zip(*run, strict=True)
        outer.append(path)
        nested.append(parts[0] if len(own[0]) <= depth else list(as_lists(own, parts, depth + 1)[1]))
    return outer, nested


def unnest(group: Group, depth: int, kinds: tuple[type, ...] = (list, tuple)) -> list[Group]:
    """`group` with a row for each item of the samples that are lists, as long as paths stay within `depth`.

    The items are never private, as patches may share their voxels. An empty list stays a row, in a group that
    `is_empty`.
    """
    samples = group.data
    if type(samples) is not Each or len(group.paths[0]) >= depth:
        return [group]
    if not any(issubclass(kind, kinds) for kind in set(map(type, samples))):
        return [group]
    groups = []
    for part in group.split([isinstance(sample, kinds) and 1 + bool(sample) for sample in samples]):
        if isinstance(part.data[0], kinds) and part.data[0]:
            paths = [
                (*path, place) for path, items in zip(part.paths, part.data, strict=True) for place in range(len(items))
            ]
            groups += unnest(Group(paths, Each(itertools.chain(*part.data))), depth, kinds)
        else:
            groups.append(part)
    return groups


def as_patches(groups: Sequence[Group], depth: int = 2) -> list[Group]:
    """`groups` with a row for each item of the samples that are lists. Tuples stay whole."""
    return [part for group in groups for part in unnest(group, depth, (list,))]


def is_empty(group: Group) -> bool:
    return type(group.data) is Each and isinstance(group.data[0], list | tuple) and not group.data[0]


def pack(groups: Sequence[Group], depth: int, context: Context, reason: str = "") -> list[Group]:
    """`groups`, with finished lists in the place of the rows that lie deeper than `depth`."""
    packed: list[Group] = []
    for is_deep, run in itertools.groupby(groups, lambda group: len(group.paths[0]) > depth):
        if not is_deep:
            packed += run
            continue
        deep = list(run)
        context.end_runs(*deep)
        samples = [sample for group in deep for sample in materialize(group, context, reason)]
        packed.append(Group(*as_lists([path for group in deep for path in group.paths], samples, depth), private=True))
    return packed
