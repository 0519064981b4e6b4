"""Which ops share one pass over memory. Pure rules: nothing here touches a voxel.

The rules see only a group's *outline*: the kinds of its ops, and the rows that they are for. So they *draft* the stages
once for each outline, and a batch only fills in its sizes and drawn numbers.

The rows of a group need not agree. Views and pointwise ops that only some rows have are data of one pass. Rows part
only where they need another kernel, and they share a pass again as soon as they need the same one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.argmax import place_argmaxes
from monai_gpu.core.ops import Apply, Argmax, Cast, Filter, Measure, Pointwise, Warp, arithmetic_dtype, is_lossless
from monai_gpu.core.rows import Each, Entry, Shape, each, first, flags_of, full_mask, put, rows_of, shared, take
from monai_gpu.core.stages import Application, Instruction, Pass, Reduction, Stage, Upload, narrow
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from monai_gpu.utils.devices import supported_dtype

_Outline = tuple[Any, ...]  # for each entry: the class of its op, its mask, and the op's traits


def plan(entries: Sequence[Entry], count: int, device: torch.device, mask: int | None = None) -> list[Stage]:
    """The stages that carry out `entries` on `device`, for the rows of `mask` in a group of `count`.

    A row's first entry holds the `Tensors` that it starts from. Its last stage is always a `Pass`.
    """
    mask = full_mask(count) if mask is None else mask
    outline: list[Any] = [
        (kind := type(one.op), one.mask, kind in _TRAITS and _TRAITS[kind](one.op)) for one in entries
    ]
    if (drafts := _draft(tuple(outline), count, device, mask)) is None:
        return plan(place_argmaxes(entries, count, mask), count, device, mask)
    stages: list[Stage] = []
    entries, sizes = list(entries), None  # of what each row's next stage reads
    for draft in drafts:
        rows = draft.rows
        if draft.kind is Tensors:
            entry = entries[draft.entry]
            size = entry.at(rows).size if type(entry.op.size) is Each else entry.op.size
        else:
            size = _fill(draft, entries, count, sizes if rows is None else shared(take(sizes, rows)), stages)
        if rows is None:
            sizes = size
        elif draft.left or draft.kind:
            sizes = put(first(size) if sizes is None else sizes, count, rows, size)
    return stages


def _thins(op: Filter) -> bool:
    """Whether `op` keeps evenly spaced voxels, as in a label pyramid. After a warp, only those are made."""
    return type(op.taps) is tuple and op.taps[0].weights is None and all(taps.step for taps in op.taps)


# All that the rules know of an op.
_TRAITS: dict[type, Callable[[Any], Any]] = {
    Tensors: lambda op: (op.channels, len(first(op.size)), op.dtype, op.ordinary, op.converts, op.device),
    Cast: lambda op: op.dtype,
    Warp: lambda op: (op.linear, False, False, op.displacement is None),
    Filter: lambda op: (op.linear, bool(op.fill), _thins(op), False),
    Apply: lambda op: (op.operands is not None, first(op.full_shape)[:1], len(first(op.full_shape)), op.dtype),
}


class _State(NamedTuple):
    """What the rows of a pass that is still open have in common."""

    channels: Shape
    rank: int
    source: torch.dtype
    ordinary: bool
    remote: int | None  # the entry of the input, if that has yet to be brought to the device
    dtype: torch.dtype
    arithmetic: torch.dtype | None
    sampler: int | None = None
    takes_thinning: bool = False  # whether that is a warp which a filter that `_thins` can join

    @staticmethod
    def reading(channels: Shape, rank: int, dtype: torch.dtype, ordinary: bool, remote: int | None = None) -> _State:
        # Moving float32 is the same kernel as computing in it, so a gated pointwise op parts no rows.
        return _State(channels, rank, dtype, ordinary, remote, dtype, dtype if dtype is torch.float32 else None)

    def computing(self) -> _State:
        dtype = arithmetic_dtype(self.dtype)
        if self.dtype is dtype and self.arithmetic in (dtype, torch.float64):
            return self
        return self._replace(dtype=dtype, arithmetic=torch.float64 if self.arithmetic is torch.float64 else dtype)

    def rounds(self) -> bool:
        return not is_lossless(self.arithmetic or self.source, self.dtype)

    def rounds_beyond_arithmetic(self) -> bool:
        return self.dtype is not torch.float32 and self.rounds()  # kernels round to float32 as they load


@dataclass(slots=True)
class _Draft:
    """A stage without its numbers, or the reading of a source. Entries are given by their places in the outline.

    Attributes:
        kind: `Tensors`, `Measure` or `Apply`, if it is for an `entry` with such an op. None for a pass.
        rows: the numbers of those in `mask`, or None for the whole group.
        waiting: the entries of its pass, each with the rows that have yet to carry it out, and those as a gate.
        left: as in a stage.
    """

    kind: type | None
    entry: int
    mask: int
    rows: np.ndarray | None
    state: _State
    waiting: list[tuple[int, int, np.ndarray | None]]
    left: int = 0


@lru_cache(256)
def _draft(outline: _Outline, count: int, device: torch.device, mask: int) -> list[_Draft] | None:
    """None if an argmax has to be placed first, which depends on sizes."""
    drafter = _Drafter(outline, count, device)
    for entry, (kind, rows, traits) in enumerate(outline):
        if kind is Argmax:
            return None
        if rows & mask:
            drafter.add(entry, kind, traits, rows & mask)
    for state, rows in drafter.open.items():
        drafter.emit(state, rows)
    busy: list[int] = []  # the rows that each round has a stage for, from the last round back
    for draft in reversed(drafter.drafts):
        if draft.kind is not Tensors:
            left = len(busy)
            while left and not busy[left - 1] & draft.mask:
                left -= 1
            if left == len(busy):
                busy.append(0)
            busy[left] |= draft.mask
            draft.left = left
    return drafter.drafts


class _Drafter:
    """Follows each row's open pass through the ops.

    Attributes:
        open: the rows in each state.
        waiting: the entries of the open passes, each with the rows that have yet to carry it out.
        programmed: the rows whose open pass has a pointwise op.
    """

    def __init__(self, outline: _Outline, count: int, device: torch.device) -> None:
        self.outline, self.count, self.everyone, self.device = list(outline), count, full_mask(count), device
        self.drafts: list[_Draft] = []
        self.open: dict[_State, int] = {}
        self.waiting: list[tuple[int, int]] = []
        self.programmed = 0

    def add(self, entry: int, kind: type, traits: Any, mask: int) -> None:
        if kind is Tensors:
            self._read(entry, traits, mask)
            return
        if kind is not View:
            for state, rows in list(self.open.items()):
                if rows & mask:
                    _RULES[kind](self, entry, traits, state, rows & mask)
        if kind is Pointwise:
            self.programmed |= mask
        if kind is not Measure and kind is not Apply:
            self.waiting.append((entry, mask))

    def _read(self, entry: int, traits: Any, mask: int) -> None:
        channels, rank, dtype, ordinary, converts, device = traits
        remote = entry if converts or device != self.device else None
        state = _State.reading(channels, rank, supported_dtype(dtype, self.device), ordinary, remote)
        self._move(mask, None, state)
        self.emit(state, mask, Tensors, entry)

    def _cast(self, entry: int, dtype: torch.dtype, state: _State, mask: int) -> None:
        if dtype is not state.dtype:
            state = self._close(state, mask) if state.rounds() else state
            self._move(mask, state, state._replace(dtype=dtype))

    def _compute(self, entry: int, traits: Any, state: _State, mask: int) -> None:
        if state.dtype is not torch.float32 or state.arithmetic is None:  # else it computes already
            state = self._close(state, mask) if state.rounds_beyond_arithmetic() else state
            self._move(mask, state, state.computing())

    def _resample(self, entry: int, traits: Any, state: _State, mask: int) -> None:
        linear, fills, thins, takes_thinning = traits
        if thins and state.takes_thinning:
            mask &= self.programmed  # for the others it joins the warp
        # Pointwise ops and casts that round must not see padding, nor values between voxels.
        fills_after_cast = fills and state.dtype is not state.source
        closes = state.sampler is not None or fills_after_cast or state.rounds_beyond_arithmetic()
        for now, rows in self._close_some(state, mask, mask if closes else self.programmed):
            sampled = now.computing() if linear else now
            self._move(rows, now, sampled._replace(sampler=entry, takes_thinning=takes_thinning))

    def _measure(self, entry: int, traits: Any, state: _State, mask: int) -> None:
        closes = state.sampler is not None or state.rounds()
        for now, rows in self._close_some(state, mask, mask if closes else self.programmed):
            self.emit(now, rows, Measure, entry)
            if now.remote is not None:  # only its box is uploaded, and `_fill` adds an entry for the view within that
                self._move(rows, now, now._replace(remote=None))
                views = [one for one, _ in self.waiting if self.outline[one][0] is View]
                self.waiting = [(one, waits & ~rows if one in views else waits) for one, waits in self.waiting]
                self.waiting.append((len(self.outline), rows))
                self.outline.append((View, rows, False))

    def _apply(self, entry: int, traits: Any, state: _State, mask: int) -> None:
        stacks, channels, ndim, dtype = traits
        channels, busy = channels if ndim > 2 else (), mask if stacks else 0  # a pass stacks the rows
        for _, waits in self.waiting:
            busy |= waits
        for now, rows in self._close_some(state, mask, busy):
            self.emit(now, rows, Apply, entry)
            self._move(rows, now, _State.reading(channels, ndim - len(channels), dtype, now.ordinary))

    def _move(self, mask: int, old: _State | None, new: _State) -> None:
        if new is old:
            return
        if old is not None and (left := self.open.pop(old) & ~mask):
            self.open[old] = left
        self.open[new] = self.open.get(new, 0) | mask

    def _close_some(self, state: _State, mask: int, closing: int) -> list[tuple[_State, int]]:
        """Close the pass of those rows of `mask` that are `closing`. Returns the states that all are in then."""
        parts = [(state, mask & ~closing)] if mask & ~closing else []
        return [*parts, (self._close(state, mask & closing), mask & closing)] if mask & closing else parts

    def _close(self, state: _State, mask: int) -> _State:
        """End the pass of some rows, and open the next on its result."""
        self.emit(state, mask)
        self.waiting = [(entry, rows & ~mask) for entry, rows in self.waiting if rows & ~mask]
        self.programmed &= ~mask
        fresh = _State.reading(state.channels, state.rank, state.dtype, state.ordinary)
        self._move(mask, state, fresh)
        return fresh

    def emit(self, state: _State, mask: int, kind: type | None = None, entry: int = -1) -> None:
        rows = None if mask == self.everyone else rows_of(mask)
        waiting = [
            (one, waits, None if waits & mask == mask else flags_of(waits, self.count)[rows_of(mask)])
            for one, waits in self.waiting
            if waits & mask
        ]
        self.drafts.append(_Draft(kind, entry, mask, rows, state, waiting))


_RULES: dict[type, Callable[..., None]] = {
    Cast: _Drafter._cast,
    Pointwise: _Drafter._compute,
    Warp: _Drafter._resample,
    Filter: _Drafter._resample,
    Measure: _Drafter._measure,
    Apply: _Drafter._apply,
}


def _fill(draft: _Draft, entries: list[Entry], count: int, size: Any, stages: list[Stage]) -> Any:
    """Add the stage of `draft`, which reads arrays of `size`, after its upload if any. Returns the size it leaves."""
    stage, state, mask = _fold(draft, entries, size), draft.state, draft.mask
    if state.remote is not None:
        box = narrow(stage)
        stages.append(Upload(mask, entries[state.remote].at(draft.rows), box, state.source))
        size = box.shape
        if draft.kind is Measure:  # later windows lie inside this one
            steps = tuple(step for one in stage.entries if type(one.op) is View for step in one.steps)
            entries.append(Entry.on(stage.window, mask, count, steps))
    if draft.kind is None:
        stages.append(stage)
        return stage.size
    entry = entries[draft.entry]
    if draft.kind is Measure:
        stages.append(Reduction(mask, stage.window, entry.op, (entry,), draft.left))
        return size
    stages.append(Application(mask, op := entry.at(draft.rows), (entry,), draft.left))
    return op.shape


def _fold(draft: _Draft, entries: list[Entry], size: Any) -> Pass:
    """The pass that the waiting ops of `draft` make of arrays of `size`."""
    rows, state, whole = draft.rows, draft.state, size
    used: list[Entry] = []
    program: list[Instruction] = []
    before = sampler = after = None
    for place, waits, gate in draft.waiting:
        used.append(entry := entries[place])
        if (kind := type(op := entry.op)) is Cast:
            continue
        if rows is not None or entry.places is not None:
            op = entry.at(rows)
        if kind is Pointwise:
            program.append(Instruction(op, gate))
        elif place == state.sampler:
            sampler, size = op, op.shape
        else:
            view = op if kind is View else _as_spacing(op)
            if gate is not None:
                # A view with a row for the whole group leaves those alone that it is not for.
                is_filled = entry.places is None and kind is View and not entry.mask & draft.mask & ~waits
                view = view if is_filled else view.where(gate)
                if view.shape != size:
                    chosen = gate.nonzero()[0]
                    view = View(put(size, len(gate), chosen, take(view.shape, chosen)), view.matrix)
            size = view.shape
            if sampler is None:
                before = view if before is None else before.then(view)
            else:
                after = view if after is None else after.then(view)
            program = program and [Instruction(one.viewed(view), own) for one, own in program]
    window = before or View.whole(whole)
    stage = Pass(draft.mask, state.channels, window, state.dtype, state.arithmetic, sampler, program, used, draft.left)
    if after is not None:
        _follow_sampler(stage, after)
    return stage


def _follow_sampler(stage: Pass, view: View) -> None:
    """Add the views that come after the pass's sampler. A filter works along its own axes, and turns as it stores."""
    sampler = stage.sampler
    if isinstance(sampler, Warp):
        stage.sampler = sampler.viewed(view)
        return
    assert sampler is not None
    if each(math.prod, view.shape) == each(math.prod, sampler.shape):
        stage.turn = view
    else:
        stage.crop, stage.turn = view.split()
    if any(op.follows_places for op, _ in stage.program):
        back = stage.turn.inverse(stage.visited)
        stage.program = [Instruction(op.viewed(back), gate) for op, gate in stage.program]


def _as_spacing(op: Filter) -> View:
    matrix = np.diag([*(taps.step for taps in op.taps), 1.0])
    matrix[:-1, -1] = [taps.first[0] for taps in op.taps]
    return View(op.shape, matrix)
