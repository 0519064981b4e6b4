"""`lazy=True`. MONAI's own lazy mode is no oracle, so results are held against the geometry in their affines."""

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor, decollate_batch

from monai_gpu import BatchCompose, RandRotateFlipd
from tests.parity.harness import KEYS, assert_same, plain, scan

MODES = ("bilinear", "nearest")


def geometry():
    return [
        mt.RandSpatialCropd(KEYS, 14),
        mt.RandRotated(KEYS, 0.4, 0.3, 0.2, prob=1.0, mode=MODES),
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.RandZoomd(KEYS, 1.0, 0.8, 1.3, mode=("linear", "nearest")),
        mt.SpatialPadd(KEYS, 15),
        mt.RandAffined(KEYS, prob=1.0, shear_range=0.1, mode=MODES),
        mt.Rotate90d(KEYS),
    ]


def coordinates(rank, side=40):
    """An image whose channels hold each voxel's own index."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(float(side))] * rank, indexing="ij"))
    return {key: MetaTensor(grid.clone()) for key in KEYS}


def expected_coordinates(image):
    rank = image.ndim - 1
    grid = torch.stack(torch.meshgrid(*map(torch.arange, image.shape[1:]), indexing="ij"), -1).double()
    return (grid @ image.affine[:rank, :rank].T + image.affine[:rank, -1]).movedim(-1, 0)


@pytest.mark.parametrize("rank", [2, 3])
def test_each_voxel_is_read_once_from_where_the_affine_says(rank):
    chain = BatchCompose(geometry(), lazy=True, strict=True).set_random_state(0)
    assert chain.explain([coordinates(rank)]).count("->") == 2
    for sample in decollate_batch(chain([coordinates(rank)] * 4)):
        want = expected_coordinates(sample["image"])
        inside = ((want >= 0) & (want <= 39)).all(0)
        assert inside.double().mean() > 0.3
        assert (plain(sample["image"]) - want)[:, inside].abs().max() < 1e-3
        label = plain(sample["label"])
        assert torch.equal(label, label.round())
        assert (label - want)[:, inside].abs().max() < 0.501


def test_draws_shapes_affines_and_inverses_are_those_of_eager_mode():
    chains = [BatchCompose(geometry(), lazy=lazy).set_random_state(0) for lazy in (True, False)]
    lazy, eager = (decollate_batch(chain([scan((20, 22, 21))]))[0] for chain in chains)
    assert not torch.allclose(lazy["image"], eager["image"])
    for key in KEYS:
        assert (lazy[key].shape, lazy[key].dtype) == (eager[key].shape, eager[key].dtype)
        assert torch.equal(lazy[key].affine, eager[key].affine)
    assert chains[0].inverse(lazy)["image"].shape == (2, 20, 22, 21)


def test_the_flags_of_a_compose_and_of_its_steps_count():
    run = lambda chain, **options: BatchCompose(chain, **options).set_random_state(0)([scan((20, 22))])  # noqa: E731
    assert_same(run(mt.Compose(geometry(), lazy=True)), run(geometry(), lazy=True))
    assert_same(run(mt.Compose(geometry(), lazy=None)), run(geometry()))
    steps = geometry()
    for step in steps:
        step.lazy = True
    assert_same(run(mt.Compose(steps, lazy=None)), run(geometry(), lazy=True))


def test_a_step_on_one_key_ends_the_merge_for_all_so_that_they_stay_aligned():
    steps = [
        mt.CenterSpatialCropd(KEYS, 9),
        mt.ShiftIntensityd("image", 0.0),
        mt.RandRotated(KEYS, (0.7, 0.8), prob=1.0),
    ]
    batch = BatchCompose(steps, lazy=True)([coordinates(2)])
    assert torch.equal(batch["image"], batch["label"])
    assert batch["label"].max() <= 24.001


def test_apply_pending_ends_the_merge():
    def run(*between, lazy):
        chain = BatchCompose([mt.Rotated("image", 0.3), *between, mt.Rotated("image", 0.2)], lazy=lazy, strict=True)
        return plain(chain([scan((12, 12))])["image"])

    eager = run(lazy=False)
    assert torch.allclose(run(mt.ApplyPendingd(("image", "absent")), lazy=True), eager, atol=1e-3)
    assert not torch.allclose(run(lazy=True), eager, atol=1e-3)


def test_one_nearest_step_or_an_override_keeps_a_label_whole():
    rotate = lambda: mt.RandRotated(KEYS, 1.0, prob=1.0)  # noqa: E731
    for chain in (
        mt.Compose([rotate(), mt.RandZoomd(KEYS, 1.0, 1.2, 1.3, mode=("area", "nearest"))], lazy=True),
        mt.Compose([rotate(), rotate()], lazy=True, overrides={"label": {"mode": "nearest"}}),
    ):
        batch = BatchCompose(chain)([coordinates(2)])
        assert [torch.equal(batch[key], batch[key].round()) for key in KEYS] == [False, True]


NEAREST = {"label": {"mode": "nearest", "padding_mode": "edge"}}
WHOLE_LABELS = {
    "override": lambda: mt.Compose(
        [mt.CenterSpatialCropd(KEYS, 9), mt.RandRotated(KEYS, 1, prob=1)], overrides=NEAREST
    ),
    "lone zoom": lambda: mt.Compose([mt.RandZoomd(KEYS, 1.0, 1.3, 1.4)], overrides=NEAREST),
    "nested": lambda: mt.Compose([mt.Compose([mt.RandRotated(KEYS, 1.0, prob=1.0)], overrides=NEAREST)]),
    "fallback": lambda: mt.Compose([mt.Spacingd(KEYS, (0.7, 0.8))], overrides={"label": {"mode": "nearest"}}),
    "nearest first": lambda: mt.Compose([RandRotateFlipd(KEYS, mode=MODES), mt.RandZoomd(KEYS, 1.0, 1.3, 1.4)]),
    "nearest last": lambda: mt.Compose([mt.Resized(KEYS, (16, 16)), RandRotateFlipd(KEYS, mode=MODES)]),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize("name", WHOLE_LABELS)
def test_an_integer_label_keeps_its_classes(name, dtype):
    sample = scan((20, 22))
    sample["label"] = sample["label"].to(dtype) * 10
    label = BatchCompose(WHOLE_LABELS[name](), lazy=True).set_random_state(0)([sample] * 2)["label"]
    assert label.dtype is torch.float32
    assert {0, 10, 20, 30} >= set(label.flatten().tolist()) > {10}


def test_a_resize_does_not_undo_the_padding_before_it():
    steps = [mt.SpatialPad((16, 16)), mt.Resize((8, 8), mode="nearest")]
    assert BatchCompose(steps, lazy=True)([torch.ones(1, 8, 16)]).mean() == 0.5
