"""A batch's history is written out when it is first read. Nobody may be able to tell."""

import copy
import gc
import io
import json
import pickle
import weakref

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import decollate_batch

from monai_gpu import BatchCompose
from monai_gpu.utils.caching import LazyList
from tests.parity.harness import KEYS, assert_same, scan, stock_batch

SAMPLES = [scan((12, 10, 9), seed) for seed in range(4)]


def steps():
    rotate = mt.RandRotated(KEYS, 0.4, prob=0.6, mode="bilinear")
    return [mt.RandSpatialCropd(KEYS, 8), mt.RandFlipd(KEYS, 0.5, 0), rotate, mt.RandRotate90d(KEYS, 0.5)]


def both():
    ours, stock = (mt.Compose(steps()).set_random_state(3) for _ in range(2))
    return (ours, BatchCompose(ours)(SAMPLES)), (stock, stock_batch(stock, SAMPLES))


def saved_and_loaded(image):
    torch.save(image, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


USES = {
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "torch.save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "clone": lambda image: image.clone(),
    "arithmetic": lambda image: 2 * image + 1,
    "cast": lambda image: image.to(torch.float64),
    "a row": lambda image: image[2],
    "some rows": lambda image: image[1:3],
    "iteration": list,
    "decollate": decollate_batch,
    "a convolution": lambda image: torch.nn.functional.avg_pool3d(image, 1),
}


@pytest.mark.parametrize("use", USES)
def test_the_first_use_of_a_batch_sees_its_whole_history(use):
    (_, got), (_, want) = both()
    assert_same(USES[use](got["image"]), USES[use](want["image"]))


def test_a_prediction_is_inverted_as_by_monai():
    results = []
    for chain, batch in both():
        batch["pred"] = batch["image"] * 2
        invert = mt.Invertd("pred", chain, "image", nearest_interp=False)
        results.append([invert(sample)["pred"] for sample in decollate_batch(batch)])
    assert_same(*results)


def test_later_batches_and_edits_do_not_change_an_unread_history():
    (chain, got), (_, want) = both()
    BatchCompose(chain)(SAMPLES)
    chain.transforms[1].flipper.spatial_axis = 2
    chain.transforms[2].mode = ("nearest", "nearest")
    assert_same(got, want)


def test_an_unread_history_keeps_no_input_alive():
    samples = [scan((12, 10, 9), seed) for seed in range(2)]
    alive = weakref.ref(samples[0]["image"])
    batch = BatchCompose(steps())(samples)
    del samples
    gc.collect()
    assert alive() is None
    assert len(batch["image"].applied_operations) == 2


@pytest.mark.parametrize(
    "use",
    [
        *(len, bool, list, tuple, repr, sorted, json.dumps, copy.copy),
        lambda items: [*reversed(items)],
        lambda items: [0, *items],
        lambda items: [0] + items,  # noqa: RUF005
        lambda items: items * 2,
        lambda items: items[1:],
        lambda items: [3, 1, 2] == items,  # noqa: SIM300
        lambda items: (other := [0], other.extend(items), other)[-1],
        lambda items: (items.append(4), list(items))[-1],
        lambda items: np.array(items).tolist(),
    ],
)
def test_a_lazy_list_acts_as_its_items(use):
    assert use(LazyList.of(lambda: [3, 1, 2])) == use([3, 1, 2])
