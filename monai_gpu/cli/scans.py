"""Make sure that paired files are whole and fit each other, before a chain meets them."""

from __future__ import annotations

import gzip
import itertools
import logging
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from monai_gpu.checks.errors import one_line
from monai_gpu.cli.pairing import NIFTI_SUFFIX, Case
from monai_gpu.utils.errors import InputError

_GRID_TOLERANCE = 0.5  # voxels; tools round the same affine in different ways


def vet_cases(cases: Sequence[Case], limit: int, scratch: Path, known: Sequence[str] = ()) -> list[Case]:
    """Return the first ``limit`` cases, under paths that MONAI can open, or raise with a line for each bad file.

    Every file has its header and length checked, which is quick. Those returned are also read to the end.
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
    scans: dict[Path, nibabel.Nifti1Image] = {}
    problems: list[str] = []
    for path in paths:
        try:
            scans[path] = _open(path, scratch, thorough)
        except InputError as error:
            problems += error.problems
        else:
            first = next(iter(scans))
            if mismatch := _grid_mismatch(scans[path], scans[first]):
                problems.append(f"{path}: does not match {first.name}: {mismatch}")
    if problems:
        raise InputError(*problems)
    usable = [Path(str(scans[path].get_filename())) for path in paths]
    return Case(case.name, tuple(usable[: len(case.images)]), usable[-1] if case.label else None)


def _open(path: Path, scratch: Path, thorough: bool) -> nibabel.Nifti1Image:
    logger = logging.getLogger("nibabel.global")  # it would print its own lines about a broken header
    logger.disabled, was_disabled = True, logger.disabled
    try:
        scan = nibabel.load(_openable(path, scratch))
        if not isinstance(scan, nibabel.Nifti1Image) or scan.ndim < 2:
            raise InputError(f"{path}: holds no 2D or 3D image")
        if min(scan.shape) < 1:
            raise InputError(f"{path}: holds no voxels, as its shape is {scan.shape}; export it again")
        if problem := _affine_problem(scan):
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
    except (ImageFileError, HeaderDataError, OSError, ValueError, OverflowError, zlib.error) as error:
        raise InputError(f"{path}: is damaged or no NIfTI file ({one_line(error)})") from error
    finally:
        logger.disabled = was_disabled
    return scan


def _affine_problem(scan: nibabel.Nifti1Image) -> str | None:
    if not np.isfinite(scan.affine).all():
        return "holds NaN or infinity"
    axes = scan.affine[:3, : min(scan.ndim, 3)]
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
    with gzip.open(path) as unpacked:
        return unpacked.seek(0, os.SEEK_END)


def _grid_mismatch(scan: nibabel.Nifti1Image, reference: nibabel.Nifti1Image) -> str | None:
    shape, wanted = ((*image.shape, 1)[:3] for image in (scan, reference))
    if shape != wanted:
        return f"its shape is {scan.shape}, not {reference.shape}"
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape))])
    drift = np.linalg.norm(corners @ (scan.affine - reference.affine).T, axis=1).max()
    if drift > _GRID_TOLERANCE * nibabel.affines.voxel_sizes(reference.affine).min():
        return f"its affine places voxels up to {drift:.3g} mm away; resample it or correct its header"
    return None
