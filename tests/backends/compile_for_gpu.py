"""Compile the Triton backend's kernels for a GPU that need not be there, and print what each uses, as JSON.

    python -m tests.backends.compile_for_gpu 90

Jobs take the real path, through Triton's own binding of arguments, up to the point where the binary would be loaded.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from monai_gpu.backends import fallback, triton_backend
from monai_gpu.backends.triton_backend import kernels, summary
from monai_gpu.core.ops import Cast, Code, Padding, Pointwise
from monai_gpu.core.views import View
from tests.backends.harness import DTYPES, blur, displaced, job_for, padded, plan_for, probe_for, skew


def run(shape, dtype, ops, channels_last=False, batch=1):
    source = torch.empty(2, *shape, dtype=dtype)
    (stage,) = plan_for(source, ops)
    for dense in stage.needs():
        dense.result = dense.source
    target = torch.empty(*stage.size, 2, dtype=stage.dtype).movedim(-1, 0)
    triton_backend.run([job_for(source, ops, target if channels_last else target.contiguous())] * batch)


def reduction(shape, dtype, channels=2):
    triton_backend.moments([probe_for(torch.empty(channels, *shape, dtype=dtype))])


def samplers(shape):
    warps = [skew(shape, shape, linear, Padding.BORDER) for linear in (False, True)]
    return [View.whole(shape), padded(shape, 1, 1), *warps, *map(displaced, warps), blur(shape, 2), blur(shape, 13)]


def everyday(size, batch):
    shape = (size, size + 1, size + 2)
    for op in samplers(shape):
        run(shape, torch.float32, [op], batch=batch)
    reduction(shape, torch.float32, batch)
    triton_backend.summarise(torch.empty(batch, 1, size, 5, dtype=torch.float64), False)


def families():
    program = Pointwise(Code.ROUND)
    for shape in [(40, 40, 40), (64, 64)]:
        for op in samplers(shape):
            for dtype in (torch.float32, torch.float64):
                run(shape, dtype, [op])
                run(shape, dtype, [op, program], channels_last=True)
            run(shape, torch.uint8, [op], channels_last=True)
            run(shape, torch.int16, [op, program, Cast(torch.bfloat16)])
    for op in samplers((40, 40, 3)):
        run((40, 40, 3), torch.float32, [op])
    shape = (40, 40, 40)
    for dtype in DTYPES:  # each dtype's load, and its store from a narrow float, a wide float and an integer
        reduction(shape, dtype)
        run(shape, dtype, [skew(shape, shape, False, Padding.ZEROS), Cast(torch.float32)])
        for source in (torch.float32, torch.float64, torch.int64):
            run(shape, source, [Cast(dtype)])


def usage(kernel):
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        report = subprocess.run([cuobjdump, "-res-usage", binary.name], capture_output=True, text=True, check=True)
    used = {name: int(re.search(rf"{name}:(\d+)", report.stdout)[1]) for name in ("REG", "STACK", "LOCAL")}
    ptx = kernel.asm["ptx"]
    return used | {"float64": bool(re.search(r"\b(add|sub|mul|fma|cvt)\.[\w.]*f64", ptx)), "ieee": "div.rn" in ptx}


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    compiled = {}
    for kernel in (kernels.resample, kernels.reduction, summary.summary):

        def compile_only(*args, real=kernel.run, **kwargs):
            binary = real(*args, **kwargs | {"warmup": True})
            compiled[binary] = {name: str(value) for name, value in kwargs.items() if name.isupper()}

        kernel.run = compile_only
    with fallback.forbidden():
        everyday(40, 1)
        before = len(compiled)
        everyday(63, 16)
        again = len(compiled) - before
        families()
    print(
        json.dumps({"compiled_again": again, "kernels": [names | usage(kernel) for kernel, names in compiled.items()]})
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
