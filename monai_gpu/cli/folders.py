"""Pair the scans of two folders by name, and make sure that they are whole and fit, before a chain meets them."""

from __future__ import annotations

import itertools
import logging
import math
import os
import re
import shutil
import tempfile
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest import mock

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import LoadImage
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from monai_gpu.engine.single.compose import Compose
from monai_gpu.utils.errors import InputError, one_line

_NIFTI, _VOLUMES, _NUMPY = (".nii", ".nii.gz"), (".mha", ".mhd", ".nrrd", ".nhdr"), (".npy", ".npz")
_PICTURES = ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"
_KINDS = _NIFTI, _VOLUMES, _NUMPY, _PICTURES
_FORMATS = "NIfTI, MHA, NRRD, DICOM, NumPy, PNG, JPEG, BMP or TIFF"
_CHANNEL = re.compile(r"(.+)_(00\d\d)")  # nnU-Net's naming
_AFFIX = "^(?:{0})(?![a-z])[-_. ]?|[-_. ]?(?<![a-z])(?:{0})$"
_IMAGE_WORD = re.compile(_AFFIX.format("image|img|volume"))
_LABEL_WORD = re.compile(_AFFIX.format("labels?|masks?|segmentation|seg|gt"))
_GRID_TOLERANCE = 0.5  # voxels; tools round the same affine in different ways
_BAD_DEFLATE: Any = isal_zlib.error
_WITHOUT_ITK = *_NIFTI, *_NUMPY, ".png", ".jpg", ".jpeg", ".bmp"


class Case(NamedTuple):
    """The files of one scan: an image per channel (usually one), and perhaps a label.

    A file that fits no other is a case with a `problem`, so that it is reported together with the damaged ones.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    problem: str | None = None

    def item(self, keys: Sequence[Hashable]) -> object:
        """As ``LoadImaged`` takes it, which stacks a list of files as channels. Without keys, only the image."""
        image = str(self.images[0]) if len(self.images) == 1 else list(map(str, self.images))
        return dict(zip(keys, [image, str(self.label)] if self.label else [image], strict=False)) or image


def folded(name: str) -> str:
    """A name without regard to letter case or to how accents are stored (macOS splits them)."""
    return unicodedata.normalize("NFC", name).casefold()


def pair_files(images: Path, labels: Path | None = None) -> list[Case]:
    """List the cases in order of name. Each argument is a folder or one scan; both may be the same folder."""
    image_files = _list_scans(images)
    if labels is None:
        return _group_unlabelled(image_files)
    label_files = _list_scans(labels)
    if [*image_files.values(), *label_files.values()] == [images, labels]:
        return [Case(_stem(images), (images,), labels)]
    if images.samefile(labels):
        label_files = {name: path for name, path in label_files.items() if _LABEL_WORD.search(name)}
        image_files = {name: path for name, path in image_files.items() if name not in label_files}
        if not (image_files and label_files):
            raise InputError(f"{images}: images and labels that share a folder need names like a.nii and a_label.nii")
    return _pair(image_files, label_files, images, labels)


def _suffix(path: Path) -> str:
    """In lower case, for a file of one of the `_KINDS`. Else it is empty."""
    return next((one for one in itertools.chain(*_KINDS) if path.name.lower().endswith(one) and not path.is_dir()), "")


def _stem(path: Path) -> str:
    return path.name[: -len(_suffix(path)) or None]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _is_dicom(path: Path) -> bool:
    """Whether a file has the mark of DICOM. Many have no suffix."""
    with suppress(OSError), path.open("rb") as file:
        return path.name != "DICOMDIR" and file.read(132)[128:] == b"DICM"
    return False


def _find_scans(place: Path) -> list[Path]:
    """The scans of the first kind that `place` has, so that the pictures beside volumes are not taken for scans."""
    paths = _visible(place) if place.is_dir() else [place]
    nifti, volumes, arrays, pictures = ([path for path in paths if _suffix(path) in kind] for kind in _KINDS)
    if nifti or volumes:
        return nifti or volumes
    series = (path for path in paths if path.is_dir() and any(map(_is_dicom, _visible(path))))
    return [place] if any(_is_dicom(one) for one in paths if not _suffix(one)) else arrays or pictures or list(series)


def _list_scans(place: Path) -> dict[str, Path]:
    """Index the scans by their `folded` names."""
    if not place.exists():
        raise InputError(f"{place}: no such folder or file")
    scans: dict[str, Path] = {}
    for path in _find_scans(place):
        if scans.setdefault(name := folded(_stem(path)), path) != path:
            raise InputError(f"{path}: names the same case as {scans[name].name}; remove or rename one")
    if not scans:
        hint = f"holds no {_FORMATS} file (subfolders are searched only for DICOM series)"
        raise InputError(f"{place}: {hint if place.is_dir() else f'is no {_FORMATS} file'}")
    return scans


def _channels_are_whole(names: Iterable[str]) -> bool:
    numbers = [int(match[2]) if (match := _CHANNEL.fullmatch(name)) else None for name in sorted(names)]
    return numbers == list(range(len(numbers)))


def _case_of_channels(files: dict[str, Path], label: Path | None = None) -> Case:
    paths = tuple(files[name] for name in sorted(files))
    return Case(_stem(paths[0]).rpartition("_")[0], paths, label)


def _group_unlabelled(images: dict[str, Path]) -> list[Case]:
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, path in images.items():
        groups[match[1] if (match := _CHANNEL.fullmatch(name)) else name][name] = path
    # With no label to say otherwise, scan_0000, scan_0001, ... are numbered cases. Channels repeat for several names.
    are_channels = len(groups) > 1 and all(_channels_are_whole(group) for group in groups.values())
    if are_channels and len({len(group) for group in groups.values()}) == 1:
        return [_case_of_channels(group) for group in groups.values()]
    return [Case(_stem(path), (path,)) for path in images.values()]


def _pair(images: dict[str, Path], labels: dict[str, Path], image_place: Path, label_place: Path) -> list[Case]:
    by_bare_name = defaultdict(list)
    for name in labels:
        by_bare_name[_LABEL_WORD.sub("", name)].append(name)

    def label_of(name: str) -> str | None:
        for candidate in [name, match[1]] if (match := _CHANNEL.fullmatch(name)) else [name]:
            if candidate in labels:
                return candidate
            if len(found := by_bare_name.get(_IMAGE_WORD.sub("", candidate), [])) == 1:
                return found[0]
        return None

    groups: dict[str | None, dict[str, Path]] = defaultdict(dict)
    for name, path in images.items():
        groups[label_of(name)][name] = path
    cases, problems = [], dict.fromkeys(groups[None].values(), f"no label of the same name in {label_place}")
    for name, label in labels.items():
        if not (group := groups.get(name)):
            problems[label] = f"no image of the same name in {image_place}"
        elif not any(_is_channel_of(image, name) for image in group) and len(group) == 1:
            cases += [Case(_stem(path), (path,), label) for path in group.values()]
        elif _channels_are_whole(group):
            cases.append(_case_of_channels(group, label))
        else:
            names = ", ".join(path.name for path in group.values())
            problems[label] = f"matches {names}, which are not the channels _0000, _0001, ... of one scan"
    return [Case(_stem(path), (), problem=f"{path}: {text}") for path, text in problems.items()] + cases


def _is_channel_of(image: str, label: str) -> bool:
    """Whether the image ends in a channel's number, rather than in the case's, which the label would share."""
    same_name = image == label or _IMAGE_WORD.sub("", image) == _LABEL_WORD.sub("", label)
    return not same_name and _CHANNEL.fullmatch(image) is not None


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
            if _suffix(path) in _NIFTI:
                grids[path] = _nifti_grid(path, scratch, thorough)
            elif thorough:
                image = read_image(path)
                if _suffix(path) not in _NUMPY:  # which have no affine, and do not say which axes are channels
                    grids[path] = _checked_grid(path, image.shape[1:], to_affine_nd(3, image.affine.numpy()))
        except InputError as error:
            yield str(error)
        if path in grids and (mismatch := _mismatch(grids[path], grids[first := next(iter(grids))])):
            yield f"{path}: does not match {first.name}: {mismatch}"


def read_image(path: Path) -> MetaTensor:
    """The image as MONAI's default reader gives it, with its channels first."""
    try:
        return cast(MetaTensor, Compose([LoadImage(ensure_channel_first=True)])(path))
    except RuntimeError as error:
        if _suffix(path) not in _WITHOUT_ITK and not find_spec("itk"):
            raise InputError(f"{path}: MONAI needs ITK to read it; run `pip install itk-io`") from error
        raise InputError(f"{path}: is damaged, or MONAI cannot read it ({one_line(error):.300})") from error


