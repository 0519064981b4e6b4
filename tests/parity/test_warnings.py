"""A fused step gives the warnings of the stock step, and no others."""

import warnings

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose

KEYS = ("image", "label")


def sample(affine=None, flat=True):
    image = torch.full((1, 6, 6, 1), 0.3) if flat else torch.arange(36.0).reshape(1, 6, 6, 1)
    return {"image": MetaTensor(image, affine=affine), "label": MetaTensor((image > 9).float(), affine=affine)}


CASES = {
    "no foreground": (lambda: mt.RandCropByPosNegLabeld(KEYS, "label", (4, 4, 1)), None),
    "a missing class": (lambda: mt.RandCropByLabelClassesd(KEYS, "label", (4, 4, 1), num_classes=2), None),
    "an empty range": (lambda: mt.ScaleIntensityRanged("image", 1.0, 1.0, 0.0, 1.0), None),
    "a constant image": (lambda: mt.RandHistogramShiftd("image", prob=1.0), None),
    "a singular affine": (lambda: mt.SqueezeDimd(KEYS, -1), torch.eye(4)[[2, 1, 0, 3]]),
    "an affine of four axes": (lambda: mt.Flipd(KEYS, 0), torch.eye(5)),
}


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return {(one.category, str(one.message)) for one in caught if one.category in (Warning, UserWarning)}


@pytest.mark.parametrize("name", CASES)
def test_warnings_are_monais(name):
    make, affine = CASES[name]
    assert warnings_of(lambda: make()(sample(affine)))
    for given in ((affine,), (None, False)):
        want = warnings_of(lambda given=given: make()(sample(*given)))
        assert warnings_of(lambda given=given: BatchCompose([make()])([sample(*given)] * 2)) == want
