"""`device_cache`: the same batches as without it, from fewer reads, within the budget."""

import collections
import contextlib
import pickle
import warnings
from functools import partial
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch.utils.data import ConcatDataset, Subset

from monai_gpu import CopyToDevice, CopyToDeviced, ThreadDataLoader
from monai_gpu.data.device import batch_maker
from monai_gpu.data.resident import item as resident
from monai_gpu.data.resident.item import narrowed
from monai_gpu.utils.memory import parse_size
from tests.data.simulated_cuda import simulated_gpu
from tests.data.support import (
    KEYS,
    Hooked,
    assert_alike,
    assert_identical,
    ids,
    running,
    scanned,
    seeded,
    shift,
    stored_bytes,
)

VOXELS = 9 * 8 * 7


def tail(device="cpu"):
    return [CopyToDeviced(KEYS, device), mt.RandSpatialCropd(KEYS, 5), mt.RandFlipd(KEYS, 0.5, 0), shift("image")]


def loader_of(dataset, budget="1MB", **kwargs):
    kwargs = {"batch_size": 2, "shuffle": "sampler" not in kwargs, "backend": "torch"} | kwargs
    return ThreadDataLoader(dataset, generator=seeded(), device_cache=budget, **kwargs)


def compare(dataset, budget="1MB", epochs=2, between=None, **kwargs):
    """Run a cached and an uncached loader side by side, and return the former."""
    cached, plain = loader_of(dataset, budget, **kwargs), loader_of(dataset, None, **kwargs)
    for epoch in range(epochs):
        if epoch and between:
            between()
        assert_alike(cached, plain)
    return cached


def counts(loader):
    stats = loader.stats
    return stats.cache_hits, stats.cache_misses, stats.cache_items


@pytest.mark.parametrize(("items", "short", "kept"), [(6, 0, 6), (4, 1, 3), (1, 1, 0)])
def test_later_epochs_read_only_what_did_not_fit(items, short, kept, device):
    item_bytes = stored_bytes(device, 2 * VOXELS, VOXELS)  # int16 and uint8
    reads = collections.Counter()

    def count(item):
        reads[item["i"]] += 1
        return item

    steps = tail(device)
    loader = loader_of(md.Dataset(scanned(), mt.Compose([count, *steps])), items * item_bytes - short)
    plain = loader_of(md.Dataset(scanned(), mt.Compose(steps)), None)
    for _ in range(3):
        assert_alike(loader, plain)
    assert sorted(reads.values()) == [1] * kept + [3] * (6 - kept)
    assert counts(loader) == (kept, 6 - kept, kept)
    # On a GPU, a budget this small is taken as one block.
    assert loader.stats.cache_bytes == (items * item_bytes - short if kept and device == "cuda" else kept * item_bytes)
    assert f"{kept} hits, {6 - kept} misses" in str(loader.stats)
    assert {batch[key].device.type for batch in loader for key in KEYS} == {device}


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 2, "use_thread_workers": True, "repeats": 2},
        {"batch_size": None},
        {"sampler": [0, 0, 3, 0, 3, torch.tensor(1), -1, np.int64(1)]},
        {"collate_fn": md.pad_list_data_collate, "track_meta": False},
        pytest.param({"backend": None}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_files_give_the_batches_of_an_uncached_run(scans, options, device):
    dataset = md.Dataset(scans, mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), *tail(device)]))
    with compare(dataset, 2 * stored_bytes(device, 4 * VOXELS, VOXELS), **options) as loader:
        assert loader.stats.cache_items == 2
        assert loader.stats.cache_hits >= 2


def test_a_resident_dataset_starts_no_workers_and_holds_none_of_their_files(device):
    loader = loader_of(
        md.Dataset(scanned(4, (1, 40, 40, 40)), mt.Compose([mt.Identityd(KEYS), *tail(device)])), num_workers=2
    )
    before = running()
    list(loader)
    if Path("/proc/self/maps").exists():
        assert "/dev/shm/#" not in Path("/proc/self/maps").read_text()
    epoch = iter(loader)
    assert not any(hasattr(one, "pid") for one in running() - before)
    assert sorted(ids(epoch)) == [0, 1, 2, 3]


