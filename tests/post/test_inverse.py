"""Inverses give what MONAI's give, fused."""

import copy
import math
import multiprocessing
import pickle
from functools import partial
from unittest import mock

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_gpu import BatchCompose, Compose, CopyToDeviced, RandRotateFlipd
from monai_gpu.core import executor
from monai_gpu.lowering.spatial import flips
from tests.backends.engines import ENGINES, INTERPRETED, TRITON_PARAM
from tests.parity.harness import (
    KEYS,
    assert_same,
    assert_same_but_for_ties,
    assert_untouched,
    independent,
    plain,
    scan,
    stock_batch,
)
from tests.post.fuzz import Case

MODES, SIZE = ("bilinear", "nearest"), (13, 18, 11)
ORIENT = partial(mt.Orientationd, KEYS, "PLI", labels=("LR", "PA", "IS"))
pytestmark = pytest.mark.filterwarnings("ignore:The chain is lazy", "ignore::RuntimeWarning:triton")


def usual(kind=mt.Compose):
    steps = [mt.CropForegroundd(KEYS, "image"), ORIENT(), mt.Spacingd(KEYS, (2.5, 2, 4), mode=MODES)]
    return kind([*steps, mt.DivisiblePadd(KEYS, 4)])


def predicted(chain, seed=0, classes=3, size=SIZE):
    sample = chain(scan(size, seed, channels=1))
    scores = torch.randn(classes, *sample["image"].shape[1:], generator=torch.Generator().manual_seed(seed))
    return independent(sample) | {"pred": MetaTensor(scores)}


def assert_as_monai(steps, sample):
    before = independent(sample)
    assert_same(Compose(steps)(sample), mt.Compose(steps)(independent(sample)))
    assert_untouched([sample], [before])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.slow) for start in (20, 40, 60, 80))])
def test_random_chains(start):
    outcomes = [Case(seed).run() for seed in range(start, start + 20)]
    assert outcomes.count("equal") >= 12


def everything():
    gated = [mt.RandRotated(KEYS, 0.4, prob=0.6, mode=MODES), mt.RandZoomd(KEYS, 0.6, mode=("trilinear", "nearest"))]
    return [
        mt.ToTensord(KEYS),
        mt.EnsureTyped(KEYS),
        mt.Lambdad(KEYS, abs),
        mt.NormalizeIntensityd("image"),
        *usual().transforms,
        mt.Transposed(KEYS, (0, 3, 1, 2)),
        mt.ResizeWithPadOrCropd(KEYS, 12),
        mt.OneOf([mt.Rotate90d(KEYS), Compose([mt.Flipd(KEYS, 0), mt.RandRotate90d(KEYS, 0.7)])]),
        mt.SomeOf([mt.RandFlipd(KEYS, 0.5), mt.RandAxisFlipd(KEYS, 0.5), mt.Zoomd(KEYS, 1.2, ("area", "nearest"))]),
        mt.RandomOrder(gated),
        mt.Affined(KEYS, 0.2, scale_params=1.1, mode=MODES),
        mt.RandAffined(KEYS, 11, 0.5, 0.3, mode=MODES),
        mt.Resized(KEYS, (9, 10, 8), mode=("trilinear", "nearest")),
        mt.RandSpatialCropd(KEYS, 7),
    ]


def test_a_collated_batch_is_undone_without_a_fallback():
    chain = mt.Compose(everything()[1:]).set_random_state(0)
    batch = BatchCompose(chain)([scan(SIZE, seed) for seed in range(4)])
    before, samples = independent(batch), decollate_batch(independent(batch))
    got = BatchCompose(chain, strict=True).inverse(batch)
    assert_same_but_for_ties(got, lambda: list_data_collate(list(map(chain.inverse, independent(samples)))))
    assert_untouched([batch], [before])
    assert not any(type(record) is dict for record in got["label"].applied_operations)


