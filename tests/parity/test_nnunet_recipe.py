"""The nnU-Net-style example, and the benchmark's copy of its chain."""

import subprocess
import sys
from pathlib import Path
from runpy import run_path

import monai.transforms as mt
import pytest

from monai_gpu import BatchCompose
from monai_gpu.bench.batches import nnunet_steps
from tests.parity.harness import assert_same, check_parity, scan

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "nnunet_recipe.py"
PATCH = (16, 32, 16)
SAMPLES = [scan((26, 40, 25), seed) for seed in range(6)]


def test_the_example_runs_with_no_step_falling_back(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["image (2, 1, 32, 32, 32) targets [32, 16, 8, 4, 2]"] * 2


def test_its_chain_equals_monai_but_for_the_noise():
    augmentation = run_path(str(EXAMPLE))["augmentation"]
    check_parity(
        lambda: [step for step in augmentation(PATCH) if not isinstance(step, mt.RandGaussianNoised)], SAMPLES, range(4)
    )


def test_the_benchmark_times_the_chain_of_the_example():
    makers = run_path(str(EXAMPLE))["augmentation"], nnunet_steps
    assert_same(*(BatchCompose(make(PATCH), strict=True).set_random_state(0)(SAMPLES * 8) for make in makers))
