"""`stats`, `explain`, profiler ranges and error context."""

import time

import pytest
import torch
from monai.data import CacheDataset, Dataset, IterableDataset
from monai.transforms import Compose, Lambdad, LoadImaged

from monai_gpu import CopyToDeviced, ThreadDataLoader
from monai_gpu.data.stats import LoaderStats
from monai_gpu.utils.errors import add_context
from tests.data.support import KEYS, chain, ids, shift, zeros


def pause(seconds):
    return Lambdad("x", lambda x: time.sleep(seconds) or x)


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_put_time_where_it_was_spent(workers):
    dataset = Dataset(zeros(3), Compose([pause(0.02), CopyToDeviced("x", "meta"), pause(0.01)]))
    loader = ThreadDataLoader(dataset, num_workers=workers)
    assert str(loader.stats) == "no batches yet"
    list(loader)
    for _ in loader:
        time.sleep(0.005)
    stats = loader.stats
    assert stats.batches == 3
    assert stats.workers >= 0.06
    assert stats.device_transforms >= 0.03
    assert stats.copy > 0
    assert 0.03 <= stats.startup < stats.waiting <= stats.elapsed - 0.01
    assert str(stats).startswith("3 batches in")


def test_stats_count_the_python_of_the_loaders_threads_but_not_their_waits():
    def spin(x):
        stop = time.thread_time() + 0.02
        while time.thread_time() < stop:
            pass
        return x

    steps = [Lambdad("x", spin), pause(0.05), CopyToDeviced("x", "cpu")]
    for options, spins in [({}, 2), ({"num_workers": 2, "use_thread_workers": True}, 3), ({"num_workers": 1}, 0)]:
        loader = ThreadDataLoader(Dataset(zeros(3), Compose(steps)), **options)  # the loop makes a first batch itself
        list(loader)
        stats = loader.stats
        assert spins * 0.02 <= stats.interpreter <= stats.workers + stats.device_transforms - 3 * 0.04
        assert stats.interpreter_fraction == stats.interpreter / stats.elapsed


@pytest.mark.parametrize(
    ("seconds", "advice"),
    [
        ({"waiting": 2, "interpreter": 3}, "The training step limits"),
        ({"waiting": 5, "startup": 1, "interpreter": 62, "device_transforms": 62}, "The loader's Python limits"),
        ({"waiting": 40, "startup": 35, "interpreter": 5}, "Starting the epoch limits"),
        ({"waiting": 60, "workers": 390, "device_transforms": 8, "interpreter": 8}, "Reading limits"),
        ({"waiting": 60, "workers": 9, "copy": 70, "device_transforms": 20, "interpreter": 25}, "Copying to the"),
        ({"waiting": 60, "workers": 90, "device_transforms": 95, "interpreter": 95}, "The steps after the copy"),
    ],
)
def test_stats_end_with_what_limits_the_job(seconds, advice):
    assert str(LoaderStats(batches=10, elapsed=100, **seconds)).splitlines()[-1].startswith(advice)


def test_stages_show_in_the_profiler():
    loader = ThreadDataLoader(Dataset(zeros(2), Compose([CopyToDeviced("x", "meta"), shift()])))
    every_thread, stages = None, ["wait"]
    if torch.__version__ >= "2.7":  # earlier releases record only the thread that starts the profiler
        every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        stages += ["read", "copy", "device_transforms"]
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        list(loader)
    names = {event.name for event in profile.events()}
    assert {f"monai_gpu.{stage}" for stage in stages} <= names


def test_explain_says_where_each_step_runs(scans):
    dataset = CacheDataset(scans, chain(LoadImaged(KEYS, ensure_channel_first=True)), progress=False)
    head, tail = ThreadDataLoader(dataset, num_workers=2).explain().split("Then on whole batches")
    assert head.splitlines() == [
        "CacheDataset, per sample, in 2 worker processes",
        "  LoadImaged(image, label)  [cached]",
        "  RandSpatialCropd(image, label)",
    ]
    assert "RandFlipd" in tail
    assert "RandShiftIntensityd" in tail


def test_explain_says_why_there_are_no_workers_or_no_fusion():
    steps = Compose([CopyToDeviced("x", "cpu"), shift()])
    assert "workers are not needed" in ThreadDataLoader(Dataset(zeros(2), steps), num_workers=2).explain()
    assert "cannot be split at CopyToDeviced(x)" in ThreadDataLoader(Dataset(zeros(2), Compose([steps]))).explain()
    assert "Nothing is copied" in ThreadDataLoader(zeros(2)).explain()


def test_explain_takes_nothing_from_a_stream():
    loader = ThreadDataLoader(IterableDataset(iter(zeros(3)), Compose([CopyToDeviced("x", "cpu"), shift()])))
    assert "pass `samples`" in loader.explain()
    assert "RandShiftIntensityd" in loader.explain(zeros(1))
    assert ids(loader) == [0, 1, 2]


@pytest.mark.parametrize(
    "error", [ValueError("bad"), KeyError("bad"), FileNotFoundError(2, "bad", "f"), OSError("bad")]
)
def test_context_joins_the_message(error):
    add_context(error, "in item 3")
    assert "bad" in str(error)
    assert "in item 3" in str(error)
    assert "\\n" not in str(error)


def test_context_leaves_arguments_that_are_data():
    error = LookupError(404, "scan")
    add_context(error, "in item 3")
    assert error.args == (404, "scan")
    assert getattr(error, "__notes__", [str(error.__cause__)]) == ["in item 3"]
