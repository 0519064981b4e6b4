"""The transforms of most chains: reading, crops, geometry, intensity and plumbing."""

import nibabel.testing
import numpy as np
import torch
from monai.data import MetaTensor

from tests.parity.harness import AFFINE as AFFINE_OF_SCANS
from tests.parity.harness import KEYS, SIZES, scan
from tests.parity.table.row import ByRank, InvertRow, PerKey, Row, intensity

ROI = ByRank([(8, 7), (6, 9, 5)])
LARGER = ByRank([(30, 21), (16, 18, 14)])
SQUARE = {2: (17, 17), 3: (9, 9, 9)}
WARP = PerKey(["bilinear", "nearest"])
LINEAR = ByRank([PerKey(["bilinear", "nearest"]), PerKey(["trilinear", "nearest"])])
ANGLES = {"range_x": 0.7, "range_y": (0.1, 0.4), "range_z": 0.3, "prob": 0.7}
AFFINE = {"rotate_range": (0.4, 0.3, 0.2), "scale_range": (0.2, (0, 0.1), 0.1), "prob": 0.7}
ZOOMS = {"min_zoom": 0.6, "max_zoom": 1.5, "prob": 0.8}
LABEL = {"spatial_size": ROI, "label_key": "label", "num_samples": 3}

CROPS = [
    Row("RandSpatialCrop", {"roi_size": ROI}, unequal=True),
    Row("RandSpatialCrop", {"roi_size": 5, "max_roi_size": 9, "random_size": True}, batches=False),
    Row("RandSpatialCrop", {"roi_size": ByRank([(-1, 7), (40, 9, -1)]), "random_center": False}),
    Row("RandSpatialCrop", {"roi_size": ByRank([(50, 7), (6, 50, 5)])}),
    Row("RandSpatialCropSamples", {"roi_size": ROI, "num_samples": 3}, unequal=True, inverse=False),
    Row("RandCropByPosNegLabel", LABEL, unequal=True, inverse=False),
    Row(
        "RandCropByPosNegLabel",
        {**LABEL, "image_key": "image", "image_threshold": 30, "pos": 1, "neg": 3},
        inverse=False,
    ),
    Row("RandCropByPosNegLabel", {**LABEL, "spatial_size": 15, "allow_smaller": True}, inverse=False),
    Row("RandCropByLabelClasses", {**LABEL, "num_classes": 4}, unequal=True, inverse=False),
    Row(
        "RandCropByLabelClasses",
        {
            **LABEL,
            "num_classes": 5,
            "ratios": [0, 1, 2, 3, 4],
            "image_key": "image",
            "warn": False,
            "max_samples_per_class": 7,
        },
        inverse=False,
    ),
    Row("CenterSpatialCrop", {"roi_size": ROI}, unequal=True),
    Row("CenterSpatialCrop", {"roi_size": 14}),
    Row("SpatialCrop", {"roi_center": ByRank([(3, 16), (5, 5, 10)]), "roi_size": ROI}),
    Row("SpatialCrop", {"roi_start": (1, 2), "roi_end": (9, 30)}),
    Row("SpatialCrop", {"roi_slices": [slice(-7, None), slice(2, -3)]}),
    *(
        Row("SpatialPad", {"spatial_size": LARGER, "mode": mode})
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    ),
    Row("SpatialPad", {"spatial_size": 32, "method": "end", "constant_values": 7}, unequal=True),
    Row("SpatialPad", {"spatial_size": 4, "mode": "median"}),
    Row("SpatialPad", {"spatial_size": 30, "mode": PerKey(["minimum", "maximum"])}, unequal=True),
    Row("DivisiblePad", {"k": 8, "mode": PerKey(["replicate", "constant"])}),
    Row("DivisiblePad", {"k": 5, "value": -2.5}, keys=("image",)),
    Row("ResizeWithPadOrCrop", {"spatial_size": ByRank([(26, 9), (16, 9, 12)])}, unequal=True),
    Row("ResizeWithPadOrCrop", {"spatial_size": 20, "mode": "edge"}),
]

