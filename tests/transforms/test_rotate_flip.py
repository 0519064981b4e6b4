import copy
import math
import pickle

import monai.transforms as mt
import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_gpu import BatchCompose, RandRotateFlip, RandRotateFlipd, rotation_input_size
from tests.parity.harness import KEYS, assert_same, assert_untouched, assert_values, independent, plain, scan

MODES = ("bilinear", "nearest")
CASES = [
    ((31, 26), {}),
    ((31, 26), {"spatial_size": (16, 17), "flip_axes": (1,), "padding_mode": "zeros"}),
    ((31, 26), {"spatial_size": (40, -1), "flip_axes": (), "prob": 0.5}),
    ((15, 18, 13), {"range_y": 0.5, "range_z": (0.1, 0.2), "padding_mode": "reflection"}),
    ((15, 18, 13), {"range_x": 0.3, "range_z": 1.0, "spatial_size": 8, "flip_axes": (2, -3), "prob": 0.5}),
]


def stock_chain(rank, keys, range_x=math.pi, prob=1.0, flip_axes=None, spatial_size=None, **rotation):
    def make(name, *args, **kwargs):
        return getattr(mt, name + "d")(keys, *args, **kwargs) if keys else getattr(mt, name)(*args, **kwargs)

    crop = [make("CenterSpatialCrop", spatial_size)] if spatial_size else []
    flips = [make("RandFlip", 0.5, axis) for axis in (range(rank) if flip_axes is None else flip_axes)]
    return mt.Compose([make("RandRotate", range_x, prob=prob, **rotation), *crop, *flips])


def assert_same_image(got, want):
    assert got.shape == want.shape
    assert_values(got, want)
    torch.testing.assert_close(got.affine, want.affine, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "options"), CASES)
def test_values_affines_and_inverses_equal_the_stock_chain(size, options):
    sample = scan(size)
    before = independent(sample)
    ours, stock = RandRotateFlipd(KEYS, mode=MODES, **options), stock_chain(len(size), KEYS, mode=MODES, **options)
    for seed in range(4):
        got, want = ours.set_random_state(seed)(sample), stock.set_random_state(seed)(independent(sample))
        for result, wanted in ((got, want), (ours.inverse(got), stock.inverse(copy.deepcopy(want)))):
            for key in KEYS:
                assert_same_image(result[key], wanted[key])
            assert result["label"].dtype is torch.uint8
        assert result["image"].applied_operations == []
    assert_untouched([sample], [before])


@pytest.mark.parametrize(("size", "options"), CASES)
def test_the_array_form_equals_the_stock_chain(size, options):
    ours = RandRotateFlip(**options).set_random_state(1)
    stock, image = stock_chain(len(size), None, **options).set_random_state(1), scan(size)["image"]
    for _ in range(4):
        assert_same_image(ours(image), stock(image.clone()))


def test_a_batch_equals_its_samples_in_turn_and_each_has_its_own_draw():
    samples = [scan((15, 18, 13))] * 4
    make = lambda: RandRotateFlipd(KEYS, 0.5, 0.5, 0.5, spatial_size=9, mode=MODES)  # noqa: E731
    chain = mt.Compose([make()]).set_random_state(0)
    batch = BatchCompose([pickle.loads(pickle.dumps(make()))], strict=True).set_random_state(0)(samples)
    assert_same(batch, list_data_collate([chain(sample) for sample in samples]))
    assert len(batch["image"].affine.unique(dim=0)) == 4


def test_invertd_maps_a_prediction_back_without_blending():
    chain = mt.Compose([mt.CenterSpatialCropd(KEYS, 30), RandRotateFlipd(KEYS, mode=MODES)]).set_random_state(0)
    sample = scan((40, 40))
    (item,) = decollate_batch(BatchCompose(chain)([sample]))
    back = mt.Invertd("pred", chain, orig_keys="image")(item | {"pred": item["label"].float()})["pred"]
    torch.testing.assert_close(back.affine, sample["label"].affine)
    assert torch.equal(back, back.round())
    assert (back == sample["label"])[:, 11:29, 11:29].float().mean() > 0.9


@pytest.mark.parametrize("prob", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.uint16, torch.int64, torch.float16, torch.float64])
def test_dtypes(dtype, prob):
    values = torch.arange(42).view(1, 6, 7).to(dtype)
    result = RandRotateFlipd(KEYS, prob=prob, mode=MODES)({"image": values, "label": values})
    assert result["image"].dtype is (dtype if dtype.is_floating_point else torch.float32)
    assert result["label"].dtype is dtype


