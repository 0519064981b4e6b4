"""Chains with boxes and points, of which each sample has another number."""

import itertools
from functools import partial

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.apps.detection.transforms.box_ops import convert_mask_to_box
from monai.data.utils import no_collation

import monai_gpu
from monai_gpu import CopyToDeviced
from monai_gpu.engine.engine import Options
from tests.parity.harness import assert_same, assert_untouched, assert_values, independent, plain, run_chain, scan
from tests.parity.table.detection import boxes_in

BOTH = {"image_keys": "image", "box_keys": "box", "box_ref_image_keys": "image"}
MASKS = {"box_keys": "box", "box_mask_keys": "mask", "label_keys": "label", "min_fg_label": 0}
KEYS = ("image", "box", "label")
KINDS = {"MetaTensor": md.MetaTensor, "Tensor": torch.clone, "ndarray": torch.Tensor.numpy}


def cases(rank=3, kind="MetaTensor", counts=(2, 0, 3, 1)):
    samples = []
    for seed, count in enumerate(counts):
        size = (24 + seed, 20, 14)[:rank]
        items = {"box": boxes_in(size, count, seed), "label": torch.arange(count) + seed}
        image = scan(size, seed, 1)["image"]
        del image.meta["pixdim"]  # MONAI's patches share and overwrite it: a known difference
        samples.append({"image": image} | {key: KINDS[kind](one) for key, one in items.items()})
    return samples


def nodule_cases():
    """As a datalist has them: lists of centres and sides, in the world's LPS coordinates."""
    samples = cases()
    for sample in samples:
        sample["image"].affine = torch.diag(torch.tensor([-0.7, 0.7, 1.25, 1], dtype=torch.float64))
        world = dt.AffineBoxToWorldCoordinated("box", "image", affine_lps_to_ras=True)(sample)
        sample |= {"box": dt.ConvertBoxModed("box", dst_mode="cccwhd")(world)["box"].tolist()}
        sample |= {"label": sample["label"].tolist()}
    return samples


def crop(size, **options):
    return dt.RandCropBoxByPosNegLabeld("image", "box", "label", size, **{"num_samples": 3, **options})


def nodule_chain():
    """The model zoo's `lung_nodule_ct_detection`, with more frequent steps and without its noise."""
    return [
        mt.EnsureTyped(["image", "box"]),
        mt.EnsureTyped("label", dtype=torch.long),
        dt.StandardizeEmptyBoxd("box", "image"),
        mt.Orientationd("image", axcodes="RAS"),
        mt.ScaleIntensityRanged("image", -20, 70, 0, 1, clip=True),
        dt.ConvertBoxToStandardModed("box", mode="cccwhd"),
        dt.AffineBoxToImageCoordinated("box", "image", affine_lps_to_ras=True),
        crop((16, 16, 10)),
        dt.RandZoomBoxd(**BOTH, prob=0.5, min_zoom=0.7, max_zoom=1.4, padding_mode="constant"),
        dt.ClipBoxToImaged("box", "label", "image"),
        *(dt.RandFlipBoxd(**BOTH, prob=0.5, spatial_axis=axis) for axis in range(3)),
        dt.RandRotateBox90d(**BOTH, prob=0.75),
        dt.BoxToMaskd(**MASKS, box_ref_image_keys="image", ellipse_mask=True),
        mt.RandRotated(["image", "mask"], 0.52, 0.52, 0.52, prob=0.5, mode="nearest", padding_mode="zeros"),
        dt.MaskToBoxd(**MASKS),
        mt.DeleteItemsd("mask"),
        mt.RandGaussianSmoothd("image", prob=0.3),
        mt.RandScaleIntensityd("image", 0.25, prob=0.5),
        mt.RandShiftIntensityd("image", 0.1, prob=0.5),
        mt.EnsureTyped(["image", "box"]),
        mt.EnsureTyped("label", dtype=torch.long),
        mt.ToTensord(KEYS),
    ]


def same_values(got, want, name, tied):
    if name.endswith(("['image']", "['mask']")):
        assert_values(got, want, name, tied)
    else:
        torch.testing.assert_close(plain(got), plain(want), atol=1e-4, rtol=1e-5, msg=lambda text: f"{name}: {text}")


def same_types(got, want):
    for ours, theirs in zip(flat(got), flat(want), strict=True):
        for key, item in theirs.items():
            assert (type(ours[key]), getattr(ours[key], "dtype", None)) == (type(item), getattr(item, "dtype", None))


