"""`ContinuousDataLoader`: what the pool holds, how often it uses a sample, and that it always stops."""

import _thread
import collections
import copy
import itertools
import os
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu import ContinuousDataLoader, CopyToDeviced
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.resident import pool as pooling
from monai_gpu.data.resident.pool import Pool
from tests.data.support import Hooked, draws, ids, running, shift, stored_bytes, until, zeros


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = running()
    yield
    assert running() <= before


def loader_of(source, batch_size=2, minimum=4, maximum=8, steps=6, max_uses=None, **kwargs):
    kwargs = {"device": "cpu", "backend": "torch", "progress": False} | kwargs
    return ContinuousDataLoader(source, batch_size, minimum, maximum, steps, max_uses, **kwargs)


def counting(hook=None):
    numbers = itertools.count()
    return lambda: Hooked(0, hook)[next(numbers)]


def simulate():
    return torch.rand(1, 2, 2), np.random.rand(2)


SOURCES = {
    "list": lambda: zeros(40),
    "dataset": lambda: Hooked(40),
    "function": counting,
    "generator": lambda: (item for item in zeros(40)),
    "iterable_dataset": lambda: md.IterableDataset(zeros(40)),
}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        *((name, {}) for name in SOURCES),
        *((name, {"num_workers": 2}) for name in ("dataset", "generator", "iterable_dataset")),
        *((name, {"num_workers": 2, "use_thread_workers": True}) for name in ("function", "iterable_dataset")),
    ],
    ids=str,
)
def test_with_one_use_no_sample_comes_twice(source, options, device):
    with loader_of(SOURCES[source](), max_uses=1, device=device, **options) as loader:
        seen = ids(loader) + ids(loader)
        assert len(set(seen)) == len(seen) == 2 * 2 * len(loader)
        assert loader.stats.reuse == 1


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_simulate_different_pairs(context, device):
    with loader_of(simulate, max_uses=1, num_workers=2, multiprocessing_context=context, device=device) as loader:
        images, labels = (torch.cat(column) for column in zip(*loader, strict=True))
    assert (images.shape, labels.shape) == ((12, 1, 2, 2), (12, 2))
    assert len(images.unique()) == 48
    assert len(labels.unique()) == 24


def test_every_use_is_augmented_afresh_from_the_same_sample(device):
    chain = mt.Compose([mt.ShiftIntensityd("x", 10), CopyToDeviced("x", device), shift()])
    with loader_of(md.IterableDataset(zeros(4), chain), device=device) as loader:
        values = []
        for batch in itertools.chain(loader, loader):
            values += draws([batch])
            assert batch["x"].device.type == device
            batch["x"].zero_()
        assert len(set(values)) == 24
        assert all(9 < value < 11 for value in values)
        stats = loader.stats
        assert (stats.produced, stats.uses, stats.reuse, stats.most_uses) == (4, 24, 6, 6)
        assert stats.pool_bytes == 4 * stored_bytes(device, 4)
        assert "before the source ended; each was used 6.0 times" in str(stats)


def test_it_starts_at_the_minimum_and_then_never_waits_for_the_source(capsys, device):
    released = threading.Event()
    with loader_of(
        counting(lambda i: i < 5 or released.wait(60)), minimum=5, steps=10, progress=True, device=device
    ) as loader:
        batches = [batch["i"].tolist() for batch in loader]
        released.set()
    assert all(len(set(batch)) == 2 for batch in batches)
    assert collections.Counter(itertools.chain(*batches)) == dict.fromkeys(range(5), 4)
    assert capsys.readouterr().err.count("| 5/5 [") > 0


def test_it_waits_rather_than_exceed_max_uses(device):
    with loader_of(counting(lambda i: time.sleep(0.005)), steps=30, max_uses=3, device=device) as loader:
        assert max(collections.Counter(ids(loader)).values()) == 3 == loader.stats.most_uses


def test_it_refills_between_epochs_and_never_holds_more_than_the_maximum(monkeypatch, device):
    alive, sizes, real = weakref.WeakSet(), [], pooling.Resident

    def noted(*args):
        alive.add(resident := real(*args))
        sizes.append(len(loader._lifetime.closing["pool"]._samples) + 1)
        return resident

    monkeypatch.setattr(pooling, "Resident", noted)
    with loader_of(counting(), maximum=5, device=device) as loader:
        first = ids(loader)
        until(lambda: loader._lifetime.closing["pool"].totals.produced == len(set(first)) + 5)
        assert len(alive) == max(sizes) == 5
        assert not set(first) & set(ids(itertools.islice(loader, 1)))
    assert not alive


def test_the_most_used_sample_is_replaced_first_and_an_unused_one_never():
    pool, rng = Pool(3, 3, None), np.random.default_rng(0)
    for index in range(3):
        pool.add(Item(SimpleNamespace(nbytes=1), index, None), 0, 0)
    assert not pool.wait_for_room(0)
    pool.draw(3, rng, 0)
    (twice,) = pool.draw(1, rng, 0).items
    pool.add(Item(SimpleNamespace(nbytes=1), 3, None), 0, 0)
    assert {member.index for member in pool.draw(3, rng, 0).items} == {0, 1, 2, 3} - {twice.index}


