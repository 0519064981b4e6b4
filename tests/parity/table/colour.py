"""`ColorJitter`, and the steps that pathology chains put around it."""

import colorsys
from unittest import mock

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

from tests.parity.harness import AFFINE
from tests.parity.table.row import PerKey, Row

RANGES = {"brightness": (0.6, 1.4), "contrast": (0.3, 1.7), "saturation": (0.5, 1.5), "hue": (-0.3, 0.3)}


class ColorJitter:
    """Passes for torchvision's, which need not be installed. It follows the definitions, for floats in [0, 1].

    Given a `seed`, it leaves the global generator alone.
    """

    __module__ = "torchvision.transforms.transforms"

    def __init__(self, seed=None, **ranges):
        vars(self).update(dict.fromkeys(RANGES) | ranges, seed=seed)

    def __reduce__(self):
        return _rebuilt, (vars(self),)

    def get_params(self, *ranges):
        own = {}
        if self.seed is not None:
            own, self.seed = {"generator": torch.Generator().manual_seed(self.seed)}, self.seed + 1
        return torch.randperm(4, **own), *(one and torch.empty(()).uniform_(*one, **own).item() for one in ranges)

    def __call__(self, image):
        order, *factors = self.get_params(*(getattr(self, name) for name in RANGES))
        image = image.numpy()
        for step in order.tolist():
            if factors[step] is not None and step < 3:
                grey = np.tensordot([0.2989, 0.587, 0.114] if len(image) == 3 else [1], image, 1)
                other = (0, grey.mean(), grey)[step]
                image = (other + factors[step] * (image - other)).clip(0, 1)
            elif factors[step] is not None and len(image) == 3:
                hue, *others = np.vectorize(colorsys.rgb_to_hsv)(*image)
                image = np.array(np.vectorize(colorsys.hsv_to_rgb)((hue + factors[step]) % 1, *others))
        return torch.from_numpy(image)


ColorJitter.get_params.__module__ = ColorJitter.__module__


def _rebuilt(attributes):
    return ColorJitter(**attributes)


def with_stand_in(kind, *keys, **arguments):
    with mock.patch("monai.transforms.utility.array.optional_import", return_value=(ColorJitter, True)):
        return kind(*keys, name="ColorJitter", **arguments)


def photo(seed, channels=3, size=(9, 7), dtype=torch.float32):
    """Noise with black, white and grey pixels, and with channels that tie."""
    image = torch.rand(channels, *size, generator=torch.Generator().manual_seed(seed))
    image[:, 0], image[:, 1], image[:2, 2] = image[0, 0].clone(), image[:, 1].round(), image[0, 2].clone()
    return MetaTensor((image * 255 if dtype is torch.uint8 else image).to(dtype), affine=AFFINE.clone())


class JitterRow(Row):
    def transform(self, form, rank):
        return with_stand_in(self.kind(form), *[self.keys] * (form == "dict"), seed=0, **self.arguments)

    def samples(self, form, rank):
        images = [photo(seed, dtype=self.dtype) for seed in range(5)]
        return [{"image": one, "label": photo(9, 1)} for one in images] if form == "dict" else images


class ToMetaTensorRow(Row):
    def samples(self, form, rank):
        return list(map(mt.FromMetaTensord(self.keys), super().samples(form, rank)))


ROWS = [
    JitterRow("TorchVision", RANGES, ranks=(2,)),
    JitterRow("RandTorchVision", {"hue": (-0.5, 0.5), "contrast": (0.5, 2)}, ranks=(2,), dtype=torch.float64),
    Row("FromMetaTensor", forms=("dict",), inverse=False),
    Row("FromMetaTensor", {"data_type": PerKey(["numpy", "tensor"])}, forms=("dict",), inverse=False, reads_back=True),
    ToMetaTensorRow("ToMetaTensor", forms=("dict",)),
]
