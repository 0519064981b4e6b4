"""Transforms that follow an image's affine: to an orientation, to a spacing, and to the grid of another image."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, MutableMapping
from functools import cache
from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import compute_shape_offset, is_no_channel, is_supported_format
from monai.utils import SpaceKeys

from monai_gpu.core.rows import Each, Shape, each, listed, shared
from monai_gpu.core.views import View
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.spatial.resampling import ARGUMENTS, Modes, modes_of, resample_to, spatial_affine
from monai_gpu.lowering.utility.items import on_copies
from monai_gpu.tracing.arguments import check_dtype, check_uncompiled, check_warp_modes, for_key, working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import push, record
from monai_gpu.tracing.metadata import Metadata, State, copy_item, meta_of
from monai_gpu.tracing.registry import Decline, declines, foresees, lowers, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.errors import name_step


def _located(call: Call, warning: str = "") -> Iterator[tuple[Volumes, Metadata]]:
    """`on_copies` of the images, each with its metadata. A step with a `warning` takes plain arrays too, if all are."""
    are_plain = [type(item) is Volumes and not item.metadata for _, _, item in call.items()]
    if not call.context.follows or (any(are_plain) and not (warning and all(are_plain))):
        raise Decline("metadata is not tracked, or an image has no affine")
    yield from ((image, image.metadata) for image in on_copies(call, call.images()) if image.metadata)
    for _ in filter(None, are_plain):
        warnings.warn(warning, stacklevel=1)


@lowers(mt.Orientation, mt.Orientationd)
def orientation(t: Any, call: Call) -> None:
    inner, plain = getattr(t, "ornt_transform", t), not any(getattr(one, "metadata", 1) for *_, one in call.items())
    for image, metadata in _located(call, "`data_array` is not of type `MetaTensor, assuming affine to be identity."):
        affines = metadata.apply_moves()
        views = each(_turn_to, inner, Each(affines), image.size, metadata.states)
        original = spatial_affine(affines, image.rank) if plain else affines
        push(image, record(call.header(inner), image.size, {"original_affine": original}))
        image.view(View.stack(views))


def _turn_to(t: mt.Orientation, affine: np.ndarray, size: Shape, state: State) -> View:
    rank, labels = len(size), t.labels
    turns = nibabel.io_orientation(spatial_affine(affine, rank))
    if not t.as_closest_canonical:
        if t.axcodes is None or len(t.axcodes) < rank:
            raise Decline(f"axcodes={t.axcodes!r} does not suit {rank} axes")
        if len(t.axcodes) > rank:
            warnings.warn(f"axcodes={t.axcodes!r} has more axes than an image of size {size}.", stacklevel=1)
        if labels is None and meta_of(state).get("space") == SpaceKeys.LPS and _monai_follows_space():
            labels = ("R", "L"), ("A", "P"), ("I", "S")
        wanted = nibabel.orientations.axcodes2ornt(t.axcodes[:rank], labels)
        turns = None if np.isnan(turns).any() else nibabel.orientations.ornt_transform(turns, wanted)
    if turns is None or np.isnan(turns).any():
        raise Decline("its affine leaves an axis without a direction")
    axes = tuple(turns[:, 0].argsort().tolist())
    steps = tuple(int(turns[axis, 1]) for axis in axes)
    starts = tuple(size[axis] - 1 if step < 0 else 0 for axis, step in zip(axes, steps, strict=True))
    return View.of(tuple(size[axis] for axis in axes), axes, starts, steps)


@undoes(mt.Orientation)
def undo_orientation(t: Any, recorded: Recorded) -> None:
    labels = ("L", "R"), ("P", "A"), ("I", "S")  # any will do, as they only identify the axes

    def turn(original: np.ndarray, affine: np.ndarray, size: Shape) -> View:
        codes = nibabel.orientations.aff2axcodes(original, labels)
        return _turn_to(mt.Orientation(codes[: len(size)], labels=labels), affine, size, {})

    image = recorded.image
    assert image.metadata is not None
    affines = Each(image.metadata.apply_moves())
    image.view(View.stack(each(turn, recorded.arrays("original_affine"), affines, image.size)))


@cache
def _monai_follows_space() -> bool:
    image = MetaTensor(torch.zeros(1, 2, 2, device="cpu"), meta={"space": SpaceKeys.LPS, "affine": np.eye(3)})
    return bool(mt.Orientation("RA", labels=None)(image).affine[0, 0] < 0)  # type: ignore[attr-defined]


def _resampler(t: Any, inner: mt.SpatialResample, image: Volumes) -> Modes:
    check_uncompiled()
    *modes, dtype = for_key(t, inner, image.slot, *ARGUMENTS)
    modes = [getattr(one, "value", one) for one in modes]  # the record holds no enumerations
    return modes_of(image.rank, *modes, working_dtype(dtype, image.dtype))


class _Stop(Exception):
    """Stops a `Spacing` where it would resample, and holds the grid."""


def _stop(_: Any, dst_affine: torch.Tensor, spatial_size: Any, **__: Any) -> None:
    raise _Stop(dst_affine.numpy(), tuple(map(int, spatial_size)))


def _new_grid(t: mt.Spacing, affine: np.ndarray, size: Shape, options: dict[str, Any]) -> tuple[np.ndarray, Shape]:
    """The affine and the size that `t` resamples to. It is asked itself, with an image that has no voxels."""
    asked: Any = copy.copy(t)
    asked.sp_resample = _stop
    try:
        asked(MetaTensor(torch.empty((), device="cpu").expand(1, *size), torch.from_numpy(affine)), **options)
    except _Stop as stop:
        return stop.args
    raise Decline("this version of MONAI resamples otherwise")


def _lacks_channel_axis(meta: dict[Any, Any], ndim: int) -> bool:
    """Whether an image with `ndim` axes was loaded without channels, and has not been given an axis for them."""
    axis = meta.get("original_channel_dim")
    return isinstance(axis, str | float) and is_no_channel(axis) and np.size(meta.get("spatial_shape", ())) == ndim


def _warn_without_channel_axis(call: Call) -> None:
    for _, key, item in call.items():
        metas = map(meta_of, listed(item.metadata.states, 1)) if type(item) is Volumes and item.metadata else ()
        if any(_lacks_channel_axis(meta, item.ndim) for meta in metas):
            warnings.warn(
                f"{name_step(call.transform)} meets {'an image' if key is None else f'key {key!r}'} without a channel "
                "axis. It takes the first axis for channels, so that is not resampled and the affine is wrong. Load "
                "it with ensure_channel_first=True, or put EnsureChannelFirst(d) before.",
                stacklevel=1,
            )


@lowers(mt.Spacing, mt.Spacingd)
@foresees(check_uncompiled, check_warp_modes, check_dtype)
@declines("recompute_affine is not fused", lambda s: s.recompute_affine, of="spacing_transform")
def spacing(t: Any, call: Call) -> None:
    inner, known = getattr(t, "spacing_transform", t), {}
    earliest: tuple[Each, ...] = ()
    _warn_without_channel_axis(call)
    for image, metadata in _located(call, "`data_array` is not of type MetaTensor, assuming affine to be identity."):
        how, affines, grids = _resampler(t, inner.sp_resample, image), metadata.apply_moves(), Each()
        options = {name: getattr(t, name)[image.slot] for name in ("align_corners", "scale_extent") if t is not inner}
        for affine, size in zip(affines, sizes := listed(image.size, call.count), strict=True):
            if (key := (affine.tobytes(), size, *options.values())) not in known:
                known[key] = _new_grid(inner, affine, size, options)
            grids.append(known[key])
        spacings = np.sqrt((affines[:, : metadata.rank, : metadata.rank] ** 2).sum(1))
        before = Each(zip(sizes, spacings, strict=True))
        if earliest and t.ensure_same_shape:
            grids = each(_with_shape_of, grids, before, *earliest)
        earliest = earliest or (grids, before)
        targets, shapes = map(Each, zip(*grids, strict=True))
        resample_to(image, targets, shared(shapes), how, call.header(inner.sp_resample))
    for _, _, image in call.items() if t is not inner else ():
        _update_meta_dicts(call, image)


def _with_shape_of(grid: Any, before: Any, first_grid: Any, first_before: Any) -> Any:
    """A key that had the first one's size and nearly its spacing gets its new size too."""
    alike = before[0] == first_before[0] and np.allclose(first_before[1], before[1], atol=1e-3)
    return (grid[0], first_grid[1]) if alike else grid


