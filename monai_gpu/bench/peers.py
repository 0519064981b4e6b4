"""Other libraries' ways to augment a batch, each set up as a user who cares about speed would.

A peer builds a contender from an `Outline`. That takes plain tensors, and returns a dictionary of stacked ones. A
library is imported only when it is used, as any may be missing.
"""

from __future__ import annotations

import importlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import affine_grid, grid_sample, pad
from torch.utils.data import default_collate

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.workloads import Chance, Outline, Sample
from monai_gpu.utils.errors import one_line

_GEOMETRY = {"rotate", "zoom", "flips"}
_WITH_INTENSITY = _GEOMETRY | {"blur", "scale", "shift", "noise", "gamma"}
_MODES = {"image": "bilinear", "label": "nearest"}


class Peer(NamedTuple):
    """A way to build a contender, the library that it needs, and the `steps` of an outline that it has (None: all)."""

    name: str
    library: str
    build: Callable[[Outline], Contender]
    steps: set[str] | None
    ranks: tuple[int, ...] = (2, 3)
    cpu_only: bool = False

    def has(self, outline: Outline) -> bool:
        return len(outline.size) in self.ranks and (self.steps is None or outline.steps <= self.steps)


def problem_with(library: str) -> str | None:
    """Why a library cannot be used, if so."""
    try:
        importlib.import_module(library)
    except ModuleNotFoundError:
        return "not installed"
    except Exception as error:  # such as a torchvision that was built for another torch
        return f"broken: {one_line(error)}"
    return None


def _each_sample(augment: Callable[[Any], Sample], prepare: Callable[[Sample], Any] = dict) -> Contender:
    return Contender(lambda batch: default_collate(list(map(augment, batch))), lambda batch: list(map(prepare, batch)))


def _degrees(rotate: Chance) -> tuple[float, float]:
    return math.degrees(rotate.low), math.degrees(rotate.high)


def _batchgenerators(outline: Outline) -> Contender:
    """nnU-Net's augmentation: one sample at a time, with one grid the size of the result."""
    from batchgeneratorsv2.transforms.intensity import brightness, gamma, gaussian_noise
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial import mirroring, spatial
    from batchgeneratorsv2.transforms.utils import compose, random

    rotate, zoom = outline.rotate or Chance(0, 1, 1), outline.zoom or Chance(0, 1, 1)
    turn = {"p_rotation": rotate.prob, "rotation": rotate[1:]}
    grow = {"p_scaling": zoom.prob, "scaling": zoom[1:], "p_synchronize_scaling_across_axes": 1}
    # By default it interpolates each class of a label, which is slower.
    modes = {"mode_seg": "nearest", "border_mode_seg": "border", "padding_mode_image": "border"}
    makers: list[tuple[Chance | None, Any]] = [
        (outline.blur, lambda ends: GaussianBlurTransform(ends, synchronize_channels=True)),
        (outline.scale, lambda ends: brightness.MultiplicativeBrightnessTransform(ends, synchronize_channels=True)),
        (outline.shift, lambda ends: brightness.BrightnessAdditiveTransform(0, ends[1] / 2)),
        (outline.noise, lambda ends: gaussian_noise.GaussianNoiseTransform(ends, synchronize_channels=True)),
        (outline.gamma, lambda ends: gamma.GammaTransform(ends, 0, True, p_per_channel=1, p_retain_stats=0)),
    ]
    warp = spatial.SpatialTransform(outline.size, 0, random_crop=False, **turn, **grow, **modes)
    intensity = [random.RandomTransform(make(chance[1:]), chance.prob) for chance, make in makers if chance]
    chain = compose.ComposeTransforms([warp, *intensity, mirroring.MirrorTransform(outline.flips)])
    names = {"image": "image", "label": "segmentation"}

    def augment(sample: Sample) -> Sample:
        result = chain(**{names[key]: item for key, item in sample.items()})
        return {key: result[names[key]] for key in sample}

    return _each_sample(augment)


