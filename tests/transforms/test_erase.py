import math

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import list_data_collate

from monai_gpu import CopyToDeviced, RandErase, RandErased
from tests.backends.engines import ENGINES
from tests.parity.harness import KEYS, assert_same, assert_untouched, independent, plain, scan
from tests.transforms.test_mixing import run


def boxes(size, count=60, **options):
    """The corners and sides of the boxes in `count` samples."""
    found = []
    for image in run(RandErase(1.0, **options), torch.ones(count, 1, *size, dtype=torch.uint8)):
        places = (plain(image)[0] == 0).nonzero()
        low, sides = places.amin(0), places.amax(0) - places.amin(0) + 1
        assert len(places) == sides.prod(), "one whole box"
        found.append(torch.stack([low, sides]))
    return torch.stack(found).unbind(1)


@pytest.mark.parametrize("size", [(60, 70), (60, 1, 70), (36, 40, 38)])
def test_boxes_span_scale_ratio_and_all_places(size):
    lows, sides = boxes(size, scale=(0.05, 0.2), ratio=(0.5, 2.0))
    shares = sides.prod(1) / math.prod(size)
    assert 0.045 < shares.min() < 0.07
    assert 0.18 < shares.max() < 0.215
    real = sides[:, torch.tensor(size) > 1]
    assert 1.7 < (real.amax(1) / real.amin(1)).max() < 2.15
    assert (lows.amin(0) <= 2).all()
    assert (torch.tensor(size) - (lows + sides).amax(0) <= 2).all()


def test_ratio_is_height_over_width_as_in_torchvision():
    assert boxes((40, 40), 2, scale=(0.09, 0.09), ratio=(4, 4))[1].tolist() == [[24, 6]] * 2


@pytest.mark.parametrize("size", [(64, 64, 3), (3, 64, 64), (4, 200)])
def test_thin_images_are_erased_by_the_share_asked_for(size):
    shares = boxes(size, 8, scale=(0.3, 0.3))[1].prod(1) / math.prod(size)
    torch.testing.assert_close(shares, torch.full((8,), 0.3), atol=0.015, rtol=0)


@pytest.mark.parametrize(("share", "left"), [(0, 30), (1, 0)])
def test_the_ends_of_scale(share, left):
    assert RandErase(1.0, (share, share))(np.ones((1, 5, 6))).sum() == left


def test_prob_is_for_each_sample():
    erased = run(RandErase(0.3), torch.ones(1500, 1, 12, 12)).amin((1, 2, 3)) == 0
    assert erased.float().mean() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("engine", ENGINES)
def test_fills_share_one_box_and_fuse_with_their_neighbours(engine):
    samples = [one | {"noisy": one["image"]} for one in (scan((12, 14), seed) for seed in range(2))]
    keys, before = (*KEYS, "noisy"), independent(samples)

    def steps():
        fills = {"image": (-50, 200), "label": 255, "noisy": "random"}
        return [RandErased(keys, 1.0, (0.2, 0.3), value=fills), mt.Rotate90d(keys), mt.CenterSpatialCropd(keys, 10)]

    batch = run([CopyToDeviced(keys, engine.device), *steps()], samples, backend=engine.name)
    inside, kept = plain(batch["label"]) == 255, run(steps()[1:], samples)
    assert inside.any()
    assert torch.equal(plain(batch["label"]), torch.where(inside, 255, plain(kept["label"])))
    fill = torch.tensor([-50.0, 200]).view(2, 1, 1)
    assert torch.equal(plain(batch["image"]), torch.where(inside, fill, plain(kept["image"])))
    assert torch.equal(plain(batch["noisy"]) != plain(kept["noisy"]), inside.expand(-1, 2, -1, -1))
    alone = mt.Compose(steps()).set_random_state(0)
    assert_same(batch, list_data_collate([alone(one) for one in samples]), histories=False)
    assert_untouched(samples, before)


def test_the_random_fill_is_standard_normal_and_replaces_nans():
    erased = plain(run(RandErase(1.0, (0.3, 0.3), value="random"), torch.full((2, 3, 80, 80), torch.nan)))
    noise = erased[~erased.isnan()]
    assert len(noise) / erased.numel() == pytest.approx(0.3, abs=0.01)
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.04)
    assert len(noise.unique()) > 0.99 * len(noise), "channels and samples differ"


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bool, 1), (torch.int32, 2**30 + 1), (torch.int64, 2**40 + 1), (torch.float16, 0.1), (torch.float64, 0.1)],
)
def test_the_rest_of_the_image_is_exactly_as_it_was(dtype, value):
    image = torch.full((1, 9, 9), value, dtype=dtype)
    erased = RandErase(1.0, (0.2, 0.3)).set_random_state(0)(image)
    assert erased.dtype is dtype
    assert plain(erased).unique().tolist() == [0, image[0, 0, 0].item()]


def test_a_collated_batch_of_metatensors_is_taken_sample_by_sample():
    samples = [scan((12, 14), seed) for seed in range(3)]
    assert_same(run(RandErased(KEYS, 1.0), list_data_collate(samples)), run(RandErased(KEYS, 1.0), samples))


def test_runs_on_a_device_and_inside_any_container():
    steps = [
        CopyToDeviced(KEYS, "meta"),
        mt.SomeOf([RandErased("image", 1.0, value="random"), RandErased(KEYS, 1.0)], 2),
    ]
    assert run(steps, [scan((6, 7, 8))])["image"].is_meta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": (0.5, 0.1)}, "scale="),
        ({"scale": 0.5}, "scale="),
        ({"scale": (0, 2)}, "scale="),
        ({"ratio": (0, 1)}, "ratio="),
        ({"value": "noise"}, "value="),
        ({"value": {"image": 0}}, "one for each of the keys"),
        ({"value": (1, 2)}, "key 'label' has 1 channels"),
        ({"value": -1}, "whole numbers from 0 to 255"),
        ({"value": 0.5}, "whole numbers"),
        ({"value": "random"}, "cannot fill key 'label'"),
    ],
)
def test_bad_arguments_are_refused_even_if_nothing_fires(options, message):
    with pytest.raises(ValueError, match=message):
        RandErased(KEYS, prob=0.0, **options)(scan((6, 7)))
