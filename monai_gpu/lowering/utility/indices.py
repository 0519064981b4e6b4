"""Transforms that list a label's voxels, for later crops to choose from. As in MONAI, the lists are on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Selection
from monai_gpu.core.rows import Each
from monai_gpu.core.searches import select
from monai_gpu.lowering.intensity.masking import as_compared_with
from monai_gpu.tracing import locations
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows

_REASON = "its voxels are listed, which waits for the device"


class _Search:
    """The labels of a step, each after its key, and the image that masks them."""

    def __init__(self, t: Any, call: Call) -> None:
        self.call, self.converter = call, getattr(t, "converter", t)
        self.labels: list[tuple[Any, Volumes]] = [(key, label) for _, key, label in call.items()]
        images = [call.get(t.image_key)] if getattr(t, "image_key", None) else []
        columns = [*images, *(label for _, label in self.labels)]
        if not all(type(one) is Volumes and one.channels and 0 not in one.channels for one in columns):
            raise Decline("its label or image is no image")
        for one in columns:
            require_even(one)
        if any(one.dtype is torch.bfloat16 or one.dtype.is_complex for one in columns):
            raise Decline("NumPy cannot compare its label or image")
        self.image: Volumes | None = images[0] if images else None
        if self.image and any(_form(one) != _form(self.image) for one in columns):
            raise Decline("its label and image differ in size or class")
        in_numpy = any(image.arrays for image in images)
        self.threshold = locations.threshold_of(self.image, self.converter.image_threshold, in_numpy)

    def indices(self, label: Volumes, selections: Sequence[Selection], limit: int | None = None) -> list[list[Any]]:
        """For each row, the flat indices of each of `selections`, thinned to `limit`."""
        images, rows = self.call.voxels(self.image, _REASON) if self.image else [None] * label.count, []
        for voxels, image in zip(self.call.voxels(label, _REASON), images, strict=True):
            arrays = [None if one is None else one.contiguous().numpy(force=True) for one in (voxels, image)]
            found = map(np.flatnonzero, select(arrays[0], arrays[1], self.threshold, selections))
            rows.append([one[locations.thinned(len(one), limit)] if limit else one for one in found])
        return rows


def _form(volumes: Volumes) -> tuple[Any, ...]:
    return volumes.size, volumes.arrays is None, volumes.metadata is None


def _like(source: Volumes, lists: Sequence[np.ndarray]) -> Each:
    return Each(lists if source.arrays else map(torch.from_numpy, lists))


def _with_metadata(source: Volumes, rows: Sequence[np.ndarray]) -> Each:
    """Indices as torch's operations on each row of `source` leave them."""
    return Each(wrap_rows(_like(source, rows), source.metadata)) if source.metadata else _like(source, rows)


_gives_flat_indices = declines("output_shape is not fused", lambda s: s.output_shape is not None, of="converter")


@lowers(mt.FgBgToIndices, mt.FgBgToIndicesd)
@_gives_flat_indices
def fg_bg_to_indices(t: Any, call: Call) -> None:
    search = _Search(t, call)
    for key, label in search.labels:
        rows = search.indices(label, locations.foreground_and_background(label.channels[0], bool(search.image)))
        fg, bg = map(_with_metadata, (label, search.image or label), zip(*rows, strict=True))
        if call.keys is None:
            call.put(None, Each(zip(fg, bg, strict=True)))
        else:
            call.put(f"{key}{t.fg_postfix}", fg)
            call.put(f"{key}{t.bg_postfix}", bg)


@lowers(mt.ClassesToIndices, mt.ClassesToIndicesd)
@_gives_flat_indices
def classes_to_indices(t: Any, call: Call) -> None:
    search = _Search(t, call)
    count, limit = search.converter.num_classes, search.converter.max_samples_per_class
    for _, label in search.labels:
        if label.channels == (1,) and not (count and as_compared_with(label.dtype, count - 1) == count - 1):
            raise Decline("it lacks num_classes, or has more than the label's dtype holds")
    for key, label in search.labels:
        rows = search.indices(label, locations.classes(label.channels[0], bool(search.image), count), limit)
        lists = Each(list(_like(label, row)) for row in rows)
        call.put(None if call.keys is None else f"{key}{t.indices_postfix}", lists)
