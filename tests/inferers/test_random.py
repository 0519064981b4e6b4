"""Random scans, chains and windows against MONAI. `python -m tests.inferers.test_random START COUNT` runs more."""

import random
import sys
from unittest import mock

import monai.transforms as mt
import pytest

from monai_gpu.inferers import stitching
from tests.inferers.common import LABELS, batch_of, compare, is_streamed, orders, scan


def random_step(rng, rank):
    def sizes(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    spacing = {"padding_mode": rng.choice(["border", "zeros", "reflection"]), "align_corners": rng.random() < 0.3}
    codes = "".join(rng.choice(pair) for pair in rng.sample(LABELS[:rank], rank))
    steps = [
        mt.Spacingd("image", [rng.uniform(0.7, 2.5) for _ in range(rank)], **spacing),
        mt.Spacingd("image", [rng.choice([1.0, 1.5, 2.0]) for _ in range(rank)]),
        mt.Orientationd("image", codes, labels=LABELS),
        mt.Resized(
            "image", sizes(8, 36), mode=rng.choice(["area", "nearest", "trilinear" if rank > 2 else "bilinear"])
        ),
        mt.Zoomd("image", rng.uniform(0.7, 1.4)),
        mt.CenterSpatialCropd("image", sizes(6, 30)),
        mt.SpatialPadd("image", sizes(10, 50), rng.choice(["symmetric", "end"])),
        mt.ResizeWithPadOrCropd("image", sizes(8, 40)),
        mt.Flipd("image", rng.randrange(rank)),
        mt.Rotate90d("image", rng.randint(1, 3), tuple(rng.sample(range(rank), 2))),
    ]
    return rng.choice(steps)


def run(seed):
    rng = random.Random(seed)
    rank = rng.choice([2, 3])
    crop = [mt.CropForegroundd("image", "image")] * (rng.random() < 0.6)
    before = mt.Compose([*crop, *(random_step(rng, rank) for _ in range(rng.randint(1, 3)))])
    spacing = [rng.choice([-1, 1]) * rng.choice([0.8, 1.0, 2.0]) for _ in range(rank)]
    size = [rng.randint(8, 24 if rank > 2 else 70) for _ in range(rank)]
    images = batch_of(before, scan(size, seed, spacing, rng.choice([0, 2, 7])))
    options = {
        "roi_size": [rng.randint(max(side // 4, 2), side + 2) for side in images.shape[2:]],
        "sw_batch_size": rng.randint(1, 9),
        "overlap": rng.choice([0, 0.25, 0.5, [rng.uniform(0, 0.8) for _ in range(rank)]]),
        "mode": rng.choice(["constant", "gaussian"]),
    }
    with mock.patch.object(stitching, "_TILE_ON_CPU", rng.choice([2_000, 20_000, 1 << 22])):
        explanation = compare(rng.choice(list(orders(before).values())), images, **options)
    is_turned = any(type(step) is mt.Rotate90d for step in before.transforms)  # whose affine leans by a rounding error
    assert is_streamed(explanation) or (is_turned and "oblique" in explanation), explanation


@pytest.mark.parametrize("seed", range(40))
def test_random_jobs_equal_monai(seed):
    run(seed)


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:])
    stitching._FEW_SCORES = failures = 0
    for number in range(start, start + count):
        try:
            run(number)
        except Exception as error:
            failures += 1
            print(number, repr(error))
    sys.exit(failures > 0)