def flat(batch):
    return [row for item in batch for row in (item if isinstance(item, list) else [item])]


def check(make, samples, seeds=(0,), inverse=False):
    before = independent(samples)
    for seed in seeds:
        ours, stock = (mt.Compose(make()).set_random_state(seed) for _ in range(2))
        got = run_chain(ours, samples, Options(strict=True), no_collation)
        want = [stock(independent(sample)) for sample in samples]
        assert_same(got, want, values=same_values)
        same_types(got, want)
        if inverse:
            undone = [monai_gpu.Compose(ours.transforms).inverse(sample) for sample in got]
            assert_same(undone, list(map(stock.inverse, want)), values=same_values)
    assert_untouched(samples, before)
    return got


pytestmark = pytest.mark.filterwarnings("ignore:Num foregrounds", "ignore:.*labels:FutureWarning")


@pytest.mark.parametrize("end", [None, -1], ids=["whole", "with-history"])
def test_the_lung_nodule_chain(end):
    patches = flat(check(lambda: nodule_chain()[:end], nodule_cases(), seeds=[len(nodule_chain()[:end])]))
    assert {0, 1, 2} <= {len(patch["box"]) for patch in patches}


def test_the_lung_nodule_chain_never_waits_for_the_device():
    """The meta device holds no values, so any wait raises."""
    steps = nodule_chain()
    steps.insert(2, CopyToDeviced(KEYS, "meta"))
    got = run_chain(mt.Compose(steps).set_random_state(1), nodule_cases(), Options(strict=True), no_collation)
    want = run_chain(mt.Compose(nodule_chain()).set_random_state(1), nodule_cases(), Options(), no_collation)
    for ours, theirs in zip(flat(got), flat(want), strict=True):
        assert [(ours[key].is_meta, ours[key].shape) for key in KEYS] == [(True, theirs[key].shape) for key in KEYS]


@pytest.mark.parametrize(("rank", "kind"), [(3, "MetaTensor"), (2, "Tensor"), (2, "ndarray")])
def test_geometry_of_each_kind_of_array(rank, kind):
    def make():
        return [
            dt.RandZoomBoxd(**BOTH, prob=0.6, min_zoom=(0.6, 0.9), max_zoom=(1.4, 1.2), keep_size=False),
            dt.RandRotateBox90d(**BOTH, prob=0.7, max_k=4),
            dt.ZoomBoxd(**BOTH, zoom=[0.83] * rank),
            dt.RandFlipBoxd(**BOTH, prob=0.5),
            dt.RotateBox90d(**BOTH),
            crop(7, whole_box=False),
            dt.BoxToMaskd(**MASKS, box_ref_image_keys="image"),
            dt.MaskToBoxd("found", "mask", "classes", 0, torch.float64, torch.int32),
        ]

    check(make, cases(rank, kind), seeds=(0, 1))


def test_boxes_that_became_arrays_stay_arrays():
    check(lambda: [mt.ToNumpyd(["box", "label"]), crop(7), dt.FlipBoxd(**BOTH)], cases(2))


def test_an_image_that_is_not_turned_keeps_its_type():
    samples = [sample | {"image": sample["image"].numpy()} for sample in cases(2)]
    got = check(lambda: [dt.RandRotateBox90d(**BOTH, prob=0.5)], samples)
    assert {type(sample["image"]) for sample in got} == {np.ndarray, md.MetaTensor}


def test_the_inverse_gives_boxes_in_the_world():
    def make():
        return [
            *nodule_chain()[:7],
            dt.RandZoomBoxd(**BOTH, prob=1, min_zoom=0.7, max_zoom=1.4),
            dt.RandFlipBoxd(**BOTH, prob=0.5, spatial_axis=1),
            dt.RandRotateBox90d(**BOTH, prob=1),
            dt.FlipBoxd(**BOTH, spatial_axis=2),
        ]

    check(make, nodule_cases(), inverse=True)


@pytest.mark.parametrize(
    "options",
    [
        {"thresh_image_key": "image", "image_threshold": 60, "neg": 4},
        {"fg_indices_key": "fg", "bg_indices_key": "bg"},
        {"fg_indices_key": "fg", "bg_indices_key": "absent"},
        {"allow_smaller": True, "size": (25, -1, 5)},
    ],
    ids="-".join,
)
def test_where_the_crop_finds_its_centres(options):
    samples = [sample | {"fg": np.arange(900, 2000, 7), "bg": torch.arange(50)} for sample in cases()]
    check(lambda: [crop(**{"size": (5, 8, 3), **options})], samples)


