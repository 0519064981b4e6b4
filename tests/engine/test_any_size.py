"""What `Compose` does otherwise than MONAI's, it does whether or not it fuses."""

import copy
import math

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.utils import set_determinism

from monai_gpu import BatchCompose, Compose, DataLoader
from monai_gpu.engine.single import gain
from tests.parity.harness import KEYS, assert_same, assert_untouched, independent, plain, scan

SIZE = 9, 8, 7


@pytest.fixture(params=["fused", "unfused"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(gain, "START", -math.inf if request.param == "fused" else math.inf)


def normalise():
    return mt.NormalizeIntensityd("image", subtrahend=[100.0], divisor=[2.0], channel_wise=True)


def erase(image):
    image[image > 5] = 0
    return image


WRITERS = {
    "channels": normalise,
    "nonzero": lambda: mt.NormalizeIntensityd("image", nonzero=True),
    "shift": lambda: mt.StdShiftIntensityd("image", 1.0, nonzero=True),
    "holes": lambda: mt.RandCoarseDropoutd("image", 2, 2, fill_value=0, prob=1),
    "assignment": lambda: mt.Lambdad("image", erase),
    "method": lambda: mt.Lambdad("image", lambda x: x.clamp_(0, 1) + 1 if isinstance(x, torch.Tensor) else x + 1),
    "nested": lambda: mt.Compose([normalise()]),
    "chosen": lambda: mt.OneOf([normalise()]),
    "beside a function": lambda: mt.RandomOrder([normalise(), dict]),
}


@pytest.mark.parametrize("kind", [MetaTensor, torch.as_tensor, np.asarray])
@pytest.mark.parametrize("writer", WRITERS.values(), ids=list(WRITERS))
def test_a_step_that_writes_in_place_leaves_the_input_alone(writer, kind, either_way):
    sample = {"image": kind(1000 + torch.arange(64.0).view(1, 8, 8))}
    before = independent(sample)
    got = Compose([writer()]).set_random_state(0)(sample)
    assert_untouched([sample], [before])
    assert_same(got, mt.Compose([writer()]).set_random_state(0)(before))


@pytest.mark.parametrize("side", [16, 600])
def test_the_items_of_a_dataset_are_the_same_in_every_epoch(side):
    items = [{"image": np.full((1, side, side), 1000, np.float32)} for _ in range(2)]
    loader = DataLoader(md.Dataset(items, [normalise(), mt.RandFlipd("image", 0.5)]), batch_size=2, device="cpu")
    assert [float(next(iter(loader))["image"].mean()) for _ in range(3)] == [450] * 3


def halve(sample):
    sample["image"].sub_(100).div_(2)
    return sample


@pytest.mark.parametrize("step", [normalise(), halve], ids=["MONAI's", "the user's"])
@pytest.mark.parametrize("around", [list, lambda steps: [mt.OneOf([mt.Compose(steps)])]], ids=["flat", "chosen"])
def test_overlapping_patches_are_changed_once(around, step, either_way):
    image = torch.full((1, 6, 6), 1000.0)
    patches = Compose(around([mt.RandSpatialCropSamplesd("image", 5, 3), step]))({"image": image})
    assert [patch["image"].unique().tolist() for patch in patches] == [[450]] * 3
    assert (image == 1000).all()


def test_patches_and_copies_have_a_pixdim_of_their_own(either_way):
    steps = [mt.Flipd(KEYS), mt.CopyItemsd("image", names="twin"), mt.RandSpatialCropSamplesd(KEYS, 6, 2)]
    for patch in Compose([*steps, mt.Resized("image", (3, 3, 3))])(scan(SIZE)):
        want = mt.Flip()(scan(SIZE)["image"]).meta["pixdim"]
        np.testing.assert_allclose(patch["twin"].meta["pixdim"], want)


@pytest.mark.parametrize("options", [{}, {"nonzero": True}, {"channel_wise": True}], ids=str)
@pytest.mark.parametrize("value", [0.1, -1000.3, 7.7e8])
def test_a_constant_image_is_normalised_to_zeros(value, options, either_way):
    image = torch.full((2, 33, 31), value)
    if options.get("nonzero"):
        image[:, :20] = 0
    assert not Compose([mt.NormalizeIntensity(**options)])(image).any()


@pytest.mark.parametrize("mode", ["bilinear", 3])
@pytest.mark.parametrize("options", [{}, {"log_stats": "a_log"}], ids=str)
def test_an_affine_that_does_not_fire_keeps_the_affine(options, mode, either_way):
    step, sample = mt.RandAffined("image", prob=1.0, rotate_range=1.0, mode=mode), scan(SIZE)
    for run in Compose([step], **options), lambda one: md.decollate_batch(BatchCompose([step])([one]))[0]:
        step.prob = 1.0
        run(sample)
        step.prob = 0.0
        assert torch.allclose(run(sample)["image"].affine, sample["image"].affine)


def test_a_rotation_leaves_no_trace_beside_the_foreground(either_way):
    image = torch.nn.functional.pad(torch.full((1, 5, 15, 15), 900.0), (3, 3, 3, 3, 7, 9))
    assert Compose([mt.Rotate((0.3, 0, 0))])(image).flatten(2).ne(0).any(2).sum() == 5


@pytest.mark.parametrize("kind", [mt.Rand2DElastic, mt.Rand3DElasticd], ids=str)
def test_an_elastic_step_that_does_not_fire_changes_no_voxel(kind):
    step = kind(4, (1, 2), prob=0.0) if kind is mt.Rand2DElastic else kind("image", (3, 4), (1, 2), prob=0.0)
    for more in range(3, 9):
        image = torch.nn.functional.pad(torch.ones(1, 3, 3, 3), (5, 3, 5, 4, 5, more))
        got = Compose([step])(image[0]) if kind is mt.Rand2DElastic else Compose([step])({"image": image})["image"]
        assert torch.equal(plain(got).view_as(image), image)


def select_in_place(image):
    image[image < 40] = 0
    return image > 0


def test_a_select_fn_that_writes_changes_nothing(either_way):
    sample = scan(SIZE)
    got = Compose([mt.CropForegroundd("image", "image", select_in_place)])(sample)
    assert_untouched([sample], [scan(SIZE)])
    assert_same(got, mt.CropForegroundd("image", "image", lambda image: image >= 40)(sample))


def test_a_median_beside_an_infinity(either_way):
    image = torch.ones(1, 5, 5)
    image[0, 2, 2] = math.inf
    assert (Compose([mt.MedianSmooth(1)])(image) == 1).all()


def test_a_distortion_that_does_not_fire_leaves_other_items(either_way):
    assert type(Compose([mt.RandGridDistortiond("image", prob=0)])(scan(SIZE))["grade"]) is int


def test_a_size_below_one_voxel_is_refused(either_way):
    with pytest.raises(ValueError, match="less than a voxel"):
        Compose([mt.RandSpatialCropd(KEYS, (4, 4, 0.5))])(scan(SIZE))


@pytest.mark.parametrize("marker", [math.nan, "no_channel"])
def test_a_spacing_says_that_the_channel_axis_is_missing(marker, either_way, recwarn):
    image = MetaTensor(torch.rand(SIZE), meta={"original_channel_dim": marker, "spatial_shape": np.array(SIZE)})
    Compose([mt.EnsureChannelFirstd("image"), mt.Spacingd("image", 2)])({"image": image})
    assert not [warning for warning in recwarn if "channel" in str(warning.message)]
    with pytest.warns(UserWarning, match="key 'image' without a channel axis"):
        Compose([mt.Spacingd("image", 2)])({"image": image})


def test_the_inverse_of_a_lazy_spacing_is_eager(either_way):
    chain = Compose([mt.Spacingd("label", 1.3, mode="nearest", lazy=True)])
    sample = scan(SIZE)
    label = chain.inverse(chain(sample))["label"]
    assert (label.shape, label.pending_operations) == (sample["label"].shape, [])
    assert torch.equal(plain(label), plain(label).round())


def test_a_histogram_shift_of_integers_stays_in_their_range(either_way):
    image = torch.arange(5, 245, dtype=torch.int16).view(1, 12, 20)
    assert plain(Compose([mt.RandHistogramShift(prob=1)])(image)).aminmax() == image.aminmax()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.int32], ids=str)
