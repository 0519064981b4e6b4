"""torch's `affine_grid` and `grid_sample` for a volume in one kernel, with their float64 sums in their order."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from monai_gpu.backends import table, torch_backend
from monai_gpu.backends.numba_backend.compiling import inline, names, piece
from monai_gpu.backends.numba_backend.memory import claim, gather, load, on_stack, pointer, store
from monai_gpu.backends.numba_backend.threads import Read, call, threads_for
from monai_gpu.backends.numba_backend.tiles import words
from monai_gpu.backends.numba_backend.vectors import LANES, convert, floor, greatest, least, multiply_add, rint, where
from monai_gpu.core.ops import Padding
from monai_gpu.core.ops.resampling import Grid, Sampling
from monai_gpu.core.tensors import is_ordinary
from monai_gpu.utils.memory import allocate

_VOXELS_PER_THREAD = 1 << 14
_ROWS_PER_CLAIM = 32
_PLACES = 2 * LANES

# A request. The result's axes are visited in the order of `_AXES`, which its memory has too.
_CLAIMED, _SOURCE, _TARGET, _CHANNELS, _BORDER, _CORNERS, _FUSES, _CHANNEL_STRIDE = range(8)
_STRIDES, _SIZE, _AXES, _LENGTHS, _POINTS, _THETA = range(8, 24, 3)


def sample(source: torch.Tensor, grid: Grid) -> torch.Tensor:
    sampling = grid.sampling
    has_kernel = sampling.dtype is torch.float64 and sampling.padding is not Padding.REFLECTION and len(grid.shape) == 3
    if has_kernel and source.dtype in table.DTYPES and is_ordinary(source) and (fuses := _torch_fuses()) is not None:
        return _in_kernel(source, grid, fuses)
    return torch_backend.sample(source, grid)


@cache
def _torch_fuses() -> bool | None:
    """Whether torch multiplies a point by `theta` with fused multiply-adds. None if the kernel cannot do as it does.

    That is up to its BLAS: MKL does on Intel's CPUs, and not on AMD's. The probe's points lie within a rounding error
    of ties between voxels.
    """
    size, shape, zooms = np.array([29, 11, 47]), np.array([19, 21, 18]), np.array([1.5, 0.5, 2.5])
    scales, offsets = zooms * shape / size, (zooms * (shape - 1) + 1) / size - 1
    theta = np.c_[np.diag(scales[::-1]), offsets[::-1]] + np.sin(np.arange(12.0)).reshape(3, 4) * 1e-16
    sampling = Sampling("nearest", Padding.BORDER, False, torch.float64)
    grid = Grid(torch.from_numpy(theta), tuple(shape.tolist()), sampling)
    voxels = torch.arange(int(size.prod()), dtype=torch.float32, device="cpu").view(1, *size)
    wanted = torch_backend.sample(voxels, grid)
    return next((fuses for fuses in (True, False) if torch.equal(_in_kernel(voxels, grid, fuses), wanted)), None)


def _in_kernel(source: torch.Tensor, grid: Grid, fuses: bool) -> torch.Tensor:
    """The result lies in memory in the order that suits `source`. With `fuses`, products are added unrounded."""
    (mode, padding, corners, _), points = grid.sampling, grid.axes()
    linear, border = mode == "linear", padding is Padding.BORDER
    matrix, shape = grid.theta.numpy()[::-1], np.array(grid.shape)
    steps = (np.abs(matrix[:, 2::-1]).T * source.shape[1:] / shape[:, None]) @ source.stride()[1:]
    axes = np.lexsort((-steps, shape > 1))
    result = allocate((len(source), *shape[axes].tolist()), torch.float32, source.device)
    padded = [Read(np.pad(axis.numpy(), (0, LANES), "edge"), np.float64) for axis in points]
    head = 0, source, result, len(source), *map(int, (border, corners, fuses)), *source.stride(), *source.shape[1:]
    kernel, threads = sampler(*names(source.dtype), linear), threads_for(result.numel() // _VOXELS_PER_THREAD)
    call(kernel, threads, *head, *axes, *shape[axes], *padded, *matrix.ravel().tolist())
    return result.permute(0, *(1 + np.argsort(axes)).tolist())


@inline
def _coordinate(request: Any, theta: Any, axis: int, first: Any, second: Any, third: Any) -> Any:
    """Along one axis of the source, for the points whose own coordinates are given."""
    row, size = theta + 4 * axis, float(request[_SIZE + axis])
    if request[_FUSES]:
        unit = multiply_add(first, row[2], multiply_add(second, row[1], third * row[0])) + row[3] + 1.0
    else:
        unit = third * row[0] + second * row[1] + first * row[2] + row[3] + 1.0
    point = unit * 0.5 * (size - 1) if request[_CORNERS] else (unit * size - 1.0) * 0.5
    return least(greatest(point, 0.0), size - 1) if request[_BORDER] else least(greatest(point, -2.0), size + 1)


@inline
def _place(request: Any, axis: int, index: Any) -> tuple[Any, Any]:
    """The offset of whole-numbered coordinates, which are moved inside, and whether they were inside."""
    inside = least(greatest(index, 0.0), float(request[_SIZE + axis] - 1))
    return inside * float(request[_STRIDES + axis]), inside == index


@inline
def _neighbours(request: Any, axis: int, point: Any) -> tuple[Any, Any, Any, Any]:
    """The offsets of the two voxels around `point`, and their weights."""
    low = floor(point)
    (below, has_below), (above, has_above) = _place(request, axis, low), _place(request, axis, low + 1.0)
    return below, above, where(has_below, low + 1.0 - point, 0.0), where(has_above, point - low, 0.0)


@inline
def _fetch(voxels: Any, places: Any, offsets: Any) -> Any:
    store(places, convert(offsets, places))
    return gather(voxels, places)


@inline
def _blend(voxels: Any, places: Any, start: Any, along: Any) -> Any:
    below, above = _fetch(voxels, places, start + along[0]), _fetch(voxels, places + LANES, start + along[1])
    return multiply_add(below, along[2], above * along[3])


@inline
def _linear(request: Any, voxels: Any, places: Any, deep: Any, down: Any, across: Any) -> Any:
    z, y, x = _neighbours(request, 0, deep), _neighbours(request, 1, down), _neighbours(request, 2, across)
    near = multiply_add(_blend(voxels, places, z[0] + y[0], x), y[2], _blend(voxels, places, z[0] + y[1], x) * y[3])
    far = multiply_add(_blend(voxels, places, z[1] + y[0], x), y[2], _blend(voxels, places, z[1] + y[1], x) * y[3])
    inside = (z[2] + z[3] > 0.0) & (y[2] + y[3] > 0.0) & (x[2] + x[3] > 0.0)
    return where(inside, multiply_add(near, z[2], far * z[3]), 0.0)


@inline
def _nearest(request: Any, voxels: Any, places: Any, deep: Any, down: Any, across: Any) -> Any:
    z, y, x = _place(request, 0, rint(deep)), _place(request, 1, rint(down)), _place(request, 2, rint(across))
    return where(z[1] & y[1] & x[1], _fetch(voxels, places, z[0] + y[0] + x[0]), 0.0)


@inline
def _own(request: Any, axis: int, plane: int, row: int, column: int) -> Any:
    """The coordinates along one axis of the result, for a vector of its voxels."""
    points = pointer(request[_POINTS + axis], "float64", "float64")
    if axis == request[_AXES + 2]:
        return load(points + column)
    return convert(points[plane if axis == request[_AXES] else row], points)


@piece
def sampler(dtype: str, linear: bool) -> Callable[..., None]:
    value_at = _linear if linear else _nearest

    def walk(address: int) -> None:
        request, theta = words(address), pointer(address, "float64", "float64") + _THETA
        places, last = on_stack(_PLACES, "int64"), on_stack(LANES, "float64")
        height, width = request[_LENGTHS + 1], request[_LENGTHS + 2]
        rows = request[_LENGTHS] * height
        for _ in range(0, rows, _ROWS_PER_CLAIM):
            top = claim(request + _CLAIMED) * _ROWS_PER_CLAIM
            for c in range(request[_CHANNELS]):
                voxels = pointer(request[_SOURCE], dtype, "float64") + c * request[_CHANNEL_STRIDE]
                for line in range(top, min(top + _ROWS_PER_CLAIM, rows)):
                    results = pointer(request[_TARGET], "float32", "float64") + (c * rows + line) * width
                    plane, row = line // height, line % height
                    for step in range(0, width, LANES):
                        x = max(min(step, width - LANES), 0)
                        a, b = _own(request, 0, plane, row, x), _own(request, 1, plane, row, x)
                        d = _own(request, 2, plane, row, x)
                        deep, down = _coordinate(request, theta, 0, a, b, d), _coordinate(request, theta, 1, a, b, d)
                        found = value_at(request, voxels, places, deep, down, _coordinate(request, theta, 2, a, b, d))
                        if width >= LANES:
                            store(results + x, found)
                        else:
                            store(last, found)
                            for i in range(width):
                                results[i] = last[i]

    return walk
