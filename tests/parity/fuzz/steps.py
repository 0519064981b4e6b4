"""Writes random steps as source text, so that a failure can be pasted into a test.

Dense random fields differ from MONAI's by design, so noise has a std of 0 and elastic steps a magnitude of 0.
"""

import math

from tests.parity.fuzz.functions import SMOOTH_FUNCTIONS, formula

PATCHES = ("RandSpatialCropSamples", "RandCropByPosNegLabel", "RandCropByLabelClasses", "RandWeightedCrop")
PATCHES += ("GridSplit", "GridPatch", "RandGridPatch")
DENSE = ("RandGaussianNoise", "RandRicianNoise", "Rand2DElastic", "Rand3DElastic")  # these use up other draws
UNGATED = (*PATCHES, "RandSpatialCrop", "RandScaleCrop")
# These magnify the rounding of earlier steps, which a comparison can allow for only outside containers.
ABRUPT = ("ThresholdIntensity", "MaskIntensity", "MapLabelValue", "LabelToMask", "LabelFilter", "HistogramNormalize")
ABRUPT += ("ConvertToMultiChannelBasedOnBratsClasses", "Lambda", "KeepLargestConnectedComponent", "FillHoles")
OF_ONE_SIZE = ("RandSmoothFieldAdjustIntensity", "RandSmoothFieldAdjustContrast")
CONTAINERS = ("Compose", "OneOf", "SomeOf", "RandomOrder")
ARGUMENTS = {}


