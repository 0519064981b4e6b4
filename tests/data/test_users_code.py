"""The user's code runs where MONAI would run it, on their own objects."""

import gc
import importlib
import itertools
import random
import sqlite3
import subprocess
import sys
import time
import weakref

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
import torch.utils.data as tu
from torchvision.transforms import v2

import monai_gpu
from monai_gpu.data.datasets.snapshot import ItemWatch
from tests.data.support import draws, ids, shift, zeros


def loader(dataset, **options):
    """The option has even a short chain cut, as it would be for a GPU."""
    return monai_gpu.DataLoader(dataset, device="cpu", backend="numba", **options)


class Items(tu.Dataset):
    def __init__(self, read, count=4):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(index)


def test_a_step_may_reuse_its_buffer():
    buffer = np.zeros((1, 4, 4), np.float32)

    def read(number):
        buffer[:] = number
        return {"x": buffer}

    dataset = md.Dataset([0, 1, 2, 3], mt.Compose([read, mt.Flipd("x", 0)]))
    assert draws(loader(dataset, batch_size=4)) == [0, 1, 2, 3]


def test_a_stream_may_reuse_its_dictionary():
    def stream(sample):
        for number in range(4):
            sample["x"] = torch.full((1, 4, 4), float(number))
            yield sample

    dataset = md.IterableDataset(stream({}), mt.Compose([mt.Flipd("x", 0)]))
    assert draws(loader(dataset, batch_size=4)) == [0, 1, 2, 3]


def test_a_step_may_set_a_later_one():
    later = mt.ShiftIntensityd("x", 0.0)

    def tune(sample):
        later.shifter.offset = float(sample["i"])
        return sample

    assert draws(loader(md.Dataset(zeros(4), mt.Compose([tune, later])), batch_size=2)) == [0, 1, 2, 3]


def test_the_loop_may_set_a_step_for_the_very_next_batch():
    step, seen = mt.ShiftIntensityd("x", 0.0), []
    for batch in loader(md.Dataset(zeros(24), mt.Compose([step]))):
        seen += draws([batch])
        step.shifter.offset = len(seen) // 8
    assert seen == [0] * 8 + [1] * 8 + [2] * 8


EDITABLE = {
    "arrays": lambda: (data := [{"x": np.zeros((1, 64, 64))} for _ in range(6)], [one["x"] for one in data]),
    "small arrays": lambda: (data := [{"x": np.zeros((1, 2, 2))} for _ in range(6)], [one["x"] for one in data]),
    "tensors": lambda: (data := zeros(6), [one["x"] for one in data]),
}


@pytest.mark.parametrize("make", EDITABLE.values(), ids=EDITABLE)
def test_the_loop_may_edit_the_items_to_come(make):
    (data, images), seen = make(), []
    for batch in loader(md.Dataset(data, mt.Compose([mt.Flipd("x", 0)]))):
        seen += draws([batch])
        time.sleep(0.02)  # for which a thread would read ahead
        for image in images:
            image += 1
    assert seen == [0, 1, 2, 3, 4, 5]


def test_the_loop_may_edit_a_field_inside_a_record():
    data, seen = [one | {"info": {"weight": 0}} for one in zeros(6)], []
    for batch in loader(md.Dataset(data, mt.Compose([mt.Flipd("x", 0)]))):
        seen.append(int(batch["info"]["weight"]))
        time.sleep(0.02)
        for record in data:
            record["info"]["weight"] += 1
    assert seen == [0, 1, 2, 3, 4, 5]


@pytest.mark.timeout(60)
def test_records_may_refer_to_each_other():
    data = zeros(3)
    for record in data:
        record["siblings"] = data
    watch = ItemWatch(data, [data])
    assert watch.is_unchanged([0], watch.look([0]))


def test_torchvision_sees_into_the_result_of_a_chain():
    chain, resize = mt.Compose([mt.Flipd("x", 0)]), v2.Resize((5, 5))

    class Resized(Items):
        def __getitem__(self, index):
            return resize(self.read({"x": torch.zeros(1, 2, 2)}))

    assert {batch["x"].shape for batch in loader(Resized(chain))} == {(1, 1, 5, 5)}


def test_a_method_that_is_replaced_on_a_step_is_called():
    step, calls = mt.RandFlipd("x", 0.5), []
    step.randomize = calls.append
    monai_gpu.BatchCompose([step])(zeros(3))
    assert len(calls) == 3


