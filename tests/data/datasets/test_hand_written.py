"""Datasets of tuples and hand-written ones are split where that changes nothing, and nowhere else."""

import copy
import pickle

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
    extra = {"device": "cpu", "strict": True} if kind is DataLoader else {}  # which cuts even a short chain
    loader = kind(data, num_workers=workers, batch_size=3, generator=seeded(), **options, **extra)
    plan = loader.explain()
    assert any("RandFlip" in line and line.endswith("fused") for line in plan.splitlines()) == fused, plan
    assert_same(list(loader), stock_epoch(data, batch_size=3, num_workers=workers, **options))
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


def test_parts_that_share_a_chain_or_are_zipped():
    check(md.ArrayDataset(IMAGES, chain := turns(), MASKS, chain), True)
    check(md.ZipDataset([md.Dataset(IMAGES, turns()), md.Dataset(MASKS, turns())]), True)


@pytest.mark.filterwarnings("ignore:The loader cannot split")
def test_a_part_whose_tail_would_make_patches_is_left_whole():
    chains = [turns(last=[mt.RandSpatialCropSamples(2, 2)]) for _ in KEYS]
    check(md.ArrayDataset(IMAGES, chains[0], MASKS, chains[1]), False)


def steps(boundary=False, patches=False):
    middle = [CopyToDeviced(KEYS, "cpu")] * boundary + [mt.RandSpatialCropSamplesd(KEYS, 3, 2)] * patches
    shift = mt.RandShiftIntensityd("image", 1.0, prob=1.0)
    return mt.Compose([mt.RandSpatialCropd(KEYS, 4), *middle, mt.RandFlipd(KEYS, 0.5, 0), shift])


class Base(torch.utils.data.Dataset):
    def __init__(self, chain):
        self.transform, self.buffer, self.kept = chain, torch.empty(1, 6, 6, 6), {}

    def __len__(self):
        return 18

    def read(self, index):
        return {"image": IMAGES[index % 6], "label": MASKS[index % 6]}


def dataset_that(getitem):
    return type(getitem.__name__, (Base,), {"__getitem__": getitem})


def returns(self, index):
    return self.transform(self.read(index))


def asks(self, index):
    sample = self.read(index)
    if self.transform is not None:
        sample = apply_transform(self.transform, sample)
    return sample, torch.tensor(index)


def reuses_a_buffer(self, index):
    return self.transform(self.read(index) | {"image": self.buffer.copy_(IMAGES[index % 6])})


def swaps_two_views(self, index):
    first, second = self.transform(self.read(index)), self.transform(self.read(index))
    return {"second": second, "first": first}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [ThreadDataLoader, DataLoader])
@pytest.mark.parametrize("getitem", [returns, asks, reuses_a_buffer, swaps_two_views])
def test_what_is_returned_untouched_is_fused(getitem, kind, workers):
    check(dataset_that(getitem)(steps(kind is ThreadDataLoader)), True, kind, workers)


def test_patches_that_are_returned_untouched_are_fused():
    check(dataset_that(returns)(steps(True, patches=True)), True)


def writes(self, index):
    sample = self.transform(self.read(index))
    sample["image"][0, 0] = 7
    return sample


def unpacks(self, index):
    return {**self.transform(self.read(index)), "index": index}


def copies(self, index):
    return copy.deepcopy(self.transform(self.read(index)))


def catches(self, index):
    try:
        return self.transform(self.read(index) if index % 5 else {})
    except RuntimeError:
        return self.transform(self.read(index))


def drops_one(self, index):
    self.transform(self.read(0))
    return self.transform(self.read(index))


def returns_it_twice(self, index):
    return (self.transform(self.read(index)),) * 2


def keeps(self, index):
    self.kept[index] = self.transform(self.read(index))
    return self.kept[index]


def reads_draws(self, index):
    return self.transform(self.read(index)), self.transform.transforms[-2]._do_transform


def seeds(self, index):
    return self.transform.set_random_state(index)(self.read(index))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "getitem", [writes, unpacks, copies, catches, drops_one, returns_it_twice, keeps, reads_draws, seeds]
)
def test_anything_else_runs_whole_and_explain_says_so(getitem, workers):
    assert "The chain runs whole" in check(dataset_that(getitem)(steps()), False, DataLoader, workers)


def touches_late(self, index):
    sample = self.transform(self.read(index))
    return dict(sample) if index in (7, 10) else sample