class Source(str):
    """Text that stands in an argument list without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


class Writer:
    """Writes the steps of one chain.

    Args:
        rng: a `random.Random`.
        rank: the number of spatial axes.
        keys: the samples' images, or None for array transforms.
        probs: the values of `prob` to pick from.
        allow_missing: whether every step allows missing keys.
    """

    def __init__(self, rng, rank, keys, probs, allow_missing):
        self.rng, self.rank, self.keys, self.probs, self.allow_missing = rng, rank, keys, probs, allow_missing
        self.linear = "bilinear" if rank == 2 else "trilinear"
        self.has_patches = False
        self.step_keys = None

    def step(self, depth=0):
        """Any step. Only outside containers may it make patches or change the keys."""
        if depth < 2 and self.flag(0.09):
            return self.container(self.pick(*CONTAINERS), depth)
        if self.keys and not depth and self.flag(0.04):
            return self.change_of_keys()
        names = self.names(patches=not depth and not self.has_patches)
        return self.transform(self.pick(*(name for name in names if not (depth and name in ABRUPT))))

    def names(self, patches=False):
        """The transforms that suit the samples."""
        return [
            name
            for name in ARGUMENTS
            if (patches or name not in PATCHES)
            and (("Label" not in name and name != "RandWeightedCrop") or "label" in (self.keys or ()))
            and (self.keys or name not in (*DENSE, "MaskIntensity"))
            and (self.rank == 2 or name != "GridSplit")
            and not (self.allow_missing and name.startswith("RandSmooth"))  # they have no such option
            and name != f"Rand{5 - self.rank}DElastic"
        ]

    def container(self, kind, depth=0):
        inner = [self.step(depth + 1) for _ in range(self.rng.randint(1, 3))]
        options = {}
        if kind in ("OneOf", "SomeOf") and self.flag():
            options["weights"] = [self.rng.randint(1, 3) for _ in inner]
        if kind == "SomeOf":
            options |= {"num_transforms": self.pick(None, 1, (0, len(inner))), "replace": self.flag()}
        return _call(kind, [Source(f"[{', '.join(inner)}]")], options)

    def change_of_keys(self):
        if self.flag(0.4):
            source, name = self.pick(*self.keys), f"part{self.rng.randrange(999)}"
            joined = self.call("ConcatItems", [source, self.pick(*self.keys)], name=name, dim=self.pick(0, 0, 1, -1))
            self.keys = [*self.keys, name]
            return joined
        if self.flag(0.3):
            split = self.call("SplitDim", [self.pick(*self.keys)], dim=self.pick(0, 0, -1), keepdim=self.flag(0.7))
            indices = self.call("ClassesToIndices", self.keys[-1:], num_classes=1, max_samples_per_class=1)
            return self.pick(split, split, indices)
        if len(self.keys) < 3 or self.flag():
            source, name = self.pick(*self.keys), f"copy{self.rng.randrange(999)}"
            self.keys = [*self.keys, name]
            return _call("CopyItemsd", [source], {"names": name, "allow_missing_keys": self.allow_missing})
        *self.keys, last = self.keys
        return self.pick(f"DeleteItemsd({last!r})", self.call("SelectItems", self.keys))

    def transform(self, name):
        self.has_patches |= name in PATCHES
        self.step_keys = self.keys and list(self.keys)
        if self.keys and self.flag(0.3):
            self.step_keys = self.rng.sample(self.keys, self.rng.randint(1, len(self.keys)))
        if self.keys and self.allow_missing and self.flag():
            self.step_keys.insert(self.rng.randint(0, len(self.step_keys)), "absent")
        options = ARGUMENTS[name](self)
        if name.startswith("Rand") and name not in UNGATED:
            options["prob"] = self.pick(*self.probs)
        step = self.call(name, self.step_keys, **options)
        if name in OF_ONE_SIZE:
            fit = self.call("ResizeWithPadOrCrop", self.keys, spatial_size=options["spatial_size"])
            return f"Compose([{fit}, {step}])"
        return step

    def call(self, name, keys, /, **options):
        """The dictionary form for `keys`, or the array form."""
        if not self.keys:
            return _call(name, [], options)
        return _call(f"{name}d", [keys], options | ({"allow_missing_keys": True} if self.allow_missing else {}))

    def pick(self, *options):
        return self.rng.choice(options)

    def flag(self, share=0.5):
        return self.rng.random() < share

    def flags(self, *names):
        return {name: self.flag() for name in names}

    def number(self, low, high):
        return round(self.rng.uniform(low, high), 3)

    def per_key(self, make):
        return tuple(make() for _ in self.step_keys) if self.keys and self.flag() else make()

    def per_axis(self, low, high):
        return [self.rng.randint(low, high) for _ in range(self.rank)]

    def size(self, top=14, scalar=True):
        def side():
            return -1 if self.flag(0.15) else self.pick(self.rng.randint(1, 3), *self.per_axis(1, top))

        return side() if scalar and self.flag(0.25) else self.pick(tuple, list)(side() for _ in range(self.rank))

    def axes(self, count):
        return tuple(axis - self.rank * self.flag(0.3) for axis in self.rng.sample(range(self.rank), count))

    def ranges(self, top, count):
        def one():
            low, high = -self.number(0.01, top), self.number(0.01, top)
            return self.pick(high, high, (low, high), 0)

        some = [one() for _ in range(self.rng.randint(1, count))]
        return self.pick(None, self.number(0.01, top), tuple(one() for _ in range(count)), some)

    def dtype(self, narrow=False):
        names = ["np.float32", "np.float32", "np.float64", "torch.float32", "torch.float64", "None"]
        return Source(self.pick(*names, *(["np.float16", "np.int16"] if narrow and self.flag(0.3) else [])))

    def pad_mode(self):
        if self.flag(0.1):
            return self.pick("minimum", "maximum")
        return self.pick("constant", "constant", "edge", "reflect", "symmetric", "wrap", "replicate", "circular")

    def resize_mode(self):
        cubic = ["bicubic"] if self.rank == 2 else []
        return self.pick("nearest", "nearest-exact", "area", self.linear, self.linear, *cubic)

    def resize_modes(self):
        if self.flag(0.25):
            return {"mode": self.linear, "align_corners": self.flag()}
        return {"mode": self.per_key(self.resize_mode)}

    def warp_modes(self):
        cubic = ["bicubic"] if self.rank == 2 and self.flag(0.4) else []
        return {
            "mode": self.per_key(lambda: self.pick("nearest", "bilinear", "bilinear", *cubic)),
            "padding_mode": self.per_key(lambda: self.pick("zeros", "border", "reflection")),
        }


def _call(name, positional, options):
    return f"{name}({', '.join([*map(repr, positional), *(f'{key}={value!r}' for key, value in options.items())])})"


def _random_crop(w):
    options = {"roi_size": w.size(), "random_center": w.flag(0.75), "random_size": w.flag(0.25)}
    return options | ({"max_roi_size": w.pick(-1, 14, 30)} if options["random_size"] and w.flag() else {})


def _fixed_crop(w):
    slices = [slice(w.pick(None, 0, 1, -1), w.pick(None, -1, 5, 99)) for _ in range(w.rng.randint(1, w.rank))]
    return w.pick(
        {"roi_center": w.per_axis(0, 4), "roi_size": w.per_axis(1, 14)},
        {"roi_start": w.per_axis(-1, 1), "roi_end": w.per_axis(2, 12)},
        {"roi_slices": slices},
    )


def _label_crop(w, **options):
    options |= {"label_key": "label", "spatial_size": w.size(), "num_samples": w.rng.randint(1, 3)}
    if w.flag():
        options |= {"image_key": "image", "image_threshold": w.pick(0, 0.0, 20, 10.5, -5)}
    return options | {"allow_smaller": w.flag(0.85)}


def _pad(w, **options):
    options |= {"method": w.pick("symmetric", "end"), "mode": w.per_key(w.pad_mode)}
    if w.flag(0.25):
        options |= {"mode": "constant", w.pick("value", "constant_values"): w.pick(1, -3, 2.5, 7.0, 300)}
    return options


def _flip(w):
    return {"spatial_axis": w.pick(None, w.axes(1)[0], w.axes(w.rng.randint(1, w.rank)), list(w.axes(1)))}


def _rotate(w):
    def angle(*more):
        return w.pick(w.number(0.05, 3.2), (w.number(-3, 0), w.number(0.05, 3)), *more)

    options = {"range_x": angle(), "range_y": angle(0.0), "range_z": angle(0.0), "keep_size": w.flag(0.75)}
    if not options["keep_size"]:  # a whole line through the centre could lie on ties: a known difference
        options["range_z"] = options["range_z"] or 0.3
    return options | w.warp_modes() | {"align_corners": w.per_key(w.flag), "dtype": w.dtype()}


def _affine(w, **options):
    options |= {
        "rotate_range": w.ranges(3, 1 if w.rank == 2 else 3),
        "shear_range": w.ranges(0.4, w.rank),
        "scale_range": w.ranges(0.6, w.rank),
        "translate_range": tuple(w.number(0.3, w.pick(3, 3, 40)) for _ in range(w.rank)),
    }
    return options | w.warp_modes() | ({"spatial_size": w.size(scalar=False)} if w.flag(0.4) else {})


def _zoom(w):
    count = w.pick(0, 0, 2, w.rank)

    def factors(low, high):
        return [w.number(low, high) for _ in range(count)] or w.number(low, high)

    options = {"min_zoom": factors(0.35, 1.1), "max_zoom": factors(1.1, 2), "keep_size": w.flag(0.75)}
    return options | w.resize_modes() | {"padding_mode": w.per_key(w.pad_mode), "dtype": w.dtype()}


def _resize(w):
    longest = {"spatial_size": w.rng.randint(2, 24), "size_mode": "longest"}
    options = {"spatial_size": w.size(24)} if w.flag(0.8) else longest
    if w.flag(0.3):
        options |= {"anti_aliasing": True, "anti_aliasing_sigma": w.pick(None, None, None, 0.0, 0.8, 2.0)}
    return options | w.resize_modes() | {"dtype": w.dtype()}


def _scale_range(w):
    source = {"a_min": w.pick(0, -10, 5, 2.5, -10.0), "a_max": w.pick(60, 40.5, 3)}
    target = {"b_min": w.pick(0, 0.0, -1, None), "b_max": w.pick(1, 1.0, 100, None)}
    return source | target | {"clip": w.flag(), "dtype": w.dtype(narrow=True)}


def _normalise(w):
    options = w.flags("nonzero", "channel_wise")
    if not any(options.values()) and w.flag(0.3):
        options |= {"subtrahend": w.pick(None, 3, 1.5), "divisor": w.pick(None, 2, 0.0, -0.5)}
    return options | {"dtype": w.dtype(narrow=True)}


def _rescale(w):
    by_factor = {"minv": None, "maxv": None, "factor": w.pick(0.5, 1, -2.0)}
    return _scaling(w, "channel_wise", **w.pick({}, {"minv": -1, "maxv": 3.5}, {"minv": 2, "maxv": 1}, by_factor))


def _scaling(w, *flags, narrow=True, **options):
    return options | w.flags(*flags) | {"dtype": w.dtype(narrow)}


def _smooth(w):
    sigmas = {f"sigma_{axis}": w.pick((0.25, 1.5), (0.05, 0.2), (2, 6), (1.0, 1.0)) for axis in "xyz"}
    return sigmas | {"approx": w.pick("erf", "erf", "sampled", "scalespace")}


def _sharpen(w):
    options = {"alpha": w.pick((10.0, 30.0), (0.5, 2)), "sigma2_x": w.pick(0.5, (0.1, 3))}
    return options | {"approx": w.pick("erf", "sampled", "scalespace")}


def _low_resolution(w):
    modes = {"downsample_mode": w.resize_mode(), "upsample_mode": w.resize_mode(), "align_corners": w.flag(0.3)}
    return modes | {"zoom_range": w.pick((0.5, 1.0), (0.2, 0.6), (1.0, 1.7))}


def _dropout(w):
    options = {"holes": w.rng.randint(1, 4), "spatial_size": w.size(5), "dropout_holes": w.flag(0.7)}
    if w.flag(0.4):
        options |= {"max_holes": w.pick(4, 9), "max_spatial_size": w.pick(None, 6, -1)}
    return options | {"fill_value": w.pick(None, 0, 7, 2.5, (1, 9), (0.5, 3.5))}


def _distortion(w):
    options = {"num_cells": w.pick(1, 2, 5, tuple(w.per_axis(1, 4))), "distort_limit": w.pick(0.03, 0.4, (-0.2, 0.9))}
    return options | w.warp_modes()


def _convert(w):
    dtype = w.pick("None", "torch.float32", "torch.float64", "torch.float16", "torch.int64")
    return {"dtype": Source(dtype), "track_meta": w.pick(None, None, True, False)}


def _cast(w):
    floats = "np.float32", "torch.float16", "torch.bfloat16", "np.float64"
    others = "torch.int16", "np.int64", "torch.int32", "torch.bool", "torch.uint8"
    return {"dtype": w.per_key(lambda: Source(w.pick(*floats, *others)))}


def _discrete(w):
    if "label" in (w.keys or ()) and w.flag(0.2):
        w.step_keys = ["label"]
        return {"to_onehot": 4}
    threshold = {"threshold": w.pick(0.5, 2, 10.3)}
    return w.pick(threshold, {"argmax": True}, {"rounding": "torchrounding"}, {"argmax": True, "to_onehot": 4})


def _fixed_affine(w):
    def numbers(*round_ones, low, high):
        return w.pick(None, [w.pick(*round_ones, w.number(low, high)) for _ in range(w.rank)])

    options = {
        "translate_params": numbers(0, 0.5, 2, low=-3, high=3),
        "scale_params": numbers(1, 2, 0.5, -1, low=0.5, high=2),
    }
    if w.flag():
        options |= {
            "rotate_params": [_angle(w) for _ in range(2 * w.rank - 3)],
            "shear_params": numbers(0, low=0, high=0.4),
        }
    options |= {"spatial_size": w.pick(None, w.size(scalar=False)), "dtype": w.dtype()}
    return options | w.warp_modes() | ({} if w.keys else {"image_only": True})


def _angle(w):
    return w.pick(0.0, math.pi / 2, math.pi / 4, math.pi, w.number(-3, 3), w.number(-3, 3))


def _fixed_rotate(w):
    options = {"angle": [_angle(w) for _ in range(2 * w.rank - 3)], "keep_size": w.flag(0.75)}
    return options | w.warp_modes() | {"align_corners": w.per_key(w.flag), "dtype": w.dtype()}


def _fixed_zoom(w):
    factors = [w.pick(0.5, 1, 1.5, 2, w.number(0.35, 2)) for _ in range(w.rank)]
    options = {"zoom": w.pick(factors, factors[0]), "keep_size": w.flag(0.75)}
    return options | w.resize_modes() | {"padding_mode": w.per_key(w.pad_mode), "dtype": w.dtype()}


def _fixed_distortion(w):
    cells = w.rng.randint(1, 4)
    steps = [[w.pick(1.0, w.number(0.6, 1.4)) for _ in range(cells + 1)] for _ in range(w.rank)]
    return {"num_cells": cells, "distort_steps": steps} | w.warp_modes()


def _sigmas(w):
    return w.pick(w.number(0.1, 3), 1, [w.number(0.1, 3) for _ in range(w.rank)])


def _percentiles(w):
    return {"lower": w.pick(0, 0.5, 10, 20.0), "upper": w.pick(20, 75, 99.5, 100), "channel_wise": w.flag()}


def _scale_percentiles(w):
    target = {"b_min": w.pick(0, 0.0, -1, None), "b_max": w.pick(1, 1.0, 100, None)}
    return _scaling(w, "clip", "relative", **_percentiles(w), **target)


def _map_labels(w):
    count = w.rng.randint(1, 4)
    labels = {"orig_labels": w.rng.sample(range(5), count), "target_labels": w.rng.choices(range(5), k=count)}
    return labels | {"dtype": Source(w.pick("np.float32", "np.uint8", "torch.int64", "torch.float64", "int"))}


def _field(w, mode="mode"):
    sizes = {"spatial_size": w.per_axis(4, 12), "rand_size": w.per_axis(2, 5), "pad": w.pick(0, 0, 1)}
    return sizes | w.pick({mode: w.per_key(w.resize_mode)}, {mode: w.linear, "align_corners": w.flag()})


def _deform(w):
    modes = {f"grid_{name}": mode for name, mode in w.warp_modes().items()}
    modes["grid_padding_mode"] = w.pick("zeros", "border", "reflection")
    return _field(w, "field_mode") | modes | {"def_range": w.pick(0.1, 0.5, (0.1, 0.3))} | w.flags("grid_align_corners")


def _holes(w):
    return {name: value for name, value in _dropout(w).items() if name not in ("dropout_holes", "fill_value")}


def _grid(w, **options):
    options |= {
        "patch_size": tuple(w.per_axis(2, 6)),
        "overlap": w.pick(0.0, 0.0, 0.4),
        "num_patches": w.pick(None, 2, 7),
    }
    return options | {"pad_mode": w.pick(None, None, "constant", "reflect", "wrap")}


ARGUMENTS |= {
    "BorderPad": lambda w: {
        "spatial_border": w.pick(1, w.per_axis(-1, 3), w.per_axis(0, 2) * 2),
        "mode": w.per_key(w.pad_mode),
    },
    "CenterScaleCrop": lambda w: {"roi_scale": w.pick(0.5, [w.pick(-1, 0.3, 0.9, 1.5) for _ in range(w.rank)])},
    "RandScaleCrop": lambda w: {
        "roi_scale": w.pick(0.3, 0.8),
        "random_center": w.flag(0.75),
        "random_size": w.flag(0.2),
    },
    "GridSplit": lambda w: {"grid": tuple(w.per_axis(1, 3)), "size": w.pick(None, 2, (3, 1))},
    "Rotate": _fixed_rotate,
    "Zoom": _fixed_zoom,
    "Affine": _fixed_affine,
    "GridDistortion": _fixed_distortion,
    "GaussianSmooth": lambda w: {"sigma": _sigmas(w), "approx": w.pick("erf", "sampled", "scalespace")},
    "GaussianSharpen": lambda w: {"sigma1": _sigmas(w), "sigma2": _sigmas(w), "alpha": w.pick(30.0, 2)},
    "AdjustContrast": lambda w: {"gamma": w.pick(2, 0.7, 1.5)} | w.flags("invert_image", "retain_stats"),
    "StdShiftIntensity": lambda w: _scaling(w, "nonzero", "channel_wise", narrow=False, factor=w.pick(0.5, -2)),
    "GibbsNoise": lambda w: {"alpha": w.pick(0.0, 0.3, 0.8, 1.0)},
    "ScaleIntensityRangePercentiles": _scale_percentiles,
    "ClipIntensityPercentiles": lambda w: _percentiles(w) | {"sharpness_factor": w.pick(None, None, 1.0)},
    "HistogramNormalize": lambda w: _scaling(w, num_bins=w.pick(256, 7), max=w.pick(255, 1)),
    "ThresholdIntensity": lambda w: {
        "threshold": w.pick(0, 2, 10.3, -3),
        "above": w.flag(),
        "cval": w.pick(0.0, 5, 2.5),
    },
    "SignalFillEmpty": lambda w: {"replacement": w.pick(0.0, 3.5)},
    "MaskIntensity": lambda w: {"mask_key": w.pick(*w.keys)},
    "MapLabelValue": _map_labels,
    "LabelFilter": lambda w: {"applied_labels": w.pick(1, [0, 2], [1, 3, 40])},
    "LabelToMask": lambda w: {"select_labels": w.pick(0, [1, 0], [1, 3]), "merge_channels": w.flag()},
    "ConvertToMultiChannelBasedOnBratsClasses": lambda w: {},
    "RepeatChannel": lambda w: {"repeats": w.rng.randint(1, 3)},
    "RemoveRepeatedChannel": lambda w: {"repeats": w.rng.randint(1, 3)},
    "AsChannelLast": lambda w: {"channel_dim": w.pick(0, 1, -1)},
    "Transpose": lambda w: {"indices": w.pick(None, *[[0, *(axis + (axis >= 0) for axis in w.axes(w.rank))]] * 2)},
    "ToNumpy": lambda w: {"dtype": Source(w.pick("None", "np.float32", "np.int64"))},
    "RandSpatialCrop": _random_crop,
    "RandSpatialCropSamples": lambda w: _random_crop(w) | {"num_samples": w.rng.randint(1, 3)},
    "CenterSpatialCrop": lambda w: {"roi_size": w.size()},
    "SpatialCrop": _fixed_crop,
    "RandCropByPosNegLabel": lambda w: _label_crop(w, pos=w.pick(0, 1, 2), neg=w.pick(1, 0.5)),
    "RandCropByLabelClasses": lambda w: _label_crop(
        w, num_classes=4, ratios=w.pick(None, [1, 2, 0, 3]), max_samples_per_class=w.pick(None, None, 2, 9)
    ),
    "SpatialPad": lambda w: _pad(w, spatial_size=w.size(24)),
    "DivisiblePad": lambda w: _pad(w, k=w.size(8)),
    "ResizeWithPadOrCrop": lambda w: _pad(w, spatial_size=w.size(24)),
    "Flip": _flip,
    "RandFlip": _flip,
    "RandAxisFlip": lambda w: {},
    "Rotate90": lambda w: {"k": w.rng.randint(-5, 6), "spatial_axes": w.axes(2)},
    "RandRotate90": lambda w: {"max_k": w.rng.randint(1, 6), "spatial_axes": w.axes(2)},
    "RandRotate": _rotate,
    "RandAffine": lambda w: _affine(w, cache_grid=w.flag(0.2)),
    "Rand2DElastic": lambda w: _affine(w, spacing=w.pick(1, 4, (3, 7)), magnitude_range=(0, 0)),
    "Rand3DElastic": lambda w: _affine(w, sigma_range=(0.5, 5), magnitude_range=(0, 0)),
    "RandGridDistortion": _distortion,
    "RandZoom": _zoom,
    "Resize": _resize,
    "RandSimulateLowResolution": _low_resolution,
    "ShiftIntensity": lambda w: {"offset": w.pick(3, -7, 2.5, 0, 200, -0.25), "safe": w.flag(0.4)},
    "RandShiftIntensity": lambda w: {"offsets": w.pick(5, (0.1, 9), (3, -3))} | w.flags("safe", "channel_wise"),
    "RandScaleIntensity": lambda w: _scaling(w, "channel_wise", factors=w.pick(0.3, (0.1, 0.6), (-1.5, 0.2))),
    "ScaleIntensityRange": _scale_range,
    "NormalizeIntensity": _normalise,
    "ScaleIntensity": _rescale,
    "RandStdShiftIntensity": lambda w: _scaling(
        w, "nonzero", "channel_wise", narrow=False, factors=w.pick(0.5, (1, 2))
    ),
    "RandAdjustContrast": lambda w: (
        {"gamma": w.pick(2.0, (0.7, 1.5), (0.5, 4.5))} | w.flags("invert_image", "retain_stats")
    ),
    "RandScaleIntensityFixedMean": lambda w: _scaling(w, "fixed_mean", "preserve_range", factors=w.pick(0.3, (-2, 1))),
    "RandGaussianNoise": lambda w: _scaling(w, "sample_std", narrow=False, mean=w.pick(0.0, 3, -1.5), std=0.0),
    "RandRicianNoise": lambda w: _scaling(
        w, "channel_wise", "relative", "sample_std", narrow=False, mean=w.pick(0.0, 3.0), std=0.0
    ),
    "RandGaussianSmooth": _smooth,
    "RandGaussianSharpen": _sharpen,
    "RandBiasField": lambda w: _scaling(w, degree=w.rng.randint(1, 5), coeff_range=w.pick((0.0, 0.1), (-0.3, 0.3))),
    "RandGibbsNoise": lambda w: {"alpha": w.pick((0.0, 1.0), (0.5, 0.9), 0.3, (1.0, 1.0), (0.0, 0.0))},
    "RandHistogramShift": lambda w: {"num_control_points": w.pick(3, 10, (3, 20))},
    "RandCoarseDropout": _dropout,
    "RandCoarseShuffle": _holes,
    "RandKSpaceSpikeNoise": lambda w: {"intensity_range": w.pick(None, (5, 8))} | w.flags("channel_wise"),
    "RandSmoothFieldAdjustIntensity": lambda w: _field(w) | {"gamma": w.pick(2.0, (0.1, 1.0))},
    "RandSmoothFieldAdjustContrast": lambda w: _field(w) | {"gamma": w.pick(2.0, (0.5, 4.5))},
    "RandSmoothDeform": _deform,
    "MedianSmooth": lambda w: {"radius": w.pick(0, 1, 1, 2)},
    "RandWeightedCrop": lambda w: {"w_key": "label", "spatial_size": w.size(8), "num_samples": w.rng.randint(1, 3)},
    "GridPatch": lambda w: _grid(w, offset=w.pick(None, tuple(w.per_axis(0, 2)))),
    "RandGridPatch": lambda w: _grid(w, max_offset=w.pick(None, 1, 2), sort_fn=w.pick(None, "random")),
    "KeepLargestConnectedComponent": lambda w: {
        "applied_labels": w.pick(None, 1, [1, 2]),
        "independent": w.flag(0.7),
        "connectivity": w.pick(None, 1),
    },
    "FillHoles": lambda w: {"applied_labels": w.pick(None, 1, [3, 1]), "connectivity": w.pick(None, 1)},
    "CastToType": _cast,
    "AsDiscrete": _discrete,
    "EnsureType": _convert,
    "ToTensor": _convert,
    "Identity": lambda w: {},
    "Lambda": lambda w: {"func": w.per_key(lambda: Source(f"lambda x: {formula(w, 3)}"))},
    "RandLambda": lambda w: {"func": w.per_key(lambda: Source(w.pick(*SMOOTH_FUNCTIONS)))},
    "SqueezeDim": lambda w: {"dim": w.pick(0, -1, 1)},
}