class Permuted(Items):
    def __init__(self):
        super().__init__(None, 12)
        self.generator, self.order = np.random.RandomState(0), None

    def __getitem__(self, index):
        self.order = self.generator.permutation(12) if self.order is None else self.order
        return self.order[index]


def test_workers_agree_on_an_order_from_the_datasets_own_generator():
    assert sorted(map(int, loader(Permuted(), num_workers=2))) == list(range(12))


class SeededOnFirstUse(Items):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(torch.initial_seed())
        return self.generator.random()


def test_a_generator_that_a_worker_makes_is_resumed():
    first, second = (loader(SeededOnFirstUse(None, 6), num_workers=1) for _ in range(2))
    list(itertools.islice(epoch := iter(first), 3))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(epoch)


def test_a_collate_fn_stays_with_what_a_worker_init_fn_made_for_it():
    own, dataset = {}, md.Dataset(zeros(4), mt.Compose([shift()]))
    options = {"worker_init_fn": lambda k: own.update(worker=k), "collate_fn": lambda _: own["worker"]}
    assert list(loader(dataset, num_workers=2, **options)) == [0, 1, 0, 1]


def test_a_collate_fn_has_one_stream_although_only_some_members_are_cut():
    def run(make, **options):
        torch.manual_seed(0)
        chains = [mt.Compose([mt.Flipd("x", 0)]), mt.Compose([lambda sample: sample | {"y": np.size(sample["x"])}])]
        dataset = tu.ConcatDataset([md.Dataset(zeros(2), chain) for chain in chains])
        return list(make(dataset, num_workers=1, collate_fn=lambda _: float(torch.rand(())), **options))

    assert run(monai_gpu.DataLoader, device="cpu") == run(md.DataLoader)


def test_the_loop_may_edit_the_tensors_of_a_dataset():
    labels, seen = torch.zeros(6), []
    for (label,) in loader(tu.TensorDataset(labels)):
        seen.append(int(label))
        time.sleep(0.02)
        labels += 1
    assert seen == [0, 1, 2, 3, 4, 5]


def test_the_loop_may_add_a_step_to_a_stream():
    chain, seen = mt.Compose([mt.Flipd("x", 0)]), []
    for batch in loader(md.IterableDataset(zeros(3), chain)):
        seen += draws([batch])
        chain.transforms += (mt.ShiftIntensityd("x", 1.0),)
    assert seen == [0, 1, 2]


def test_a_worker_init_fn_may_replace_the_data_and_the_chain():
    def start(worker):
        dataset = tu.get_worker_info().dataset
        dataset.data = dataset.data[::-1]
        dataset.transform = mt.Compose([mt.ShiftIntensityd("x", 5.0)]) if worker else dataset.transform

    batches = list(loader(md.Dataset(zeros(4), mt.Compose([mt.Flipd("x", 0)])), num_workers=2, worker_init_fn=start))
    assert (ids(batches), draws(batches)) == ([3, 2, 1, 0], [0, 5, 0, 5])


def test_a_dataset_may_switch_metadata_off_around_its_chain():
    class Plain(Items):
        def __getitem__(self, index):
            md.set_track_meta(False)
            sample = self.read(zeros(1)[0])
            md.set_track_meta(True)
            return sample

    assert {type(batch["x"]) for batch in loader(Plain(mt.Compose([mt.Flipd("x", 0)])))} == {torch.Tensor}


def test_a_step_fails_as_in_a_compose_on_either_side_of_the_boundary():
    with pytest.raises(RuntimeError, match=r"(?s)applying transform.*Flipd") as caught:
        list(loader(md.Dataset(zeros(2), mt.Compose([mt.Flipd("y", 0)]))))
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_dataset_may_hold_what_only_its_thread_can_use():
    database = sqlite3.connect(":memory:")
    assert list(map(int, loader(Items(lambda i: database.execute("select ?", (i,)).fetchone()[0])))) == [0, 1, 2, 3]
    database.close()


def test_a_dataset_may_seed_torch_for_a_pair_while_the_loop_draws():
    def seeded(seed):
        torch.manual_seed(seed)
        time.sleep(0.001)
        return torch.rand(())

    for image, mask in loader(Items(lambda i: (seeded(i), seeded(i)), 16)):
        assert image == mask
        for _ in range(4):
            torch.rand(())
            time.sleep(0.0005)


