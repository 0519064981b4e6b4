"""`DataLoader` finds the boundary itself, and gives MONAI's batches wherever that is."""

import os
import time

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from monai_gpu import CopyToDeviced, DataLoader, RandMixUpd
from monai_gpu.data.datasets.chains import is_known_step
from monai_gpu.data.placement import why_it_falls_back
from monai_gpu.utils.objects import reach
from tests.data.resuming.support import assert_resumes, dataset
from tests.data.support import KEYS, assert_same, draws, ids, seeded, shift, stock_epoch, volumes, zeros
from tests.parity.table import ROWS
from tests.unfused import Unfused


def load():
    return mt.LoadImaged(KEYS, ensure_channel_first=True)


def crop():
    return mt.RandCropByPosNegLabeld(KEYS, "label", (5, 5, 5), num_samples=2)


def flip():
    return mt.RandFlipd(KEYS, 0.5, 0)


def own():
    return mt.Lambdad("image", Unfused(lambda x: torch.as_tensor(x.numpy() ** 2)))


def scale():
    return mt.ScaleIntensityd("image")


def spline():
    return mt.RandAffined("image", prob=1.0, rotate_range=0.3, mode=3)


def twice():
    return [step := shift("image"), flip(), own(), flip(), step, flip()]


def cached(data, chain):
    return md.CacheDataset(data, chain, progress=False)


def half_cached(data, chain):
    return md.CacheDataset(data, chain, cache_rate=0.5, progress=False)


PLACES = {
    "reading": (md.Dataset, lambda: [load(), scale(), flip()], 1, "read the files"),
    "crop of a file": (md.Dataset, lambda: [load(), scale(), crop(), flip()], 3, "send only what RandCropByPos"),
    "resize": (md.Dataset, lambda: [load(), mt.Resized(KEYS, (4, 4, 4)), scale(), flip()], 2, "send only what Resized"),
    "cached": (cached, lambda: [load(), scale(), crop(), flip()], 2, "cached, and the items are in memory"),
    "partly cached": (half_cached, lambda: [load(), scale(), crop(), flip()], 3, "send only"),
    "own code first": (cached, lambda: [load(), flip(), own(), crop(), flip()], 4, "send only"),
    "own code between": (cached, lambda: [load(), crop(), own(), flip()], 3, "Lambdad(image) cannot be fused"),
    "own code last": (cached, lambda: [load(), crop(), flip(), own()], None, "collated batch is copied"),
    "arguments": (cached, lambda: [load(), flip(), spline(), flip()], 3, "RandAffined(image) cannot be fused"),
    "nested": (cached, lambda: [load(), mt.OneOf([own(), flip()]), mt.OneOf([scale(), flip()])], 2, "Lambdad"),
    "one step twice": (cached, lambda: [load(), *twice()], 6, "is used before it too"),
}


@pytest.mark.parametrize("name", PLACES)
def test_the_boundary_is_placed_by_the_rule_and_changes_no_batch(name, scans):
    kind, steps, start, reason = PLACES[name]
    data, options = kind(scans, mt.Compose(steps())), {"batch_size": 2, "shuffle": True}
    loader = DataLoader(data, 1, device="cpu", generator=seeded(), **options)
    assert [start for _, start in loader.boundaries()] == ([] if start is None else [start])
    assert reason in (plan := loader.explain())
    assert "falls back" not in plan
    assert_same(list(loader), stock_epoch(data, num_workers=1, **options))


def test_no_step_that_is_fused_is_taken_for_one_that_falls_back():
    rows = [row for row in ROWS if row.arguments.get("mode") != "median"]  # fused only where it pads nothing
    steps = [row.transform(form, rank) for row in rows for form in row.forms for rank in row.ranks]
    falling = {type(step) for step in steps if why_it_falls_back(step)}
    pictures = {mt.TorchVision, mt.TorchVisiond, mt.RandTorchVision, mt.RandTorchVisiond}  # of which some fall back
    assert falling <= pictures


def test_every_fused_step_is_known_unless_it_draws_globally_or_inverts():
    steps = [row.transform(form, rank) for row in ROWS for form in row.forms for rank in row.ranks]
    unknown = {type(step).__name__ for step in steps if not is_known_step(step, list(reach(step)))}
    assert {name.removeprefix("Rand").removesuffix("d") for name in unknown} == {"TorchVision", "Invert"}


def collate_with_process(samples):
    return md.list_data_collate(samples) | {"process": os.getpid()}


def test_workers_collate_where_no_step_is_left_for_the_device():
    data = md.Dataset(volumes(), mt.Compose([flip(), own()]))
    options = {"num_workers": 1, "batch_size": 2, "collate_fn": collate_with_process}
    batches = list(DataLoader(data, device="meta", **options))
    assert {(batch["image"].is_meta, batch["process"] == os.getpid()) for batch in batches} == {(True, False)}


def test_all_arrays_arrive_also_from_members_without_a_chain():
    data = ConcatDataset([md.Dataset(zeros(2), mt.Compose([shift()])), zeros(2)])
    (batch,) = DataLoader(data, batch_size=4, device="meta", track_meta=False)
    assert [(value.is_meta, len(value)) for value in batch.values()] == [(True, 4)] * 2


def test_an_explicit_boundary_or_tail_is_obeyed_and_no_device_means_none():
    chain = [mt.RandSpatialCropd(KEYS, 4), flip()]
    explicit = md.Dataset(volumes(), mt.Compose([*chain, CopyToDeviced(KEYS), own()]))
    assert [start for _, start in DataLoader(explicit, device="cpu").boundaries()] == [2]
    for options in ({}, {"device": "cpu", "device_transform": flip()}):
        assert not DataLoader(md.Dataset(volumes(), mt.Compose(chain)), **options).boundaries()


