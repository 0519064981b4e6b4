"""Compile the general or the lean kernels for a GPU that need not be there, and print what each uses, as JSON.

python -m tests.backends.compile_for_gpu 90 general
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from monai_gpu.backends import fallback, triton_backend
from monai_gpu.backends.triton_backend import offline, variants
from monai_gpu.core.ops import Cast, Code, Padding, Pointwise
from monai_gpu.core.views import View
from tests.backends.harness import (
    DTYPES,
    blur,
    displaced,
    every_step,
    job_for,
    noise,
    padded,
    plan_for,
    probe_for,
    skew,
    smoothing,
)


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


def lean_families():
    """What the workloads leave out: other dtypes, paddings and reaches, odd widths, turns, and every opcode."""
    shape, plane, scale = (32, 32, 64), (64, 64), Pointwise(Code.SCALE, 1.0, 2.0)
    run(shape, torch.int16, [View.rot90(shape, 1, (1, 2)), scale, Cast(torch.bfloat16)])
    run((32, 32, 33), torch.int64, [])
    run(shape, torch.float32, every_step(shape))
    run(shape, torch.float16, [skew(shape, shape, True, Padding.ZEROS), noise((2, *shape))])
    run(shape, torch.int64, [skew(shape, shape, False, Padding.REFLECTION)])
    run(plane, torch.uint8, [skew(plane, plane, True, Padding.MIRROR)])
    run(plane, torch.float16, [padded(plane, 16, 16), scale])
    run(plane, torch.int16, [blur(plane, 2)])
    run(plane, torch.uint8, [smoothing(plane, 17)])
    run((64, 63), torch.float32, [smoothing((64, 63), 17)])


def lean_sizes(size, batch):
    """Among these, Triton would tell arguments apart that are 1, multiples of 16, or neither."""
    shape = (size + 1, size, size)
    for op in (View.flip(shape, (2,)), skew(shape, shape, False, Padding.BORDER)):
        run(shape, torch.uint8, [op], batch=batch)
    run(shape, torch.float32, [], batch=batch)


def spilled(binary):
    """As `offline.usage` has it, without the disassembly, which takes nearly as long as compiling."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
        listing = subprocess.check_output([tool, "-res-usage", file.name], encoding="utf-8")
    stack, local = map(int, re.findall(r"\b(?:STACK|LOCAL):(\d+)", listing))
    return stack + local


def usage(binary):
    ptx = binary.asm["ptx"]
    found = {"float64": bool(re.search(r"\b(add|sub|mul|fma|cvt)\.[\w.]*f64", ptx)), "ieee": "div.rn" in ptx}
    return found | {"spilled": spilled(binary), "name": binary.name}


def main(capability, kind):
    launched = offline.compile_only(capability)
    is_lean = kind == "lean"
    with fallback.forbidden(), variants.using(variants.Selector(most=100 * is_lean)):
        (lean_sizes if is_lean else everyday)(32 if is_lean else 40, 1)
        before = len({binary for binary, _ in launched})
        for size, batch in [(60, 16), (64, 3), (256, 1)] if is_lean else [(63, 16)]:
            (lean_sizes if is_lean else everyday)(size, batch)
        again = len({binary for binary, _ in launched}) - before
        (lean_families if is_lean else families)()
    kernels = [
        {name: str(value) for name, value in constants.items() if name.isupper()} | usage(binary)
        for binary, constants in dict(launched).items()
    ]
    print(json.dumps({"compiled_again": again, "kernels": kernels}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
