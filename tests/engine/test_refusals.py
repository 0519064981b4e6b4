"""Absurd arguments, and samples that cannot be batched, are refused by name."""

import re
import sys

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import Dataset, MetaTensor

import monai_gpu
from monai_gpu import BatchCompose, CopyToDeviced, RandCopyPasted, RandValidCropd, ThreadDataLoader
from tests.parity.harness import KEYS, check_parity, scan
from tests.unfused import Unfused

SAMPLES = [scan((16, 16, 16), seed) for seed in range(2)]


class MyCrop(mt.RandSpatialCropSamplesd):
    pass


@pytest.mark.parametrize(
    ("step", "argument"),
    [
        (mt.RandCropByPosNegLabeld(KEYS, "label", (4, 4, 4), num_samples=10**7), "num_samples"),
        (mt.RandWeightedCropd(KEYS, "label", 4, num_samples=10**7), "num_samples"),
        (MyCrop(KEYS, 4, num_samples=10**7), "num_samples"),
        (mt.GridPatchd("image", (4, 4, 4), num_patches=10**7), "num_patches"),
        (mt.GaussianSmoothd("image", 1e5), "sigma"),
        (mt.RandGaussianSmoothd("image", sigma_z=(1, np.inf)), "sigma_z"),
        (mt.RandGaussianSharpend("image", sigma1_x=(1, 1e5)), "sigma1_x"),
        (mt.Rand3DElasticd("image", (1, 1e5), (1, 2)), "sigma_range"),
        (mt.Resized("image", (8, 8, 8), anti_aliasing=True, anti_aliasing_sigma=1e5), "anti_aliasing_sigma"),
        (RandCopyPasted("image", "label", sigma=1e5), "sigma"),
        (mt.MedianSmoothd("image", 10**5), "radius"),
        (mt.SavitzkyGolaySmoothd("image", 10**7 + 1, 2), "window_length"),
        (mt.RandZoomd("image", max_zoom=1e5), "max_zoom"),
        (mt.RandSimulateLowResolutiond("image", zoom_range=(1, 1e5)), "zoom_range"),
        (mt.RandBiasFieldd("image", 10**4), "degree"),
        (mt.RandCoarseDropoutd("image", 1, 2, max_holes=10**8), "max_holes"),
        (mt.RandHistogramShiftd("image", 10**9), "num_control_points"),
        (mt.RandGridDistortiond("image", 10**9), "num_cells"),
        (mt.AsDiscreted("label", to_onehot=10**9), "to_onehot"),
        (mt.RepeatChanneld("image", 10**9), "repeats"),
    ],
    ids=lambda one: one if isinstance(one, str) else type(one).__name__,
)
def test_an_absurd_argument_is_refused_before_anything_runs(step, argument):
    message = rf"{type(step).__name__}\(.*\) has {argument}=.*, but the limit is"
    with pytest.raises(ValueError, match=message):
        BatchCompose([mt.Lambda(pytest.fail), mt.OneOf([step])])(SAMPLES)


def test_the_loader_check_and_our_own_crop_refuse_too():
    chain = mt.Compose([CopyToDeviced(KEYS, "cpu"), mt.RandSpatialCropSamplesd(KEYS, 4, 10**7)])
    for attempt in (
        lambda: list(ThreadDataLoader(Dataset(SAMPLES, chain))),
        lambda: monai_gpu.check(chain, SAMPLES),
        lambda: RandValidCropd("image", "label", 4, num_samples=10**7),
    ):
        with pytest.raises(ValueError, match="num_samples=10000000, but the limit is 100,000"):
            attempt()


def test_crops_in_a_row_multiply_but_alternatives_do_not():
    crops = [mt.RandSpatialCropSamplesd(KEYS, 2, 400), mt.RandCropByPosNegLabeld(KEYS, "label", 2, num_samples=400)]
    with pytest.raises(ValueError, match=r"RandSpatialCropSamplesd.* and RandCropByPosNegLabeld.* 160,000 patches"):
        BatchCompose(crops)(SAMPLES)
    assert len(BatchCompose([mt.OneOf(crops)])(SAMPLES[:1])["image"]) == 400


