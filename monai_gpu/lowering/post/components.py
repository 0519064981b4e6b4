"""Keeping the largest components of a label, removing its small ones, and filling its holes, on the host.

MONAI searches the whole image for each class. Here `cc3d` numbers the components of all classes in one search.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import cc3d
import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import remove_small_objects
from monai.utils import optional_import

from monai_gpu.core.rows import first
from monai_gpu.core.tensors import Tensors
from monai_gpu.lowering.utility.items import tensor_items
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.memory import allocate

Box = tuple[slice, ...]
_LARGEST_LABELS = {torch.uint8: 255, torch.int8: 127}
_NEIGHBOURS: dict[int, Any] = {2: (4, 8), 3: (6, 18, 26)}  # how many a voxel has, by rank and connectivity
_VOXELS_PER_SEARCH = 20_000  # starting a search costs as much as searching so many


def _number(image: np.ndarray, connectivity: int | None) -> np.ndarray:
    """A number for each component of equal values, and 0 where the image is 0."""
    bits = np.ascontiguousarray(image).view(f"u{image.itemsize}")
    neighbours = _NEIGHBOURS[image.ndim][min(connectivity or image.ndim, image.ndim) - 1]
    return np.ascontiguousarray(cc3d.connected_components(bits, connectivity=neighbours))


class _Runs:
    """The runs of equal numbers in a flattened image. A label has far fewer of them than voxels.

    Attributes:
        starts, lengths, numbers: of each run.
    """

    def __init__(self, image: np.ndarray) -> None:
        flat = image.reshape(-1)
        self.starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        self.lengths, self.numbers = np.diff(self.starts, append=len(flat)), flat[self.starts].astype(np.intp)

    def sizes(self) -> np.ndarray:
        """How many voxels have each number."""
        return np.bincount(self.numbers, self.lengths).astype(np.intp)

    def firsts(self) -> np.ndarray:
        """The first voxel of each number."""
        firsts = np.full(self.numbers.max() + 1, self.starts[-1], np.intp)
        np.minimum.at(firsts, self.numbers, self.starts)
        return firsts

    def voxels(self, chosen: np.ndarray) -> np.ndarray:
        """The voxels of the numbers that are true in `chosen`, but those of 0."""
        runs = chosen[self.numbers] & (self.numbers > 0)
        starts, lengths = self.starts[runs], self.lengths[runs]
        return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _by_class(image: np.ndarray, runs: _Runs) -> dict[Any, np.ndarray]:
    """For each value but 0 and NaN, in ascending order, its components in the order of their first voxels."""
    firsts = runs.firsts()[1:]
    values = image.reshape(-1)[firsts]
    order = np.lexsort((firsts, values))
    classes, starts = np.unique(values[order], return_index=True)
    groups = zip(classes.tolist(), np.split(order + 1, starts[1:]), strict=False)
    return {value: members for value, members in groups if abs(value) > 0}


def _labels(call: Call, connectivity: Any, wanted: Any = None) -> list[Volumes]:
    labels = call.images()
    if any(label.dtype is torch.bfloat16 for label in labels):
        raise Decline("NumPy has no bfloat16")
    if connectivity is not None and any(connectivity not in range(1, label.rank + 1) for label in labels):
        raise Decline("its connectivity is not between 1 and the number of axes")
    most = min(_LARGEST_LABELS.get(label.dtype, 2047) for label in labels)  # float16 is exact up to 2047
    if not all(isinstance(one, int | np.integer) and 0 <= one <= most for one in wanted or ()):
        raise Decline("its applied_labels are no small whole numbers")
    return labels


def _edit(call: Call, label: Volumes, function: Callable[..., None], *arguments: list[Any]) -> None:
    """Have `function` write to a contiguous copy of each row. It also gets the row's own of each of `arguments`."""
    voxels = call.voxels(label, "its components are found on the host")
    rows = [allocate(one.shape, one.dtype, torch.device("cpu")).copy_(one.detach()) for one in voxels]
    for row, *own in zip(rows, *arguments, strict=True):
        function(row.numpy(), *own)
    label.restart([(label.mask, Tensors.of(rows))])


