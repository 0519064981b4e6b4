"""The transforms that clean up or join predictions, and spikes in k-space."""

import torch
from monai.data import MetaTensor

from tests.parity.harness import AFFINE
from tests.parity.table.row import Row, intensity


class EnsembleRow(Row):
    """Both keys of its samples are predictions: scores, or with `num_classes` labels."""

    def samples(self, form, rank):
        generator, classes = torch.Generator().manual_seed(0), self.arguments.get("num_classes")
        shape = 1 if classes else 2, *self.sizes[rank]

        def prediction():
            scores = torch.rand(shape, generator=generator)
            return MetaTensor((scores * classes).floor() if classes else scores, AFFINE.clone())

        return [{key: prediction() for key in self.keys} for _ in range(3)]


def of_label(name, **arguments):
    return Row(name, arguments, keys=("label",), forms=("dict",), reads_back=True)


ROWS = [
    of_label("KeepLargestConnectedComponent"),
    Row("KeepLargestConnectedComponent", {"applied_labels": 1, "connectivity": 1}, reads_back=True),
    of_label("FillHoles", connectivity=1),
    Row("FillHoles", {"applied_labels": 1}, reads_back=True),
    of_label("RemoveSmallObjects", min_size=40),
    Row("RemoveSmallObjects", {"min_size": 5, "independent_channels": False}, reads_back=True),
    EnsembleRow("MeanEnsemble", {"output_key": "mean"}, forms=("dict",)),
    EnsembleRow("MeanEnsemble", {"output_key": "image", "weights": (0.9, 0.4)}, forms=("dict",)),
    EnsembleRow("MeanEnsemble", {"weights": [[1, 2], [5, 3]], "output_key": "mean"}, forms=("dict",)),
    EnsembleRow("VoteEnsemble", {"output_key": "label"}, forms=("dict",)),
    EnsembleRow("VoteEnsemble", {"output_key": "label", "num_classes": 3}, forms=("dict",)),
    intensity("RandKSpaceSpikeNoise", prob=0.7),
    intensity("RandKSpaceSpikeNoise", prob=0.7, intensity_range=(9, 11), channel_wise=False),
    intensity("RandKSpaceSpikeNoise", torch.float64, prob=1.0, intensity_range=((9, 11), (3, 4))),
]
