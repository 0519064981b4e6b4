"""Runs the plans of many samples together: one upload, then one call to the backend for each round of stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.profiler import record_function

from monai_gpu import backends
from monai_gpu.backends import table
from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.backend import Backend, Job, Probe
from monai_gpu.core.ops import Dense, Op
from monai_gpu.core.planner import Pass, Reduction, Stage, narrow, plan
from monai_gpu.utils import transfer
from monai_gpu.utils.arrays import HostArray
from monai_gpu.utils.devices import supported_dtype
from monai_gpu.utils.memory import allocate

_CHUNK_VOXELS = 1 << 20  # on the CPU, samples with several stages go this much at a time, to stay in the cache


@dataclass(slots=True)
class _Task:
    number: int
    data: torch.Tensor
    stages: list[Stage]


def execute(
    work: Sequence[tuple[torch.Tensor | HostArray, Sequence[Op]]],
    target: Callable[[int], torch.Tensor],
    device: torch.device,
    backend: str | None,
) -> None:
    """Apply each list of ops to its plain tensor, which may be on any device and is only read.

    Args:
        work: the tensors with their ops.
        target: gives the tensor on `device` that receives a result. It is asked as late as possible.
        device: where the work is done.
        backend: a backend's name, or None for the device's default.
    """
    tasks = []
    for number, (source, ops) in enumerate(work):
        if isinstance(source, HostArray):
            if supported_dtype(source.dtype, device) is source.dtype and source.needs_converting:
                tasks.append(_Task(number, *_convert_window(source, ops)))
                continue
            source = source.whole
        source = source.to(supported_dtype(source.dtype, device))
        tasks.append(_Task(number, source, plan(ops, tuple(source.shape), source.dtype)))
    _upload([task for task in tasks if task.data.device != device], device)
    fast = backends.load(backends.choose(backend, device))
    for chunk in _chunks(tasks) if device.type == "cpu" else [tasks]:
        needed = [dense for task in chunk for stage in task.stages if type(stage) is Pass for dense in stage.needs]
        if needed:
            _provide(needed, device, backend)
        # Rounds are counted from the end, so that all last passes are one call.
        for left in range(max([len(task.stages) for task in chunk]), 0, -1):
            _advance([task for task in chunk if len(task.stages) >= left], left, target, fast)
        for task in chunk:
            del task.data
        for dense in needed:
            if not dense.shared:
                dense.result = None


def _provide(needed: list[Dense], device: torch.device, backend: str | None) -> None:
    """Make the arrays that are not on `device` yet, all together."""
    missing = {
        dense: dense.source
        for dense in needed
        if dense.source is not None and (dense.result is None or dense.result.device != device)
    }
    given = [dense for dense in missing if not dense.ops]
    for dense, moved in zip(given, transfer.upload([missing.pop(dense) for dense in given], device), strict=True):
        dense.result = moved.contiguous()
    if missing:
        results = [allocate(dense.full_shape, torch.float32, device) for dense in missing]
        execute([(source, dense.ops) for dense, source in missing.items()], results.__getitem__, device, backend)
        for dense, result in zip(missing, results, strict=True):
            dense.result = result


def _convert_window(source: HostArray, ops: Sequence[Op]) -> tuple[torch.Tensor, list[Stage]]:
    stages = plan(ops, source.shape, source.dtype)
    narrowed = narrow(stages)
    return (source.read(narrowed[0].starts, narrowed[0].shape), narrowed[1]) if narrowed else (source.whole, stages)


def _upload(tasks: list[_Task], device: torch.device) -> None:
    if not tasks:
        return
    for task in tasks:
        if task.data.ndim > 2 and (narrowed := narrow(task.stages)):
            crop, task.stages = narrowed
            task.data = apply_view(task.data, crop)
    with record_function("monai_gpu.copy"):
        moved = transfer.upload([task.data for task in tasks], device)
    for task, data in zip(tasks, moved, strict=True):
        task.data = data


def _chunks(tasks: list[_Task]) -> Iterator[list[_Task]]:
    start = voxels = 0
    for stop, task in enumerate(tasks, 1):
        for stage in task.stages[:-1]:
            voxels += math.prod(stage.window.shape if isinstance(stage, Reduction) else stage.full_shape)
        if type(last := task.stages[-1]) is Pass and last.needs and any(dense.ops for dense in last.needs):
            voxels += math.prod(last.full_shape)
        if voxels >= _CHUNK_VOXELS or stop == len(tasks):
            yield tasks[start:stop]
            start, voxels = stop, 0


def _advance(tasks: list[_Task], left: int, target: Callable[[int], torch.Tensor], fast: Backend) -> None:
    jobs: dict[Backend, list[Job]] = {}
    probes: dict[tuple[Backend, int, bool], list[Probe]] = {}
    for task in tasks:
        source, stage = task.data, task.stages[-left]
        if isinstance(stage, Pass):
            shape = stage.full_shape
            task.data = target(task.number) if left == 1 else allocate(shape, stage.dtype, source.device)
            if task.data.dtype is not stage.dtype or task.data.shape != shape:  # kernels check nothing
                raise AssertionError(f"monai_gpu planned {stage} for a target of {task.data.shape} {task.data.dtype}")
            if source.requires_grad:  # autograd needs each row of a batch written before the next is taken
                backends.load("torch").run([Job(source, stage, task.data)])
            else:
                jobs.setdefault(_able(fast, source, stage.dtype), []).append(Job(source, stage, task.data))
        elif isinstance(stage, Reduction):
            group = (_able(fast, source, source.dtype), source.shape[0], stage.measure.channel_wise)
            probes.setdefault(group, []).append(Probe(source, stage))
        else:
            task.data = stage.function(source)
    for backend, some in jobs.items():
        backend.run(some)
    for (backend, _, channel_wise), measured in probes.items():
        results = backend.summarise(backend.moments(measured), channel_wise).unbind()
        for (source, reduction), result in zip(measured, results, strict=True):
            reduction.measure.result = result
            if reduction.measure.report:
                reduction.measure.report(result, source, reduction.window)


def _able(fast: Backend, source: torch.Tensor, dtype: torch.dtype) -> Backend:
    return fast if table.accepts(source, dtype) else backends.load("torch")
