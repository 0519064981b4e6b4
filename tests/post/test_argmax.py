"""An argmax after an inverse gives MONAI's classes, and holds few of their scores."""

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor
from torch.utils._python_dispatch import TorchDispatchMode

from monai_gpu import BatchCompose, Compose
from monai_gpu.core import executor
from tests.parity.harness import KEYS, plain
from tests.post.test_inverse import MODES, ORIENT, predicted


class Largest(TorchDispatchMode):
    """Notes the most elements that a tensor has which torch makes or is handed."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // 4)
        return result


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("nearest", [False, True], ids=["linear", "nearest"])
@pytest.mark.parametrize("between", [{}, {"softmax": True}, {"sigmoid": True}], ids=str)
@pytest.mark.parametrize("oblique", [False, True], ids=["separable", "oblique"])
def test_an_argmax_never_holds_all_resampled_classes(oblique, between, nearest, device, monkeypatch):
    monkeypatch.setattr(executor, "CONTEST_VOXELS", 1)
    spacing = mt.Spacingd(KEYS, (5, 5, 9), mode=MODES, diagonal=oblique)
    chain = mt.Compose([mt.CropForegroundd(KEYS, "image"), ORIENT(), mt.NormalizeIntensityd("image"), spacing])
    chain = mt.Compose([*chain.transforms, mt.SpatialPadd(KEYS, 9), mt.CenterSpatialCropd(KEYS, 8)])
    sample = predicted(chain, classes=64, size=(24, 26, 22))
    steps = [
        mt.Activationsd("pred", softmax=not between),
        mt.Invertd("pred", chain, "image", nearest_interp=nearest),
        mt.Activationsd("pred", **between),
        mt.AsDiscreted("pred", argmax=True),
    ]
    given = sample | {"pred": sample["pred"].to(device)}
    with Largest() as largest:
        got = Compose(steps)(given)["pred"]
    assert (got.shape, got.device.type) == ((1, 24, 26, 22), device)
    assert 24 * 26 * 22 <= largest.elements < 64 * 24 * 26 * 22 / 8
    if device == "cpu":
        scores = plain(mt.Compose(steps[:-1])(sample)["pred"])
        torch.testing.assert_close(scores.gather(0, plain(got).long())[0], scores.amax(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("softmax", [False, True])
def test_classes_beside_padding_equal_monais(softmax, backend):
    """There a rounding error gives a neighbour a weight of 1e-15, which decides an argmax but not a softmax."""
    affine = torch.diag(torch.tensor([0.7, 0.7, 1.0, 1.0], dtype=torch.float64))
    chain = mt.Compose([mt.Spacingd("image", (1.4, 2.1, 3)), mt.CenterSpatialCropd("image", 5)])
    sample = chain({"image": MetaTensor(torch.zeros(1, 41, 37, 31), affine)})
    sample["pred"] = MetaTensor(torch.randn(4, 5, 5, 5, generator=torch.Generator().manual_seed(0)))
    steps = [mt.Invertd("pred", chain, "image", nearest_interp=False), mt.Activationsd("pred", softmax=softmax)]
    steps.append(mt.AsDiscreted("pred", argmax=True))
    got = BatchCompose(steps, backend=backend, strict=True)([sample])["pred"][0]
    assert torch.equal(plain(got), plain(mt.Compose(steps)(sample)["pred"]))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("chunk", [1, 40_000, 1 << 24])
@pytest.mark.parametrize(
    "steps", [[], [mt.Rotated("image", (0, 0, 0), mode="nearest"), mt.CenterSpatialCropd("image", 7)]], ids=len
)
def test_ties_between_one_hot_scores_fall_as_in_monai(steps, chunk, backend, monkeypatch):
    monkeypatch.setattr(executor, "CONTEST_VOXELS", chunk)
    chain = mt.Compose([mt.Spacingd("image", (1.5, 1.5, 2)), *steps])
    sample = chain({"image": MetaTensor(torch.zeros(1, 30, 28, 20))})
    label = torch.randint(4, sample["image"].shape, generator=torch.Generator().manual_seed(0))
    sample["pred"] = mt.AsDiscrete(to_onehot=4)(label)
    steps = [mt.Invertd("pred", chain, "image", nearest_interp=False), mt.AsDiscreted("pred", argmax=True)]
    assert torch.equal(
        plain(BatchCompose(steps, backend=backend)([sample])["pred"][0]), plain(mt.Compose(steps)(sample)["pred"])
    )


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_softmax_right_before_an_argmax_is_not_computed(backend):
    scores = torch.randn(6, 9, 10, 11, generator=torch.Generator().manual_seed(0))
    scores[:, 0, 0, 0], scores[:, 0, 0, 1] = -torch.inf, torch.tensor([-1, 0, 1e-9, -1, -1, -1])
    scores[3, 1], scores[4, 2], scores[2, 3] = torch.inf, torch.nan, -torch.inf
    steps, sample = [mt.Activationsd("pred", softmax=True), mt.AsDiscreted("pred", argmax=True)], {"pred": scores}
    with torch.profiler.profile() as profile:
        got = BatchCompose(steps, backend=backend, strict=True)([sample])["pred"][0]
    assert not [event.name for event in profile.events() if "softmax" in event.name]
    assert torch.equal(plain(got), plain(mt.Compose(steps)(sample)["pred"]))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_rows_that_reach_an_argmax_by_different_ways(backend):
    """The planner moves each argmax among the ops of its own rows alone."""

    def steps():
        grow = mt.Resized("pred", (12, 14, 16), mode="trilinear")
        pad, softmax = mt.SpatialPadd("pred", (12, 14, 16)), mt.Activationsd("pred", softmax=True)
        ways = [[grow, softmax], [pad, mt.Flipd("pred", 1)], [mt.Resized("pred", (12, 14, 16), mode="nearest")]]
        return [
            mt.RandFlipd("pred", 0.5, 0),
            mt.OneOf([mt.Compose([*way, mt.AsDiscreted("pred", argmax=True, to_onehot=4)]) for way in ways]),
            mt.RandFlipd("pred", 0.5, 2),
            mt.AsDiscreted("pred", argmax=True),
        ]

    scores = torch.randn(12, 4, 6, 7, 8, generator=torch.Generator().manual_seed(0))
    samples, stock = [{"pred": one} for one in scores], mt.Compose(steps()).set_random_state(0)
    got = BatchCompose(steps(), backend=backend, strict=True).set_random_state(0)(samples)["pred"]
    assert torch.equal(plain(got), torch.stack([plain(stock(sample)["pred"]) for sample in samples]))


def test_scores_that_are_interpolated_before_an_argmax_are_no_blended_label():
    steps = [mt.Resized("seg", (9, 9, 9), mode="trilinear"), mt.AsDiscreted("seg", argmax=True)]
    samples = [{"seg": torch.rand(3, 5, 5, 5)}]
    assert "looks like a label" not in BatchCompose(steps).explain(samples)
    assert "looks like a label" in BatchCompose(steps[::-1]).explain(samples)
