"""Code that builds another loader from ours gives right batches, or a clear error."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from monai_gpu import ThreadDataLoader
from tests.data.resuming.support import dataset, seen, stored
from tests.data.support import draws, ids, seeded, shift, zeros

ADD = {"device_transform": mt.ShiftIntensityd("x", 5.0)}


def stock_from(loader):
    names = ("batch_sampler", "num_workers", "collate_fn", "worker_init_fn", "generator")
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names})


@pytest.mark.parametrize("own", [None, abs])
def test_a_stock_loader_from_our_parts_repeats_no_draw(own, monkeypatch):
    def two_epochs(rank):
        monkeypatch.setenv("RANK", rank)
        data = ConcatDataset([dataset(4), dataset(4)])
        stock = stock_from(ThreadDataLoader(data, num_workers=2, worker_init_fn=own, generator=seeded()))
        return draws(stock) + draws(stock)

    assert len(set(two_epochs("0") + two_epochs("1"))) == 32


@pytest.mark.parametrize("options", [ADD, {"repeats": 2, "num_workers": 1}, {"device": "meta"}])
def test_a_stock_loader_refuses_to_drop_our_options(options):
    loader = ThreadDataLoader(zeros(4), **options)
    with pytest.raises(RuntimeError, match=f"would ignore its {next(iter(options))}"):
        list(stock_from(loader))
    assert loader.collate_fn == md.list_data_collate
    assert ids([loader.collate_fn(zeros(2))]) == [0, 1]


def test_the_parts_pass_for_the_users_functions():
    chain = mt.Compose([mt.Flipd("x", 0)])
    data = md.Dataset([{"x": md.MetaTensor(torch.rand(1, size, size))} for size in (4, 6)], chain)
    for collate in (md.pad_list_data_collate, mt.PadListDataCollate()):
        loader = ThreadDataLoader(data, batch_size=2, collate_fn=collate, device="cpu")
        assert [one["x"].shape[-1] for one in mt.BatchInverseTransform(chain, loader)(next(iter(loader)))] == [4, 6]
    loader.collate_fn.method = "end"
    assert collate.method == loader.collate_fn.method == "end"


def test_our_own_class_takes_the_parts_back():
    first = ThreadDataLoader(zeros(4), worker_init_fn=abs, **ADD)
    parts = pickle.loads(pickle.dumps({"collate_fn": first.collate_fn, "worker_init_fn": first.worker_init_fn}))
    second = ThreadDataLoader(zeros(4), **parts)
    assert (vars(second)["collate_fn"], vars(second)["worker_init_fn"]) == (md.list_data_collate, abs)


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.mark.parametrize("kind", [md.Dataset, md.IterableDataset])
def test_accelerate_prepares_a_loader_of_ours(accelerate, kind):
    def make():
        data = kind(zeros(8), mt.Compose([shift()]))
        return ThreadDataLoader(data, batch_size=2, num_workers=2, repeats=2, device_transform=shift())

    prepared = accelerate.Accelerator(cpu=True).prepare(make())
    torch.manual_seed(0)
    got = [seen(prepared), seen(prepared)]
    torch.manual_seed(0)
    assert got == [seen(make()), seen(make())]
    assert prepared.stats.batches == 8


@pytest.mark.parametrize("prepare", ["before", "after", "never"])
@pytest.mark.parametrize("skips", [[2], [3], [1, 2]], ids=str)
def test_accelerate_skips_steps(accelerate, prepare, skips):
    accelerator, loader = accelerate.Accelerator(cpu=True), ThreadDataLoader(zeros(4), repeats=2, **ADD)
    loader = accelerator.prepare(loader) if prepare == "before" else loader
    for count in skips:
        loader = accelerate.skip_first_batches(loader, count)
    loader = accelerator.prepare(loader) if prepare == "after" else loader
    assert seen(loader) == [([step // 2], [5.0]) for step in range(sum(skips), 8)]
    assert len(loader) == 8 - sum(skips)


def test_accelerate_stores_the_state_of_the_loop(accelerate):
    def prepared(stateful):
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful, use_seedable_sampler=True)
        loader = ThreadDataLoader(dataset(), batch_size=2, shuffle=True)
        return accelerate.Accelerator(cpu=True, dataloader_config=configuration).prepare(loader)

    first, second = prepared(True), prepared(True)
    list(first)
    epoch = iter(first)
    next(epoch), next(epoch)
    second.load_state_dict(state := stored(first.state_dict()))
    assert second.state_dict() == state
    assert seen(second) == seen(epoch)
    assert ids(second) == ids(first)
    with pytest.raises(RuntimeError, match="use_stateful_dataloader=True"):
        prepared(False).state_dict()


def test_accelerate_leaves_stock_loaders_stock(accelerate):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(ThreadDataLoader(zeros(2)))
    assert type(accelerator.prepare(DataLoader(zeros(2))).base_dataloader) is DataLoader
    assert isinstance(DataLoader(zeros(2)), accelerate.data_loader.DataLoader)


@pytest.mark.slow
def test_accelerate_in_two_processes(accelerate, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, *torchrun, "-m", "tests.data.accelerated", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for epoch in range(2):
        steps = [step for found in ranks for step in found["epochs"][epoch]]
        assert steps[::2] == steps[1::2]
        assert sorted(i for items, _ in steps[::2] for i in items) == list(range(16))
    assert len({x for found in ranks for steps in found["epochs"] for _, values in steps for x in values}) == 32
    for found in ranks:
        assert len(found["skipped"]) == 5
        assert "dispatch_batches=False" in found["dispatching"]
        assert found["resumed"] == found["epochs"][1][3:]