@pytest.mark.parametrize("engine", [one for one in ENGINES if one is not TRITON_PARAM or not INTERPRETED])
def test_test_time_augmentation(engine, monkeypatch):
    monkeypatch.setattr(executor, "CONTEST_VOXELS", 4000)
    chain = mt.Compose(
        [*usual().transforms, mt.RandAxisFlipd(KEYS, 0.7), mt.RandRotated(KEYS, 0.3, prob=0.5, mode=MODES)]
    )
    batch = BatchCompose(chain).set_random_state(1)([scan(SIZE, channels=1)] * 4)
    batch["pred"] = torch.cat([batch["image"].sin(), batch["image"].cos(), 1 - batch["image"].sin()], 1)
    steps = [mt.Activationsd("pred", softmax=True), mt.Invertd("pred", chain, "image", nearest_interp=False)]
    for own in steps, [*steps, mt.AsDiscreted("pred", argmax=True)]:
        got = BatchCompose([CopyToDeviced("pred", engine.device), *own], strict=True, backend=engine.name)(batch)
        assert_same(got, stock_batch(mt.Compose(own), decollate_batch(independent(batch))))


def test_a_batch_compose_can_be_the_transform():
    augment = BatchCompose([mt.RandAxisFlipd(KEYS, 1.0)])
    samples = [scan(SIZE, seed) for seed in range(3)]
    restored = BatchCompose([mt.Invertd("label", augment)], strict=True)(augment(samples))
    assert torch.equal(plain(restored["label"]), torch.stack([plain(sample["label"]) for sample in samples]))


@pytest.mark.parametrize("diagonal", [(1, 1, 1), (-1, 0.8, 2.5), (0.5, -0.75, 3)])
@pytest.mark.parametrize(
    "step",
    [
        mt.Spacingd("label", (1.5, 1.5, 2), mode="nearest"),
        mt.Compose([mt.Spacingd("label", 2, mode="nearest", align_corners=True), mt.Rotate90d("label")]),
        mt.Affined("label", scale_params=(2, 1.5, 1), translate_params=(0, 0, 0.5), mode="nearest"),
        mt.RandAffined("label", (21, 30, 15), 0.0, mode="nearest"),
        mt.Rotated("label", (0, 0, math.pi / 2), mode="nearest"),
        mt.Resized("label", (16, 14, 8), mode="nearest"),
    ],
    ids=lambda step: type(step).__name__,
)
def test_labels_on_ties_equal_monais_in_every_voxel(step, diagonal):
    affine = torch.diag(torch.tensor([*diagonal, 1.0], dtype=torch.float64))
    affine[:3, 3] = torch.tensor([-171.3, 20.1, 5.0])
    label = MetaTensor(torch.randint(9, (1, 24, 21, 16), generator=torch.Generator().manual_seed(0)).byte(), affine)
    chain = mt.Compose([step])
    sample = chain({"label": label})
    got = BatchCompose(chain, strict=True).inverse(list_data_collate([independent(sample)]))
    assert torch.equal(plain(got["label"])[0], plain(chain.inverse(sample)["label"]))


@pytest.mark.parametrize("kind", [mt.Compose, Compose])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"nearest_interp": (False, True), "to_tensor": False, "device": "cpu"},
        {"post_func": (lambda x: x[:1] + x.affine[0, 0], mt.ToNumpy())},
        {"meta_keys": ("a", "b"), "orig_meta_keys": ("name", "absent")},
    ],
)
def test_the_arguments_of_invertd(arguments, kind):
    chain = usual(kind)
    assert_as_monai([mt.Invertd(("pred", "label"), chain, ("image", "label"), **arguments)], predicted(chain))


@pytest.mark.parametrize("to_tensor", [True, False])
def test_to_tensor_is_undone_to_numpy(to_tensor):
    chain = mt.Compose([mt.ToTensord(KEYS), *usual().transforms])
    sample, step = predicted(chain), mt.Invertd("pred", chain, "image", to_tensor=to_tensor)
    assert_as_monai([step], sample)
    assert_same(Compose(chain.transforms).inverse(sample), chain.inverse(independent(sample)))
    assert "Invertd(pred)  fused" in BatchCompose([step]).explain([sample])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int64, torch.bool])
@pytest.mark.parametrize("nearest", [True, False])
def test_a_prediction_of_any_dtype(dtype, nearest):
    chain = usual()
    sample = predicted(chain)
    sample["pred"] = (sample["pred"] * 8).clamp(min=0).to(dtype)
    assert_as_monai([mt.Invertd("pred", chain, "image", nearest_interp=nearest)], sample)


@pytest.mark.parametrize("first", [[], [mt.Activationsd("pred", softmax=True)]])
def test_a_prediction_is_detached(first):
    chain = usual()
    sample = predicted(chain)
    steps = [*first, mt.Invertd("pred", chain, "image", nearest_interp=False)]
    want = mt.Compose(steps)(independent(sample))
    got = Compose(steps)(sample | {"pred": sample["pred"].requires_grad_() * 1})
    assert not got["pred"].requires_grad
    assert_same(got, want)


