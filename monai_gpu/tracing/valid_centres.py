"""Draws voxels that reach a threshold, all equally likely, while reading next to nothing of a huge image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import reduce

import numpy as np
import torch

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.ops import Cast, is_lossless
from monai_gpu.core.rows import as_shapes, first
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.arrays import HostArray, from_numpy
from monai_gpu.utils.devices import supported_dtype

_CANDIDATES_PER_DRAW = 16  # in the first round; each later round is four times as large
_LARGEST_ROUND = 1 << 16
_SCAN_SPEEDUP = 64  # voxels that a scan tests in the time that one candidate takes
_HOST_SLAB, _DEVICE_SLAB = 1 << 18, 1 << 24  # voxels


def is_read_in_place(volumes: Volumes) -> bool:
    """Whether single voxels of `volumes` can be looked up without running their ops."""
    return all(type(entry.op) in (Tensors, View, Cast) for entry in volumes.resolved())


class ValidVoxels:
    """The voxels of one row at which some channel reaches `threshold`. The volumes must be `is_read_in_place`."""

    def __init__(self, volumes: Volumes, row: int, threshold: float) -> None:
        source, *ops = (op for op, _ in volumes.row_ops(row))
        base = first(source.bases)
        stored = self._stored = base if isinstance(base, HostArray) else source.tensor(0).detach()
        self._window = reduce(View.then, [op for op in ops if isinstance(op, View)], View.whole(source.size))
        self._casts = [op.dtype for op in ops if isinstance(op, Cast)]
        self._limit = _as_stored(threshold, volumes.dtype)
        wide = torch.float32 if is_lossless(volumes.dtype, torch.float32) else torch.float64
        self._casts.append(supported_dtype(wide, stored.device))  # torch would wrap a limit that is out of range

    def draw(self, region: View, count: int, random: np.random.RandomState) -> np.ndarray:
        """`count` independent draws from the valid voxels of the box `region`, as rows; none if it has none.

        Candidates are tested until that has cost as much as a scan would, and the rest come from a scan. Both are
        uniform, and which draws are used depends on neither the device nor the layout.
        """
        voxels, size = math.prod(region.shape), min(_CANDIDATES_PER_DRAW * count, _LARGEST_ROUND)
        found, budget = np.empty((0, len(region.shape)), np.int64), max(size, voxels // _SCAN_SPEEDUP)
        while budget > 0 and len(found) < count:
            points = _points(region, random.randint(voxels, size=size, dtype=np.int64))
            found = np.concatenate([found, points[self._test(points)]])
            budget, size = budget - size, min(4 * size, _LARGEST_ROUND)
        if len(found) < count:
            found = np.concatenate([found, self._scan(region, count - len(found), random)])
        return found[:count]

    def _test(self, points: np.ndarray) -> np.ndarray:
        window, stored = self._window, self._stored
        index = window.matrix[:-1, :-1].astype(np.int64) @ points.T + window.starts[:, None]
        if isinstance(stored, HostArray):
            values = from_numpy(stored.array[(slice(None), *index)])
        else:
            # torch cannot index the wider unsigned types, but moves their bits as well under another name.
            bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(stored.element_size(), stored.dtype)
            where = torch.from_numpy(index).to(stored.device)
            values = stored.view(bits)[(slice(None), *where)].view(stored.dtype)
        return self._reach(values).cpu().numpy()

    def _scan(self, region: View, count: int, random: np.random.RandomState) -> np.ndarray:
        slabs = list(_slabs(region, _HOST_SLAB if self._stored.device.type == "cpu" else _DEVICE_SLAB))
        counts = torch.stack([self._mask(slab).count_nonzero() for slab in slabs]).cpu().numpy()
        ends = counts.cumsum()
        if not ends[-1]:
            return np.empty((0, len(region.shape)), np.int64)
        ranks = random.randint(ends[-1], size=count, dtype=np.int64)
        owners = np.searchsorted(ends, ranks, side="right")
        points = np.empty((count, len(region.shape)), np.int64)
        for owner in np.unique(owners):
            valid = np.flatnonzero(self._mask(slabs[owner]).cpu().numpy())
            mine = owners == owner
            points[mine] = _points(slabs[owner], valid[ranks[mine] - (ends[owner] - counts[owner])])
        return points

    def _mask(self, box: View) -> torch.Tensor:
        crop, turn = self._window.then(box).split()
        stored = self._stored
        values = (
            stored.read(as_shapes(crop.starts), crop.shape)
            if isinstance(stored, HostArray)
            else apply_view(stored, crop)
        )
        return apply_view(self._reach(values)[None], turn)[0]

    def _reach(self, values: torch.Tensor) -> torch.Tensor:
        for dtype in self._casts:
            values = values.to(dtype)
        return values[0] >= self._limit if len(values) == 1 else (values >= self._limit).any(0)


def _as_stored(threshold: float, dtype: torch.dtype) -> float:
    """The threshold as `dtype` holds it, so that a voxel which was set to it reaches it. A tiny one stays above 0."""
    if not dtype.is_floating_point:
        return float(math.ceil(threshold))
    rounded, limits = torch.tensor(threshold, dtype=dtype, device="cpu").item(), torch.finfo(dtype)
    return max(rounded, limits.tiny * limits.eps) if threshold > 0 else rounded


def _points(box: View, flat: np.ndarray) -> np.ndarray:
    return np.stack(np.unravel_index(flat, box.shape), axis=1) + box.starts


def _slabs(region: View, voxels: int) -> Iterator[View]:
    """Boxes of at most `voxels` that cover `region` in row-major order."""
    sides: list[int] = []
    for side in reversed(region.shape):
        sides.insert(0, min(side, max(1, voxels)))
        voxels //= side
    for corner in itertools.product(*(range(0, whole, side) for whole, side in zip(region.shape, sides, strict=True))):
        shape = tuple(min(side, whole - at) for side, whole, at in zip(sides, region.shape, corner, strict=True))
        yield region.then(View.crop(corner, shape))