def _filled_channels(label: np.ndarray) -> list[int]:
    return [channel for channel in range(1, len(label)) if label[channel].sum(dtype=np.float64) > 0]


@lowers(mt.KeepLargestConnectedComponent, mt.KeepLargestConnectedComponentd)
@declines(
    "it joins classes that it does not name", lambda s: not s.independent and not s.applied_labels, of="converter"
)
def keep_largest(t: Any, call: Call) -> None:
    s = getattr(t, "converter", t)
    labels = _labels(call, s.connectivity, s.applied_labels)
    if any(first(label.device).type == "cuda" for label in labels) and optional_import("cucim.skimage")[1]:
        raise Decline("MONAI finds the components on the GPU, with cuCIM")
    if s.is_onehot is False and any(label.channels != (1,) for label in labels):
        raise Decline("a label that is not one-hot has several channels")
    for label in labels:
        _edit(call, label, partial(_keep_channels if s.is_onehot or label.channels != (1,) else _keep_classes, s))


def _smaller(s: mt.KeepLargestConnectedComponent, image: np.ndarray, classes: Any = None) -> np.ndarray:
    """The flat indices of the voxels outside the largest components of their class, if that is among `classes`."""
    runs = _Runs(_number(image, s.connectivity))
    sizes = runs.sizes()
    dropped = np.zeros(len(sizes), bool)
    for value, members in _by_class(image, runs).items():
        if (classes is None or value in classes) and len(members) > s.num_components:
            # The sort is not stable, so it settles ties as in MONAI only on the very same array.
            ranks = np.argsort(np.append(0, sizes[members]))[::-1]
            dropped[np.append(0, members)[ranks[s.num_components :]]] = True
    return runs.voxels(dropped)


def _keep_classes(s: mt.KeepLargestConnectedComponent, label: np.ndarray) -> None:
    image = label[0] if s.independent else np.isin(label[0], s.applied_labels or ())
    label.put(_smaller(s, image, s.applied_labels if s.independent else None), 0)


def _keep_channels(s: mt.KeepLargestConnectedComponent, label: np.ndarray) -> None:
    channels = _filled_channels(label) if s.applied_labels is None else list(s.applied_labels)
    for joined in [[channel] for channel in channels] if s.independent else [channels]:
        dropped = _smaller(s, label[joined[0]] > 0 if s.independent else (label[joined] == 1).any(0))
        for channel in joined:
            label[channel].put(dropped, 0)


@lowers(mt.RemoveSmallObjects, mt.RemoveSmallObjectsd)
@declines(
    "MONAI has something to say about its connectivity or pixdim",
    lambda s: s.connectivity not in range(1, 5) or (s.pixdim is not None and not s.by_measure),
    of="converter",
)
@declines("scikit-image is not installed", lambda _: not optional_import("skimage.morphology")[1])
def remove_small(t: Any, call: Call) -> None:
    s, labels = getattr(t, "converter", t), tensor_items(call)
    for label in labels:
        require_even(label)
        if label.ndim not in (3, 4) or label.dtype is torch.bfloat16 or label.dtype.is_complex:
            raise Decline("its labels are no 2D or 3D images, or are complex or bfloat16")
    for label, limits in [(label, _least_voxels(s, label)) for label in labels]:
        _edit(call, label, partial(_remove_small, s), limits)


def _least_voxels(s: mt.RemoveSmallObjects, label: Volumes) -> list[Any]:
    """For each row, `min_size` in voxels."""
    if not s.by_measure:
        return [s.min_size] * label.count
    if label.metadata is None:
        raise Decline("it measures a tensor that has no affine")
    rows: list[Any] = wrap_rows([torch.empty((0,) * label.ndim) for _ in range(label.count)], label.metadata)
    if not all(volumes := [np.prod(row.pixdim.numpy()) for row in rows]):
        raise Decline("its voxels have no volume")
    return [np.ceil(s.min_size / volume) for volume in volumes]