GEOMETRY = [
    Row("Flip"),
    Row("Flip", {"spatial_axis": -1}),
    Row("RandFlip", {"prob": 0.5, "spatial_axis": [0, 1]}),
    Row("RandAxisFlip", {"prob": 0.7}),
    *(
        Row("Rotate90", {"k": k, "spatial_axes": ByRank([(1, 0), axes])})
        for k, axes in [(1, (0, 2)), (2, (2, 1)), (-1, (2, 0))]
    ),
    Row("RandRotate90", {"prob": 0.7}, sizes=SQUARE),
    Row("RandRotate90", {"prob": 0.7, "max_k": 5, "spatial_axes": (-2, -1)}, batches=False),
    *(Row("RandRotate", {**ANGLES, "mode": WARP, "padding_mode": mode}) for mode in ("zeros", "border", "reflection")),
    Row("RandRotate", {**ANGLES, "mode": WARP, "padding_mode": "reflection", "align_corners": True}),
    Row("RandRotate", {**ANGLES, "mode": WARP, "keep_size": False, "dtype": np.float64}, batches=False),
    Row("RandRotate", {**ANGLES, "mode": PerKey(["bicubic", "nearest"])}, ranks=(2,)),
    Row("RandRotate", ANGLES, dtype=torch.int16),
    *(Row("RandAffine", {**AFFINE, "mode": WARP, "padding_mode": mode}) for mode in ("zeros", "border", "reflection")),
    Row("RandAffine", {**AFFINE, "mode": WARP, "shear_range": [0.2] * 6, "translate_range": (30, (-2, 4))}),
    Row("RandAffine", {**AFFINE, "mode": WARP, "spatial_size": ROI, "cache_grid": True, "prob": 0.4}, unequal=True),
    Row(
        "RandAffine", {"prob": 0.3, "translate_range": 3, "mode": WARP, "spatial_size": LARGER, "padding_mode": "zeros"}
    ),
    Row("RandAffine", {**AFFINE, "mode": PerKey(["bicubic", "nearest"])}, ranks=(2,)),
    Row("RandAffine", {"prob": 1.0, "rotate_range": (0, 0.3, 0), "mode": WARP, "spatial_size": (8, 9, 6)}, ranks=(3,)),
    Row("RandAffine", {"prob": 1.0, "scale_range": np.array([[0, 0.2]]), "mode": "nearest", "spatial_size": LARGER}),
    Row("RandZoom", {"prob": 1.0, "min_zoom": (0.8, 1), "max_zoom": (1.2, 1)}, ranks=(3,), sizes={3: (14, 15, 1)}),
    Row("RandZoom", ZOOMS),
    Row("RandZoom", {**ZOOMS, "mode": LINEAR, "align_corners": PerKey([True, None])}),
    Row(
        "RandZoom",
        {**ZOOMS, "mode": LINEAR, "padding_mode": "constant", "min_zoom": (0.7, 0.8), "max_zoom": (1.3, 1.2)},
    ),
    Row("RandZoom", {**ZOOMS, "mode": "nearest-exact", "padding_mode": "reflect"}),
    Row("RandZoom", {**ZOOMS, "mode": LINEAR, "keep_size": False}, batches=False),
    Row("RandZoom", {**ZOOMS, "mode": "bicubic", "align_corners": False}, ranks=(2,)),
    *(
        Row("Resize", {"spatial_size": ByRank([(9, 27), (20, 9, 11)]), "mode": mode}, unequal=True)
        for mode in ("area", "nearest", "nearest-exact", LINEAR)
    ),
    Row("Resize", {"spatial_size": 30, "size_mode": "longest", "mode": LINEAR, "align_corners": PerKey([True, None])}),
    Row("Resize", {"spatial_size": ROI, "mode": LINEAR, "anti_aliasing": PerKey([True, False])}),
    Row("Resize", {"spatial_size": (40, 7), "mode": "bicubic", "align_corners": True}, ranks=(2,)),
]

