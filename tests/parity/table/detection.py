"""Boxes and points. Each sample has as many, so that they can be collated; `test_boxes.py` has the others."""

import monai.transforms as mt
import torch
from monai.apps.detection.transforms import dictionary
from monai.data import MetaTensor

from tests.parity.harness import scan
from tests.parity.table.row import ByRank, Row

BOTH = {"image_keys": ("image", "label"), "box_keys": "box", "box_ref_image_keys": "image"}
REFERRING = {"box_keys": "box", "box_ref_image_keys": "image"}
MASKS = {"box_keys": "box", "box_mask_keys": "mask", "label_keys": "classes", "min_fg_label": 0}
ZOOMS = {**BOTH, "mode": ("area", "nearest")}


def boxes_in(size, count, seed):
    """Boxes of at least two voxels a side, with corners between voxels."""
    generator, size = torch.Generator().manual_seed(seed), torch.tensor(size)
    sides = 2 + torch.rand(count, len(size), generator=generator) * size / 3
    starts = torch.rand(count, len(size), generator=generator) * (size - sides)
    return torch.cat([starts, starts + sides], 1)


class BoxRow(Row):
    """Its samples hold two boxes, with their classes, their corners and their masks."""

    def kind(self, form):
        return getattr(dictionary, self.name + "d", None) or super().kind(form)

    def transform(self, form, rank):
        arguments = {name: one[rank - 2] if isinstance(one, ByRank) else one for name, one in self.arguments.items()}
        return self.kind(form)(*[self.keys] * (form == "dict" and bool(self.keys)), **arguments)

    def samples(self, form, rank):
        samples = []
        for seed in range(3 if self.batches else 1):
            boxes, classes = MetaTensor(boxes_in(self.sizes[rank], 2, seed)), torch.tensor([seed, 4])
            sample = scan(self.sizes[rank], seed) | {"box": boxes, "classes": classes}
            mask = dictionary.BoxToMaskd(**MASKS, box_ref_image_keys="image")(sample)["mask"]
            samples.append(sample | {"points": mt.ConvertBoxToPoints()(boxes), "mask": mask})
        return samples if form == "dict" else [one[self.keys[0]] for one in samples]


def boxes(name, arguments, **options):
    return BoxRow(name, arguments, keys=(), forms=("dict",), **options)


ROWS = [
    boxes("StandardizeEmptyBox", REFERRING),
    boxes("ConvertBoxMode", {"box_keys": "box", "dst_mode": ByRank(["ccwh", "cccwhd"])}),
    boxes("ConvertBoxToStandardMode", {"box_keys": "box", "mode": ByRank(["xywh", "xyzwhd"])}),
    boxes("AffineBoxToImageCoordinate", {**REFERRING, "affine_lps_to_ras": True}, ranks=(3,)),
    boxes("AffineBoxToWorldCoordinate", REFERRING, ranks=(3,)),
    boxes("ZoomBox", {**ZOOMS, "zoom": ByRank([(0.7, 1.3), (1.2, 0.8, 1.0)])}),
    boxes("RandZoomBox", {**ZOOMS, "prob": 1, "min_zoom": 0.6, "max_zoom": 1.5, "padding_mode": "constant"}),
    boxes("FlipBox", {**BOTH, "spatial_axis": (0, 1)}),
    boxes("RandFlipBox", {**BOTH, "prob": 0.5, "spatial_axis": 1}),
    boxes("RotateBox90", {**BOTH, "k": 3}),
    boxes("RandRotateBox90", {**BOTH, "prob": 1}, sizes={2: (17, 17), 3: (9, 9, 12)}),
    boxes("ClipBoxToImage", {**REFERRING, "label_keys": "classes"}, inverse=False),
    boxes("BoxToMask", {**MASKS, "box_ref_image_keys": "image", "ellipse_mask": True}, inverse=False),
    boxes("MaskToBox", MASKS, inverse=False),
    boxes(
        "RandCropBoxByPosNegLabel",
        {"image_keys": ("image", "label"), "box_keys": "box", "label_keys": "classes", "spatial_size": 6},
        batches=False,
        inverse=False,
    ),
    BoxRow("ApplyTransformToPoints", {"refer_keys": "image"}, keys=("points",), forms=("dict",)),
    BoxRow("ApplyTransformToPoints", {"affine": scan((2, 2))["image"].affine, "dtype": torch.float32}, ("points",)),
    BoxRow("ConvertBoxToPoints", keys=("box",), inverse=False),
    BoxRow("ConvertPointsToBoxes", keys=("points",), inverse=False),
]
