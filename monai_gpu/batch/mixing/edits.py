"""The two ways in which the samples of a batch are mixed: blending and pasting. Neither waits for the device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from monai_gpu.core.executor import execute
from monai_gpu.core.ops import View
from monai_gpu.core.planner import arithmetic_dtype
from monai_gpu.utils import transfer
from monai_gpu.utils.memory import allocate

_SLABS = 4  # a fixed number, so that launches do not grow with the batch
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
    todo: dict[int, tuple[int | None, Any]] = {row: (partner, box) for row, partner, box in pastes}
    todo |= {row: (partner, share) for blend in blends for row, partner, share in zip(*blend, strict=True)}
    unmixed = list(sources or rows)
    for row in range(len(rows)) if sources else _readers_first(todo, unmixed):
        target, (partner, how) = rows[row], todo.get(row, (None, None))
        theirs = None if partner is None else unmixed[partner]
        if theirs is not None and isinstance(how, float) and target.dtype in (torch.float32, torch.float64):
            torch.lerp((sources or rows)[row], theirs, how, out=target)
            continue
        if sources:
            target.copy_(sources[row])
        if isinstance(how, View):
            box = _slices(how)
            target[box] = 0 if theirs is None else theirs[box]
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


def edit_batch(
    batch: torch.Tensor,
    sources: list[torch.Tensor] | None,
    blends: Sequence[Blend],
    pastes: Sequence[Paste],
    backend: str | None,
) -> None:
    """Edit the unmixed `batch` in a fixed number of launches. `sources`, if known, spare a copy of the boxes."""
    pieces = _cut_out(sources or list(batch), pastes, not sources, backend) if pastes else []
    if blends and batch.numel():
        _blend_in_place(batch, blends)
    if pastes:
        targets = [batch[paste.row][_slices(paste.box)] for paste in pastes]
        execute([(piece, ()) for piece in pieces], targets.__getitem__, batch.device, backend)


def _blend_in_place(batch: torch.Tensor, blends: Sequence[Blend]) -> None:
    """Blend slab by slab, reading all rows of a slab before writing any. So only a slab is ever held twice."""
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


def _cut_out(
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


def _slices(box: View) -> tuple[slice, ...]:
    return slice(None), *(slice(start, start + size) for start, size in zip(box.starts, box.shape, strict=True))
