"""Inputs on which a fused kernel could easily differ from MONAI."""

import copy
import itertools

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose, CopyToDeviced
from tests.parity.harness import KEYS, check_parity, plain, scan

MODES = ("bilinear", "nearest")
SIZE = (13, 18, 11)

STATISTICS = {
    "normalise": lambda: mt.NormalizeIntensityd("image"),
    "normalise nonzero": lambda: mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    "rescale": lambda: mt.ScaleIntensityd("image", 2.0, 5.0),
    "std shift": lambda: mt.RandStdShiftIntensityd("image", 1.0, prob=1.0, nonzero=True),
    "fixed mean": lambda: mt.RandScaleIntensityFixedMeand("image", 0.5, prob=1.0, preserve_range=True),
    "gamma": lambda: mt.RandAdjustContrastd("image", 1.0),
    "range": lambda: mt.ScaleIntensityRanged("image", 0, 10, 0, 1, clip=True),
}
SPREADING = {
    "rotate": lambda: mt.RandRotated(KEYS, 0.5, 0.5, 0.5, prob=1.0, mode=MODES),
    "affine": lambda: mt.RandAffined(KEYS, prob=1.0, rotate_range=(0.5,) * 3, mode=MODES, padding_mode="zeros"),
    "zoom": lambda: mt.RandZoomd(KEYS, 1.0, 0.7, 1.3),
    "resize": lambda: mt.Resized(KEYS, (20, 18, 7), mode=("trilinear", "nearest")),
    "smooth": lambda: mt.RandGaussianSmoothd("image", (0.3, 0.5), (0.3, 0.5), (0.3, 0.5), prob=1.0),
}


@pytest.mark.parametrize("name", STATISTICS | SPREADING)
def test_nan_voxels_spread_as_in_monai(name):
    sample = scan(SIZE)
    for place in [(0, 5, 7, 3), (0, 0, 0, 1), (0, 11, 16, 9), (0, 12, 9, 10)]:
        sample["image"][place] = torch.nan
    batch = check_parity(lambda: [(STATISTICS | SPREADING)[name]()], [sample])
    assert batch["image"].isnan().any()


@pytest.mark.filterwarnings("ignore:inverse has been called")
@pytest.mark.parametrize("value", [0.0, 3.0])
@pytest.mark.parametrize("name", STATISTICS)
def test_a_constant_image(name, value):
    sample = scan(SIZE)
    sample["image"][:] = value
    check_parity(lambda: [STATISTICS[name]()], [sample], seeds=(0,), inverse=True)


@pytest.mark.parametrize("fill", [0, 1])
def test_a_label_of_one_kind_warns_and_crops_as_in_monai(fill):
    sample = scan(SIZE)
    sample["label"][:] = fill
    make = lambda: [mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=2, image_key="image")]  # noqa: E731
    with pytest.warns(UserWarning, match="unable to generate class balanced"):
        BatchCompose(make())([sample])
    with pytest.warns(UserWarning, match="unable to generate class balanced"):
        check_parity(make, [sample])


def test_impossible_label_crops_raise_monais_errors():
    sample = scan(SIZE)
    with pytest.raises(ValueError, match=r"(?s)larger than the image.*RandCropByPosNegLabeld.* sample 0"):
        BatchCompose([mt.RandCropByPosNegLabeld(KEYS, "label", 14)])([sample])
    sample["label"][:] = 0
    with pytest.raises(ValueError, match="No sampling location"):
        BatchCompose([mt.RandCropByPosNegLabeld(KEYS, "label", 4, image_key="image", image_threshold=1e3)])([sample])


@pytest.mark.parametrize("kind", ["uint8", "float32", "one-hot", "numpy"])
def test_label_crops_over_many_slabs(kind):
    sample = scan((90, 70, 60), channels=1)
    label = sample["label"]
    sample["label"] = {
        "uint8": label,
        "float32": label.float(),
        "one-hot": mt.AsDiscrete(to_onehot=4)(label),
        "numpy": plain(label).numpy(),
    }[kind]
    for crop in (
        mt.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=6),
        mt.RandCropByLabelClassesd(KEYS, "label", 8, num_classes=4, num_samples=6, image_key="image"),
    ):
        check_parity(lambda: [copy.deepcopy(crop)], [sample], seeds=(0,))  # noqa: B023


@pytest.mark.parametrize("channel_wise", [False, True])
def test_normalisation_lists_the_voxels_that_it_turns_into_zero(channel_wise):
    image = MetaTensor(torch.randint(4, (2, 12, 14, 9), generator=torch.Generator().manual_seed(0)).float())
    subtrahend, divisor = ([2.0, 3.0], [4.0, 5.0]) if channel_wise else (2.0, 4.0)
    batch = check_parity(
        lambda: [
            mt.RandSpatialCrop((11, 11, 7)),
            mt.Rotate90(1, (0, 2)),
            mt.Flip(1),
            mt.NormalizeIntensity(subtrahend, divisor, nonzero=True, channel_wise=channel_wise),
        ],
        [image],
        inverse=True,
    )
    last = batch.applied_operations[0][-1]
    assert last["class"] != "NormalizeIntensity" or all(map(len, last["extra_info"]["zeroed_idx"]))  # new in MONAI 1.6