INTENSITY = [
    intensity("ShiftIntensity", offset=2.5),
    intensity("ShiftIntensity", torch.uint8, offset=200),
    intensity("ShiftIntensity", torch.uint8, offset=200.5, safe=True),
    intensity("RandShiftIntensity", offsets=9, prob=0.7),
    intensity("RandShiftIntensity", torch.int16, offsets=(-30, 9), prob=0.7, channel_wise=True),
    intensity("RandShiftIntensity", torch.float16, offsets=9, prob=0.7),
    intensity("RandShiftIntensity", torch.bfloat16, offsets=60, prob=1.0),
    intensity("RandStdShiftIntensity", factors=2, prob=0.7),
    intensity("RandStdShiftIntensity", torch.int16, factors=2, prob=0.7, nonzero=True, channel_wise=True),
    intensity("RandScaleIntensity", factors=0.4, prob=0.7),
    intensity("RandScaleIntensity", torch.int16, factors=0.4, prob=0.7, channel_wise=True),
    intensity("RandScaleIntensityFixedMean", factors=0.6, prob=0.7),
    intensity(
        "RandScaleIntensityFixedMean", torch.float64, factors=0.6, prob=0.7, preserve_range=True, fixed_mean=False
    ),
    intensity("ScaleIntensity"),
    intensity("ScaleIntensity", torch.int16, minv=-1, maxv=3, channel_wise=True),
    intensity("ScaleIntensity", minv=None, maxv=None, factor=0.5),
    intensity("ScaleIntensityRange", a_min=-5, a_max=60, b_min=0.0, b_max=1.0, clip=True),
    intensity("ScaleIntensityRange", torch.uint8, a_min=10, a_max=60),
    intensity("ScaleIntensityRange", torch.int16, a_min=-5.0, a_max=60, b_min=0.25, clip=True),
    intensity("NormalizeIntensity"),
    intensity("NormalizeIntensity", nonzero=True, channel_wise=True),
    intensity("NormalizeIntensity", torch.int16, subtrahend=7, divisor=3, nonzero=True),
    intensity("NormalizeIntensity", subtrahend=[1.0, 2.0], divisor=np.array([4.0, 0.0]), channel_wise=True),
    intensity("RandAdjustContrast", prob=0.7),
    intensity("RandAdjustContrast", torch.int16, prob=1.0, gamma=2.0),
    intensity("RandAdjustContrast", prob=0.7, gamma=(0.7, 1.5), invert_image=True),
    intensity("RandAdjustContrast", prob=0.7, gamma=(0.7, 1.5), invert_image=True, retain_stats=True),
    intensity("RandGaussianNoise", torch.int16, prob=1.0, mean=3.5, std=0.0, sample_std=False),
    intensity("RandGaussianSmooth", prob=0.7),
    intensity("RandGaussianSmooth", torch.int16, prob=0.7, sigma_x=(3, 5), sigma_y=(0, 0), approx="erf"),
    intensity("RandGaussianSmooth", prob=0.7, approx="sampled"),
]

HOLES = {"holes": 2, "spatial_size": 4, "max_holes": 5, "max_spatial_size": 9, "prob": 0.7}
LOW_RESOLUTION = {"prob": 0.7, "upsample_mode": ByRank(["bilinear", "trilinear"])}
DISTORTION = {"prob": 0.7, "distort_limit": 0.4, "mode": WARP}
# Without a magnitude, all that is left of an elastic step is drawn as MONAI draws it. test_elastic.py has the rest.
ELASTIC_2D = {**AFFINE, "spacing": (5, 3.5), "magnitude_range": (0, 0), "mode": WARP, "translate_range": (3, 2)}
ELASTIC_3D = {**AFFINE, "sigma_range": (1, 5), "magnitude_range": (0, 0), "mode": WARP, "shear_range": [0.2] * 6}

ARTEFACTS = [
    intensity("RandBiasField", prob=0.7),
    Row("RandBiasField", {"prob": 0.7, "degree": 12, "coeff_range": (-0.1, 0.1), "dtype": np.float64}),
    intensity("RandGibbsNoise", prob=0.7),
    intensity("RandGibbsNoise", torch.int16, prob=1.0, alpha=(0.5, 0.8)),
    intensity("RandHistogramShift", prob=0.7),
    intensity("RandHistogramShift", torch.float64, prob=0.7, num_control_points=(3, 40)),
    intensity("RandGaussianSharpen", prob=0.7),
    intensity("RandGaussianSharpen", torch.int16, prob=0.7, sigma2_x=(1, 2), alpha=(1, 2), approx="sampled"),
    intensity("RandRicianNoise", torch.int16, prob=1.0, mean=3.5, std=0.0),
    intensity("RandRicianNoise", prob=1.0, mean=(-4, 9), std=0.0, channel_wise=True, relative=True),
    Row("RandSimulateLowResolution", LOW_RESOLUTION),
    Row("RandSimulateLowResolution", {**LOW_RESOLUTION, "downsample_mode": "area", "zoom_range": (0.2, 1.3)}),
    intensity(
        "RandSimulateLowResolution",
        torch.int16,
        **LOW_RESOLUTION,
        downsample_mode=LOW_RESOLUTION["upsample_mode"],
        align_corners=True,
    ),
    Row("RandCoarseDropout", HOLES),
    Row("RandCoarseDropout", {**HOLES, "fill_value": 3.5}, dtype=torch.float16),
    Row("RandCoarseDropout", {**HOLES, "dropout_holes": False, "fill_value": (2, 9)}, dtype=torch.int64),
    Row("RandCoarseDropout", {"holes": 3, "spatial_size": 15, "dropout_holes": False, "fill_value": 7, "prob": 1.0}),
    # Where it does not fire, MONAI 1.5 makes tensors of all numbers in the sample, and then cannot collate them.
    *(
        Row("RandGridDistortion", {**DISTORTION, "padding_mode": mode}, graded=False)
        for mode in ("zeros", "border", "reflection")
    ),
    Row(
        "RandGridDistortion", {**DISTORTION, "num_cells": ByRank([(3, 6), (2, 6, 7)]), "distort_limit": 0, "prob": 1.0}
    ),
    Row("Rand2DElastic", ELASTIC_2D, ranks=(2,)),
    Row("Rand2DElastic", {**ELASTIC_2D, "spatial_size": (8, 21), "padding_mode": "zeros"}, ranks=(2,), unequal=True),
    Row("Rand3DElastic", {**ELASTIC_3D, "prob": 1.0}, ranks=(3,)),
    Row(
        "Rand3DElastic",
        {**ELASTIC_3D, "spatial_size": (7, 20, 5), "padding_mode": "border"},
        ranks=(3,),
        forms=("dict",),
        unequal=True,
    ),
]

