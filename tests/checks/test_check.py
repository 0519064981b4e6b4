import copy
import itertools
import random

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import Dataset, MetaTensor

from monai_gpu import BatchCompose, Compose, CopyToDeviced, check, extend
from monai_gpu.backends import selftest, torch_backend
from monai_gpu.checks import advice, machine
from monai_gpu.checks.trials import make_trial
from monai_gpu.utils.errors import InputError
from tests.data.simulated_cuda import simulated_gpu

CPU = torch.device("cpu")


def items(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [{"image": torch.rand(1, *shape, generator=generator)} for shape in shapes or [(8, 8)] * 2]


def said(report, topic):
    return " ".join(line.text for line in report.lines if line.topic == topic)


def add_call_count():
    """A function that no seed controls."""
    calls = itertools.count()
    return lambda image: image + next(calls)


def test_passes_times_and_explains_without_touching_its_arguments():
    flip = mt.RandFlipd("image", 0.5)
    chain, data = mt.Compose([mt.NormalizeIntensityd("image"), CopyToDeviced("image"), flip]), items()
    states = copy.deepcopy(flip.R).rand(), torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    report = check(chain, data, device="cpu")
    assert report
    assert report.speedup > 0
    assert "RandFlipd" in said(report, "plan")
    assert (flip.R.rand(), flip.prob, chain.transforms[1].device) == (states[0], 0.5, None)
    assert torch.equal(torch.get_rng_state(), states[1])
    assert random.getstate() == states[2]
    assert np.array_equal(np.random.get_state()[1], states[3])
    assert torch.equal(data[0]["image"], items()[0]["image"])


def test_names_the_step_at_which_results_part():
    report = check(
        [mt.ScaleIntensityd("image"), mt.RandFlipd("image"), mt.Lambdad("image", add_call_count()), mt.Flipd("image")],
        items(),
    )
    assert not report
    assert report.speedup is None
    assert "100.00% of voxels differ" in said(report, "values")
    assert "step 2, Lambdad" in said(report, "cause")


def test_finds_a_fault_in_a_step_that_rarely_fires():
    rare = mt.RandLambdad("image", add_call_count(), prob=1e-9)
    report = check([rare], items())
    assert [line.topic for line in report.lines if line.passed is False] == ["prob=1", "batches"]


def blobs(shape):
    label = torch.zeros(1, *shape)
    label[(0, *[slice(5, 8)] * len(shape))] = 1
    return [{**item, "label": label} for item in items(shape, shape)]


def elastic_then_crop(rank, mode="bilinear"):
    keys = "image", "label"
    bend = mt.Rand2DElasticd(keys, (4, 4), (1, 2), mode=mode) if rank == 2 else mt.Rand3DElasticd(keys, (3, 4), (1, 2))
    return [bend, mt.RandCropByPosNegLabeld(keys, "label", (3,) * rank, 1, 0, num_samples=4)]


def with_residue(rank):
    """Which sizes and values meet a quirk depends on the CPU's rounding."""
    bend = mt.Rand2DElastic((4, 4), (1, 2), prob=0) if rank == 2 else mt.Rand3DElastic((3, 4), (1, 2), prob=0)
    cases = (blobs((side, 12, 11)[:rank]) for side in range(11, 60))
    return next(data for data in cases if bend(data[0]["label"]).count_nonzero() > 3**rank)


def magnified(**options):
    images = (torch.full((2, side, 31), step / 10) for side in range(33, 40) for step in range(1, 10))
    return next(image for image in images if mt.NormalizeIntensity(**options)(image.clone()).any())


def skull_stripped(warp):
    """A case in which `warp` spreads a residue, which depends on the size and the CPU's rounding."""
    for side in range(11, 60):
        image = torch.zeros(1, side, side + 2, side)
        image[:, 3:-3, 3:-3, 3:-3].uniform_(300, 800, generator=torch.Generator().manual_seed(side))
        warped = copy.deepcopy(warp)({"image": image})["image"]
        if ((warped != 0) & (warped.abs() < 0.01)).sum() > side**2 / 4:
            return [mt.RandFlipd("image", 0), warp, mt.NormalizeIntensityd("image", nonzero=True)], [{"image": image}]
    raise AssertionError(f"{warp} leaves no residue")


CONSTANT, BY_CHANNEL = [{"image": magnified()}], {"nonzero": True, "channel_wise": True}
QUIRKS = [
    ([mt.RandFlipd("image"), mt.NormalizeIntensityd("image")], CONSTANT, "NormalizeIntensityd meets a constant image"),
    ([mt.RandFlip(), mt.NormalizeIntensity(**BY_CHANNEL)], [magnified(**BY_CHANNEL)], "constant"),
    (elastic_then_crop(2), with_residue(2), "RandCropByPosNegLabeld takes that for foreground"),
    (elastic_then_crop(2), with_residue(2), 'Give labels mode="nearest"'),
    (elastic_then_crop(3), with_residue(3), "Rand3DElasticd resamples even when it does not fire"),
    (*skull_stripped(mt.RandRotated("image", 0.3, prob=1)), "NormalizeIntensityd takes that for foreground"),
    (*skull_stripped(mt.Rotated("image", (0, 0.3, 0), align_corners=True)), "Rotated resamples axes that it leaves"),
    (*skull_stripped(mt.RandAffined("image", prob=1, scale_range=(0.1, 0, 0))), "RandAffined resamples axes"),
    (*skull_stripped(mt.Affined("image", translate_params=(2, 1, 1))), "Affined resamples axes"),
    (*skull_stripped(mt.Rand3DElasticd("image", (3, 4), (1, 2), prob=0)), "even when it does not fire"),
]


@pytest.mark.parametrize(("steps", "data", "text"), QUIRKS)
def test_names_monais_quirks_and_passes(steps, data, text):
    report = check(steps, data, batches=2)
    assert report, report
    assert text in said(report, "quirk")


@pytest.mark.parametrize("more", [[], [mt.Lambdad("image", add_call_count())]])
def test_a_blend_that_rounds_to_zero_on_one_side_is_no_difference_and_hides_none(more):
    """As in a CT, whose whole numbers lie on both sides of 0."""
    scan = torch.randint(-4, 9, (1, 31, 29, 23), generator=torch.Generator().manual_seed(0)).float()
    item = {"image": MetaTensor(scan, torch.diag(torch.tensor([3.0, 3, 3, 1])))}
    steps = [CopyToDeviced("image"), mt.Spacingd("image", [1.5] * 3), mt.NormalizeIntensityd("image", nonzero=True)]
    report = check([*steps, *more], [item], batch_size=1, batches=1)
    assert "step 3, Lambdad" in said(report, "cause") if more else report, report
    assert ("nonzero=False" in said(report, "note")) == (not more)


def test_the_stock_side_of_our_compose_is_monais(tmp_path):
    chain = Compose([mt.RandFlipd("image"), mt.OneOf([Compose([mt.ShiftIntensityd("image", 1.0)])])])
    with make_trial(Dataset(items(), chain), "cpu", None, None, 1, 0, tmp_path).running_stock() as stock:
        (chain,) = stock.chains
    assert type(chain) is type(chain.transforms[1].transforms[0]) is mt.Compose


def test_names_monais_background_of_a_uint8_label_and_passes(monai_finds_background):
    monai_finds_background.undo()
    label = torch.ones(9, 9, dtype=torch.uint8).tril()[None]
    report = check([mt.RandCropByPosNegLabeld("label", "label", 3, num_samples=8)], [{"label": label}], batches=2)
    assert report, report
    assert "takes all of it for background" in said(report, "quirk")


def test_a_quirk_hides_no_other_difference():
    report = check([*QUIRKS[0][0], mt.Lambdad("image", add_call_count())], CONSTANT)
    assert not report
    assert "constant image" in said(report, "quirk")
    assert "step 2, Lambdad" in said(report, "cause")


def test_names_no_quirk_where_there_is_none():
    steps = [*elastic_then_crop(2, "nearest"), mt.NormalizeIntensityd("image"), mt.Lambdad("image", add_call_count())]
    report = check(steps, blobs((21, 19)), batches=1)
    assert not report
    assert not said(report, "quirk")


def test_a_crash_on_our_side_is_a_failure():
    @extend.lowering(Crashd := type("Crashd", (Keepd,), {}))
    def crash(transform, images):
        raise ZeroDivisionError("by zero")

    report = check([CopyToDeviced("image"), Crashd("image")], items())
    assert not report
    assert "by zero" in said(report, "values")


class Keepd(mt.MapTransform):
    def __call__(self, data):
        return dict(data)


class LoseLesiond(Keepd):
    """Its fused form erases class 1."""


extend.lowering(LoseLesiond)(lambda _, images: [image.replace(1, 1, 0) for image in images])


def test_a_lost_lesion_is_a_difference_however_small():
    label = torch.zeros(1, 40, 40, 40)
    label[0, 20, 20, 20:22] = 1
    report = check([CopyToDeviced("label"), LoseLesiond("label")], [{"label": label}], batches=1)
    assert "4 of 128000 voxels differ, at no tie" in said(report, "values")
    assert "step 1, LoseLesiond" in said(report, "cause")
    with pytest.raises(AssertionError, match="2 of 64000 voxels differ, at no tie"):
        extend.assert_same(LoseLesiond("label"), [{"label": label}])


def test_leaves_out_dense_fields_wherever_they_are_and_says_so():
    either = mt.OneOf([mt.RandGaussianNoised("image", 1.0), mt.RandFlipd("image", 1.0)], (0.7, 0.3))
    report = check([either], items())
    assert report
    assert "RandGaussianNoised is left out" in said(report, "note")


def test_a_step_that_draws_from_a_global_generator_gets_the_same_draws():
    assert check([mt.RandFlipd("image"), mt.Lambdad("image", lambda image: image + np.random.rand())], items())


def test_caches_nested_chains_up_to_their_first_random_step():
    inner = mt.Compose([mt.NormalizeIntensityd("image"), mt.RandSpatialCropd("image", 4)])
    plan = said(check([mt.ScaleIntensityd("image"), inner], items((8, 8), (9, 7))), "plan")
    assert [line.split("(")[0].strip() for line in plan.splitlines() if "[cached]" in line] == [
        "ScaleIntensityd",
        "NormalizeIntensityd",
    ]


def test_takes_the_steps_of_a_batch_compose():
    assert "RandFlipd" in said(check(BatchCompose([mt.RandFlipd("image")]), items()), "plan")


def test_array_transforms():
    report = check(mt.RandFlip(0.5), [item["image"].numpy() for item in items()])
    assert report
    assert "RandFlip" in said(report, "plan")


def test_several_crops_before_the_boundary():
    assert check([mt.RandSpatialCropSamplesd("image", 4, 3), CopyToDeviced("image"), mt.RandFlipd("image")], items())


@pytest.mark.parametrize(
    ("chain", "data", "message"),
    [
        (
            [mt.RandFlipd("image")],
            items((8, 8), (9, 7)),
            "item 0, item 1: stock MONAI cannot make a batch .* batch size 1",
        ),
        ([mt.RandFlipd("image"), mt.Flipd("label")], items(), "item 0: step 1, Flipd, fails on it: .*label"),
        ([mt.LoadImaged("image")], [{"image": "absent.nii"}], "absent.nii: step 0, LoadImaged, fails"),
        ([mt.RandFlipd("image")], [{"image": "a.nii"}], "start with LoadImaged"),
    ],
)
def test_a_chain_that_stock_monai_cannot_run_is_an_error(chain, data, message):
    with pytest.raises(InputError, match=message):
        check(chain, data)


def test_a_stock_failure_that_only_the_timing_meets_is_not_put_down_to_us(monkeypatch):
    timed, time_loader = [], advice.time_loader
    monkeypatch.setattr(advice, "time_loader", lambda *args, **more: timed.append(1) or time_loader(*args, **more))
    tiring = mt.Lambdad("image", lambda image: 1 / 0 if timed else image)
    with pytest.raises(InputError, match=r"step 1, Lambdad, fails on it: division by zero"):
        check([CopyToDeviced("image"), tiring], items(), batches=1)


@pytest.mark.parametrize("arguments", [([mt.RandFlip()],), ([mt.RandFlip()], []), (None, items())])
def test_needs_both_a_chain_and_data(arguments):
    with pytest.raises(ValueError, match="list of items"):
        check(*arguments)


def test_the_ordering_check_notices_a_spoiled_and_a_missing_batch(monkeypatch):
    iterate = machine.ThreadDataLoader.__iter__

    def faulty(loader):
        batches = list(iterate(loader))
        batches[3]["image"][1, 0, 5, 5, 5] = -1
        return iter(batches[:-1])

    monkeypatch.setattr(machine.ThreadDataLoader, "__iter__", faulty)
    text, passed = machine.check_ordering("a slow loop", CPU)
    assert (text, passed) == (f"a slow loop: 2 of 30 batches were wrong or missing{machine.NO_STREAMS}", False)


@pytest.mark.parametrize("case", ["a slow loader", "a batch of the user's own type"])
def test_the_ordering_check_races_if_the_loop_does_not_wait_for_a_batch(case, monkeypatch):
    def races():
        with simulated_gpu() as gpu:
            assert machine.check_ordering(case, gpu.device) == (f"{case}: 6 batches arrived intact", True)
        return gpu.races

    monkeypatch.setattr(machine, "_BATCHES", {"cuda": 6})
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    monkeypatch.setattr("monai_gpu.backends.choose", lambda name, device: "torch")
    monkeypatch.setattr("monai_gpu.backends.provider", lambda name: lambda device: torch_backend)
    assert not races()
    monkeypatch.setattr("monai_gpu.data.device.streams.Handoff.accept", lambda handoff: handoff._batch)
    assert races()


@pytest.mark.slow
def test_a_wrong_backend_fails_the_machine(monkeypatch):
    monkeypatch.setattr(selftest, "difference", lambda name, device: "a warp is off")
    report = check(device="cpu")
    assert [line.text for line in report.lines if line.passed is False] == ["numba on cpu: a warp is off"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_this_machine(device):
    report = check(device=device)
    assert report, report
    assert {"backend", "ordering", "values"} <= {line.topic for line in report.lines if line.passed}
    assert ("not checked" in said(report, "cuda")) == (device == "cpu")
