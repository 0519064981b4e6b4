"""From the command line to scans, and to a chain that takes them: that of the configs, or else the demo's."""

from __future__ import annotations

import argparse
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import monai.transforms as mt
import nibabel
import numpy as np
import torch

from monai_gpu.checks.copies import READERS, flat_copy, with_steps
from monai_gpu.checks.synthetic import EXAMPLE, KEYS, MODES, in_ras, mri, synthetic_label, write_scan
from monai_gpu.cli.config import Config
from monai_gpu.cli.folders import Case, folded, pair_files, read_image, vet_cases
from monai_gpu.tracing.chains import dictionary_steps, is_plain, steps_in
from monai_gpu.transforms.rotate_flip import rotation_input_size
from monai_gpu.utils.errors import InputError

_LABEL_WORDS = ("label", "seg", "mask", "gt", "target")
_LARGEST_PATCH = {2: (128, 128), 3: (64, 64, 24)}
_ANGLE = math.pi / 6
_MOST_CLASSES = 256
_AIR, _SOFT_TISSUE = -900, (-200, 300)  # in Hounsfield units


def find_cases(args: argparse.Namespace, limit: int, name: str | None = None) -> list[Case]:
    """Up to ``limit`` vetted cases from ``--images`` and ``--labels``, or the example's. That with `name` is first."""
    if args.labels and not args.images:
        raise InputError("--labels needs --images")
    for time_point in () if args.images else (0, 1):
        write_scan(args.scratch, f"brain{time_point}.nii", mri(time_point))
    found = pair_files(args.images, args.labels) if args.images else pair_files(args.scratch, args.scratch)
    named = [case for case in found if name is not None and folded(case.name) == folded(name)]
    cases = vet_cases(named + [case for case in found if case not in named], limit, args.scratch)
    if name is not None and not named:
        first = ", ".join(case.name for case in found[:5])
        raise InputError(f"--case {name}: there is no such case; the first are {first}")
    print(f"Scans: {f'{len(cases)} of {len(found)} in {args.images}' if args.images else EXAMPLE}", flush=True)
    return cases


def chain_for(args: argparse.Namespace, cases: Sequence[Case]) -> tuple[mt.Compose, Sequence[Hashable]]:
    """A chain that loads the cases, and its keys for the image and perhaps the label. Array transforms have none."""
    if not args.configs:
        if args.id or args.set:
            raise InputError("--id and --set need a CONFIG")
        print("Chain: the demo's, in MONAI's own transforms; name a CONFIG to use your own", flush=True)
        return fit_recipe(cases, make_labels=False).chain, KEYS
    print(f"Chain: from {', '.join(map(str, args.configs))} (a config is code: use only those you trust)", flush=True)
    chain = Config(args.configs, args.set).chain(args.id)
    keyed = dictionary_steps(chain)
    readers = [step for step in keyed if isinstance(step, mt.LoadImaged)]
    keys = list(dict.fromkeys(key for step in readers or keyed for key in step.keys))
    if readers and len(keys) > 2:
        raise InputError(f"the chain reads {keys}, but --images and --labels fill two keys; use check --datalist")
    # Any further keys are made by the chain itself.
    keys = sorted(keys[:2], key=lambda key: any(word in str(key).lower() for word in _LABEL_WORDS))
    needs_label = any(not step.allow_missing_keys for step in keyed if keys[1:] and keys[1] in step.keys)
    if needs_label and cases[0].label is None:
        raise InputError(f"the chain reads '{keys[1]}' too; give the labels with --labels")
    return chain if any(isinstance(step, READERS) for step in steps_in(chain)) else _with_loading(chain, keys), keys


def _with_loading(chain: mt.Compose, keys: Sequence[Hashable]) -> mt.Compose:
    add_channel = not any(isinstance(step, (mt.EnsureChannelFirst, mt.EnsureChannelFirstd)) for step in steps_in(chain))
    load = (
        mt.LoadImaged(keys, ensure_channel_first=add_channel, allow_missing_keys=True)
        if keys
        else mt.LoadImage(ensure_channel_first=add_channel)
    )
    print(f"The chain loads no files, so {type(load).__name__} is put before it as step 0")
    return with_steps(chain if is_plain(chain) else mt.Compose(), (load, *flat_copy(chain).transforms))


