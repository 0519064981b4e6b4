"""The inverses of the steps that follow a matrix: rotations, affines, orientations and new grids."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai import config
from monai.utils import TraceKeys

from monai_gpu.core.ops import Filter, Padding, Taps
from monai_gpu.core.ops.resampling import Sampling
from monai_gpu.core.rows import Each, Shape, each, identity, shared
from monai_gpu.core.views import View
from monai_gpu.lowering.post.records import Recorded, if_fired
from monai_gpu.lowering.spatial.fixed_warps import has_many_ties
from monai_gpu.lowering.spatial.matrices import about_centres
from monai_gpu.lowering.spatial.resampling import resample_along, resample_to, resampler, spatial_affine
from monai_gpu.lowering.spatial.spacing import turn_to
from monai_gpu.lowering.spatial.warps import warp
from monai_gpu.tracing import grids
from monai_gpu.tracing.arguments import warp_mode, warp_padding, working_dtype
from monai_gpu.tracing.products import torch_product
from monai_gpu.tracing.registry import Decline, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.caching import array_cache

_LABELS = ("L", "R"), ("P", "A"), ("I", "S")  # any labels will do, as they only identify the axes
_ON_TIES = "it turns or shears many points onto ties, which rounding errors settle"
_TIE_WIDTH = 1e-3  # voxels, within which rounding errors may pick either neighbour
_NO_SLOPE = 1e-6  # what the cosine of a right angle comes to in float32, with room to spare


def _array(matrix: Any) -> np.ndarray:
    return matrix.numpy(force=True) if type(matrix) is torch.Tensor else np.asarray(matrix)


def _is_set(align_corners: Any) -> bool:
    return bool(align_corners) and align_corners != TraceKeys.NONE


@undoes(mt.Orientation)
def _orientation(t: Any, recorded: Recorded) -> None:
    def turn(original: Any, affine: np.ndarray, size: Shape) -> View:
        codes = nibabel.orientations.aff2axcodes(_array(original), _LABELS)
        return turn_to(mt.Orientation(codes[: len(size)], labels=_LABELS), affine, size, {})

    image = recorded.image
    assert image.metadata is not None
    affines = Each(image.metadata.apply_moves())
    image.view(View.stack(each(turn, recorded.extra("original_affine"), affines, image.size)))


@undoes(mt.SpatialResample)
def _spatial_resample(t: Any, recorded: Recorded) -> None:
    for part, mode, padding_mode, aligned, dtype in recorded.by("mode", "padding_mode", "align_corners", "dtype"):
        how = resampler(part.image, mode, padding_mode, _is_set(aligned), getattr(torch, dtype))
        targets = np.array([spatial_affine(_array(one), part.whole.rank) for one in part.extra("src_affine")])
        resample_to(part.image, targets, shared(part.sizes()), how, None, exact=False)


def _tied_axes(matrix: np.ndarray, shape: Shape, mode: str) -> list[int]:
    """The input axes that run along one axis of the output, and have whole planes of nearest-neighbour ties."""
    found = []
    for axis, (*slopes, start) in enumerate(matrix[:-1].tolist() if mode == "nearest" else ()):
        along = [place for place, slope in enumerate(slopes) if abs(slope) > _NO_SLOPE]
        if len(along) == 1:
            points = slopes[along[0]] * np.arange(shape[along[0]]) + start
            found += [axis] if np.abs(points % 1 - 0.5).min() < _TIE_WIDTH else []
    return found


def _move_affine_alone(image: Volumes, matrices: np.ndarray) -> None:
    """Move the affine but not the header's `pixdim`, as MONAI's inverses of rotations and affines do."""
    metadata = image.metadata
    assert metadata is not None
    metadata.set_affines(metadata.current_affines(), None)
    image.move(matrices, torch_product)
    metadata.moved = 0


@undoes(mt.Rotate)
def _rotate(t: Any, recorded: Recorded) -> None:
    for part, mode, padding_mode, aligned, dtype in recorded.by("mode", "padding_mode", "align_corners", "dtype"):
        sampling = resampler(part.image, mode, padding_mode, _is_set(aligned), getattr(torch, dtype)).sampling
        matrices = np.linalg.inv([_array(one) for one in part.extra("rot_mat")])
        sampled = np.array(each(_as_sampled, Each(matrices), part.image.size, part.sizes(), sampling))
        # A round angle can put many points on ties, which only MONAI's own sums settle as it does.
        is_given = type(t) is mt.Rotate and sampling.mode == "nearest"
        maps = zip(sampled, part.sizes(), strict=True)
        tied = np.array([bool(_tied_axes(*one, sampling.mode)) or (is_given and has_many_ties(*one)) for one in maps])
        for flags in tied, ~tied:
            for rows in part.where(flags):
                image, shape = rows.image, shared(rows.sizes())
                if flags is tied:
                    resample_along(image, Each(matrices[flags]), shape, sampling, exact=False)
                else:
                    warp(image, shape, sampled[flags], sampling.mode, _padding(sampling.padding, aligned))
        _move_affine_alone(part.image, matrices.astype(np.float32 if dtype == "float32" else float).astype(float))
    recorded.image.cast(torch.float32)


def _as_sampled(matrix: np.ndarray, size: Shape, shape: Shape, sampling: Sampling) -> np.ndarray:
    if not sampling.align_corners:
        return matrix
    return grids.index_matrix(grids.normalised(matrix, size, shape, sampling), size, shape, True)


def _padding(padding: Padding, align_corners: Any) -> Padding:
    return Padding.MIRROR if padding is Padding.REFLECTION and _is_set(align_corners) else padding


undoes(mt.RandRotate)(if_fired(_rotate))
undoes(mt.RandRotated)(if_fired(if_fired(_rotate), nested=True))


def _warp_back(t: Any, part: Recorded, mode: Any, padding_mode: Any, align_corners: Any) -> None:
    image, shape, rank, sampler = part.image, shared(part.sizes()), part.whole.rank, t.resampler
    if config.USE_COMPILED or not sampler.norm_coords:
        raise Decline("its resampler is compiled, or takes normalised coordinates")
    how = warp_mode(mode, rank), warp_padding(padding_mode), align_corners, working_dtype(sampler.dtype, image.dtype)
    inverses = np.array([spatial_affine(np.linalg.inv(_array(one)), rank) for one in part.extra("affine")])
    size, rows = image.size, each(_affine_plan, Each(inverses), image.size, shape, *how)
    settling, matrices = zip(*rows, strict=True)
    if type(t) is mt.Affine and how[0] == "nearest" and any(map(has_many_ties, matrices, part.sizes())):
        raise Decline(_ON_TIES)
    for tied in part.where(settling):
        tied.image.resample(Filter.stack(Each(filter(None, settling))))
    warp(part.image, shape, np.array(matrices), how[0], _padding(how[1], align_corners))
    _move_affine_alone(part.image, about_centres(inverses, size, shape))
    part.image.cast(torch.float32)


def _affine_plan(
    centred: np.ndarray, size: Shape, shape: Shape, mode: str, padding: Padding, aligned: Any, dtype: torch.dtype
) -> tuple[Filter | None, np.ndarray]:
    """What picks MONAI's voxels along the axes that keep to themselves and have ties, and the index map after that."""
    rank, lengths = len(size), np.maximum(shape, 2)
    # MONAI stretches its grid also where `nearest_interp` has replaced align_corners by a word.
    stretch = np.diag([*(lengths / (lengths - 1) if aligned else np.ones(rank)), 1])
    shrink = np.diag([*((np.array(size) - _is_set(aligned)) / np.maximum(size, 2)), 1])
    matrix, picks = about_centres(shrink @ centred @ stretch, size, shape), {}
    for axis in _tied_axes(matrix, shape, mode):
        if np.flatnonzero(matrix[axis, :-1]).tolist() != [axis]:
            raise Decline(_ON_TIES)
        own = float(centred[axis, axis]), float(centred[axis, -1]), size[axis], shape[axis]
        picks[axis] = _nearest(*own, rank, padding, aligned, dtype)
        matrix[axis] = identity(rank)[axis]
    axes = (picks.get(axis) or Taps.copying(np.arange(length)) for axis, length in enumerate(size))
    return Filter(tuple(axes)) if picks else None, matrix


