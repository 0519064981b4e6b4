"""Components and holes are looked for in all classes at once, and must be those that MONAI finds in each."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose
from monai_gpu.lowering.post import components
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
    with pytest.raises(RuntimeError, match="labels to be 0 to 1, in key 'a'"):
        vote([{"a": torch.full((1, 3, 3), 2.0), "b": torch.zeros(1, 3, 3)}])


@pytest.mark.parametrize("step", ["largest", "holes"])
def test_a_nan_is_in_no_class(step):
    label = speckled((9, 8), 0)
    label[0, 3, 4] = torch.nan
    check_parity(lambda: [STEPS[step]()], [label], seeds=(0,))


def test_a_class_that_the_dtype_cannot_hold():
    label = speckled((12, 11), 0).to(torch.uint8)
    check_parity(lambda: [mt.KeepLargestConnectedComponent(257, connectivity=1)], [label], seeds=(0,), strict=False)


def random_label(rng):
    """Blocks of a few classes under noise, so that many components tie, touch at corners and enclose each other."""
    size = rng.integers(1, 15, rng.integers(2, 4))
    classes, block = rng.integers(2, 5), rng.integers(1, 6)
    label = np.kron(rng.integers(0, classes, -(-size // block)), np.ones([block] * len(size), int))
    label = label[tuple(map(slice, size))]
    label = np.where(rng.random(size) < rng.choice([0.02, 0.1, 0.5]), rng.integers(0, classes, size), label)
    forms = [label[None], label[None] > 0, label == np.arange(classes).reshape(-1, *[1] * len(size))]
    form = [*forms, np.stack([label > 0, label > 1])][rng.integers(4)]
    voxels = torch.from_numpy(form.astype(rng.choice(["float32", "float16", "float64", "uint8", "int16", "int64"])))
    return MetaTensor(voxels, torch.diag(torch.tensor([0.5, 1.5, 2, 1])))


RANDOM_STEPS = {
    "largest": lambda rng, connectivity: mt.KeepLargestConnectedComponent(
        *[(None, None, True), ([1], None, True), ([0, 1], None, False)][rng.integers(3)],
        connectivity=connectivity,
        num_components=int(rng.integers(1, 4)),
    ),
    "holes": lambda rng, connectivity: mt.FillHoles([None, [1]][rng.integers(2)], connectivity),
    "small": lambda rng, connectivity: mt.RemoveSmallObjects(
        int(rng.choice([1, 2, 3, 9, 90])), connectivity, rng.random() < 0.5, by_measure=rng.random() < 0.3
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("cost", [0, 10**6], ids=["a box for each component", "a box for each class"])
@pytest.mark.parametrize("step", RANDOM_STEPS)
def test_random_labels_ties_included(step, cost, monkeypatch):
    monkeypatch.setattr(components, "_VOXELS_PER_SEARCH", cost)
    for seed in range(cost, cost + 200):
        label = random_label(rng := np.random.default_rng(seed))
        transform = RANDOM_STEPS[step](rng, int(rng.integers(1, label.ndim)))
        got, want = BatchCompose([transform], strict=True)([label])[0], transform(label.clone())
        assert got.dtype == want.dtype
        assert torch.equal(plain(got), plain(want)), seed


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("independent", [True, False])
@pytest.mark.parametrize("values", [(0, 0.5, 1), (0, -1, 1), (0, 1, 2.5, 7), (1, 1)], ids=str)
def test_small_objects_of_odd_values(values, independent):
    label = speckled((12, 11), 0, values).clamp(min=min(values))
    check_parity(lambda: [mt.RemoveSmallObjects(200 if min(values) else 9, 1, independent)], [label], seeds=(0,))
