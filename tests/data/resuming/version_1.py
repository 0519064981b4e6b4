"""Loaders whose states release 0.1.0 stored. It ran this module to write `version_1_cases.pt`: never make that anew."""

import itertools
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import torch
from monai.utils import set_determinism
from torch.utils.data import ConcatDataset

from monai_gpu import CopyToDeviced, DataLoader, ThreadDataLoader
from tests.data.resuming.support import Counting, Normal, seen
from tests.data.support import shift, zeros

FILE = Path(__file__).with_name("version_1_cases.pt")


def own(sample):
    return sample | {"x": sample["x"] + torch.rand(())}


def choice():
    return mt.OneOf([shift() for _ in range(6)])


def both_sides():
    return mt.Compose([shift(), Counting(), CopyToDeviced("x", "cpu"), choice(), Normal(), shift()])


class Unseeded(md.Dataset, mt.Randomizable):
    """As `DecathlonDataset`, whose chain MONAI does not seed."""


class ByHand(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = mt.Compose([mt.RandSpatialCrop(2), mt.RandShiftIntensity(1.0, prob=1.0)])

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return {"x": self.transform(torch.arange(16.0).view(1, 4, 4)), "i": index}


def loader(data, workers, kind=DataLoader, **options):
    options |= {"device": "cpu"} if kind is DataLoader else {}
    return kind(data, num_workers=workers, batch_size=2, shuffle=not isinstance(data, md.IterableDataset), **options)


LOADERS = {
    "no workers": lambda: loader(md.Dataset(zeros(14), both_sides()), 0, ThreadDataLoader),
    "workers": lambda: loader(md.Dataset(zeros(14), both_sides()), 3, ThreadDataLoader),
    "persistent": lambda: loader(md.Dataset(zeros(14), [shift(), own, choice()]), 2, persistent_workers=True),
    "in memory": lambda: loader(md.CacheDataset(zeros(14), [shift(), choice()], progress=False), 2),
    "a short chain": lambda: loader(md.Dataset(zeros(14), [shift()]), 0),
    "unseeded": lambda: loader(Unseeded(zeros(14), both_sides()), 3),
    "joined": lambda: loader(ConcatDataset([md.Dataset(zeros(7), [own, choice()]) for _ in "ab"]), 2),
    "by hand": lambda: loader(ByHand(), 2),
    "iterable": lambda: loader(md.IterableDataset(zeros(14), both_sides()), 2),
    "device_transform": lambda: loader(md.Dataset(zeros(14), [shift()]), 2, device_transform=[choice(), shift()]),
}

if __name__ == "__main__":
    cases = {}
    for (name, make), steps in itertools.product(LOADERS.items(), (1, 4)):
        set_determinism(0)
        list(batches := make())
        list(itertools.islice(epoch := iter(batches), steps))
        cases[name, steps] = batches.state_dict(), seen(epoch)
    torch.save(cases, FILE)
