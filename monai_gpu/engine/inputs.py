"""From what `BatchCompose` is given to groups.

What follows the image in an `(image, class, ...)` tuple waits beside the chain, and is repeated for patches.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.core.rows import Each
from monai_gpu.core.tensors import Tensors, is_ordinary
from monai_gpu.tracing.group import Column, Group
from monai_gpu.tracing.metadata import Metadata, uncollate
from monai_gpu.tracing.reading import Stored
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import count_axes, count_rows, plain_torch, unbind


@dataclass(slots=True)
class Samples:
    """The samples of a batch.

    Attributes:
        groups: the samples, or of `(image, class, ...)` tuples the images.
        beside: for each later place of the tuples, the groups of what stands there.
        tuples: by number, the samples that are tuples, for their type and length.
    """

    groups: list[Group]
    beside: dict[int, list[Group]] = field(default_factory=dict)
    tuples: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    @staticmethod
    def of(samples: Sequence[Any], maps_items: bool, numbers: Sequence[int] | None = None) -> Samples:
        """`samples`, which may have other `numbers` in their batch than their places."""
        numbers = range(len(samples)) if numbers is None else numbers
        if not (maps_items and any(issubclass(kind, tuple) for kind in set(map(type, samples)))):
            return Samples([Group.of(numbers, Each(samples))])
        tuples = {number: one for number, one in zip(numbers, samples, strict=True) if isinstance(one, tuple) and one}
        images = Each(one[0] if number in tuples else one for number, one in zip(numbers, samples, strict=True))
        beside = {}
        for place in range(1, max(map(len, tuples.values()), default=0)):
            items = {number: one[place] for number, one in tuples.items() if place < len(one)}
            beside[place] = [Group.of(items, Each(items.values()))]
        return Samples([Group.of(numbers, images)], beside, tuples)


def read_batch(batch: Any, maps_items: bool) -> tuple[Samples, dict[Hashable, Any]]:
    """The samples of a list of them or of a collated batch, and the batch's items that have no row for each sample.

    Each sample holds those items too. Nothing is copied.
    """
    if isinstance(batch, list | tuple):
        if not batch:
            raise ValueError("BatchCompose got an empty list. Give it at least one sample.")
        if not _looks_collated(batch):
            return Samples.of(batch, maps_items), {}
        count = count_rows(batch[0])  # as in [images, classes]
        if not maps_items and (rows := uncollate(batch, count, _split)):
            return Samples.of(list(map(tuple, rows)), maps_items), {}
        if all(columns := [_column(item, count, place) for place, item in enumerate(batch)]):
            images, *others = ([Group.of(range(count), column)] for column in columns)
            return Samples(images, dict(enumerate(others, 1)), dict.fromkeys(range(count), (None,) * len(batch))), {}
    elif isinstance(batch, Mapping):
        count = count_rows(max(filter(count_rows, batch.values()), key=count_axes, default=None))
        found = {key: _column(item, count, key) for key, item in batch.items()}
        if count:
            data = {key: column or Each([batch[key]] * count) for key, column in found.items()}
            return Samples([Group.of(range(count), data)]), {
                key: batch[key] for key, column in found.items() if not column
            }
    elif column := _column(batch, count := count_rows(batch), None):
        return Samples([Group.of(range(count), column)]), {}
    raise TypeError(
        f"BatchCompose takes a list of samples or a collated batch, but this {type(batch).__name__} holds no arrays "
        "with a common first axis. Put a lone sample in a list."
    )


def _looks_collated(items: Sequence[Any]) -> bool:
    """Whether a list is the columns of a batch. Plain arrays of one rank cannot be told from samples, so are those."""
    if not isinstance(items[0], torch.Tensor | np.ndarray) and not isinstance(items[-1], MetaTensor):
        return False
    if any(isinstance(item, MetaTensor) and item.is_batch for item in (items[0], items[-1])):
        return True
    return len(items) > 1 and count_axes(items[0]) > 3 and count_axes(items[0]) != count_axes(items[-1])


def _column(item: Any, count: int, key: Hashable) -> Column | None:
    """What collation made `item` of, or None if it cannot have. A tensor stays one."""
    if not isinstance(item, torch.Tensor):
        return uncollate(item, count, lambda tensor: _split(tensor, key)) if count else None
    _check_is_batch(item, key)
    with plain_torch():
        if not (count and item.ndim and item.shape[0] == count):
            return None
        if not is_ordinary(item) or item.layout is not torch.strided:
            return Each(_split(item))
        volumes = Volumes(Tensors.of_batch(item if type(item) is torch.Tensor else item.as_subclass(torch.Tensor)))
    volumes.key = key
    if isinstance(item, MetaTensor) and item.is_batch:
        volumes.metadata = Metadata.of_batch(item, count)
    return volumes


def _split(tensor: torch.Tensor, key: Hashable = None) -> list[Any]:
    _check_is_batch(tensor, key)
    rows = unbind(tensor)
    if isinstance(tensor, MetaTensor) and tensor.is_batch:
        return wrap_rows(rows, Metadata.of_batch(tensor, len(rows)))
    return rows


def _check_is_batch(tensor: torch.Tensor, key: Hashable) -> None:
    if isinstance(tensor, MetaTensor) and not tensor.is_batch and count_axes(tensor) > 2:
        raise ValueError(
            f"BatchCompose got a MetaTensor{'' if key is None else f' under key {key!r}'} that is one sample, not a "
            "batch (`is_batch` is False). Put the sample in a list, or collate with monai.data.list_data_collate."
        )


def is_image(group: Group) -> list[bool]:
    """For each row of bare items, whether the chain is for it too."""
    if isinstance(group.data, Volumes):
        return [group.data.ndim > 2] * len(group)
    if isinstance(group.data, dict):
        return [False] * len(group)
    return [
        type(item) is not int and count_axes(item.voxels if type(item) is Stored else item) > 2 for item in group.data
    ]


def aligned(groups: Sequence[Group], images: Sequence[Group]) -> list[Group]:
    """For each row of `images`, the row of `groups` that has its path, or the start of it."""
    if [group.paths for group in groups] == [group.paths for group in images]:
        return list(groups)
    known = {path: (number, row) for number, group in enumerate(groups) for row, path in enumerate(group.paths)}
    wanted = [path for group in images for path in group.paths]
    found = {
        path: next((path[:end] for end in range(len(path), 0, -1) if path[:end] in known), None) for path in wanted
    }
    numbers, used = {path[0] for path in known}, set(found.values())
    odd = [path for path, at in found.items() if not at and path[0] in numbers]
    if odd := odd + [path for path in known if len(path) > 1 and path not in used]:
        raise ValueError(
            f"The chain cut the images of sample {odd[0][0]} of the batch, a tuple, into different numbers of patches, "
            "so they no longer line up. Use dictionaries and dictionary transforms."
        )
    result, picks = [], [(*known[at], path) for path, at in found.items() if at]
    for (number, _), run in itertools.groupby(picks, lambda row: (row[0], len(row[2]))):
        _, rows, paths = zip(*run, strict=True)
        result.append(Group(list(paths), groups[number].for_rows(np.array(rows)).data))
    return result


def beside_images(columns: Any) -> Any:
    """Move the classes of an `(image, class)` batch to the device of its images."""
    images = columns[0].values() if isinstance(columns[0], Mapping) else columns[:1]
    with plain_torch():
        device = next((one.device for one in images if isinstance(one, torch.Tensor) and not one.is_cpu), None)
    if device is None:
        return columns
    others = [transfer.upload_batch(one, device) if isinstance(one, torch.Tensor) else one for one in columns[1:]]
    return getattr(columns, "_make", list)([columns[0], *others])
