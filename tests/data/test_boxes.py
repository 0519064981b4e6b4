"""Loaders give samples with different numbers of boxes as lists."""

import monai.data as md
import monai.transforms as mt
import pytest
from monai.apps.detection.transforms import dictionary as dt
from monai.data.utils import no_collation

from monai_gpu import CopyToDeviced, DataLoader, ThreadDataLoader
from monai_gpu.data.placement import why_it_falls_back
from tests.data.support import seeded, stock_epoch
from tests.parity.harness import assert_same
from tests.parity.test_boxes import BOTH, KEYS, flat, nodule_cases, nodule_chain, same_values

pytestmark = pytest.mark.filterwarnings("ignore:Num foregrounds", "ignore:.*labels:FutureWarning")
OPTIONS = {"batch_size": 2, "collate_fn": no_collation}


def cached(steps):
    return md.CacheDataset(nodule_cases()[:2], mt.Compose(steps), progress=False)


def partly_cached(steps):
    return md.CacheDataset(nodule_cases()[:2], mt.Compose(steps), cache_num=1, progress=False)


@pytest.mark.parametrize(("kind", "start"), [(cached, 7), (partly_cached, 8)])
def test_the_boundary_comes_next_to_the_crop_of_boxes(kind, start):
    data = kind(nodule_chain())
    loader = DataLoader(data, 1, device="cpu", strict=True, generator=seeded(), **OPTIONS)
    assert [start for _, start in loader.boundaries()] == [start]
    assert "Warning" not in loader.explain()
    assert_same(list(loader), stock_epoch(data, num_workers=1, **OPTIONS), values=same_values)


def test_boxes_and_labels_arrive_on_the_device():
    steps = nodule_chain()
    steps.insert(7, CopyToDeviced(KEYS, "meta"))
    (batch,) = ThreadDataLoader(cached(steps), strict=True, **OPTIONS)
    assert [len(patches) for patches in batch] == [3, 3]
    assert all(patch[key].is_meta for patch in flat(batch) for key in KEYS)


def test_a_zoom_that_falls_back_for_its_arguments_is_noticed():
    assert why_it_falls_back(dt.RandZoomBoxd(**BOTH, padding_mode="constant")) is None
    assert "median" in why_it_falls_back(dt.RandZoomBoxd(**BOTH, padding_mode="median"))
