"""Hard cases that random chains found, each in its smallest form."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import decollate_batch, list_data_collate

from monai_gpu import BatchCompose
from tests.parity.harness import KEYS, assert_same, check_parity, plain, scan, stock_batch


@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8], ids=str)
def test_a_zoom_without_a_dtype_works_in_that_of_the_image(dtype):
    image = scan((9, 8), dtype=dtype)["image"]
    check_parity(lambda: [mt.RandZoom(1.0, 1.2, 1.4, mode="bilinear", dtype=None)], [image], strict=False)


def test_some_of_records_its_order_for_a_plain_tensor():
    def make():
        return [mt.SomeOf([mt.ToTensord("image", track_meta=False)])]

    samples = [scan((5, 6), seed) for seed in range(2)]
    check_parity(make, samples, strict=False)
    chain = BatchCompose(make())
    restored = chain.inverse(decollate_batch(chain(samples))[0])
    assert np.array_equal(restored["image"], plain(samples[0]["image"]))


def test_an_affine_whose_parts_share_one_generator():
    ours, stock = (mt.RandAffined(KEYS, prob=1.0, rotate_range=1.0, mode="bilinear") for _ in range(2))
    chains = BatchCompose([ours]), mt.Compose([stock])
    for step in (ours, stock):
        step.set_random_state(state=np.random.RandomState(0))
    samples = [scan((9, 8))]
    assert_same(chains[0](samples), stock_batch(chains[1], samples))


def test_a_low_resolution_step_that_does_not_fire_leaves_a_tensor_plain():
    got = check_parity(lambda: [mt.RandSimulateLowResolution(prob=0.0)], [torch.rand(2, 5, 6)])
    assert type(got) is torch.Tensor


def array_then_meta_tensor():
    """Our batch and MONAI's for two arrays, of which a step that fires for the second alone makes a MetaTensor."""

    def make():
        return mt.Compose([mt.SomeOf([mt.ToTensord("image")], num_transforms=(0, 1))]).set_random_state(605045)

    samples, stock = [{"image": np.full((1, 3, 2), row, np.float32)} for row in range(2)], make()
    rows = [stock(sample) for sample in samples]
    if [type(row["image"]).__name__ for row in rows] != ["ndarray", "MetaTensor"]:
        pytest.fail("the step no longer fires for the second sample alone")
    return BatchCompose(make())(samples)["image"], list_data_collate(rows)["image"]


def test_an_array_before_a_meta_tensor_gives_a_batch_with_metadata_for_each_row():
    got, want = array_then_meta_tensor()
    assert torch.equal(plain(got), plain(want))
    assert not want.is_batch or want.affine.ndim == 2, "MONAI stacks the rows as arrays, and keeps one's metadata"
    assert (got.is_batch, got.affine.shape) == (True, (2, 4, 4))
    assert [record["class"] for record in got.applied_operations[1]] == ["ToTensord", "SomeOf"]


@pytest.mark.parametrize("options", [{}, {"nonzero": True}, {"channel_wise": True}], ids=str)
@pytest.mark.parametrize("value", [0.1, -1000.3, 7.7e8])
def test_a_constant_image_is_normalised_to_zeros(value, options):
    got = BatchCompose([mt.NormalizeIntensity(**options)], strict=True)([torch.full((2, 33, 31), value)])
    assert not got.any()


def test_an_elastic_step_that_does_not_fire_leaves_no_foreground_for_a_crop():
    bend = mt.Rand3DElasticd("label", (3, 4), (1, 2), prob=0.0, mode="bilinear")
    labels = (torch.nn.functional.pad(torch.ones(1, 3, 3, 3), (5, 3, 5, 4, 5, more)) for more in range(3, 50))
    label = next(one for one in labels if (bend({"label": one})["label"] > 0).sum() > 27)  # it depends on the CPU
    crop = mt.RandCropByPosNegLabeld("label", "label", (1, 1, 1), pos=1, neg=0, num_samples=50)
    assert (BatchCompose([bend, crop], strict=True)([{"label": label}])["label"] == 1).all()
