"""`Invert(d)` gives a predicted image its intensities back, and only moves classes, masks and probabilities."""

import monai.data as md
import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose, Compose, DataLoader
from tests.parity.harness import assert_untouched, independent, plain

undoes_intensities = pytest.mark.skipif(
    not issubclass(mt.NormalizeIntensity, mt.InvertibleTransform), reason="this MONAI never undoes a normalisation"
)


def chosen(step):
    return mt.OneOf([mt.Compose([step, dict])]) if isinstance(step, mt.Invertd) else step


RUNNERS = {
    "Compose": lambda steps, sample: Compose(steps)(sample)["pred"],
    "nested": lambda steps, sample: Compose([mt.Compose([step, dict]) for step in steps])(sample)["pred"],
    "chosen": lambda steps, sample: Compose(list(map(chosen, steps)))(sample)["pred"],
    "unfused": lambda steps, sample: Compose(steps, log_stats="a_log")(sample)["pred"],
    "BatchCompose": lambda steps, sample: BatchCompose(steps)([sample, sample])["pred"][1],
    "lazy BatchCompose": lambda steps, sample: BatchCompose(steps, lazy=True)([sample])["pred"][0],
    "loader": lambda steps, sample: next(iter(DataLoader(md.Dataset([sample], steps), device="cpu")))["pred"][0],
}
each_runner = pytest.mark.parametrize("run", RUNNERS.values(), ids=list(RUNNERS))
SIGMOID, THRESHOLD = mt.Activationsd("pred", sigmoid=True), mt.AsDiscreted("pred", threshold=0.5)


def prepared(channels=1, **options):
    """A scan, what a chain makes of it, and the step that undoes that."""
    image = 1 + 1000 * torch.rand(channels, 6, 7, 5, generator=torch.Generator().manual_seed(0))
    chain = Compose([mt.NormalizeIntensityd("image", **options), mt.Flipd("image", 0)])
    return image, chain({"image": MetaTensor(image)}), mt.Invertd("pred", chain, "image")


def scores(channels):
    return torch.randn(channels, 6, 7, 5, generator=torch.Generator().manual_seed(1))


@each_runner
@pytest.mark.parametrize(
    ("channels", "classes", "before", "after"),
    [
        pytest.param(1, 3, [mt.AsDiscreted("pred", argmax=True)], [], id="classes"),
        pytest.param(4, 3, [SIGMOID], [THRESHOLD], id="regions"),
        pytest.param(1, 3, [], [], id="other channels"),
        pytest.param(1, 1, [SIGMOID], [], id="probabilities"),
        pytest.param(2, 2, [], [mt.Activationsd("pred", softmax=True)], id="scores"),
        pytest.param(1, 1, [], [THRESHOLD], id="mask"),
        pytest.param(
            1,
            1,
            [mt.CopyItemsd("pred", names="one"), mt.Activationsd("one", True), mt.MeanEnsembled(["one"] * 2, "pred")],
            [],
            id="ensemble",
        ),
    ],
)
def test_a_segmentation_is_only_moved(channels, classes, before, after, run):
    _, sample, invert = prepared(channels, nonzero=True, channel_wise=True)
    sample["pred"] = MetaTensor(scores(classes))
    given = independent(sample)
    want = mt.Compose([*before, mt.Flipd("pred", 0), *after])(independent(sample))["pred"]
    torch.testing.assert_close(plain(run([*before, invert, *after], sample)), plain(want))
    assert_untouched([sample], [given])


@each_runner
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_classes_that_were_made_outside_the_chain_are_only_moved(dtype, run):
    _, sample, invert = prepared()
    classes = scores(3).argmax(0, keepdim=True).to(dtype)
    assert torch.equal(plain(run([invert], sample | {"pred": MetaTensor(classes)})), classes.flip(1))


@undoes_intensities
@each_runner
@pytest.mark.parametrize("options", [{}, {"nonzero": True, "channel_wise": True}], ids=str)
def test_a_predicted_image_gets_its_intensities_back(options, run):
    image, sample, invert = prepared(2, **options)
    sample |= {"pred": sample["image"].clone(), "other": scores(2)}
    given = independent(sample)
    steps = [mt.Activationsd(("pred", "other"), sigmoid=(False, True)), invert, mt.AsDiscreted("other", argmax=True)]
    torch.testing.assert_close(plain(run(steps, sample)), image, atol=1e-2, rtol=0)
    assert_untouched([sample], [given])


@undoes_intensities
def test_whole_numbers_are_intensities_where_the_image_has_such():
    image = torch.arange(24.0).view(1, 2, 3, 4) * 2
    chain = Compose([mt.NormalizeIntensityd("image", subtrahend=100, divisor=2)])
    sample = chain({"image": image})
    got = Compose([mt.Invertd("pred", chain, "image")])(sample | {"pred": sample["image"].clone()})
    assert torch.equal(plain(got["pred"]), image)


@undoes_intensities
@pytest.mark.parametrize("log_stats", [False, "a_log"])
def test_each_key_is_judged_alone(log_stats):
    image, sample, invert = prepared()
    sample |= {"pred": MetaTensor(scores(1)), "clean": sample["image"].clone()}
    got = Compose([SIGMOID, mt.Invertd(("pred", "clean"), invert.transform, "image")], log_stats=log_stats)(sample)
    torch.testing.assert_close(plain(got["pred"]), scores(1).sigmoid().flip(1))
    torch.testing.assert_close(plain(got["clean"]), image, atol=1e-2, rtol=0)
    assert got["image"].applied_operations[0]["extra_info"] == sample["image"].applied_operations[0]["extra_info"]


@pytest.mark.parametrize("log_stats", [False, "a_log"])
def test_the_array_form_and_a_chain_that_is_entered_late(log_stats):
    before = Compose([mt.NormalizeIntensity(), mt.Flip(0)])
    pred = before(100 + 10 * scores(1)).sigmoid()
    got = Compose([mt.Activations(sigmoid=True), mt.Invert(before)], log_stats=log_stats)(pred, start=1)
    torch.testing.assert_close(plain(got), plain(pred).flip(1))