def test_the_names_of_a_users_own_class_mean_nothing():
    class Offset(mt.MapTransform):
        def __init__(self, sigma):
            super().__init__("image")
            self.sigma = sigma

        def __call__(self, sample):
            return {"image": torch.full((1,), self.sigma)}

    assert BatchCompose([Offset(1e5)])(SAMPLES)["image"].tolist() == [[1e5], [1e5]]


@pytest.mark.parametrize("size", [(5, 6), (1, 7), (3, 4, 2)], ids=str)
def test_a_gaussian_wider_than_the_image_is_monais(size):
    sigmas = [(2.0, 6.0)] * 3
    check_parity(lambda: [mt.RandGaussianSmoothd("image", *sigmas, prob=1.0)], [scan(size, 0), scan(size, 1)])


def test_the_widest_gaussian_needs_little_memory():
    step = mt.RandGaussianSmooth(*[(1000, 1000)] * 3, prob=1.0)
    got = BatchCompose([step], strict=True)([torch.ones(1, 16, 16, 16)])
    assert np.allclose(got.numpy(), (16 / (1000 * np.sqrt(2 * np.pi))) ** 3, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "step",
    [
        mt.SpatialPadd("image", 10**9),
        mt.DivisiblePadd("image", 10**12),
        mt.Resized("image", (4, 4, 10**9)),
        mt.Rand3DElasticd("image", (5, 7), (1, 2), (10**9, 4, 4), prob=1.0),
    ],
    ids=lambda step: type(step).__name__,
)
def test_an_absurd_length_is_refused(step):
    with pytest.raises(ValueError, match=rf"(?s)limit is 1,000,000.*in {type(step).__name__}\(image\) on sample 0"):
        BatchCompose([step])(SAMPLES)


@pytest.mark.skipif(sys.platform != "linux", reason="free memory is only known on Linux")
@pytest.mark.parametrize("later", [[], [mt.Lambdad("image", Unfused(abs))], [mt.Resized("image", (4, 4, 4))]])
def test_a_result_that_cannot_fit_names_the_step_that_made_it_so(later):
    with pytest.raises(MemoryError, match=r"(?s)GiB.*SpatialPadd\(image\)"):
        BatchCompose([mt.SpatialPadd("image", 10**4), *later])(SAMPLES)


def with_meta(**meta):
    return {"image": MetaTensor(torch.zeros(1, 4, 4), meta=meta)}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (
            [with_meta(depth=2.5), with_meta(depth=1.0), with_meta(depth="unknown")],
            "Key 'image' cannot be batched: its meta['depth'] is 2.5 in sample 0, but 'unknown' in sample 2.",
        ),
        ([with_meta(site=None)] * 2, "its meta['site'] is None in sample 0, which cannot be collated."),
        (
            [with_meta(tags={"te": np.zeros(2)}), with_meta(tags={"te": np.zeros(3)})],
            "its meta['tags']['te'] is an array of shape (2,) and float64 in sample 0, but an array of shape (3,)",
        ),
        ([with_meta(affine=torch.eye(3)), with_meta(affine=torch.eye(4))], "its meta['affine'] is an array of shape"),
        (
            [with_meta() | {"age": 40}, with_meta() | {"age": "old"}],
            "Key 'age' cannot be batched: its value is 40 in sample 0, but 'old' in sample 1.",
        ),
        (
            [with_meta() | {"header": {"te": 1}}, with_meta() | {"header": {"tr": 1}}],
            "Key 'header' cannot be batched: its value['te'] is 1 in sample 0, but absent in sample 1.",
        ),
        (
            [with_meta() | {"boxes": [1, 2]}, with_meta() | {"boxes": [1]}],
            "its value is [1, 2] in sample 0, but [1] in sample 1.",
        ),
    ],
)
def test_what_cannot_be_collated_is_named(samples, message):
    with pytest.raises(Exception, match=re.escape(message)):
        BatchCompose([mt.ShiftIntensityd("image", 1.0)])(samples)


def test_patches_that_cannot_be_stacked_are_told_apart():
    chain = BatchCompose([mt.RandSpatialCropSamplesd(KEYS, 2, 4, random_size=True)]).set_random_state(0)
    with pytest.raises(RuntimeError, match=r"patch 0 of sample 0 has shape .*, but patch 1 of sample 0 has shape"):
        chain(SAMPLES)
