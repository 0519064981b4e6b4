"""Smooth fields, medians, shuffled holes, weighted crops and grids of patches."""

import torch

from tests.parity.harness import SIZES, scan
from tests.parity.table.row import ByRank, PerKey, Row, intensity

FIELD = {"spatial_size": ByRank([SIZES[2], SIZES[3]]), "rand_size": ByRank([(3, 4), (3, 2, 4)]), "prob": 0.7}
SMOOTH = ByRank(["bicubic", "trilinear"])
PATCH = {"patch_size": ByRank([(6, 5), (4, 7, 5)])}


class WeightedRow(Row):
    def transform(self, form, rank):
        size, weights = (6, 9, 5)[:rank], self.arguments["w_key"]
        if form == "dict":
            return self.kind(form)(self.keys, weights, size, 3)
        return self.kind(form)(size, 3, scan(self.sizes[rank])[weights])

    def __str__(self):
        return f"{self.name}-{self.arguments['w_key']}"


def grid(name, reads_back=False, batches=True, **arguments):
    return Row(name, PATCH | arguments, inverse=False, reads_back=reads_back, batches=batches)


ROWS = [
    intensity("RandSmoothFieldAdjustIntensity", **FIELD),
    intensity("RandSmoothFieldAdjustIntensity", torch.float64, **FIELD, mode=SMOOTH, align_corners=True, pad=1),
    intensity("RandSmoothFieldAdjustContrast", **FIELD, pad=8),
    intensity("RandSmoothFieldAdjustContrast", **FIELD, mode=SMOOTH, gamma=(0.25, 3)),
    Row("RandSmoothDeform", {**FIELD, "pad": 1, "def_range": 0.2, "grid_padding_mode": "zeros"}),
    Row(
        "RandSmoothDeform",
        {
            **FIELD,
            "field_mode": SMOOTH,
            "align_corners": True,
            "grid_mode": ByRank([PerKey(["bicubic", "nearest"]), PerKey(["bilinear", "nearest"])]),
            "grid_align_corners": True,
        },
    ),
    Row("MedianSmooth", {"radius": 1}),
    Row("RandCoarseShuffle", {"holes": 4, "spatial_size": 7, "prob": 0.7}),
    Row("RandCoarseShuffle", {"holes": 1, "spatial_size": 2, "max_holes": 5, "max_spatial_size": -1, "prob": 1}),
    WeightedRow("RandWeightedCrop", {"w_key": "label"}, unequal=True, inverse=False),
    WeightedRow("RandWeightedCrop", {"w_key": "image"}, inverse=False),
    grid("GridPatch", overlap=0.3, offset=ByRank([(1, 2), (0, 3, 1)])),
    grid("GridPatch", pad_mode="constant", constant_values=7, num_patches=40),
    grid("GridPatch", True, False, pad_mode="reflect", threshold=2000.0),
    grid("RandGridPatch", num_patches=4, sort_fn="random"),
    grid("RandGridPatch", True, num_patches=5, max_offset=3, sort_fn="min", constant_values=255),
]
