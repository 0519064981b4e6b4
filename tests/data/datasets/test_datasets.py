"""Every kind of dataset gives the batches that MONAI's loader gives, with each step applied once."""

import copy
import os
import threading

import monai.data as md
import monai.transforms as mt
import pytest
import torch
from monai.transforms import Compose, Lambdad, LoadImaged
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from monai_gpu import CopyToDevice, CopyToDeviced, ThreadDataLoader
from tests.data.support import KEYS, assert_same, chain, draws, ids, seeded, stock_epoch, volumes, zeros
from tests.unfused import Unfused

pytestmark = pytest.mark.filterwarnings("error:The loader cannot split")


def epoch(dataset, **kwargs):
    return list(ThreadDataLoader(dataset, generator=seeded(), **kwargs))


def load():
    return LoadImaged(KEYS, ensure_channel_first=True)


def add(amount):
    return mt.ShiftIntensityd("x", amount)


def shared_chain(scans):
    steps = chain(load())
    return ConcatDataset([md.CacheDataset(scans, steps, progress=False), Subset(md.Dataset(scans, steps), [3, 0])])


def several_samples(scans, in_head):
    crop, boundary = mt.RandCropByPosNegLabeld(KEYS, "label", (4, 4, 4), num_samples=3), CopyToDeviced(KEYS, "cpu")
    middle = [crop, boundary] if in_head else [boundary, crop]
    return md.CacheDataset(scans, Compose([load(), *middle, mt.RandFlipd(KEYS, prob=0.5)]), progress=False)


def twice(item):
    return [item, item]


def classified(scans):
    steps = Compose([mt.EnsureChannelFirst(), mt.RandSpatialCrop(5), CopyToDevice("cpu"), mt.RandFlip(0.5)])
    return md.ImageDataset([pair["image"] for pair in scans], labels=[0, 1, 1, 0], transform=steps)


DATASETS = {
    "plain": lambda scans: md.Dataset(scans, chain(load())),
    "cached": lambda scans: md.CacheDataset(scans, chain(load()), progress=False),
    "cached_whole_head": lambda scans: md.CacheDataset(scans, chain(load(), random_head=False), progress=False),
    "half_cached": lambda scans: md.CacheDataset(scans, chain(load(), random_head=False), 2, progress=False),
    "subset_and_concat": shared_chain,
    "iterable": lambda scans: md.IterableDataset(scans, chain(load())),
    "patches": lambda scans: md.PatchDataset(volumes(3), twice, 2, chain()),
    "samples_in_head": lambda scans: several_samples(scans, True),
    "samples_in_tail": lambda scans: several_samples(scans, False),
    "image_and_class": classified,
    "no_boundary": lambda scans: md.Dataset(scans, Compose([load(), mt.RandFlipd(KEYS, prob=0.5)])),
}


@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_batches_equal_monais(make, scans):
    dataset = make(scans)
    for workers in (0, 2):
        options = {"batch_size": 3, "num_workers": workers}
        assert_same(epoch(dataset, **options), stock_epoch(dataset, **options))


@pytest.mark.slow
@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_workers_that_get_their_dataset_by_pickle_give_the_same_batches(make, scans):
    """That is Python's default from 3.14 on."""
    dataset, options = make(scans), {"batch_size": 3, "num_workers": 2}
    assert_same(epoch(dataset, multiprocessing_context="forkserver", **options), stock_epoch(dataset, **options))


def test_persistent_cache_holds_the_head_alone(tmp_path):
    dataset = md.PersistentDataset(zeros(4), Compose([add(1), CopyToDeviced("x", "cpu"), add(10)]), tmp_path)
    for workers in (2, 0):
        assert draws(epoch(dataset, batch_size=2, num_workers=workers)) == [11] * 4
    assert [float(torch.load(file, weights_only=False)["x"].max()) for file in tmp_path.iterdir()] == [1] * 4


def test_cache_that_would_hold_the_tail_is_refused(tmp_path):
    steps = Compose([add(1), CopyToDeviced("x", "cpu"), add(10)])
    assert draws(epoch(md.CacheNTransDataset(zeros(2), steps, 1, tmp_path))) == [11, 11]
    with pytest.raises(ValueError, match="cache_n_trans=1 or less"):
        ThreadDataLoader(md.CacheNTransDataset(zeros(2), steps, 3, tmp_path))


