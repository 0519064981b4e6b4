"""What is kept between batches is bounded in bytes, however the sizes of images vary."""

import gc
import tracemalloc

import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu import BatchCompose
from monai_gpu.utils import caching

LIMIT = 1 << 20


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(caching, "_MOST_BYTES", LIMIT)
    caching._make_room(LIMIT + 1)
    monkeypatch.setattr(caching, "_bytes", 0)


def test_results_are_kept_until_all_caches_together_are_full():
    single, pair = caching.array_cache(8)(np.zeros), caching.array_cache(8)(lambda size: (np.zeros(size), "text"))
    first = single(LIMIT // 16)
    second = pair(LIMIT // 16)
    assert single(LIMIT // 16) is first
    assert pair(LIMIT // 16) is second
    latest = pair(1)
    assert single(LIMIT // 16) is not first
    assert pair(1) is latest


STEPS = [
    mt.RandZoom(1.0, 0.7, 1.4, mode="bilinear"),
    mt.RandZoom(1.0, 0.7, 1.4, mode="nearest", keep_size=False),
    mt.Resize((4, 9000), mode="area"),
    mt.SpatialPad((4, 9000), mode="edge"),
    mt.RandAffine(0.0, spatial_size=(4, 9000), mode="nearest"),
    mt.RandGaussianSmooth((1, 3), (1, 3), prob=1.0),
    mt.RandBiasField(prob=1.0),
    mt.RandSimulateLowResolution(1.0, upsample_mode="bilinear"),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_images_of_varied_widths_leave_little_behind(step):
    chain, image = BatchCompose([step], strict=True).set_random_state(0), torch.rand(1, 4, 9000)
    chain([image[..., :7000]])
    tracemalloc.start()
    try:
        for width in range(8000, 8040):
            chain([image[..., :width]])
        gc.collect(0)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * LIMIT  # the latest result may have parts that were counted before the caches were emptied
