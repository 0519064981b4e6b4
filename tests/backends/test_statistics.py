"""Means and deviations of data whose offset dwarfs its spread."""

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose
from monai_gpu.core.ops import Statistic
from tests.backends import oracle
from tests.backends.harness import voxels
from tests.backends.test_pointwise import measure

SPREADS = [Statistic.STD, Statistic.SAMPLE_STD, Statistic.STD_OR_ONE]


@pytest.mark.parametrize(("channel_wise", "nonzero"), [(False, False), (True, True)])
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.float64, 1e9), (torch.float32, -(2**24) + 200), (torch.int32, 2**31 - 200)], ids=str
)
def test_a_large_offset_changes_no_spread(engine, dtype, offset, channel_wise, nonzero):
    """Some parts are flat, some are empty, and their means differ."""
    small = (voxels((2, 17, 5, 11), torch.float64) / 50).round()
    small[0, :8], small[1, 8:] = 3, small[1, 8:] + 4
    x = (small + offset).to(dtype)
    if nonzero:
        x[1, :8] = x[:, :, 0] = 0
    expected = oracle.statistics((small + 100) * (x != 0), channel_wise, nonzero)
    found = measure(engine, [x], None, channel_wise, nonzero)[0]
    torch.testing.assert_close(found[:, SPREADS], expected[:, SPREADS], rtol=1e-6, atol=0)
    means = expected[:, Statistic.MEAN] - 100 + offset
    torch.testing.assert_close(found[:, Statistic.MEAN], means, rtol=0, atol=1e-6)


def test_parts_far_from_each_other_and_from_zero(engine, gpu_tiles):
    x = voxels((2, 9, 40, 33), torch.float64) + torch.arange(9.0).view(9, 1, 1) * 50
    x[1] += 1e12
    found = measure(engine, [x])[0, :, Statistic.SAMPLE_STD]
    torch.testing.assert_close(found, (x - x[:, :1, :1, :1]).std((1, 2, 3)), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("make", "dtype", "offset"),
    [
        (lambda: mt.RandAdjustContrast(1.0, (1.5, 2.5), retain_stats=True), torch.float64, 1e9),
        (lambda: mt.RandStdShiftIntensity((1, 2), 1.0, True, True, dtype="float64"), torch.float64, -1e10),
    ],
    ids=["contrast", "shift"],
)
def test_steps_that_measure_equal_monai(engine, make, dtype, offset):
    x = (voxels((2, 12, 13), torch.float64) * 0.4 + offset).to(dtype)
    found = BatchCompose([make()], strict=True, backend=engine.name).set_random_state(0)([x.to(engine.device)])
    expected = mt.Compose([make()]).set_random_state(0)(x.clone())
    torch.testing.assert_close(found[0].cpu(), expected, rtol=0, atol=1e-4)


def test_relative_rician_noise_is_as_strong_at_any_offset(engine):
    x, noises = voxels((1, 12, 13), torch.float64).to(engine.device), []
    for offset in (1e7, 1e10):
        step = mt.RandRicianNoise(1.0, std=0.1, relative=True, sample_std=False, dtype="float64")
        noises.append(BatchCompose([step], strict=True, backend=engine.name).set_random_state(0)([x + offset]) - offset)
    assert (noises[0] - x).std().item() == pytest.approx(0.1 * x.std().item(), rel=0.2)
    torch.testing.assert_close(*noises, rtol=0, atol=1e-4)


def test_normalised_float32_has_a_deviation_of_one(engine):
    x = (voxels((2, 60, 70)) > 98).float() + (2**24 - 2)
    step = mt.NormalizeIntensity(nonzero=True, channel_wise=True)
    found = BatchCompose([step], strict=True, backend=engine.name)([x.to(engine.device)])
    assert found[0].flatten(1).std(1, correction=0).tolist() == pytest.approx([1, 1], abs=1e-5)
