"""Keeping the largest components of a label, and filling its holes.

MONAI searches the whole image for each class. Here its functions meet only the box around each, on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import fill_holes, get_largest_connected_component_mask
from monai.utils import optional_import

from monai_gpu.core.rows import first
from monai_gpu.core.tensors import Tensors
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes

Box = tuple[slice, ...]
_MOST_CLASSES = 1 << 15
_LARGEST_LABELS = {torch.uint8: 255, torch.int8: 127}


def _box(mask: np.ndarray) -> Box:
    """The smallest around what is true. If nothing is, it holds one voxel."""
    box: Box = ()
    for axis in range(mask.ndim):
        found = np.flatnonzero(mask[box].any(tuple(other for other in range(mask.ndim) if other != axis)))
        box += (slice(found[0], found[-1] + 1) if len(found) else slice(0, 1),)
    return box


def _class_boxes(label: np.ndarray) -> dict[Any, Box]:
    """The box of each value but 0, by ascending value."""
    from scipy import ndimage

    outer = _box(label != 0)
    part = label[outer]
    if part.min() >= 0 and part.max() < np.float32(_MOST_CLASSES) and ((whole := part.astype(np.int16)) == part).all():
        boxes = dict(enumerate(ndimage.find_objects(whole), 1))
    else:
        boxes = {value: _box(part == value) for value in np.unique(part).tolist() if value}
    return {
        value: tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(outer, box, strict=True))
        for value, box in boxes.items()
        if box
    }


def _labels(call: Call, wanted: Any) -> list[Volumes]:
    labels = call.images()
    if not optional_import("scipy.ndimage")[1]:
        raise Decline("SciPy is not installed")
    if any(label.dtype is torch.bfloat16 for label in labels):
        raise Decline("NumPy has no bfloat16")
    most = min(_LARGEST_LABELS.get(label.dtype, 2047) for label in labels)  # halves hold all up to there
    if not all(isinstance(one, int | np.integer) and 0 <= one <= most for one in wanted or ()):
        raise Decline("its applied_labels are no small whole numbers")
    return labels


def _edit(call: Call, label: Volumes, function: Callable[[np.ndarray], None]) -> None:
    """Have `function` write to a copy of each row."""
    rows = [one.numpy(force=True).copy() for one in call.voxels(label, "its components are found on the host")]
    for row in rows:
        function(row)
    label.restart([(label.mask, Tensors.of(list(map(torch.from_numpy, rows))))])


@lowers(mt.KeepLargestConnectedComponent, mt.KeepLargestConnectedComponentd)
def keep_largest(t: Any, call: Call) -> None:
    s = getattr(t, "converter", t)
    labels = _labels(call, s.applied_labels)
    if any(first(label.device).type == "cuda" for label in labels) and optional_import("cucim.skimage")[1]:
        raise Decline("MONAI finds the components on the GPU, with cuCIM")
    if s.is_onehot is False and any(label.channels != (1,) for label in labels):
        raise Decline("a label that is not one-hot has several channels")
    if not s.independent and not s.applied_labels:
        raise Decline("it joins classes that it does not name")
    for label in labels:
        _edit(call, label, partial(_keep_channels if s.is_onehot or label.channels != (1,) else _keep_classes, s))


def _dropped(s: mt.KeepLargestConnectedComponent, mask: np.ndarray) -> tuple[Box, np.ndarray]:
    """A box, and the voxels of `mask` in it that belong to the smaller components."""
    box = _box(mask)
    return box, mask[box] != get_largest_connected_component_mask(mask[box], s.connectivity, s.num_components)


def _keep_classes(s: mt.KeepLargestConnectedComponent, label: np.ndarray) -> None:
    if not s.independent:
        box, dropped = _dropped(s, np.isin(label[0], s.applied_labels or ()))
        label[0][box][dropped] = 0
        return
    for value, outer in _class_boxes(label[0]).items():
        if s.applied_labels is None or value in s.applied_labels:
            box, dropped = _dropped(s, label[0][outer] == value)
            label[0][outer][box][dropped] = 0


def _keep_channels(s: mt.KeepLargestConnectedComponent, label: np.ndarray) -> None:
    channels = _filled_channels(label) if s.applied_labels is None else list(s.applied_labels)
    for joined in [[channel] for channel in channels] if s.independent else [channels]:
        box, dropped = _dropped(s, label[joined[0]] > 0 if s.independent else (label[joined] == 1).any(0))
        for channel in joined:
            label[channel][box][dropped] = 0


def _filled_channels(label: np.ndarray) -> list[int]:
    return [channel for channel in range(1, len(label)) if label[channel].sum(dtype=np.float64) > 0]


@lowers(mt.FillHoles, mt.FillHolesd)
def fill_label_holes(t: Any, call: Call) -> None:
    s = getattr(t, "converter", t)
    for label in _labels(call, s.applied_labels):
        _edit(call, label, partial(_fill_classes if label.channels == (1,) else _fill_channels, s))


def _fill_classes(s: mt.FillHoles, label: np.ndarray) -> None:
    boxes = _class_boxes(label[0])
    # A class may fill another, so they take turns in MONAI's order, which is that of a set of all values.
    for value in set(s.applied_labels or sorted([*boxes] if label.all() else [0, *boxes])):
        if value in boxes:
            fill_holes(label[(slice(None), *boxes[value])], [value], s.connectivity)


def _fill_channels(s: mt.FillHoles, label: np.ndarray) -> None:
    for channel in set(s.applied_labels or _filled_channels(label)) - {0}:
        fill_holes(label[(slice(None), *_box(label[channel] != 0))], [channel], s.connectivity)
