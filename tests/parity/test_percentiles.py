"""Percentiles equal MONAI's to the last bit, on each way of finding them."""

import math

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.transforms.utils_pytorch_numpy_unification import percentile

from monai_gpu import BatchCompose
from monai_gpu.backends import torch_backend
from monai_gpu.lowering.intensity.percentiles import percentiles
from tests.parity.harness import check_parity

WANTED = (0, 0.05, 0.5, 33.3, 50, 99.5, 100)
SMALL, SAMPLED, LARGE = (1, 9, 11, 7), (1, 40, 50, 30), (1, 101, 100, 103)


def ct(shape, dtype=torch.float32):
    """Half of it is air, and the rest varies along one axis."""
    rng = np.random.default_rng(0)
    values = (rng.normal(0, 100, shape) + np.linspace(-300, 300, shape[-1])).clip(-1000)
    return torch.from_numpy(np.where(rng.random(shape) < 0.5, -1024, values)).to(dtype)


def assert_monais(image, stored=None):
    want = torch.stack([percentile(image, one) for one in WANTED])
    got = percentiles(image if stored is None else stored, WANTED, image.dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1, 1), SMALL, SAMPLED, LARGE])
def test_every_size(shape, dtype):
    assert_monais(ct(shape, dtype))


def test_integers_and_a_transposed_window_of_narrow_voxels():
    stored = ct((1, 110, 100, 103), torch.int16).permute(0, 3, 2, 1)[..., 3:-2]
    assert_monais(stored)
    assert_monais(stored.float(), stored)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [SMALL, SAMPLED])
def test_special_values(shape, special):
    image = ct(shape)
    image[0, 3, 4, 5] = special
    assert_monais(image)


def test_a_misleading_sample_costs_only_time(monkeypatch):
    monkeypatch.setattr(torch_backend, "_MARGIN", 0.0)
    assert_monais(ct(SAMPLED))


@pytest.mark.parametrize("special", [0.0, math.nan])
def test_the_way_of_accelerators(special):
    image = ct(SMALL)
    image[0, 3, 4, 5] = special
    assert_monais(image, image.clone().requires_grad_())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_large_integer_images_are_scaled_and_clipped_as_in_monai(dtype):
    samples = [{"image": (ct(LARGE) / 8).abs().to(dtype)}]
    check_parity(lambda: [mt.ScaleIntensityRangePercentilesd("image", 5, 40, 0, 1, clip=True)], samples, seeds=(0,))
    check_parity(lambda: [mt.ClipIntensityPercentilesd("image", 5, 40)], samples, seeds=(0,))


def test_equal_percentiles_only_shift_and_warn():
    step, image = mt.ScaleIntensityRangePercentiles(1, 30, 0.5, 1, clip=True), ct(SMALL)
    with pytest.warns(Warning, match="Divide by zero"):
        want = step(image)
    with pytest.warns(Warning, match="Divide by zero"):
        assert torch.equal(BatchCompose([step], strict=True)([image])[0], want)
