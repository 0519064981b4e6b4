"""Large volumes whose axes lie in memory in any order, on the CPU kernels against torch."""

import itertools

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose
from monai_gpu.core import executor, stages
from monai_gpu.core.executor import run_in_slabs
from tests.parity.harness import plain

CHAINS = {
    "copy": lambda: [mt.Identity()],
    "flips and a turn": lambda: [mt.Flip((0, 2)), mt.Rotate90(1, (0, 1))],
    "crop and scale": lambda: [
        mt.CenterSpatialCrop((67, 60, 47)),
        mt.NormalizeIntensity([1, 2], [3, 4], channel_wise=True),
    ],
    "take": lambda: [mt.Flip(0), mt.Spacing((1.1, 0.7, 0.9), mode="nearest"), mt.Flip((1, 2))],
    "pad": lambda: [mt.SpatialPad(75, value=3), mt.CenterSpatialCrop(73), mt.Rotate90(1, (0, 2))],
    "filter": lambda: [mt.ScaleIntensity(), mt.Spacing((1.1, 0.7, 0.9)), mt.ShiftIntensity(1), mt.Flip(2)],
    "noise": lambda: [mt.RandGaussianNoise(1.0)],
    "noise for some, turned": lambda: [mt.RandGaussianNoise(0.7), mt.Flip(0), mt.Rotate90(2, (0, 2))],
    "filter and noise": lambda: [mt.GaussianSmooth(0.6), mt.RandRicianNoise(1.0), mt.Flip(1)],
    "field": lambda: [mt.ScaleIntensityRange(0, 100, 0, 1), mt.RandBiasField(prob=1.0), mt.Flip(2)],
    "boxes": lambda: [mt.RandCoarseDropout(4, (9, 20, 31), fill_value=7, prob=1.0), mt.Rotate90(1, (0, 2))],
}


def laid_out(shape, order, dtype):
    voxels = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    return MetaTensor(voxels.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist()))


def assert_as_torch(make, images):
    got, want = (BatchCompose(make(), backend=name).set_random_state(0)(images) for name in ("numba", "torch"))
    torch.testing.assert_close(plain(got), plain(want), atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", CHAINS.values(), ids=list(CHAINS))
def test_every_order_of_the_axes(make):
    orders = [(0, *order) for order in itertools.permutations((1, 2, 3))] + [(3, 2, 1, 0)]
    assert_as_torch(make, [laid_out((2, 70, 77, 50), order, torch.float32) for order in reversed(orders)])


@pytest.mark.parametrize(
    ("order", "backend"), [((0, 3, 2, 1), "numba"), ((0, 1, 2, 3), "numba"), ((0, 2, 1), "torch")], ids=str
)
def test_pointwise_ops_and_a_filter_in_slabs(order, backend, monkeypatch):
    image = laid_out((2, 100, 110, 101) if len(order) > 3 else (2, 1100, 1001), order, torch.int16)
    swap = mt.Transpose((0, 2, 1, 3)[: len(order)])
    before = [mt.CenterSpatialCrop(1050), mt.Flip(0), mt.NormalizeIntensity(channel_wise=True), swap]
    after = [mt.CenterSpatialCrop(1000), mt.ShiftIntensity(1), mt.Rotate90(3), mt.Flip()]
    for middle in (
        mt.Spacing((1.1, 0.9, 1.2)),
        mt.Spacing(0.9, mode="nearest"),
        mt.BorderPad(9, value=3),
        mt.GaussianSmooth(),
    ):
        chain, calls = BatchCompose([*before, middle, *after], backend=backend), []
        want = chain([image])
        with monkeypatch.context() as patch:
            for module in (stages, executor):
                patch.setattr(module, "SLAB_VOXELS", 1 << 17)
            patch.setattr(executor, "run_in_slabs", lambda *given: calls.append(run_in_slabs(*given)))  # noqa: B023
            torch.testing.assert_close(plain(chain([image])), plain(want), atol=1e-5, rtol=0)
        assert calls


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1, 600, 501), (81, 70, 50), (1, 17, 1000, 16), (20, 30, 31, 18)], ids=str)
def test_fortran_order(shape, dtype):
    assert_as_torch(lambda: [mt.Flip(0)], [laid_out(shape, tuple(reversed(range(len(shape)))), dtype)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0)], ids=str)
def test_pictures_whose_colours_lie_together(order, dtype):
    for steps in (
        [mt.Flip(1)],
        [mt.Flip(0), mt.NormalizeIntensity([1, 2, 3], [3, 4, 5], channel_wise=True)],
        [mt.Resize((70, 50), mode="bilinear")],
        [mt.Resize((9, 50), mode="nearest")],
    ):
        assert_as_torch(steps.copy, [laid_out((3, 301, 333), order, dtype)])


@pytest.mark.parametrize("make", CHAINS.values(), ids=list(CHAINS))
def test_rows_of_one_batch_in_different_orders(make):
    orders = (0, 1, 2, 3), (0, 3, 2, 1), (0, 1, 3, 2), (3, 2, 1, 0), (1, 2, 3, 0)
    assert_as_torch(make, [laid_out((2, 70, 65, 61), order, torch.float32) for order in orders])
