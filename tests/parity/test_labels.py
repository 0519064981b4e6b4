"""Deterministic steps give a label MONAI's value in every voxel."""

import itertools
import math
import random

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose
from tests.parity.harness import check_parity, plain, scan


def numbered(size):
    return torch.arange(1.0, math.prod(size) + 1).reshape(1, *size)


def along_axes(rng, rank):
    def per_axis(*options):
        return [rng.choice(options) for _ in range(rank)]

    mode, dtype = rng.choice(["nearest", "nearest-exact"]), rng.choice([np.float32, np.float64])
    yield mt.Zoom(per_axis(0.5, 0.6, 0.75, 1, 1.1, 1.5, 2), mode, dtype=dtype, keep_size=rng.random() < 0.5)
    yield mt.Resize(per_axis(7, 12, 16, 30, 49), mode=mode, dtype=dtype)
    yield mt.Affine(
        translate_params=per_axis(0, 0.5, -1.5, 3, 0.3),
        scale_params=per_axis(1, 2, 0.5, 1.5, -1, 1.2),
        spatial_size=per_axis(-1, 9, 20),
        mode="nearest",
        padding_mode=rng.choice(["zeros", "border", "reflection"]),
        dtype=dtype,
        image_only=True,
    )


@pytest.mark.parametrize("rank", [2, 3])
def test_resampling_along_the_axes_settles_ties_as_monai_does(rank):
    rng = random.Random(rank)
    for _ in range(25):
        label = numbered([rng.randint(2, 150 if rank == 2 else 40) for _ in range(rank)])
        for step in along_axes(rng, rank):
            assert torch.equal(plain(BatchCompose([step], strict=True)([label])[0]), plain(step(label))), vars(step)


@pytest.mark.parametrize(("angle", "size"), [(math.pi / 2, (20, 31)), (math.pi / 4, (40, 40))])
def test_a_turn_onto_ties_is_left_to_monai(angle, size):
    for step in (mt.Rotate(angle, mode="nearest"), mt.Affine(angle, mode="nearest", image_only=True)):
        ours = BatchCompose([step])
        assert "halfway between two voxels" in ours.explain([numbered(size)])
        assert torch.equal(plain(ours([numbered(size)])[0]), plain(step(numbered(size))))


def test_every_renumbering_of_four_classes():
    label = torch.arange(6.0).reshape(1, 2, 3)
    for new in itertools.product(range(4), repeat=4):
        assert BatchCompose([mt.MapLabelValue(range(4), new)], strict=True)([label]).flatten().tolist() == [*new, 4, 5]


def test_a_long_renumbering_with_cycles_and_repeats():
    rng = random.Random(0)
    old, new = [*range(120), 7, 7], [*rng.sample(range(120), 120), 3, 7]
    label = torch.arange(130.0).reshape(1, 10, 13)
    check_parity(lambda: [mt.MapLabelValue(old, new, np.uint8)], [label, label.flip(1)], seeds=(0,))


def test_classes_of_whole_images_are_renumbered():
    samples = [{"class": torch.tensor(one), "classes": torch.tensor([one, 2])} for one in range(3)]
    check_parity(lambda: [mt.MapLabelValued(["class", "classes"], [1, 2], [2, 1], torch.int64)], samples, seeds=(0,))


@pytest.mark.parametrize(
    "step",
    [
        mt.ThresholdIntensity(0, cval=7),
        mt.ThresholdIntensity(0.1, above=False, cval=-1),
        mt.SignalFillEmpty(5.0),
        mt.LabelToMask([0, 2]),
        mt.LabelFilter([0, 2]),
        mt.MapLabelValue([0, 0.1], [3, 4]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_special_values(step):
    for dtype in (torch.float32, torch.float64):
        image = torch.tensor([[[math.nan, math.inf, -math.inf, 0.0], [-0.0, 0.1, 2, 1e-30]]], dtype=dtype)
        got, want = plain(BatchCompose([step], strict=True)([image])[0]), plain(step(image))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_brats_classes_of_a_label_without_a_channel_axis_go_on_fused():
    voxels = np.asfortranarray(np.random.default_rng(0).integers(0, 5, (9, 8, 7)).astype(np.float32))
    label = MetaTensor(torch.from_numpy(voxels), meta={"original_channel_dim": math.nan})
    check_parity(lambda: [mt.ConvertToMultiChannelBasedOnBratsClasses(), mt.Flip(2)], [label], seeds=(0,))


def test_listed_voxels_place_a_later_crop():
    def steps():
        keys = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
        return [
            mt.Flipd(["image", "label"], 0),
            mt.FgBgToIndicesd("label", image_key="image"),
            mt.ClassesToIndicesd("label", num_classes=4),
            mt.RandCropByLabelClassesd(["image", "label"], "label", -1, indices_key="label_cls_indices"),
            mt.RandCropByPosNegLabeld(["image", "label"], "label", 5, num_samples=2, **keys),
        ]

    check_parity(steps, [scan((13, 18, 11), seed) for seed in range(2)])
