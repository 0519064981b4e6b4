"""Compile the kernel that counts labels for GPUs that need not be there, and print what each variant uses, as JSON."""

import itertools
import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from monai_gpu.backends.triton_backend import counting
from monai_gpu.core.searches import Masks, Search, Selection
from tests.backends.compile_for_gpu import usage

DTYPES = [(torch.uint8, torch.float32), (torch.int64, torch.bfloat16), (torch.bool, torch.float64)]
SHAPES = [[(1, 9, 9)], [(3, 16, 32, 32)] * 16, [(2, 40, 41, 42), (2, 1, 1, 1)]]


def variants(capability):
    target, compiled, real = GPUTarget("cuda", capability, 32), set(), type(counting.count).run
    driver = {"get_current_device": lambda: capability, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **driver))
    counting.count.run = lambda *args, **kwargs: compiled.add(real(counting.count, *args, **kwargs | {"warmup": True}))
    for dtypes, shapes, classes, equal in itertools.product(DTYPES, SHAPES, (1, 16), (False, True)):
        searches = [Search(*(torch.empty(shape, dtype=dtype) for dtype in dtypes), 0.0) for shape in shapes]
        masks = Masks(searches, [Selection(0, 1, number, equal, True) for number in range(classes)])
        counting._enqueue(masks, counting._groups(masks))
    return compiled


if __name__ == "__main__":
    print(json.dumps({capability: list(map(usage, variants(capability))) for capability in (80, 90)}))
