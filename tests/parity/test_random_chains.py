"""Seeded random chains, which put every kind of op beside every other."""

import os
import random

import monai.transforms as mt
import pytest
import torch

from tests.parity.harness import KEYS, check_parity, scan

QUICK, ALL = 25, int(os.environ.get("MONAI_GPU_RANDOM_CHAINS", "300"))
MODES = ("bilinear", "nearest")


def _crop(rng, rank):
    size = [rng.randint(5, 12) for _ in range(rank)]
    return rng.choice(
        [
            mt.RandSpatialCropd(KEYS, size),
            mt.CenterSpatialCropd(KEYS, size),
            mt.ResizeWithPadOrCropd(KEYS, size, mode=rng.choice(["constant", "edge"])),
            mt.SpatialPadd(KEYS, [side + 8 for side in size], mode=rng.choice(["constant", "edge", "symmetric"])),
            mt.SpatialPadd(KEYS, 14, value=3),
            mt.DivisiblePadd(KEYS, 4),
            mt.Resized(KEYS, size, mode=(rng.choice(["area", "linear"]), rng.choice(["nearest", "nearest-exact"]))),
        ]
    )


def _geometry(rng, rank):
    padding = rng.choice(["zeros", "border", "reflection"])
    return rng.choice(
        [
            mt.RandFlipd(KEYS, 0.7, rng.randrange(rank)),
            mt.RandAxisFlipd(KEYS, 0.7),
            mt.Rotate90d(KEYS, rng.randint(1, 3), tuple(rng.sample(range(rank), 2))),
            mt.RandRotated(KEYS, 1.0, 0.4, 0.4, prob=0.8, mode=MODES, padding_mode=padding),
            mt.RandAffined(KEYS, None, 0.8, (0.3,) * rank, None, (2,) * rank, (0.2,) * rank, MODES, padding),
            mt.RandZoomd(KEYS, 0.8, 0.7, 1.4, mode=(rng.choice(["area", "linear"]), "nearest")),
        ]
    )


def _intensity(rng, rank):
    per_channel = rng.random() < 0.5
    return rng.choice(
        [
            mt.RandShiftIntensityd("image", 5, prob=0.8, channel_wise=per_channel),
            mt.RandScaleIntensityd("image", 0.3, prob=0.8, channel_wise=per_channel),
            mt.RandStdShiftIntensityd("image", 0.5, prob=0.8, channel_wise=per_channel),
            mt.RandScaleIntensityFixedMeand("image", 0.5, prob=0.8, preserve_range=True),
            mt.NormalizeIntensityd("image", channel_wise=per_channel),
            mt.ScaleIntensityd("image", 0, 50, channel_wise=per_channel),
            mt.RandAdjustContrastd("image", 0.8, (0.7, 1.5), retain_stats=per_channel),
            mt.RandGaussianSmoothd("image", prob=0.8),
            mt.CastToTyped(KEYS, rng.choice([(torch.float64, torch.int64), (torch.float32, torch.uint8)])),
        ]
    )


def _artefact(rng, rank):
    padding, turn = rng.choice(["zeros", "border", "reflection"]), {"rotate_range": (0.3,) * rank, "prob": 0.8}
    # Without a magnitude, an elastic step is exact. Its field is still made, and carried through the later steps.
    elastic = mt.Rand2DElasticd if rank == 2 else mt.Rand3DElasticd
    return rng.choice(
        [
            mt.RandBiasFieldd("image", coeff_range=(-0.2, 0.2), prob=0.8),
            mt.RandGibbsNoised("image", 0.8, (0.0, 0.5)),
            mt.RandHistogramShiftd("image", (3, 8), prob=0.8),
            mt.RandGaussianSharpend("image", alpha=(1, 5), prob=0.8),
            mt.RandRicianNoised("image", 0.8, mean=3.0, std=0.0),
            mt.RandSimulateLowResolutiond("image", 0.8, upsample_mode="bilinear" if rank == 2 else "trilinear"),
            mt.RandCoarseDropoutd(KEYS, 3, 4, rng.random() < 0.7, 2, prob=0.8),
            mt.RandCoarseDropoutd("image", 3, 4, rng.random() < 0.7, prob=0.8),
            mt.RandGridDistortiond(KEYS, 3, 1.0, 0.3, MODES, padding),
            elastic(KEYS, (3, 4), (0, 0), mode=MODES, padding_mode=padding, **turn),
        ]
    )


def _other(rng, rank):
    options = [_geometry(rng, rank) for _ in range(2)] + [_intensity(rng, rank)]
    options = [step for step in options if not isinstance(step, mt.Rotate90d)] or [mt.Flipd(KEYS)]
    return rng.choice(
        [
            lambda: mt.Lambdad("image", lambda image: image.mul_(2)),
            lambda: mt.Compose(options),
            lambda: mt.OneOf(options),
            lambda: mt.SomeOf(options, num_transforms=(0, len(options))),
            lambda: mt.RandomOrder(options),
        ]
    )()


def random_chain(seed, rank):
    rng = random.Random(seed)
    kinds = rng.choices([_crop, _geometry, _intensity, _artefact, _other], [2, 4, 3, 3, 1], k=rng.randint(2, 7))
    steps = [kind(rng, rank) for kind in kinds]
    if rng.random() < 0.3:
        steps.insert(rng.randrange(len(steps)), mt.RandSpatialCropSamplesd(KEYS, 9, num_samples=2))
    if rng.random() < 0.2:
        steps.insert(0, mt.RandCropByPosNegLabeld(KEYS, "label", 10, image_key="image"))
        steps = [step for step in steps if not isinstance(step, mt.RandSpatialCropSamplesd)]
    return steps


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)])
def test_a_random_chain_equals_monai(seed):
    rank = 2 + seed % 2
    samples = [scan((37, 30) if rank == 2 else (14, 19, 12), index) for index in range(3)]
    if any(isinstance(step, mt.MultiSampleTrait) for step in random_chain(seed, rank)):
        for sample in samples:  # MONAI's patches all write to this one array as they are cut
            del sample["image"].meta["pixdim"], sample["label"].meta["pixdim"]
    backend = "torch" if seed % 5 == 4 else None
    check_parity(lambda: random_chain(seed, rank), samples, seeds=(seed,), strict=False, backend=backend)
