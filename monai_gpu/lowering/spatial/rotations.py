"""Rotations by given and by random angles."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import create_rotate
from monai.utils import ensure_tuple_rep

from monai_gpu.core.rows import Each, Shape, Subset, as_array, as_shapes, distinct, each, listed, shared
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.spatial.resampling import (
    ARGUMENTS,
    ON_TIES,
    Modes,
    about_centres,
    has_many_ties,
    modes_of,
    move_affine_alone,
    resample_along,
    rotation,
    tied_axes,
    warp,
)
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import check_dtype, check_warp_modes, for_key, working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Record, nest, push, push_skipped, record, temporary
from monai_gpu.tracing.registry import Decline, foresees, lowers, undoes
from monai_gpu.tracing.taps import monai_shrinks_aligned_warps
from monai_gpu.tracing.volumes import Volumes


def _modes(image: Volumes, size: Shape | Each, mode: Any, padding_mode: Any, align_corners: Any, dtype: Any) -> Modes:
    modes = modes_of(image.rank, mode, padding_mode, align_corners, working_dtype(dtype, image.dtype))
    if modes.sampling.align_corners and any(1 in one for one in (*distinct(size), *distinct(image.size))):
        raise Decline("align_corners=True is not fused for an axis of one voxel")
    return modes


def _corners_to_faces(size: Shape) -> np.ndarray:
    matrix = np.diag([*(whole / max(whole - 1, 1) for whole in size), 1.0])
    matrix[:-1, -1] = -0.5
    return matrix


def _sampled(matrix: np.ndarray, size: Shape | Each, shape: Shape | Each, modes: Modes) -> np.ndarray:
    """The index map that MONAI samples along."""
    if not (modes.sampling.align_corners and monai_shrinks_aligned_warps()):
        return matrix
    before, after = (as_array(each(_corners_to_faces, one)) for one in (size, shape))
    return np.asarray(np.linalg.inv(before) @ matrix @ after)


def draw_angles(t: Any, count: int) -> tuple[Subset, np.ndarray]:
    """The rows for which a `RandRotate` or `RandRotated` fires, and their three angles."""
    inner = getattr(t, "rand_rotate", t)
    bounds = draws.ranges(inner.range_x, inner.range_y, inner.range_z)
    fired, angles, drawn = draws.fire_after_drawing(t, inner, count, bounds)
    draws.keep_last(inner, "x y z", drawn)
    return fired, angles


def _maps(turn: np.ndarray, size: Any, keep_size: bool) -> tuple[Any, np.ndarray]:
    """The shape of a rotation's result, and its index map."""
    shape = size
    if not keep_size:
        shape = as_shapes((np.abs(turn[:, :-1, :-1]) @ np.array(size)[..., None])[..., 0] + 0.5)
    return shape, about_centres(turn, size, shape)


def _rotate(image: Volumes, shape: Any, matrix: np.ndarray, modes: Modes, header: Record | None) -> Record | None:
    size = image.size
    warp(image, shape, _sampled(matrix, size, shape, modes), modes.mode, modes.padding)
    image.move(matrix)
    return record(header, size, {"rot_mat": matrix, **modes.extra})


@lowers(mt.Rotate, mt.Rotated)
@foresees(check_warp_modes, check_dtype)
def fixed_rotate(t: Any, call: Call) -> None:
    inner = getattr(t, "rotator", t)
    order = {"rotate_order": inner.rotate_order} if hasattr(inner, "rotate_order") else {}
    for image in on_copies(call, call.images()):
        turn = create_rotate(image.rank, ensure_tuple_rep(inner.angle, 1 if image.rank == 2 else 3), **order)
        modes = _modes(image, image.size, *for_key(t, inner, image.slot, *ARGUMENTS))
        shape, matrix = _maps(np.asarray(turn)[None].repeat(call.count, 0), image.size, inner.keep_size)
        if modes.mode == "nearest" and any(map(has_many_ties, map(bytes, matrix), listed(shape, call.count))):
            raise Decline(ON_TIES)
        push(image, _rotate(image, shape, matrix, modes, call.header(inner)))
        image.cast(torch.float32)


@lowers(mt.RandRotate, mt.RandRotated, needs="_do_transform")
@foresees(check_warp_modes, check_dtype)
def rand_rotate(t: Any, call: Call) -> None:
    inner = getattr(t, "rand_rotate", t)
    cases = [(image, _modes(image, image.size, *for_key(t, inner, image.slot, *ARGUMENTS))) for image in call.images()]
    (fired, angles), header, size = draw_angles(t, call.count), call.header(t), None
    for image, modes in cases:
        push_skipped(image, fired, header)
        if fired:
            part = image.only(fired)
            if part.size != size:
                size = part.size
                shape, matrix = _maps(rotation(part.rank, angles), size, inner.keep_size)
            done = _rotate(part, shape, matrix, modes, temporary("Rotate", header))
            push(part, nest(header, part, done if t is inner else nest(call.header(inner), part, done)))
        image.cast(torch.float32)


@undoes(mt.Rotate, mt.RandRotate, mt.RandRotated)
def undo_rotate(t: Any, recorded: Recorded) -> None:
    for part, mode, padding_mode, corners, dtype in recorded.by(*ARGUMENTS):
        size, shapes, matrices = part.image.size, part.sizes(), np.linalg.inv(part.arrays("rot_mat"))
        modes = _modes(part.image, shapes, mode, padding_mode, corners, getattr(torch, dtype))
        sampled = _sampled(matrices, size, shapes, modes)
        # A round angle can put many points on ties, which only MONAI's own sums settle as it does.
        tied = np.array([modes.mode == "nearest" and _has_ties(t, *one) for one in zip(sampled, shapes, strict=True)])
        for rows in part.where(tied):
            resample_along(rows.image, Each(matrices[tied]), shared(rows.sizes()), modes, exact=False)
        for rows in part.where(~tied):
            warp(rows.image, shared(rows.sizes()), sampled[~tied], modes.mode, modes.padding)
        move_affine_alone(part.image, matrices.astype(dtype).astype(float))
    recorded.image.cast(torch.float32)


def _has_ties(t: Any, matrix: np.ndarray, shape: Shape) -> bool:
    return bool(tied_axes(matrix, shape)) or (type(t) is mt.Rotate and has_many_ties(matrix.tobytes(), shape))
