"""MONAI's `MixUp(d)`, `CutMix(d)` and `CutOut(d)`, with their draws for a collated batch."""

from __future__ import annotations

import copy
import math
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.rows import Shape
from monai_gpu.engine.fallback import Fallbacks
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.edits import Blend, Paste
from monai_gpu.integrations import private
from monai_gpu.utils.errors import name_step

STOCK = (mt.MixUp, mt.MixUpd, mt.CutMix, mt.CutMixd, mt.CutOut, mt.CutOutd)


def mix_as_stock(transform: mt.Transform, rows: Rows) -> None:
    """Add the edits of one of `STOCK`. A dictionary form holds the array form that draws."""
    mixer = next((one for one in vars(transform).values() if type(one) in STOCK), transform)
    if not (columns := rows.of(transform)) and type(mixer) is not mt.MixUp:
        return
    weights, partners, corner = _draw(mixer, len(rows), None if type(mixer) is mt.MixUp else columns[0].shape)
    is_cut_out = type(mixer) is mt.CutOut
    mixed = np.flatnonzero(is_cut_out | (partners != np.arange(len(rows))))
    weights, partners = weights[mixed], partners[mixed]
    if type(mixer) is mt.MixUp:
        _mix_up(columns + rows.beside(), Blend(mixed, partners, 1 - weights.astype(np.float64)))
        return
    labels = [] if is_cut_out else rows.named(getattr(transform, "label_keys", ())) + rows.beside()
    for column in dict.fromkeys(columns + labels):
        if not column.shape:
            raise TypeError(
                f"MONAI's mixers need a channel axis, but {column} is a single number. Make classes vectors with "
                "AsDiscreted(keys, to_onehot=number of classes), and weight them with RandCutMixd(label_keys=...)."
            )
        if column in columns or math.prod(column.size) != 1:
            paste = Paste(mixed, None if is_cut_out else partners, *_boxes(weights, corner, column.size))
            column.pastes += paste.nonempty()
        else:  # MONAI takes the partner's class vector, whatever the size of the box
            size = columns[0].size
            column.blend(Blend(mixed, partners, _boxes(weights, corner, size)[1].prod(1) / math.prod(size)))


def _draw(mixer: Any, count: int, shape: Shape | None) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The share that each of `count` samples keeps, its partner, and the corner that all boxes have in common."""
    private.require(type(mixer))
    twin = copy.copy(mixer)  # which shares the generator
    twin.batch_size = count
    twin.randomize(None if shape is None else torch.empty(count, *shape, device="meta"))
    weights, partners, corner = twin._params
    return weights.numpy(), np.asarray(partners), [int(start) for start in corner]


def _boxes(weights: np.ndarray, corner: list[int], size: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Each row's box, as starts and sizes. MONAI takes a square root whatever the rank, and adds in float32."""
    cut = min(len(size), len(corner))
    sizes = np.full((len(weights), len(size)), size, np.int64)
    starts = np.zeros_like(sizes)
    starts[:, :cut] = np.minimum(corner[:cut], size[:cut])
    sides = np.sqrt((np.float32(1) - weights).astype(np.float64))[:, None] * size[:cut]
    stops = np.ceil(starts[:, :cut].astype(np.float32) + sides.astype(np.float32))
    sizes[:, :cut] = np.minimum(stops, size[:cut]) - starts[:, :cut]
    return starts, sizes


def _mix_up(columns: list[MixedKey], blend: Blend) -> None:
    for column in columns:
        if len(column.shape) < 3 and not column.dtype.is_floating_point:
            raise TypeError(
                f"MixUp cannot blend the integer classes of {column}. Make them vectors first, with "
                "AsDiscreted(keys, to_onehot=number of classes)."
            )
        column.blend(blend)  # MONAI truncates that, which erases a mask


def run_subclass(transform: Any, rows: Rows, fallbacks: Fallbacks) -> None:
    """Call `transform` itself on the stacked keys, and keep what it returns."""
    if fallbacks.strict:
        raise RuntimeError(
            f"{type(transform).__name__} would run unfused, because it is a subclass of one of MONAI's mixers and may "
            "behave otherwise. Replace it, or pass strict=False."
        )
    columns, name = rows.of(transform), name_step(transform)
    if isinstance(transform, mt.MapTransform):
        columns += rows.named(getattr(transform, "label_keys", ()))
        returned = fallbacks.on_batch(name, transform, {column.key: column.unmixed() for column in columns})
        results = [returned[column.key] for column in columns]
    else:
        columns += [] if isinstance(transform, mt.CutOut) else rows.beside()
        returned = fallbacks.on_batch(
            name, lambda batches: transform(*batches), [column.unmixed() for column in columns]
        )
        results = returned if len(columns) > 1 else [returned]
    for column, result in zip(columns, results, strict=True):
        column.replace(torch.as_tensor(result, device=column.device).as_subclass(torch.Tensor))
