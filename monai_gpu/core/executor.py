"""Runs the plans of several groups together: one upload, then one call to the backend for each round of stages."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from monai_gpu.core.backend import Backend, BackendFor, Grid, Job, Probe
from monai_gpu.core.ops import Apply, Dense, Measure, Op, Statistic, Warp, class_dtype
from monai_gpu.core.planner import plan
from monai_gpu.core.rows import Each, Entry, as_shapes, each, full_mask, listed, rows_of, take
from monai_gpu.core.stages import SLAB_VOXELS, Application, Contest, Pass, Reduction, Stage, Upload, join_passes, narrow
from monai_gpu.core.tensors import LARGE_VOXELS, Tensors, are_ordinary, count_voxels
from monai_gpu.core.views import View
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import HostArray
from monai_gpu.utils.errors import add_context, name_step
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.profiling import profiled

_CHUNK_VOXELS = 1 << 20  # on the CPU, rows with several stages go this much at a time, to stay in the cache
CONTEST_VOXELS = 1 << 24  # of all the classes that are resampled together for an argmax
_CPU = torch.device("cpu")


@dataclass(slots=True)
class Work:
    """The ops of a group of `count` rows, to be carried out for those of `mask`.

    Attributes:
        entries: a row's first holds the `Tensors` that it starts from, which may be on any device and are only read.
        target: receives the results of those rows.
    """

    entries: Sequence[Entry]
    count: int
    mask: int
    target: Tensors

    @staticmethod
    def of(source: Tensors, ops: Sequence[Op], target: Tensors) -> Work:
        """`ops` for every row of `source`."""
        mask = full_mask(len(source))
        return Work([Entry(op, mask) for op in (source, *ops)], len(source), mask, target)


def execute(works: Sequence[Work], device: torch.device, backend_for: BackendFor) -> None:
    """Fill the targets of `works`, which are on `device`."""
    together = []
    for work in works:
        task = _Task(work, work.mask, plan(work.entries, work.count, device, work.mask))
        if task.voxels < _CHUNK_VOXELS or device.type != "cpu":
            together.append(task)
            continue
        for mask in _chunks(work.mask, task.voxels):
            stages = task.stages if mask == work.mask else plan(work.entries, work.count, device, mask)
            stages = join_passes(stages) if mask.bit_count() == 1 and are_ordinary(work.entries) else stages
            _run([_Task(work, mask, stages)], device, backend_for)
    if together:
        _run(together, device, backend_for)


def copy(source: Tensors, target: Tensors, backend: Backend) -> None:
    """Copy each row of `source` to that of `target`, on one device."""
    backend.run([Job(source, Pass(0, source.channels, View.whole(source.size), target.dtype), target)])


def _chunks(mask: int, voxels: int) -> Iterator[int]:
    rows = rows_of(mask).tolist()
    length = max(1, _CHUNK_VOXELS * len(rows) // voxels)
    for start in range(0, len(rows), length):
        yield sum(1 << row for row in rows[start : start + length])


def _part(tensors: Tensors, own: int, mask: int) -> Tensors:
    """The rows of `mask`, out of arrays for the rows of `own`."""
    return tensors if mask == own else tensors.for_rows(rows_of(own).searchsorted(rows_of(mask)))


class _Latest:
    """The latest arrays of a group's rows, which several stages may have made. Those of `mask` have some."""

    __slots__ = ("_parts", "mask")

    def __init__(self) -> None:
        self._parts: list[tuple[int, int, Tensors]] = []  # the rows that still count, and all that it has
        self.mask = 0

    def put(self, mask: int, tensors: Tensors) -> None:
        parts = [(mask, mask, tensors)]
        if self.mask & ~mask:
            parts += [(live & ~mask, own, one) for live, own, one in self._parts if live & ~mask]
        self._parts, self.mask = parts, self.mask | mask

    def get(self, mask: int) -> Tensors:
        parts = []
        for live, own, tensors in self._parts:
            if live & mask == mask:
                return tensors if mask == own else _part(tensors, own, mask)
            if live & mask:
                parts.append((rows_of(mask).searchsorted(rows_of(live & mask)), _part(tensors, own, live & mask)))
        return Tensors.scattered(mask.bit_count(), parts)