class Recipe(NamedTuple):
    """The demo's chain, the size of its patches, and the value that each class has in the files."""

    chain: mt.Compose
    patch: tuple[int, ...]
    label_values: tuple[int, ...]


def fit_recipe(cases: Sequence[Case], make_labels: bool) -> Recipe:
    """Load, turn upright, scale and crop; then rotate in the axial plane, flip and vary the intensity.

    The steps are MONAI's own. ``make_labels`` gives cases that have no label a synthetic one.
    """
    patch, values = _patch(cases), _label_values(cases)
    keys, is_planar = KEYS if values else KEYS[:1], len(patch) == 2
    steps = [mt.LoadImaged(keys, ensure_channel_first=True), *([] if is_planar else [in_ras(keys)])]
    steps.append(mt.Lambdad("image", _to_unit_range))
    if values:  # which may be sparse, and the network needs no channel for the unused ones
        steps.append(mt.MapLabelValued("label", values, range(len(values)), torch.uint8))  # type: ignore[arg-type]
    elif make_labels:
        steps.append(mt.Lambdad("image", synthetic_label, overwrite="label"))
        keys, values = KEYS, (0, 1, 2)
    angles = (_ANGLE, 0.0, 0.0) if is_planar else (0.0, 0.0, _ANGLE)
    steps += [
        # Cropping wider than the patch keeps padding out of its corners, where the scan is large enough.
        mt.RandSpatialCropd(keys, rotation_input_size(patch, *angles)),
        mt.RandRotated(keys, *angles, prob=1.0, mode=MODES[: len(keys)]),
        mt.CenterSpatialCropd(keys, patch),
        *(mt.RandFlipd(keys, 0.5, axis) for axis in (0, 1)),
        mt.RandAdjustContrastd("image", 0.5, (0.7, 1.5)),
        mt.RandScaleIntensityd("image", 0.1, prob=0.5),
        mt.RandShiftIntensityd("image", 0.05, prob=0.5),
    ]
    return Recipe(mt.Compose(steps), patch, values)


def _patch(cases: Sequence[Case]) -> tuple[int, ...]:
    """A size that all scans hold once they are upright."""
    sizes, forms = [], []
    for case in cases:
        image = read_image(path := case.images[0])
        if image.ndim - 1 not in _LARGEST_PATCH:
            raise InputError(f"{path}: has the shape {tuple(image.shape)}; a CONFIG must say which axes are channels")
        forms.append(f"{image.ndim - 1}D with {len(case.images) * len(image)} channel(s)")
        if forms[-1] != forms[0]:
            raise InputError(f"{path}: is {forms[-1]}, but {cases[0].images[0].name} is {forms[0]}")
        axes = np.argsort(nibabel.io_orientation(image.affine.numpy())[:, 0]) if image.ndim == 4 else (0, 1)
        sizes += [_LARGEST_PATCH[len(axes)], tuple(image.shape[1 + axis] for axis in axes)]
    return tuple(int(size if size < 8 else size - size % 4) for size in np.min(sizes, 0))  # the network halves it twice


def _label_values(cases: Sequence[Case]) -> tuple[int, ...]:
    found: set[float] = set()
    for case in cases:
        if case.label is None:
            return ()
        label = read_image(case.label).numpy()
        values = np.unique(label)
        found |= {0, *values.tolist()}
        whole = np.isfinite(values).all() and (values == values.round()).all()
        if not whole or len(found) > _MOST_CLASSES or len(label) > 1 or math.prod(label.shape[4:]) > 1:
            raise InputError(
                f"{case.label}: is no map of up to {_MOST_CLASSES} class numbers ({len(values)} values in the shape "
                f"{label.shape}); are --images and --labels swapped?"
            )
    return tuple(sorted(map(int, found), key=lambda value: (value != 0, value)))


def _to_unit_range(image: torch.Tensor) -> torch.Tensor:
    image = image.nan_to_num(0.0, 0.0, 0.0)
    scale: mt.Transform = mt.ScaleIntensityRangePercentiles(0.5, 99.5, 0.0, 1.0, clip=True, channel_wise=True)
    if len(image) == 1 and (image < _AIR).float().mean() > 0.01:  # a CT, in which air would use up most of the range
        scale = mt.ScaleIntensityRange(*_SOFT_TISSUE, 0.0, 1.0, clip=True)
    return torch.as_tensor(scale(image))
