"""The advice follows the timings, whatever they are. No test here reads a real clock."""

from contextlib import nullcontext
from dataclasses import replace

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch

from monai_gpu import CopyToDeviced, check, extend
from monai_gpu.checks import advice
from monai_gpu.checks.trials import OutOfTimeError, make_trial
from monai_gpu.data.datasets.members import members
from tests.checks.test_check import items, said


class Slow(mt.MapTransform):
    def __call__(self, data):
        return data


def steps(*more):
    return [mt.ScaleIntensityd("image"), mt.RandSpatialCropd("image", 6), *more, mt.RandFlipd("image", 1.0)]


def names(trial):
    return [type(step).__name__ for step in trial.steps]


@pytest.fixture
def costs(monkeypatch):
    """Set the seconds for a batch as a function of the trial. Each loader without workers still makes a real one."""
    monkeypatch.setattr(advice, "usable_cores", lambda: 4)
    monkeypatch.setattr(advice, "perf_counter", lambda: 0)

    def use(cost):
        def time_loader(trial, seconds, deadline=None, stock=False):
            with trial.having(num_workers=0).ours(trial.tasks(1)) as loader:
                (batch,) = loader
            return 8.0 if stock else cost(trial), advice._ranks(batch)

        monkeypatch.setattr(advice, "time_loader", time_loader)

    return use


@pytest.mark.parametrize(
    ("is_quick", "text"),
    [
        (lambda trial: trial.workers == 4, "Pass num_workers=4, persistent_workers=True"),
        (
            lambda trial: type(trial.dataset) is md.CacheDataset,
            "Use a CacheDataset that holds every item (about 512 B)",
        ),
        (lambda trial: trial.arguments.get("device_cache"), 'Pass device_cache="100MB"'),
        (lambda trial: names(trial)[1] == "CopyToDeviced", "Put CopyToDeviced(['image']) before RandSpatialCropd (st"),
        (lambda trial: "Slow" not in names(trial), "Replace or speed up Slow (step 2)"),
    ],
    ids=["workers", "cache", "device_cache", "boundary", "step"],
)
def test_names_the_change_that_was_quickest(costs, tmp_path, is_quick, text):
    costs(lambda trial: 1.0 if is_quick(trial) else 4.0)
    report = check(md.PersistentDataset(items(), steps(Slow("image")), tmp_path), device="cpu")
    assert report.advice.startswith(text)
    assert said(report, "advice").endswith("1.0 s a batch, another 4.0x")
    assert report.speedup == 2
    assert not list(tmp_path.iterdir())


def test_a_boundary_in_front_of_a_slow_step_is_taken_out_rather_than_moved(costs):
    costs(lambda trial: 3.0 if names(trial)[2:4] == ["CopyToDeviced", "Slow"] else 1.0)
    report = check(md.Dataset(items(), steps(CopyToDeviced("image"), Slow("image"))), device="cpu")
    assert report.advice == 'Take CopyToDeviced out of the chain, and pass the loader device="cpu"'
    assert "3.0x  Move CopyToDeviced before RandFlipd (step 4)" in said(report, "also")


def test_a_small_gain_or_one_that_does_not_repeat_is_no_advice(costs):
    lucky = iter([1.0])
    costs(lambda trial: next(lucky, 4.0) if trial.workers else 3.7 if trial.arguments.get("device_cache") else 4.0)
    report = check(md.Dataset(items(), steps()))
    assert report.advice is None
    assert "No change" in said(report, "advice")


def test_a_step_that_the_batch_needs_is_not_timed_without(costs):
    costs(lambda trial: 4.0 if "Lambdad" in names(trial) else 1.0)
    report = check(md.Dataset([{"image": "a"}], [mt.Lambdad("image", lambda _: torch.ones(1, 4, 4))]))
    assert "No change" in said(report, "advice")
    assert "speed up Lambdad" not in said(report, "also")