def nnunet_chain(patch: Sequence[int], angle: float, levels: int, label_mode: str) -> Callable[[Any], Any]:
    """nnU-Net's own chain and arguments, less the mask and the -1 label, which ours has no use for."""
    from batchgeneratorsv2.transforms.intensity import brightness, contrast, gamma, gaussian_noise
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial import low_resolution, mirroring, spatial
    from batchgeneratorsv2.transforms.utils import compose, deep_supervision_downsampling, random

    turn = {"p_rotation": 0.2, "rotation": (-angle, angle)}
    zoom = {"p_scaling": 0.2, "scaling": (0.7, 1.4), "p_synchronize_scaling_across_axes": 1}
    factor, exponent = contrast.BGContrast((0.75, 1.25)), contrast.BGContrast((0.7, 1.5))
    steps = [
        (gaussian_noise.GaussianNoiseTransform((0, 0.1), synchronize_channels=True), 0.1),
        (GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5, benchmark=True), 0.2),
        (brightness.MultiplicativeBrightnessTransform(factor, False), 0.15),
        (contrast.ContrastTransform(factor, True, False), 0.15),
        (low_resolution.SimulateLowResolutionTransform((0.5, 1), False, True, None, p_per_channel=0.5), 0.25),
        (gamma.GammaTransform(exponent, 1, False, 1, 1), 0.1),
        (gamma.GammaTransform(exponent, 0, False, 1, 1), 0.3),
    ]
    warp = spatial.SpatialTransform(patch, 0, random_crop=False, mode_seg=label_mode, **turn, **zoom)
    pyramid = deep_supervision_downsampling.DownsampleSegForDSTransform([0.5**level for level in range(levels)])
    rare = [random.RandomTransform(step, prob) for step, prob in steps]
    chain = compose.ComposeTransforms([warp, *rare, mirroring.MirrorTransform((0, 1, 2)), pyramid])
    return lambda samples: default_collate([chain(image=one["image"], segmentation=one["label"]) for one in samples])


def _torchio(outline: Outline) -> Contender:
    """One subject at a time, resampled by SimpleITK. A 2D image is a volume of one slice."""
    import torchio as tio

    planar, rotate, zoom = len(outline.size) == 2, outline.rotate, outline.zoom
    size, kinds = (*outline.size, 1) if planar else outline.size, {"image": tio.ScalarImage, "label": tio.LabelMap}

    def cut(subject: Any) -> Any:
        for image in subject.get_images(intensity_only=False) if subject.spatial_shape != size else ():
            image.set_data(_centre(image.data, size))  # a view, where tio.CropOrPad would copy
        return subject

    def apply(function: Callable[..., torch.Tensor], ends: Sequence[float], **options: Any) -> Any:
        return tio.Lambda(lambda data: function(data, random.uniform(*ends)), [tio.INTENSITY], **options)

    turn: Any = {"degrees": (0, 0, 0, 0) * planar + _degrees(rotate), "p": rotate.prob} if rotate else {}
    grow: Any = {"scales": zoom[1:], "p": zoom.prob} if zoom else {}
    parts = [turn | grow] if rotate and zoom and rotate.prob == zoom.prob == 1 else [turn, grow]
    fixed = {"scales": 0, "degrees": 0, "isotropic": True, "default_pad_value": 0, "copy": False}
    makers: list[tuple[Chance | None, Any]] = [
        (outline.blur, tio.RandomBlur),
        (outline.scale, partial(apply, torch.mul)),
        (outline.shift, partial(apply, torch.add)),
        (outline.noise, partial(tio.RandomNoise, 0)),
        (outline.gamma, lambda ends, **options: tio.RandomGamma((math.log(ends[0]), math.log(ends[1])), **options)),
    ]
    steps: list[Any] = [*(tio.RandomAffine(**fixed | part) for part in parts if part), cut]
    steps += [make(chance[1:], p=chance.prob, copy=False) for chance, make in makers if chance]
    steps.append(tio.RandomFlip(outline.flips, outline.flip_prob, copy=False))

    def prepare(sample: Sample) -> Any:
        return tio.Subject({key: kinds[key](tensor=one[..., None] if planar else one) for key, one in sample.items()})

    def augment(subject: Any) -> Sample:
        for step in steps:
            subject = step(subject)
        return _with_byte_label({key: subject[key].data.squeeze(-1) for key in kinds if key in subject})

    return _each_sample(augment, prepare)


def _with_byte_label(sample: Sample) -> Sample:
    return {key: item.to(torch.uint8) if key == "label" else item for key, item in sample.items()}


def _kornia(outline: Outline) -> Contender:
    """Whole stacked batches. The label is replayed with the image's parameters, in nearest mode."""
    import kornia.augmentation as ka
    from kornia.constants import Resample

    planar, rotate, zoom = len(outline.size) == 2, outline.rotate, outline.zoom
    affine: Any = ka.RandomAffine if planar else ka.RandomAffine3D
    warps = [affine(_degrees(rotate), p=rotate.prob)] if rotate else []
    warps += [affine(0.0, scale=zoom[1:], p=zoom.prob)] if zoom else []
    kinds: list[Any] = [ka.RandomVerticalFlip, ka.RandomHorizontalFlip]
    if not planar:
        kinds = [ka.RandomDepthicalFlip3D, ka.RandomVerticalFlip3D, ka.RandomHorizontalFlip3D]
    flips = [kinds[axis](p=outline.flip_prob) for axis in outline.flips]

    def apply(steps: list[Any], batch: Sample, **label_flags: Any) -> Sample:
        for step in steps:
            params = step.forward_parameters(batch["image"].shape)
            batch = {key: step(item, params, **(label_flags if key == "label" else {})) for key, item in batch.items()}
        return batch

    def run(batch: Sample) -> Sample:
        batch = apply(warps, {key: item.float() for key, item in batch.items()}, resample=Resample.NEAREST)
        return _with_byte_label(apply(flips, {key: _centre(item, outline.size) for key, item in batch.items()}))

    return Contender(run, default_collate)


