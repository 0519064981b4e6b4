"""What a lowering declares about a step's arguments is what it does when it meets a sample."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.detection.transforms import dictionary as dt

from monai_gpu import BatchCompose
from monai_gpu.tracing.registry import refusal
from tests.parity.harness import KEYS, scan
from tests.parity.table import ROWS

SIZE = (12, 14, 10)
SPLINE, TURN = {"mode": (3, "nearest")}, {"prob": 1.0, "rotate_range": 0.3}
ELASTIC = {"sigma_range": (2, 3), "magnitude_range": (1, 2)}
REFUSED = [
    lambda: mt.RandAffined(KEYS, **TURN, **SPLINE),
    lambda: mt.RandAffine(**TURN, padding_mode="wrap"),
    lambda: mt.RandRotated(KEYS, 0.3, dtype=torch.float16),
    lambda: mt.Rotate((0.1, 0.2, 0.3), mode=2),
    lambda: mt.Affined(KEYS, 0.3, **SPLINE),
    lambda: mt.Affined(KEYS, 0.3, align_corners=True),
    lambda: mt.Affine(0.3),
    lambda: mt.Spacingd(KEYS, 2, **SPLINE),
    lambda: mt.Spacing(2, mode=3),
    lambda: mt.Spacingd(KEYS, 2, recompute_affine=True),
    lambda: mt.ResampleToMatchd("image", "label", mode=3),
    lambda: mt.Rand3DElasticd(KEYS, **ELASTIC, **SPLINE),
    lambda: mt.Rand3DElastic(**ELASTIC, mode="bicubic"),
    lambda: mt.RandGridDistortion(mode=3),
    lambda: mt.GridDistortiond(KEYS, 1, [(1, 1)] * 3, padding_mode="wrap"),
    lambda: mt.RandZoomd(KEYS, padding_mode="median"),
    lambda: mt.Zoom(0.8, padding_mode="mean"),
    lambda: mt.Resized(KEYS, (8, 8, 8), dtype=torch.float16),
    lambda: mt.SpatialPadd(KEYS, 20, mode=("mean", "constant")),
    lambda: mt.DivisiblePad(32, mode="linear_ramp"),
    lambda: mt.BorderPadd(KEYS, 2, constant_values=((0, 0), (1, 2), (1, 2), (1, 2))),
    lambda: mt.ResizeWithPadOrCropd(KEYS, 20, mode="median"),
    lambda: mt.GridPatchd(KEYS, (5, 5, 5), pad_mode="mean"),
    lambda: mt.CropForeground(return_coords=True),
    lambda: mt.ScaleIntensityd("image", 0, 255, dtype=np.uint8),
    lambda: mt.ScaleIntensityRanged("image", 5, 5),
    lambda: mt.ScaleIntensityRange(torch.tensor(0.0), 5),
    lambda: mt.NormalizeIntensityd("image", np.ones((1, *SIZE)), 2.0),
    lambda: mt.ShiftIntensity(torch.ones(1, 1, 1, 1)),
    lambda: mt.RandShiftIntensityd("image", 1.0, factor_key="max"),
    lambda: mt.RandStdShiftIntensityd("image", 1.0, dtype=np.int16),
    lambda: mt.RandGaussianNoised("image", dtype=np.float16),
    lambda: mt.RandGaussianNoise(std=-1.0),
    lambda: mt.RandRicianNoised("image", dtype=np.float16),
    lambda: mt.RandSmoothDeformd(KEYS, SIZE, (3, 3, 3), grid_dtype=torch.float64),
    lambda: mt.RandSmoothFieldAdjustContrastd("image", None, (3, 3, 3)),
    lambda: mt.ClipIntensityPercentiles(5, 95, return_clipping_values=True),
    lambda: mt.HistogramNormalized("image", mask_key="label"),
    lambda: mt.Activationsd(KEYS, other=(None, torch.log)),
    lambda: mt.AsDiscreted(KEYS, threshold=(None, 0.5), rounding="torchrounding"),
    lambda: mt.KeepLargestConnectedComponentd("label", independent=False),
    lambda: mt.RemoveSmallObjectsd("label", pixdim=2.0),
    lambda: mt.FgBgToIndicesd("label", output_shape=SIZE),
    lambda: mt.ToDeviced(KEYS, "cpu", copy=True),
    lambda: mt.SqueezeDimd(KEYS, None),
    lambda: mt.LabelToMaskd("label", [1000]),
    lambda: mt.LabelFilterd("label", [0.5]),
    lambda: mt.LoadImage(image_only=False),
]


@pytest.mark.parametrize("make", REFUSED)
def test_a_declared_refusal_is_the_one_that_a_sample_meets(make):
    step, sample = make(), scan(SIZE)
    reason = refusal(step)
    assert reason
    with pytest.raises(Exception, match="strict") as raised:
        BatchCompose([step], strict=True)([sample if isinstance(step, mt.MapTransform) else sample["image"]])
    assert reason in str(raised.value)


def test_no_row_of_the_table_is_refused():
    """They all run fused. The one that pads by the median does so only because its images need no padding."""
    steps = [(row, row.transform(form, rank)) for row in ROWS for form in row.forms for rank in row.ranks]
    refused = {(str(row), reason) for row, step in steps if (reason := refusal(step))}
    assert refused == {("SpatialPad-spatial_size-mode", "padding by mode='median' is not fused")}


def test_a_zoom_of_boxes_that_never_pads_may_name_any_padding():
    keys = {"image_keys": "image", "box_keys": "box", "box_ref_image_keys": "image", "padding_mode": "median"}
    assert "median" in refusal(dt.RandZoomBoxd(**keys))
    assert refusal(dt.RandZoomBoxd(**keys, min_zoom=1.0)) is None


def test_an_argument_that_is_changed_later_is_refused_too():
    step = mt.ScaleIntensityRanged("image", 0, 5)
    chain = BatchCompose([step], strict=True)
    chain([scan(SIZE)])
    step.scaler.a_max = 0
    with pytest.raises(Exception, match="its ranges are empty"):
        chain([scan(SIZE)])
