"""Views, warps and filters in torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import grid_sample

from monai_gpu.backends import fallback
from monai_gpu.core.backend import Grid
from monai_gpu.core.ops import Field, Filter, Padding, Taps, Warp
from monai_gpu.core.rows import Shape
from monai_gpu.core.views import View
from monai_gpu.utils import transfer
from monai_gpu.utils.devices import full_precision

_SLAB_VOXELS = 1 << 19  # a warp's coordinates are made for this many voxels at a time
_GRID_SLAB_ON_CPU, _GRID_SLAB_ON_DEVICE = 1 << 15, 1 << 23  # the same for a `Grid`; on the CPU they stay in the cache
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def movable(data: torch.Tensor) -> torch.Tensor:
    """The same bits in a dtype that torch can flip and index."""
    return data.view(_SIGNED[data.dtype]) if data.dtype in _SIGNED else data


def restored(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return data.view(like.dtype) if like.dtype in _SIGNED else data


def apply_view(data: torch.Tensor, view: View) -> torch.Tensor:
    """One row's `view` of channel-first `data`; a copy only if it flips."""
    if view.is_identity:
        return data
    parts, ranges = view.axes(), [slice(None)] * data.ndim
    for size, (axis, start, step) in zip(view.shape, parts, strict=True):
        ranges[axis + 1] = slice(start, start + size) if step > 0 else slice(start + 1 - size, start + 1)
    data = data[tuple(ranges)].permute(0, *(axis + 1 for axis, _, _ in parts))
    flipped = [axis for axis, (_, _, step) in enumerate(parts, 1) if step < 0]
    return restored(movable(data).flip(flipped), data) if flipped else data


def read_field(field: Field, full_shape: Shape) -> torch.Tensor:
    """The values of `field` for the voxels of `full_shape`; a copy only if it runs backwards."""
    data = field.dense.result
    assert data is not None, "a field is made before it is read"
    backwards = [axis for axis, stride in enumerate(field.strides) if stride < 0]
    first = field.offset + sum(field.strides[axis] * (full_shape[axis] - 1) for axis in backwards)
    values = data.as_strided(full_shape, [abs(stride) for stride in field.strides], data.storage_offset() + first)
    return values.flip(backwards) if backwards else values


