"""`monai_gpu.Compose` against MONAI's."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import monai.data as md
import monai.transforms as mt
import pytest
import torch
from monai.bundle import ConfigParser

from monai_gpu import BatchCompose, Compose, CopyToDeviced, ThreadDataLoader
from monai_gpu.bench import fusing
from monai_gpu.engine.single import gain, stretch
from monai_gpu.engine.single.samples import SampleFallbacks
from monai_gpu.lowering.utility.lambdas import LAMBDAS, only_computes
from monai_gpu.tracing.registry import draws_dense_field
from tests.parity.harness import KEYS, assert_same, assert_same_but_for_ties, assert_untouched, independent, scan
from tests.parity.table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore:inverse has been called")
SIZE, SHIPPED_START = (14, 18, 11), gain.START


@pytest.fixture
def fused(monkeypatch):
    """Has even the smallest images fused, and lists the steps of each stretch that was."""
    stretches, run = [], stretch.Stretch.fuse

    def watched(self, *arguments):
        stretches.append([type(step.transform).__name__ for step in self.steps])
        return run(self, *arguments)

    monkeypatch.setattr(gain, "START", -100)
    monkeypatch.setattr(stretch.Stretch, "fuse", watched)
    return stretches


def negate(sample):
    return sample | {"image": -sample["image"]}


def steps():
    return [
        mt.ScaleIntensityRanged("image", -20, 80, 0.0, 1.0, clip=True),
        mt.SpatialPadd(KEYS, (16, 16, 16)),
        mt.RandSpatialCropSamplesd(KEYS, 9, 2),
        mt.RandFlipd(KEYS, 0.5),
        negate,
        mt.OneOf([mt.RandShiftIntensityd("image", 0.1, prob=1), mt.RandAxisFlipd(KEYS, 1)]),
    ]


def both(make, sample, call=None, calls=3, **options):
    """Compare some calls, and return our last result."""

    def results(kind):
        chain = kind(make(), **options).set_random_state(1)
        return [chain(independent(sample), **call or {}) for _ in range(calls)]

    got = results(Compose)
    assert_same_but_for_ties(got, lambda: results(mt.Compose))
    return got[-1]


def test_the_steps_around_a_function_are_fused(fused):
    assert len(both(steps, scan(SIZE))) == 2
    assert fused[:2] == [["ScaleIntensityRanged", "SpatialPadd", "RandSpatialCropSamplesd", "RandFlipd"], ["OneOf"]]


def compare_row(row):
    """Compare each form of a row with MONAI's. Gives the steps that we ran."""
    for form in row.forms:
        sample, step = row.samples(form, row.ranks[-1])[0], row.transform(form, row.ranks[-1])
        before = independent(sample)
        got = Compose([step]).set_random_state(1)(sample)
        assert_untouched([sample], [before])
        assert_same_but_for_ties(got, partial(stock_result, row, form))
        yield step


def stock_result(row, form):
    rank = row.ranks[-1]
    return mt.Compose([row.transform(form, rank)]).set_random_state(1)(independent(row.samples(form, rank)[0]))


def is_left_to_monai(step):
    """The rows that docs/compose.md says are never fused on one sample."""
    return (
        draws_dense_field(step) or gain.only_rearranges(step) or (isinstance(step, LAMBDAS) and not only_computes(step))
    )


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_every_lowering(row, fused, monkeypatch):
    monkeypatch.setattr(SampleFallbacks, "__call__", lambda _, step, group, reason, unpack: pytest.fail(reason))
    for step in compare_row(row):
        assert fused == ([] if is_left_to_monai(step) else [[type(step).__name__]])
        fused.clear()


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_every_lowering_under_the_rule_on_sizes(row):
    assert list(compare_row(row))


NO_CHANGE = [
    mt.MapLabelValued("image", [1, 2], [1, 2]),
    mt.Flipd("image", ()),
    mt.Rotate90d("image", 4),
    mt.Zoomd("image", 1),
    mt.RandZoomd("image", 1.0, 1, 1),
    mt.Resized("image", (-1, -1, -1)),
    mt.SpatialPadd("image", 1),
    mt.BorderPadd("image", 0),
    mt.DivisiblePadd("image", 1),
    mt.ResizeWithPadOrCropd("image", -1),
    mt.CenterSpatialCropd("image", -1),
    mt.Spacingd("image", -1),
    mt.Transposed("image", (0, 1, 2, 3)),
    mt.RepeatChanneld("image", 1),
    mt.RemoveRepeatedChanneld("image", 1),
    mt.ConcatItemsd("image", "image"),
    mt.CastToTyped("image"),
    mt.EnsureTyped("image"),
    mt.Identityd("image"),
    mt.Activationsd("image"),
    mt.AsDiscreted("image"),
    mt.Lambdad("image", lambda x: x * 1),
    mt.MeanEnsembled(["image", "image"], "image"),
]