@pytest.mark.parametrize("options", [{}, {"log_stats": "a_log"}], ids=["fused", "unfused"])
@pytest.mark.parametrize("kind", [plain, lambda scores: scores.numpy()], ids=["tensor", "array"])
def test_a_prediction_without_metadata_is_undone_too(kind, options):
    chain = usual()
    sample, step = predicted(chain), mt.Invertd("pred", chain, "image")
    assert_same(Compose([step], **options)(sample | {"pred": kind(sample["pred"])}), step(sample))


def test_a_plain_tensor_of_another_size_is_left_alone_with_monais_warning():
    chain = usual()
    with pytest.warns(UserWarning, match="transform info of `image` is not available"):
        assert_as_monai([mt.Invertd("pred", chain, "image")], predicted(chain) | {"pred": torch.ones(3)})


def test_a_chain_may_undo_itself():
    chain = mt.Compose([mt.NormalizeIntensityd("image"), *usual().transforms])
    assert_as_monai([chain, mt.CopyItemsd("image", names="pred"), mt.Invertd("pred", chain, "image")], scan(SIZE))


class Doubling(mt.MapTransform, mt.InvertibleTransform):
    def __call__(self, data):
        return data | {key: self.push_transform(data[key] * 2) for key in self.key_iterator(data)}

    def inverse(self, data):
        for key in self.key_iterator(data):
            self.pop_transform(data[key].div_(2))
        return data


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("step", [Doubling("image"), RandRotateFlipd(KEYS, mode=MODES)], ids=["users", "ours"])
def test_another_inverse_falls_back_alone(step, place):
    steps = list(usual().transforms)
    chain = mt.Compose([*steps[:place], step, *steps[place:]])
    sample, invert = predicted(chain), mt.Invertd("pred", chain, "image", nearest_interp=False)
    assert_as_monai([invert], sample)
    before = independent(sample)
    assert_same(Compose(chain.transforms).inverse(sample), chain.inverse(independent(sample)))
    assert_untouched([sample], [before])
    text = BatchCompose([invert]).explain([sample])
    assert f"the inverse of {type(step).__name__}" in text
    assert "Invertd -> " in text
    with pytest.raises(RuntimeError, match=f"the inverse of {type(step).__name__}.* one sample at a time"):
        BatchCompose([invert], strict=True)([sample])


def causes(function, *arguments):
    with pytest.raises((RuntimeError, ValueError, KeyError)) as caught:
        function(*arguments)
    error, found = caught.value, []
    while error:
        found, error = [*found, (type(error), str(error).splitlines()[0].rstrip("'"))], error.__cause__
    return found


@pytest.mark.parametrize("damage", ["other chain", "no history", "no key", "no MetaTensor"])
def test_a_history_that_does_not_match_gives_monais_error(damage):
    chain = usual()
    other = usual() if damage == "other chain" else chain
    sample = predicted(other)
    if damage == "no history":
        sample["image"].applied_operations = []
    elif damage == "no key":
        del sample["label"]
    elif damage == "no MetaTensor":
        sample["label"] = plain(sample["label"])
    assert causes(Compose(chain.transforms).inverse, sample) == causes(chain.inverse, independent(sample))
    if damage in ("other chain", "no history"):
        steps = [mt.Invertd("pred", chain, "image")]
        ours, stock = causes(Compose(steps), sample), causes(mt.Compose(steps), sample)
        assert [kind for kind, _ in ours] == [kind for kind, _ in stock]
        assert ours[-1] == stock[-1]


@pytest.mark.parametrize("how", ["spawned", "cached"])
def test_records_of_another_process(how, monkeypatch):
    chain = usual()
    sample = predicted(twin := pickle.loads(pickle.dumps(chain)))
    want = twin.inverse(independent(sample))
    if how == "cached":
        sample = mt.reset_ops_id(sample)
    else:
        for module in multiprocessing, torch.multiprocessing:
            monkeypatch.setattr(module, "get_start_method", lambda allow_none=False: "spawn")
    assert_same(BatchCompose(chain, strict=True).inverse(list_data_collate([sample])), list_data_collate([want]))


