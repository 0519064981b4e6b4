"""Each line of docs/seeding.md."""

import os
import random
import time
from functools import partial

import monai.data
import numpy as np
import pytest
import torch
from monai.data import ArrayDataset, Dataset, ShuffleBuffer, SmartCacheDataset, ZipDataset
from monai.transforms import Compose, Lambdad, Randomizable, RandShiftIntensity, Transform
from torch.utils.data import ConcatDataset, RandomSampler

from monai_gpu import CopyToDeviced, ThreadDataLoader
from tests.data.support import assert_same, chain, draws, ids, seeded, shift, volumes, zeros

THREADS = {"num_workers": 2, "use_thread_workers": True}


def two_sided(n=8, first=()):
    """The head's draws show in "x", and the tail's in "y"."""
    data = [{**item, "y": torch.zeros(1, 2, 2)} for item in zeros(n)]
    return Dataset(data, Compose([*first, shift("x"), CopyToDeviced(("x", "y"), "cpu"), shift("y")]))


def all_draws(*epochs):
    return [value for epoch in epochs for key in "xy" for value in draws(epoch, key)]


def distinct(values):
    return len(set(values)) == len(values) > 0


def two_epochs(cls, dataset, **kwargs):
    loader = cls(dataset, batch_size=2, shuffle=True, generator=seeded(), **kwargs)
    return [list(loader), list(loader)]


@pytest.mark.parametrize("random_head", [False, True])
@pytest.mark.parametrize("mode", [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}, THREADS])
def test_every_epoch_equals_monais_with_as_many_workers(random_head, mode):
    dataset = Dataset(volumes(), chain(Lambdad("image", abs), random_head=random_head))
    stock = {name: value for name, value in mode.items() if name != "use_thread_workers"}
    assert_same(two_epochs(ThreadDataLoader, dataset, **mode), two_epochs(monai.data.DataLoader, dataset, **stock))


def test_first_epoch_after_set_determinism_equals_monais_without_workers(determinism):
    def first_epoch(cls):
        determinism(3)
        return list(cls(Dataset(volumes(), chain()), batch_size=2, shuffle=True))

    assert_same(first_epoch(ThreadDataLoader), first_epoch(monai.data.DataLoader))


def test_workers_get_monais_seeds_and_torchs_global_ones():
    def from_globals(x):
        return x + random.random() + np.random.rand() + torch.rand(()) + torch.utils.data.get_worker_info().seed % 7

    dataset = Dataset(zeros(8), Compose([shift(), Lambdad("x", from_globals)]))
    ours, theirs = (two_epochs(cls, dataset, num_workers=2) for cls in (ThreadDataLoader, monai.data.DataLoader))
    assert_same(ours, theirs)


def test_device_transform_draws_as_the_end_of_the_chain():
    head, _, tail = two_sided().transform.transforms
    apart = two_epochs(ThreadDataLoader, Dataset(two_sided().data, head), device="cpu", device_transform=tail)
    assert all_draws(*apart) == all_draws(*two_epochs(ThreadDataLoader, two_sided()))


def test_nested_datasets_equal_monai_and_their_workers_share_no_stream():
    inner = Dataset(two_sided().data, shift("x"))
    dataset = Dataset(inner, Compose([CopyToDeviced("y", "cpu"), shift("y")]))
    assert_same(two_epochs(ThreadDataLoader, dataset), two_epochs(monai.data.DataLoader, dataset))
    assert distinct(all_draws(*two_epochs(ThreadDataLoader, dataset, **THREADS)))


@pytest.mark.parametrize("mode", [THREADS, {"num_workers": 2, "persistent_workers": True}])
def test_streams_differ_by_epoch_worker_rank_and_member(mode, monkeypatch):
    dataset = ConcatDataset([two_sided(4), two_sided(4)])
    first = two_epochs(ThreadDataLoader, dataset, **mode)
    monkeypatch.setenv("RANK", "1")
    assert distinct(all_draws(*first, *two_epochs(ThreadDataLoader, dataset, **mode)))


def test_chain_of_a_randomizable_dataset_is_seeded_too():
    def make():
        return SmartCacheDataset(two_sided(9).data, two_sided().transform, cache_num=8, progress=False)

    values = all_draws(*two_epochs(ThreadDataLoader, make(), **THREADS))
    assert distinct(values)
    assert values == all_draws(*two_epochs(ThreadDataLoader, make(), **THREADS))


def test_generators_inside_a_step_do_not_replay():
    class OwnGenerator(Transform):
        def __init__(self):
            self.rng = np.random.default_rng()

        def __call__(self, data):
            return {**data, "y": data["y"] + self.rng.random()}

    def run():
        wrapped = Lambdad("x", RandShiftIntensity(1.0, prob=1.0))
        dataset = Dataset(two_sided().data, Compose([wrapped, CopyToDeviced(("x", "y"), "cpu"), OwnGenerator()]))
        return all_draws(*two_epochs(ThreadDataLoader, dataset, **THREADS))

    assert distinct(run())
    assert run() == run()