def test_says_what_there_was_no_time_for(costs, monkeypatch):
    timed = []
    costs(lambda trial: timed.append(trial) or (1.0 if trial.workers else 4.0))
    monkeypatch.setattr(advice, "perf_counter", lambda: 8 * len(timed))
    report = check(md.Dataset(items(), steps()), seconds=10)
    assert report.advice.startswith("Pass num_workers=4")
    assert "10 seconds were too few:\nUse a CacheDataset" in said(report, "untimed")


def offered(source, scratch):
    trial = make_trial(source, "cpu", None, None, 2, 0, scratch)
    return dict(advice.changes_to(trial, {"image": [4]}))


def test_a_dataset_that_is_too_large_for_memory_is_offered_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(advice, "free_host_bytes", lambda: 1e6)
    found = offered(md.Dataset(items() * 5000, steps()), tmp_path)
    assert [text for text in found if "cache" in text.lower() or "Dataset" in text] == [
        "Use a PersistentDataset (about 2.56 MB on disk)"
    ]
    with found["Use a PersistentDataset (about 2.56 MB on disk)"].running() as trial:
        trial.fill()
        assert list(trial.dataset.cache_dir.glob("*.pt"))
    assert not list(tmp_path.rglob("*.pt"))


def test_a_cache_is_timed_with_only_the_trials_items_in_it(tmp_path):
    part = md.Dataset(items() * 500, steps())
    found = offered(torch.utils.data.ConcatDataset([part, torch.utils.data.Subset(part, range(1000))]), tmp_path)
    with next(change for text, change in found.items() if "CacheDataset" in text).running() as trial:
        trial.fill()
        assert [sum(item is not None for item in one._cache) for one in members(trial.dataset)] == [2, 2]


class Fusedd(Slow):
    pass


@extend.as_parent
class Mirrord(mt.Flipd):
    pass


extend.lowering(Fusedd)(lambda transform, images: None)


def test_only_a_step_that_runs_on_each_sample_is_said_to(tmp_path):
    found = offered(md.Dataset(items(), steps(Fusedd("image"), Mirrord("image"), Slow("image"))), tmp_path)
    assert [text.split()[4] for text in found if "each sample" in text] == ["Slow"]


def test_no_cache_is_offered_that_would_freeze_a_draw(tmp_path):
    found = offered(md.Dataset(items(), [mt.Lambdad("image", lambda image: image + np.random.rand())]), tmp_path)
    assert found
    assert not [text for text in found if "cache" in text.lower()]


def test_a_cache_is_filled_anew_when_a_change_moves_its_end(tmp_path):
    chain = [CopyToDeviced("image"), mt.ShiftIntensityd("image", 5.0)]
    found = offered(md.CacheDataset(items(), chain, progress=False), tmp_path)
    with next(change for text, change in found.items() if text.startswith("Take")).running() as trial:
        assert torch.equal(trial.dataset[0]["image"], items()[0]["image"] + 5)


class Clocked:
    """A loader whose workers take 7 s to start, and then each deliver a batch every 2 s."""

    def __init__(self, workers):
        self.workers, self.now, self.made = workers, 0.0, 0

    def __iter__(self):
        self.now += 7
        for index in range(len(self.tasks) // 2):
            self.now, self.made = self.now + 2 * (index % self.workers == 0), self.made + 1
            yield torch.ones(2, 1)


@pytest.mark.parametrize(("workers", "length", "seconds"), [(1, 5000, 0), (4, 5000, 300), (4, 8, 300)])
def test_the_time_of_a_long_epoch_is_told_from_a_few_batches(tmp_path, monkeypatch, workers, length, seconds):
    trial = replace(make_trial(md.Dataset(items()), "cpu", None, workers, 2, 0, tmp_path), length=length)
    loader = Clocked(workers)
    monkeypatch.setattr(type(trial), "stock", lambda _, tasks: setattr(loader, "tasks", tasks) or nullcontext(loader))
    monkeypatch.setattr(advice, "perf_counter", lambda: loader.now)
    assert advice.time_loader(trial, seconds, stock=True)[0] == pytest.approx(7 / length + 2 / workers)
    assert loader.now <= seconds + 30
    with pytest.raises(OutOfTimeError):
        advice.time_loader(trial, seconds, loader.now + 10, stock=True)
