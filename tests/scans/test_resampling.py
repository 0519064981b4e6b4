"""Resampling between grids, where MONAI's rounding errors decide a voxel."""

import itertools
from functools import partial

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose, Compose
from monai_gpu.backends import torch_backend
from monai_gpu.backends.numba_backend import grid_sampling
from monai_gpu.core.backend import Grid, Sampling
from monai_gpu.core.ops import Padding
from monai_gpu.lowering.croppad import foreground
from monai_gpu.tracing import taps
from tests.backends.engines import ENGINES
from tests.parity.harness import KEYS, assert_same, check_parity, independent, plain, stock_batch
from tests.unfused import Unfused

MODES = "bilinear", "nearest"
TURN = nibabel.eulerangles.euler2mat(0.3, 0.1, -0.2)
TILT = nibabel.eulerangles.euler2mat(0.3)
AXES = {
    "straight": np.diag([-1.0, -0.8, 2.5]),
    "sagittal": np.array([[0, 0, 1.0], [-1.0, 0, 0], [0, 4.0, 0]]),
    "oblique": TURN * [1.0, 0.8, 4.0],
    "oblique, from a header": (TURN * [1.0, 0.8, 4.0]).astype(np.float32),
    "turned in its planes": TILT * [1.0, 0.8, 1.0],
}
each_grid = pytest.mark.parametrize("axes", AXES.values(), ids=list(AXES))


def speckled(axes, size=(37, 30, 21), seed=0):
    """Every voxel differs from its neighbours, and half of the image's are 0."""
    generator, affine = (
        torch.Generator().manual_seed(seed),
        nibabel.affines.from_matvec(np.float64(axes), (-7.3, 12.1, 90)),
    )
    image = torch.randn(1, *size, generator=generator).clamp(min=0)
    label = torch.randint(1, 200, (1, *size), generator=generator, dtype=torch.uint8)
    return {"image": MetaTensor(image, affine), "label": MetaTensor(label, affine)}


def assert_exact(steps, samples, **options):
    got, want = BatchCompose(steps, strict=True, **options)(samples), stock_batch(mt.Compose(steps), samples)
    assert_same(got, want)
    assert torch.equal(plain(got["label"]), plain(want["label"]))
    assert torch.equal(plain(got["image"]) == 0, plain(want["image"]) == 0)
    torch.testing.assert_close(plain(got["image"]), plain(want["image"]), atol=1e-5, rtol=0)
    return got


@each_grid
@pytest.mark.parametrize("diagonal", [False, True])
def test_ties_and_zeros_are_monais(axes, diagonal):
    for padding, corners in itertools.product(("border", "zeros", "reflection"), (False, True)):
        spacing = mt.Spacingd(KEYS, (1.5, 1.2, 1.5), diagonal, MODES, padding, corners)
        assert_exact(
            [mt.SpatialCropd(KEYS, roi_start=(1, 2, 3), roi_end=(99,) * 3), mt.Orientationd(KEYS, "RAS"), spacing],
            [speckled(axes)],
        )


@each_grid
@pytest.mark.parametrize("k", [1, 2, 3])
def test_earlier_steps_round_the_affine_as_monais_do(axes, k):
    turns = [[mt.Rotate90d(KEYS, k, plane)] for plane in itertools.permutations(range(3), 2)]
    others = [mt.BorderPadd(KEYS, k), mt.Flipd(KEYS, k - 1), mt.CenterSpatialCropd(KEYS, 20)]
    for steps in *turns, others:
        assert_exact([*steps, mt.Spacingd(KEYS, (1.5, 1.2, 2), mode=MODES)], [speckled(axes)])


LATER_STEPS = {
    "flip": lambda: mt.RandFlipd("label", 1, (0, 2)),
    "pad": lambda: mt.DivisiblePadd("label", 8),
    "zoom in": lambda: mt.RandZoomd("label", 1, 1.1, 1.4),
    "zoom in and out": lambda: mt.Zoomd("label", (0.7, 1.3, 0.8)),
    "rotation": lambda: mt.RandRotated("label", range_z=0.3, prob=1),
    "affine": lambda: mt.RandAffined("label", None, 1, (0.2,) * 3, (0.1,) * 6, (2,) * 3, (0.1,) * 3),
}


@each_grid
@pytest.mark.parametrize("later", LATER_STEPS.values(), ids=list(LATER_STEPS))
def test_later_steps_round_the_affine_that_settles_the_ties_of_the_inverse(axes, later):
    def there_and_back(kind, seed):
        chain = kind([mt.Spacingd("label", (2, 1.6, 2), mode="nearest"), later()]).set_random_state(seed)
        sample = chain(speckled(axes, seed=seed))
        sample["pred"] = speckled(axes, sample["label"].shape[1:])["label"]
        return sample["label"].affine.clone(), kind([mt.Invertd("pred", chain, "label")])(sample)["pred"]

    for seed in range(3):
        (affine, got), (wanted_affine, want) = there_and_back(Compose, seed), there_and_back(mt.Compose, seed)
        assert torch.equal(affine, wanted_affine)
        assert torch.equal(got.affine, want.affine)
        assert (plain(got) != plain(want)).float().mean() < 1e-3


