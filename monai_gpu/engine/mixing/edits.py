"""The two ways in which the samples of a batch are mixed: blending and pasting. Neither waits for the device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.backend import Backend
from monai_gpu.core.executor import copy
from monai_gpu.core.ops import arithmetic_dtype
from monai_gpu.core.tensors import Tensors
from monai_gpu.utils import transfer

_SLABS = 4  # a fixed number, so that launches do not grow with the batch
_SAME_BITS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(slots=True)
class Blend:
    """Each of `rows`, which ascend, takes a share of its partner.

    `shares` holds a number for each row, or is shaped (row, 1, *size) and on the batch's device. A boolean share
    copies voxels exactly.
    """

    rows: np.ndarray
    partners: np.ndarray
    shares: np.ndarray | torch.Tensor
    _uploaded: dict[Any, torch.Tensor] = field(default_factory=dict)

    def on_device(self, batch: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
        """The rows, or None for all, the partners and the shares. Keys that are alike share the copies."""
        device, shares = batch.device, self.shares
        if isinstance(shares, np.ndarray):
            dtype = np.float64 if batch.dtype is torch.float64 else np.float32
            shares = self._upload("shares", shares, dtype, device).view(-1, *[1] * (batch.ndim - 1))
        rows = None if len(self.rows) == batch.shape[0] else self._upload("rows", self.rows, np.int64, device)
        return rows, self._upload("partners", self.partners, np.int64, device), shares

    def _upload(self, name: str, values: np.ndarray, dtype: type, device: torch.device) -> torch.Tensor:
        if (name, dtype, device) not in self._uploaded:
            self._uploaded[name, dtype, device] = transfer.upload_array(values.astype(dtype), device)
        return self._uploaded[name, dtype, device]


class Paste(NamedTuple):
    """A box of each of `rows` becomes that of its partner, or zero without `partners`."""

    rows: np.ndarray
    partners: np.ndarray | None
    starts: np.ndarray
    sizes: np.ndarray

    def where(self, flags: np.ndarray) -> list[Paste]:
        """This paste for the rows whose `flags` are set and whose box is not empty, if there are any."""
        flags = flags & self.sizes.all(1)
        if flags.all():
            return [self] if len(flags) else []
        return [Paste._make(None if one is None else one[flags] for one in self)] if flags.any() else []


def select(batch: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """A contiguous copy of some rows."""
    return _select(batch, transfer.upload_array(rows.astype(np.int64), batch.device)).contiguous()


def edit_rows(
    rows: list[torch.Tensor], sources: list[torch.Tensor] | None, blends: Sequence[Blend], pastes: Sequence[Paste]
) -> None:
    """Edit with torch calls for each row, which on the CPU are cheap and touch the least memory.

    Args:
        rows: receive the results. Each has one edit at most.
        sources: the unmixed samples, or None if `rows` hold them.
        blends: edits of some rows.
        pastes: edits of others.
    """
    todo: dict[int, tuple[int | None, Any]] = {}
    for own, partners, starts, sizes in pastes:
        for place, (row, start, stop) in enumerate(
            zip(own.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True)
        ):
            todo[row] = None if partners is None else partners.item(place), (slice(None), *map(slice, start, stop))
    for blend in blends:
        shares = blend.shares.tolist() if isinstance(blend.shares, np.ndarray) else blend.shares
        todo |= zip(blend.rows.tolist(), zip(blend.partners.tolist(), shares, strict=True), strict=True)
    unmixed = list(sources or rows)
    for row in range(len(rows)) if sources else _readers_first(todo, unmixed):
        target, (partner, how) = rows[row], todo.get(row, (None, None))
        theirs = None if partner is None else unmixed[partner]
        if theirs is not None and isinstance(how, float) and target.dtype in (torch.float32, torch.float64):
            torch.lerp((sources or rows)[row], theirs, how, out=target)
            continue
        if sources:
            target.copy_(sources[row])
        if isinstance(how, tuple):
            target[how] = 0 if theirs is None else theirs[how]
        elif theirs is not None:
            _mix(target, theirs, torch.as_tensor(how, device="cpu"))


def _readers_first(todo: Mapping[int, tuple[int | None, Any]], unmixed: list[torch.Tensor]) -> Iterator[int]:
    """The rows of `todo`, each after those that read it. To open a ring, one row of `unmixed` is a copy meanwhile."""
    readers = Counter(partner for partner, _ in todo.values())
    left = dict(todo)
    for start in sorted(todo, key=readers.__getitem__):  # first those that nobody reads, so that only rings remain
        if start not in left:
            continue
        original = unmixed[start]
        if readers[start]:
            unmixed[start] = original.clone()
        row: int | None = start
        while row is not None and row in left and (row == start or not readers[row]):
            yield row
            row = left.pop(row)[0]
            readers[row] -= 1
        unmixed[start] = original


def blend_into(batch: torch.Tensor, source: torch.Tensor, blends: Sequence[Blend]) -> bool:
    """Fill `batch` with a blend of the rows of `source` in two launches, if it is of whole floats and for all rows."""
    if len(blends) != 1 or batch.dtype not in (torch.float32, torch.float64) or not batch.is_contiguous():
        return False
    if len(blends[0].rows) < batch.shape[0] or not isinstance(blends[0].shares, np.ndarray):
        return False
    _, partners, shares = blends[0].on_device(batch)
    torch.lerp(source, torch.index_select(source, 0, partners, out=batch), shares, out=batch)
    return True


def edit_batch(
    batch: torch.Tensor, source: Tensors | None, blends: Sequence[Blend], pastes: Sequence[Paste], backend: Backend
) -> None:
    """Edit the unmixed `batch` in a fixed number of launches. Its `source`, if known, spares a copy of the boxes."""
    rows = Tensors.of_batch(batch)
    pieces = [_cut_out(source or rows, paste, source is None, backend) for paste in pastes]
    if blends and batch.numel():
        _blend_in_place(batch, blends)
    for paste, piece in zip(pastes, pieces, strict=True):
        copy(piece, _boxes(rows, paste.rows, paste), backend)


def _blend_in_place(batch: torch.Tensor, blends: Sequence[Blend]) -> None:
    """Blend slab by slab, reading all rows of a slab before writing any. So only a slab is ever held twice."""
    ready = [blend.on_device(batch) for blend in blends]
    for slab in _slabs(batch):
        part = batch[slab]
        partners = [_select(part, partner_rows) for _, partner_rows, _ in ready]
        for (rows, _, shares), theirs in zip(ready, partners, strict=True):
            mine = part if rows is None else _select(part, rows)
            _mix(mine, theirs, shares[slab] if shares.ndim > 2 and shares.shape[2] > 1 else shares)
            if rows is not None:
                _movable(part).index_copy_(0, rows, _movable(mine))


def _slabs(batch: torch.Tensor) -> list[tuple[slice, ...]]:
    if batch.ndim < 4:
        return [(slice(None),)]
    depth = -(-batch.shape[2] // _SLABS)
    return [(slice(None), slice(None), slice(start, start + depth)) for start in range(0, batch.shape[2], depth)]


def _movable(data: torch.Tensor) -> torch.Tensor:
    return data.view(_SAME_BITS[data.dtype]) if data.dtype in _SAME_BITS else data


def _select(data: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    selected = _movable(data).index_select(0, rows)
    return selected.view(data.dtype) if data.dtype in _SAME_BITS else selected


def _mix(mine: torch.Tensor, theirs: torch.Tensor, shares: torch.Tensor) -> None:
    work = arithmetic_dtype(mine.dtype)
    if shares.dtype is torch.bool:
        _movable(mine).copy_(torch.where(shares, _movable(theirs), _movable(mine)))
    elif math.prod(shares.shape[1:]) > 1:  # a NaN must not come over from where nothing is taken
        mine.copy_(torch.where(shares > 0, mine.to(work).lerp(theirs.to(work), shares.to(work)), mine))
    elif mine.dtype is work:
        mine.lerp_(theirs, shares.to(work))
    else:
        mine.copy_(mine.to(work).lerp_(theirs.to(work), shares.to(work)))


def _boxes(tensors: Tensors, rows: np.ndarray, paste: Paste) -> Tensors:
    return tensors.for_rows(rows).cropped(paste.starts, paste.sizes)


def _cut_out(source: Tensors, paste: Paste, apart: bool, backend: Backend) -> Tensors:
    """What a paste will write. If it is to be `apart`, it no longer depends on `source`."""
    if paste.partners is None:
        zeros = torch.zeros((), dtype=source.dtype, device=source.device).expand(len(source), *source.shape)
        return _boxes(Tensors.of_batch(zeros), paste.rows, paste)
    pieces = _boxes(source, paste.partners, paste)
    if not apart:
        return pieces
    saved = Tensors.empty(len(pieces), pieces.channels, pieces.size, pieces.dtype, pieces.device, not pieces.ordinary)
    copy(pieces, saved, backend)
    saved.ordinary = pieces.ordinary
    return saved
