"""A new process gets exactly the batches that the stopped one had left."""

import copy
import itertools
import random
import time

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.utils import set_determinism
from torch.utils.data import ConcatDataset, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler

from monai_gpu import ThreadDataLoader
from tests.data.resuming.support import Counting, Normal, assert_resumes, dataset, resumed, seen, stop, stored
from tests.data.support import Hooked, draws, ids, seeded, shift, zeros

MODES = {
    "no workers": {},
    "processes": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "threads": {"num_workers": 3, "use_thread_workers": True},
}


def loader(data=None, **options):
    options = (
        options if "batch_sampler" in options else {"batch_size": 2, "shuffle": "sampler" not in options} | options
    )
    return ThreadDataLoader(dataset() if data is None else data, **options)


@pytest.mark.parametrize("mode", MODES)
def test_random_steps_on_both_sides(mode):
    def make():
        data = dataset(head=[shift(), Normal()], tail=[mt.OneOf([shift(), Normal()]), mt.RandGaussianNoised("x", 1)])
        return loader(data, generator=seeded(), **MODES[mode])

    assert_resumes(make)


@pytest.mark.parametrize("head", [list, lambda: [shift()]], ids=["fixed head", "random head"])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (3, 2)])
def test_another_number_of_workers(head, before, after):
    assert_resumes(
        lambda: loader(dataset(head=head()), num_workers=before),
        make_again=lambda: loader(dataset(head=head()), num_workers=after),
    )


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 20])
def test_repeats(steps):
    assert_resumes(lambda: loader(repeats=3, generator=seeded()), steps)


def test_device_cache():
    assert_resumes(lambda: loader(device_cache="1MB", num_workers=1, generator=seeded()))


def test_other_datasets_and_tails(scans):
    assert_resumes(lambda: loader(zeros(14), device_transform=[shift(), Counting()], generator=seeded()))
    assert_resumes(lambda: loader(ConcatDataset([dataset(7, [shift()]), dataset(7)]), generator=seeded()))
    assert_resumes(lambda: loader(md.Dataset(zeros(14), mt.Compose([shift()])), num_workers=2, generator=seeded()))
    assert_resumes(lambda: loader(dataset(tail=[mt.MixUpd("x", 2), shift(), mt.MixUpd("x", 2)]), generator=seeded()))

    def images():
        chain = mt.Compose([mt.EnsureChannelFirst(), mt.RandShiftIntensity(1.0, prob=1.0)])
        data = md.ImageDataset([one["image"] for one in scans] * 2, labels=range(8), transform=chain)
        return loader(data, collate_fn=lambda items: dict(zip("xi", md.list_data_collate(items), strict=True)))

    assert_resumes(images, steps=2)


class GlobalNoise(Hooked):
    def __getitem__(self, i):
        return {"i": i, "x": torch.rand(1, 1) + np.random.normal() + random.random()}


def test_global_generators_in_worker_processes():
    assert_resumes(lambda: loader(GlobalNoise(14), num_workers=2))


@pytest.mark.parametrize("mode", ["no workers", "processes", "persistent"])
def test_counters(mode):
    make = lambda: loader(dataset(head=[Counting()], tail=[Counting()]), **MODES[mode])  # noqa: E731
    assert_resumes(make)


def test_finished_items_are_not_read_again():
    state, rest, _ = stop(lambda: loader(Hooked(14), device_transform=shift()), 4)
    read = []
    assert seen(resumed(lambda: loader(Hooked(14, read.append), device_transform=shift()), state)) == rest
    assert read == [i for batch, _ in rest for i in batch]


def test_a_resumed_run_is_resumed_again():
    make = lambda: loader(dataset(head=[shift()]), num_workers=3, use_thread_workers=True, generator=seeded())  # noqa: E731
    state, rest, following = stop(make, 2)
    assert resumed(make, state).state_dict() == state
    for step in rest[:-1]:
        second = resumed(make, state)
        assert seen([next(iter(second))]) == [step]
        state = stored(second.state_dict())
    last = resumed(make, state)
    assert (seen(last), seen(last)) == (rest[-1:], following)


def test_the_loader_that_gave_a_state_takes_it_back():
    one = loader(dataset(tail=[shift(), Counting()]), generator=seeded())
    epoch = iter(one)
    next(epoch)
    state, rest = one.state_dict(), seen(epoch) + seen(one)
    one.load_state_dict(state)
    assert seen(one) + seen(one) == rest


def test_a_glance_at_another_batch_does_not_take_over_the_state():
    one = loader()
    epoch = iter(one)
    next(epoch), next(iter(one)), next(epoch)
    state, rest = one.state_dict(), seen(epoch)
    assert seen(resumed(loader, state)) == rest


