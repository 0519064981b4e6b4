"""`ColorJitter`, and the steps that pathology chains put around it."""

import monai.transforms as mt
import torch
from monai.data import MetaTensor
from torchvision.transforms import ColorJitter

from tests.parity.harness import AFFINE
from tests.parity.table.row import PerKey, Row

RANGES = {"brightness": (0.6, 1.4), "contrast": (0.3, 1.7), "saturation": (0.5, 1.5), "hue": (-0.3, 0.3)}


class OwnDraws:
    """`ColorJitter.get_params` from seeds of its own, so that two chains draw alike whichever of them runs first."""

    seed = 0

    def __call__(self, *ranges):
        self.seed += 1
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self.seed)
            return ColorJitter.get_params(*ranges)


def jitter(kind, *keys, **ranges):
    return kind(*keys, name="ColorJitter", **ranges)


def photo(seed, channels=3, size=(9, 7), dtype=torch.float32):
    """Noise with black, white and grey pixels, and with channels that tie."""
    image = torch.rand(channels, *size, generator=torch.Generator().manual_seed(seed))
    image[:, 0], image[:, 1], image[:2, 2] = image[0, 0].clone(), image[:, 1].round(), image[0, 2].clone()
    return MetaTensor((image * 255 if dtype is torch.uint8 else image).to(dtype), affine=AFFINE.clone())


class JitterRow(Row):
    def transform(self, form, rank):
        step = jitter(self.kind(form), *[self.keys] * (form == "dict"), **self.arguments)
        (step.trans.trans if form == "dict" else step.trans).get_params = OwnDraws()
        return step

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
