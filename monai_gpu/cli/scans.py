"""Make sure that paired files are whole and fit each other, before a chain meets them."""

from __future__ import annotations

import itertools
import logging
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import LoadImage
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from monai_gpu.cli.pairing import NIFTI_SUFFIX, Case
from monai_gpu.engine.single.compose import Compose
from monai_gpu.utils.errors import InputError, one_line

_GRID_TOLERANCE = 0.5  # voxels; tools round the same affine in different ways
_BAD_DEFLATE: Any = isal_zlib.error
_NUMPY = ".npy", ".npz"
_WITHOUT_ITK = *_NUMPY, ".png", ".jpg", ".jpeg", ".bmp"


class _Grid(NamedTuple):
    """Where the voxels of a file or a DICOM series lie."""

    size: tuple[int, ...]
    affine: np.ndarray


def vet_cases(cases: Sequence[Case], limit: int, scratch: Path) -> list[Case]:
    """Return the first ``limit`` cases, under paths that MONAI can open, or raise with a line for each bad file.

    Every NIfTI file has its header and length checked, which is quick. The scans that are returned are read to the end.
    """
    with mock.patch.object(logging.getLogger("nibabel.global"), "disabled", True):  # it has its own lines on headers
        if problems := [one for index, case in enumerate(cases) for one in _problems(case, scratch, index < limit)]:
            raise InputError(*problems)
    usable = partial(_openable, scratch=scratch)
    return [Case(one.name, tuple(map(usable, one.images)), one.label and usable(one.label)) for one in cases[:limit]]


def _problems(case: Case, scratch: Path, thorough: bool) -> Iterator[str]:
    if case.problem:
        yield case.problem
    grids: dict[Path, _Grid] = {}
    for path in filter(None, (*case.images, case.label)):
        try:
            if _is_nifti(path):
                grids[path] = _nifti_grid(path, scratch, thorough)
            elif thorough:
                image = read_image(path)
                if path.suffix.lower() not in _NUMPY:  # which have no affine, and do not say which axes are channels
                    grids[path] = _checked_grid(path, image.shape[1:], to_affine_nd(3, image.affine.numpy()))
        except InputError as error:
            yield str(error)
        if path in grids and (mismatch := _mismatch(grids[path], grids[first := next(iter(grids))])):
            yield f"{path}: does not match {first.name}: {mismatch}"


def _is_nifti(path: Path) -> bool:
    return bool(NIFTI_SUFFIX.search(path.name)) and not path.is_dir()


def read_image(path: Path) -> MetaTensor:
    """The image as MONAI's default reader gives it, with its channels first."""
    try:
        image: MetaTensor = Compose([LoadImage(ensure_channel_first=True)])(path)
    except RuntimeError as error:
        is_basic = _is_nifti(path) or path.suffix.lower() in _WITHOUT_ITK
        if not (is_basic or find_spec("itk")):
            raise InputError(f"{path}: MONAI needs ITK to read it; run `pip install itk-io`") from error
        raise InputError(f"{path}: is damaged, or MONAI cannot read it ({one_line(error):.300})") from error
    return image


def _nifti_grid(path: Path, scratch: Path, thorough: bool) -> _Grid:
    try:
        scan = nibabel.load(_openable(path, scratch))
        if not isinstance(scan, nibabel.Nifti1Image) or scan.ndim < 2:
            raise InputError(f"{path}: holds no 2D or 3D image")
        if min(scan.shape) < 1:
            raise InputError(f"{path}: holds no voxels, as its shape is {scan.shape}; export it again")
        if scan.get_data_dtype().names:
            raise InputError(f"{path}: holds RGB records, which MONAI cannot load; store the colours as a fourth axis")
        needed = scan.dataobj.offset + math.prod(scan.shape) * scan.get_data_dtype().itemsize  # type: ignore[attr-defined]
        if _length(path, needed, thorough) < needed:
            raise EOFError
    except EOFError as error:
        raise InputError(f"{path}: is truncated; copy or download it again") from error
    except InputError:
        raise
    except (ImageFileError, HeaderDataError, OSError, ValueError, OverflowError, zlib.error, _BAD_DEFLATE) as error:
        raise InputError(f"{path}: is damaged or no NIfTI file ({one_line(error)})") from error
    return _checked_grid(path, scan.shape[:3], scan.affine)


def _checked_grid(path: Path, size: Sequence[int], affine: np.ndarray) -> _Grid:
    if not np.isfinite(affine).all():
        raise InputError(f"{path}: its affine holds NaN or infinity; correct its header")
    if np.linalg.matrix_rank(axes := affine[:3, : min(len(size), 3)]) < axes.shape[1]:
        raise InputError(f"{path}: its affine gives the voxels no extent along some axis; correct its header")
    return _Grid(tuple(size), affine)


def _openable(path: Path, scratch: Path) -> Path:
    """Give a file that ends in, say, ``.Nii`` another name: nibabel only finds ``.nii`` and ``.NII``."""
    if not _is_nifti(path) or {".nii", ".NII"}.intersection(path.suffixes[-2:]):
        return path
    alias = Path(tempfile.mkdtemp(dir=scratch), NIFTI_SUFFIX.sub(lambda suffix: suffix[0].lower(), path.name))
    try:
        alias.symlink_to(path.resolve())
    except OSError:  # Windows lets few users make links
        shutil.copyfile(path, alias)
    return alias


def _length(path: Path, expected: int, thorough: bool) -> int:
    """The file's length once unpacked. Unpacking it also verifies its checksum, which nibabel does not reach."""
    if path.suffix.lower() != ".gz":
        return path.stat().st_size
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        if not thorough and int.from_bytes(file.read(), "little") == expected % 2**32:  # gzip ends with the length
            return expected
    with igzip.open(path) as unpacked:
        return unpacked.seek(0, os.SEEK_END)


def _mismatch(scan: _Grid, reference: _Grid) -> str | None:
    shape, wanted = ((*image.size, 1)[:3] for image in (scan, reference))
    if shape != wanted:
        return f"its shape is {scan.size}, not {reference.size}"
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape))])
    drift = np.linalg.norm(corners @ (scan.affine - reference.affine).T, axis=1).max()
    if drift > _GRID_TOLERANCE * nibabel.affines.voxel_sizes(reference.affine).min():
        return f"its affine places voxels up to {drift:.3g} mm away; resample it or correct its header"
    return None