def test_out_of_order_batches_are_neither_lost_nor_repeated():
    def make():
        slow = Hooked(12, lambda i: time.sleep(0.3 * (i in (0, 6))))
        return ThreadDataLoader(slow, num_workers=2, use_thread_workers=True, in_order=False)

    got, one = [], make()
    for _ in range(3):
        got += ids(itertools.islice(one, 3))
        one = resumed(make, stored(one.state_dict()))
    assert got != sorted(got)
    assert sorted(got + ids(one)) == list(range(12))


class InPlace:
    """Shuffles its own list, so that each epoch's order builds on the last."""

    def __init__(self, shuffle):
        self.batches, self.shuffle = [[i, i + 7] for i in range(7)], shuffle

    def __iter__(self):
        self.shuffle(self.batches)
        return iter(self.batches)


class Endless:
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def __iter__(self):
        while True:
            yield int(self.rng.integers(14))


class OneByOne:
    def __iter__(self):
        return (random.randrange(14) for _ in range(60))


SAMPLERS = {
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(1, 15), 20)},
    "own generator": lambda: {"sampler": RandomSampler(range(14), True, 80, seeded(1)), "generator": seeded(2)},
    "random.shuffle": lambda: {"batch_sampler": InPlace(random.shuffle)},
    "numpy.random.shuffle": lambda: {"batch_sampler": InPlace(np.random.shuffle)},
    "draws as it goes": lambda: {"sampler": OneByOne()},
    "unbatched": lambda: {"batch_size": None, "collate_fn": lambda item: md.list_data_collate([item])},
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers(name, recwarn):
    assert_resumes(lambda: loader(**SAMPLERS[name]()), epochs=2)
    assert not recwarn.list


def test_a_sampler_without_end():
    one = loader(sampler=Endless())
    epoch = iter(one)
    list(itertools.islice(epoch, 5))
    two = resumed(lambda: loader(sampler=Endless()), stored(one.state_dict()))
    assert seen(itertools.islice(two, 30)) == seen(itertools.islice(epoch, 30))


def test_a_sampler_that_cannot_repeat_itself_is_reported():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(14))

    make = lambda: loader(sampler=Unseeded())  # noqa: E731
    with pytest.warns(UserWarning, match="does not repeat the order"):
        list(resumed(make, stop(make, 2)[0]))


def on_rank(rank, monkeypatch, epoch=0):
    monkeypatch.setenv("RANK", str(rank))
    sampler = DistributedSampler(range(28), 2, rank)
    sampler.set_epoch(epoch)
    return loader(dataset(28, [shift()]), sampler=sampler)


@pytest.mark.parametrize("owner", [0, 1], ids=["rank 0's state", "its own state"])
def test_ranks(owner, monkeypatch):
    state = stop(lambda: on_rank(owner, monkeypatch, epoch=3), 2)[0]
    rest = stop(lambda: on_rank(1, monkeypatch, epoch=3), 2)[1]
    assert seen(resumed(lambda: on_rank(1, monkeypatch), state)) == rest


def test_set_epoch_to_a_later_epoch_starts_that(monkeypatch):
    one = resumed(lambda: on_rank(0, monkeypatch), stop(lambda: on_rank(0, monkeypatch, epoch=3), 2)[0])
    one.sampler.set_epoch(4)
    assert ids(one) == list(on_rank(0, monkeypatch, epoch=4).sampler)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [md.IterableDataset, lambda *a: md.ShuffleBuffer(*a, buffer_size=4)])
def test_an_iterable_dataset_is_read_again_from_its_start(kind, workers):
    assert_resumes(lambda: loader(dataset(head=[shift()], kind=kind), shuffle=False, num_workers=workers))


@pytest.mark.parametrize("kind", [md.Dataset, md.IterableDataset])
@pytest.mark.parametrize("steps", [7, 8], ids=["counted", "run out"])
def test_after_the_last_batch_the_rest_is_empty_unless_the_loop_saw_the_end(kind, steps):
    make = lambda: loader(dataset(tail=[shift(), Counting()], kind=kind), shuffle=False, generator=seeded())  # noqa: E731
    state, _, following = stop(make, steps)
    one = resumed(make, state)
    assert steps == 8 or not list(one)
    assert seen(one) == following


class OwnGenerator(Hooked):
    def __init__(self):
        self.n, self.rng = 14, np.random.default_rng(0)

    def __getitem__(self, i):
        return {"i": i, "x": torch.full((1, 1), self.rng.random())}


class PlainCounter:
    calls = 0
    __call__ = Counting.__call__


@pytest.mark.parametrize("steps", [3, 8])
@pytest.mark.parametrize(
    "data",
    [
        OwnGenerator,
        lambda: dataset(head=[PlainCounter()], tail=[PlainCounter()]),
        lambda: md.IterableDataset(md.ShuffleBuffer(zeros(14), buffer_size=8), dataset().transform),
    ],
    ids=["dataset's generator", "plain objects", "inner shuffle"],
)
def test_state_in_other_objects_of_the_users(data, steps):
    make = lambda: loader(data(), shuffle=False, generator=seeded())  # noqa: E731
    state, rest, following = stop(make, steps, epochs=1)
    one = resumed(make, state)
    assert (seen(one) if rest else [], seen(one)) == (rest, following)