def test_zipped_chains_stay_in_step():
    images = [torch.zeros(1, 2, 2)] * 6
    zipped = ZipDataset([Dataset(images, RandShiftIntensity(1.0, prob=1.0)) for _ in range(2)])
    arrays = ArrayDataset(images, RandShiftIntensity(1.0, prob=1.0), images, RandShiftIntensity(1.0, prob=1.0))
    for dataset in (zipped, arrays):
        batches = list(ThreadDataLoader(dataset, batch_size=2, **THREADS))
        assert distinct(draws(batches, 0))
        assert draws(batches, 0) == draws(batches, 1)


def test_shuffle_buffer_moves_on_each_epoch():
    loader = ThreadDataLoader(ShuffleBuffer(zeros(16), Compose([CopyToDeviced("x", "cpu"), shift()])), batch_size=4)
    first, second = ids(loader), ids(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(16))


def test_draws_do_not_depend_on_timing_or_on_use_of_the_dataset():
    def jitter(i):
        time.sleep(os.urandom(1)[0] / 1e5)
        return i

    def run(meddle):
        dataset = two_sided(first=[Lambdad("i", jitter)])
        batches = []
        for batch in ThreadDataLoader(dataset, generator=seeded(), **THREADS):
            batches.append(batch)
            if meddle:
                dataset[0]
                dataset.transform.set_random_state(1)
        return all_draws(batches)

    assert run(False) == run(True)


@pytest.mark.parametrize("mode", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_epoch_after_a_break_does_not_depend_on_how_far_the_loader_got(mode):
    def run(pause):
        dataset, generator = two_sided(), seeded()
        sampler = RandomSampler(dataset, replacement=True, num_samples=34, generator=generator)
        with ThreadDataLoader(dataset, batch_size=8, sampler=sampler, generator=generator, **mode) as loader:
            for _ in loader:
                time.sleep(pause)
                break
            epoch = list(loader)
        return ids(epoch), all_draws(epoch)

    assert run(0) == run(0.1)


def test_loader_leaves_the_users_generators_and_objects_alone():
    def states():
        steps = [step for step in dataset.transform.transforms if hasattr(step, "R")]
        generators = [np.random, dataset.transform.R, *(step.R for step in steps)]
        return [repr(g.get_state()) for g in generators], random.getstate(), torch.get_rng_state().tolist()

    dataset = two_sided()
    steps, generator = dataset.transform.transforms, seeded()
    before = states()
    loader = ThreadDataLoader(dataset, generator=generator, **THREADS)
    loader.explain()
    assert torch.equal(generator.get_state(), seeded().get_state())
    list(loader)
    assert states() == before
    assert dataset.transform.transforms is steps


class Indirect(torch.utils.data.Dataset):
    """Reaches its chain through a method or a closure that it stored."""

    def __init__(self, closure):
        self.transform = Compose([shift()])
        self.get = (lambda i: self.augmented(int(i))) if closure else self.augmented

    def augmented(self, i):
        return self.transform(zeros(1)[0])

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.get(i)


@pytest.mark.parametrize("closure", [False, True])
def test_a_chain_that_is_called_indirectly_does_not_replay(closure):
    loader = ThreadDataLoader(Indirect(closure), num_workers=2, generator=seeded())
    first = draws(loader)
    assert distinct(first + draws(loader))
    if not closure:
        assert first == draws(monai.data.DataLoader(Indirect(closure), num_workers=2, generator=seeded()))


def test_a_step_that_is_a_method_of_a_randomizable_dataset_does_not_replay():
    class Jittered(Dataset, Randomizable):
        def __init__(self):
            super().__init__(zeros(4), Compose([self.jitter]))

        def jitter(self, item):
            return {"x": item["x"] + self.R.rand()}

    loader = ThreadDataLoader(Jittered(), num_workers=2)
    assert distinct(draws(loader) + draws(loader))


@pytest.mark.parametrize("stored", [lambda step: step.__call__, lambda step: partial(step.__call__)])
@pytest.mark.parametrize("in_tail", [False, True])
def test_a_stored_method_of_another_transform_draws_anew_each_epoch(stored, in_tail):
    def epochs():
        shift = Lambdad("image", stored(RandShiftIntensity(1.0, prob=1.0).set_random_state(0)))
        copy = CopyToDeviced("image", "cpu")
        dataset = Dataset([{"image": torch.zeros(1, 2, 2)}] * 2, Compose([copy, shift] if in_tail else [shift, copy]))
        loader = ThreadDataLoader(dataset, batch_size=2, generator=torch.Generator().manual_seed(0))
        return [tuple(next(iter(loader))["image"][:, 0, 0, 0].tolist()) for _ in range(3)]

    first = epochs()
    assert len(set(first)) == 3
    assert epochs() == first
