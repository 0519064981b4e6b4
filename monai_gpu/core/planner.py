"""Which ops share one pass over memory. Pure rules: nothing here touches a voxel.

The rows of a group need not agree. Views and pointwise ops that only some rows have are data of one pass. Rows part
only where they need another kernel, and they share a pass again as soon as they need the same one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_gpu.core.argmax import place_argmaxes
from monai_gpu.core.ops import Apply, Argmax, Cast, Filter, Measure, Pointwise, Warp, arithmetic_dtype, is_lossless
from monai_gpu.core.rows import Each, Entry, Shape, each, first, flags_of, full_mask, put, rows_of, shared, take
from monai_gpu.core.stages import Application, Instruction, Pass, Reduction, Stage, Upload, narrow
from monai_gpu.core.tensors import Tensors, split_shape
from monai_gpu.core.views import View
from monai_gpu.utils.devices import supported_dtype


def plan(entries: Sequence[Entry], count: int, device: torch.device, mask: int | None = None) -> list[Stage]:
    """The stages that carry out `entries` on `device`, for the rows of `mask` in a group of `count`.

    A row's first entry holds the `Tensors` that it starts from. Its last stage is always a `Pass`.
    """
    planner = _Planner(count, device)
    mask = planner.everyone if mask is None else mask
    if Argmax in [type(entry.op) for entry in entries]:
        entries = place_argmaxes(entries, count, mask)
    for entry in entries:
        if entry.mask & mask:
            planner.add(entry, entry.mask & mask)
    for state, rows in list(planner.open.items()):
        planner.emit(state, rows)
    return planner.stages


class _State(NamedTuple):
    """What the rows of a pass that is still open have in common."""

    channels: Shape
    rank: int
    source: torch.dtype
    ordinary: bool
    remote: Entry | None  # the input, if it has yet to be brought to the device
    dtype: torch.dtype
    arithmetic: torch.dtype | None
    sampler: Entry | None = None

    @staticmethod
    def reading(channels: Shape, rank: int, dtype: torch.dtype, ordinary: bool, remote: Entry | None = None) -> _State:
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


class _Planner:
    """Follows each row's open pass through the ops.

    Attributes:
        open: the rows in each state.
        waiting: the entries of the open passes, each with the rows that have yet to carry it out.
        programmed: the rows whose open pass has a pointwise op.
        size: the spatial shape of what each row's open pass reads.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.everyone, self.device = count, full_mask(count), device
        self.stages: list[Stage] = []
        self.open: dict[_State, int] = {}
        self.waiting: list[tuple[Entry, int]] = []
        self.programmed = 0
        self.size: Any = None

    def add(self, entry: Entry, mask: int) -> None:
        kind = type(entry.op)
        if kind is Tensors:
            self._read(entry, mask)
            return
        if kind is not View:
            for state, rows in list(self.open.items()):
                if rows & mask:
                    _RULES[kind](self, entry, state, rows & mask)
        if kind is Pointwise:
            self.programmed |= mask
        if kind is not Measure and kind is not Apply:
            self.waiting.append((entry, mask))

    def _read(self, entry: Entry, mask: int) -> None:
        source: Tensors = entry.op
        dtype, rank = supported_dtype(source.dtype, self.device), len(first(source.size))
        remote = entry if source.converts or source.device != self.device else None
        self._move(mask, None, _State.reading(source.channels, rank, dtype, source.ordinary, remote))
        self._resize(mask, entry.at(self._rows(mask)).size if type(source.size) is Each else source.size)

    def _cast(self, entry: Entry, state: _State, mask: int) -> None:
        if entry.op.dtype is not state.dtype:
            state = self._close(state, mask) if state.rounds() else state
            self._move(mask, state, state._replace(dtype=entry.op.dtype))

    def _compute(self, entry: Entry, state: _State, mask: int) -> None:
        if state.dtype is not torch.float32 or state.arithmetic is None:  # else it computes already
            state = self._close(state, mask) if state.rounds_beyond_arithmetic() else state
            self._move(mask, state, state.computing())

    def _resample(self, entry: Entry, state: _State, mask: int) -> None:
        op = entry.op
        if state.sampler and _thins(op, state.sampler.op):
            mask &= self.programmed  # for the others it joins the warp
        # Pointwise ops and casts that round must not see padding, nor values between voxels.
        fills_after_cast = type(op) is Filter and op.fill and state.dtype is not state.source
        closes = state.sampler or fills_after_cast or state.rounds_beyond_arithmetic()
        for now, rows in self._close_some(state, mask, mask if closes else self.programmed):
            self._move(rows, now, (now.computing() if op.linear else now)._replace(sampler=entry))

    def _measure(self, entry: Entry, state: _State, mask: int) -> None:
        for now, rows in self._close_some(state, mask, mask if state.sampler or state.rounds() else self.programmed):
            window = self._fold(now, rows).window
            if now.remote:  # later windows lie inside this one
                box, window = window.split()
                self._upload(now, rows, box)
                self._move(rows, now, now._replace(remote=None))
                views = [one for one, waits in self.waiting if type(one.op) is View and waits & rows]
                self.waiting = [(one, waits & ~rows if one in views else waits) for one, waits in self.waiting]
                steps = tuple(step for one in views for step in one.steps)
                self.waiting.append((Entry.on(window, rows, self.count, steps), rows))
                self._resize(rows, box.shape)
            self.stages.append(Reduction(rows, window, entry.op, (entry,)))

    def _apply(self, entry: Entry, state: _State, mask: int) -> None:
        busy = 0 if entry.op.operands is None else mask  # a pass stacks the rows
        for _, waits in self.waiting:
            busy |= waits
        for now, rows in self._close_some(state, mask, busy):
            if now.remote:
                self._upload(now, rows, self._fold(now, rows).window)
            op = entry.at(self._rows(rows))
            self.stages.append(Application(rows, op, (entry,)))
            channels, size = split_shape(first(op.full_shape))
            self._move(rows, now, _State.reading(channels, len(size), op.dtype, now.ordinary))
            self._resize(rows, shared(each(lambda shape: split_shape(shape)[1], op.full_shape)))

    def _rows(self, mask: int) -> np.ndarray | None:
        return None if mask == self.everyone else rows_of(mask)

    def _resize(self, mask: int, size: Any) -> None:
        if mask == self.everyone:
            self.size = size
        else:
            self.size = put(first(size) if self.size is None else self.size, self.count, rows_of(mask), size)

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
        self._resize(mask, self.emit(state, mask).size)
        self.waiting = [(entry, rows & ~mask) for entry, rows in self.waiting if rows & ~mask]
        self.programmed &= ~mask
        fresh = _State.reading(state.channels, state.rank, state.dtype, state.ordinary)
        self._move(mask, state, fresh)
        return fresh

    def emit(self, state: _State, mask: int) -> Pass:
        stage = self._fold(state, mask)
        if state.remote:
            self._upload(state, mask, narrow(stage))
        self.stages.append(stage)
        return stage

    def _upload(self, state: _State, mask: int, box: View) -> None:
        assert state.remote is not None
        self.stages.append(Upload(mask, state.remote.at(self._rows(mask)), box, state.source))

    def _fold(self, state: _State, mask: int) -> Pass:
        """The pass that the waiting ops of some rows make."""
        rows = self._rows(mask)
        size = self.size if rows is None else shared(take(self.size, rows))
        stage = Pass(mask, state.channels, View.whole(size), state.dtype, state.arithmetic)
        entries, program = [], []
        after: View | None = None
        for entry, waits in self.waiting:
            if not waits & mask:
                continue
            entries.append(entry)
            if type(entry.op) is Cast:
                continue
            op, gate = entry.at(rows), None
            if waits & mask != mask:
                gate = flags_of(waits, self.count)[slice(None) if rows is None else rows]
            if type(op) is Pointwise:
                program.append(Instruction(op, gate))
            elif entry is state.sampler:
                stage.sampler, size = op, op.shape
            else:
                view = op if type(op) is View else _as_spacing(op)
                if gate is not None:
                    # A view with a row for the whole group leaves those alone that it is not for.
                    is_filled = entry.places is None and type(op) is View and not entry.mask & mask & ~waits
                    chosen = gate.nonzero()[0]
                    shape = put(size, len(gate), chosen, take(view.shape, chosen))
                    view = View(shape, (view if is_filled else view.where(gate)).matrix)
                size = view.shape
                if stage.sampler is None:
                    stage.window = stage.window.then(view)
                else:
                    after = view if after is None else after.then(view)
                program = program and [Instruction(one.viewed(view), own) for one, own in program]
        stage.entries, stage.program = entries, program
        if after is not None:
            _follow_sampler(stage, after)
        return stage


_RULES = {
    Cast: _Planner._cast,
    Pointwise: _Planner._compute,
    Warp: _Planner._resample,
    Filter: _Planner._resample,
    Measure: _Planner._measure,
    Apply: _Planner._apply,
}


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
    if any(op.stream or op.field or op.region for op, _ in stage.program):
        back = stage.turn.inverse(stage.visited)
        stage.program = [Instruction(op.viewed(back), gate) for op, gate in stage.program]


def _thins(op: Warp | Filter, earlier: Warp | Filter) -> bool:
    """Whether `op` keeps evenly spaced voxels of a warp's result, as in a label pyramid, so only those are made."""
    plain_warp = type(earlier) is Warp and not earlier.displacement
    return plain_warp and type(op) is Filter and type(op.taps) is tuple and all(taps.step for taps in op.taps)


def _as_spacing(op: Filter) -> View:
    matrix = np.diag([*(taps.step for taps in op.taps), 1.0])
    matrix[:-1, -1] = [taps.first[0] for taps in op.taps]
    return View(op.shape, matrix)
