"""torch's `affine_grid` and `grid_sample`, without the coordinates of all voxels at once."""

from __future__ import annotations

import math

import torch

from monai_gpu.core.ops.grids import Grid
from monai_gpu.utils import transfer
from monai_gpu.utils.precision import full_precision

_SLAB_VOXELS = {"cpu": 1 << 15}  # whose coordinates stay in the cache
_DEVICE_SLAB_VOXELS = 1 << 23


@full_precision()
def sample(source: torch.Tensor, grid: Grid) -> torch.Tensor:
    theta, shape, sampling = grid
    theta, *axes = transfer.upload([theta, *grid.axes()], source.device)
    source, rank = source.to(theta.dtype), len(shape)
    theta = theta.double() if theta.is_cuda else theta  # so that not even the last digit depends on TF32
    result = source.new_empty((len(source), *shape), dtype=torch.float32)
    height = max(1, _SLAB_VOXELS.get(source.device.type, _DEVICE_SLAB_VOXELS) // math.prod(shape[1:]))
    base = theta.new_ones((min(height, shape[0]), *shape[1:], rank + 1))
    for axis in range(1, rank):
        base[..., rank - 1 - axis] = axes[axis].view(-1, *[1] * (rank - 1 - axis))
    for top in range(0, shape[0], height):
        part = base[: shape[0] - top]
        part[..., rank - 1] = axes[0][top : top + height].view(-1, *[1] * (rank - 1))
        points = part.view(1, -1, rank + 1).bmm(theta.T[None]).to(source.dtype)
        result[:, top : top + height] = sampling(source, points.view(*part.shape[:-1], rank))
    return result