def _nifti_grid(path: Path, scratch: Path, thorough: bool) -> _Grid:
    try:
        scan: Any = nibabel.load(_openable(path, scratch))
        needed = scan.dataobj.offset + math.prod(scan.shape) * scan.get_data_dtype().itemsize
        if _length(path, needed, thorough) < needed:
            raise EOFError
    except EOFError as error:
        raise InputError(f"{path}: is truncated; copy or download it again") from error
    except (ImageFileError, HeaderDataError, OSError, ValueError, OverflowError, zlib.error, _BAD_DEFLATE) as error:
        raise InputError(f"{path}: is damaged or no NIfTI file ({one_line(error)})") from error
    if not isinstance(scan, nibabel.Nifti1Image) or scan.ndim < 2:
        raise InputError(f"{path}: holds no 2D or 3D image")
    if min(scan.shape) < 1:
        raise InputError(f"{path}: holds no voxels, as its shape is {scan.shape}; export it again")
    if scan.get_data_dtype().names:
        raise InputError(f"{path}: holds RGB records, which MONAI cannot load; store the colours as a fourth axis")
    return _checked_grid(path, scan.shape[:3], scan.affine)


def _checked_grid(path: Path, size: Sequence[int], affine: np.ndarray) -> _Grid:
    if not np.isfinite(affine).all():
        raise InputError(f"{path}: its affine holds NaN or infinity; correct its header")
    if np.linalg.matrix_rank(axes := affine[:3, : min(len(size), 3)]) < axes.shape[1]:
        raise InputError(f"{path}: its affine gives the voxels no extent along some axis; correct its header")
    return _Grid(tuple(size), affine)


def _openable(path: Path, scratch: Path) -> Path:
    """Give a file that ends in, say, ``.Nii`` another name: nibabel only finds ``.nii`` and ``.NII``."""
    if _suffix(path) not in _NIFTI or {".nii", ".NII"}.intersection(path.suffixes[-2:]):
        return path
    alias = Path(tempfile.mkdtemp(dir=scratch), _stem(path) + _suffix(path))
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
