"""Components and holes are looked for in boxes, and must be those that MONAI finds in the whole image."""

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

import tests.parity.table.clean_up  # noqa: F401  # lets MONAI number components without scikit-image
from monai_gpu import BatchCompose
from tests.parity.harness import check_parity, plain


def speckled(size, seed, values=(0, 1, 2, 9, 17)):
    """Classes in overlapping boxes, full of holes and of specks of equal size. One box touches the image's edge."""
    generator, label = torch.Generator().manual_seed(seed), torch.zeros(1, *size)
    for place, value in enumerate(values):
        box = label[(0, *(slice(place - 1, side - (place + seed) % 4) for side in size))]
        box[torch.rand(box.shape, generator=generator) < (0.85, 0.3)[place % 2]] = value
    return label


LABELS = {
    "classes": lambda size, seed: MetaTensor(speckled(size, seed)),
    "bytes": lambda size, seed: speckled(size, seed).to(torch.uint8).numpy(),
    "odd values": lambda size, seed: speckled(size, seed, (0, 1, 2, -3, 0.5)),
    "one-hot": lambda size, seed: torch.cat([speckled(size, seed) == value for value in (0, 1, 2, 5, 9)]).float(),
    "empty": lambda size, seed: torch.zeros(1, *size),
}
STEPS = {
    "largest": lambda: mt.KeepLargestConnectedComponent(connectivity=1),
    "three largest": lambda: mt.KeepLargestConnectedComponent([1, 2, 3], connectivity=1, num_components=3),
    "largest of both": lambda: mt.KeepLargestConnectedComponent([1, 2], independent=False, connectivity=1),
    "holes": lambda: mt.FillHoles(connectivity=1),
    "holes of some": lambda: mt.FillHoles([2, 3, 1], connectivity=1),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("kind", LABELS)
def test_every_voxel_is_monais(kind, step):
    for size in (30, 27), (14, 13, 12):
        samples = [LABELS[kind](size, seed) for seed in range(3)]
        got = check_parity(lambda: [STEPS[step]()], samples, seeds=(0,))
        given = torch.stack([plain(torch.as_tensor(sample)) for sample in samples])
        assert torch.equal(plain(got), given) == (kind == "empty")


def test_it_follows_waiting_ops_and_later_ones_follow_it():
    def make():
        return [mt.AsDiscrete(argmax=True), mt.FillHoles(), mt.KeepLargestConnectedComponent(), mt.Flip(0)]

    check_parity(make, [MetaTensor(torch.rand(3, 9, 8, 7, generator=torch.Generator().manual_seed(0)))])


def test_a_vote_names_the_classes_that_it_expects():
    vote = BatchCompose([mt.VoteEnsembled(["a", "b"], "a", num_classes=2)])
    with pytest.raises(RuntimeError, match="labels to be 0 to 1"):
        vote([{"a": torch.full((1, 3, 3), 2.0), "b": torch.zeros(1, 3, 3)}])


@pytest.mark.parametrize("step", ["largest", "holes"])
def test_a_nan_is_in_no_class(step):
    label = speckled((9, 8), 0)
    label[0, 3, 4] = torch.nan
    check_parity(lambda: [STEPS[step]()], [label], seeds=(0,))


def test_a_class_that_the_dtype_cannot_hold():
    label = speckled((12, 11), 0).to(torch.uint8)
    check_parity(lambda: [mt.KeepLargestConnectedComponent(257, connectivity=1)], [label], seeds=(0,), strict=False)
