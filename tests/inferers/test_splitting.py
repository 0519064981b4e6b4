import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import Compose, split_postprocessing
from monai_gpu.utils.errors import name_step
from tests.parity.harness import assert_same, independent

BOTH = ("pred", "label")
BEFORE = mt.Compose([mt.Flipd(("image", "label"), 0), mt.Resized(("image", "label"), (9, 8), mode="nearest")])
SOFTMAX, ARGMAX = mt.Activationsd("pred", softmax=True), mt.AsDiscreted("pred", argmax=True)
INVERT, OWN = mt.Invertd("pred", BEFORE, "image"), mt.Lambdad("pred", torch.abs)


def names(chain):
    return " ".join(map(name_step, chain.transforms))


@pytest.mark.parametrize(
    ("steps", "moved", "kept"),
    [
        ([SOFTMAX, INVERT, ARGMAX], "Activationsd(pred) Invertd(pred) AsDiscreted(pred)", ""),
        (
            [
                mt.Invertd(BOTH, BEFORE, "image", nearest_interp=(False, True)),
                mt.AsDiscreted(BOTH[::-1], argmax=(False, True), to_onehot=3),
            ],
            "Invertd(pred) AsDiscreted(pred)",
            "Invertd(label) AsDiscreted(label)",
        ),
        (
            [mt.AsDiscreted("label", to_onehot=3), mt.Compose([SOFTMAX, OWN]), ARGMAX],
            "Activationsd(pred)",
            "AsDiscreted(label) Lambdad(pred) AsDiscreted(pred)",
        ),
        (
            [ARGMAX, mt.KeepLargestConnectedComponentd("pred", [1, 2]), INVERT],
            "AsDiscreted(pred) KeepLargestConnectedComponentd(pred) Invertd(pred)",
            "",
        ),
        (
            [SOFTMAX, mt.CopyItemsd("pred", names="scores"), ARGMAX],
            "Activationsd(pred)",
            "CopyItemsd(pred) AsDiscreted(pred)",
        ),
    ],
)
def test_the_parts_give_what_the_chain_does(steps, moved, kept):
    torch.manual_seed(0)
    sample = BEFORE({"image": MetaTensor(torch.rand(1, 12, 7)), "label": MetaTensor(torch.randint(3, (1, 12, 7)))})
    sample["pred"] = MetaTensor(torch.randn(3, 9, 8)).copy_meta_from(sample["image"])
    chain = Compose(steps)
    want, before = chain(independent(sample)), names(chain)
    first, rest = split_postprocessing(chain)
    assert (names(first), names(rest), names(chain)) == (moved, kept, before)
    pred = first(independent({key: sample[key] for key in ("image", "pred")}))["pred"]
    assert_same(rest(independent(sample) | {"pred": pred}), want)
    assert_same(chain(independent(sample)), want)


class Softerd(mt.Activationsd):
    pass


@pytest.mark.parametrize(
    "chain",
    [
        None,
        lambda sample: sample,
        mt.Compose([OWN, ARGMAX]),
        mt.Compose([Softerd("pred")]),
        mt.Compose([mt.AsDiscreted("label", to_onehot=2)]),
        mt.Compose([mt.Invertd("pred", BEFORE, "label")]),
        mt.Compose([mt.Invertd(("image", "pred"), BEFORE, "image")]),
        mt.Compose([mt.Invertd("pred", mt.Compose([BEFORE, mt.FromMetaTensord("image")]), "image")]),
        mt.Compose([SOFTMAX, OWN, INVERT]),  # on its own, Invertd could take the probabilities for an image
        mt.Compose([INVERT, OWN, ARGMAX]),
        mt.OneOf([SOFTMAX, ARGMAX]),
    ],
)
def test_a_chain_that_cannot_be_divided_is_kept_as_it_is(chain):
    assert split_postprocessing(chain) == (None, chain)