def test_mixing_and_the_device_cache_come_after_the_boundary(scans):
    mixed = md.Dataset(scans, mt.Compose([load(), RandMixUpd("image"), own()]))
    assert "RandMixUpd(image) needs the whole batch" in DataLoader(mixed, batch_size=2, device="cpu").explain()
    data = md.Dataset(scans, mt.Compose([load(), scale(), crop(), own()]))
    loader = DataLoader(data, batch_size=2, device="cpu", device_cache="1MB", generator=seeded())
    assert_same(list(loader), stock_epoch(data, batch_size=2, num_workers=1))
    assert (len(list(loader)), loader.stats.cache_hits) == (2, 4)


def test_lazy_steps_are_not_parted(scans):
    steps = [load(), mt.RandRotated(KEYS, 0.3, prob=1.0), mt.RandSpatialCropd(KEYS, 4), mt.RandZoomd(KEYS, 1.0)]
    assert DataLoader(md.Dataset(scans, mt.Compose(steps, lazy=True)), 1, device="cpu").boundaries()[0][1] == 1


def test_placing_runs_no_code_of_the_users_and_takes_no_draw():
    calls, data = [], zeros(4)
    chain = mt.Compose([mt.Lambdad("x", lambda x: calls.append(1) or x), shift()])
    before = torch.get_rng_state()
    loader = DataLoader(md.Dataset(data, chain), device="cpu")
    assert torch.equal(before, torch.get_rng_state())
    assert (ids(loader), len(calls)) == ([0, 1, 2, 3], 4)


def test_it_resumes(determinism):
    steps = lambda: [shift(), mt.Lambdad("x", Unfused(abs)), shift()]  # noqa: E731
    assert_resumes(lambda: DataLoader(md.Dataset(zeros(14), steps()), 2, batch_size=2, shuffle=True, device="cpu"))


def test_one_warning_if_a_step_after_an_explicit_boundary_limits_it(recwarn):
    loader = DataLoader(dataset(8, tail=[mt.Lambdad("x", lambda x: time.sleep(0.05) or x)]), 1)
    assert draws(loader) + draws(loader) == [0] * 16
    assert [str(warning.message)[:30] for warning in recwarn] == ["Lambdad(x) limits this loader."]


def same_as_monai(data, **options):
    loader = DataLoader(data, 1, batch_size=3, device="cpu", generator=seeded(), **options)
    assert_same(list(loader), stock_epoch(data, batch_size=3, num_workers=1, **options))


def test_steps_take_each_part_of_a_tuple_as_in_monai():
    images, masks = ([one[key] for one in volumes()] for key in KEYS)
    same_as_monai(md.Dataset(list(zip(images, masks, strict=True)), mt.RandFlip(0.5, 0)))
    same_as_monai(md.Dataset(md.ZipDataset([images, masks]), mt.RandFlip(0.5, 0)))
    same_as_monai(md.Dataset(volumes(), [lambda sample: (sample, dict(sample)), flip()]))


@pytest.mark.parametrize("last", [[], [own()]], ids=["fused", "not fused"])
def test_a_collate_fn_gets_the_numpy_arrays_that_no_step_names(last):
    def collate(samples):
        boxes = np.concatenate([sample["boxes"].astype(np.int64) for sample in samples])
        return torch.stack([sample["image"] for sample in samples]), torch.from_numpy(boxes)

    records = [one | {"boxes": np.full((k + 1, 6), k + 0.5)} for k, one in enumerate(volumes())]
    same_as_monai(data := md.Dataset(records, [flip(), *last]), collate_fn=collate)
    assert all(part.is_meta for part in next(iter(DataLoader(data, batch_size=3, device="meta", collate_fn=collate))))


def test_a_collate_fn_of_none_is_torchs():
    same_as_monai(md.Dataset(volumes(), [crop(), flip()]), collate_fn=None)


def test_a_lazy_step_that_cannot_be_fused_keeps_the_lazy_steps_after_it():
    class Turned(mt.RandRotated):
        pass

    steps = [Turned(KEYS, 0.3, prob=1.0), mt.RandRotated(KEYS, 0.3, prob=1.0), shift("image")]
    same_as_monai(data := md.Dataset(volumes(), mt.Compose(steps, lazy=True)))
    assert DataLoader(data, 1, device="cpu").boundaries()[0][1] == 2


def test_views_in_a_tuple_are_not_taken_for_patches():
    data = md.Dataset(volumes(), [flip(), lambda sample: ([sample["image"], sample["label"]], 1)])
    same_as_monai(data)
    views, classes = next(iter(DataLoader(data, batch_size=3, device="meta")))
    assert [(part.is_meta, len(part)) for part in (*views, classes)] == [(True, 3)] * 3


@pytest.mark.parametrize("collate", [md.list_data_collate, torch.utils.data.default_collate])
@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [61.0, 62.0, 63.0, 64.0], np.eye(4, dtype=np.float32)])
def test_the_classes_of_an_image_dataset_meet_no_step(scans, labels, collate):
    chain = mt.Compose(
        [mt.EnsureChannelFirst(), mt.ScaleIntensityRange(0, 255, 0, 1), mt.RandShiftIntensity(5, prob=1)]
    )
    data = md.ImageDataset([pair["image"] for pair in scans], labels=labels, transform=chain)
    ((_, classes),) = DataLoader(data, batch_size=4, device="cpu", collate_fn=collate)
    assert np.array_equal(classes, labels)
    same_as_monai(data, collate_fn=collate)
