"""Corners in which the loader does as torch's and MONAI's do."""

import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

import monai_gpu
from monai_gpu import ContinuousDataLoader, CopyToDeviced, ThreadDataLoader
from tests.data.resuming.support import Counting, dataset, seen
from tests.data.support import Hooked, assert_same, draws, ids, seeded, shift, stock_epoch, zeros

THREADS = {"num_workers": 2, "use_thread_workers": True}


def present(items):
    items = [item for item in items if item is not None]
    return md.list_data_collate(items) if items else None


def with_gaps(sample):
    return None if sample["i"] in (1, 3, 4, 5) else sample


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"device_cache": "1MB"}], ids=str)
def test_none_items_pass_the_tail_by(options):
    stock = md.Dataset([item for item in zeros(8) if with_gaps(item)], mt.Compose([shift()]))
    loader = ThreadDataLoader(dataset(8, [with_gaps]), batch_size=3, collate_fn=present, generator=seeded(), **options)
    first, nothing, last = loader
    assert nothing is None
    assert_same([first, last], stock_epoch(stock, batch_size=2, num_workers=1))
    assert ids(filter(None, loader)) == [0, 2, 6, 7]
    with pytest.raises(TypeError, match=r"None for item 1\. Pass a collate_fn"):
        list(ThreadDataLoader(dataset(8, [with_gaps]), batch_size=3, **options))


def test_none_items_stay_out_of_a_pool():
    with ContinuousDataLoader(dataset(8, [with_gaps]), 4, 4, 4, 3, shuffle=False, progress=False) as loader:
        assert [len(batch["i"]) for batch in loader] == [4] * 3


def test_limits_hold_before_the_boundary_too():
    with pytest.raises(ValueError, match=r"RandSpatialCropSamplesd\(x\) has num_samples"):
        ThreadDataLoader(dataset(head=[mt.RandSpatialCropSamplesd("x", 2, 10**7)]))


class Subject(dict):
    """As in TorchIO: its items are attributes too, and copying constructs it anew, which a batch does not bear."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)

    def __copy__(self):
        raise TypeError("not a single subject")


def test_subclasses_of_dict_reach_the_device():
    loader = ThreadDataLoader(zeros(2), device="meta", collate_fn=lambda items: Subject(scan=Subject(**present(items))))
    batch = next(iter(loader))
    assert type(batch["scan"]) is Subject
    assert batch["scan"]["x"].is_meta
    assert batch.scan.x is batch["scan"]["x"]


def test_torchio_subjects_reach_the_device():
    tio = pytest.importorskip("torchio")
    data = tio.SubjectsDataset([tio.Subject(scan=tio.ScalarImage(tensor=torch.rand(1, 3, 3, 3))) for _ in range(2)])
    voxels = next(iter(ThreadDataLoader(data, batch_size=2, device="meta")))["scan"][tio.DATA]
    assert (voxels.is_meta, voxels.shape) == (True, (2, 1, 3, 3, 3))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"device": "meta"}], ids=str)
def test_track_meta_false_without_a_tail(options):
    data = md.Dataset(zeros(2), mt.EnsureTyped("x"))
    assert type(next(iter(ThreadDataLoader(data, batch_size=2, track_meta=False, **options)))["x"]) is torch.Tensor


class Bulk(Hooked):
    def __getitem__(self, i):
        return {"by": "__getitem__", "x": np.full(2, i)}

    def __getitems__(self, indices):
        return [{"by": "__getitems__", "x": np.full(2, i)} for i in indices]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [None, 2])
def test_items_are_read_and_converted_as_by_torch(size, workers):
    got = list(ThreadDataLoader(Bulk(4), batch_size=size, num_workers=workers))
    assert_same(got, list(DataLoader(Bulk(4), batch_size=size)))


def test_worker_info_in_threads_and_only_there():
    found = []

    def note(_):
        info = get_worker_info()
        found.append((info.id, info.num_workers, len(info.dataset), info.seed - info.id))

    for batch in ThreadDataLoader(Hooked(4, note), worker_init_fn=note, **THREADS):
        assert get_worker_info() is None
        assert not batch["x"].is_shared()
    seed = found[0][3]
    assert sorted(found) == [(0, 2, 4, seed)] * 3 + [(1, 2, 4, seed)] * 3


@pytest.mark.parametrize("side", ["head", "tail", "no boundary"])
def test_datasets_that_share_a_step_draw_from_it_in_turn(side):
    def make():
        shared, copy = shift(), CopyToDeviced("x", "cpu")
        steps = {"head": [shared, copy], "tail": [copy, shared], "no boundary": [shared]}[side]
        return ConcatDataset([md.Dataset(zeros(4), mt.Compose([*steps, *more])) for more in ([], [shift()], [])])

    options = {"batch_size": 4, "shuffle": True}
    got = list(ThreadDataLoader(make(), generator=seeded(), **options))
    assert_same(got, stock_epoch(make(), num_workers=1, **options))


class Holder:
    """No transform, but it holds one."""

    def __init__(self, step):
        self.step, self.calls = step, 0

    __call__ = Counting.__call__


@pytest.mark.parametrize("side", ["head", "tail"])
@pytest.mark.parametrize("make", [lambda step: Counting(), Holder], ids=["transform", "object"])
def test_a_counter_counts_the_batches_that_the_loop_got(side, make):
    flip = mt.RandFlipd("x")
    counter = make(flip)
    loader = monai_gpu.DataLoader(dataset(8, **{"tail": [], side: [flip, counter]}), batch_size=2)
    assert draws(loader) + draws(itertools.islice(loader, 1)) + draws(loader) == list(range(18))
    assert counter.calls == 18
    next(epoch := iter(loader))
    counter.calls = 100
    assert draws(epoch) == list(range(100, 106))


def test_a_counter_in_the_continuous_loader():
    with ContinuousDataLoader(zeros(4), 2, 4, 4, 2, device_transform=Counting(), progress=False) as loader:
        assert draws(loader) + draws(loader) == list(range(8))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, THREADS], ids=str)
def test_sys_exit_in_a_dataset_is_an_error(options):
    epoch = iter(ThreadDataLoader(Hooked(4, lambda i: i == 1 and sys.exit()), **options))
    assert seen([next(epoch)]) == [([0], [0.0])]
    with pytest.raises(RuntimeError, match=r"called sys\.exit\(None\)"):
        next(epoch)


@pytest.mark.slow
@pytest.mark.parametrize("item", ["time.sleep(600)", "[torch.rand(99, 99).sin() is None for _ in range(10**9)]"])
@pytest.mark.parametrize("step", ["pass", "time.sleep(600)"], ids=["while waiting", "in the step"])
def test_ctrl_c_gives_up_on_a_slow_item(item, step):
    script = f"""
import threading, time, torch
from monai_gpu import ThreadDataLoader
from tests.data.support import Hooked
join = threading.Thread.join
threading.Thread.join = lambda self, seconds=None: print(seconds, flush=True) or join(self, seconds)
for batch in ThreadDataLoader(Hooked(4, lambda i: i and (print(flush=True) or {item}))):
    {step}
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2], **pipes) as process:
        process.stdout.readline()
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        patience, errors = process.communicate()
    assert (process.returncode, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    assert 0 < sum(map(float, patience.split())) <= 2