@pytest.mark.parametrize("height", [9, 14, 30])
def test_a_spike_in_integers_is_clamped_to_their_range(dtype, height, either_way):
    def run(kind, image):
        return plain(kind([mt.RandKSpaceSpikeNoise(1, (height, height))]).set_random_state(0)(image))

    image, limits = torch.arange(120).view(1, 10, 12).to(dtype), torch.iinfo(dtype)
    got, want = run(Compose, image), run(mt.Compose, image.double())
    assert got.dtype is dtype
    margin = 1 + 1e-5 * want.abs().max().item()
    torch.testing.assert_close(got.double(), want.clamp(limits.min, limits.max).trunc(), rtol=0, atol=margin)


@pytest.mark.parametrize("lazy", [False, True])
def test_autocast_moves_no_voxel(lazy, either_way):
    def run():
        steps = [mt.Spacingd(KEYS, 1.3, dtype=np.float32), mt.Rand3DElasticd(KEYS, (3, 4), (1, 2), 1, rotate_range=0.4)]
        return Compose([*steps, steps[0]], lazy=lazy).set_random_state(0)(scan(SIZE))

    with torch.autocast("cpu"):
        got = run()
    assert torch.equal(plain(got["image"]), plain(run()["image"]))


def _invert(chain, sample):
    return mt.Invertd("pred", chain, "image")(sample | {"pred": sample["image"].clone()})


