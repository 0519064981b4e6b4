"""Make sure that paired files are whole and fit each other, before a chain meets them."""

from __future__ import annotations

import itertools
import logging
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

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
_WITHOUT_ITK = ".npy", ".npz", ".png", ".jpg", ".jpeg", ".bmp"


class Scan(NamedTuple):
    """The form of a file or a DICOM series. NumPy's files have no `affine`, and do not say which axes are channels."""

    path: Path
    size: tuple[int, ...]
    channels: tuple[int, ...]
    affine: np.ndarray | None


def vet_cases(cases: Sequence[Case], limit: int, scratch: Path, known: Sequence[str] = ()) -> list[Case]:
    """Return the first ``limit`` cases, under paths that MONAI can open, or raise with a line for each bad file.

    Every NIfTI file has its header and length checked, which is quick. The scans that are returned are read to the end.
    Problems that are `known` already are raised with the others.
    """
    vetted = []
    problems = list(known)
    for index, case in enumerate(cases):
        try:
            vetted.append(_vet(case, scratch, thorough=index < limit))
        except InputError as error:
            problems.extend(error.problems)
    if problems:
        raise InputError(*problems)
    return vetted[:limit]


def _vet(case: Case, scratch: Path, thorough: bool) -> Case:
    paths = [*case.images, *([case.label] if case.label else [])]
    scans: dict[Path, Scan] = {}
    problems: list[str] = []
    for path in paths:
        try:
            if _is_nifti(path):
                scans[path] = _of_nifti(_open(path, scratch, thorough))
            elif thorough:
                scans[path] = describe(path)
        except InputError as error:
            problems += error.problems
        if path in scans and (mismatch := _grid_mismatch(scans[path], scans[first := next(iter(scans))])):
            problems.append(f"{path}: does not match {first.name}: {mismatch}")
    if problems:
        raise InputError(*problems)
    usable = [scans[path].path if path in scans else path for path in paths]
    return Case(case.name, tuple(usable[: len(case.images)]), usable[-1] if case.label else None)


def _is_nifti(path: Path) -> bool:
    return bool(NIFTI_SUFFIX.search(path.name)) and not path.is_dir()


def _of_nifti(scan: Any) -> Scan:
    return Scan(Path(scan.get_filename()), scan.shape[:3], scan.shape[3:], scan.affine)


def describe(path: Path) -> Scan:
    """The form of a scan. Unless it is a NIfTI file, all of it is read for that."""
    if _is_nifti(path):
        return _of_nifti(nibabel.load(path))
    image = read_image(path)
    affine = None if path.suffix.lower() in (".npy", ".npz") else to_affine_nd(3, image.affine.numpy())
    scan = Scan(path, tuple(image.shape[1:]), tuple(image.shape[:1]), affine)
    if problem := _affine_problem(scan):
        raise InputError(f"{path}: its affine {problem}; correct its header")
    return scan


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


def _open(path: Path, scratch: Path, thorough: bool) -> nibabel.Nifti1Image:
    logger = logging.getLogger("nibabel.global")  # it would print its own lines about a broken header
    logger.disabled, was_disabled = True, logger.disabled
    try:
        scan = nibabel.load(_openable(path, scratch))
        if not isinstance(scan, nibabel.Nifti1Image) or scan.ndim < 2:
            raise InputError(f"{path}: holds no 2D or 3D image")
        if min(scan.shape) < 1:
            raise InputError(f"{path}: holds no voxels, as its shape is {scan.shape}; export it again")
        if problem := _affine_problem(_of_nifti(scan)):
            raise InputError(f"{path}: its affine {problem}; correct its header")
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
    finally:
        logger.disabled = was_disabled
    return scan


def _affine_problem(scan: Scan) -> str | None:
    if scan.affine is None:
        return None
    if not np.isfinite(scan.affine).all():
        return "holds NaN or infinity"
    axes = scan.affine[:3, : min(len(scan.size), 3)]
    return "gives the voxels no extent along some axis" if np.linalg.matrix_rank(axes) < axes.shape[1] else None


def _openable(path: Path, scratch: Path) -> Path:
    """Give a file that ends in, say, ``.Nii`` another name: nibabel only finds ``.nii`` and ``.NII``."""
    if ".nii" in path.suffixes[-2:] or ".NII" in path.suffixes[-2:]:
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


def _grid_mismatch(scan: Scan, reference: Scan) -> str | None:
    if scan.affine is None or reference.affine is None:
        return None
    shape, wanted = ((*image.size, 1)[:3] for image in (scan, reference))
    if shape != wanted:
        return f"its shape is {scan.size}, not {reference.size}"
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape))])
    drift = np.linalg.norm(corners @ (scan.affine - reference.affine).T, axis=1).max()
    if drift > _GRID_TOLERANCE * nibabel.affines.voxel_sizes(reference.affine).min():
        return f"its affine places voxels up to {drift:.3g} mm away; resample it or correct its header"
    return None