def apply_warp(data: torch.Tensor, warp: Warp) -> torch.Tensor:
    source = data.contiguous() if warp.linear else movable(data)
    result = source.new_empty((len(data), *warp.shape))
    precision = torch.float64 if data.dtype is torch.float64 else torch.float32
    ramps = [torch.arange(size, dtype=precision, device=data.device) for size in warp.shape]
    ramps = [ramp.view(-1, *[1] * (len(ramps) - 1 - axis)) for axis, ramp in enumerate(ramps)]
    sample = _nearest if not warp.linear else _linear_by_taps if data.device.type == "mps" else _linear
    height = max(1, _SLAB_VOXELS // max(1, math.prod(warp.shape[1:])))
    for top in range(0, warp.shape[0], height):
        indices = [ramps[0][top : top + height], *ramps[1:]]
        points = [
            sum((index * factor for index, factor in zip(indices, row, strict=False)), start=row[-1])
            for row in warp.matrix[:-1].tolist()
        ]
        if warp.displacement:
            slab = View.crop((top, *[0] * (len(ramps) - 1)), tuple(points[0].shape))
            shifts = read_field(warp.displacement.field.viewed(slab), (len(ramps), *slab.shape)).to(precision)
            points = [
                sum((shift * factor for shift, factor in zip(shifts, row, strict=True)), start=point)
                for point, row in zip(points, warp.displacement.directions.tolist(), strict=True)
            ]
        result[:, top : top + height] = sample(source, points, warp.padding)
    return restored(result, data)


def _linear(data: torch.Tensor, points: list[torch.Tensor], padding: Padding) -> torch.Tensor:
    # Reflecting here, in voxels, is exact where `grid_sample` would reflect coordinates that it has already rounded.
    axes = zip(points, data.shape[1:], strict=True)
    grid = [(2 * _reflect(point, size, padding) + 1) / size - 1 for point, size in axes]
    mode = "zeros" if padding == Padding.ZEROS else "border"
    return grid_sample(data[None], torch.stack(grid[::-1], -1)[None], padding_mode=mode, align_corners=False)[0]


def _linear_by_taps(data: torch.Tensor, points: list[torch.Tensor], padding: Padding) -> torch.Tensor:
    """`_linear` for MPS, whose `grid_sample` lacks volumes and border padding in many versions of torch."""
    axes = []
    for point, size in zip(points, data.shape[1:], strict=True):
        point = _pad(point, size, padding)
        low = point.floor()
        axes.append([(low, 1 - (point - low)), (low + 1, point - low)])
    total = data.new_zeros((len(data), *points[0].shape))
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        total += _gather(data, indices) * math.prod(weights)
    return total


def _nearest(data: torch.Tensor, points: list[torch.Tensor], padding: Padding) -> torch.Tensor:
    sizes = data.shape[1:]
    return _gather(data, [_pad(point, size, padding).round() for point, size in zip(points, sizes, strict=True)])


def _pad(point: torch.Tensor, size: int, padding: Padding) -> torch.Tensor:
    """Coordinates moved inside an axis of `size`, unless the padding is zeros."""
    return point if padding == Padding.ZEROS else _reflect(point, size, padding).clamp(0, size - 1)


def _reflect(point: torch.Tensor, size: int, padding: Padding) -> torch.Tensor:
    if padding in (Padding.ZEROS, Padding.BORDER):
        return point
    if padding not in (Padding.REFLECTION, Padding.MIRROR):
        raise fallback.unknown("padding", padding, "torch backend")
    edge = 0.5 if padding == Padding.REFLECTION else 0.0
    period, shifted = max(2 * (size - 1) + 4 * edge, 1), point + edge
    return (shifted - period * (shifted / period).round()).abs() - edge


def _gather(data: torch.Tensor, points: Sequence[torch.Tensor]) -> torch.Tensor:
    """The voxels at whole-numbered `points`, and 0 for those outside."""
    indices: list[slice | torch.Tensor] = [slice(None)]
    outside = torch.zeros_like(points[0], dtype=torch.bool)
    for point, size in zip(points, data.shape[1:], strict=True):
        inside = point.clamp(0, size - 1)
        outside |= inside != point
        indices.append(inside.long())
    return data[tuple(indices)].masked_fill_(outside, 0)


def apply_filter(data: torch.Tensor, op: Filter, crop: View | None) -> torch.Tensor:
    crop = crop or View.whole(op.shape)
    result, divisor = movable(data), None
    fill = movable(torch.tensor(op.fill, dtype=torch.float64, device="cpu").to(data.dtype)).item()
    for axis, (taps, start, size) in enumerate(zip(op.taps, crop.starts.tolist(), crop.shape, strict=True), 1):
        used = taps.pick(np.arange(start, start + size))
        along = (-1, *[1] * (data.ndim - 1 - axis))
        result = _filter_axis(result, used, axis, along, fill)
        if used.divisor is not None:
            part = transfer.upload([torch.from_numpy(used.divisor).to(data.dtype)], data.device)[0].view(along)
            divisor = part if divisor is None else divisor * part
    return restored(result if divisor is None else result / divisor, data)


def _filter_axis(data: torch.Tensor, taps: Taps, axis: int, along: tuple[int, ...], fill: float) -> torch.Tensor:
    weights = np.ones((1, len(taps)), np.float32) if taps.weights is None else taps.weights.astype(np.float32)
    steps = np.arange(len(weights))[:, None]
    reached = taps.first + steps
    indices = reached.clip(0, data.shape[axis] - 1)
    tables = [torch.from_numpy(table) for table in (indices, (steps >= taps.count) | (indices != reached), weights)]
    total = None
    for index, unused, weight in zip(*transfer.upload(tables, data.device), strict=True):
        term = data.index_select(axis, index).masked_fill_(unused.view(along), fill)
        if taps.weights is not None:
            term = term * weight.view(along)
        total = term if total is None else total.add_(term)
    assert total is not None, "taps have at least one weight"
    return total


@full_precision()
def sample(source: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Torch's `affine_grid` and `grid_sample`, without the coordinates of all voxels at once."""
    theta, shape, sampling = grid
    theta, *axes = transfer.upload([theta, *grid.axes()], source.device)
    source, rank = source.to(theta.dtype), len(shape)
    theta = theta.double() if theta.is_cuda else theta  # so that not even the last digit depends on TF32
    result = source.new_empty((len(source), *shape), dtype=torch.float32)
    height = max(1, (_GRID_SLAB_ON_CPU if source.is_cpu else _GRID_SLAB_ON_DEVICE) // math.prod(shape[1:]))
    base = theta.new_ones((min(height, shape[0]), *shape[1:], rank + 1))
    for axis in range(1, rank):
        base[..., rank - 1 - axis] = axes[axis].view(-1, *[1] * (rank - 1 - axis))
    for top in range(0, shape[0], height):
        part = base[: shape[0] - top]
        part[..., rank - 1] = axes[0][top : top + height].view(-1, *[1] * (rank - 1))
        points = part.view(1, -1, rank + 1).bmm(theta.T[None]).to(source.dtype)
        result[:, top : top + height] = sampling(source, points.view(*part.shape[:-1], rank))
    return result
