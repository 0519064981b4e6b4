"""The CUDA backend: one upload of the job table, then one Triton launch for each group of like jobs.

Kernels reach tensors by the addresses in the table. Torch frees memory in stream order, so the table and the scratch
need to live only until their kernels are queued.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from monai_gpu.backends import encoding, fallback, table, torch_backend
from monai_gpu.backends.table import Sampler
from monai_gpu.backends.torch_backend import argmax, compete, count, sample
from monai_gpu.backends.triton_backend import launch, lean, pointwise, sweeps
from monai_gpu.backends.triton_backend.counting import pack
from monai_gpu.backends.triton_backend.launch import Launch, Variant
from monai_gpu.backends.triton_backend.summary import summarise
from monai_gpu.backends.triton_backend.variants import Forms
from monai_gpu.core.backend import MOMENTS, Job, Probe
from monai_gpu.core.ops import Warp
from monai_gpu.core.rows import distinct
from monai_gpu.core.tensors import count_voxels
from monai_gpu.utils import transfer

__all__ = ["always_packs", "argmax", "compete", "count", "moments", "pack", "run", "sample", "summarise"]

always_packs = True  # Triton's interpreter runs on the host what a device would


def run(jobs: Sequence[Job]) -> None:
    groups: defaultdict[tuple[Variant, int], list[Job]] = defaultdict(list)
    for job in torch_backend.run_unencodable(jobs):
        if count_voxels(len(job.target), job.target.channels, job.target.size):
            groups[_group_of(job)].append(job)
    if not groups:
        return
    words = np.frombuffer(encoding.encode_jobs([job for group in groups.values() for job in group]).joined(), np.int64)
    parts, start = [words], 0
    work: list[tuple[Variant, list[Job], list[Launch]]] = []
    scratch = []
    for (variant, _), group in groups.items():
        programs = tuple([_forms(job) for job in group if job.stage.program])
        if programs:
            variant = variant._replace(program=True)
        count = sum([len(job.source) for job in group])
        rows = words[start : start + count * table.JOB_WORDS].reshape(count, -1)
        largest = rows[:, : table.TARGET].max(0).tolist()
        if max(largest[table.WINDOW :]) > launch.LONGEST_AXIS:
            torch_backend.run(group)
        elif variant.method == "sweep":
            planned = sweeps.plan(group, rows, variant, programs, sum(len(part) for part in parts))
            parts.append(planned.rows)
            scratch.append(planned.scratch)
            work.append((variant, group, planned.launches))
        else:
            if variant.method in ("nearest", "linear") and variant.point is torch.float32:
                _narrow_matrices(rows)
            general = launch.lay_out(variant, start, count, largest[table.SIZE :])
            work.append((variant, group, [lean.offer(general, rows, programs)]))
        start += rows.size
    uploaded = transfer.upload_array(np.concatenate(parts) if scratch else words, jobs[0].target.device)
    for variant, group, launches in work:
        if not fallback.attempt(variant, partial(launch.enqueue, uploaded, launches)):
            torch_backend.run(group)


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    if not all(table.accepts(source, source.dtype) for source, _ in probes):
        return torch_backend.moments(probes)
    sizes = [(1, *size)[-3:] for _, stage in probes for size in distinct(stage.window.shape)]
    size, source = tuple(map(max, zip(*sizes, strict=True))), probes[0].source
    if max(size) > launch.LONGEST_AXIS:
        return torch_backend.moments(probes)

    variants = [Variant("reduction", *table.reduction_kernel(probe.source.dtype)[1:]) for probe in probes]
    bits, tiles = launch.tile(variants[0], size)
    parts, (channels,) = max(1, -(-tiles // launch.TILES_PER_PART)), source.channels
    shape = sum([len(probe.source) for probe in probes]), channels, parts, MOMENTS
    result = torch.empty(shape, dtype=torch.float64, device=source.device)
    words = np.frombuffer(encoding.encode_probes(probes, result).joined(), np.int64)
    uploaded, start = transfer.upload_array(words, source.device), 0
    for variant, group in itertools.groupby(zip(variants, probes, strict=True), operator.itemgetter(0)):
        count = sum(len(probe.source) for _, probe in group)
        launches = [Launch(variant, start, count, parts, bits, channels)]
        if not fallback.attempt(variant, partial(launch.enqueue, uploaded, launches)):
            return torch_backend.moments(probes)
        start += count * table.JOB_WORDS
    return result


def _forms(job: Job) -> Forms:
    for op, _ in job.stage.program:
        if op.code not in pointwise.CODES:
            raise fallback.unknown("opcode", op.code, "Triton backend")
    return tuple([table.form_of(op) for op, _ in job.stage.program])


def _group_of(job: Job) -> tuple[Variant, int]:
    """What jobs of one launch share: a variant, less its `program`, and for sweeps the number of axes."""
    kernel, target = table.kernel_of(job), job.target
    swept = kernel.sampler is Sampler.FILTER and sweeps.pay_off(job.stage)
    channels_last = target.channels[0] > 1 and bool((target.layout[:, 1] == 1).all())
    displaced = type(job.stage.sampler) is Warp and job.stage.sampler.displacement is not None
    variant = _variant(kernel, swept, job.source.dtype is torch.float64, channels_last, displaced)
    return variant, job.stage.window.rank if swept else 0


@lru_cache(None)
def _variant(kernel: table.Kernel, swept: bool, precise: bool, channels_last: bool, displaced: bool) -> Variant:
    method, _, axes = kernel.sampler.name.lower().partition("_")
    # int64 labels travel as float64, but must settle ties as every other label does.
    point = kernel.work if method == "linear" or (method == "nearest" and precise) else torch.float32
    method = "sweep" if swept else method
    return Variant(method, *kernel[1:], point, axes == "2d", channels_last=channels_last, displaced=displaced)


def _narrow_matrices(rows: np.ndarray) -> None:
    """Turn the rows' matrices to float32 in place, as each thread otherwise would on its slow float64 units."""
    matrices = rows[:, table.MATRIX : table.FILL]
    matrices.view(np.float32)[:, :12] = matrices.view(np.float64).astype(np.float32)
