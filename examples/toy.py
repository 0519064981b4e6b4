"""The task that the examples share: segment discs in small synthetic images."""

import numpy as np
from monai.data import CacheDataset, create_test_image_2d
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureChannelFirstd, RandFlipd, RandGaussianNoised, RandSpatialCropd

KEYS = ("image", "label")


def make_dataset(size=16):
    """Each item keeps its number under "id", so that the examples can show which process saw it."""
    rng = np.random.RandomState(0)
    pairs = [create_test_image_2d(48, 48, rad_max=9, num_seg_classes=1, random_state=rng) for _ in range(size)]
    chain = Compose(
        [
            EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
            RandSpatialCropd(KEYS, 32),
            RandFlipd(KEYS, prob=0.5),
            RandGaussianNoised("image", prob=0.5),
        ]
    )
    items = [{"id": i, "image": image, "label": label} for i, (image, label) in enumerate(pairs)]
    return CacheDataset(items, chain, progress=False)


def make_network():
    """A very small U-Net."""
    return UNet(spatial_dims=2, in_channels=1, out_channels=1, channels=(8, 16), strides=(2,))