def test_a_map_dataset_is_read_again_and_again_and_follows_set_data(device):
    dataset = md.CacheDataset(zeros(4), progress=False)
    with loader_of(dataset, maximum=4, max_uses=1, shuffle=False, device=device) as loader:
        assert set(ids(loader)) == {0, 1, 2, 3}
        dataset.set_data(zeros(9)[5:])
        assert set(ids(loader)) == {5, 6, 7, 8}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minimum": 9}, "min_data_size=9 is more than max_data_size=8"),
        ({"batch_size": 5}, "batch_size=5 is more than min_data_size=4"),
        ({"steps": 0}, "steps_per_epoch must be"),
        ({"max_uses": 0}, "max_uses must be"),
        ({"maximum": 8.5}, "max_data_size must be"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"timeout": 1}, "set num_workers too"),
        ({"source": zeros(3)}, "has 3 items, but min_data_size is 4"),
        ({"source": md.Dataset(zeros(4), mt.Compose([mt.Compose([CopyToDeviced("x")])]))}, "cannot split"),
        ({"source": 7}, "must be a dataset with a length, an iterable, or a function"),
    ],
)
def test_arguments_that_cannot_work(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loader_of(**({"source": simulate} | arguments))


@pytest.mark.parametrize(("count", "workers"), [(0, 0), (3, 0), (3, 2)])
def test_a_source_that_ends_below_the_minimum(count, workers):
    loader = loader_of(md.IterableDataset(zeros(count)), num_workers=workers)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"ended after {count} samples, but min_data_size is 4"):
            list(loader)


def test_a_source_that_ends_gives_every_use_and_then_an_error(device):
    seen = []
    with pytest.raises(RuntimeError, match="ended after 5 samples, and with max_uses=2"):
        seen.extend(
            i for batch in loader_of(iter(zeros(5)), minimum=5, max_uses=2, device=device) for i in batch["i"].tolist()
        )
    assert sorted(seen) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_keeps_its_type_stops_everything_and_can_be_mended(workers, tmp_path, device):
    def check(i):
        if i == 5 and not (tmp_path / "mended").exists():
            raise FloatingPointError("diverged")

    before = running()
    with loader_of(Hooked(9, check), max_uses=1, shuffle=False, num_workers=workers, device=device) as loader:
        with pytest.raises(FloatingPointError, match=r"diverged\nFailed to load item 5"):
            list(loader)
        assert running() == before
        (tmp_path / "mended").touch()
        assert 5 in ids(loader) + ids(loader)


def test_an_error_between_epochs_reaches_the_next(device):
    released = threading.Event()
    loader = loader_of(counting(lambda i: i < 4 or (released.wait(60) and 1 / 0)), device=device)
    list(loader)
    released.set()
    until(lambda: loader._lifetime.closing["pool"].error)
    with pytest.raises(ZeroDivisionError):
        list(loader)


def test_dead_and_stuck_workers_are_errors():
    with pytest.raises(RuntimeError, match="exited unexpectedly with code 3"):
        list(loader_of(lambda: os._exit(3), num_workers=1))
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader_of(lambda: time.sleep(60), num_workers=1, timeout=0.1))


def test_a_source_that_copies_by_itself_is_refused():
    class Own(Hooked):
        def __getitem__(self, i):
            return CopyToDeviced("x")(super().__getitem__(i))

    with pytest.raises(ValueError, match="calls CopyToDeviced itself"):
        list(loader_of(Own(4)))


def test_a_break_stops_the_source_which_then_goes_on_where_it_was(device):
    before = running()
    with loader_of(iter(zeros(500)), steps=12, max_uses=1, device=device) as loader:
        first = ids(itertools.islice(loader, 1))
        assert running() == before
        assert len(set(first + ids(loader))) == 26


def test_ctrl_c_during_the_warm_up():
    loader = loader_of(lambda: time.sleep(60), num_workers=1)
    epoch = iter(loader)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        next(epoch)


def test_dropping_the_loader_stops_its_workers_and_a_copy_has_none(device):
    before = running()
    loader = loader_of(simulate, num_workers=1, device=device)
    list(loader)
    assert running() > before
    assert copy.copy(loader).stats.produced == 0
    del loader
    assert running() == before


@pytest.mark.slow
def test_a_script_that_never_closes_its_loader_ends():
    script = (
        "import torch, monai_gpu\n"
        "loader = monai_gpu.ContinuousDataLoader(lambda: torch.rand(1, 4, 4), 2, 2, 10**9, 3, num_workers=2,"
        " multiprocessing_context='fork', progress=False)\n"
        "print(len(list(loader)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, encoding="utf-8", timeout=120, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n", "")


def test_other_indices_in_a_subset_empty_the_pool(device):
    subset = torch.utils.data.Subset(zeros(4), [0, 1])
    with loader_of(subset, 2, 2, 2, 3, device=device) as loader:
        assert set(ids(loader)) <= {0, 1}
        subset.indices = [2, 3]
        assert set(ids(loader)) <= {2, 3}


def test_stop_iteration_from_collate_fn_does_not_end_the_epoch_quietly():
    loader = ContinuousDataLoader(zeros(2), 1, 1, 2, 3, collate_fn=lambda samples: next(iter(())), progress=False)
    with loader, pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)


def test_a_generator_function_is_refused():
    def simulate():
        yield from zeros(2)

    with pytest.raises(TypeError, match="generator function"):
        ContinuousDataLoader(simulate, 1, 1, 2, 3)