def test_batches_can_be_inverted(device):
    chain = mt.Compose([mt.Flipd(KEYS, 1), CopyToDeviced(KEYS, device), mt.RandFlipd(KEYS, 0.5, 0)])
    items = scanned(2)
    loader = loader_of(md.Dataset(items, chain))
    for _ in range(3):
        for sample in md.decollate_batch(next(iter(loader))):
            assert torch.equal(chain.inverse(sample)["image"].cpu(), items[sample["i"]]["image"])


def test_neither_fallbacks_nor_the_loop_can_write_to_kept_items(device):
    class Notes:
        count = 0

    def vandalise(item):
        item["image"].add_(1).affine.mul_(2)
        item["image"].meta["spacing"][0] += 1
        for name in ("weights", "array"):
            item[name] += 1
        item["nested"]["list"][0] += 1
        item["notes"].count += 1
        return item | {"notes": item["notes"].count}

    def make(i):
        image = MetaTensor(torch.full((1, 3, 3), i + 0.5), meta={"spacing": np.ones(2)})
        rest = {"weights": torch.ones(1, 3, 3), "array": np.ones((1, 3, 3)), "nested": {"list": [torch.ones(2)]}}
        return {"image": image, "notes": Notes(), **rest}

    for steps in ([vandalise], [mt.DeleteItemsd("notes")]):
        dataset = md.Dataset(range(2), mt.Compose([make, CopyToDeviced("image", device), *steps]))
        cached, plain = (loader_of(dataset, budget, batch_size=1) for budget in ("1MB", None))
        for _ in range(3):
            for batch, expected in zip(list(cached), list(plain), strict=True):
                assert_identical(batch, expected)
                for tensor in (batch["image"], batch["image"].affine, batch["image"].meta["spacing"], batch["weights"]):
                    tensor.zero_()
        assert counts(cached) == (2, 0, 2)


def test_a_window_is_kept_without_the_rest_of_its_storage(device):
    whole = torch.rand(8, 1, 50, 50)
    budget = 2 * (stored_bytes(device, 4 * 4 * 50) + 4 * 50)
    loader = loader_of([{"x": whole[i, :, :4], "other": whole[i, 0, 0]} for i in range(2)], budget, device=device)
    list(loader)
    assert (loader.stats.cache_items, loader.stats.cache_bytes) == (2, budget)
    for entry in loader._lifetime.closing["cache"].entries.values():
        sample = entry.resident.sample()
        assert sample["x"].voxels.untyped_storage().nbytes() == (2 * 1024 if device == "cuda" else 4 * 4 * 50)
        assert sample["other"].untyped_storage().nbytes() == 4 * 50


SHAPES = {
    "bare": lambda i: torch.full((1, 4, 4), float(i)),
    "array": lambda i: np.arange(16, dtype=">u2").reshape(1, 4, 4)[:, ::-1] + i,
    "pair": lambda i: (torch.rand(1, 4, 4, generator=seeded(i)), i),
    "pair_of_tensors": lambda i: (torch.arange(16).view(1, 4, 4) + i, torch.tensor([i, 1.5])),
    "patches": lambda i: [torch.arange(16.0).view(1, 4, 4) + i + k for k in range(3)],
}


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_samples_of_any_form(make, device):
    items = [make(i) for i in range(4)]
    assert counts(compare(items, device_transform=mt.RandFlip(0.5))) == (4, 0, 4)
    chain = mt.Compose([CopyToDevice(device, torch.float64), mt.RandFlip(0.5)])
    assert counts(compare(md.Dataset(items, chain))) == (4, 0, 4)


