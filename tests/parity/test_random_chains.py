"""Seeded random chains and batches. `tests/parity/fuzz` makes and compares them, and has a long mode."""

import pytest

from monai_gpu import BatchCompose
from tests.parity.fuzz import compare
from tests.parity.fuzz.cases import FEATURES, Case, feature_of
from tests.parity.fuzz.compare import Comparison, comparison_for
from tests.parity.fuzz.samples import Image

ON_CUDA, ALL = 2 * len(FEATURES), 12 * len(FEATURES)
SEEDS = [
    pytest.param(n, id=f"{n}-{feature_of(n)}", marks=[pytest.mark.slow] * (n >= len(FEATURES))) for n in range(ALL)
]


def check(comparison):
    print(comparison.case)
    comparison.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_equals_monai(seed):
    check(comparison_for(seed, backend="torch" if seed % 4 == 3 else None))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(ON_CUDA))
def test_a_random_chain_on_cuda_equals_monai(seed):
    check(comparison_for(seed, device="cuda"))


def one_wild_voxel(chain, batch):
    batch["image"][2, 0, 20, 20] += 1


def exchanged_rows(chain, batch):
    voxels = batch["image"].as_tensor()
    voxels[[1, 2]] = voxels[[2, 1]]


def exchanged_histories(chain, batch):
    batch["image"].applied_operations.reverse()


def one_draw_too_many(chain, batch):
    chain.transforms[0].R.rand()


@pytest.mark.parametrize("fault", [one_wild_voxel, exchanged_rows, exchanged_histories, one_draw_too_many])
def test_the_comparison_finds_a_fault(fault, monkeypatch):
    class Faulty(BatchCompose):
        def __call__(self, data):
            batch = super().__call__(data)
            fault(self, batch)
            return batch

    steps = "RandRotated('image', 1.0, prob=0.5, mode='nearest')", "RandShiftIntensityd('image', 5, prob=0.5)"
    comparison = Comparison(Case(0, steps, ({"image": Image((1, 40, 40), "float32", "MetaTensor", "plain")},) * 5))
    comparison.check()
    monkeypatch.setattr(compare, "BatchCompose", Faulty)
    with pytest.raises(AssertionError, match="'image'"):
        comparison.check()
