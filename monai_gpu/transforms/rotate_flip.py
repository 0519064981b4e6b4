"""A random rotation, a centre crop and random flips, in one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.config import KeysCollection
from monai.utils import ensure_tuple

from monai_gpu.core.rows import Subset, first, identity, shared, take
from monai_gpu.core.views import View, translation
from monai_gpu.engine.single.samples import run_alone
from monai_gpu.lowering.croppad.crops import centre_boxes, later_margins
from monai_gpu.lowering.croppad.pads import padding
from monai_gpu.lowering.spatial.resampling import about_centres, rotation, warp
from monai_gpu.lowering.spatial.rotations import draw_angles
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import LINEAR, warp_mode, warp_padding
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Later, push, record
from monai_gpu.tracing.registry import lowers
from monai_gpu.tracing.volumes import Volumes, only
from monai_gpu.transforms.checks import AngleRange, angle_ranges, choices, images_of, probability, sizes

_MODES = ("nearest", *LINEAR)
_PADDINGS = ("zeros", "border", "reflection")


class RandRotateFlip(mt.Randomizable, mt.InvertibleTransform):
    """Rotate by random angles, keep the centre, and flip at random, computing only the voxels that are kept.

    For a seed it gives the values of `Compose([RandRotate, CenterSpatialCrop, RandFlip for each axis])`. Floats keep
    their dtype, as does anything in nearest mode; interpolated integers become float32.

    Args:
        range_x: the angle about the first axis (in 2D, in the plane) is drawn from `(-range_x, range_x)`, or from a
            pair. In radians.
        range_y: likewise about the second axis, in 3D.
        range_z: likewise about the third axis, in 3D.
        prob: the chance of rotating. The crop and the flips do not depend on it.
        flip_prob: the chance of flipping, for each axis.
        flip_axes: the spatial axes that may flip. None is all of them.
        spatial_size: the size of the centre to keep. None keeps all. See `rotation_input_size`.
        mode: "bilinear" or "nearest".
        padding_mode: "border", "zeros" or "reflection".

    Example:
        >>> RandRotateFlip(spatial_size=(64, 64))(torch.rand(3, 92, 92)).shape
        torch.Size([3, 64, 64])
    """

    backend = mt.RandRotate.backend

    def __init__(
        self,
        range_x: AngleRange = math.pi,
        range_y: AngleRange = 0.0,
        range_z: AngleRange = 0.0,
        prob: float = 1.0,
        flip_prob: float = 0.5,
        flip_axes: Sequence[int] | int | None = None,
        spatial_size: Sequence[int] | int | None = None,
        mode: Sequence[str] | str = "bilinear",
        padding_mode: Sequence[str] | str = "border",
    ) -> None:
        turns: Any = *angle_ranges(type(self).__name__, range_x, range_y, range_z), probability(self, "prob", prob)
        rotate = mt.RandRotated(self.keys, *turns) if isinstance(self, mt.MapTransform) else mt.RandRotate(*turns)
        self.flip_axes = None if flip_axes is None else tuple(ensure_tuple(flip_axes))
        if not all(isinstance(axis, int | np.integer) and -3 <= axis < 3 for axis in self.flip_axes or ()):
            raise ValueError(f"{type(self).__name__} got flip_axes={flip_axes!r}. Give spatial axes, from 0 to 2.")
        self.spatial_size = None if spatial_size is None else sizes(self, "spatial_size", spatial_size)
        self._modes = choices(self, "mode", mode, _MODES)
        self._padding_modes = choices(self, "padding_mode", padding_mode, _PADDINGS)
        count = 3 if self.flip_axes is None else len(self.flip_axes)
        flips = [mt.RandFlip(probability(self, "flip_prob", flip_prob)) for _ in range(count)]
        self._steps = mt.Compose([rotate, *flips])  # the random steps of the stock chain, which draw for it

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Any:
        self._steps.set_random_state(seed, state)
        return self

    def _draw(self, rank: int, count: int) -> tuple[Subset, np.ndarray, np.ndarray]:
        """The rows that are rotated, their rotations, and for each row and axis whether it is flipped."""
        rotate, *flips = self._steps.transforms
        turned, angles = draw_angles(rotate, count)
        flipped = np.zeros((count, rank), bool)
        for axis, flip in zip(range(rank) if self.flip_axes is None else self.flip_axes, flips, strict=False):
            flipped[:, axis % rank] ^= draws.gate(flip, count).flags
        return turned, rotation(rank, angles), flipped

    def _lower(self, call: Call) -> None:
        images = images_of(call, self.spatial_size)
        if not images:
            self._draw(3, call.count)
            return
        size, rank = images[0].size, images[0].rank
        if not all(-rank <= axis < rank for axis in self.flip_axes or ()):
            raise ValueError(f"{type(self).__name__} has flip_axes={self.flip_axes}, but the image is {rank}D.")
        box, header = centre_boxes(self.spatial_size, size), call.header(self)
        turned, turn, flipped = self._draw(rank, call.count)
        own = shared(take(size, turned.rows)) if turned else size
        matrix = about_centres(turn, own, own) if turned else turn
        mirror = translation(flipped * np.subtract(box.shape, 1))
        mirror[:, range(rank), range(rank)] = 1 - 2 * flipped
        view = box.then(View(box.shape, mirror))
        extra = {
            "rot_mat": Later(lambda place: None if place < 0 else matrix[place].copy(), turned.places),
            "cropped": later_margins(size, box),
            "axes": Later(lambda flags: tuple(flags.nonzero()[0].tolist()), flipped),
        }
        for image in images:
            mode, padding_mode = self._modes[image.slot], self._padding_modes[image.slot]
            _resample(image, turned, matrix, mode, padding_mode)
            image.view(view)
            push(image, record(header, size, {**extra, "mode": mode, "padding_mode": padding_mode}))

    def _lower_inverse(self, call: Call) -> None:
        for slot, key, item in call.items():
            metadata = getattr(item, "metadata", None)
            history = first(metadata.states).get("_applied_operations", []) if metadata else []
            # A record holds all that the inverse needs, so one from a copy in a worker process serves as well.
            mine = [index for index, entry in enumerate(history) if entry.get("class") == type(self).__name__]
            if not (metadata and mine):
                raise RuntimeError(
                    f"{type(self).__name__} cannot invert {'the image' if key is None else f'key {key!r}'}, whose "
                    "history has no record of it. Invert one sample of decollate_batch(batch), with metadata tracked."
                )
            extra, image = history[mine[-1]]["extra_info"], call.volumes(slot, key, item)
            metadata.replace_history(history[: mine[-1]] + history[mine[-1] + 1 :])
            image.view(View.flip(image.size, tuple(extra["axes"])))
            if any(cropped := extra["cropped"]):
                op, matrix = padding(image.size, tuple(zip(cropped[::2], cropped[1::2], strict=True)), "constant")
                image.resample(op)
                image.move(matrix)
            turned = Subset.of(np.array([extra["rot_mat"] is not None]))
            back = np.linalg.inv(extra["rot_mat"]) if turned else identity(image.rank)
            _resample(image, turned, back, extra["mode"], extra["padding_mode"])

    def __call__(self, data: Any) -> Any:
        return run_alone(RandRotateFlip._lower, self, data)

    def inverse(self, data: Any) -> Any:
        """Undo the flips, pad with zeros to the size before the crop, and rotate back."""
        return run_alone(RandRotateFlip._lower_inverse, self, data)


def _resample(image: Volumes, turned: Subset, matrix: np.ndarray, mode: str, padding_mode: str) -> None:
    dtype = image.dtype if mode == "nearest" or image.dtype.is_floating_point else torch.float32
    for part in only([image], turned):
        warp(part, part.size, matrix, warp_mode(mode, image.rank), warp_padding(padding_mode))
        part.move(matrix)
    image.cast(dtype)


class RandRotateFlipd(RandRotateFlip, mt.MapTransform):
    """The dictionary form of `RandRotateFlip`: one geometry for all keys, and a mode for each.

    For a seed it gives the values of `Compose([RandRotated, CenterSpatialCropd, RandFlipd for each axis])`. Its other
    arguments are the array form's.

    Args:
        keys: the images, all of one spatial size.
        mode: "bilinear" or "nearest", or one for each key. Labels need "nearest".
        padding_mode: "border", "zeros" or "reflection", or one for each key.
        allow_missing_keys: skip keys that a sample lacks.

    Example:
        >>> turn = RandRotateFlipd(["image", "label"], 0.3, 0.3, 0.3, mode=("bilinear", "nearest"))
        >>> turn({"image": torch.rand(1, 8, 8, 8), "label": torch.ones(1, 8, 8, 8, dtype=torch.uint8)})["label"].dtype
        torch.uint8
    """

    def __init__(
        self,
        keys: KeysCollection,
        range_x: AngleRange = math.pi,
        range_y: AngleRange = 0.0,
        range_z: AngleRange = 0.0,
        prob: float = 1.0,
        flip_prob: float = 0.5,
        flip_axes: Sequence[int] | int | None = None,
        spatial_size: Sequence[int] | int | None = None,
        mode: Sequence[str] | str = "bilinear",
        padding_mode: Sequence[str] | str = "border",
        allow_missing_keys: bool = False,
    ) -> None:
        mt.MapTransform.__init__(self, keys, allow_missing_keys)
        RandRotateFlip.__init__(
            self, range_x, range_y, range_z, prob, flip_prob, flip_axes, spatial_size, mode, padding_mode
        )


lowers(RandRotateFlip, RandRotateFlipd)(RandRotateFlip._lower)
RandRotateFlipD = RandRotateFlipDict = RandRotateFlipd


_ANGLES_PER_AXIS = {0: 1, 1: 20_001, 2: 513, 3: 65}  # by the number of axes that turn


def rotation_input_size(
    spatial_size: Sequence[int], range_x: AngleRange = math.pi, range_y: AngleRange = 0.0, range_z: AngleRange = 0.0
) -> tuple[int, ...]:
    """The size to crop before `RandRotateFlip`, so that no padding shows in its result at any angle.

    `spatial_size` is that of the result, in 2D or 3D. The ranges are those of `RandRotateFlip`.

    Example:
        >>> rotation_input_size((512, 512))
        (724, 724)
        >>> rotation_input_size((96, 96, 32), range_x=0, range_z=0.3)
        (120, 120, 32)
    """
    if np.ndim(spatial_size) != 1 or len(spatial_size) not in (2, 3) or not all(side >= 1 for side in spatial_size):
        raise ValueError(f"rotation_input_size got spatial_size={spatial_size!r}. Give two or three positive sizes.")
    rank = len(spatial_size)
    ranges = angle_ranges("rotation_input_size", range_x, range_y, range_z)[: 1 if rank == 2 else 3]
    turning = [axis for axis, ends in enumerate(ranges) if any(ends)]
    count = _ANGLES_PER_AXIS[len(turning)]
    tried = [np.linspace(min(ends), min(max(ends), min(ends) + math.tau), count if any(ends) else 1) for ends in ranges]
    turns = rotation(rank, np.stack(np.meshgrid(*tried), -1).reshape(-1, len(tried)))[:, :-1, :-1]
    halves = (np.array(spatial_size) - 1) / 2
    reach, spacing = (np.abs(turns) @ halves).max(0), sum(tried[axis][1] - tried[axis][0] for axis in turning)
    # Between the tried angles a corner gets further out by no more than this, and never past its own distance.
    radius = np.linalg.norm(halves)
    moves = np.array([rank == 2 or turning != [axis] for axis in range(rank)])
    reach = np.minimum(reach + moves * radius * spacing**2 / 8, radius)
    # Whole voxels on each side, so that the kept centre is the centre of rotation.
    return tuple(map(int, np.add(spatial_size, 2 * np.ceil(reach - halves - 1e-9).clip(0))))
