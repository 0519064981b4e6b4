"""The CPU backend: vectorised kernels, compiled by numba, that read the job table on several threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from monai_gpu.backends import table
from monai_gpu.backends.base import Job, Probe
from monai_gpu.backends.numba_backend import copies, filters, pointwise, tiles, warps
from monai_gpu.backends.numba_backend.summary import summarise
from monai_gpu.backends.numba_backend.threads import run_together
from monai_gpu.backends.table import Kernel, Sampler
from monai_gpu.ops import Filter

__all__ = ["moments", "run", "summarise"]

_VOXELS_PER_THREAD = 1 << 16  # waking a thread costs about as much as this many voxels
_SURVEY_TILE = (8, 64)
_NO_VOXELS = (0, 0, 0, math.inf, -math.inf)


def run(jobs: Sequence[Job]) -> None:
    recipes = b"".join([_recipe(table.kernel_of(job), bool(job.stage.program)) for job in jobs])
    scratch = [
        filters.scratch_bytes(stage.sampler, stage.window.shape[-1])
        for _, stage, _ in jobs
        if type(stage.sampler) is Filter
    ]
    voxels = sum([job.target.numel() for job in jobs])
    _launch(table.encode_jobs(jobs), recipes, voxels, max(scratch, default=0), list(jobs))


def moments(probes: Sequence[Probe]) -> torch.Tensor:
    words = table.encode_probes(probes)
    rows = words[: len(probes) * table.JOB_WORDS].reshape(len(probes), -1)
    sizes = rows[:, table.SIZE : table.SIZE + 3].tolist()
    parts = max([-(-depth // _SURVEY_TILE[0]) * -(-height // _SURVEY_TILE[1]) for depth, height, _ in sizes])
    result = np.empty((len(probes), probes[0].source.shape[0], parts, len(_NO_VOXELS)))
    result[:] = _NO_VOXELS
    rows[:, table.TARGET] = result.ctypes.data + result.strides[0] * np.arange(len(probes))
    rows[:, table.TARGET_STRIDES : table.TARGET_STRIDES + 2] = result[0, 0].size, len(_NO_VOXELS)
    recipes = b"".join([_survey_recipe(table.survey_kernel(probe)) for probe in probes])
    _launch(words, recipes, result.shape[1] * sum(map(math.prod, sizes)), 0, [*probes, result])
    return torch.from_numpy(result)


def _launch(words: np.ndarray, recipes: bytes, voxels: int, scratch_bytes: int, memory: list[object]) -> None:
    deal = tiles.dealer().ctypes  # a ctypes call releases the GIL
    shared = np.frombuffer(bytearray(8) + recipes, np.int64)  # the tile counter, then the recipes
    count = len(shared) // tiles.RECIPE_WORDS

    def work(keep_alive: object = memory) -> None:  # should Ctrl-C unwind the caller while a thread still writes
        scratch = np.zeros(scratch_bytes, np.uint8)
        counter = shared.ctypes.data
        deal(words.ctypes.data, counter + 8, count, counter, scratch.ctypes.data)

    run_together(work, min(torch.get_num_threads(), 1 + voxels // _VOXELS_PER_THREAD))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _recipe(kernel: Kernel, has_program: bool) -> bytes:
    source, work, target = _name(kernel.source), _name(kernel.work), _name(kernel.target)
    recipe = np.zeros(tiles.RECIPE_WORDS, np.int64)
    walkers = {Sampler.COPY: copies.copier, Sampler.TAKE: filters.taker, Sampler.FILTER: filters.filterer}
    if kernel.sampler in walkers:
        walker, reader, tile = walkers[kernel.sampler](work), tiles.reader(source, work), (16, 128)
    else:
        rank = 2 if kernel.sampler in (Sampler.NEAREST_2D, Sampler.LINEAR_2D) else 3
        linear = kernel.sampler in (Sampler.LINEAR_2D, Sampler.LINEAR_3D)
        walker, tile = warps.warper(work), (1, 256) if rank == 2 else (64, 8)
        reader = warps.linear_gatherer(rank, source, work) if linear else warps.nearest_gatherer(source, work)
        recipe[tiles.LOCATE] = warps.locator(rank, linear, work).address
    if has_program:
        recipe[tiles.EVALUATE] = pointwise.evaluator(work).address
    recipe[[tiles.WALK, tiles.READ, tiles.WRITE]] = walker.address, reader.address, tiles.writer(work, target).address
    recipe[[tiles.SOURCE_BYTES, tiles.TARGET_BYTES]] = kernel.source.itemsize, kernel.target.itemsize
    recipe[[tiles.SOURCE_IS_WORK, tiles.TILE_DEPTH, tiles.TILE_HEIGHT]] = source == work, *tile
    return recipe.tobytes()


@cache
def _survey_recipe(kernel: Kernel) -> bytes:
    source, work = _name(kernel.source), _name(kernel.work)
    recipe = np.zeros(tiles.RECIPE_WORDS, np.int64)
    recipe[[tiles.WALK, tiles.READ]] = copies.surveyor(work).address, tiles.reader(source, work).address
    recipe[[tiles.SOURCE_BYTES, tiles.TILE_DEPTH, tiles.TILE_HEIGHT]] = kernel.source.itemsize, *_SURVEY_TILE
    return recipe.tobytes()
