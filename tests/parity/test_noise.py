"""Gaussian noise equals MONAI's in distribution only."""

import math

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose
from tests.parity.harness import plain

SHAPE = (2, 24, 40, 50)


def noise(steps, count=4, seed=0, **options):
    samples = [{"a": torch.zeros(SHAPE), "b": torch.zeros(SHAPE)} for _ in range(count)]
    batch = BatchCompose(steps, strict=True, **options).set_random_state(seed)(samples)
    return plain(batch["a"]).double(), plain(batch["b"]).double()


def fixed(keys="a"):
    return mt.RandGaussianNoised(keys, 1.0, mean=2.0, std=3.0, sample_std=False)


def assert_uncorrelated(x, y):
    assert abs(torch.corrcoef(torch.stack([x.flatten(), y.flatten()]))[0, 1]) < 4.5 / math.sqrt(x.numel())


def test_it_is_normal():
    z = ((noise([fixed()])[0] - 2) / 3).flatten().sort().values
    empirical = torch.arange(len(z)) / len(z)
    assert (torch.special.ndtr(z) - empirical).abs().max() < 1.95 / math.sqrt(len(z))  # Kolmogorov, p = 0.001
    assert (z.abs() > 3.5).sum() == pytest.approx(len(z) * math.erfc(3.5 / math.sqrt(2)), rel=0.3)


def test_voxels_channels_samples_steps_and_seeds_are_independent():
    field = noise([fixed()])[0]
    for axis, size in enumerate(field.shape):
        assert_uncorrelated(field.narrow(axis, 0, size - 1), field.narrow(axis, 1, size - 1))
    assert_uncorrelated(field, noise([fixed()], seed=1)[0])
    assert_uncorrelated(*noise([fixed("a"), fixed("b")]))


def test_the_gate_and_the_drawn_std_are_distributed_as_in_monai():
    samples = [{"a": torch.zeros(1, 32, 32)}] * 600
    ours = BatchCompose([mt.RandGaussianNoised("a", 0.5, std=2.0)]).set_random_state(0)(samples)
    stds = plain(ours["a"]).flatten(1).std(1)
    stock = mt.Compose([mt.RandGaussianNoised("a", 0.5, std=2.0)]).set_random_state(0)
    assert (stds > 0).tolist() == [bool(stock(sample)["a"].any()) for sample in samples]
    drawn = stds[stds > 0].sort().values / 2
    assert (drawn - torch.linspace(0, 1, len(drawn))).abs().max() < 1.95 / math.sqrt(len(drawn))


def test_keys_share_one_field_which_later_geometry_carries_along():
    a, b = noise(
        [fixed(["a", "b"]), mt.Rotate90d("b", 1, (0, 2)), mt.SpatialCropd("b", roi_start=(3, 2), roi_end=(9, 9))]
    )
    assert torch.equal(b, a.rot90(1, (2, 4))[:, :, 3:9, 2:9])


def test_the_field_depends_on_the_seed_alone():
    torch.testing.assert_close(noise([fixed()], backend="torch")[0], noise([fixed()])[0], atol=1e-3, rtol=0)
