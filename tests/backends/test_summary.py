import math

import pytest
import torch

from monai_gpu import backends
from monai_gpu.backends import torch_backend


@pytest.mark.parametrize("parts", [1, 3, 300])
@pytest.mark.parametrize("channel_wise", [False, True])
def test_summaries_equal_the_reference(engine, channel_wise, parts):
    voxels = torch.randn(6, 2, parts, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 50
    voxels[1], voxels[2, 0, -1, 0], voxels[3, 1, 0, 2] = 0.1, math.nan, math.inf
    finite = voxels.nan_to_num(50, math.inf)
    distances = voxels - finite.nan_to_num(0, 0).mean(-1, keepdim=True)
    sums = torch.full_like(voxels[..., 0], 5), voxels.sum(-1), distances.square().sum(-1)
    moments = torch.stack([*sums, finite.amin(-1), finite.amax(-1)], -1)
    moments[4:] = torch.tensor([0, 0, 0, math.inf, -math.inf])
    moments[5, :, 0] = torch.tensor([1, 3, 0, 3, 3])
    found = backends.load(engine.name).summarise(moments.to(engine.device), channel_wise).cpu()
    torch.testing.assert_close(found, torch_backend.summarise(moments, channel_wise), equal_nan=True)
