"""The two ways in which the samples of a batch are mixed: blending and pasting. Neither waits for the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from monai_gpu import transfer
from monai_gpu.executor import execute
from monai_gpu.memory import allocate
from monai_gpu.ops import View
from monai_gpu.planner import arithmetic_dtype

_CPU_SLAB_BYTES = 1 << 20  # a slab and its partners stay in the cache
_DEVICE_SLABS = 4  # a fixed number, so that launches do not grow with the batch
_SAME_BITS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Blend(NamedTuple):
    """Each of `rows`, which ascend, takes a share of its partner.

    `shares` holds a number for each row, or is shaped (row, 1, *size) and on the batch's device. A boolean share
    copies voxels exactly.
    """

    rows: list[int]
    partners: list[int]
    shares: list[float] | torch.Tensor


class Paste(NamedTuple):
    """The `box` of `row` becomes that of `partner`, or zero without one."""

    row: int
    partner: int | None
    box: View


def select(batch: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """A contiguous copy of some rows."""
    return _select(batch, *_indices([rows], batch.device)).contiguous()


def _indices(lists: Sequence[Sequence[int]], device: torch.device) -> list[torch.Tensor]:
    return transfer.upload([torch.tensor(one, dtype=torch.int64, device="cpu") for one in lists], device)


def blend_rows(sources: Sequence[torch.Tensor], blends: Sequence[Blend], batch: torch.Tensor) -> None:
    """Fill `batch` from `sources` in one pass, with a call for each row. Shares are numbers."""
    mixed = {row: rest for blend in blends for row, *rest in zip(*blend, strict=True)}
    for row, (source, target) in enumerate(zip(sources, batch.unbind(), strict=True)):
        if row in mixed:
            partner, share = mixed[row]
            torch.lerp(source, sources[partner], share, out=target)
        else:
            target.copy_(source)


def blend_in_place(batch: torch.Tensor, blends: Sequence[Blend]) -> None:
    """Blend slab by slab, reading all rows of a slab before writing any. So only a slab is ever held twice."""
    if not blends or not batch.numel():
        return
    ready = [_on_device(blend, batch) for blend in blends]
    for slab in _slabs(batch):
        part = batch[slab]
        partners = [_select(part, partner_rows) for _, partner_rows, _ in ready]
        for (rows, _, shares), theirs in zip(ready, partners, strict=True):
            mine = part if rows is None else _select(part, rows)
            _mix(mine, theirs, shares[slab] if shares.ndim > 2 and shares.shape[2] > 1 else shares)
            if rows is not None:
                _movable(part).index_copy_(0, rows, _movable(mine))


def _on_device(blend: Blend, batch: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The rows, or None for all, the partners and the shares."""
    rows, partners = _indices((blend.rows, blend.partners), batch.device)
    shares = blend.shares
    if isinstance(shares, list):
        shares = torch.tensor(shares, dtype=arithmetic_dtype(batch.dtype), device="cpu")
        shares = transfer.upload([shares.view(-1, *[1] * (batch.ndim - 1))], batch.device)[0]
    return None if len(rows) == len(batch) else rows, partners, shares


def _slabs(batch: torch.Tensor) -> list[tuple[slice, ...]]:
    if batch.ndim < 4:
        return [(slice(None),)]
    count = -(-batch.nbytes // _CPU_SLAB_BYTES) if batch.is_cpu else _DEVICE_SLABS
    depth = -(-batch.shape[2] // count)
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
    elif shares[0].numel() > 1:  # a NaN must not come over from where nothing is taken
        mine.copy_(torch.where(shares > 0, mine.to(work).lerp(theirs.to(work), shares.to(work)), mine))
    elif mine.dtype is work:
        mine.lerp_(theirs, shares.to(work))
    else:
        mine.copy_(mine.to(work).lerp_(theirs.to(work), shares.to(work)))


def cut_out(
    sources: Sequence[torch.Tensor], pastes: Sequence[Paste], copy: bool, backend: str | None
) -> list[torch.Tensor]:
    """What each paste will write. With `copy`, it no longer depends on `sources`."""
    like = sources[0]
    shapes = [(len(like), *paste.box.shape) for paste in pastes]
    zero = like.new_zeros(()) if any(paste.partner is None for paste in pastes) else like
    pieces = [
        zero.expand(shape) if paste.partner is None else sources[paste.partner][_slices(paste.box)]
        for paste, shape in zip(pastes, shapes, strict=True)
    ]
    taken = [index for index, paste in enumerate(pastes) if paste.partner is not None] if copy else []
    if taken:
        sizes = [math.prod(shapes[index]) for index in taken]
        parts = allocate((sum(sizes),), like.dtype, like.device).split(sizes)
        saved = [part.view(shapes[index]) for part, index in zip(parts, taken, strict=True)]
        execute([(pieces[index], ()) for index in taken], saved.__getitem__, like.device, backend)
        for index, piece in zip(taken, saved, strict=True):
            pieces[index] = piece
    return pieces


def paste_in(batch: torch.Tensor, pastes: Sequence[Paste], pieces: Sequence[torch.Tensor], backend: str | None) -> None:
    """Write all pieces with one call to the backend."""
    targets = [batch[(paste.row, *_slices(paste.box))] for paste in pastes]
    execute([(piece, ()) for piece in pieces], targets.__getitem__, batch.device, backend)


def _slices(box: View) -> tuple[slice, ...]:
    return slice(None), *(slice(start, start + size) for start, size in zip(box.starts, box.shape, strict=True))
