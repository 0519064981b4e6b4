"""Items that are not what most steps meet: without channels, or without an affine."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose
from tests.parity.harness import KEYS, check_parity, plain, scan

INTENSITIES = {
    "ScaleIntensity": (),
    "ScaleIntensityRange": (0, 5, 0, 1, True),
    "ScaleIntensityRangePercentiles": (10, 90, 0, 1),
    "ClipIntensityPercentiles": (10, 90),
    "NormalizeIntensity": (3, 2, True),
    "ThresholdIntensity": (2,),
    "ShiftIntensity": (2.5,),
    "AdjustContrast": (0.5,),
    "RandAdjustContrast": (0.6,),
}


def voxels(shape, seed):
    return torch.randint(8, shape, generator=torch.Generator().manual_seed(seed)).float()


@pytest.mark.parametrize("name", INTENSITIES)
def test_intensities_need_no_channels(name):
    for form in MetaTensor, torch.Tensor.numpy:
        samples = [form(voxels((9, 8), seed)) for seed in range(3)]
        check_parity(lambda: [getattr(mt, name)(*INTENSITIES[name])], samples, seeds=(0,), inverse=True)


def test_pictures_of_unequal_size_are_scaled_before_they_get_their_channels():
    def make():
        return [
            mt.ScaleIntensity(),
            mt.NormalizeIntensity(),
            mt.EnsureChannelFirst(channel_dim="no_channel"),
            mt.Resize((6, 6)),
        ]

    check_parity(make, [MetaTensor(voxels((9 + seed, 8), seed)) for seed in range(3)])


@pytest.mark.parametrize(("shape", "channel_dim"), [((6, 6), "no_channel"), ((6, 6, 3), -1), ((1, 6, 6), 1)], ids=str)
@pytest.mark.parametrize(
    "earlier",
    [lambda: mt.CastToType(torch.int16), lambda: mt.ShiftIntensity(2.5), lambda: mt.ScaleIntensityRange(0, 5, 0, 1)],
    ids=["cast", "shift", "scale"],
)
def test_steps_before_the_channels_move_outlast_a_choice(earlier, shape, channel_dim):
    def steps():
        choice = mt.OneOf([mt.Flip(0), mt.Flip(1)])
        return [earlier(), mt.EnsureChannelFirst(channel_dim=channel_dim), choice, mt.ShiftIntensity(-3)]

    check_parity(steps, [MetaTensor(voxels(shape, seed) / 2) for seed in range(5)], seeds=(0,), strict=False)


def test_pictures_with_unequal_numbers_of_channels_last():
    pictures = [MetaTensor(voxels((6, 5, channels), channels)) for channels in (3, 4, 1, 3)]
    steps = [mt.EnsureChannelFirst(channel_dim=-1), mt.Flip(0), mt.Lambda(lambda x: x.sum(0, keepdim=True))]
    check_parity(lambda: steps, pictures, seeds=(0,))


def test_a_shape_among_the_items_of_a_step_that_falls_back():
    samples = [scan((6, 5), seed) | {"shape": torch.Size((6, seed))} for seed in range(2)]
    check_parity(lambda: [mt.Flipd(KEYS), dict], samples, seeds=(0,), strict=False)


def test_a_picture_that_is_declined_all_the_same_keeps_its_shape():
    check_parity(lambda: [mt.NormalizeIntensity(voxels((3, 4), 1))], [voxels((3, 4), 0)], strict=False)


def test_the_rows_of_a_signal_are_its_channels():
    check_parity(lambda: [mt.ScaleIntensity(channel_wise=True)], [voxels((3, 4), 0)], strict=False)


@pytest.mark.parametrize("form", [np.array, torch.tensor])
@pytest.mark.parametrize("numbers", [[[[1.0]], [[0.0]]], [2.0], 3.0], ids=str)
def test_a_normalisation_by_arrays_that_broadcast(form, numbers):
    images = [scan((5, 6), seed)["image"] for seed in range(2)]
    check_parity(lambda: [mt.NormalizeIntensity(form(numbers) + 4, form(numbers))], images, inverse=True)


@pytest.mark.parametrize("size", [(9, 8), (9, 8, 7)], ids=str)
@pytest.mark.parametrize("form", [plain, np.asarray])
@pytest.mark.parametrize(
    "make",
    [lambda rank: mt.Orientationd(KEYS, "PLI"[:rank]), lambda _: mt.Spacingd(KEYS, 1.5, mode=("bilinear", "nearest"))],
    ids=["Orientationd", "Spacingd"],
)
def test_a_plain_array_has_the_identity_for_its_affine(make, form, size):
    samples = [{key: form(scan(size, seed)[key]) for key in KEYS} for seed in range(2)]
    with pytest.warns(UserWarning, match="assuming affine to be identity"):
        BatchCompose([make(len(size))], strict=True)(samples)
    check_parity(lambda: [make(len(size))], samples, inverse=True)


ON_ARRAYS = {
    "renumbered": lambda: mt.MapLabelValued("label", [1, 2], [2, 7]),
    "renumbered by torch": lambda: mt.MapLabelValued("label", [1, 2], [2, 7], torch.int64),
    "regions": lambda: mt.ConvertToMultiChannelBasedOnBratsClassesd("label"),
    "joined": lambda: mt.ConcatItemsd(KEYS, "both"),
    "boxes": lambda: mt.BoundingRectd(KEYS),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
@pytest.mark.parametrize("name", ON_ARRAYS)
def test_numpy_arrays_stay_such(name, dtype):
    scans = [scan((9, 8, 7), seed) for seed in range(2)]
    samples = [{"image": one["image"].numpy(), "label": one["label"].numpy().astype(dtype)} for one in scans]
    check_parity(lambda: [ON_ARRAYS[name]()], samples, seeds=(0,))
    check_parity(lambda: [ON_ARRAYS[name](), mt.Flipd(KEYS, 0)], samples, seeds=(0,))
    check_parity(lambda: [mt.Flipd(KEYS, 0), mt.ToNumpyd(KEYS), ON_ARRAYS[name]()], samples, seeds=(0,))
    told = BatchCompose([ON_ARRAYS[name](), lambda sample: [type(item) for item in sample.values()].count(np.ndarray)])
    assert told(samples).tolist() == [len(ON_ARRAYS[name]()(samples[0]))] * 2


def test_a_name_among_the_keys_that_become_tensors():
    samples = [scan((5, 6), seed) for seed in range(2)]
    got = check_parity(lambda: [mt.ToTensord(["image", "name"]), mt.ToTensord(["name", "grade"])], samples)
    assert got["name"] == ["case 0", "case 1"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: mt.SpatialPadd(KEYS, 12, mode=("constant", "mean")),
        lambda: mt.Spacingd(KEYS, 1.3, mode=("bilinear", 0)),
        lambda: mt.AsDiscreted(KEYS, threshold=(30, torch.ones(1))),
    ],
)
def test_a_step_that_falls_back_at_its_last_key_acts_once_on_the_first(make):
    check_parity(lambda: [make()], [scan((9, 8))], strict=False)
