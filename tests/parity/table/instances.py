"""The transforms that describe the objects of a label."""

from types import SimpleNamespace

import numpy as np
import torch
from monai.transforms.intensity import array
from monai.utils import optional_import

from tests.parity.table.row import Row


def _regions(mask):
    for label in np.unique(mask[mask > 0]):
        coords = np.argwhere(mask == label)
        yield SimpleNamespace(label=label, coords=coords, centroid=coords.mean(0))


if not optional_import("skimage")[1]:  # MONAI needs scikit-image only for this
    # Its filters stay the placeholder that says that the package is missing.
    array.skimage = SimpleNamespace(measure=SimpleNamespace(regionprops=_regions), filters=array.skimage)


class InstancesRow(Row):
    """Its masks have scattered instances, lone pixels and negative values."""

    def samples(self, form, rank):
        return [image[:1] for image in super().samples(form, rank)]


ROWS = [
    Row("BoundingRect", forms=("dict",), reads_back=True),
    Row("ComputeHoVerMaps", keys=("label",), ranks=(2,), forms=("dict",)),
    InstancesRow("ComputeHoVerMaps", {"dtype": "float64"}, ranks=(2,), forms=("array",), dtype=torch.int32),
]