def _torchvision(outline: Outline) -> Contender:
    """The v2 transforms, one sample at a time, since a batch would get one draw for all of its images."""
    from torchvision.transforms import InterpolationMode, v2
    from torchvision.tv_tensors import Mask

    steps, linear = [], InterpolationMode.BILINEAR
    if rotate := outline.rotate:
        steps.append(v2.RandomApply([v2.RandomRotation(_degrees(rotate), linear)], rotate.prob))
    if zoom := outline.zoom:
        steps.append(v2.RandomApply([v2.RandomAffine(0, scale=zoom[1:], interpolation=linear)], zoom.prob))
    flips = [(v2.RandomVerticalFlip, v2.RandomHorizontalFlip)[axis](outline.flip_prob) for axis in outline.flips]
    chain = v2.Compose([*steps, v2.CenterCrop(outline.size), *flips])
    return _each_sample(chain, lambda one: {key: Mask(item) if key == "label" else item for key, item in one.items()})


def _opencv(outline: Outline) -> Contender:
    """Rotation, zoom, crop and flips as one `warpAffine` for each plane, written straight into the batch."""
    import cv2

    modes = {"image": cv2.INTER_LINEAR, "label": cv2.INTER_NEAREST}

    def run(samples: list[dict[str, np.ndarray]]) -> Sample:
        batch = {key: np.empty((len(samples), len(one), *outline.size), one.dtype) for key, one in samples[0].items()}
        for index, sample in enumerate(samples):
            matrix = _opencv_matrix(outline, sample["image"].shape[1:])
            for key, planes in sample.items():
                flags = modes[key] | cv2.WARP_INVERSE_MAP
                for plane, target in zip(planes, batch[key][index], strict=True):
                    cv2.warpAffine(plane, matrix, outline.size[::-1], target, flags, cv2.BORDER_REPLICATE)
        return {key: torch.from_numpy(item) for key, item in batch.items()}

    return Contender(run, lambda samples: [{key: item.numpy() for key, item in one.items()} for one in samples])


def _opencv_matrix(outline: Outline, size: tuple[int, ...]) -> np.ndarray:
    """The matrix from the result's (x, y) to the input's."""
    angle, zoom = _amount(outline.rotate) or 0.0, _amount(outline.zoom) or 1.0
    cos, sin = math.cos(angle) / zoom, math.sin(angle) / zoom
    x, y = (-1 if axis in outline.flips and random.random() < outline.flip_prob else 1 for axis in (1, 0))
    (from_y, from_x), (to_y, to_x) = (((side - 1) / 2 for side in sides) for sides in (size, outline.size))
    rows = [(cos * x, -sin * y, from_x), (sin * x, cos * y, from_y)]
    return np.array([(a, b, middle - a * to_x - b * to_y) for a, b, middle in rows])


def _amount(chance: Chance | None) -> float | None:
    """The amount of a step, or None if it does not fire."""
    return random.uniform(chance.low, chance.high) if chance and random.random() < chance.prob else None


