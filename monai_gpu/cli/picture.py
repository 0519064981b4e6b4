"""A picture with a column for each sample: three planes for 3D, labels overlaid, in true voxel aspect."""

from __future__ import annotations

import colorsys
import unicodedata
from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from nibabel.affines import voxel_sizes
from nibabel.orientations import apply_orientation, io_orientation
from PIL import Image, ImageDraw, ImageFont

from monai_gpu.utils.errors import InputError

TILE = 256  # pixels along a sample's longest side
_GAP = 8
_LINE = 20
_BACKGROUND = (32, 32, 36)
_INK = (225, 225, 225)
_FILL_OPACITY = 0.2


class Column(NamedTuple):
    """One sample. Arrays are channel-first, and the affine is 4x4 also for a 2D one."""

    title: str
    image: np.ndarray
    label: np.ndarray | None
    affine: np.ndarray


def render(groups: Sequence[Sequence[Column]], caption: str, affine: np.ndarray | None = None) -> Image.Image:
    """Lay the columns out from left to right.

    Columns of one group share a grey scale, so that changes of intensity show. Volumes are turned upright by
    ``affine``, all alike: each one's own affine would undo the flips that the picture is there to show.
    """
    orientation = io_orientation(np.eye(4) if affine is None else affine)
    columns = []
    for group in groups:
        window = _window([column.image for column in group])
        columns += [(column, _tiles(column, window, orientation)) for column in group]
    heights = [max(tile.height for tile in row if tile) for row in zip_longest(*(tiles for _, tiles in columns))]
    size = (_GAP + len(columns) * (TILE + _GAP), 3 * _LINE + _GAP + sum(heights) + _GAP * len(heights))
    picture = Image.new("RGB", size, _BACKGROUND)
    for index, (column, tiles) in enumerate(columns):
        left, top = _GAP + index * (TILE + _GAP), 2 * _LINE + _GAP
        _write(picture, (left, _GAP), column.title)
        _write(picture, (left, _GAP + _LINE), " x ".join(map(str, column.image.shape[1:])))
        for tile, height in zip(tiles, heights, strict=False):
            picture.paste(tile, (left + (TILE - tile.width) // 2, top + (height - tile.height) // 2))
            top += height + _GAP
    _write(picture, (_GAP, picture.height - _LINE), caption)
    return picture


def label_colour(value: int) -> tuple[int, ...]:
    """A colour that depends on the value alone; steps of the golden ratio keep neighbouring values apart."""
    hue = (value - 1) * 0.618033988749895 % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, 1.0))


def _shown_channels(image: np.ndarray) -> np.ndarray:
    return image if image.ndim == 3 and len(image) == 3 else image[:1]  # RGB, or the first of several


def _window(images: Sequence[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([_shown_channels(image).ravel() for image in images]).astype(np.float32)
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, (0.5, 99.5))
    if high <= low:  # a few bright voxels on a flat background
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + 1)


def _class_map(label: np.ndarray) -> np.ndarray:
    """Turn class numbers, one-hot channels or overlapping masks into one map in which 0 is the background."""
    label = np.nan_to_num(label.astype(np.float32))
    if len(label) == 1:
        return np.rint(label[0]).clip(0).astype(np.int64)
    if np.allclose(label.sum(axis=0), 1, atol=1e-2):
        return label.argmax(axis=0)
    masks = label > 0.5
    classes = np.zeros(label.shape[1:], np.int64)
    for channel in np.argsort([-mask.sum() for mask in masks]):  # small regions on top
        classes[masks[channel]] = channel + 1
    return classes