def _update_meta_dicts(call: Call, image: Volumes) -> None:
    """Do to the dictionaries that `LoadImaged(image_only=False)` made what `Spacingd` does."""
    data, metadata = call.group.data, image.metadata
    for key, column in data.items():
        is_named = isinstance(key, str) and key.startswith(f"{image.key}_") and type(column) is Each
        if metadata and is_named and isinstance(column[0], MutableMapping) and _monai_updates_meta_dicts():
            affines = metadata.current_affines()
            data[key] = each(_updated, column, Each(metadata.current_metas(affines)), Each(affines))


def _updated(given: Any, meta: dict[Any, Any], affine: np.ndarray) -> Any:
    if not ("filename_or_obj" in meta and is_supported_format(meta["filename_or_obj"], ["nii", "nii.gz"])):
        return given
    result = copy.copy(given)
    result.update({name: copy_item(value) for name, value in meta.items()}, affine=torch.from_numpy(affine.copy()))
    return result


@cache
def _monai_updates_meta_dicts() -> bool:
    image = MetaTensor(torch.zeros(1, 2, 2, device="cpu"), meta={"filename_or_obj": "a.nii"})
    return bool(mt.Spacingd("a", 1)({"a": image, "a_meta_dict": {}})["a_meta_dict"])  # type: ignore[dict-item]


