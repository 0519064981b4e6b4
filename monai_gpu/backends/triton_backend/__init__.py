"""The CUDA backend: one upload of the job table, then one Triton launch for each group of like jobs.

Kernels reach tensors by the addresses in the table. Torch frees memory in stream order, so the table and the scratch
need to live only until their kernels are queued.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from monai_gpu.backends import fallback, table, torch_backend
from monai_gpu.backends.table import Sampler
from monai_gpu.backends.triton_backend import launch, sweeps
from monai_gpu.backends.triton_backend.launch import Launch, Variant
from monai_gpu.backends.triton_backend.summary import summarise
from monai_gpu.core.backend import MOMENTS, Job, Probe
from monai_gpu.core.ops import Warp
from monai_gpu.utils import transfer

__all__ = ["moments", "run", "summarise"]

_LONGEST_AXIS = 1 << 30  # kernels hold a position along one axis in 32 bits


def run(jobs: Sequence[Job]) -> None:
    groups: defaultdict[tuple[Variant, int], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.target.numel():
            groups[_group_of(job)].append(job)
    if not groups:
        return
    words = table.encode_jobs([job for group in groups.values() for job in group])
    parts, start = [words], 0
    work: list[tuple[Variant, list[Job], list[Launch]]] = []
    scratch = []
    for (variant, _), group in groups.items():
        variant = variant._replace(program=any(job.stage.program for job in group))
        rows = words[start : start + len(group) * table.JOB_WORDS].reshape(len(group), -1)
        largest = rows[:, : table.TARGET].max(0).tolist()
        if max(largest[table.WINDOW :]) > _LONGEST_AXIS:
            torch_backend.run(group)
        elif variant.method == "sweep":
            planned = sweeps.plan(group, rows, variant, sum(len(part) for part in parts))
            parts.append(planned.rows)
            scratch.append(planned.scratch)
            work.append((variant, group, planned.launches))
        else:
            if variant.method in ("nearest", "linear") and variant.point is torch.float32:
                _narrow_matrices(rows)
            work.append((variant, group, [launch.lay_out(variant, start, len(group), largest[table.SIZE :])]))
        start += rows.size
    uploaded = _upload(np.concatenate(parts) if scratch else words, jobs[0].target.device)
    for variant, group, launches in work:
        if not fallback.attempt(variant, partial(launch.enqueue, uploaded, launches)):
            torch_backend.run(group)


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    groups: defaultdict[table.Kernel, list[int]] = defaultdict(list)
    for index, probe in enumerate(probes):
        groups[table.reduction_kernel(probe)].append(index)
    order = [index for group in groups.values() for index in group]
    words = table.encode_probes([probes[index] for index in order])
    rows = words[: len(probes) * table.JOB_WORDS].reshape(len(probes), -1)
    channels, *size = rows[:, table.CHANNELS : table.TARGET].max(0).tolist()
    if max(size) > _LONGEST_AXIS:
        return torch_backend.moments(probes)

    variants = [Variant("reduction", *kernel[1:]) for kernel in groups]
    bits, tiles = launch.tile(variants[0], tuple(size))
    parts = max(1, -(-tiles // launch.TILES_PER_PART))
    device = probes[0].source.device
    result = torch.empty((len(probes), channels, parts, MOMENTS), dtype=torch.float64, device=device)
    rows[:, table.TARGET] = [result.data_ptr() + index * result.stride(0) * result.itemsize for index in order]
    uploaded, start = _upload(words, device), 0
    for variant, group in zip(variants, groups.values(), strict=True):
        launches = [Launch(variant, start, len(group), parts, bits, channels)]
        if not fallback.attempt(variant, partial(launch.enqueue, uploaded, launches)):
            return torch_backend.moments(probes)
        start += len(group) * table.JOB_WORDS
    return result


def _group_of(job: Job) -> tuple[Variant, int]:
    """What jobs of one launch share: a variant, less its `program`, and for sweeps the number of axes."""
    kernel, target = table.kernel_of(job), job.target
    swept = kernel.sampler is Sampler.FILTER and sweeps.pay_off(job.stage)
    channels_last = target.stride(0) == 1 and target.shape[0] > 1
    displaced = type(job.stage.sampler) is Warp and job.stage.sampler.displacement is not None
    variant = _variant(kernel, swept, job.source.dtype is torch.float64, channels_last, displaced)
    return variant, target.ndim if swept else 0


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


def _upload(words: np.ndarray, device: torch.device) -> torch.Tensor:
    return transfer.upload([torch.from_numpy(words)], device)[0]