def tunes_late(self, index):
    if index > 6:
        self.transform.transforms[-1].shifter.offsets = (index, index + 1)
    return self.transform(self.read(index))


def tunes_unseen(self, index):
    if index > 6:
        vars(self.transform)["transforms"][-1].shifter.offsets = (index, index + 1)
    return self.transform(self.read(index))


@pytest.mark.parametrize("options", [{}, {"workers": 2}])
@pytest.mark.parametrize("getitem", [touches_late, tunes_late, tunes_unseen])
def test_a_first_touch_in_mid_epoch_changes_no_draw(getitem, options):
    loader = DataLoader(
        dataset_that(getitem)(steps()),
        options.get("workers", 0),
        batch_size=3,
        device="cpu",
        strict=True,
        generator=seeded(),
    )
    want = stock_epoch(dataset_that(getitem)(steps()), batch_size=3, num_workers=loader.num_workers)
    assert_same(list(loader), want)


def test_a_first_touch_in_a_thread_worker():
    options = {"batch_size": 3, "num_workers": 2}
    loader = DataLoader(
        dataset_that(touches_late)(steps()), device="cpu", use_thread_workers=True, generator=seeded(), **options
    )
    assert_same(list(loader), stock_epoch(loader.dataset, **options))


def test_a_step_that_the_dataset_holds_stays_with_it():
    data = dataset_that(lambda self, index: (returns(self, index), self.flip._do_transform))(steps())
    data.flip = data.transform.transforms[1]
    check(data, False, DataLoader, 2)
    assert DataLoader(data, 2, device="cpu").boundaries() == [(data.transform, 2)]


def test_arrays_from_a_hand_written_dataset_are_finished_where_it_runs():
    data = dataset_that(lambda self, index: (self.transform(IMAGES[index % 6]), index))(turns(boundary=False))
    assert "gets no dictionary" in check(data, False, DataLoader, 1)


def test_the_chain_has_its_own_class_again_after_a_read():
    def fails(self, index):
        assert type(self.transform) is not mt.Compose
        assert type(pickle.loads(pickle.dumps(self.transform))) is mt.Compose
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable"):
        list(DataLoader(data := dataset_that(fails)(steps())))
    assert type(data.transform) is mt.Compose


@pytest.mark.parametrize("workers", [0, 2])
def test_chains_in_an_if_draw_anew_and_stay_in_step(workers, determinism):
    def asks_each(self, index):
        return [chain(torch.zeros(1, 2, 2)) if chain else None for chain in (self.transform, self.other)]

    determinism(3)
    data = dataset_that(asks_each)(mt.Compose([mt.RandShiftIntensity(1.0, prob=1.0)]))
    data.other = mt.Compose([mt.RandShiftIntensity(1.0, prob=1.0)])
    pairs = [
        (image.mean().item(), mask.mean().item())
        for image, mask in (batch[:2] for batch in DataLoader(data, workers, collate_fn=lambda items: items[0]))
    ]
    assert all(image == mask for image, mask in pairs)
    assert len(set(pairs)) == len(data)


def test_a_tuple_from_the_last_step_stays_one():
    chain = mt.Compose([mt.RandFlip(0.5, 0), lambda image: (image, image.mean())])
    data = dataset_that(lambda self, index: self.transform(IMAGES[index % 6]))(chain)
    loader = DataLoader(data, batch_size=3, device="cpu", generator=seeded())
    assert_same(list(loader), stock_epoch(data, batch_size=3))


class TakesPairs(Base):
    def __getitem__(self, index):
        return self.transform(IMAGES[index[0]] + index[1])


def test_an_index_may_be_a_tuple():
    data, options = TakesPairs(turns(boundary=False)), {"batch_size": 2, "sampler": [(0, 1), (2, 5), (0, 2)]}
    loader = DataLoader(data, device="cpu", generator=seeded(), **options)
    assert_same(list(loader), stock_epoch(data, **options))


def test_parts_with_and_without_a_tail_meet_on_the_device():
    data = torch.utils.data.ConcatDataset([md.ArrayDataset(IMAGES, mt.ToTensor(), MASKS), [(IMAGES[0], MASKS[0])]])
    (batch,) = DataLoader(data, batch_size=7, device="meta", track_meta=False)
    assert [(part.is_meta, len(part)) for part in batch] == [(True, 7)] * 2