def test_the_chain_of_many_inner_datasets_draws_anew():
    chain = mt.Compose([shift()])
    patients = [md.Dataset(zeros(1), chain) for _ in range(1100)]
    batches = loader(Items(lambda i: patients[i][0]), num_workers=2)
    assert len(set(draws(batches) + draws(batches))) == 8


def test_building_another_loader_repeats_no_epoch(determinism):
    determinism(0)
    train, seen = loader(md.Dataset(zeros(4), mt.Compose([shift()]))), []
    for _ in range(3):
        seen += draws(train)
        list(md.DataLoader(zeros(2)))  # which rewinds torch's generator
    assert len(set(seen)) == 12


class Shards(tu.IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        worker, order = tu.get_worker_info(), zeros(12)
        random.Random(worker.seed - worker.id).shuffle(order)
        return iter(order[self.rank :: 2][worker.id :: worker.num_workers])


def test_ranks_may_share_out_items_by_their_common_seed(determinism, monkeypatch):
    seen = []
    for rank in 0, 1:
        monkeypatch.setenv("RANK", str(rank))
        determinism(0)
        seen += ids(loader(Shards(rank), num_workers=2))
    assert sorted(seen) == list(range(12))


_MODULE = """
import monai.transforms as mt, torch

class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = mt.Compose([mt.ShiftIntensityd("x", 1)])

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {"x": self.transform({"x": torch.zeros(1, 2, 2)})["x"] * 255}
"""


def test_a_source_file_may_be_edited_during_the_run(tmp_path, monkeypatch):
    (file := tmp_path / "edited_scans.py").write_text(_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    dataset = importlib.import_module("edited_scans").Scans()
    file.write_text(_MODULE.replace(" * 255", ""))
    assert draws(loader(dataset)) == [255]


def test_replaced_steps_are_freed():
    batches, steps = loader(dataset := md.Dataset(zeros(2))), []
    for _ in range(5):
        dataset.transform = mt.Compose([shift()])
        steps.append(weakref.ref(dataset.transform.transforms[0]))
        list(batches)
    gc.collect()
    assert [step() is None for step in steps] == [True] * 4 + [False]


def test_dropping_a_loader_frees_what_it_kept_at_once():
    batches = loader(md.Dataset(zeros(4), mt.Compose([shift()])), device_cache="1MB")
    list(batches)
    cache = batches._lifetime.closing["cache"]
    assert len(cache.entries) == 4
    gc.disable()
    try:
        del batches
        assert not cache.entries
    finally:
        gc.enable()


def test_the_device_cache_freezes_no_draw_of_the_users():
    chain = mt.Compose([mt.Lambdad("x", lambda x: x + np.random.rand())])
    batches = loader(md.Dataset(zeros(2), chain), device_cache="1MB")
    with pytest.warns(UserWarning, match="drew from the global generator of `numpy.random`"):
        assert len(set(draws(batches) + draws(batches))) == 4


class Files(tu.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.files[index]


def test_a_state_is_refused_for_files_in_another_order():
    names = [f"{number}.nii" for number in range(8)]
    next(epoch := iter(first := loader(Files(names))))
    with pytest.raises(ValueError, match="in another order"):
        loader(Files(names[::-1])).load_state_dict(first.state_dict())
    epoch.close()


_NOTEBOOK = """
import monai.data as md, monai.transforms as mt, numpy as np, monai_gpu

class DefinedInACell(mt.MapTransform):
    def __call__(self, sample):
        return sample

steps = [DefinedInACell("x"), *(mt.RandAffined("x") for _ in range(40))]  # more than a pipe holds
dataset = md.Dataset([{"x": np.zeros((1, 8, 8), np.float32)}] * 2, mt.Compose(steps))
list(monai_gpu.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
"""


@pytest.mark.slow
def test_a_spawned_worker_that_cannot_import_a_step_names_it():
    result = subprocess.run(
        [sys.executable, "-c", _NOTEBOOK], capture_output=True, encoding="utf-8", timeout=200, check=False
    )
    assert "Can't get attribute 'DefinedInACell'" in result.stderr or "no attribute 'DefinedInACell'" in result.stderr
    assert "not in a notebook" in result.stderr
