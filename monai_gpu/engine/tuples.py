"""What follows the image in an `(image, class, ...)` tuple. It waits beside the chain, and is repeated for patches."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_gpu.tracing.group import Group
from monai_gpu.tracing.reading import Stored
from monai_gpu.tracing.uncollating import count_axes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.devices import supported_dtype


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

    def moved(column: Any) -> Any:
        if not isinstance(column, torch.Tensor):
            return column
        column = column.to(supported_dtype(column.dtype, device))
        return transfer.upload([column], device)[0] if type(column) is torch.Tensor else column.to(device)

    return getattr(columns, "_make", list)([columns[0], *map(moved, columns[1:])])
