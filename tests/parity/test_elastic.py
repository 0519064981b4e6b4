"""Elastic deformation equals MONAI's in distribution, and exactly once both are given the same numbers."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.networks.layers import gaussian_1d

from monai_gpu import BatchCompose
from monai_gpu.core.ops import Dense
from monai_gpu.lowering.spatial import deformations
from tests.backends.engines import ENGINES
from tests.parity.harness import KEYS, SIZES, check_parity, plain, scan

MODES = ("bilinear", "nearest")
AFFINE = {"rotate_range": (0.4, 0.3, 0.2), "scale_range": (0.2, 0.2, 0.2), "translate_range": (2, 2)}


def indices(size):
    return torch.stack(torch.meshgrid(*[torch.arange(float(side)) for side in size], indexing="ij"))


def elastic(rank, **options):
    if rank == 2:
        return mt.Rand2DElasticd(KEYS, (5, 6), (0.5, 1), prob=1.0, mode=MODES, **options)
    return mt.Rand3DElasticd(KEYS, (2.5, 4), (30, 50), prob=1.0, mode=MODES, **options)


def test_2d_is_exact_but_for_the_offsets_that_monai_draws_and_drops(monkeypatch):
    real = mt.RandDeformGrid.randomize
    monkeypatch.setattr(mt.RandDeformGrid, "randomize", lambda t, size: size == SIZES[2] or real(t, size))
    samples = [scan(SIZES[2], seed) for seed in range(3)]
    check_parity(lambda: [elastic(2, **AFFINE), mt.Rotate90d(KEYS), mt.RandSpatialCropd(KEYS, 12)], samples)


def test_3d_is_exact_given_the_same_shifts(monkeypatch):
    size = SIZES[3]
    offsets = np.random.default_rng(0).uniform(-1, 1, (3, *size)).astype(np.float32)

    def randomize(t, grid_size, real=mt.Rand3DElastic.randomize):
        real(t, (0, 0, 0))
        t.rand_offset = offsets

    def smooth_noise(generator, shape, sigma, magnitude):
        smoothing = [deformations.Filter(tuple(deformations.taps.gaussian(n, sigma, truncated=3) for n in shape))]
        return Dense((3, *shape), torch.from_numpy(offsets * np.float32(magnitude)), smoothing, shared=True)

    monkeypatch.setattr(mt.Rand3DElastic, "randomize", randomize)
    monkeypatch.setattr(deformations, "_smooth_noise", smooth_noise)
    samples = [scan(size, seed) for seed in range(2)]
    check_parity(lambda: [elastic(3, **AFFINE), mt.Rotate90d(KEYS), mt.RandSpatialCropd(KEYS, 9)], samples)


@pytest.mark.parametrize("sigma", [0.4, 2.0, 2.1, 2.9, 5.0, 7.3, 30.0])
@pytest.mark.parametrize("size", [9, 40, 97])
def test_noise_on_cells_has_the_covariance_of_noise_on_voxels(size, sigma):
    """Also at the edges. Axes multiply, so 0.6% for one is 2% for three."""
    cells, taps = deformations.smoothing_from_cells(size, sigma)
    ours = np.zeros((size, cells))
    for step, weights in enumerate(taps.weights):
        used = (taps.first + step >= 0) & (taps.first + step < cells)
        ours[used, taps.first[used] + step] = weights[used]
    kernel = gaussian_1d(torch.tensor(sigma), truncated=3.0).numpy()
    distance = np.subtract.outer(np.arange(size), np.arange(size)) + len(kernel) // 2
    theirs = np.where((distance >= 0) & (distance < len(kernel)), kernel[distance.clip(0, len(kernel) - 1)], 0)
    want = theirs @ theirs.T
    assert np.abs(ours @ ours.T - want).max() < 0.006 * want.max()


@pytest.mark.parametrize("sigma", [0.3, 2.5])
def test_3d_shifts_are_distributed_as_in_monai(sigma):
    """At the small sigma the noise is still plainly uniform, not normal."""
    size, inner = (24, 20, 22), (..., *[slice(3, -3)] * 3)
    samples, magnitude = [indices(size)] * 24, 1.0 if sigma < 1 else 20.0

    def step():
        return mt.Rand3DElastic((sigma, sigma), (magnitude, magnitude), prob=1.0, padding_mode="border")

    stock = mt.Compose([step()]).set_random_state(0)
    want = (plain(torch.stack([stock(sample) for sample in samples])) - samples[0])[inner]
    got = (plain(BatchCompose([step()], strict=True).set_random_state(0)(samples)) - samples[0])[inner]
    shares, tolerance = torch.tensor([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98]), 0.02 if sigma < 1 else 0.15
    assert (got.flatten().quantile(shares) - want.flatten().quantile(shares)).abs().max() < tolerance * want.std()
    for axis in (2, 3, 4):
        assert got.diff(dim=axis).std() == pytest.approx(want.diff(dim=axis).std().item(), rel=tolerance / 2)
    for axis in (0, 1):  # samples and directions are independent
        assert got.diff(dim=axis).std() == pytest.approx(2**0.5 * got.std().item(), rel=tolerance / 2)


def test_3d_draws_magnitude_and_sigma_for_each_sample():
    step, drawn = mt.Rand3DElastic((1, 3), (10, 30), prob=1.0), []
    chain = BatchCompose([step], strict=True).set_random_state(0)
    for _ in range(60):
        chain([torch.zeros(1, 3, 3, 3)])
        drawn.append(((step.sigma - 1) / 2, (step.magnitude - 10) / 20))
    assert np.abs(np.sort(drawn, 0) - np.linspace(0, 1, 60)[:, None]).max() < 1.95 / 60**0.5  # Kolmogorov


def surrounded(rank):
    return [
        mt.RandSpatialCropd(KEYS, 20),
        mt.RandFlipd(KEYS, 0.5, 0),
        elastic(rank, spatial_size=16, **AFFINE),
        mt.RandFlipd(KEYS, 0.5, -1),
        mt.RandRotate90d(KEYS, 0.7),
        mt.RandSpatialCropd(KEYS, 12),
    ]


def warped(rank, times=1):
    return [
        mt.RandRotated(KEYS, 0.4, prob=1.0, mode=MODES),
        mt.RandFlipd(KEYS, 0.5, 0),
        *[elastic(rank, **AFFINE) for _ in range(times)],
        mt.RandZoomd(KEYS, 1.0, 1.1, 1.3, mode=("linear", "nearest")),
        mt.RandRotated(KEYS, 0.4, prob=1.0, mode=MODES),
        mt.CenterSpatialCropd(KEYS, 8),
    ]


def run(steps, rank, **options):
    """Where each voxel of the image and of the label came from, and the passes over each."""
    samples = [{key: MetaTensor(indices((30,) * rank)) for key in KEYS}] * 3
    chain = BatchCompose(steps, strict=True, **options).set_random_state(0)
    batch = chain(samples)
    return plain(batch["image"]), plain(batch["label"]), chain.explain(samples).count("->") / 2


@pytest.mark.parametrize("rank", [2, 3])
def test_one_pass_and_one_deformation_for_all_keys(rank):
    image, label, passes = run(surrounded(rank), rank)
    assert passes == 1
    assert torch.equal(label, label.round())
    assert (image - label).abs().max() < 0.501


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("times", [1, 2])
def test_lazy_mode_reads_from_where_eager_mode_does(rank, times):
    image, label, passes = run(warped(rank, times), rank, lazy=True)
    assert passes == times
    gaps = (image - run(warped(rank, times), rank)[0]).abs()
    assert gaps.mean() < 0.06  # of shifts around 1, which eager mode blurs again at each later step
    assert gaps.max() < 0.4
    assert (image - label).abs().max() < (0.501 if times == 1 else 2)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rank", [2, 3])
def test_the_deformation_depends_on_the_seed_alone(rank, engine):
    steps = [mt.ToDeviced(KEYS, engine.device), *surrounded(rank)]
    want = run([mt.ToDeviced(KEYS, "cpu"), *surrounded(rank)], rank, backend="torch")[0]
    torch.testing.assert_close(run(steps, rank, backend=engine.name)[0], want, atol=1e-3, rtol=0)