@pytest.mark.parametrize(
    "step",
    [
        partial(mt.RandRotated, range_x=0.7, prob=0.8, mode="nearest", padding_mode="border"),
        partial(mt.RandRotated, range_x=0.7, prob=0.8, mode="nearest", padding_mode="reflection"),
        partial(mt.RandRotated, range_x=0.7, prob=0.8, mode="nearest", keep_size=False),
        partial(mt.RandSpatialCropd, roi_size=9),
        partial(mt.SpatialPadd, spatial_size=40, mode="edge"),
        partial(mt.ThresholdIntensityd, threshold=2),
    ],
    ids=["border", "reflection", "larger", "crop", "pad", "threshold"],
)
def test_boxes_are_found_in_masks_after(step):
    to_mask = partial(dt.BoxToMaskd, **MASKS, box_ref_image_keys="image", ellipse_mask=True)
    check(lambda: [to_mask(), step("mask"), dt.MaskToBoxd(**MASKS)], cases(2, "Tensor", (2, 2, 0, 3)), seeds=(0, 1))


def test_a_long_way_through_masks_gives_the_boxes_of_the_finished_masks():
    """Only a part of each mask is warped to find its box."""
    steps = [
        dt.BoxToMaskd(**MASKS, box_ref_image_keys="image", ellipse_mask=True),
        mt.RandFlipd("mask", 0.5),
        mt.RandAffined("mask", prob=1, rotate_range=1, scale_range=0.5, mode="nearest", padding_mode="zeros"),
        mt.BorderPadd("mask", 2),
        mt.RandRotate90d("mask", 0.5),
        mt.RandRotated("mask", 0.5, prob=0.5, mode="nearest"),
        dt.MaskToBoxd(**MASKS),
    ]
    for sample in run_chain(mt.Compose(steps).set_random_state(0), cases() * 3, Options(strict=True), no_collation):
        boxes, labels = convert_mask_to_box(sample["mask"])
        assert (sample["box"].tolist(), sample["label"].tolist()) == (boxes.tolist(), labels.tolist())


def test_stacking_unequal_numbers_of_boxes_names_the_fix():
    with pytest.raises(RuntimeError, match=r"'box' cannot be batched.*collate_fn=no_collation"):
        monai_gpu.BatchCompose([mt.CenterSpatialCropd("image", 8)])(cases(2))


def test_a_box_beyond_the_image_gives_monais_error():
    samples = [sample | {"box": sample["box"] + 30} for sample in cases(2)]
    with pytest.raises(ValueError, match=r"larger than the image(.|\n)*sample 0"):
        run_chain(mt.Compose([dt.BoxToMaskd(**MASKS, box_ref_image_keys="image")]), samples, Options(), no_collation)


@pytest.mark.parametrize("rank", [2, 3])
def test_keypoints_follow_random_warps(rank):
    def make():
        return [
            mt.ConvertBoxToPointsd("box", "corners"),
            mt.ApplyTransformToPointsd(["points", "corners"], "image", invert_affine=False),
            mt.RandFlipd("image", 0.5, 0),
            mt.RandAffined("image", prob=1, rotate_range=0.4, translate_range=3, scale_range=0.1),
            mt.RandSpatialCropSamplesd("image", 12, 2),
            mt.ApplyTransformToPointsd(["points", "corners"], "image", torch.float32),
            mt.ConvertPointsToBoxesd("corners", "moved"),
        ]

    samples = cases(rank, counts=(2, 2, 3, 1))
    for count, sample in enumerate(samples):
        sample["points"] = boxes_in((9,) * rank, count, 0)[None, :, :rank]
    check(make, samples)


def test_one_sample_at_a_time():
    ours, stock = (kind(nodule_chain()[:-1]).set_random_state(4) for kind in (monai_gpu.Compose, mt.Compose))
    for sample in nodule_cases():
        got = ours(independent(sample))
        assert_same(got, stock(independent(sample)), values=same_values)
        assert all(a["box"] is not b["box"] for a, b in itertools.combinations(got, 2))


def test_a_mask_without_voxels_has_no_boxes():
    (sample,) = monai_gpu.BatchCompose([dt.MaskToBoxd(**MASKS)])([{"mask": torch.zeros(1, 0, 4)}])["box"]
    assert sample.shape == (0, 4)
