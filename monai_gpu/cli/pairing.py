"""Match the scans of an image folder and a label folder by name."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from monai_gpu.utils.errors import InputError

_KINDS = r"nii(\.gz)?", "mha|mhd|nrrd|nhdr", "npy|npz", "png|jpe?g|bmp|tiff?"
NIFTI_SUFFIX, *_OTHERS = (re.compile(rf"\.({suffixes})$", re.IGNORECASE) for suffixes in _KINDS)
_SUFFIX = re.compile(rf"\.({'|'.join(_KINDS)})$", re.IGNORECASE)
_FORMATS = "NIfTI, MHA, NRRD, DICOM, NumPy, PNG, JPEG, BMP or TIFF"
_CHANNEL = re.compile(r"(.+)_(00\d\d)")  # nnU-Net's naming


def _affix(words: str) -> re.Pattern[str]:
    return re.compile(rf"^(?:{words})(?![a-z])[-_. ]?|[-_. ]?(?<![a-z])(?:{words})$")


_IMAGE_WORD = _affix("image|img|volume")
_LABEL_WORD = _affix("labels?|masks?|segmentation|seg|gt")


@dataclass(frozen=True)
class Case:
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


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else _SUFFIX.sub("", path.name)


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
    files = [path for path in paths if not path.is_dir()]
    kinds = NIFTI_SUFFIX, *_OTHERS
    nifti, volumes, arrays, pictures = ([file for file in files if kind.search(file.name)] for kind in kinds)
    if nifti or volumes:
        return nifti or volumes
    others = set(files).difference(arrays, pictures)
    series = (path for path in paths if path.is_dir() and any(map(_is_dicom, _visible(path))))
    return [place] if any(map(_is_dicom, others)) else arrays or pictures or list(series)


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
    cases = [_unpaired(path, f"no label of the same name in {label_place}") for path in groups.pop(None, {}).values()]
    for name, label in labels.items():
        if not (group := groups.get(name)):
            cases.append(_unpaired(label, f"no image of the same name in {image_place}"))
        elif not any(_is_channel_of(image, name) for image in group) and len(group) == 1:
            cases += [Case(_stem(path), (path,), label) for path in group.values()]
        elif _channels_are_whole(group):
            cases.append(_case_of_channels(group, label))
        else:
            names = ", ".join(path.name for path in group.values())
            cases.append(_unpaired(label, f"matches {names}, which are not the channels _0000, _0001, ... of one scan"))
    return cases


def _unpaired(path: Path, problem: str) -> Case:
    return Case(_stem(path), (), problem=f"{path}: {problem}")


def _is_channel_of(image: str, label: str) -> bool:
    """Whether the image ends in a channel's number, rather than in the case's, which the label would share."""
    same_name = image == label or _IMAGE_WORD.sub("", image) == _LABEL_WORD.sub("", label)
    return not same_name and _CHANNEL.fullmatch(image) is not None
