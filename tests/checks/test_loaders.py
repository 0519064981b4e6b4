"""`check` on datasets and loaders: the verdict, and that it leaves them as they were."""

import contextlib
import copy
import pickle
import random
from functools import partial

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from torch.utils import data as td

import monai_gpu
from monai_gpu import CopyToDeviced, check, extend
from monai_gpu.backends import torch_backend
from monai_gpu.checks import advice, trials
from monai_gpu.checks.compare import Report, moving_ties
from monai_gpu.checks.parity import report_parity
from monai_gpu.checks.quirks import run_under
from monai_gpu.checks.trials import make_trial
from monai_gpu.utils.errors import InputError
from tests.checks.test_check import CONSTANT, add_call_count, items, said
from tests.data.simulated_cuda import simulated_gpu
from tests.unfused import Unfused

FOUR = [(8, 8)] * 4


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(advice, "time_loader", lambda *args, **kwargs: (1.0, {}))


def chain(*more):
    return mt.Compose([mt.ScaleIntensityd("image"), mt.RandSpatialCropd("image", 6), *more, mt.RandFlipd("image", 1.0)])


def dataset(*more):
    return md.Dataset(items(*FOUR), chain(*more))


def images():
    return [item["image"] for item in items(*FOUR)]


class Own(td.Dataset):
    """It keeps state, draws, and lets its chain write to its arrays."""

    def __init__(self):
        self.images, self.seen, self.reads, self.rng = images(), {}, 0, random.Random(0)
        self.transform = mt.Compose([mt.Lambda(Unfused(lambda image: image.add_(1))), mt.RandFlip(0.5)])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.seen[index], self.reads = True, self.reads + 1
        return self.transform(self.images[index]), self.rng.random()


class Drawn(md.Dataset, mt.Randomizable):
    """Like `DecathlonDataset`, whose chain MONAI never seeds."""


def move_ties_a_little(step, worker):
    run_under(step, moving_ties((0.1, 0.1)))
    if worker is not None:
        md.worker_init_fn(worker)


def add_global_draw(image):
    return image + np.random.rand()


def as_list(batch):
    return [item["image"] for item in batch]


SOURCES = {
    "dataset": dataset,
    "monai": lambda: md.DataLoader(dataset(), batch_size=3, shuffle=True, drop_last=True),
    "torch": lambda: td.DataLoader(dataset(), 2, sampler=td.WeightedRandomSampler([1, 2, 3, 4], 4)),
    "threads": lambda: md.ThreadDataLoader(dataset(), batch_size=2, num_workers=2, use_thread_workers=True),
    "ours": lambda: monai_gpu.DataLoader(dataset(), device="cpu", device_cache="1MB", track_meta=False),
    "boundary": lambda: monai_gpu.ThreadDataLoader(dataset(CopyToDeviced("image")), batch_size=2, repeats=2),
    "device_transform": lambda: monai_gpu.DataLoader(dataset(), device_transform=mt.RandShiftIntensityd("image", 1, 1)),
    "pairs": lambda: monai_gpu.DataLoader([(one, 1) for one in images()], device_transform=[mt.RandFlip(0.5)]),
    "batch_sampler": lambda: md.DataLoader(dataset(), batch_sampler=[[0, 3], [1]], collate_fn=as_list),
    "unbatched": lambda: td.DataLoader(dataset(), None),
    "subset": lambda: td.Subset(md.CacheDataset(items(*FOUR), chain(), 2, progress=False), [3, 0]),
    "arrays": lambda: md.ArrayDataset(images(), mt.RandFlip(0.5), images(), mt.RandFlip(0.5)),
    "stream": lambda: md.IterableDataset(items(*FOUR), chain()),
    "patches": lambda: md.PatchDataset(dataset(), mt.RandSpatialCropSamplesd("image", 4, 2), 2),
    "lazy": lambda: md.Dataset(items((8, 8, 8)), monai_gpu.Compose(chain(mt.RandZoomd("image")).transforms, lazy=True)),
    "mixing": lambda: dataset(monai_gpu.RandCutMixd("image", label_keys=())),
    "own": Own,
}


@pytest.mark.parametrize("name", SOURCES)
def test_passes_on_any_dataset_or_loader(name):
    report = check(SOURCES[name](), batches=2, seconds=0)
    assert report, report
    assert said(report, "batches") == "equal to MONAI's"
    assert report.speedup > 0
    assert "seeds this dataset" not in said(report, "note")


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("more", [(), (CopyToDeviced("image"),)])
def test_compares_with_the_users_workers(more):
    steps = mt.Compose([*more, *chain().transforms])
    report = check(md.DataLoader(md.Dataset(items(*FOUR), steps), num_workers=2), batches=2, seconds=0)
    assert report, report
    assert "num_workers=2" in said(report, "data")
    assert not said(report, "note")


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(("batch_size", "is_cut"), [(1, False), (16, True)])
def test_checks_the_loader_as_it_would_run(batch_size, is_cut):
    loader = monai_gpu.DataLoader(md.Dataset(items() * 10, chain()), batch_size=batch_size, device="cpu")
    assert bool(loader.boundaries()) == is_cut
    assert check(loader, seconds=0).plan == loader.explain()


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("more", [(), (CopyToDeviced("image"),)])
def test_the_draws_of_another_number_of_workers_are_a_difference(more, monkeypatch):
    ours = trials.Trial.ours
    monkeypatch.setattr(
        trials.Trial, "ours", lambda trial, tasks: ours(trial.having(num_workers=min(trial.workers, 1)), tasks)
    )
    assert not check(md.DataLoader(dataset(*more), num_workers=2), batches=2, seconds=0)


