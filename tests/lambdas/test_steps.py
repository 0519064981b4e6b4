"""What `Lambda` does besides calling its function, and which functions are left to MONAI."""

import argparse
import random
import types
from functools import partial

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from monai_gpu import BatchCompose
from tests.parity.harness import KEYS, assert_same, assert_untouched, check_parity, independent, scan, stock_batch

SAMPLES = [scan((6, 7), seed) | {"box": [seed, 2]} for seed in range(4)]
LIMIT = 5
CALLS = [0]
SETTINGS = types.SimpleNamespace(values=3, calls=CALLS, generator=random)
TABLES = {"calls": CALLS, "classes": {2: 1, 3: 1}, "generator": random}


@pytest.mark.parametrize(
    "step",
    [
        mt.Lambdad("label", lambda x: 0),
        mt.Lambdad("label", lambda x: x.shape[1:], overwrite="size"),
        mt.Lambdad("label", lambda x: x > 0, overwrite="mask"),
        mt.Lambdad(KEYS, lambda x: x * 2, overwrite=("grade", False)),
        mt.Lambdad(("image", "absent", "label"), (torch.neg, abs, lambda x: x[0]), allow_missing_keys=True),
        mt.Lambdad(("grade", "name"), (lambda grade: grade - 1, lambda name: int(name.split()[1]))),
        mt.Lambdad("grade", lambda grade: ["a", "b"][grade % 2].upper()),
        mt.Lambdad("box", lambda box: np.array(box, dtype=np.float32)),
        mt.Lambdad("grade", torch.tensor, overwrite="target"),
        mt.RandLambdad(("grade", "image"), lambda x: 3 - x, prob=0.5),
    ],
    ids="constant shape new_key other_key missing plain string list tensor gated_number".split(),  # noqa: SIM905
)
def test_keys_and_items_of_all_kinds(step):
    check_parity(lambda: [mt.Flipd(KEYS), step, mt.RandFlipd("image", 0.5)], SAMPLES, seeds=(0,))


def test_a_list_that_the_function_writes_to_is_copied():
    def shift(box):
        box[0] += 1
        return box

    check_parity(lambda: [mt.Lambdad("box", shift)], SAMPLES)


def counts_in_a_list(x):
    CALLS[0] += 1
    return x + CALLS[0]


def counts_in_a_default(x, calls=CALLS):
    alias = calls
    alias += [1]
    return x + len(calls)


def counts_in_a_global(x):
    global LIMIT  # noqa: PLW0603
    LIMIT += 1
    return x + LIMIT


def counts_in_an_attribute(x):
    counts_in_an_attribute.values[0] += 1
    return x + counts_in_an_attribute.values[0]


counts_in_an_attribute.values = CALLS


def counts_in_a_namespace(x):
    SETTINGS.calls[0] += 1
    return x + SETTINGS.calls[0]


def counts_in_an_entry(x):
    TABLES["calls"][0] += 1
    return x + TABLES["calls"][0]


def imports(x):
    import random

    return x + random.random()


def catches(x):
    try:
        return x + float(x.max())
    except ValueError:
        return x


def writes_through_a_view(x):
    channel = x[0]
    channel *= 2
    return x


def returns_an_earlier_view(x):
    same = x.numpy()
    x += 1
    return same


def doubles(x):
    x *= 2
    return x + 1


