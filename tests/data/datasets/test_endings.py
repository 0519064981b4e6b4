"""Datasets of tuples and hand-written ones are split where that is certain to change nothing, and nowhere else."""

import monai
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
    if cache and not coordinates and monai.__version__.startswith("1.5"):
        pytest.skip("MONAI 1.5 yields no patch from such a cache")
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


class ReadsAnother(Base):
    def __getitem__(self, index):
        extra = self.__getitem__(0).sum() if index else 0
        return self.transform(self.images[index] + extra)


class HasAPrivateHelper(Base):
    def __other(self):
        return self.transform(self.images[0]).sum()

    def __getitem__(self, index):
        extra = self.__other()
        return self.transform(self.images[index] + extra)


class StoresAHelper(Base):
    def __init__(self, chain):
        super().__init__(chain)
        self.other = self.first

    def first(self):
        return self.transform(self.images[0]).sum()

    def __getitem__(self, index):
        extra = self.other()
        return self.transform(self.images[index] + extra)


class SetsAnOption(Base):
    def __init__(self, chain):
        super().__init__(chain)
        self.scale = None

    def __getitem__(self, index):
        self.scale = index
        image = self.transform(self.images[index])
        if self.scale:
            image = image * self.scale
        return image


class Inherits(Returns):
    def __getitem__(self, index):
        return super().__getitem__(index) * 2


UNSURE = [WorksOn, WorksOnInTheReturn, TwoViews, Sometimes, Catches, UsesItTwice, ReadsItsDraws, Reseeds, Inherits]


@pytest.mark.parametrize("base", [*UNSURE, ReadsAnother, HasAPrivateHelper, StoresAHelper, SetsAnOption])
def test_any_other_is_left_whole_and_explain_says_why(base, determinism):
    determinism(0)
    with torch.random.fork_rng():
        assert "which is not split, as its" in check(base(turns(boundary=False)), False, DataLoader)


class Asks(Base):
    """`Compose.__len__` builds a chain of the same steps, which seeds them with the seed of `set_determinism`."""

    def __getitem__(self, index):
        return self.transform(self.images[index]) if self.transform else None


class AsksForEach(Base):
    def __init__(self, chain, mask_transform=None):
        super().__init__(chain)
        self.mask_transform = mask_transform

    def __getitem__(self, index):
        image, mask = self.images[index], MASKS[index]
        if self.transform:
            image = self.transform(image)
        if self.mask_transform:
            mask = self.mask_transform(mask)
        return image, mask


class AsksForOne(AsksForEach):
    def __getitem__(self, index):
        return self.transform(self.images[index]) if self.transform else None, self.mask_transform(MASKS[index])


def nested():
    return turns(boundary=False, last=[mt.Compose([mt.RandShiftIntensity(1.0, prob=1.0)]), mt.RandFlip(0.5, 1)])


def test_a_chain_in_an_if_draws_anew_without_determinism():
    data = Asks(mt.Compose([mt.RandShiftIntensity(1.0, prob=1.0)]))
    loader = DataLoader(data, batch_size=6, device="cpu")
    assert loader._split().cuts
    assert "same draws" not in loader.explain()
    shifts = [(image - IMAGES[k]).mean().item() for _ in range(2) for k, image in enumerate(next(iter(loader)))]
    assert len({round(shift, 5) for shift in shifts}) >= 11


def test_chains_of_which_only_one_is_in_an_if_are_left_whole():
    assert "only some of its chains" in DataLoader(AsksForOne(nested(), nested()), device="cpu").explain()


def test_a_tuple_from_the_last_step_stays_one():
    data = Returns(mt.Compose([mt.RandFlip(0.5, 0), lambda image: (image, image.mean())]))
    loader = DataLoader(data, batch_size=3, device="cpu", generator=seeded())
    assert_same(list(loader), stock_epoch(data, batch_size=3, num_workers=1))


class TakesPairs(Base):
    def __getitem__(self, index):
        return self.transform(self.images[index[0]] + index[1])


def test_an_index_may_be_a_tuple():
    data, options = TakesPairs(turns(boundary=False)), {"batch_size": 2, "sampler": [(0, 1), (2, 5), (0, 2)]}
    loader = DataLoader(data, device="cpu", generator=seeded(), **options)
    assert_same(list(loader), stock_epoch(data, num_workers=1, **options))


def test_parts_with_and_without_a_tail_meet_on_the_device():
    data = torch.utils.data.ConcatDataset([md.ArrayDataset(IMAGES, mt.ToTensor(), MASKS), [(IMAGES[0], MASKS[0])]])
    (batch,) = DataLoader(data, batch_size=7, device="meta", track_meta=False)
    assert [(part.is_meta, len(part)) for part in batch] == [(True, 7)] * 2