@pytest.mark.parametrize("size", [(37, 30), (9, 1), (12, 7, 1), (1, 2, 3)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_flat_and_thin_images(size, dtype):
    assert_exact([mt.Spacingd(KEYS, (1.5, 0.4, 2), mode=MODES, dtype=dtype)], [speckled(AXES["straight"], size)])


@each_grid
def test_to_the_grid_of_another_image(axes):
    other = speckled(AXES["straight"] * [1.5, 0.5, 1], (20, 33, 25))["image"]
    assert_exact([mt.ResampleToMatchd(KEYS, "other", MODES, "zeros")], [speckled(axes) | {"other": other}])


@pytest.mark.parametrize("engine", ENGINES)
def test_rows_that_need_different_resamplings(engine):
    samples = [speckled(axes, (11, 10, 6), seed) for seed, axes in enumerate([*AXES.values(), np.diag([1.5, 1.2, 2])])]
    make = lambda: [mt.Spacingd(KEYS, (1.5, 1.2, 2), mode=MODES), mt.ResizeWithPadOrCropd(KEYS, 8)]  # noqa: E731
    check_parity(make, samples, (0,), engine.name, str(engine.device), inverse=True)


def test_equal_labels_stay_whole_under_linear_interpolation():
    labels = MetaTensor(torch.arange(1.0, 120).view(-1, 1, 1, 1).expand(-1, 9, 8, 7))
    got = BatchCompose([mt.Spacing((0.77, 0.31, 0.93))], strict=True)([labels])[0]
    assert torch.equal(plain(got), plain(labels)[:, :1, :1, :1].expand_as(got))


def test_keys_of_nearly_one_spacing_get_one_size():
    sample = speckled(np.diag([1.0, 1, 1]), (10, 8, 8))
    sample["label"].affine = torch.diag(torch.tensor([0.9995, 1, 1, 1]))
    steps = [mt.Spacingd(KEYS, 2.0, mode=MODES)]
    assert assert_exact(steps, [sample])["label"].shape == (1, 1, 6, 5, 4)


def test_an_affine_without_an_inverse_is_named():
    with pytest.raises(ValueError, match="affine cannot be inverted"):
        BatchCompose([mt.ResampleToMatchd("image", "label")])([speckled(np.diag([1.0, 0, 1]))])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.bool])
@pytest.mark.parametrize("before", [mt.Identityd(KEYS), mt.Orientationd(KEYS, "SLA"), mt.ShiftIntensityd("image", 0)])
def test_the_foreground_of_a_large_image(dtype, before, monkeypatch):
    monkeypatch.setattr(foreground, "_SLAB_VOXELS", 1 << 15)
    sample = speckled(AXES["straight"], (70, 90, 100))
    image = torch.zeros(100, 90, 70, dtype=dtype).permute(2, 1, 0)[None]
    image[0, 3, 40, 50] = image[0, 44, 88, 20] = image[0, 20, 30, 67] = 1
    sample["image"] = MetaTensor(image, sample["image"].affine)
    steps = [before, mt.CropForegroundd(KEYS, "image")]
    got = BatchCompose(steps)([sample])
    assert_same(got, stock_batch(mt.Compose(steps), [independent(sample)]))
    assert sorted(got["label"].shape[2:]) == [42, 48, 59]


def test_no_foreground():
    sample = speckled(AXES["straight"])
    steps = [mt.CropForegroundd(KEYS, "image", lambda image: image > 100)]
    assert BatchCompose(steps)([sample])["label"].shape == (1, 1, 0, 0, 0)


@pytest.mark.parametrize("dtype", [torch.int16, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_kernel_for_any_grid_against_torch(dtype, mode):
    source = (torch.rand(2, 23, 9, 31) * 1000).to(dtype).permute(0, 3, 2, 1)
    source[0, 3, 4, 5] = torch.nan if dtype.is_floating_point else 0
    matrix = nibabel.affines.from_matvec(TURN * 0.8, (-2, 1, -3))
    for shape, padding, corners in itertools.product(
        [(40, 5, 33), (3, 1, 4)], [Padding.ZEROS, Padding.BORDER], [False, True]
    ):
        sampling = Sampling(mode, padding, corners, torch.float64)
        given = source, Grid(taps.normalised(matrix, source.shape[1:], shape, sampling), shape, sampling)
        for fuses in (True, False):
            got = grid_sampling._in_kernel(*given, fuses)
            torch.testing.assert_close(got, torch_backend.sample(*given), equal_nan=True)


def test_the_probe_of_torchs_sums_tells_fused_ones_from_others(monkeypatch):
    for fuses in (True, False):
        monkeypatch.setattr(torch_backend, "sample", partial(grid_sampling._in_kernel, fuses=fuses))
        assert grid_sampling._torch_fuses.__wrapped__() is fuses


def test_a_zoom_that_changes_nothing_gives_memory_of_its_own(any_size):
    image = torch.ones(1, 8, 8, 8)
    Compose([mt.RandZoomd("image", 1.0, 1.0, 1.01), mt.Lambdad("image", Unfused(lambda x: x.mul_(0)))])(
        {"image": image}
    )
    assert image.all()