def test_persistent_workers_of_an_iterable_dataset_go_on_with_what_it_remembers():
    data = lambda: md.ShuffleBuffer(zeros(14), dataset().transform)  # noqa: E731
    assert_resumes(lambda: loader(data(), shuffle=False, num_workers=2, persistent_workers=True, generator=seeded()))


def test_no_replay_for_a_rank_with_its_own_seed_or_a_loader_that_is_built_for_each_epoch(monkeypatch):
    def run(rank):
        set_determinism(rank)
        return [(draws(one := on_rank(rank, monkeypatch)), one.state_dict()) for _ in range(3)]

    state = run(0)[-1][1]
    for rank in (0, 1):
        old = [values for values, _ in run(rank)]
        one = resumed(lambda: on_rank(rank, monkeypatch), state, seed=rank)  # noqa: B023
        assert not any(draws(one) in old for _ in range(3))


def test_a_script_that_seeds_each_epoch_gets_the_unbroken_run():
    set_determinism(0)
    list(other := loader())
    state = stored(other.state_dict())
    torch.manual_seed(1)
    want, one = seen(other), resumed(loader, state, seed=0)
    torch.manual_seed(1)
    assert seen(one) == want


def test_a_sampler_that_draws_as_it_goes_replays_nothing():
    make = lambda: loader(sampler=OneByOne())  # noqa: E731
    set_determinism(0)
    first = ids(one := make())
    assert str(first[:12])[1:-1] not in str(ids(resumed(make, one.state_dict(), seed=0)))


def test_a_sampler_that_was_built_for_other_items_keeps_them():
    other = InPlace(random.shuffle)
    other.batches = [[0, 1]]
    state = stop(lambda: loader(batch_sampler=InPlace(random.shuffle)), 8)[0]
    assert ids(resumed(lambda: loader(batch_sampler=other), state)) == [0, 1]


@pytest.mark.parametrize("sampler", [dict, SAMPLERS["numpy.random.shuffle"]])
@pytest.mark.parametrize("steps", [3, 7])
def test_a_script_that_is_restarted_with_its_seed_replays_no_epoch(sampler, steps):
    def make():
        return loader(**sampler())

    set_determinism(0)
    one = make()
    epochs = [seen(one), seen(one)]
    for _ in range(2):
        list(itertools.islice(one, steps))
        one = resumed(make, stored(one.state_dict()), seed=0)
        epochs += [seen(one) for _ in range(3)]
    whole = [list(zip(*epoch, strict=True)) for epoch in epochs if len(epoch) == 7]
    assert len({str(order) for order, _ in whole}) == len({str(values) for _, values in whole}) == len(whole) >= 6


def test_restored_global_generators_give_the_unbroken_run_and_are_left_alone():
    one = loader()
    epoch = iter(one)
    next(epoch)
    state, saved = one.state_dict(), torch.get_rng_state()
    want = seen(epoch), torch.rand(()), seen(one)
    two = resumed(loader, state)
    torch.set_rng_state(saved)
    assert (seen(two), torch.rand(()), seen(two)) == want


def named(order):
    return md.Dataset(
        [{**item, "file": f"/scans/{order[item['i']]}/ct.nii"} for item in zeros(14)], dataset().transform
    )


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: loader(dataset(12)), "number of items 14, and this loader has 12"),
        (lambda: loader(named(range(14)), batch_size=3), "batch_size 2, and this loader has 3"),
        (lambda: loader(named(range(14)), repeats=2), "repeats 1"),
        (lambda: loader(named(range(14)), shuffle=False), "RandomSampler.*SequentialSampler"),
        (lambda: loader(named(range(14)), generator=seeded()), "generator"),
        (lambda: loader(dataset(tail=[shift(), shift()])), "random steps"),
        (lambda: loader(named(range(14)[::-1])), "other items or files"),
        (lambda: loader(Subset(named(range(14)), range(14)[::-1])), "other items"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_unless_its_epoch_is_over(other, reason):
    make, one = lambda: loader(named(range(14))), other()
    with pytest.raises(ValueError, match=reason):
        one.load_state_dict(stop(make, 3)[0])
    assert len(list(one)) == len(one)
    one.load_state_dict(stop(make, 7)[0])
    assert len(list(one)) == len(one)


def test_what_is_no_state_is_refused():
    state, one = stop(loader, 3)[0], loader()
    damaged = copy.deepcopy(state)
    del damaged["epoch"]["batches"]
    cases = [(None, "not made by"), ({"_num_yielded": 3}, "not made by"), (state | {"version": 3}, "version 3")]
    for bad, reason in [*cases, (damaged, "damaged.*batches")]:
        with pytest.raises(ValueError, match=reason):
            one.load_state_dict(bad)
    one.load_state_dict({})
    assert len(list(one)) == 7
