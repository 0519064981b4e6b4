"""MONAI's `MixUp(d)`, `CutMix(d)` and `CutOut(d)`, with their draws for a collated batch."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.rows import Shape
from monai_gpu.engine.fallback import Fallbacks
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.edits import Blend, Paste
from monai_gpu.integrations import private
from monai_gpu.utils.errors import name_step


class Draw(NamedTuple):
    """The share that each sample keeps, its partner, and the corner that all boxes have in common."""

    weights: np.ndarray
    partners: np.ndarray
    corner: list[int]

    def boxes(self, size: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Each row's box, as starts and sizes. MONAI takes a square root whatever the rank, and adds in float32."""
        cut = min(len(size), len(self.corner))
        sizes = np.array([size] * len(self.weights), np.int64)
        starts = np.zeros_like(sizes)
        starts[:, :cut] = np.minimum(self.corner[:cut], size[:cut])
        sides = np.sqrt((np.float32(1) - self.weights).astype(np.float64))[:, None] * size[:cut]
        stops = np.ceil(starts[:, :cut].astype(np.float32) + sides.astype(np.float32))
        sizes[:, :cut] = np.minimum(stops, size[:cut]) - starts[:, :cut]
        return starts, sizes


def mix_as_stock(transform: Any, rows: Rows) -> bool:
    """Add the edits of `transform`, unless it is a subclass."""
    kind = type(transform)
    if kind in (mt.MixUp, mt.MixUpd):
        _mix_up(getattr(transform, "mixup", transform), rows.of(transform) + rows.beside(), len(rows))
    elif kind in (mt.CutMix, mt.CutMixd):
        _cut_mix(transform, rows)
    elif kind in (mt.CutOut, mt.CutOutd):
        if columns := rows.of(transform):
            _paste(draw(getattr(transform, "cutout", transform), len(rows), columns[0].shape), columns, erase=True)
    else:
        return False
    return True


def _mix_up(mixer: Any, columns: list[MixedKey], count: int) -> None:
    for column in columns:
        column.blended = True
        if len(column.shape) < 3 and not column.dtype.is_floating_point:
            raise TypeError(
                f"MixUp cannot blend the integer classes of {column}. Make them vectors first, with "
                "AsDiscreted(keys, to_onehot=number of classes)."
            )
        column.make_float()  # MONAI truncates the blend, which erases a mask
    weights, partners, _ = draw(mixer, count, None)
    mixed = (partners != np.arange(count)).nonzero()[0]
    blend = Blend(mixed, partners[mixed], 1 - weights[mixed].astype(np.float64))
    for column in columns if len(mixed) else ():
        column.blends.append(blend)


def _cut_mix(transform: Any, rows: Rows) -> None:
    if not (columns := rows.of(transform)):
        return
    drawn = draw(getattr(transform, "mixer", transform), len(rows), columns[0].shape)
    named = [rows.column(key) for key in getattr(transform, "label_keys", ()) if rows.has(key)]
    labels = [column for column in named + rows.beside() if column not in columns]
    vectors = [column for column in labels if column.shape and math.prod(column.size) == 1]
    _paste(drawn, columns + [column for column in labels if column not in vectors], erase=False)
    mixed = (drawn.partners != np.arange(len(rows))).nonzero()[0]
    shares = drawn.boxes(columns[0].size)[1].prod(1) / math.prod(columns[0].size)
    for column in vectors:  # MONAI takes the partner's, whatever the size of the box
        column.make_float()
        column.blended = True
        column.blends += [Blend(mixed, drawn.partners[mixed], shares[mixed])] if len(mixed) else []


def _paste(drawn: Draw, columns: list[MixedKey], erase: bool) -> None:
    for column in columns:
        if not column.shape:
            raise TypeError(
                f"MONAI's mixers need a channel axis, but {column} is a single number. Make classes vectors with "
                "AsDiscreted(keys, to_onehot=number of classes), and weight them with RandCutMixd(label_keys=...)."
            )
        rows = np.arange(len(drawn.partners))
        paste = Paste(rows, None if erase else drawn.partners, *drawn.boxes(column.size))
        column.pastes += paste.where(erase | (drawn.partners != rows))


def run_subclass(transform: Any, rows: Rows, fallbacks: Fallbacks) -> None:
    """Call `transform` itself on the stacked keys, and keep what it returns."""
    if fallbacks.strict:
        raise RuntimeError(
            f"{type(transform).__name__} would run unfused, because it is a subclass of one of MONAI's mixers and may "
            "behave otherwise. Replace it, or pass strict=False."
        )
    columns, name = rows.of(transform), name_step(transform)
    if isinstance(transform, mt.MapTransform):
        columns += [rows.column(key) for key in getattr(transform, "label_keys", ()) if rows.has(key)]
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


def draw(mixer: Any, count: int, shape: Shape | None) -> Draw:
    """Draw for `count` samples of `shape`, which MixUp does not look at, whatever `mixer.batch_size` says."""
    private.require(type(mixer))
    twin = copy.copy(mixer)  # which shares the generator
    twin.batch_size = count
    twin.randomize(None if shape is None else torch.empty(count, *shape, device="meta"))
    weights, partners, corner = twin._params
    return Draw(weights.numpy(), np.asarray(partners), [int(start) for start in corner])