@cache
def _removes_equal_size() -> bool:
    """Newer versions of scikit-image also remove an object of exactly `min_size`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return not remove_small_objects(np.array([[[1, 0]]]), 1).any()


def _remove_small(s: mt.RemoveSmallObjects, label: np.ndarray, least: Any) -> None:
    """As in MONAI, a label with values above 1 counts each class as one object, and channels are one more axis."""

    def remove(numbers: np.ndarray, image: np.ndarray) -> None:
        runs = _Runs(numbers)
        image.put(runs.voxels(runs.sizes() <= least if _removes_equal_size() else runs.sizes() < least), 0)

    low, high = label.min(), label.max()
    if low == high:
        return
    if s.independent_channels and low >= 0 and 2 <= float(high) < 2**31:
        label[...] = classes = label.astype(np.int32)
        remove(classes, label)
        return
    mask = label > 0
    are_apart = len(mask) == 1 or (s.connectivity == 1 and not (mask[1:] & mask[:-1]).any())
    if not (low >= 0 and (high <= 1 or not s.independent_channels) and (are_apart or mask.ndim == 3)):
        label[...] = remove_small_objects(label, least, s.connectivity, s.independent_channels)
        return
    if s.independent_channels:
        label[...] = mask
    for part, image in zip(mask, label, strict=True) if are_apart else [(mask, label)]:
        remove(_number(part, s.connectivity), image)


@lowers(mt.FillHoles, mt.FillHolesd)
def fill_label_holes(t: Any, call: Call) -> None:
    s = getattr(t, "converter", t)
    for label in _labels(call, s.connectivity, s.applied_labels):
        _edit(call, label, partial(_fill_classes if label.channels == (1,) else _fill_channels, s))


def _boxes_around_holes(image: np.ndarray) -> dict[Any, Iterable[Box]]:
    """For each class, boxes such that each of its holes lies in one. A hole's wall is always of one component."""
    numbers = _number(image, None)
    bounds = cc3d.statistics(numbers, no_slice_conversion=True)["bounding_boxes"].astype(np.intp)
    lows, highs = bounds[:, 0 : 2 * image.ndim : 2], bounds[:, 1 : 2 * image.ndim : 2] + 1
    boxes: dict[Any, Iterable[Box]] = {}
    for value, members in _by_class(image, _Runs(numbers)).items():
        members = members[(highs[members] - lows[members] >= 3).all(1)]
        low, high = lows[members], highs[members]
        if len(members) and ((high - low).prod(1) + _VOXELS_PER_SEARCH).sum() > math.prod(high.max(0) - low.min(0)):
            low, high = low.min(0)[None], high.max(0)[None]
        boxes[value] = [tuple(map(slice, *corners)) for corners in zip(low.tolist(), high.tolist(), strict=True)]
    return boxes


def _holes(outside: np.ndarray, connectivity: int | None) -> np.ndarray:
    """The parts of `outside` that do not reach its border."""
    numbers = _number(outside, connectivity)
    is_hole = np.arange(numbers.max() + np.intp(1)) > 0
    for axis in range(numbers.ndim):
        is_hole[numbers.take([0, -1], axis)] = False
    return is_hole[numbers] if is_hole.any() else np.zeros_like(outside)


def _fill_classes(s: mt.FillHoles, label: np.ndarray) -> None:
    image, boxes = label[0], _boxes_around_holes(label[0])
    # A class may fill another, so they take turns in MONAI's order, which is that of a set of all values.
    for value in set(s.applied_labels or sorted([*boxes] if label.all() else [0, *boxes])):
        for box in boxes.get(value, ()):
            image[box][_holes(image[box] != value, s.connectivity)] = value


def _fill_channels(s: mt.FillHoles, label: np.ndarray) -> None:
    for channel in set(s.applied_labels or _filled_channels(label)) - {0}:
        mask = label[channel] != 0
        for box in _boxes_around_holes(mask).get(True, ()):
            mask[box] |= _holes(~mask[box], s.connectivity)
        label[channel] = mask
