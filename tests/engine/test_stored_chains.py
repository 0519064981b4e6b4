"""Release 0.1.0 pickled `chains()` into the file, with MONAI 1.6 and NumPy 2: never make that anew."""

import pickle
import subprocess
import sys
from pathlib import Path

import monai
import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_gpu as mg

FILE = Path(__file__).with_name("chains_0.1.0.pickle")
KEYS = ("image", "label")

pytestmark = pytest.mark.skipif(
    monai.__version__ < "1.6" or np.__version__ < "2", reason="older libraries cannot read their own part of the file"
)


def chains():
    def steps():
        return [
            mg.CopyToDeviced(KEYS, "cpu"),
            mg.RandValidCropd(KEYS, "label", (48, 48)),
            mg.RandRotateFlipd(KEYS, 0.3, prob=1.0, mode=("bilinear", "nearest")),
            mt.RandShiftIntensityd("image", 0.5, prob=1.0),
            mg.RandErased("image", prob=1.0),
        ]

    mixing = [mg.RandCopyPasted(*KEYS, classes=2), mg.RandCutMixd(KEYS), mg.RandMixUpd("image")]
    return mg.Compose(steps()).set_random_state(1), mg.BatchCompose(steps() + mixing, lazy=True).set_random_state(2)


def results(single, batched):
    images = torch.rand(3, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    samples = [{"image": image, "label": (image > 0.2).to(torch.uint8)} for image in images]
    return single(samples[0]), batched(samples)


def test_they_draw_as_new_ones_with_their_seeds():
    stored = pickle.loads(FILE.read_bytes())
    assert list(map(type, stored)) == [mg.Compose, mg.BatchCompose]
    torch.testing.assert_close(results(*stored), results(*chains()), rtol=0, atol=0)


@pytest.mark.slow
def test_they_open_before_the_package_is_imported():
    program = "import pickle, sys; print(*(type(one).__name__ for one in pickle.load(sys.stdin.buffer)))"
    done = subprocess.run([sys.executable, "-c", program], input=FILE.read_bytes(), capture_output=True, check=True)
    assert done.stdout.split() == [b"Compose", b"BatchCompose"]
