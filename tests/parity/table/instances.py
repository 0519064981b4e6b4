"""The transforms that describe the objects of a label."""

import torch

from tests.parity.table.row import Row


class InstancesRow(Row):
    """Its masks have scattered instances, lone pixels and negative values."""

    def samples(self, form, rank):
        return [image[:1] for image in super().samples(form, rank)]


ROWS = [
    Row("BoundingRect", forms=("dict",), reads_back=True),
    Row("ComputeHoVerMaps", keys=("label",), ranks=(2,), forms=("dict",)),
    InstancesRow("ComputeHoVerMaps", {"dtype": "float64"}, ranks=(2,), forms=("array",), dtype=torch.int32),
]