LOOKS = {
    "len": lambda chain, _: len(chain),
    "bool": lambda chain, _: bool(chain),
    "flatten": lambda chain, _: chain.flatten(),
    "index": lambda chain, _: chain.get_index_of_first(callable),
    "inverse": Compose.inverse,
    "batch inverse": lambda chain, sample: BatchCompose(chain).inverse(sample),
    "Invertd": _invert,
    "fused Invertd": lambda chain, sample: Compose([mt.Invertd("image", chain)])(sample),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=list(LOOKS))
def test_looking_at_a_chain_or_undoing_it_draws_nothing(look):
    def turn():
        return mt.RandRotated("image", 0.5, prob=1.0)

    set_determinism(0)
    try:
        nested = [Compose([turn()]), mt.Compose([turn()], map_items=False), mt.OneOf([mt.Compose([turn()])])]
        chain = Compose([turn(), mt.Compose([turn()]), *nested])
        twin, states = copy.deepcopy(chain), (np.random.get_state()[1:3], torch.get_rng_state())
        for _ in range(2):
            sample = chain(scan(SIZE))
            assert_same(sample, twin(scan(SIZE)))
            look(chain, sample)
        assert chain.R.rand() == twin.R.rand()
        np.testing.assert_equal(np.random.get_state()[1:3], states[0])
        assert torch.equal(torch.get_rng_state(), states[1])
    finally:
        set_determinism(None)


@pytest.mark.parametrize("form", ["dictionary", "array", "indices"])
def test_negative_crops_of_a_uint8_tensor_lie_on_its_background(form, either_way, monai_finds_background):
    monai_finds_background.undo()
    label = torch.ones(1, 16, 16, dtype=torch.uint8)
    label[0, 8, 8] = 0
    how = {"pos": 0, "neg": 1, "num_samples": 16}
    if form == "array":
        patches = Compose([mt.RandCropByPosNegLabel(1, label, **how)])(label)
    else:
        keys = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
        steps = [mt.FgBgToIndicesd("label"), mt.RandCropByPosNegLabeld("label", "label", 1, **how, **keys)]
        patches = [one["label"] for one in Compose(steps[form == "dictionary" :])({"label": label})]
    assert [patch.item() for patch in patches] == [0] * 16
