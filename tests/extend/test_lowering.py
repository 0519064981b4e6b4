import runpy
from pathlib import Path

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose, CopyToDeviced, extend
from tests.parity.harness import KEYS, check_parity, scan


def custom(own, fused, prob=0.6):
    """A transform that draws a number and a corner, with its own code and its lowering."""

    class Customd(mt.RandomizableTransform, mt.MapTransform):
        def __init__(self, keys=KEYS):
            mt.MapTransform.__init__(self, keys, allow_missing_keys=True)
            mt.RandomizableTransform.__init__(self, prob)

        def draw(self, size):
            self.randomize(None)
            return (self.R.uniform(1, 2), self.R.randint(size)) if self._do_transform else None

        def __call__(self, data):
            keys = list(self.key_iterator(data))
            if not keys or (drawn := self.draw(data[keys[0]].shape[1:])) is None:
                return data
            return data | {key: own(data[key], *drawn) for key in keys}

    @extend.lowering(Customd)
    def lower(transform, images):
        for image, drawn in images.draw(transform.draw):
            fused(image, *drawn)

    return Customd


def box(corner):
    return slice(None), *(slice(start, start + 4) for start in corner)


def filled(x, corner, value):
    x = x.clone()
    x[box(corner)] = value
    return x


def channel_means(x):
    return x.float().mean(tuple(range(1, x.ndim)), keepdim=True)


OPERATIONS = {
    "arithmetic": (
        lambda x, a, _: ((x + a) * 3 - 2) / a,
        lambda x, a, _: x.add(a).multiply(3).subtract(2).divide(a),
    ),
    "power": (lambda x, a, _: x.clamp(min=0) ** a, lambda x, a, _: x.clamp(low=0).power(a)),
    "whole power": (lambda x, a, _: (x - a * 30) ** 3, lambda x, a, _: x.subtract(a * 30).power(3)),
    "threshold": (lambda x, a, _: (x >= a).to(x.dtype), lambda x, a, _: x.threshold(a)),
    "replace": (lambda x, a, _: torch.where((x >= a) & (x <= 40), 7, x), lambda x, a, _: x.replace(a, 40, 7)),
    "fill": (lambda x, _, at: filled(x, at, 3), lambda x, _, at: x.fill(at, np.full(at.shape[1], 4), 3)),
    "fill with a statistic": (
        lambda x, _, at: filled(x, at, x.max()),
        lambda x, _, at: x.fill(at, np.full_like(at, 4), x.statistic("max")),
    ),
    "crop": (lambda x, _, at: x[box(at)], lambda x, _, at: x.crop(at, np.full_like(at, 4))),
    "flip": (lambda x, *_: x.flip(1, -1), lambda x, *_: x.flip(0, -1)),
    "smooth": (lambda x, a, _: mt.GaussianSmooth(a)(x), lambda x, a, _: x.smooth(a)),
    "cast": (lambda x, *_: x.double(), lambda x, *_: x.cast(torch.float64)),
    "statistics": (
        lambda x, *_: (x - channel_means(x)) / x.float().std(),
        lambda x, *_: (lambda std: x.subtract(x.statistic("mean", channel_wise=True)).divide(std))(x.statistic("std")),
    ),
    "a statistic from before a crop and a blur": (
        lambda x, a, at: mt.GaussianSmooth(a)(x[box(at)]) - x.max(),
        lambda x, a, at: (lambda top: x.crop(at, np.full_like(at, 4)).smooth(a).subtract(top))(x.statistic("max")),
    ),
}


