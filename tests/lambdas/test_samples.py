"""Array transforms that are given a whole dictionary."""

import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu import BatchCompose
from tests.parity.harness import KEYS, check_parity, scan

SAMPLES = [scan((6 + seed % 2, 7), seed) | {"flag": seed > 1} for seed in range(4)]


def binarise(sample):
    sample["label"] = (sample["label"] > 0).float()
    sample["image"] *= 2
    return sample


FUSED = {
    "renames": lambda d: {"input": d["image"].as_tensor().contiguous(), "label": d["label"], "id": d["name"]},
    "adds": lambda d: {**d, "mask": d["label"] > 1, "ones": np.ones_like(d["image"][:1]), "task": [1, 2]},
    "writes": binarise,
    "filters": lambda d: {key: one for key, one in d.items() if key in KEYS},
    "branches": lambda d: {**d, "image": -d["image"] if d["flag"] is True and d.get("absent") is None else d["image"]},
}
UNFUSED = {
    "two items": lambda d: {**d, "image": d["image"] * (d["label"] > 0)},
    "looks at an item": lambda d: {**d, "image": -d["image"] if d["grade"] else d["image"]},
    "looks at an": lambda d: {**d, "flag": d["grade"] == 1},
    "looks at": lambda d: {**d, "flag": isinstance(d["name"], str)},
    "under two keys": lambda d: {**d, "copy": d["image"]},
    "returns no dictionary": lambda d: d["image"],
    "a list of its own": lambda d: {"image": d["image"], "both": [d["grade"], d["grade"]]},
}


@pytest.mark.parametrize("name", FUSED)
def test_a_function_of_the_sample(name):
    crop, flip = mt.RandSpatialCropd(KEYS, 5), mt.RandFlipd("label", 0.5)
    check_parity(lambda: [crop, mt.Lambda(FUSED[name]), flip], SAMPLES, seeds=(0,))


def test_a_function_that_comes_first_and_meets_unequal_sizes():
    check_parity(lambda: [mt.Lambda(binarise), mt.CenterSpatialCropd(KEYS, 5)], SAMPLES, seeds=(0,))


@pytest.mark.parametrize("reason", UNFUSED)
def test_other_functions_of_the_sample_fall_back(reason):
    steps = [mt.CenterSpatialCropd(KEYS, 5), mt.Lambda(UNFUSED[reason])]
    check_parity(lambda: steps, SAMPLES, seeds=(0,), strict=False)
    with pytest.raises(RuntimeError, match=f"because its function.*{reason}"):
        BatchCompose(steps, strict=True)(SAMPLES)


@pytest.mark.parametrize("kind", [mt.ToTensor, mt.EnsureType])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64, "track_meta": False}], ids=["default", "plain"])
def test_a_conversion_of_all_items(kind, options):
    samples = [sample | {"box": [1, 2], "weights": np.ones(3, np.uint16)} for sample in SAMPLES]
    check_parity(lambda: [mt.RandSpatialCropd(KEYS, 5), kind(**options)], samples, seeds=(0,))