EXAMPLE_FILE = f"{nibabel.testing.data_path}/anatomical.nii"
PIXDIM = ByRank([(1.2, 2.5), (2.4, 1.1, 2.0)])
SCANS = [
    Row("Orientation", {"axcodes": ByRank(["LP", "LSP"])}),
    Row("EnsureChannelFirst", {"channel_dim": -1}, keys=("image",)),
    Row("EnsureChannelFirst", {"channel_dim": "no_channel"}, ranks=(2,)),
    Row("LoadImage", {"ensure_channel_first": True}, ranks=(3,), items=dict.fromkeys(KEYS, EXAMPLE_FILE)),
    Row("Orientation", {"as_closest_canonical": True}),
    Row("Spacing", {"pixdim": PIXDIM, "mode": WARP}),
    Row("Spacing", {"pixdim": PIXDIM, "mode": WARP, "diagonal": True, "padding_mode": "zeros"}),
    Row("Spacing", {"pixdim": 1.3, "align_corners": True, "dtype": None}, keys=("image",)),
    Row("Spacing", {"pixdim": PIXDIM, "mode": WARP, "min_pixdim": 1.0, "max_pixdim": (3.0, 1.2)}),
    Row("Spacing", {"pixdim": PIXDIM, "mode": "bicubic", "padding_mode": "reflection"}, ranks=(2,)),
    Row("SpatialResample", forms=("array",)),
    Row(
        "SpatialResample",
        {"mode": WARP, "dst_keys": "target"},
        forms=("dict",),
        items={"target": np.diag([2.0, 1.5, 3, 1])},
    ),
    Row(
        "ResampleToMatch",
        {"mode": WARP, "key_dst": "other"},
        forms=("dict",),
        items={"other": MetaTensor(torch.ones(1, 7, 9, 8), AFFINE_OF_SCANS * torch.tensor([2, 1.3, 1, 1]))},
        ranks=(3,),
    ),
    Row("CropForeground", {"source_key": "image"}, forms=("dict",)),
    Row(
        "CropForeground",
        {"source_key": "image", "margin": 3, "k_divisible": 4, "mode": PerKey(["edge", "constant"])},
        forms=("dict",),
    ),
    Row(
        "CropForeground",
        {"select_fn": torch.abs, "channel_indices": 1, "margin": 1, "allow_smaller": True},
        forms=("array",),
    ),
]