def test_precomputed_indices_are_used_and_dropped():
    sample = mt.FgBgToIndicesd("label", "_fg", "_bg", image_key="image")(scan(SIZE))
    sample["label_fg"] = sample["label_fg"][:3]
    crop = lambda: [mt.RandCropByPosNegLabeld(KEYS, "label", 5, 1, 1, 4, None, 0, "label_fg", "label_bg")]  # noqa: E731
    assert "label_fg" not in check_parity(crop, [sample])
    sample = mt.ClassesToIndicesd("label", "_at", num_classes=4)(scan(SIZE))
    crop = lambda: [mt.RandCropByLabelClassesd(KEYS, "label", 5, num_samples=4, indices_key="label_at")]  # noqa: E731
    assert "label_at" not in check_parity(crop, [sample])


@pytest.mark.parametrize(
    "first", [mt.SpatialPadd(KEYS, 20), mt.Flipd(KEYS, 1), mt.ScaleIntensityRanged("image", 40.0, 80.0, 0.0, 1.0)]
)
def test_a_label_crop_sees_the_steps_before_it(first):
    check_parity(lambda: [first, mt.RandCropByPosNegLabeld(KEYS, "label", 6, 1, 1, 4, "image")], [scan(SIZE)])


def test_a_padded_label_is_searched_on_the_host():
    steps = [
        CopyToDeviced(KEYS, "meta"),
        mt.SpatialPadd(KEYS, 20),
        mt.RandCropByPosNegLabeld(KEYS, "label", 6, 1, 1, 4),
    ]
    assert BatchCompose(steps, strict=True)([scan(SIZE)])["label"].shape == (4, 1, 6, 6, 6)


@pytest.mark.parametrize("size", [(1, 9, 8), (9, 8, 1), (7, 1)])
@pytest.mark.parametrize("name", ["rotate", "affine", "smooth"])
def test_axes_of_one_voxel(name, size):
    check_parity(lambda: [SPREADING[name]()], [scan(size, seed) for seed in range(2)])


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing_settles_every_tie_as_torch_does(mode, rank):
    for size, length in [(14, 21), (30, 9), (26, 22), (82, 123), (10, 141), (94, 94)]:
        ramp = torch.arange(size).float().view(1, size, *[1] * (rank - 1))
        resize = mt.Resize((length, *[2] * (rank - 1)), mode=mode)
        assert torch.equal(plain(BatchCompose([resize])([ramp]))[0], plain(resize(ramp)))


def test_area_zoom_keeps_the_inside_of_a_label_whole():
    label = MetaTensor(torch.full((1, 30, 31, 32), 7, dtype=torch.uint8))
    steps = [mt.RandZoom(1.0, 0.3, 0.45), mt.CastToType(torch.uint8)]
    assert (BatchCompose(steps)([label] * 4) == 7).all()


@pytest.mark.parametrize("kind", ["tensor", "numpy", "uint16", "fortran", "2D affine"])
def test_other_containers(kind):
    image = scan((12, 15))["image"]
    sample = {
        "tensor": plain(image),
        "numpy": plain(image).numpy(),
        "uint16": plain(image).abs().numpy().astype(np.uint16),
        "fortran": np.asfortranarray(plain(image).numpy()),
        "2D affine": MetaTensor(plain(image), affine=torch.tensor([[2.0, 0, 5], [0, 3, 1], [0, 0, 1]])),
    }[kind]
    check_parity(lambda: [mt.RandFlip(0.5, 1), mt.CenterSpatialCrop(9)], [sample, sample])
    check_parity(lambda: [mt.RandRotate(1.0, prob=1.0)], [sample, sample])


def test_a_step_that_does_not_fire_may_leave_samples_of_different_dtypes():
    samples = [scan((8, 9), seed, dtype=torch.int16) for seed in range(6)]
    assert check_parity(lambda: [mt.RandScaleIntensityd("image", 0.3, 0.5)], samples)["image"].dtype is torch.float32


def test_an_affine_that_does_not_fire_records_no_motion():
    image = scan((9, 9))["image"]
    batch = BatchCompose([mt.RandAffine(0.5, rotate_range=1.0)]).set_random_state(1)([image] * 8)
    fired = [history[-1]["do_transforms"] for history in batch.applied_operations]
    assert (True, False) in itertools.pairwise(fired)
    assert [not torch.equal(affine, image.affine) for affine in batch.affine] == fired


def test_an_input_keeps_its_pending_operations():
    sample = mt.Flipd(KEYS, 0, lazy=True)(scan(SIZE))
    check_parity(lambda: [mt.ShiftIntensityd("image", 1)], [sample], seeds=(0,))
    assert sample["image"].pending_operations


@pytest.mark.parametrize(
    "step",
    [mt.RandAffined(KEYS, 0.5), mt.RandSpatialCropd(KEYS, (4, 4, 0.5)), mt.RandCoarseDropoutd(KEYS, 2, 0.1, prob=1)],
    ids=lambda step: type(step).__name__,
)
def test_a_size_below_one_voxel_is_refused(step):
    with pytest.raises(ValueError, match="less than a voxel"):
        BatchCompose([step])([scan(SIZE)])


def test_a_metatensor_that_is_made_again_counts_its_axes_anew():
    def steps():
        return [mt.Lambdad("image", lambda x: x.sum(0)), mt.ToMetaTensord("image"), mt.Flipd("image", -1)]

    check_parity(steps, [{"image": MetaTensor(torch.rand(2, 5, 6))}], seeds=(0,), strict=False)