@array_cache(256)
def _nearest(
    scale: float, offset: float, size: int, length: int, rank: int, padding: Padding, aligned: Any, dtype: Any
) -> Taps:
    """One axis of an `Affine`'s inverse. MONAI itself is asked, with an image that is thin along the others."""
    matrix, thin = torch.zeros(rank + 1, rank + 1, device="cpu"), (4,) * (rank - 1)
    matrix[-2, -2], matrix[-2, -1], matrix[-1, -1] = scale, offset, 1
    grid, _ = mt.AffineGrid(affine=matrix, align_corners=aligned)((*thin, length))
    numbers = torch.arange(1.0, size + 1, device="cpu").expand(1, *thin, size)
    found = mt.Resample("nearest", padding.name.lower(), align_corners=aligned, dtype=dtype)(numbers, grid)
    return Taps.copying(np.asarray(found).reshape(-1, length)[0].astype(int) - 1)


@undoes(mt.Affine)
def _affine(t: Any, recorded: Recorded) -> None:
    for part, *arguments in recorded.by("mode", "padding_mode", "align_corners"):
        _warp_back(t, part, *arguments)


@undoes(mt.RandAffine)
def _rand_affine(t: Any, recorded: Recorded) -> None:
    for resampled in recorded.where(recorded.extra("do_resampling")):
        for part, mode, padding_mode in resampled.by("mode", "padding_mode"):
            _warp_back(t, part, mode, padding_mode, False)


@undoes(mt.RandAffined)
def _rand_affine_d(t: Any, recorded: Recorded) -> None:
    for done in recorded.where("extra_info" in record["extra_info"] for record in recorded.records):
        for resampled in done.where(done.inner().extra("do_resampling")):
            _rand_affine(t.rand_affine, resampled.inner(owner=t.rand_affine))
