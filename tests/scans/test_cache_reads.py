"""Reading MONAI's caches without copying them whole, and without handing them out."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import pytest
import torch

from monai_gpu import Compose, DataLoader
from monai_gpu.data.datasets import cache_reads
from monai_gpu.data.datasets.cache_reads import read_cached
from tests.parity.harness import assert_same, plain


@pytest.fixture(autouse=True)
def map_small_files(monkeypatch):
    monkeypatch.setattr(cache_reads, "_WORTH_MAPPING", 0)


def records():
    return [{"image": torch.arange(4096.0).view(1, 16, 16, 16) + number, "age": number} for number in range(2)]


def on_disk(folder, *steps):
    dataset = md.PersistentDataset(records(), Compose([mt.EnsureTyped("image"), *steps]), folder, lambda _: b"one")
    dataset[0]
    return dataset, folder / "one.pt"


def read(dataset, **options):
    return read_cached(dataset, 0, dataset.transform, **options)


def by_age(record):
    return str(record["age"]).encode()


DATASETS = {
    "in memory": lambda chain, _: md.CacheDataset(records(), chain, progress=False),
    "half in memory": lambda chain, _: md.CacheDataset(records(), chain, cache_num=1, progress=False),
    "by hash": lambda chain, _: md.CacheDataset(records(), chain, hash_as_key=True, hash_func=by_age, progress=False),
    "at run time": lambda chain, _: md.CacheDataset(records(), chain, runtime_cache=True),
    "on disk": lambda chain, folder: md.PersistentDataset(records(), chain, folder, by_age),
    "two steps on disk": lambda chain, folder: md.CacheNTransDataset(records(), chain, 2, folder, by_age),
    "nowhere": lambda chain, _: md.PersistentDataset(records(), chain, None),
}


def add_in_place(sample):
    sample["image"] += 1
    return sample


@pytest.mark.parametrize("crops", [True, False])
@pytest.mark.parametrize("make", DATASETS.values(), ids=list(DATASETS))
def test_items_are_monais_in_every_epoch(make, crops, tmp_path):
    def dataset(folder):
        steps = [mt.Flipd("image", 0), mt.ShiftIntensityd("image", 1), *[mt.RandSpatialCropd("image", 8)] * crops]
        return make(mt.Compose([*steps, add_in_place]).set_random_state(0), tmp_path / folder)

    ours, stock = dataset("ours"), dataset("stock")
    for index in 0, 1, 0, 1, 0:
        assert_same(read_cached(ours, index, ours.transform), stock[index])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="looks for the mapping as Linux lists it")
def test_a_lent_item_is_mapped_and_never_writes_to_its_file(tmp_path):
    dataset, file = on_disk(tmp_path, mt.RandFlipd("image", 1))
    item = read(dataset, end=1, lend=True)
    assert str(file) in Path("/proc/self/maps").read_text()
    item["image"] += 1
    assert torch.equal(plain(read(dataset, end=1)["image"]), records()[0]["image"])


def keep(kept, image):
    kept.append(image)
    return image


@pytest.mark.parametrize("crop", [[], [mt.RandSpatialCropd("image", 8)]], ids=["whole", "cropped"])
@pytest.mark.parametrize("keeps", [False, True])
def test_what_the_user_holds_outlives_the_file(crop, keeps, tmp_path):
    held = []
    dataset, file = on_disk(tmp_path, *crop, *[mt.RandLambdad("image", partial(keep, held))] * keeps)
    held.append(read(dataset)["image"])
    before = [plain(image).clone() for image in held]
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert all(map(torch.equal, map(plain, held), before))


DAMAGE = {
    "empty": lambda _: b"",
    "half": lambda whole: whole[: len(whole) // 2],
    "all but a byte": lambda whole: whole[:-1],
    "zeros": lambda whole: bytes(len(whole)),
    "something else": lambda _: pickle.dumps(0, 2),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=list(DAMAGE))
def test_a_damaged_file_is_made_anew(damage, tmp_path):
    dataset, file = on_disk(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match=f"Corrupt cache file detected: .*{file.name}"):
        batch = next(iter(DataLoader(dataset, device="cpu")))
    for image in batch["image"][0], torch.load(file, weights_only=False)["image"]:
        assert torch.equal(plain(image), records()[0]["image"])


def test_a_full_disk_leaves_no_half_file(tmp_path, monkeypatch):
    def move_half(_, target):
        Path(target).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "move", move_half)
    with pytest.raises(OSError, match="No space"):
        read(md.PersistentDataset(records(), Compose([mt.EnsureTyped("image")]), tmp_path))
    assert not list(tmp_path.iterdir())