@pytest.mark.parametrize("mode", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_new_data_is_seen_in_the_next_epoch(mode):
    steps = Compose([Lambdad("x", abs), mt.RandFlipd("x"), CopyToDeviced("x", "cpu"), add(1)])
    dataset = md.SmartCacheDataset(zeros(4), steps, cache_num=2, replace_rate=0.5, shuffle=False, progress=False)
    with ThreadDataLoader(dataset, **mode) as loader:
        assert ids(loader) == [0, 1]
        dataset.update_cache()
        assert ids(loader) == [1, 2]
        dataset.shutdown()
        dataset.set_data(zeros(6)[3:])
        assert ids(loader) == [3, 4]


@pytest.mark.parametrize(
    "crop",
    [
        mt.RandSpatialCropd(KEYS, 4),
        mt.RandSpatialCropSamplesd(KEYS, 4, num_samples=2),
        mt.RandCropByPosNegLabeld(KEYS, "label", (4, 4, 4), num_samples=2),
        mt.RandCropByLabelClassesd(KEYS, "label", (4, 4, 4), num_classes=3),
    ],
    ids=lambda crop: type(crop).__name__,
)
def test_steps_that_write_in_place_do_not_reach_the_cache(crop):
    def vandal(item):
        for key in (*KEYS, "other"):
            item[key].zero_()
            item[key].affine.zero_()
            item[key].applied_operations.append({})
        return item

    data = [{**item, "other": item["image"] + 1} for item in volumes(2)]
    for steps in ([crop, vandal], [CopyToDeviced(KEYS, "cpu"), crop]):
        dataset = md.CacheDataset(data, Compose(steps), progress=False)
        before = copy.deepcopy(dataset._cache)
        for batch in epoch(dataset):
            vandal(batch)
        assert_same(dataset._cache, before)
        assert not any(item[key].applied_operations for item in dataset._cache for key in KEYS)
        assert dataset.copy_cache is True


def test_head_runs_in_workers_and_the_users_tail_in_the_loops_thread():
    def note(key):
        return lambda item: {**item, key: f"{os.getpid()} {threading.current_thread().name}"}

    dataset = md.Dataset(zeros(2), Compose([note("head"), CopyToDeviced("x", "cpu"), note("tail")]))
    first, second = epoch(dataset, num_workers=2)
    assert first["tail"] == second["tail"] == [f"{os.getpid()} MainThread"]
    assert len({batch["head"][0].split()[0] for batch in (first, second)} - {str(os.getpid())}) == 2


def test_only_the_boundarys_keys_arrive_on_the_device():
    dataset = md.Dataset(volumes(2), Compose([Lambdad("image", abs), CopyToDeviced("image", dtype=torch.half)]))
    (batch,) = epoch(dataset, batch_size=2, num_workers=1, device="meta")
    assert (batch["image"].device.type, batch["image"].dtype) == ("meta", torch.half)
    assert batch["label"].is_cpu
    assert batch["image"].affine.is_cpu


def test_members_with_different_tails_share_a_batch():
    members = [
        md.Dataset(zeros(2), Compose([add(1), CopyToDeviced("x", "cpu"), add(10)])),
        md.Dataset(zeros(2), Compose([CopyToDeviced("x"), add(200)])),
        md.Dataset(zeros(2), Compose([add(3000)])),
    ]
    order = [0, 2, 4, 3, 1, -1]
    batches = epoch(ConcatDataset(members), batch_size=4, sampler=order, num_workers=1)
    assert draws(batches) == [11, 200, 3000, 200, 11, 3000]
    streams = ChainDataset([md.IterableDataset(member.data, member.transform) for member in members])
    assert draws(epoch(streams, batch_size=3)) == [11, 11, 200, 200, 3000, 3000]


class Doubling(md.Dataset):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return {**item, "x": 2 * item["x"]}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda steps: Doubling(zeros(2), steps), [22, 22]),
        (lambda steps: md.Dataset(zeros(2), Compose([steps, add(100)])), [111, 111]),
        (lambda steps: md.Dataset(md.Dataset(zeros(2), steps), add(100)), [111, 111]),
        (lambda steps: ConcatDataset([md.Dataset(zeros(1), steps), Doubling(zeros(1), steps)]), [11, 22]),
    ],
    ids=["subclass", "nested_compose", "nested_dataset", "chain_shared_with_a_subclass"],
)
def test_chain_out_of_reach_is_right_and_warns_once(make, expected):
    def loader(device, **kwargs):
        return ThreadDataLoader(make(Compose([add(1), CopyToDeviced("x", device), add(10)])), batch_size=2, **kwargs)

    on_cpu = loader("cpu")
    with pytest.warns(UserWarning, match="device_transform=") as caught:
        assert draws(on_cpu) == draws(on_cpu) == expected
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="device_transform="):
        assert [batch["x"].device.type for batch in loader("meta", num_workers=1)] == ["meta"]


def test_device_and_device_transform_serve_any_dataset():
    pairs = [(torch.arange(4.0).view(1, 2, 2).numpy(), label) for label in (3, 5)]
    ((images, classes),) = epoch(pairs, batch_size=2, device="cpu", device_transform=[mt.Flip(0)], num_workers=1)
    assert images.tolist() == [[[[2, 3], [0, 1]]]] * 2
    assert classes.tolist() == [3, 5]
    for options in ({}, {"device_transform": mt.Flipd("image", 0)}):
        (batch,) = epoch(volumes(2), batch_size=2, device="meta", **options)
        assert {value.device.type for value in batch.values()} == {"meta"}
        assert batch["label"].affine.shape == (2, 4, 4)