class _Task:
    """The stages of the rows of `mask` of a `Work`, and what they have made so far.

    Attributes:
        needed: what its passes read beside their windows.
        voxels: how many its stages make or read for later ones.
    """

    __slots__ = ("data", "needed", "stages", "statistics", "voxels", "work")

    def __init__(self, work: Work, mask: int, stages: list[Stage]) -> None:
        self.work, self.stages, self.data, self.voxels = work, stages, _Latest(), 0
        self.statistics: dict[Measure, _Latest] = {}
        self.needed: list[Dense] = []
        for entry in work.entries:
            if type(entry.op) is Tensors and (own := entry.mask & mask):
                self.data.put(own, entry.at(None if own == full_mask(work.count) else rows_of(own)))
                if self.data.mask == mask:
                    break
        for stage in stages:
            if type(stage) is Pass:
                self.needed += (needs := stage.needs())
                if stage.left or (needs and any(dense.ops for dense in needs)):
                    self.voxels += count_voxels(stage.mask.bit_count(), stage.channels, stage.size)
            elif type(stage) is Reduction:
                self.voxels += count_voxels(stage.mask.bit_count(), (), stage.window.shape)
            elif type(stage) is Application:
                self.voxels += count_voxels(stage.mask.bit_count(), (), stage.op.full_shape)

    def job(self, stage: Pass, device: torch.device) -> Job:
        source, mask, size = self.data.get(stage.mask), stage.mask, stage.size
        if stage.left:
            target = _between(source, stage, size, device)
        else:
            target = _part(self.work.target, self.work.mask, mask)
            if (target.dtype, target.channels, target.size) != (stage.dtype, stage.channels, size):
                raise AssertionError(f"monai_gpu planned {stage} for {target}")  # kernels check nothing
        self.data.put(mask, target)
        statistics = {}
        for measure, made in self.statistics.items():
            if made.mask & mask:
                statistics[measure] = made.get(mask)
        return Job(source, stage, target, statistics)


def _between(source: Tensors, stage: Pass, size: Any, device: torch.device) -> Tensors:
    """Memory for the result of a pass that others follow."""
    if type(stage.sampler) is not Warp and source.is_transposed(size) and source.ordinary:
        strides = source.layout[0, -stage.window.rank :]
        for view in filter(None, (stage.window, stage.turn)):
            strides = view.for_rows(0).walk(strides)[:-1]
        return Tensors.empty_like(strides, len(source), stage.channels, size, stage.dtype)
    try:  # autograd would take a write to one row of a tensor for a change to all of them
        target = Tensors.empty(len(source.layout), stage.channels, size, stage.dtype, device, not source.ordinary)
    except (MemoryError, RuntimeError) as error:
        _name_steps(error, stage)
        raise
    target.ordinary = source.ordinary
    return target


def _run(tasks: list[_Task], device: torch.device, backend_for: BackendFor) -> None:
    uploads, needed = [], []
    rounds: defaultdict[int, list[tuple[_Task, Any]]] = defaultdict(list)
    for task in tasks:
        needed += task.needed
        for stage in task.stages:
            if isinstance(stage, Upload):
                uploads.append((task, stage))
            else:
                rounds[stage.left].append((task, stage))
    if uploads:
        arrived = upload([stage for _, stage in uploads], device, backend_for)
        for (task, stage), tensors in zip(uploads, arrived, strict=True):
            task.data.put(stage.mask, tensors)
    if needed:
        try:
            _provide(needed, device, backend_for)
        except (MemoryError, RuntimeError) as error:
            _name_steps(error, *(one for task in tasks for one in task.stages if type(one) is Pass and one.needs()))
            raise
    backend = backend_for(device)
    for left in sorted(rounds, reverse=True):
        _advance(rounds[left], device, backend)
    for dense in needed:
        if not dense.shared:
            dense.result = None


def _name_steps(error: Exception, *stages: Pass) -> None:
    steps = [step for stage in stages for entry in stage.entries for step in entry.steps if step is not None]
    add_context(error, f"in the pass for {', '.join(dict.fromkeys(map(name_step, steps)))}")


def _provide(needed: list[Dense], device: torch.device, backend_for: BackendFor) -> None:
    """Make the arrays that are not on `device` yet, all together."""
    missing = {
        dense: dense.source
        for dense in needed
        if dense.source is not None and (dense.result is None or dense.result.device != device)
    }
    given = [dense for dense in missing if not dense.ops]
    for dense, moved in zip(given, transfer.upload([missing.pop(dense) for dense in given], device), strict=True):
        dense.result = moved.contiguous()
    results = {dense: allocate(dense.full_shape, torch.float32, device) for dense in missing}
    works = [
        Work.of(Tensors.of([source]), dense.ops, Tensors.of([results[dense]])) for dense, source in missing.items()
    ]
    execute(works, device, backend_for)
    for dense, result in results.items():
        dense.result = result


