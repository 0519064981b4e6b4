"""nnU-Net's training augmentation in stock MONAI steps, all of them fused.

    python examples/nnunet_recipe.py --patch 128

It differs from nnU-Net's own where a stock step cannot say the same:

- Each axis has its own zoom, and contrast, gamma and resolution are drawn for all channels together.
- Labels are sampled by nearest neighbour and padded with the background, so there is no -1 to replace.
- nnU-Net blurs or coarsens half of the channels of a chosen sample. Here half as many samples are chosen.
"""

import argparse
import math

import numpy as np
import torch
from monai import transforms as mt
from monai.data import CacheDataset, create_test_image_3d

from monai_gpu import DataLoader

KEYS = ("image", "label")


def augmentation(patch, levels=5):
    """From an oversized patch to `patch`, with "label_1", "label_2"... each at half the size of the one before."""
    turn, zoom = {"rotate_range": (math.radians(30),) * 3}, {"scale_range": ((-0.3, 0.4),) * 3}
    warps = [
        mt.RandAffined(KEYS, patch, prob=1.0, mode=("bilinear", "nearest"), padding_mode="zeros", **ranges)
        for ranges in (turn, zoom, turn | zoom)
    ]
    pyramid = {f"label_{level}": [side >> level for side in patch] for level in range(1, levels)}
    return [
        # A turn and a zoom, each one time in five, and never more than one interpolation.
        mt.OneOf([mt.CenterSpatialCropd(KEYS, patch), *warps], weights=(0.64, 0.16, 0.16, 0.04)),
        mt.RandGaussianNoised("image", prob=0.1, std=0.1),
        mt.RandGaussianSmoothd("image", (0.5, 1.0), (0.5, 1.0), (0.5, 1.0), prob=0.1),
        mt.RandScaleIntensityd("image", 0.25, prob=0.15, channel_wise=True),
        mt.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        mt.RandSimulateLowResolutiond("image", prob=0.125, downsample_mode="nearest-exact", zoom_range=(0.5, 1.0)),
        mt.RandAdjustContrastd("image", prob=0.1, gamma=(0.7, 1.5), invert_image=True, retain_stats=True),
        mt.RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5), retain_stats=True),
        *(mt.RandFlipd(KEYS, prob=0.5, spatial_axis=axis) for axis in range(3)),
        mt.CopyItemsd("label", times=len(pyramid), names=list(pyramid)),
        *(mt.Resized(name, size, mode="nearest-exact") for name, size in pyramid.items()),
        mt.CastToTyped(["label", *pyramid], torch.int16),
    ]


def main(side):
    oversized = round(side * 1.6)  # so that a turn or a zoom finds image, not padding
    rng = np.random.RandomState(0)
    pairs = [create_test_image_3d(*[2 * side] * 3, rad_max=side // 3, rad_min=2, random_state=rng) for _ in range(4)]
    chain = mt.Compose(
        [
            mt.EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
            mt.NormalizeIntensityd("image"),
            mt.CastToTyped("label", torch.uint8),
            mt.SpatialPadd(KEYS, oversized),
            mt.RandCropByPosNegLabeld(KEYS, "label", oversized, pos=1, neg=2),  # a third are centred on foreground
            *augmentation((side,) * 3),
        ]
    )
    dataset = CacheDataset([dict(zip(KEYS, pair, strict=True)) for pair in pairs], chain, progress=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for batch in DataLoader(dataset, batch_size=2, device=device, strict=True):  # a step that fell back would raise
        targets = [batch["label"], *(batch[f"label_{level}"] for level in range(1, 5))]
        print("image", tuple(batch["image"].shape), "targets", [target.shape[-1] for target in targets])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patch", type=int, default=32, help="voxels a side, a multiple of 16")
    main(parser.parse_args().patch)
