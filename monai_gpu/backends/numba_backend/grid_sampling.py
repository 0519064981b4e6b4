"""torch's `affine_grid` and `grid_sample` for a volume as one warp, whose coordinates have torch's rounding errors."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from monai_gpu.backends import encoding, table, torch_backend
from monai_gpu.backends.numba_backend import recipes
from monai_gpu.backends.numba_backend.threads import launch
from monai_gpu.backends.numba_backend.vectors import LANES
from monai_gpu.core.backend import Grid, Job, Sampling
from monai_gpu.core.ops import Padding, Warp
from monai_gpu.core.stages import Pass
from monai_gpu.core.tensors import Tensors, is_ordinary
from monai_gpu.core.views import View
from monai_gpu.utils.memory import allocate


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
    mode, padding, corners, _ = grid.sampling
    theta, shape, size = grid.theta.numpy()[::-1], np.array(grid.shape), np.array(source.shape[1:])
    slopes = theta[:, 2::-1] * size[:, None] / shape
    axes = np.lexsort((-(source.stride()[1:] @ np.abs(slopes)), shape > 1))
    result = allocate((len(source), *shape[axes].tolist()), torch.float32, source.device)
    matrix = np.eye(4)
    matrix[:3, :3] = slopes[:, axes]  # which says what to prefetch
    warp = Warp(tuple(result.shape[1:]), matrix, mode == "linear", padding)
    stage = Pass(1, (len(source),), View.whole(tuple(source.shape[1:])), result.dtype, torch.float64, warp)
    job = Job(Tensors.of([source]), stage, Tensors.of([result]))
    made = encoding.encode_jobs([job])
    floats = [np.c_[theta, size - corners, [not corners] * 3].ravel(), *grid.axes(), np.zeros(LANES)]
    starts, places = 7 + np.cumsum(list(map(len, floats[:3]))), np.argsort(axes)
    made.rows[0][0, table.DISPLACEMENT] = made.add(np.hstack([starts, places, fuses, np.hstack(floats).view(np.int64)]))
    recipe = recipes.for_kernel(table.kernel_of(job), recipes.NO_PROGRAM, "grid")
    launch(made, recipe, result.numel(), 0, job)
    return result.permute(0, *(1 + places).tolist())
