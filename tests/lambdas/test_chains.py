"""Where `DataLoader` puts a lambda, and when `Compose` fuses one."""

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from monai_gpu import Compose, DataLoader
from monai_gpu.engine.single import stretch
from tests.data.support import KEYS, assert_same, seeded, stock_epoch
from tests.parity import harness

ARRAYS = [{key: np.arange(seed, seed + 16, dtype=np.int16).reshape(1, 4, 4) for key in KEYS} for seed in range(4)]
SCALE = 2


def flip():
    return mt.RandFlipd(KEYS, 0.5, 0)


def halve():
    return mt.Lambdad("image", lambda x: x / 2)  # NumPy makes float64 of integers, and torch float32


PLACES = {
    "pure": (lambda: [flip(), halve(), mt.Lambdad("label", lambda x: x.astype(np.uint8) > 4)], 0, "every step"),
    "gated": (lambda: [mt.RandLambdad("image", lambda x: x / 2), flip()], 0, "every step"),
    "in a choice": (lambda: [flip(), mt.OneOf([halve(), halve()])], 0, "every step"),
    "nested": (lambda: [mt.Compose([flip()]), mt.Compose([halve(), flip()])], 0, "every step"),
    "on arrays": (lambda: [halve(), flip()], 1, "may get NumPy arrays"),
    "on arrays again": (lambda: [flip(), mt.ToNumpyd("image"), halve(), flip()], 3, "may get NumPy arrays"),
    "a variable": (lambda: [flip(), mt.Lambdad("image", lambda x: x * SCALE), flip()], 2, "reads `SCALE`"),
    "voxels": (lambda: [flip(), mt.Lambdad("image", lambda x: x * int(x.max())), flip()], 2, "needs the values"),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_lambda_goes_to_the_device_only_where_that_changes_nothing(name, forked):
    steps, start, reason = PLACES[name]
    data = md.Dataset(ARRAYS, mt.Compose(steps()))
    loader = DataLoader(data, 1, batch_size=2, device="cpu", generator=seeded())
    assert [start for _, start in loader.boundaries()] == [start]
    assert reason in (plan := loader.explain())
    assert "falls back" not in plan
    assert_same(list(loader), stock_epoch(data, num_workers=1, batch_size=2))


def test_a_function_still_gets_a_metatensor_where_the_batch_is_plain(forked):
    steps = [flip(), dict, flip(), mt.Lambdad("image", lambda x: np.maximum(x, 5).astype(np.uint8))]
    data = md.Dataset(ARRAYS, mt.Compose(steps))
    loader = DataLoader(data, 1, batch_size=4, device="cpu", generator=seeded(), track_meta=False)
    assert [start for _, start in loader.boundaries()] == [2]
    (got,), (want,) = loader, stock_epoch(data, num_workers=1, batch_size=4)
    assert_same(got["image"], want["image"].as_tensor())


def test_the_lambdas_of_a_bundle_are_fused():
    functions = ["$lambda x: x.clip(-20, 20)", "$lambda x: np.where(x > 0, 1, 0)", "$lambda x: torch.sigmoid(x)"]
    steps = ConfigParser({"steps": [{"_target_": "Lambdad", "keys": "image", "func": one} for one in functions]})
    harness.check_parity(lambda: steps.get_parsed_content("steps"), [harness.scan((6, 7))], seeds=(0,))


@pytest.mark.parametrize(
    ("function", "fused"),
    [(lambda x: x > 0, 3), (lambda x: x[:1], 2), (torch.sigmoid, 2)],
    ids=["formula", "view", "torch"],
)
def test_compose_fuses_only_formulas(function, fused, monkeypatch):
    lengths, run = [], stretch.Stretch.fuse
    monkeypatch.setattr(
        stretch.Stretch, "fuse", lambda self, *rest: lengths.append(len(self.steps)) or run(self, *rest)
    )
    steps, sample = [mt.Flipd(KEYS), mt.Rotate90d(KEYS), mt.Lambdad("image", function)], harness.scan((6, 7))
    harness.assert_same(Compose(steps)(sample), mt.Compose(steps)(harness.independent(sample)))
    assert lengths == [fused]