@lowers(mt.SpatialResample, mt.SpatialResampled)
@foresees(check_uncompiled, check_warp_modes, check_dtype)
def spatial_resample(t: Any, call: Call) -> None:
    inner = getattr(t, "sp_transform", t)
    for image, metadata in _located(call):
        sources = Each(spatial_affine(metadata.apply_moves(), image.rank))
        given = None if t is inner else call.group.data[t.dst_keys[image.slot]]
        if type(given) is Volumes:
            given = Each(call.context.tensors(given))
        targets = each(_given_affine, given, sources)
        shapes = each(lambda *grids: tuple(compute_shape_offset(*grids)[0].tolist()), image.size, sources, targets)
        resample_to(image, targets, shared(shapes), _resampler(t, inner, image), call.header(inner))


@undoes(mt.SpatialResample)
def undo_spatial_resample(t: Any, recorded: Recorded) -> None:
    check_uncompiled()
    for part, *modes, dtype in recorded.by(*ARGUMENTS):
        image = part.image
        how = modes_of(image.rank, *modes, working_dtype(getattr(torch, dtype), image.dtype))
        targets = np.array([spatial_affine(one, image.rank) for one in part.arrays("src_affine")])
        resample_to(image, targets, shared(part.sizes()), how, None, exact=False)


def _given_affine(given: Any, source: np.ndarray) -> np.ndarray:
    if given is None:
        return source
    if np.ndim(given) != 2 or len(given) < 3:
        raise Decline("its target is no affine")
    return spatial_affine(given.numpy(force=True) if isinstance(given, torch.Tensor) else given, len(source) - 1)


@lowers(mt.ResampleToMatchd)
@foresees(check_uncompiled, check_warp_modes, check_dtype)
def resample_to_match(t: Any, call: Call) -> None:
    other = call.get(t.key_dst)
    for image, metadata in _located(call):
        if type(other) is not Volumes or not other.metadata or image.rank != other.rank:
            raise Decline(f"key {t.key_dst!r} is no image with an affine and the axes of the others")
        affines = other.metadata.apply_moves()
        metas = Each(other.metadata.current_metas(affines))
        resample_to(image, affines, other.size, _resampler(t, t.resampler, image), call.header(t.resampler))
        metadata.set_affines(affines, min(affines.shape[-1] - 1, image.rank))
        metadata.edit(_with_meta, metas)


def _with_meta(state: State, meta: dict[Any, Any]) -> State:
    name = meta_of(state).get("filename_or_obj", "resample_to_match_source")
    return {**state, "_meta": {**meta, "filename_or_obj": name}}
