import pickle
import re
from pathlib import Path

import pytest
import torch

from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced
from monai_gpu.tracing.registry import LOWERINGS
from tests.backends.engines import ENGINES
from tests.parity.harness import KEYS, assert_same, check_parity
from tests.parity.table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore:inverse has been called", "ignore::RuntimeWarning:triton")
each_row = pytest.mark.parametrize("row", ROWS, ids=str)
STOCK = {kind for kind in LOWERINGS if kind.__module__.startswith("monai.")}


def cases(row):
    return [(form, rank) for form in row.forms for rank in row.ranks]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@each_row
def test_same_seed_same_batch_and_inverse(row, seed):
    for form, rank in cases(row):
        samples = row.samples(form, rank)
        check_parity(lambda: [row.transform(form, rank)], samples, [seed], inverse=row.inverse)  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@each_row
def test_every_backend(row, engine):
    for form, rank in cases(row):
        options = {"seeds": (2,), "backend": engine.name, "device": str(engine.device)}
        options["strict"] = not (engine.device.type == "cuda" and row.name == "MaskIntensity" and row.reads_back)
        check_parity(lambda: [row.transform(form, rank)], row.samples(form, rank), **options)  # noqa: B023


@each_row
def test_a_pickled_chain_goes_on_with_the_same_draws(row):
    form, rank = cases(row)[-1]
    samples, ours = row.samples(form, rank), BatchCompose([row.transform(form, rank)]).set_random_state(3)
    ours(samples)
    twin = pickle.loads(pickle.dumps(ours))
    assert_same(twin(samples), ours(samples))


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if not ("device" in row.arguments or row.reads_back or row.name == "LoadImage")],
    ids=str,
)
@pytest.mark.parametrize(
    "part", [slice(-1, None), pytest.param(slice(-1), marks=pytest.mark.slow)], ids=["last", "others"]
)
def test_the_tail_never_reads_from_the_device(row, part):
    """The meta device holds no values, so any sync raises, as does a stray CPU tensor."""
    for form, rank in cases(row)[part]:
        samples = row.samples(form, rank)
        boundary = CopyToDeviced(KEYS, "meta") if form == "dict" else CopyToDevice("meta")
        want = BatchCompose([row.transform(form, rank)]).set_random_state(0)(samples)
        got = BatchCompose([boundary, row.transform(form, rank)], strict=True).set_random_state(0)(samples)
        for key in set(KEYS) & set(want) if form == "dict" else [None]:
            a, b = (got, want) if key is None else (got[key], want[key])
            assert (a.device, a.shape, a.dtype) == (torch.device("meta"), b.shape, b.dtype)


@pytest.mark.slow
@each_row
def test_the_default_device_changes_nothing(row):
    """The meta device stands in for a GPU. What lands there by default cannot be read."""
    for form, rank in cases(row):
        samples = row.samples(form, rank)
        plain, moved = (BatchCompose([row.transform(form, rank)]).set_random_state(0) for _ in range(2))
        with torch.device("meta"):
            got = moved(samples)
            pickle.dumps(got)  # which reads its history
        assert_same(got, plain(samples))


def test_every_lowering_has_a_row():
    assert {row.kind(form) for row in ROWS for form in row.forms} == STOCK


def test_the_manual_lists_exactly_the_lowered_transforms():
    page = (Path(__file__).parents[2] / "docs" / "transforms.md").read_text(encoding="utf-8")
    table = page.split("## Fused transforms")[1].split("\n## ")[0]
    listed = set()
    for first_cell in re.findall(r"^\|([^|]*)\|", table, re.MULTILINE):
        for name, both in re.findall(r"`(\w+)(\(d\))?`", first_cell):
            listed |= {name, name + "d"} if both else {name}
    assert listed == {kind.__name__ for kind in STOCK}