def test_device_alone_is_enough(device):
    assert counts(compare(Hooked(4), device=device)) == (4, 0, 4)
    assert counts(compare([(torch.rand(1, 4, 4), torch.ones(4, 4))] * 4, device=device)) == (4, 0, 4)
    with pytest.raises(ValueError, match="Add CopyToDeviced"):
        loader_of(Hooked(4))


def test_image_dataset_keeps_its_seed_for_each_item(scans, device):
    chain = mt.Compose([mt.EnsureChannelFirst(), CopyToDevice(device), mt.RandShiftIntensity(1.0, prob=1.0)])
    dataset = md.ImageDataset([pair["image"] for pair in scans], labels=[0, 1, 2, 3], transform=chain)
    assert counts(compare(dataset, num_workers=2, use_thread_workers=True)) == (4, 0, 4)


def test_members_and_subsets_keep_their_own_items(device):
    first, second = (md.Dataset(scanned(n), mt.Compose(tail(device))) for n in (3, 4))
    subset = Subset(ConcatDataset([first, second]), [0, 3, 6, 1])
    loader = compare(subset, between=lambda: setattr(subset, "indices", [3, 4, 0, 2]))
    assert counts(loader) == (2, 2, 6)


def test_set_data_empties_the_cache(device):
    others = [item | {"image": item["image"] + 1} for item in scanned(4)]
    chain = mt.Compose([mt.Flipd(KEYS, 0), *tail(device)])
    dataset = md.CacheDataset(scanned(), chain, progress=False)
    assert counts(compare(dataset, between=lambda: dataset.set_data(others))) == (0, 4, 4)

    class Wrapper(torch.utils.data.Dataset):
        inner = None

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index]

    wrapper = Wrapper()
    wrapper.inner = md.CacheDataset(scanned(4), progress=False)
    assert counts(compare(wrapper, device=device, between=lambda: wrapper.inner.set_data(others))) == (0, 4, 4)


def test_edited_records_and_chains_are_read_again(device):
    items = scanned(4)
    dataset = md.Dataset(items, mt.Compose(tail(device)))
    assert counts(compare(dataset, between=lambda: items[1].update(image=items[0]["image"]))) == (3, 1, 4)
    assert counts(compare(dataset, between=items.reverse)) == (0, 4, 4)
    flipped = mt.Compose([mt.Flipd(KEYS), *tail(device)])
    assert counts(compare(dataset, between=lambda: setattr(dataset, "transform", flipped))) == (0, 4, 4)


def test_smart_cache_updates_show(device):
    dataset = md.SmartCacheDataset(scanned(), mt.Compose(tail(device)), replace_rate=0.5, cache_num=4, progress=False)
    dataset.start()
    try:
        compare(dataset, epochs=3, between=dataset.update_cache)
    finally:
        dataset.shutdown()


def _hidden(step):
    return lambda item: step(dict(item))


FLIP = mt.RandFlipd(KEYS)
RANDOM_HEADS = {
    "plain": (FLIP, r"RandFlipd\(image, label\)"),
    "nested": (mt.Compose([mt.Compose([mt.Flipd(KEYS), FLIP])]), "RandFlipd"),
    "one_of": (mt.OneOf([mt.Flipd(KEYS), mt.Identityd(KEYS)]), "OneOf"),
    "in_lambda": (mt.Lambdad("image", mt.RandFlip()), "RandFlip"),
    "in_closure": (_hidden(FLIP), "RandFlipd"),
    "in_partial": (partial(mt.apply_transform, FLIP), "RandFlipd"),
    "foreign": (type("RandomErasing", (), {"__call__": lambda self, item: item})(), "RandomErasing"),
}


