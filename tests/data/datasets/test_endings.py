"""Datasets of tuples and hand-written ones are split where that is certain to change nothing, and nowhere else."""

import monai.data as md
import monai.transforms as mt
import pytest
import torch
from monai.transforms import apply_transform

from monai_gpu import CopyToDevice, CopyToDeviced, DataLoader, ThreadDataLoader
from tests.data.support import KEYS, assert_same, seeded, stock_epoch, volumes

IMAGES, MASKS = ([one[key] for one in volumes(shape=(1, 6, 6, 6))] for key in KEYS)


def turns(*first, boundary=True, last=()):
    copy = [CopyToDevice("cpu")] * boundary
    return mt.Compose([*first, mt.RandSpatialCrop(4), *copy, mt.RandRotate90(0.7), mt.RandFlip(0.5, 0), *last])


def check(data, fused, kind=ThreadDataLoader, workers=0, **options):
    extra = {"device": "cpu"} if kind is DataLoader else {}
    loader = kind(data, num_workers=workers, batch_size=3, generator=seeded(), **options, **extra)
    plan = loader.explain()
    assert any("RandFlip" in line and line.endswith("fused") for line in plan.splitlines()) == fused, plan
    assert_same(list(loader), stock_epoch(data, batch_size=3, num_workers=max(workers, 1), **options))
    return plan


@pytest.mark.parametrize("kind", [ThreadDataLoader, DataLoader])
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"collate_fn": md.pad_list_data_collate}])
def test_array_dataset(kind, options):
    chains = turns(boundary=kind is ThreadDataLoader, last=[mt.RandShiftIntensity(1.0, prob=1.0)]), turns()
    check(md.ArrayDataset(IMAGES, chains[0], MASKS, chains[1], range(6)), True, kind, **options)


def test_array_dataset_of_images_alone_or_of_patches():
    check(md.ArrayDataset(IMAGES, turns()), True)
    patches = [turns(mt.RandSpatialCropSamples(5, 2)) for _ in KEYS]
    check(md.ArrayDataset(IMAGES, patches[0], MASKS, patches[1]), True)


def test_image_dataset_with_masks(scans):
    files, chains = ([one[key] for one in scans] for key in KEYS), (turns(mt.EnsureChannelFirst()) for _ in KEYS)
    check(md.ImageDataset(*files, range(4), *chains), True)


@pytest.mark.parametrize("coordinates", [False, True])
@pytest.mark.parametrize("cache", [False, True])
def test_grid_patch_dataset(coordinates, cache):
    chain = mt.Compose([mt.SelectItemsd(KEYS), CopyToDeviced(KEYS, "cpu"), mt.RandFlipd(KEYS, 0.5)])
    data = volumes(2, (1, 6, 6, 3))
    check(md.GridPatchDataset(data, md.PatchIterd(KEYS, (3, 3, 3)), chain, coordinates, cache, progress=False), True)


@pytest.mark.filterwarnings("ignore:The loader cannot split")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: md.ArrayDataset(IMAGES, chain := turns(), MASKS, chain), "share a random step"),
        (lambda: md.ArrayDataset(IMAGES, turns(last=[mt.RandSpatialCropSamples(2, 2)]), MASKS, turns()), "out of line"),
        (lambda: md.ZipDataset([md.Dataset(IMAGES, turns()), md.Dataset(MASKS, turns())]), "stay in line"),
    ],
)
def test_tuples_that_a_split_could_put_out_of_line(make, reason):
    assert reason in check(make(), False)


class Base(torch.utils.data.Dataset):
    def __init__(self, chain):
        self.images, self.labels, self.transform = IMAGES, list(range(6)), chain
        self.buffer = torch.empty(1, 6, 6, 6)

    def __len__(self):
        return 6

    def read(self, index):
        return self.images[index % len(self)]


class Returns(Base):
    def __getitem__(self, index):
        """A docstring is no statement that matters."""
        return self.transform(self.read(index))


class Tests(Base):
    __test__ = False

    def __getitem__(self, index):
        image = self.images[index]
        if self.transform is not None:
            image = apply_transform(self.transform, image)
        label = torch.tensor(self.labels[index]).long()
        return image, label


class Dictionary(Base):
    def __getitem__(self, index):
        if self.transform is None:
            return None
        return {"image": self.transform(self.images[index]), "mask": self.images[index], "name": "scan"}


class ReusesABuffer(Base):
    def __getitem__(self, index):
        self.buffer.copy_(self.images[index])
        return self.transform(self.buffer) if self.transform is not None else self.buffer


@pytest.mark.parametrize("kind", [ThreadDataLoader, DataLoader])
@pytest.mark.parametrize("base", [Returns, Tests, Dictionary, ReusesABuffer])
def test_hand_written_datasets_that_end_in_their_chain(base, kind):
    check(base(turns(boundary=kind is ThreadDataLoader, last=[mt.RandShiftIntensity(1.0, prob=1.0)])), True, kind)


class WorksOn(Base):
    def __getitem__(self, index):
        image = self.transform(self.images[index])
        image[0, 0] = 7
        return image


class WorksOnInTheReturn(Base):
    def __getitem__(self, index):
        image = self.transform(self.images[index])
        return image, image[0, 0, 0]


class TwoViews(Base):
    def __getitem__(self, index):
        return self.transform(self.images[index]), self.transform(self.images[index])


class Sometimes(Base):
    def __getitem__(self, index):
        if index % 2:
            return md.MetaTensor(self.images[index][:, :4, :4, :4])
        return self.transform(self.images[index])


class Catches(Base):
    def __getitem__(self, index):
        try:
            return self.transform(self.images[index])
        except RuntimeError:
            return None


class UsesItTwice(Returns):
    def read(self, index):
        return self.transform(self.images[index])


class ReadsItsDraws(Base):
    def __init__(self, chain):
        super().__init__(chain)
        self.last = [chain.transforms[-1]]

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.last[0]._do_transform


class Reseeds(Base):
    def __getitem__(self, index):
        torch.manual_seed(index)
        return self.transform(self.images[index])


class TestsItsTruth(Base):
    """`Compose.__len__` builds a chain of the same steps, which seeds them."""

    __test__ = False

    def __getitem__(self, index):
        return self.transform(self.images[index]) if self.transform else None


class Inherits(Returns):
    def __getitem__(self, index):
        return super().__getitem__(index) * 2


UNSURE = [WorksOn, WorksOnInTheReturn, TwoViews, Sometimes, Catches, UsesItTwice, ReadsItsDraws, Reseeds, Inherits]


@pytest.mark.parametrize("base", [*UNSURE, TestsItsTruth])
def test_any_other_is_left_whole_and_explain_says_why(base, determinism):
    determinism(0)
    with torch.random.fork_rng():
        assert "which is not split, as its" in check(base(turns(boundary=False)), False, DataLoader)
