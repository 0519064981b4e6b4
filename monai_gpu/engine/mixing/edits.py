"""The two ways in which the samples of a batch are mixed: blending and pasting. Neither waits for the device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_gpu.backends.torch_backend.geometry import movable
from monai_gpu.core.backend import Backend
from monai_gpu.core.executor import copy
from monai_gpu.core.ops import arithmetic_dtype
from monai_gpu.core.tensors import Tensors
from monai_gpu.utils.transfer import upload_array

_SLABS = 4  # a fixed number, so that launches do not grow with the batch


@dataclass(slots=True)
class Blend:
    """Each of `rows`, which ascend, takes a share of its partner.

    `shares` holds a number for each row, or is shaped (row, 1, *size) and on the batch's device. A boolean share
    copies voxels exactly.
    """

    rows: np.ndarray
    partners: np.ndarray
    shares: np.ndarray | Tensor
    _uploaded: dict[tuple[torch.device, type], tuple[Tensor | None, Tensor, Tensor]] = field(default_factory=dict)

    def on_device(self, batch: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """The rows, or None for all, the partners and the shares. Keys that are alike share the copies."""
        device, dtype, shares = batch.device, np.float64 if batch.dtype is torch.float64 else np.float32, self.shares
        if (device, dtype) not in self._uploaded:
            rows = None if len(self.rows) == len(batch) else upload_array(self.rows, device)
            shares = upload_array(shares.astype(dtype), device) if isinstance(shares, np.ndarray) else shares
            self._uploaded[device, dtype] = rows, upload_array(self.partners, device), shares
        rows, partners, shares = self._uploaded[device, dtype]
        return rows, partners, shares.view(-1, *[1] * (batch.ndim - 1)) if shares.ndim == 1 else shares

    def by_row(self) -> Iterable[Tensor | float]:
        return self.shares.tolist() if isinstance(self.shares, np.ndarray) else self.shares


class Paste(NamedTuple):
    """A box of each of `rows` becomes that of its partner, or zero without `partners`."""

    rows: np.ndarray
    partners: np.ndarray | None
    starts: np.ndarray
    sizes: np.ndarray

    def nonempty(self) -> list[Paste]:
        """This paste for the rows whose box is not empty, if there are any."""
        flags = self.sizes.all(1)
        return [Paste._make(None if one is None else one[flags] for one in self)] if flags.any() else []

    def by_row(self) -> Iterable[tuple[slice, ...]]:
        corners = zip(self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return ((slice(None), *map(slice, start, stop)) for start, stop in corners)

    def boxes(self, tensors: Tensors, rows: np.ndarray) -> Tensors:
        return tensors.for_rows(rows).cropped(self.starts, self.sizes)


def edit(
    batch: Tensor, source: Tensors | None, blends: Sequence[Blend], pastes: Sequence[Paste], backend: Backend
) -> None:
    """Give `batch` the edits of the unmixed rows, which are in `source` or else in it. No row has two edits."""
    rows = Tensors.of_batch(batch)
    if works_by_row(batch) and rows.ordinary:
        _edit_rows(list(batch.unbind()), source.tensors() if source else None, [*blends, *pastes])
        return
    pieces = [_cut_out(source or rows, paste, source is None, backend) for paste in pastes]
    if not (source and source.is_batch and _blend_into(batch, source.bases, blends)):
        if source and source.is_batch:
            batch.copy_(source.bases)
        elif source:
            copy(source, rows, backend)
        if blends and batch.numel():
            _blend_slabs(movable(batch), blends)
    for paste, piece in zip(pastes, pieces, strict=True):
        copy(piece, paste.boxes(rows, paste.rows), backend)


def _cut_out(source: Tensors, paste: Paste, apart: bool, backend: Backend) -> Tensors:
    """What a paste will write. If it is to be `apart`, it no longer depends on `source`."""
    if paste.partners is None:
        zeros = torch.zeros((), dtype=source.dtype, device=source.device).expand(len(source), *source.shape)
        return paste.boxes(Tensors.of_batch(zeros), paste.rows)
    pieces = paste.boxes(source, paste.partners)
    if not apart:
        return pieces
    saved = Tensors.empty(len(pieces), pieces.channels, pieces.size, pieces.dtype, pieces.device, not pieces.ordinary)
    copy(pieces, saved, backend)
    saved.ordinary = pieces.ordinary
    return saved


def works_by_row(batch: Tensor) -> bool:
    """Whether a call for each row costs little beside its voxels. That way touches the least memory."""
    return batch.is_cpu and batch.ndim > 3


def _edit_rows(rows: list[Tensor], sources: list[Tensor] | None, edits: Sequence[Blend | Paste]) -> None:
    partners: dict[int, int | None] = {}
    amounts: dict[int, Tensor | float | tuple[slice, ...]] = {}
    for edit in edits:
        own = edit.rows.tolist()
        partners |= dict.fromkeys(own) if edit.partners is None else zip(own, edit.partners.tolist(), strict=True)
        amounts |= zip(own, edit.by_row(), strict=True)
    unmixed: dict[int | None, Tensor] = dict(enumerate(sources or rows))
    for row in range(len(rows)) if sources else _readers_first(partners, unmixed):
        amount, partner = amounts.get(row), partners.get(row)
        if isinstance(amount, Tensor | float):
            _mix((sources or rows)[row], unmixed[partner], amount, rows[row])
            continue
        if sources:
            rows[row].copy_(sources[row])
        if amount:
            rows[row][amount] = 0 if partner is None else unmixed[partner][amount]


def _readers_first(partners: dict[int, Any], unmixed: dict[int | None, Tensor]) -> Iterator[int]:
    """The rows that have `partners`, each after those that read it. To open a ring, one of `unmixed` is a copy."""
    readers, left = Counter(partners.values()), dict(partners)
    for start in sorted(left, key=readers.__getitem__):  # first those that nobody reads, so that only rings remain
        row, original = start, unmixed[start]
        if start in left and readers[start]:
            unmixed[start] = original.clone()
        while row in left and (row == start or not readers[row]):
            yield row
            row = left.pop(row)
            readers[row] -= 1
        unmixed[start] = original


def _blend_into(batch: Tensor, source: Tensor, blends: Sequence[Blend]) -> bool:
    """Fill `batch` with a blend of the rows of `source` in two launches, if it is of whole floats and for all rows."""
    if len(blends) != 1 or batch.dtype not in (torch.float32, torch.float64) or not batch.is_contiguous():
        return False
    if len(blends[0].rows) < batch.shape[0] or not isinstance(blends[0].shares, np.ndarray):
        return False
    _, partners, shares = blends[0].on_device(batch)
    torch.lerp(source, torch.index_select(source, 0, partners, out=batch), shares, out=batch)
    return True


def _blend_slabs(batch: Tensor, blends: Sequence[Blend]) -> None:
    """Blend in place, reading all rows of a slab before writing any. So only a slab is ever held twice."""
    ready = [blend.on_device(batch) for blend in blends]
    depth = -(-batch.shape[2] // _SLABS) if batch.ndim > 3 else 0
    for slab in [np.s_[:, :, start : start + depth] for start in range(0, batch.shape[2], depth)] if depth else [...]:
        part = batch[slab]
        partners = [part.index_select(0, partner_rows) for _, partner_rows, _ in ready]
        for (rows, _, shares), theirs in zip(ready, partners, strict=True):
            mine = part if rows is None else part.index_select(0, rows)
            _mix(mine, theirs, shares[slab] if shares.ndim > 2 and shares.shape[2] > 1 else shares, mine)
            if rows is not None:
                part.index_copy_(0, rows, mine)


def _mix(mine: Tensor, theirs: Tensor, shares: Tensor | float, out: Tensor) -> None:
    work = arithmetic_dtype(mine.dtype)
    if isinstance(shares, Tensor) and shares.dtype is torch.bool:
        movable(out).copy_(torch.where(shares, movable(theirs), movable(mine)))
    elif isinstance(shares, Tensor) and math.prod(shares.shape[1:]) > 1:  # no NaN may come from where nothing is taken
        out.copy_(torch.where(shares > 0, mine.to(work).lerp(theirs.to(work), shares.to(work)), mine))
    elif mine.dtype is work and not mine.requires_grad:
        torch.lerp(mine, theirs, shares, out=out)
    else:
        out.copy_(mine.to(work, copy=True).lerp_(theirs.to(work), shares))