@pytest.mark.parametrize("size", [(14, 11), (9, 8, 7)], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_is_what_its_description_says(name, size):
    samples = [scan(tuple(side + index % 2 for side in size), index) for index in range(4)]
    extend.assert_same(custom(*OPERATIONS[name])(), samples, seeds=2)


@pytest.mark.parametrize("name", ["threshold", "replace", "fill", "crop", "flip"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_operations_that_choose_keep_integers(name, dtype):
    images = torch.randint(200, (3, 2, 9, 8), generator=torch.Generator().manual_seed(0)).to(dtype)
    samples = [{"image": image + (2**30 if dtype is torch.int32 else 0)} for image in images]
    extend.assert_same(custom(*OPERATIONS[name])(), samples, seeds=1)


def test_it_shares_one_pass_with_the_steps_around_it():
    kind = custom(*OPERATIONS["arithmetic"])

    def steps():
        return [mt.RandSpatialCropSamplesd(KEYS, 6, 2), kind("image"), mt.RandFlipd(KEYS, 0.5)]

    samples = [scan((9, 8, 7), seed) for seed in range(3)]
    check_parity(steps, samples)
    assert "1. RandSpatialCropSamplesd + Customd + RandFlipd ->" in BatchCompose(steps()).explain(samples)


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_operation_reads_from_the_device(name):
    steps = [CopyToDeviced(KEYS, "meta"), custom(*OPERATIONS[name], prob=1)()]
    assert BatchCompose(steps, strict=True)([scan((9, 8, 7))])["image"].is_meta


def test_a_value_for_each_channel():
    class Gains(mt.Transform):
        def __call__(self, image):
            return image * torch.tensor([2.0, 3.0])[:, None, None]

    extend.lowering(Gains)(lambda _, images: [image.multiply([[2, 3]]) for image in images])
    extend.assert_same(Gains(), list(torch.rand(2, 2, 5, 5)))


def test_plain_tensors_stay_plain_and_what_is_no_image_goes_to_its_own_code():
    transform = custom(*OPERATIONS["arithmetic"], prob=1)("image")
    for image in (torch.rand(1, 5, 5), torch.rand(1, 5), np.ones((1, 5, 5))):
        (sample,) = BatchCompose([transform, lambda one: {"kind": type(one["image"]).__name__}])([{"image": image}])[
            "kind"
        ]
        assert sample == type(image).__name__


def test_a_sample_without_its_keys_passes():
    batch = BatchCompose([custom(*OPERATIONS["flip"])("other")], strict=True)(
        [{"image": MetaTensor(torch.ones(1, 2, 2))}]
    )
    assert batch["image"].shape == (1, 1, 2, 2)


@pytest.mark.parametrize(
    ("fused", "error", "text"),
    [
        (lambda x, a, _: x.add(np.ones(5)), ValueError, r"for 3 samples with \d channels must have the shape \(3,\)"),
        (lambda x, _, at: x.crop(-at - 1, at), ValueError, "whole numbers from 0"),
        (lambda x, _, at: x.fill(at * 0.5, at, 0), ValueError, "whole numbers from 0"),
        (lambda x, _, at: x.crop(at + 50, at + 1), ValueError, "leaves nothing"),
        (lambda x, *_: x.flip(2), ValueError, "not distinct axes of a 2D image"),
        (lambda x, *_: x.smooth(-1), ValueError, "sigma cannot be"),
        (lambda x, *_: x.cast(np.float32), TypeError, "dtype of torch's"),
        (lambda x, *_: x.statistic("median"), ValueError, "Use one of min, max"),
        (lambda x, *_: x.add(2 * x.statistic("mean")), TypeError, "unsupported operand"),
    ],
)
def test_mistakes_name_the_step_and_the_fix(fused, error, text):
    with pytest.raises(error, match=text) as raised:
        BatchCompose([custom(None, fused, prob=1)()])([scan((8, 7), seed) for seed in range(3)])
    assert "Customd" in "".join([str(raised.value), *getattr(raised.value, "__notes__", ())])


def test_a_statistic_of_another_key_is_refused():
    class Sharedd(mt.MapTransform):
        def __call__(self, data):
            return data

    @extend.lowering(Sharedd)
    def lower(_, images):
        image, label = images
        label.divide(image.statistic("max"))

    with pytest.raises(ValueError, match="only the image that it was taken of"):
        BatchCompose([Sharedd(KEYS)])([scan((8, 7))])


def test_the_example_runs_in_one_pass(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_transform.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "RandWindowd + RandFlipd ->" in printed
    assert printed.count("(4, 1, 32, 32, 32)") == printed.count("from 0.0 to 1.0") == 2