def shares_memory(kind, steps, sample):
    got = kind(steps)(sample := independent(sample))
    got = got[0] if isinstance(got, list) else got
    return {
        key
        for key, item in got.items()
        for given in sample.values()
        if isinstance(item, torch.Tensor) and isinstance(given, torch.Tensor)
        if item.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
    }


def unfired(row):
    return replace(row, arguments=row.arguments | {"prob": 0.0}).transform("dict", row.ranks[-1])


@pytest.mark.parametrize(
    ("step", "sample"),
    [pytest.param(step, scan(SIZE), id=type(step).__name__) for step in NO_CHANGE]
    + [
        pytest.param(unfired(row), row.samples("dict", row.ranks[-1])[0], id=row.name)
        for row in {row.name: row for row in ROWS if "prob" in row.arguments and "dict" in row.forms}.values()
    ],
)
def test_a_result_shares_no_memory_with_its_input_where_monai_copies(step, sample, fused):
    crop = mt.CenterSpatialCropd("image", 9)
    turned = sample | {"image": sample["image"].transpose(1, 2).contiguous().transpose(1, 2)}
    for steps, given in ([step], sample), ([step], turned), ([crop, step], sample), ([step, crop], sample):
        if len(steps) == 1 or not hasattr(step, "box_keys"):
            assert shares_memory(Compose, steps, given) <= shares_memory(mt.Compose, steps, given)


@pytest.mark.parametrize(
    "call", [{"start": 1, "end": 4}, {"end": 2}, {"start": 2, "end": 2}, {"threading": True}], ids=str
)
def test_arguments_of_a_call(call, fused):
    both(steps, scan(SIZE), call=call)


@pytest.mark.parametrize("call", [{"start": -1}, {"start": None}, {"end": 9}, {"start": 3, "end": 2}], ids=str)
def test_a_wrong_range_is_refused(call):
    with pytest.raises(ValueError, match=r"'start'|'end'"):
        Compose(steps())(scan(SIZE), **call)


@pytest.mark.parametrize("lazy", [True, None])
def test_lazy_steps_are_left_to_monai(lazy, fused):
    def make():
        turn = mt.RandRotated(KEYS, 0.5, prob=1, lazy=True)
        return [turn, mt.Zoomd(KEYS, 1.2, lazy=True), mt.ShiftIntensityd("image", 1), mt.Flipd(KEYS)]

    both(make, scan(SIZE), lazy=lazy, overrides={"label": {"mode": "nearest"}})
    assert fused[0] == ["ShiftIntensityd"] + ["Flipd"] * (lazy is None)


def test_noise_has_monais_values(fused):
    both(lambda: [mt.RandGaussianNoised("image", 1, std=30), mt.Flipd(KEYS)], scan(SIZE))
    assert fused[0] == ["Flipd"]


def test_lists_and_tuples(fused):
    image = scan(SIZE)["image"]
    both(lambda: [mt.RandFlip(0.5), mt.ShiftIntensity(1)], [image, scan(SIZE, 1)["image"]])
    both(lambda: [mt.RandFlip(0.5), mt.ShiftIntensity(1)], (image, scan(SIZE, 1)["image"]))
    both(lambda: [torch.add, mt.ShiftIntensity(1)], (image, image), map_items=False, unpack_items=True)
    crop = [mt.RandSpatialCropSamples(9, 2), mt.RandSpatialCropSamples(5, 2), mt.RandFlip(0.5)]
    assert len(both(lambda: copy.deepcopy(crop), image, map_items=2)[1]) == 2


@pytest.mark.parametrize(("side", "expected"), [(8, []), (140, [["ScaleIntensityRanged"]])])
def test_a_step_is_fused_only_on_images_that_gain(side, expected, fused, monkeypatch):
    monkeypatch.setattr(gain, "START", SHIPPED_START)
    Compose([mt.ScaleIntensityRanged("image", 0, 1, 0, 1), dict, mt.ShiftIntensityd("image", 1)])(
        {"image": torch.zeros(1, side, side, side)}
    )
    assert fused == expected


def test_every_class_of_cost_is_measured():
    assert {gain.cost_class(make("image")) for make in fusing.STEPS} == set(gain.SAVINGS)


def test_log_stats(capsys):
    Compose(steps(), log_stats="the_captured_log")(scan(SIZE))
    assert "upcoming 'SpatialPadd'" in capsys.readouterr().out


@pytest.mark.parametrize("inner", [mt.Compose, Compose])
def test_nested_chains_and_flatten(inner, fused):
    def make(kind=inner):
        first, *others = steps()
        return [first, kind(others)]

    want = mt.Compose(make(mt.Compose)).set_random_state(0)(scan(SIZE))
    assert_same(Compose(make()).set_random_state(0)(scan(SIZE)), want)
    assert_same(mt.Compose(make()).set_random_state(0)(scan(SIZE)), want)
    assert_same(BatchCompose(make()).set_random_state(0)([scan(SIZE)])["image"], md.list_data_collate([want])["image"])
    assert ["SpatialPadd", "RandSpatialCropSamplesd", "RandFlipd"] in fused
    flat = Compose(make()).flatten()
    assert (type(flat), len(flat.transforms), len(Compose(make()))) == (Compose, 6, 6)