def _tiles(column: Column, window: tuple[float, float], orientation: np.ndarray) -> list[Image.Image]:
    image = np.moveaxis(_shown_channels(column.image), 0, -1)
    classes = np.zeros(image.shape[:-1], np.int64) if column.label is None else _class_map(column.label)
    extent = np.multiply(classes.shape, voxel_sizes(column.affine)[: classes.ndim])
    pixels = np.rint(extent * TILE / extent.max()).clip(1).astype(int)
    if classes.ndim == 2:
        return [_tile(image, classes, window, pixels)]
    image, classes = apply_orientation(image, orientation), apply_orientation(classes, orientation)
    pixels = pixels[np.argsort(orientation[:, 0])]
    tiles = []
    for axis in (2, 1, 0):  # axial, coronal, sagittal
        index = _richest_slice(np.moveaxis(classes, axis, 0))
        planes = (np.flip(volume.take(index, axis), 1) for volume in (image, classes))  # rows count downwards
        tiles.append(_tile(next(planes), next(planes), window, np.delete(pixels, axis)))
    return tiles


def _richest_slice(classes: np.ndarray) -> int:
    """The slice with the most classes, so that a small lesion is not missed, then with the most labelled voxels."""
    labelled = (plane[plane > 0] for plane in classes)
    scores = [(len(np.unique(values)), len(values)) for values in labelled]
    best = max(scores)
    ties = [index for index, score in enumerate(scores) if score == best]
    return ties[len(ties) // 2]


def _tile(image: np.ndarray, classes: np.ndarray, window: tuple[float, float], pixels: np.ndarray) -> Image.Image:
    """Draw a plane whose first axis runs left to right, as in NIfTI files and in what MONAI makes of a PNG."""
    size, (low, high) = (int(pixels[0]), int(pixels[1])), window
    grey = np.nan_to_num((image.astype(np.float32) - low) / (high - low)).clip(0, 1).swapaxes(0, 1)
    plain = Image.fromarray(np.rint(np.broadcast_to(grey, (*grey.shape[:2], 3)) * 255).astype(np.uint8))
    rgb = np.array(plain.resize(size, Image.Resampling.BILINEAR), np.float32)
    shown = np.array(Image.fromarray(classes.T.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
    around = np.pad(shown, 1, mode="edge")
    outline = np.any(shown != [around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]], axis=0)
    opacity = (np.where(outline, 1.0, _FILL_OPACITY) * (shown > 0))[..., None]
    values, index = np.unique(shown, return_inverse=True)
    colours = np.array([label_colour(int(value)) for value in values])[index.reshape(shown.shape)]
    return Image.fromarray(np.rint(rgb * (1 - opacity) + colours * opacity).astype(np.uint8))


def _write(picture: Image.Image, position: tuple[int, int], text: str) -> None:
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    plain = plain.encode("ascii", "replace").decode()  # Pillow's own font has no more than this
    ImageDraw.Draw(picture).text(position, plain, fill=_INK, font=ImageFont.load_default(14))


def column_of(title: str, sample: Any, keys: Sequence[Hashable]) -> Column:
    """Of a sample that has its image and perhaps a label under `keys`, or else is an image."""
    if keys and keys[0] not in sample:
        raise InputError(f"the chain drops the key '{keys[0]}', so there is no image to draw")
    image = sample[keys[0]] if keys else sample
    pixels = _to_numpy(image)
    if pixels.ndim not in (3, 4) or not pixels.size:
        raise InputError(f"the chain gives an image of shape {pixels.shape}, not a channel axis and two or three more")
    label = _to_numpy(sample[keys[1]]) if keys[1:] and keys[1] in sample else None
    if label is not None and label.shape == pixels.shape[1:]:
        label = label[None]
    if label is not None and label.shape[1:] != pixels.shape[1:]:
        title, label = f"{title} (label of another size)", None
    affine = to_affine_nd(3, image.affine.cpu().numpy() if isinstance(image, MetaTensor) else np.eye(4))
    is_usable = np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, : pixels.ndim - 1]) == pixels.ndim - 1
    return Column(title, pixels, label, affine if is_usable else np.eye(4))


def _to_numpy(array: Any) -> np.ndarray:
    return torch.as_tensor(array).as_subclass(torch.Tensor).detach().cpu().float().numpy()