@pytest.mark.parametrize("way", ["fused", "unfused", "batch", "cached"])
@pytest.mark.parametrize("place", [2, 4])
def test_invertd_undoes_the_steps_before_to_tensor(place, way):
    steps, options = list(usual().transforms), {"log_stats": "a_log"} if way == "unfused" else {}
    chain, without = Compose([*steps[:place], mt.ToTensord(KEYS), *steps[place:]], **options), usual()
    wanted = predicted(without)
    if way == "batch":
        sample = decollate_batch(BatchCompose(chain)([scan(SIZE, channels=1)] * 2))[1]
    elif way == "cached":
        sample = mt.reset_ops_id(independent(copy.deepcopy(chain)(scan(SIZE, channels=1))))
    else:
        sample = independent(chain(scan(SIZE, channels=1)))
    got = Compose([mt.Invertd("pred", chain, "image")])(sample | {"pred": wanted["pred"]})["pred"]
    assert torch.equal(plain(got), plain(mt.Invertd("pred", without, "image")(wanted)["pred"]))
    with pytest.raises(RuntimeError, match="ToTensord has erased"):
        Compose(chain.transforms).inverse(sample)


@pytest.mark.parametrize("after", [[], [mt.DivisiblePadd(KEYS, 8)]], ids=["alone", "with a step"])
@pytest.mark.parametrize("around", [lambda step: step, mt.Compose, mt.OneOf], ids=["bare", "Compose", "OneOf"])
def test_invertd_reaches_into_our_compose_inside_monais(around, after):
    crop, flip = mt.CenterSpatialCropd(KEYS, 6), mt.Flipd("label", allow_missing_keys=True)
    chain = mt.Compose([Compose([around(crop), flip]), *after], log_stats="a_log")
    assert mt.Invertd("pred", chain, "image")(predicted(chain))["pred"].shape == (3, *SIZE)
    assert (crop.allow_missing_keys, flip.allow_missing_keys) == (False, True)


@pytest.mark.parametrize("kind", [LookupError, TypeError, ValueError, RuntimeError])
def test_an_error_of_ours_is_not_taken_for_an_unsuited_history(kind, monkeypatch):
    chain = Compose([mt.Flipd(KEYS, 0)])
    sample = chain(scan(SIZE))
    monkeypatch.setattr(flips, "flip", mock.Mock(side_effect=kind("a fault of ours")))
    with pytest.raises(kind, match="a fault of ours"):
        chain.inverse(sample)


def test_a_cached_record_of_another_step_is_left_to_monai():
    sample = mt.reset_ops_id(mt.Flipd(KEYS, 0)(scan(SIZE)))
    steps = [mt.SpatialPadd(KEYS, 20)]
    assert causes(Compose(steps).inverse, sample) == causes(mt.Compose(steps).inverse, independent(sample))


def test_a_batch_of_tuples_is_undone_where_it_has_a_history():
    augment, images = BatchCompose([mt.RandAxisFlip(1.0), mt.SpatialPad(20)]), [scan(SIZE, n)["image"] for n in (0, 1)]
    restored, grades = augment.inverse(augment(list(zip(images, (3, 4), strict=True))))
    assert torch.equal(plain(restored), torch.stack(list(map(plain, images))))
    assert grades.tolist() == [3, 4]


def test_a_step_that_met_pending_operations_cannot_be_undone():
    chain = mt.Compose([mt.Flipd(KEYS, 0), mt.Flipd(KEYS, 1)])
    first, second = chain.transforms
    sample = second(first(scan(SIZE), lazy=True))
    batch = list_data_collate([sample := mt.lazy.functional.apply_pending_transforms(sample, None)])
    ways = [(Compose(chain.transforms).inverse, sample), (BatchCompose(chain).inverse, batch)]
    for function, data in *ways, (BatchCompose([mt.Invertd("label", chain)]), batch):
        with pytest.raises(RuntimeError, match="Unable to run inverse"):
            function(data)


@pytest.mark.parametrize("mode", MODES)
def test_a_rotation_with_aligned_corners_is_undone_from_an_axis_of_one_voxel(mode):
    chain = mt.Compose([mt.Rotated(KEYS, (0.3, 0.1, 0.2), mode=mode, padding_mode="zeros", align_corners=True)])
    sample = predicted(chain)
    sample["pred"] = MetaTensor(plain(sample["pred"])[:, :, :1].clone())
    assert_as_monai([mt.Invertd("pred", chain, "image", nearest_interp=False)], sample)
