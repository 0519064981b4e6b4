"""The first seeds of the generator. `python -m tests.data.programs` runs as many more as you like."""

import pytest

from tests.data.programs.running import against_monai, against_unbroken_run
from tests.data.programs.writing import write_program


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scans")


def check(compare, seeds, folder):
    sources = {seed: write_program(seed, resumable=compare is against_unbroken_run) for seed in seeds}
    verdicts = {seed: compare(source, folder) for seed, source in sources.items()}
    reports = [f"Seed {seed}:\n{sources[seed]}\n{one.difference}" for seed, one in verdicts.items() if one.difference]
    assert not reports, "\n\n".join(reports)
    assert sum(not one.is_valid for one in verdicts.values()) <= 1 + len(seeds) // 100, "MONAI must run nearly all"
    assert sum(one.is_cut for one in verdicts.values()) > len(seeds) / 2, "most programs must test a boundary"


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 180), marks=pytest.mark.slow)], ids=str)
def test_programs_get_monais_batches(seeds, folder):
    check(against_monai, seeds, folder)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 60), marks=pytest.mark.slow)], ids=str)
def test_resumed_programs_go_on_as_unbroken_ones(seeds, folder):
    check(against_unbroken_run, seeds, folder)


PROGRAM = """
is_ours = DataLoader.__module__.startswith("monai_gpu")
data = records(images(4, 4, 2, "float32", "meta"), images(4, 4, 2, "uint8", "meta"))
loader, EPOCHS = DataLoader(md.Dataset(data), batch_size=2), 1

def before_epoch(epoch):
    seed_globals(0)

def after_step(epoch, step, batch):
    if is_ours: {fault}
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("batch['image'][1, 0, 2, 3] += 0.01", "got ['image']: sums"),
        ("batch['label'] = batch['label'].long()", "['label'].dtype"),
        ("batch['image'] = batch['image'].as_tensor()", "the class of ['image']"),
        ("batch['image'].affine[1, 0, 3] = 1", "['image'].affine"),
        ("del batch['age']", "the keys of it"),
        ("batch['name'].pop()", "the length of ['name']"),
        ("np.random.rand()", "the draws of the end"),
        ("return True", "where the batch of epoch 0, step 1 was due"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_planted_fault_is_reported(fault, words, folder):
    assert words in against_monai(PROGRAM.format(fault=fault), folder).difference