@pytest.mark.usefixtures("untimed")
def test_a_global_generator_after_the_boundary_is_compared_without_workers():
    steps = [mt.Lambdad("image", add_global_draw), CopyToDeviced("image"), mt.Lambdad("image", add_global_draw)]
    report = check(md.Dataset(items(), steps), num_workers=1, batch_size=1, batches=1, seconds=0)
    assert report, report
    assert "Compared without workers" in said(report, "note")


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("workers", [0, 1])
def test_voxels_at_ties_may_differ_also_after_a_resampling_and_a_label_crop(workers, monkeypatch, tmp_path):
    """Our side is MONAI's with the rotation's ties moved, as real ones are too rare in a small image."""
    label = md.MetaTensor(torch.rand(1, 100, 100, generator=torch.Generator().manual_seed(0)).round())
    steps = [
        mt.Spacingd("label", (0.5, 0.5), mode="nearest"),
        mt.RandCropByPosNegLabeld("label", "label", (150, 150)),
        mt.RandRotated("label", 0.5, prob=1, mode="nearest"),
    ]

    def ours(trial, tasks):
        start = partial(move_ties_a_little, trial.steps[-1])
        trial = trial.having(worker_init_fn=start) if workers else start(None) or trial
        return trial.stock(tasks)

    trial = make_trial(md.Dataset([{"label": label}], steps), "cpu", 1, workers, 1, 0, tmp_path)
    monkeypatch.setattr(trials.Trial, "ours", ours)
    report_parity(report := Report(), trial)
    assert report, report
    assert "other side of a tie" in said(report, "values")


@pytest.mark.usefixtures("untimed", "forked")
@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (lambda: td.ConcatDataset([dataset(), dataset()]), 0),
        (lambda: md.ShuffleBuffer(items(*FOUR), chain(), buffer_size=2), 1),
        (lambda: md.SmartCacheDataset(items(*FOUR), chain(), cache_num=3, progress=False), 1),
        (lambda: Drawn(items(*FOUR), chain(mt.RandShiftIntensityd("image", 1, prob=1))), 2),
    ],
    ids=["concat", "shuffle", "smart", "decathlon"],
)
def test_says_where_monai_would_repeat_its_draws(make, workers):
    report = check(make(), num_workers=workers, seconds=0)
    assert report, report
    assert "Both loaders were given the same seeds" in said(report, "note")


@pytest.mark.usefixtures("untimed")
def test_leaves_out_noise_and_takes_out_quirks():
    steps = [mt.RandGaussianNoised("image", 1.0), mt.NormalizeIntensityd("image")]
    report = check(md.Dataset(CONSTANT, steps), seconds=0)
    assert report, report
    assert "RandGaussianNoised is left out" in said(report, "note")
    assert "constant image" in said(report, "quirk")


@extend.as_parent
class ShiftTwiced(mt.ShiftIntensityd):
    def __call__(self, data):
        return super().__call__(super().__call__(data))


@pytest.mark.parametrize("as_dataset", [True, False])
def test_names_a_wrong_declaration_before_sizes_are_equal(as_dataset, caplog):
    steps = [CopyToDeviced("image", "cpu"), ShiftTwiced("image", 5), mt.RandSpatialCropd("image", 6)]
    data = items((8, 8), (9, 7), (7, 9), (8, 9))
    report = check(md.Dataset(data, steps)) if as_dataset else check(steps, data)
    assert not report
    assert "step 1, ShiftTwiced. What `extend` was told" in said(report, "cause")
    assert "dev_collate" not in [record.name for record in caplog.records]


@pytest.mark.parametrize(("prob", "topic"), [(1.0, "values"), (1e-9, "prob=1")])
def test_names_the_step_at_which_the_loaders_part(prob, topic):
    report = check(dataset(mt.RandLambdad("image", add_call_count(), prob=prob)))
    assert [line.topic for line in report.lines if line.passed is False] == [topic, "batches"]
    assert "step 2, RandLambdad" in said(report, "cause")
    assert (report.speedup, report.advice) == (None, None)


def test_a_missing_batch_fails(monkeypatch):
    iterate = monai_gpu.DataLoader.__iter__
    monkeypatch.setattr(monai_gpu.DataLoader, "__iter__", lambda loader: iter(list(iterate(loader))[:-1]))
    assert not check(dataset())


def test_a_crash_of_our_loader_is_a_failure(monkeypatch):
    monkeypatch.setattr(monai_gpu.DataLoader, "__iter__", lambda loader: 1 / 0)
    assert "monai_gpu fails where stock MONAI does not: division by zero" in said(check(dataset()), "values")


