import math

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import Dataset
from scipy.ndimage import median_filter

from monai_gpu import BatchCompose, Compose, DataLoader
from monai_gpu.lowering.intensity import median
from tests.parity.harness import KEYS, assert_same, check_parity, independent, plain, scan, stock_batch


@pytest.mark.parametrize(
    "radius", [(0, 0), (0, 1), (2, 0), (1, 2), (3, 3), (5, 4), (1, 1, 1), (1, 0, 2), (2, 2, 2)], ids=str
)
def test_medians_are_scipys_however_the_work_is_cut(radius, monkeypatch):
    monkeypatch.setattr(median, "_CPU_VALUES", 6000)
    images = torch.randint(50, (3, 2, *(4, 9, 7)[: len(radius)]), generator=torch.Generator().manual_seed(0))
    want = median_filter(images.numpy(), (1, 1, *(2 * one + 1 for one in radius)), mode="nearest")
    assert torch.equal(BatchCompose([mt.MedianSmooth(radius)], strict=True)(list(images)), torch.tensor(want).float())


@pytest.mark.parametrize("size", [(7, 8), (5, 6, 7)], ids=str)
def test_a_nan_spreads_over_its_windows_as_in_monai(size):
    image = scan(size)["image"]
    image[1, 3, 4] = math.nan
    check_parity(lambda: [mt.MedianSmooth(1)], [image], seeds=(0,))


def test_an_infinity_is_a_value_like_any_other_for_a_median():
    image = torch.ones(1, 5, 5)
    image[0, 2, 2] = math.inf
    assert BatchCompose([mt.MedianSmooth(1)])([image]).unique().tolist() == [1]


def test_samples_of_unequal_size_between_gated_steps():
    def steps():
        return [
            mt.RandZoomd(KEYS, 0.5, mode="nearest"),
            mt.RandCoarseShuffled(KEYS, 3, 4, prob=0.6),
            mt.OneOf([mt.MedianSmoothd("image", 1), mt.RandFlipd("image")]),
            mt.RandSmoothDeformd(KEYS, (10, 9), (3, 3), prob=0.6, def_range=0.1),
            mt.CenterSpatialCropd(KEYS, 8),
            mt.RandSmoothFieldAdjustContrastd("image", (8, 8), (2, 2), prob=0.6),
        ]

    check_parity(steps, [scan((9 + seed % 3, 11), seed) for seed in range(6)])


def test_a_field_of_another_size_than_the_image_is_refused():
    with pytest.raises(ValueError, match=r"size \(5, 6\), but spatial_size is \(8, 8\)"):
        BatchCompose([mt.RandSmoothFieldAdjustIntensity((8, 8), (2, 2), prob=1)])([torch.ones(1, 5, 6)])


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray], ids=["tensors", "arrays"])
@pytest.mark.parametrize("weights", [np.zeros((1, 9, 8)), np.linspace(-1, 1, 72).reshape(1, 9, 8)], ids=["0", "signed"])
def test_weights_that_monai_treats_specially(weights, convert):
    samples = [scan((9, 8), seed) | {"weights": convert(weights.astype(np.float32))} for seed in range(2)]
    check_parity(lambda: [mt.RandWeightedCropd(KEYS, "weights", (8, 3), 4)], samples)
    assert np.array_equal(samples[0]["weights"], weights.astype(np.float32))


def tiles(*later):
    """The chain of multiple-instance learning on slides."""
    return [mt.RandGridPatchd("image", (4, 4), num_patches=7, sort_fn="min", constant_values=255), *later]


def slides():
    samples = [{"image": scan((9 + 4 * seed, 14), seed, 3)["image"].abs().to(torch.uint8)} for seed in range(3)]
    samples[2]["image"][:, :9] = 1  # tiles whose sums tie
    for sample in samples:
        del sample["image"].meta["pixdim"]  # MONAI's slices would all write to one
    return samples


def test_tiles_of_slides_of_unequal_size():
    later = mt.SplitDimd("image", dim=0, keepdim=False, list_output=True)
    check_parity(lambda: tiles(later, mt.RandFlipd("image", 0.5), mt.ScaleIntensityRanged("image", 0, 255)), slides())


def test_tiles_are_a_batch_for_later_code():
    def steps():
        return tiles(lambda sample: sample | {"where": sample["image"][1].meta["location"]})

    check_parity(steps, slides(), strict=False)
    want = mt.Compose(tiles()).set_random_state(0)(independent(slides()[0]))
    assert_same(Compose(tiles()).set_random_state(0)(slides()[0]), want)


def test_tiles_are_chosen_by_the_workers(tmp_path):
    np.save(tmp_path / "slide.npy", np.ones((3, 9, 9), np.float32))
    chain = mt.Compose([mt.LoadImaged("image"), *tiles(mt.ShiftIntensityd("image", 1))])
    loader = DataLoader(Dataset([{"image": tmp_path / "slide.npy"}], chain), num_workers=1, device="cpu")
    assert "only what RandGridPatchd(image) leaves" in loader.explain()


def test_a_grid_without_a_patch_is_refused():
    with pytest.raises(ValueError, match=r"No patch of \(4, 4\) fits an image of size \(5, 6\)"):
        BatchCompose([mt.GridPatch((4, 4), offset=(2, 0))])([torch.ones(1, 5, 6)])


def test_the_gradient_of_a_smooth_contrast():
    image = torch.rand(2, 6, 7, generator=torch.Generator().manual_seed(0)).requires_grad_()
    step = mt.RandSmoothFieldAdjustContrast((6, 7), (2, 2), prob=1, gamma=(1.5, 2))
    want = mt.Compose([step]).set_random_state(0)(image)
    got = BatchCompose([step], strict=True).set_random_state(0)([image])
    torch.testing.assert_close(*(torch.autograd.grad(one.square().sum(), image)[0] for one in (got, want)))


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "border"), ("nearest", "zeros")])
@pytest.mark.parametrize("size", [(70, 90), (19, 15, 17)], ids=str)
def test_deformed_labels_are_exact_where_rounding_would_decide(size, mode, padding):
    options = {"pad": 1, "field_mode": "bilinear" if len(size) == 2 else "trilinear", "prob": 1, "def_range": 0.1}
    chain = mt.Compose(
        mt.RandSmoothDeform(size, (4,) * len(size), grid_mode=mode, grid_padding_mode=padding, **options)
    )
    labels = [torch.full((1, *size), value, dtype=torch.uint8) for value in (3, 7, 100)]
    got = BatchCompose(chain, strict=True).set_random_state(0)(labels)
    assert torch.equal(plain(got), plain(stock_batch(chain.set_random_state(0), labels)))
