"""Caches that we fill are MONAI's, and the loaders run a stock chain's head through `Compose`."""

import monai.data as md
import monai.transforms as mt
import pytest
import torch
from monai.data.utils import json_hashing, pickle_hashing

from monai_gpu import Compose, CopyToDeviced, ThreadDataLoader
from tests.parity.harness import KEYS, assert_same
from tests.scans.test_loading import write

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    return [
        {
            key: str(write(folder / f"{key}{'x' * n}.nii.gz", (90, 80, 40), dtype))
            for key, dtype in zip(KEYS, ("int16", "uint8"), strict=True)
        }
        for n in range(2)
    ]


def head():
    return [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd(KEYS),
        mt.ScaleIntensityRanged("image", 0, 100, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", margin=2),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (1.2, 1.5, 2.0), mode=("bilinear", "nearest")),
    ]


def crop():
    return mt.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=2, image_key="image")


def test_a_cache_in_memory_and_its_inverse(scans):
    chains = [kind(head()) for kind in (Compose, mt.Compose)]
    got, want = (md.CacheDataset(scans, chain, num_workers=2, progress=False)[1] for chain in chains)
    assert_same(got, want)
    assert_same(mt.Compose.inverse(chains[0], got), chains[1].inverse(want))


@pytest.mark.parametrize("hash_transform", [None, pickle_hashing, json_hashing])
@pytest.mark.parametrize("track_meta", [False, True])
def test_each_reads_the_files_of_the_other(scans, tmp_path, hash_transform, track_meta):
    if track_meta and not hasattr(md.PersistentDataset([], [], None), "track_meta"):
        pytest.skip("this MONAI keeps no metadata in its files")
    options = {"hash_transform": hash_transform} | ({"track_meta": True, "weights_only": False} if track_meta else {})
    found = []
    for kind, folder in (Compose, tmp_path / "ours"), (mt.Compose, tmp_path / "stock"):
        dataset = md.PersistentDataset(scans, kind([*head(), crop()]), folder, **options)
        dataset[0]
        (file,) = folder.iterdir()
        found.append((file.name, torch.load(file, weights_only=False)))
    assert_same(*found)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1}], ids=str)
def test_the_loader_fuses_a_stock_head_and_fills_the_same_files(scans, tmp_path, options, monkeypatch):
    def epochs(kind, folder, *boundary):
        dataset = md.PersistentDataset(
            scans, mt.Compose([*head(), crop(), *boundary]).set_random_state(0), tmp_path / folder
        )
        loader = kind(dataset, generator=torch.Generator().manual_seed(0), **options)
        return [list(loader) for _ in range(2)]

    want = epochs(md.DataLoader, "stock")
    monkeypatch.setattr(mt.Spacingd, "__call__", None)
    got = epochs(ThreadDataLoader, "ours", CopyToDeviced(KEYS, "cpu"))
    if options["num_workers"]:  # without any, MONAI does not reseed
        assert_same(got, want)
    for file in (tmp_path / "stock").iterdir():
        assert_same(*(torch.load(one, weights_only=False) for one in (tmp_path / "ours" / file.name, file)))