@pytest.mark.parametrize("budget", [2**20, 0])
def test_leaves_a_dataset_with_state_as_it_was(budget, monkeypatch, request):
    if not budget:
        request.getfixturevalue("untimed")
    monkeypatch.setattr(trials, "_MOST_COPIED", budget)
    own = Own()
    loader = td.DataLoader(own, 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    flip = own.transform.transforms[1]

    def states():
        generators = loader.generator.get_state().tolist(), torch.get_rng_state().tolist(), own.rng.getstate()
        return generators, random.getstate(), np.random.get_state()[1].tolist(), copy.deepcopy(flip.R).rand()

    before = states()
    report = check(loader, batches=2, seconds=0)
    assert report, report
    assert ("too large to copy" in said(report, "note")) == (not budget)
    assert (states(), own.seen, own.reads, flip.prob) == (before, {}, 0, 0.5)
    assert all(map(torch.equal, own.images, images()))


class Augment:
    """No transform itself, but it holds one."""

    def __init__(self):
        self.flip = mt.RandFlipd("image", 0.5).set_random_state(1)

    def __call__(self, item):
        return self.flip(item)


def test_leaves_transforms_that_other_objects_and_functions_hold_as_they_were():
    own, shift = Own(), mt.RandShiftIntensity(1.0, prob=1.0).set_random_state(1)
    own.augment = Augment()
    own.transform = mt.Compose([mt.Lambda(lambda image: 2 * shift(image))])
    assert check(own, seconds=0)
    assert own.augment.flip.R.rand() == shift.R.rand() == np.random.RandomState(1).rand()


def test_leaves_caches_in_memory_as_they_were():
    steps = chain(mt.Lambdad("image", Unfused(lambda image: image.add_(1))))
    shared = md.CacheDataset(items(), steps, progress=False, copy_cache=False)
    lazy = md.CacheDataset(items(), steps, runtime_cache=True)
    before = copy.deepcopy(shared._cache)
    assert check(shared, seconds=0)
    assert check(lazy, seconds=0)
    assert all(torch.equal(one["image"], other["image"]) for one, other in zip(shared._cache, before, strict=True))
    assert lazy._cache == [None, None]


@pytest.mark.parametrize("nested", [False, True])
def test_reads_a_cache_on_disk_and_leaves_it_as_it_was(tmp_path, nested):
    computed = []
    steps = [mt.Lambdad("image", lambda number: computed.append(number) or torch.ones(1, 4, 4)), mt.RandFlipd("image")]
    cached = md.PersistentDataset([{"image": number} for number in range(4)], steps, tmp_path)
    cached[0]
    (damaged := next(tmp_path.iterdir())).write_bytes(pickle.dumps(1, 2))  # MONAI would delete it
    cached[1]
    before, computed[:] = {file: file.read_bytes() for file in tmp_path.iterdir()}, []
    assert check(md.Dataset(cached) if nested else cached, seconds=0)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert damaged in before
    assert set(computed) == {0, 2, 3}


def test_reads_a_few_items_from_all_over_a_large_dataset():
    read = set()
    load = mt.Lambdad("image", lambda index: read.add(index) or torch.ones(1, 4, 4))
    report = check(md.Dataset([{"image": index} for index in range(4000)], [load]), seconds=0)
    assert "4 of 2,000 batches" in said(report, "data")
    assert read == {0, 1, 1000, 1001, 2000, 2001, 3000, 3001}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (md.Dataset([]), "no batch to check"),
        (md.IterableDataset([]), "no batch to check"),
        (md.IterableDataset(iter(items())), "would use up"),
        (md.Dataset(items((8, 8), (9, 7))), "item 0, item 1: stock MONAI cannot make a batch .* batch size 1"),
        (td.DataLoader(md.Dataset(items((8, 8), (9, 7))), 2, num_workers=1), r"these \(RuntimeError: .* batch size 1"),
        (md.Dataset([{"image": "absent.png"}], mt.LoadImaged("image")), "absent.png: step 0, LoadImaged, fails"),
    ],
)
def test_what_monai_cannot_load_is_an_error(source, message):
    with pytest.raises(InputError, match=message):
        check(source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"data": items()}, "leave `data` out"), ({"num_workers": -1}, "at least 0"), ({"seconds": -1}, "at least 0")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        check(dataset(), **arguments)


def test_on_a_simulated_gpu_monais_side_stays_on_the_host(monkeypatch):
    places = set()
    watch = mt.Lambdad("image", lambda image: places.add(image.device.type) or image)
    monkeypatch.setattr("monai_gpu.backends.choose", lambda name, device: "torch")
    monkeypatch.setattr("monai_gpu.backends.provider", lambda name: lambda device: torch_backend)
    monkeypatch.setattr(torch.random, "fork_rng", lambda gpus: contextlib.nullcontext())
    monkeypatch.setattr(advice, "synchronize", lambda device: None)
    with simulated_gpu():
        report = check(dataset(CopyToDeviced("image", "cuda"), watch), batches=1, seconds=0)
    assert report, report
    assert "device=cuda:0" in said(report, "data")
    assert places == {"cpu", "cuda"}