UNFUSED = {
    "may write to `CALLS`": counts_in_a_list,
    "may write to `calls`": counts_in_a_default,
    "assigns to `LIMIT`": counts_in_a_global,
    "is `counts_in_an_attribute`": counts_in_an_attribute,
    "imports `random`": imports,
    "has a `try`": catches,
    "uses `random`": lambda x: x + random.random(),
    "uses `.rand_like`": lambda x: x + torch.rand_like(x),
    "uses `.random`": lambda x: x + np.random.rand(),
    "uses `.append`": lambda x: CALLS.append(1) or x + len(CALLS),
    "uses `SETTINGS`": lambda x: (SETTINGS if x.ndim else x).values * x + 2 * x,
    "may write to `SETTINGS`": counts_in_a_namespace,
    "may write to `TABLES`": counts_in_an_entry,
    "uses `hasattr`": lambda x: x + hasattr(x, "meta"),
    "looks at the device": lambda x: x + (x.device.type == "cpu"),
    "looks at the": lambda x: x + (torch.device("cpu") == x.device),
    "`isin` with a number": lambda x: np.isin(x, [0.1, 2]),
    "`clamp_` in a way": lambda x: torch.clamp_(x, 0, 1),
    "`reshape` in a way": lambda x: np.reshape(x, (6, -1), order="F").copy(),
    "returns a NumPy scalar": np.max,
    "uses `.affine`": lambda x: x + x.affine[0, 0],
    "uses `.normal_`": partial(lambda scale, x: x.normal_(0, scale), 2),
    "needs the values": lambda x: x if x.max() > 79.5 else -x,
    "needs the values of": lambda x: x + len(f"{x.max()}"),
    "picks voxels by their values": lambda x: x[x > -100],
    "array of which it has a view": writes_through_a_view,
    "writes to an array": returns_an_earlier_view,
    "an array of its own": lambda x: x * torch.tensor([2.0]),
    "returns a Tensor of its own": lambda x: torch.tensor([1, 2]),
    "`relu` in a way": lambda x: torch.nn.functional.relu(x, inplace=True),
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_any_other_function_runs_as_in_monai_and_says_why(reason, monkeypatch):
    def run(function):
        CALLS[:] = [0]
        monkeypatch.setitem(globals(), "LIMIT", 5)
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return function(SAMPLES), CALLS.copy(), LIMIT

    step, before = mt.Lambdad("image", UNFUSED[reason]), independent(SAMPLES)
    assert_same(run(BatchCompose([step])), run(partial(stock_batch, step)))
    assert_untouched(SAMPLES, before)
    with pytest.raises(RuntimeError, match=f"because its function.*{reason}"):
        BatchCompose([step], strict=True)(SAMPLES)


@pytest.mark.parametrize("function", [doubles, lambda x: x, lambda x: x.float()], ids=["writes", "same", "no cast"])
@pytest.mark.parametrize("overwrite", [False, "copy"])
def test_an_item_that_is_not_overwritten_still_shows_what_happened_to_it(function, overwrite):
    check_parity(lambda: [mt.Lambdad("image", function, overwrite=overwrite)], SAMPLES, seeds=(0,), strict=False)


def test_a_key_that_an_earlier_function_of_the_step_wrote():
    step = mt.Lambdad(KEYS, lambda x: x + 1, overwrite=("label", True))
    check_parity(lambda: [step], SAMPLES, seeds=(0,), strict=False)


def test_variables_are_read_for_each_batch(monkeypatch):
    channels, sign = [0], 0.0
    step = mt.Lambdad("image", lambda x: x[channels].clip(max=LIMIT) + 1 / (x[:1].abs() + 1) * sign)
    ours = BatchCompose([step], strict=True)
    for limit, channels[0], sign in ((5, 0, 1), (7, 0, 1), (7, 1, 1), (7, 0, 1), (7, 0, 0.5)):  # noqa: B007
        monkeypatch.setitem(globals(), "LIMIT", limit)
        assert_same(ours(SAMPLES), stock_batch(step, SAMPLES))


def test_settings_in_a_namespace_are_read_for_each_batch():
    args = argparse.Namespace(top=0, generator=random)
    step = mt.Lambdad("image", lambda x: x.clip(max=args.top) + SETTINGS.values)
    ours = BatchCompose([step], strict=True)
    for args.top in (5, 7):
        assert_same(ours(SAMPLES), stock_batch(step, SAMPLES))


def test_references_in_a_bundle():
    def steps():
        step = {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: np.array(x).reshape(*@size) * @gain"}
        parser = ConfigParser({"size": [2, 7, 6], "gain": 3, "other": {"_target_": "RandFlip"}, "step": step})
        parser.get_parsed_content("other")
        return [parser.get_parsed_content("step")]

    check_parity(steps, SAMPLES, seeds=(0,))


def test_a_table_that_a_writing_function_only_reads():
    def renumber(label):
        result = torch.zeros_like(label)
        for old, new in classes.items():
            result[label == old] = new
        for old in classes:
            result[label == old + 1] = classes[old] + 1
        return result

    step, classes = mt.Lambdad("label", renumber), {1: 4}
    ours = BatchCompose([step], strict=True)
    for classes[2] in (5, 7):
        assert_same(ours(SAMPLES), stock_batch(step, SAMPLES))


def test_a_variable_that_another_step_sets_for_each_sample():
    shift = 0

    def note(sample):
        nonlocal shift
        shift = sample["grade"] * 10
        return sample

    check_parity(lambda: [note, mt.Lambdad("image", lambda x: x + shift)], SAMPLES, seeds=(0,), strict=False)


def test_functions_that_are_given_state_later_take_turns():
    def run(function):
        random.seed(0)
        return function(SAMPLES)

    steps = [mt.Lambdad("image", abs), mt.Lambdad("label", abs)]
    ours = BatchCompose(steps)
    ours(SAMPLES)
    for step in steps:
        step.func = (lambda x: x + random.random(),)
    assert_same(run(ours), run(partial(stock_batch, mt.Compose(steps))))


def test_steps_after_a_change_of_axes():
    def steps():
        resize, turn = mt.Resized(KEYS, (8, 8), mode="nearest"), mt.RandRotate90d(KEYS, 0.5)
        return [mt.Lambdad(KEYS, lambda x: x.squeeze(-1)), resize, turn, mt.Lambdad(KEYS, lambda x: x[0][None])]

    check_parity(steps, [scan((6, 7 + seed, 1), seed) for seed in range(3)], seeds=(0,), inverse=True)


def test_a_loop_over_many_classes():
    def renumber(label):
        result = torch.zeros_like(label)
        for number in range(40):
            label[label == number + 50] = number
            result[label == number] = 40 - number
        return result

    check_parity(lambda: [mt.Lambdad(KEYS, renumber)], SAMPLES, seeds=(0,))


def test_an_error_is_the_functions_own():
    with pytest.raises(IndexError, match=r"(?s)index 5 is out of bounds.*Lambdad\(image\) on sample 0"):
        BatchCompose([mt.Lambdad("image", lambda x: x[5])])(SAMPLES)
    with pytest.raises(ZeroDivisionError, match=r"(?s)Lambdad\(grade\) on sample 2"):
        BatchCompose([mt.Lambdad("grade", lambda grade: 1 / (grade - 2))])(SAMPLES)