PLUMBING = [
    Row("EnsureType", {"dtype": PerKey([torch.float16, torch.int64])}),
    Row("EnsureType", {"track_meta": False, "device": "cpu"}),
    Row("EnsureType", keys=("image", "grade"), forms=("dict",)),
    Row("ToTensor", {"dtype": torch.float64}),
    Row("ToTensor", keys=("label", "grade"), forms=("dict",), inverse=False),
    Row("ToTensor", {"track_meta": False}, ("image", "findings"), items={"findings": [0, 1.0, 1]}, inverse=False),
    Row("ToDevice", {"device": "cpu"}),
    Row("CastToType", {"dtype": PerKey([np.int16, torch.bool])}),
    Row("Identity"),
    Row("ApplyPending"),
    Row("RandIdentity", forms=("array",)),
    Row("CopyItems", {"times": 2, "names": ["a", "b", "c", "d"]}, forms=("dict",)),
    Row("SelectItems", keys=("label", "name"), forms=("dict",)),
    Row("DeleteItems", keys=("label", "absent"), forms=("dict",)),
    Row("SqueezeDim", {"dim": -1}, ranks=(3,), sizes={3: (9, 12, 1)}),
    Row("SqueezeDim", {"dim": 2, "update_meta": False}, ranks=(3,), sizes={3: (9, 1, 12)}),
    Row("SqueezeDim", keys=("label",), forms=("dict",)),
    Row("AsDiscrete", {"threshold": 2.0}),
    Row("AsDiscrete", {"rounding": "torchrounding"}, keys=("image",)),
    Row("AsDiscrete", {"argmax": PerKey([True, False]), "to_onehot": 4}),
    Row("AsDiscrete", {"argmax": True, "dim": -1, "dtype": torch.int64}),
    Row("Activations", {"sigmoid": True}, keys=("image",)),
    Row("Activations", {"softmax": True, "other": torch.tanh}, keys=("image",)),
    InvertRow("Invert", {"nearest_interp": False}),
    InvertRow("Invert", {"to_tensor": False}),
]

FIXED_AFFINE = {"rotate_params": (0.3, 0.2, -0.1), "shear_params": [0.1, 0.23], "translate_params": (2.2, -1.1)}
STEPS = [(1.0, 0.7, 1.4, 1.1), (1.2, 1.0, 0.8, 0.9), (0.9, 1.3, 1.0, 1.0)]
TWINS = [
    Row("BorderPad", {"spatial_border": 2, "mode": PerKey(["reflect", "constant"])}),
    Row("BorderPad", {"spatial_border": ByRank([(1, 0, 3, 2), (0, 2, 1)]), "value": 3}),
    Row("CenterScaleCrop", {"roi_scale": ByRank([(0.3, -1), (0.5, 1.2, 0.7)])}),
    Row("RandScaleCrop", {"roi_scale": 0.6}),
    Row("RandScaleCrop", {"roi_scale": 0.3, "max_roi_scale": 0.9, "random_size": True}, batches=False),
    Row("Rotate", {"angle": ByRank([0.4, (0.3, -0.2, 1.1)]), "mode": WARP, "padding_mode": "zeros"}),
    Row("Rotate", {"angle": ByRank([np.pi / 2, (0, np.pi / 2, 0)]), "mode": WARP, "keep_size": False}),
    Row("Rotate", {"angle": -0.7, "align_corners": True, "dtype": np.float64}, dtype=torch.int16),
    Row("Zoom", {"zoom": 1.3}),
    Row("Zoom", {"zoom": ByRank([(0.5, 1.5), (0.7, 1, 2)]), "mode": LINEAR, "padding_mode": "constant"}),
    Row("Zoom", {"zoom": 0.75, "mode": LINEAR, "align_corners": PerKey([True, None]), "keep_size": False}),
    Row("Affine", {**FIXED_AFFINE, "mode": WARP, "spatial_size": ROI}, forms=("dict",), unequal=True),
    Row("Affine", {**FIXED_AFFINE, "scale_params": 1.2, "padding_mode": "zeros", "image_only": True}, forms=("array",)),
    Row("Affine", {"affine": np.diag([2, 0.5, -1, 1]), "mode": WARP, "dtype": np.float64}, forms=("dict",)),
    Row("Affine", {"translate_params": (0.5, -4), "scale_params": (1, 1.5), "mode": WARP}, forms=("dict",)),
    Row("GridDistortion", {"num_cells": 3, "distort_steps": ByRank([STEPS[:2], STEPS]), "mode": WARP}),
    intensity("GaussianSmooth", sigma=1.2),
    intensity("GaussianSmooth", torch.int16, sigma=ByRank([(0.5, 3), (2, 0.3, 1)]), approx="scalespace"),
    intensity("GaussianSharpen"),
    intensity("GaussianSharpen", torch.int16, sigma1=ByRank([(1, 2), (1, 2, 0.5)]), sigma2=0.6, alpha=4),
    intensity("AdjustContrast", torch.int16, gamma=2),
    intensity("AdjustContrast", gamma=0.7, invert_image=True, retain_stats=True),
    intensity("StdShiftIntensity", factor=2),
    intensity("StdShiftIntensity", torch.int16, factor=-0.5, nonzero=True, channel_wise=True),
    intensity("GibbsNoise", alpha=0.6),
    Row("ScaleIntensityFixedMean", {"factor": 0.5, "preserve_range": True, "channel_wise": True}, forms=("array",)),
]