@pytest.mark.parametrize(("step", "name"), RANDOM_HEADS.values(), ids=RANDOM_HEADS)
def test_a_random_step_before_the_boundary_is_refused_by_name(step, name):
    random = md.Dataset(scanned(2), mt.Compose([step, *tail()]))
    inner = md.Dataset(md.Dataset(scanned(2), step), mt.Compose(tail()))
    for dataset in (random, inner, ConcatDataset([md.Dataset(scanned(2), mt.Compose(tail())), Subset(random, [0])])):
        with pytest.raises(ValueError, match=f"freeze the draws of {name}"):
            loader_of(dataset)


def test_other_items_that_may_vary_are_refused():
    class Drawing(Hooked, mt.Randomizable):
        pass

    class Scheduled(Hooked):
        def set_epoch(self, epoch):
            self.epoch = epoch

    for dataset, message in [
        (md.IterableDataset(scanned(2), mt.Compose(tail())), "by their index"),
        (md.Dataset(scanned(2), mt.Compose([mt.Compose(tail())])), "cannot split"),
        (Drawing(2), "draws of Drawing"),
        (Scheduled(2), "set_epoch"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader_of(dataset, device="cpu", shuffle=False)


def test_items_that_use_a_global_generator_in_a_worker_are_not_kept(device):
    def jitter(item):
        return item | {"image": item["image"] + torch.rand(1)} if item["i"] % 2 else item

    loader = loader_of(md.Dataset(scanned(4), mt.Compose([jitter, *tail(device)])), num_workers=1)
    with pytest.warns(UserWarning, match="global generator of `torch`"):
        list(loader)
    assert loader.stats.cache_items == 2


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def any_device(request):
    with simulated_gpu() if request.param == "simulated" else contextlib.nullcontext():
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.mark.parametrize(
    ("where", "at", "kept_on_cpu", "kept_on_cuda"), [("copy", {4}, 2, 3), ("batch", {2}, 3, 4), ("batch", {2, 3}, 2, 0)]
)
def test_running_out_of_memory_stops_the_filling_and_no_more(
    where, at, kept_on_cpu, kept_on_cuda, monkeypatch, any_device
):
    """On a GPU these items share one block, which goes only if the batch fails again."""
    dataset = md.Dataset(scanned(), mt.Compose(tail(any_device)))
    plain = loader_of(dataset, None)
    expected, loader = [list(plain) for _ in range(2)], loader_of(dataset)
    owner, name = (resident.Resident, "__init__") if where == "copy" else (batch_maker.Engine, "collate")
    real, calls = getattr(owner, name), []

    def failing(*args):
        calls.append(1)
        if len(calls) in at:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return real(*args)

    monkeypatch.setattr(owner, name, failing)
    with pytest.warns(UserWarning, match="ran out of memory .* Lower device_cache"):
        assert_identical(list(loader), expected[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_identical(list(loader), expected[1])
    kept = kept_on_cpu if any_device == "cpu" else kept_on_cuda
    assert counts(loader) == (kept, 6 - kept, kept)


@pytest.mark.parametrize("workers", [0, 1])
def test_errors_and_breaks_keep_the_cache_sound(workers, tmp_path, device):
    def check(item):
        if item["i"] == 4 and not (tmp_path / "mended").exists():
            raise OSError("unreadable")
        return item

    before = running()
    loader = loader_of(md.Dataset(scanned(), mt.Compose([check, *tail(device)])), shuffle=False, num_workers=workers)
    next(iter(loader))
    with pytest.raises(RuntimeError, match=r"item 4 at step check"):
        list(loader)
    assert running() == before
    (tmp_path / "mended").touch()
    assert ids(loader) == [0, 1, 2, 3, 4, 5]
    assert counts(loader) == (4, 2, 6)


def test_close_and_pickling_leave_the_cache_behind(device):
    loader = compare(md.Dataset(scanned(2), mt.Compose(tail(device))))
    assert "Up to 1 MB of these items stay on the device" in loader.explain()
    loader.generator = None
    twin = pickle.loads(pickle.dumps(loader))
    loader.close()
    for one in (loader, twin):
        list(one)
        assert counts(one) == (0, 2, 2)


@pytest.mark.parametrize(
    ("values", "dtype", "stored"),
    [
        ([0, 255], torch.float32, torch.uint8),
        ([-1, 127], torch.float32, torch.int8),
        ([-1024, 3071], torch.float32, torch.int16),
        ([0, 65535], torch.float32, torch.uint16),
        ([-1, 65535], torch.float32, None),
        ([0, 2**31 - 1], torch.float64, torch.int32),
        ([0, 2**31], torch.int64, None),
        ([0, 14], torch.int64, torch.uint8),
        ([0, 200], torch.bfloat16, torch.uint8),
        *(([1, odd], torch.float32, None) for odd in (0.5, -0.0, 1e-45, float("nan"), float("inf"), -float("inf"))),
    ],
    ids=str,
)
def test_narrowing_loses_nothing(values, dtype, stored, device):
    volume = torch.full((1, 600, 500), values[0], dtype=dtype).transpose(1, 2)
    volume[0, -1, -2] = values[1]  # in the last chunk
    assert narrowed(volume).dtype == (stored or dtype)
    loader = loader_of([volume], device=device)
    for _ in range(2):
        assert torch.equal(next(iter(loader))[0].cpu().view(torch.uint8), volume.contiguous().view(torch.uint8))


def test_sizes():
    sizes = {"8GB": 8 * 10**9, "1.5 GiB": 3 << 29, "512mb": 512 * 10**6, "2k": 2000, "7B": 7, 2e9: 2 * 10**9, 0: 0}
    assert {size: parse_size(size, "x") for size in sizes} == sizes
    for size in ("8", "-1GB", "8 gigs", "", -1, 0.5, True, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="device_cache must be"):
            loader_of(Hooked(2), size, device="cpu")


@pytest.mark.parametrize("budget", [None, "1MB"])
def test_persistent_workers_follow_a_subset_and_edited_records(budget, device):
    data = scanned()
    subset = Subset(md.Dataset(data, mt.Compose([mt.Identityd(KEYS), *tail(device)])), [0, 1])
    with loader_of(subset, budget, shuffle=False, num_workers=1, persistent_workers=True) as loader:
        assert ids(loader) == [0, 1]
        subset.indices = [2, 3]
        assert ids(loader) == [2, 3]
        subset.indices[:] = [4, 5]
        assert ids(loader) == [4, 5]
        data[4]["i"] = 40
        assert ids(loader) == ids(loader) == [40, 5]


def test_a_record_edited_after_the_workers_started_is_read_again(device):
    data = scanned(12)
    loader = loader_of(
        md.Dataset(data, mt.Compose([mt.Identityd(KEYS), *tail(device)])), batch_size=1, shuffle=False, num_workers=1
    )
    for _ in loader:
        data[-1]["i"] = 99
    assert ids(loader)[-1] == 99


@pytest.mark.parametrize("container", [list, np.array])
def test_new_labels_of_an_image_dataset_show(container, scans, device):
    files = container([scan["image"] for scan in scans[:2]])
    dataset = md.ImageDataset(
        files, labels=[0, 1], transform=mt.Compose([mt.EnsureChannelFirst(), CopyToDevice(device)])
    )
    loader = loader_of(dataset, shuffle=False)
    assert next(iter(loader))[1].tolist() == [0, 1]
    dataset.labels = [2, 3]
    assert next(iter(loader))[1].tolist() == [2, 3]
    if container is list:
        dataset.labels[0] = 4
        assert next(iter(loader))[1].tolist() == [4, 3]


def test_a_smart_cache_that_was_updated_and_shut_down_is_read_again(device):
    dataset = md.SmartCacheDataset(scanned(), mt.Compose(tail(device)), 0.5, cache_num=2, shuffle=False, progress=False)
    loader = loader_of(dataset, shuffle=False)
    assert ids(loader) == [0, 1]
    dataset.update_cache()
    dataset.shutdown()
    assert ids(loader) == [1, 2]