def _advance(
    stages: list[tuple[_Task, Pass | Reduction | Application]], device: torch.device, backend: Backend
) -> None:
    """Run one round."""
    jobs = []
    probes: dict[tuple[object, ...], list[tuple[_Task, Probe]]] = {}
    for task, stage in stages:
        if isinstance(stage, Pass):
            if stage.prologue:
                run_in_slabs(task.job(stage, device), backend)
            else:
                jobs.append(task.job(stage, device))
            continue
        source = task.data.get(stage.mask)
        if isinstance(stage, Application):
            results = _apply(stage.op, source, backend)
            results.ordinary = source.ordinary
            task.data.put(stage.mask, results)
        elif stage.measure.function:
            task.statistics.setdefault(stage.measure, _Latest()).put(stage.mask, _measure_by_function(source, stage))
        else:
            kind = stage.measure.channel_wise, source.channels, source.ordinary
            probes.setdefault(kind, []).append((task, Probe(source, stage)))
    if jobs:
        backend.run(jobs)
    for measured in probes.values():
        _measure(measured, backend)


def _apply(op: Apply, source: Tensors, backend: Backend) -> Tensors:
    count = len(source)
    if op.operands is None:
        calls = zip(listed(op.function, count), source.tensors(), strict=True)
        return Tensors.of([_call(function, tensor, backend) for function, tensor in calls])
    operands = [transfer.upload_array(np.ascontiguousarray(lines), source.device) for lines in op.operands]
    if type(source.size) is not Each:
        return Tensors.of_batch(op.function(source.stacked(), *operands))
    rows = zip(source.tensors(), *operands, strict=True)
    return Tensors.of([op.function(*(tensor[None] for tensor in row))[0] for row in rows])


def _call(function: Any, tensor: torch.Tensor, backend: Backend) -> torch.Tensor:
    if type(function) is Contest:
        return _argmax(tensor.detach().resolve_neg(), function, backend)
    return backend.sample(tensor, function) if type(function) is Grid else function(tensor)


