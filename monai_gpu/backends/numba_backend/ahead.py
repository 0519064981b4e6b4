"""Compiles the pieces of common chains before any needs them."""

from __future__ import annotations

import itertools

import torch

from monai_gpu.backends import table
from monai_gpu.backends.numba_backend import counting, grid_sampling, recipes, summary, tiles, transposing, winners
from monai_gpu.backends.numba_backend.compiling import names
from monai_gpu.backends.table import Kernel, Sampler
from monai_gpu.core.ops import Code

_FLOAT = torch.float32
_STORED = (torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, _FLOAT, torch.float64)
_RESULTS = (*_STORED, torch.float16, torch.bfloat16)
_YES_OR_NO = (False, True)


def compile_common() -> None:
    """Every sampler and formula, for the dtypes that files and labels have, to and from float32."""
    tiles.scheduler()
    summary.summariser()
    for integer in transposing.INTEGERS.values():
        transposing.walker(integer)
    kinds = {(source, arithmetic, _FLOAT) for source in _STORED for arithmetic in (None, _FLOAT)}
    kinds |= {(_FLOAT, arithmetic, target) for target in _RESULTS for arithmetic in (None, _FLOAT)}
    kinds |= {(source, None, target) for source in _STORED for target in (source, torch.uint8, torch.int64)}
    kinds |= {(torch.float64, torch.float64, target) for target in (_FLOAT, torch.float64)}
    for (source, arithmetic, target), sampler, flag in itertools.product(kinds, Sampler, _YES_OR_NO):
        if arithmetic or sampler not in (Sampler.FILTER, Sampler.LINEAR_2D, Sampler.LINEAR_3D):
            kernel = table.kernel_for(sampler, source, arithmetic, target)
            program = recipes.Program(frozenset(Code if arithmetic else ()), flag)
            recipes.by_rows(kernel, program, flag)
            recipes.by_blocks(kernel, program)
    for dtype in _STORED:
        work = table.exact_work_dtype(dtype)
        recipes.for_reduction(Kernel(Sampler.COPY, dtype, work, work))
        for image in {_FLOAT, torch.int16, dtype}:
            counting.counter_of(*names(dtype, image, work, table.exact_work_dtype(image)))
    for dtype, linear in itertools.product((torch.uint8, torch.int16, torch.uint16, _FLOAT), _YES_OR_NO):
        grid_sampling.sampler(*names(dtype), linear)
    for dtype in (_FLOAT, torch.float16, torch.bfloat16):
        winners.competer(*names(dtype, _FLOAT, torch.uint8))
        winners.blender(*names(dtype, torch.uint8))