PERCENTILES = {"lower": 0.5, "upper": 90, "b_min": -1, "b_max": 2.0}
BY_VALUE = [
    intensity("ScaleIntensityRangePercentiles", **PERCENTILES, clip=True),
    intensity("ScaleIntensityRangePercentiles", torch.float64, **PERCENTILES, relative=True, channel_wise=True),
    intensity("ScaleIntensityRangePercentiles", lower=0, upper=100, b_min=0.25, b_max=None, clip=True),
    intensity("ClipIntensityPercentiles", lower=30, upper=99.5),
    intensity("ClipIntensityPercentiles", torch.float64, lower=None, upper=60, channel_wise=True),
    intensity("ClipIntensityPercentiles", lower=5, upper=None, sharpness_factor=0.5, channel_wise=True),
    Row("HistogramNormalize", reads_back=True, keys=("image",)),
    Row("HistogramNormalize", {"num_bins": 10, "min": -1, "max": 1}, ("image",), dtype=torch.float64, reads_back=True),
    Row("ThresholdIntensity", {"threshold": 0, "cval": 7}),
    Row("ThresholdIntensity", {"threshold": 2.0, "above": False, "cval": 2.5}, dtype=torch.int64),
    Row("SignalFillEmpty", {"replacement": 3.0}),
    Row("MaskIntensity", {"mask_key": "label"}, forms=("dict",)),
    Row(
        "MaskIntensity", {"mask_data": ByRank([scan(size, 9)["image"].numpy() for size in SIZES.values()])}, ("image",)
    ),
    Row("MaskIntensity", {"mask_key": "label", "select_fn": torch.sqrt}, ("image",), forms=("dict",), reads_back=True),
    Row("MapLabelValue", {"orig_labels": [0, 1, 2, 3], "target_labels": [0, 2, 3, 1]}, dtype=torch.int16),
    Row("MapLabelValue", {"orig_labels": [3, 2], "target_labels": [2, 2**30 + 1], "dtype": torch.int64}),
    Row("LabelToMask", {"select_labels": [0, 1]}),
    Row("LabelToMask", {"select_labels": 1, "merge_channels": True}),
    Row("LabelFilter", {"applied_labels": [3, 0, 1, -7]}, dtype=torch.int32),
    Row("ConvertToMultiChannelBasedOnBratsClasses", keys=("label",)),
    *(
        Row(name, arguments, ("label",), forms=forms, batches=False, inverse=False, reads_back=True)
        for name, arguments, forms in [
            ("FgBgToIndices", {}, ("array", "dict")),
            ("FgBgToIndices", {"image_key": "image", "image_threshold": 30}, ("dict",)),
            ("ClassesToIndices", {"num_classes": 5, "image_key": "image"}, ("dict",)),
            ("ClassesToIndices", {"num_classes": 4, "max_samples_per_class": 9}, ("array", "dict")),
        ]
    ),
]

AXES = [
    Row("RepeatChannel", {"repeats": 3}),
    Row("RemoveRepeatedChannel", {"repeats": 2}, keys=("image",)),
    Row("AsChannelLast"),
    Row("Transpose", {"indices": ByRank([(0, 2, 1), (0, 3, 1, 2)])}),
    Row("Transpose", {"indices": None}),
    Row("ConcatItems", {"name": "both"}, forms=("dict",)),
    Row("ConcatItems", {"name": "image", "dim": -1}, keys=("label", "label"), forms=("dict",)),
    Row("GridSplit", {"grid": (2, 3)}, ranks=(2,), inverse=False),
    Row("GridSplit", {"grid": (3, 1), "size": 9}, ranks=(2,), unequal=True, inverse=False),
    Row("SplitDim", {"dim": 0}, inverse=False),
    Row("SplitDim", {"dim": 0, "output_postfixes": "ab", "keepdim": False}, keys=("image",), forms=("dict",)),
    Row("SplitDim", {"dim": -1, "keepdim": False, "list_output": True}, forms=("dict",), inverse=False),
    Row("ToNumpy", {"dtype": np.float64}, reads_back=True),
    Row("EnsureType", {"data_type": "numpy"}, reads_back=True),
]

ROWS = SCANS + CROPS + GEOMETRY + INTENSITY + ARTEFACTS + PLUMBING + TWINS + BY_VALUE + AXES