def _argmax(scores: torch.Tensor, contest: Contest, backend: Backend) -> torch.Tensor:
    """The winners of `contest`, whose ops run on a few classes at a time unless the backend has one kernel for all."""
    if (winners := backend.argmax(scores, contest)) is not None:
        return winners
    size, device = contest.size, scores.device
    together = max(CONTEST_VOXELS // math.prod(size), 1) if contest.ops else len(scores)
    winners = allocate((1, *size), class_dtype(len(scores)), device)
    best: Any = allocate(size, contest.dtype, device) if together < len(scores) else None
    for first in range(0, len(scores), together):
        part = scores[first : first + together]
        backend.compete(_entrants(part, contest, backend), first, winners, best, contest.ties)
    return winners


def _entrants(scores: torch.Tensor, contest: Contest, backend: Backend) -> torch.Tensor:
    """What the ops of `contest` make of some classes, contiguous."""
    if not contest.ops and scores.is_contiguous():
        return scores
    classes = len(scores)
    ops = [op._replace(full_shape=(classes, *op.full_shape[1:])) if type(op) is Apply else op for op in contest.ops]
    result = allocate((classes, *contest.size), contest.dtype, scores.device)
    execute([Work.of(Tensors.of([scores]), ops, Tensors.of([result]))], scores.device, lambda _: backend)
    return result


def _measure_by_function(source: Tensors, stage: Reduction) -> Tensors:
    function = stage.measure.function
    lines: list[torch.Tensor] = []
    assert function is not None
    for voxels in _boxes(source, stage.window.split()[0]):
        lines += map(function, voxels if stage.measure.channel_wise else [voxels])
    results = torch.nn.functional.pad(torch.stack(lines).double(), (0, len(Statistic) - len(lines[0])))
    return Tensors.of_batch(results.unflatten(0, (len(source), -1)))


def _measure(measured: list[tuple[_Task, Probe]], backend: Backend) -> None:
    probes, start = [probe for _, probe in measured], 0
    results = backend.summarise(backend.moments(probes), probes[0].stage.measure.channel_wise)
    for task, (source, stage) in measured:
        own = results if len(probes) == 1 else results[start : (start := start + len(source))]
        task.statistics.setdefault(stage.measure, _Latest()).put(stage.mask, Tensors.of_batch(own))
        if stage.measure.report:
            rows, places = rows_of(stage.mask), stage.entries[0].places
            stage.measure.report(rows if places is None else places[rows], own, source, stage.window)


def upload(stages: Sequence[Upload], device: torch.device, backend_for: BackendFor) -> list[Tensors]:
    """The result of each of `stages`. Boxes on the host are packed by one kernel, and sent in one copy."""

    def is_packed(stage: Upload) -> bool:
        return stage.source.device == _CPU != device and stage.source.ordinary

    def send_apart(stage: Upload) -> Tensors:
        return Tensors.of(transfer.upload([box.to(stage.dtype) for box in _boxes(stage.source, stage.box)], device))

    with profiled("monai_gpu.copy"):
        stages = [_converted(stage) if stage.source.converts else stage for stage in stages]
        hosted = list(filter(is_packed, stages))
        packed = iter(_pack(hosted, device, backend_for) if hosted else ())
        return [next(packed) if is_packed(stage) else send_apart(stage) for stage in stages]


def _converted(stage: Upload) -> Upload:
    source, box = stage.source, stage.box
    windows = each(HostArray.read, source.bases, as_shapes(box.starts), box.shape)
    return Upload(stage.mask, Tensors.of(windows), View.whole(box.shape), stage.dtype)


def _pack(stages: list[Upload], device: torch.device, backend_for: BackendFor) -> list[Tensors]:
    sizes = [count_voxels(len(one.source), one.source.channels, one.box.shape) * one.dtype.itemsize for one in stages]

    def places(memory: list[torch.Tensor]) -> list[Tensors]:
        return [
            Tensors.packed(part.view(one.dtype), len(one.source), one.source.channels, one.box.shape)
            for one, part in zip(stages, memory, strict=True)
        ]

    def fill(memory: list[torch.Tensor]) -> None:
        passes = [Pass(one.mask, one.source.channels, one.box, one.dtype) for one in stages]
        backend_for(_CPU).run(list(map(Job, [one.source for one in stages], passes, places(memory))))

    return places(transfer.send(sizes, device, fill))


def _boxes(source: Tensors, crop: View) -> Iterator[torch.Tensor]:
    for row, starts in enumerate(listed(as_shapes(crop.starts), len(source))):
        box: Any = map(slice, starts, map(operator.add, starts, take(crop.shape, row)))
        yield source.tensor(row)[(..., *box)]


def run_in_slabs(job: Job, backend: Backend) -> None:
    """A prologue and its filter in turns, so that what lies between them never exists whole.

    Memory that a process touches for the first time costs more than the two passes do.
    """
    source, stage, target, statistics = job
    assert stage.prologue is not None
    assert stage.sampler is not None
    strides = stage.window.for_rows(0).walk(source.layout[0, 2:])[:-1]
    whole = stage.crop or View.whole(stage.sampler.shape)
    whole = (whole.then(stage.turn) if stage.turn else whole).for_rows(0)
    # Slabs keep the source's lines and the target's whole, if there is a third axis.
    reads, writes = np.abs(whole.walk(strides)[:-1]), target.layout[0, 2:]
    axis = int(np.lexsort((reads, np.minimum(reads, writes)))[-1])
    count = min(math.prod(stage.window.shape) // SLAB_VOXELS, math.prod(whole.shape) // LARGE_VOXELS)
    slabs = []
    for rows in np.array_split(np.arange(whole.shape[axis]), max(1, min(count, whole.shape[axis]))):
        starts, shape = np.zeros(whole.rank, np.int64), np.array(whole.shape)
        starts[axis], shape[axis] = rows[0], len(rows)
        crop, turn = whole.then(View.crop(starts, tuple(shape.tolist()))).split()
        slab = replace(stage, crop=crop, turn=turn, prologue=None)
        window = narrow(slab).then(slab.window)
        slab.window = View.whole(window.shape)
        slabs.append((replace(stage.prologue, window=window), slab, target.cropped(starts[None], shape[None])))
    most = stage.channels[0] * max(math.prod(first.size) for first, _, _ in slabs)
    memory = allocate((most,), stage.prologue.dtype, source.device)
    for first, second, part in slabs:
        between = Tensors.empty_like(strides, 1, stage.channels, first.size, first.dtype, memory)
        backend.run([Job(source, first, between, statistics)])
        backend.run([Job(between, second, part, statistics)])