def _centre(data: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """A view of the middle of the last axes."""
    for axis, length in enumerate(size, -len(size)):
        data = data.narrow(axis, data.shape[axis] // 2 - length // 2, length)
    return data


def _by_hand(outline: Outline) -> Contender:
    """Plain torch, as one would write it for speed.

    All geometry is one batched `grid_sample` the size of the result, for the samples that need it. The rest is done in
    place, and only where it fires.
    """

    def finish(batch: Sample) -> Sample:
        for image in batch["image"] if outline.steps - _GEOMETRY else ():
            _adjust(image, outline)
        return batch

    if outline.rotate or outline.zoom:
        return Contender(lambda batch: finish(_warp(batch, outline)), default_collate)
    return Contender(lambda batch: finish(default_collate([part for one in batch for part in _patches(one, outline)])))


def _flipped(outline: Outline) -> list[int]:
    return [axis for axis in outline.flips if random.random() < outline.flip_prob]


def _patches(sample: Sample, outline: Outline) -> Iterator[Sample]:
    size, half = np.array(sample["image"].shape[1:]), np.array(outline.size) // 2
    slack = size - outline.size
    starts = [[random.randint(0, room) for room in slack]]
    if outline.label_crops:
        foreground = sample["label"].flatten() > 0
        kinds = [mask.nonzero() for mask in (foreground, (sample["image"][0].flatten() > 0) & ~foreground)]
        picks = [int(random.choice(random.choice(kinds))) for _ in range(outline.label_crops)]
        starts = np.clip(np.transpose(np.unravel_index(picks, size)) - half, 0, slack).tolist()
    for start in starts:
        box = (slice(None), *(slice(at, at + length) for at, length in zip(start, outline.size, strict=True)))
        patch, axes, turns = {key: item[box] for key, item in sample.items()}, _flipped(outline), _amount(outline.turn)
        if axes:
            patch = {key: item.flip([axis + 1 for axis in axes]) for key, item in patch.items()}
        yield {key: item.rot90(int(turns), (1, 2)) for key, item in patch.items()} if turns else patch


def _warp(batch: Sample, outline: Outline) -> Sample:
    image = batch["image"]
    matrices = [_matrix(outline, image.shape[2:]) for _ in range(len(image))]
    fired = [index for index, matrix in enumerate(matrices) if matrix is not None]
    warped: Sample = {}
    if fired:
        theta = torch.tensor(np.array([matrices[index] for index in fired]), dtype=torch.float32).to(image.device)
        grid = affine_grid(theta, [len(fired), 1, *outline.size], align_corners=False)
        for key, item in batch.items():
            source = item if len(fired) == len(item) else item[fired]
            warped[key] = grid_sample(source.float(), grid, _MODES[key], "border", align_corners=False).to(item.dtype)
    if len(fired) == len(image):
        return warped
    result = {key: item.new_empty((*item.shape[:2], *outline.size)) for key, item in batch.items()}
    for index in set(range(len(image))) - set(fired):
        axes = [axis + 1 for axis in _flipped(outline)]
        for key, item in batch.items():
            kept = _centre(item[index], outline.size)
            result[key][index] = kept.flip(axes) if axes else kept
    for key, item in warped.items():
        result[key][fired] = item
    return result


def _matrix(outline: Outline, size: Sequence[int]) -> np.ndarray | None:
    """`affine_grid`'s matrix for a rotation, a zoom and flips, or None if neither of the first two fires."""
    rank, zoom = len(size), _amount(outline.zoom)
    rotate = outline.rotate if _amount(outline.rotate) else None
    if not (zoom or rotate):
        return None
    matrix = np.eye(rank) / (zoom or 1)
    for a, b in itertools.combinations(range(rank), 2):
        turn, angle = np.eye(rank), random.uniform(rotate.low, rotate.high) if rotate else 0.0
        turn[[a, a, b, b], [a, b, a, b]] = math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)
        matrix = matrix @ turn
    matrix[:, _flipped(outline)] *= -1
    matrix *= np.array(outline.size) / np.array(size)[:, None]
    return np.hstack([matrix[::-1, ::-1], np.zeros((rank, 1))])


def _adjust(image: torch.Tensor, outline: Outline) -> None:
    if sigma := _amount(outline.blur):
        image.copy_(_blur(image, sigma))
    for channel in image if outline.normalise else ():
        mask = channel != 0
        count = mask.count_nonzero()
        channel.sub_(channel.sum() / count).mul_(mask)
        channel.mul_(count.sqrt() / torch.linalg.vector_norm(channel))
    if factor := _amount(outline.scale):
        image.mul_(factor)
    if offset := _amount(outline.shift):
        image.add_(offset)
    if std := _amount(outline.noise):
        image.add_(torch.randn_like(image), alpha=std)
    if gamma := _amount(outline.gamma):
        low, high = image.aminmax()
        image.sub_(low).div_(high - low + 1e-7).pow_(gamma).mul_(high - low).add_(low)


def _blur(image: torch.Tensor, sigma: float) -> torch.Tensor:
    """Separable, as sums of shifted slices."""
    radius = int(4 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    for axis in range(1, image.ndim):
        padded = pad(image, [0, 0] * (image.ndim - 1 - axis) + [radius, radius])
        image = torch.zeros_like(image)
        for tap, weight in enumerate((weights / weights.sum()).tolist()):
            image.add_(padded.narrow(axis, tap, image.shape[axis]), alpha=weight)
    return image


PEERS = (
    Peer("batchgeneratorsv2", "batchgeneratorsv2", _batchgenerators, _WITH_INTENSITY, cpu_only=True),
    Peer("TorchIO", "torchio", _torchio, _WITH_INTENSITY, cpu_only=True),
    Peer("kornia", "kornia", _kornia, _GEOMETRY),
    Peer("torchvision", "torchvision", _torchvision, _GEOMETRY, ranks=(2,)),
    Peer("OpenCV", "cv2", _opencv, _GEOMETRY, ranks=(2,), cpu_only=True),
    Peer("torch by hand", "torch", _by_hand, None),
)
