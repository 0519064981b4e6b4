"""NumPy 1 on Windows gives 32 bits to integers of no stated dtype, and kernels read addresses and offsets as 64."""

import sys

import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu import BatchCompose
from monai_gpu.backends import numba_backend
from monai_gpu.core.ops import Filter, Taps
from monai_gpu.core.stages import Contest
from tests.parity.harness import KEYS, assert_same, scan
from tests.parity.table import ROWS

MAKERS = ["arange", "array", "asarray", "full", "zeros", "ones", "empty", "indices"]
GIVE_NUMPYS_INTEGERS = ("FgBgToIndices", "BoundingRect")


def as_on_windows(make):
    def narrow(*arguments, **options):
        result = make(*arguments, **options)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("monai_gpu")
        given = [*arguments, *options.values()]
        if not is_ours or result.dtype != np.int64 or any(one is np.int64 or hasattr(one, "dtype") for one in given):
            return result
        fits = make.__name__ == "empty" or not result.size or np.abs(result).max() < 2**31
        return result.astype(np.int32) if fits else result

    return narrow


def narrow(monkeypatch):
    for name in MAKERS:
        monkeypatch.setattr(np, name, as_on_windows(getattr(np, name)))


@pytest.mark.parametrize("row", [row for row in ROWS if row.name not in GIVE_NUMPYS_INTEGERS], ids=str)
def test_every_step(row, monkeypatch):
    form, rank = row.forms[-1], row.ranks[-1]
    first, second = (BatchCompose([row.transform(form, rank)]).set_random_state(0) for _ in range(2))
    samples = row.samples(form, rank)
    with monkeypatch.context() as patch:
        narrow(patch)
        got = first(samples)
    assert_same(got, second(samples))


def test_samples_of_unequal_size_between_two_passes(monkeypatch):
    steps = [mt.GaussianSmoothd("image", 1), mt.NormalizeIntensityd("image"), mt.CenterSpatialCropd(KEYS, 5)]
    samples = [scan((9, 8 + seed), seed) for seed in range(3)]
    want = BatchCompose(steps)(samples)
    narrow(monkeypatch)
    assert_same(BatchCompose(steps)(samples), want)


def test_an_argmax_between_voxels(monkeypatch):
    scores = torch.rand(3, 6, 7, 40, generator=torch.Generator().manual_seed(0))
    want = ((scores[:, 1:] + scores[:, :-1]) / 2).argmax(0, keepdim=True)
    narrow(monkeypatch)
    halves = Taps(np.arange(5), np.full(5, 2), np.full((2, 5), 0.5, np.float32))
    same = [Taps(np.arange(side), np.ones(side, int), np.ones((1, side), np.float32)) for side in (7, 40)]
    got = numba_backend.argmax(scores, Contest([Filter((halves, *same))], (5, 7, 40), torch.float32, False))
    assert torch.equal(got.long(), want)