def test_contradictions_are_refused():
    dataset = md.Dataset(zeros(2), CopyToDeviced("x", "cpu"))
    with pytest.raises(ValueError, match="device_transform is given too"):
        ThreadDataLoader(dataset, device_transform=add(1))
    with pytest.raises(ValueError, match="cpu and meta"):
        epoch(dataset, device="meta")
    with pytest.raises(ValueError, match="no longer match"):
        epoch([(torch.zeros(1, 4, 4), torch.zeros(4, 4))], device_transform=mt.Flip(0))


@pytest.mark.parametrize("mode", [{"num_workers": 2}, {"num_workers": 2, "use_thread_workers": True}])
def test_iterable_is_shared_out_among_workers(mode):
    dataset = md.IterableDataset(zeros(7), Compose([CopyToDeviced("x", "cpu"), add(1)]))
    assert sorted(ids(epoch(dataset, batch_size=2, **mode))) == list(range(7))
    assert [len(batch["i"]) for batch in epoch(dataset, batch_size=2, drop_last=True, **mode)] == [2, 2, 2]


def test_dataset_that_reads_whole_batches_does():
    class Batched(md.Dataset):
        def __getitems__(self, indices):
            return [{**self[i], "i": len(indices)} for i in indices]

    assert ids(epoch(Subset(Batched(zeros(5)), range(5)), batch_size=3)) == [3, 3, 3, 2, 2]


def test_view_does_not_close_what_the_dataset_owns():
    class Owner(Doubling):
        def __del__(self):
            self.closed.append(True)

    dataset = Owner(zeros(2), add(1))
    dataset.closed = []
    assert draws(epoch(dataset)) == [2, 2]
    assert not dataset.closed


def test_wrapper_that_forwards_attributes_is_read_like_any_dataset():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index]

    assert draws(epoch(Wrapper(md.Dataset(zeros(2), add(1))))) == [1, 1]


def test_batch_sampler_may_reuse_its_list():
    def batches():
        indices = [0]
        for indices[0] in range(4):
            yield indices

    assert ids(epoch(zeros(4), batch_sampler=batches())) == [0, 1, 2, 3]


def test_collate_fn_applies_after_the_tail():
    data = [{"x": md.MetaTensor(torch.zeros(1, size, 2))} for size in (2, 4)]
    dataset = md.Dataset(data, Compose([CopyToDeviced("x", "cpu"), add(1)]))
    (padded,) = epoch(dataset, batch_size=2, collate_fn=md.pad_list_data_collate)
    assert padded["x"][:, 0, :, 0].tolist() == [[0, 1, 1, 0], [1, 1, 1, 1]]
    (listed,) = epoch(dataset, batch_size=2, collate_fn=md.utils.no_collation)
    assert [item["x"].sum() for item in listed] == [4, 8]
    assert [item["x"].sum() for item in epoch(dataset, batch_size=None)] == [4, 8]


def test_no_batch_size_collates_an_items_samples(scans):
    dataset = several_samples(scans, in_head=False)
    assert_same(epoch(dataset, batch_size=None), stock_epoch(dataset, batch_size=None))


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"num_workers": 2, "use_thread_workers": True},
        {"num_workers": 1, "multiprocessing_context": "fork"},
        pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "multiprocessing_context": "forkserver"}, marks=pytest.mark.slow),
    ],
    ids=["inline", "threads", "fork", "spawn", "forkserver"],
)
def test_users_chain_inverts_batches_during_the_epoch(mode, scans):
    head = [load(), mt.SpatialPadd(KEYS, 12), mt.RandFlipd(KEYS, prob=0.5, spatial_axis=1)]
    tail = [mt.RandRotate90d(KEYS, prob=0.7), mt.RandFlipd(KEYS, prob=0.5), Lambdad("image", Unfused(torch.clone))]
    steps = Compose([*head, CopyToDeviced(KEYS, "cpu"), *tail])
    invert = mt.Invertd("prediction", steps, orig_keys="label")
    originals = map(load(), scans)
    for batch in ThreadDataLoader(md.Dataset(scans, steps), batch_size=2, **mode):
        for sample in md.decollate_batch({**batch, "prediction": batch["label"].clone()}):
            original = next(originals)
            assert_same(invert(sample)["prediction"], original["label"])
            assert_same(steps.inverse(sample)["image"], original["image"])
    assert next(originals, None) is None


def test_persistent_workers_follow_a_device_transform_that_comes_and_goes():
    with ThreadDataLoader(zeros(2), batch_size=2, num_workers=1, persistent_workers=True) as loader:
        for steps, expected in [(None, 0), (add(1.0), 1), (None, 0)]:
            loader.device_transform = steps
            assert draws(loader) == [expected] * 2