def test_steps_that_were_swapped_are_noticed(fused):
    inner = mt.Compose([mt.ShiftIntensity(1)])
    chain = Compose([mt.ShiftIntensity(1), inner])
    assert chain(torch.zeros(1, 4, 4)).max() == 2
    inner.transforms = (mt.ShiftIntensity(5),)
    assert chain(torch.zeros(1, 4, 4)).max() == 6
    chain.transforms = [mt.ShiftIntensity(3)]
    assert chain(torch.zeros(1, 4, 4)).max() == 3
    chain.transforms.append(mt.ShiftIntensity(1))
    assert chain(torch.zeros(1, 4, 4)).max() == 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, independent])
def test_a_copy_goes_on_with_the_same_draws(duplicate, fused):
    chain = Compose(steps()).set_random_state(0)
    chain(scan(SIZE))
    twin = duplicate(chain)
    assert type(twin) is Compose
    assert_same(twin(scan(SIZE)), chain(scan(SIZE)))
    assert len(pickle.dumps(chain)) < len(pickle.dumps(mt.Compose(chain.transforms))) + 100


def test_a_stock_chain_can_run_as_ours_for_a_time(fused):
    chain, twin = (mt.Compose(steps()).set_random_state(0) for _ in range(2))
    chain.__class__ = Compose
    assert_same(chain(scan(SIZE)), twin(scan(SIZE)))
    chain.__class__ = mt.Compose
    assert fused
    assert b"monai_gpu" not in pickle.dumps(chain)
    assert_same(copy.deepcopy(chain)(scan(SIZE)), twin(scan(SIZE)))


def test_only_what_monai_copies_is_copied(fused):
    sample = scan(SIZE) | {"other": torch.ones(1, 4, 4)}
    before = independent(sample)
    got = Compose([mt.CenterSpatialCropd(KEYS, 100), mt.CopyItemsd("label", names="twin"), mt.Flipd("image")])(sample)
    assert got["other"] is sample["other"]
    assert got["label"].data_ptr() == sample["label"].data_ptr()
    got["twin"] += 1
    got["image"] += 1
    for patch in Compose([mt.EnsureTyped("other"), mt.RandSpatialCropSamplesd(KEYS, 4, 2)])(sample):
        patch["other"] += 1
    assert_untouched([sample], [before])


def test_an_error_is_wrapped_as_monai_does(fused):
    with pytest.raises(RuntimeError, match=r"applying transform .*Flipd") as caught:
        Compose([mt.ShiftIntensityd("image", 1), mt.Flipd("mask")])(scan(SIZE))
    assert isinstance(caught.value.__cause__, KeyError)


def test_on_a_device(fused):
    got = Compose([CopyToDeviced(KEYS, "meta"), *steps()])(scan(SIZE))
    assert (got[0]["image"].device.type, got[0]["label"].shape) == ("meta", (1, 9, 9, 9))


def test_several_threads_at_once(fused):
    chain, samples = Compose(steps()[:2]), [scan(SIZE, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(chain, samples)), list(map(mt.Compose(steps()[:2]), samples)))


DATASETS = {
    "plain": md.Dataset,
    "cache": lambda *given: md.CacheDataset(*given, num_workers=2, progress=False),
    "smart": lambda *given: md.SmartCacheDataset(*given, cache_num=2, shuffle=False, progress=False),
    "persistent": lambda *given: md.PersistentDataset(*given, cache_dir=None),
    "first steps": lambda *given: md.CacheNTransDataset(*given, 1, cache_dir=None),
    "iterable": md.IterableDataset,
}


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=list(DATASETS))
def test_in_every_dataset_and_loader(dataset, fused, forked):
    def batches(kind, loader, workers):
        chain = kind(steps()).set_random_state(0)
        source = dataset([scan(SIZE, seed) for seed in range(3)], chain)
        return list(loader(source, batch_size=2, num_workers=workers, generator=torch.Generator().manual_seed(0)))

    assert_same(batches(Compose, md.DataLoader, 1), batches(mt.Compose, md.DataLoader, 1))
    assert_same(batches(Compose, ThreadDataLoader, 0), batches(mt.Compose, ThreadDataLoader, 0))
    assert fused


def test_in_a_bundle_and_in_invertd(fused):
    pad = {"_target_": "SpatialPadd", "keys": list(KEYS), "spatial_size": 20}
    chain = ConfigParser({"it": {"_target_": "monai_gpu.Compose", "transforms": [pad]}}).get_parsed_content("it")
    padded = chain({"image": scan(SIZE)["image"], "label": scan(SIZE)["label"]})
    restored = mt.Invertd("pred", chain, "image")(padded | {"pred": padded["image"].clone()})["pred"]
    assert type(chain) is Compose
    assert torch.equal(restored.as_tensor(), scan(SIZE)["image"].as_tensor())