def test_large_label_values_survive():
    label = torch.tensor([2**53 + 1, -(2**62) - 1]).repeat(18).view(1, 6, 6)
    assert set(RandRotateFlip(mode="nearest")(label).flatten().tolist()) == {2**53 + 1, -(2**62) - 1}


def test_a_subclass_still_works():
    class Mine(RandRotateFlipd):
        pass

    batches = [BatchCompose([kind("image")]).set_random_state(0)([scan((8, 8))]) for kind in (Mine, RandRotateFlipd)]
    assert torch.equal(batches[0]["image"], batches[1]["image"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": ("bilinear", "neerest")}, r"\['image', 'label'\]\) got mode='neerest'. Use one of nearest"),
        ({"mode": ("nearest",) * 3}, "3 values of `mode`"),
        ({"padding_mode": "edge"}, "padding_mode='edge'"),
        ({"range_x": math.nan}, "range_x=nan"),
        ({"range_z": (0, math.inf)}, "range_z="),
        ({"prob": math.nan}, "prob=nan"),
        ({"flip_prob": 2}, "flip_prob=2"),
        ({"flip_axes": (3,)}, "flip_axes="),
        ({"spatial_size": (1.5, 2)}, "spatial_size="),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"RandRotateFlipd.*{message}"):
        RandRotateFlipd(KEYS, **options)


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        (torch.ones(8, 8), {}, "key 'label'.* no channel axis.*EnsureChannelFirst"),
        (torch.ones(1, 8, 9), {}, r"key 'image' has size \(8, 8\) and key 'label' has \(8, 9\)"),
        (torch.ones(1, 8, 8), {"spatial_size": (4, 4, 4)}, "key 'image'.*2D.*EnsureChannelFirst"),
        (torch.ones(1, 8, 8), {"flip_axes": 2}, "the image is 2D"),
        (torch.ones(2, 1, 8, 8, 8), {}, "key 'label'.*BatchCompose"),
        (list_data_collate([MetaTensor(torch.ones(1, 8, 8))]), {}, "key 'label'.*a batch.*BatchCompose"),
        ("label.nii", {}, "key 'label' is a str"),
    ],
)
def test_bad_samples(label, options, message):
    with pytest.raises((ValueError, TypeError), match=f"RandRotateFlipd.*{message}"):
        RandRotateFlipd(KEYS, **options)({"image": torch.ones(1, 8, 8), "label": label})


def test_a_volume_loaded_without_a_channel_axis_is_not_taken_for_2d(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((6, 7, 8), "f4"), np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(ValueError, match="no channel axis"):
        RandRotateFlip()(mt.LoadImage()(tmp_path / "a.nii"))
    assert RandRotateFlip()(mt.LoadImage(ensure_channel_first=True)(tmp_path / "a.nii")).shape == (1, 6, 7, 8)


def test_a_volume_loaded_with_its_channel_last_is_refused(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((6, 7, 8, 2), "f4"), np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(ValueError, match="channel axis is the last"):
        RandRotateFlip()(mt.LoadImage()(tmp_path / "a.nii"))


def padding_shows(size, spatial_size, ranges, count):
    step = RandRotateFlip(*ranges, spatial_size=spatial_size, padding_mode="zeros")
    batch = BatchCompose([step], track_meta=False).set_random_state(0)([torch.ones(1, *size)] * count)
    return bool(plain(batch).min() < 0.999)


@pytest.mark.parametrize(
    ("spatial_size", "ranges"),
    [
        ((64, 64), (math.pi,)),
        ((33, 70), (math.pi,)),
        ((64, 63), ((0.1, 0.3),)),
        ((20, 21, 9), (0.5, 0.5, 0.5)),
        ((20, 20, 20), (math.pi,) * 3),
        ((24, 24, 8), (0, 0, math.pi)),
        ((10, 24, 16), ((-0.1, 0.6), (0.2, 0.4), 0)),
    ],
)
def test_the_input_size_hides_all_padding_and_is_tight(spatial_size, ranges):
    size = rotation_input_size(spatial_size, *ranges)
    assert not padding_shows(size, spatial_size, ranges, 400)
    for axis in np.flatnonzero(np.subtract(size, spatial_size)):
        assert padding_shows(np.subtract(size, 4 * (np.arange(len(size)) == axis)), spatial_size, ranges, 400)


def test_the_corners_of_a_square_tile_at_45_degrees():
    assert rotation_input_size((512, 512)) == (724, 724)
    assert rotation_input_size((96, 96, 32), range_x=0, range_z=0.3) == (120, 120, 32)
    diagonal = [(math.pi / 4,) * 2]
    assert not padding_shows((724, 724), (512, 512), diagonal, 1)
    assert padding_shows((722, 722), (512, 512), diagonal, 1)
