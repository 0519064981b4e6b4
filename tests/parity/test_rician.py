"""Rician noise equals MONAI's in distribution only."""

import math

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose
from tests.parity.harness import plain
from tests.parity.test_noise import assert_uncorrelated


def both(samples, **options):
    def step():
        return [mt.RandRicianNoised(["a", "b"], **options)]

    stock = mt.Compose(step()).set_random_state(0)
    want = torch.stack([plain(stock({key: x.clone() for key, x in one.items()})["a"]) for one in samples])
    got = BatchCompose(step(), strict=True).set_random_state(0)(samples)
    return plain(got["a"]), plain(got["b"]), want


def assert_same_distribution(x, y):
    """Kolmogorov and Smirnov's test, at p = 0.001."""
    x, y = x.flatten().sort().values, y.flatten().sort().values
    gap = (torch.searchsorted(y, x, right=True) - torch.searchsorted(x, x, right=True)).abs().max() / len(x)
    assert gap < 1.95 * math.sqrt(2 / len(x))


@pytest.mark.parametrize(
    "options",
    [
        {"mean": 0.5, "std": 2.0},
        {"std": 0.7, "relative": True},
        {"mean": (1.0, -2.0), "std": (0.3, 1.5), "relative": True, "channel_wise": True},
    ],
    ids=str,
)
def test_values_are_distributed_as_in_monai(options):
    image = torch.zeros(2, 200, 200)
    image[0, 100:], image[1, 100:] = 3, 8
    a, b, want = both([{"a": image, "b": image}], prob=1.0, sample_std=False, **options)
    for part in [(0, channel, rows) for channel in (0, 1) for rows in (slice(100), slice(100, None))]:
        assert_same_distribution(a[part], want[part])
        assert_uncorrelated(a[part], b[part])
    assert_uncorrelated(a[0, 0, :100], a[0, 1, :100])


@pytest.mark.parametrize("channel_wise", [False, True])
def test_the_gate_and_the_drawn_std_are_distributed_as_in_monai(channel_wise):
    image = torch.zeros(2, 16, 16)
    got, _, want = both([{"a": image, "b": image}] * 300, prob=0.6, std=2.0, channel_wise=channel_wise)
    got, want = got.mean((2, 3)), want.mean((2, 3))
    assert torch.equal(got > 0, want > 0)
    assert_same_distribution(got[:, 0], want[:, 0])
    assert_same_distribution(got.diff(), want.diff())
