"""Compiles kernels for an NVIDIA GPU that need not be there, and reads what their machine code uses.

Launches take the real path, through Triton's own binding of arguments, up to the point where the binary would be
loaded. That takes a process of its own, without Triton's interpreter.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)


class Compiled(NamedTuple):
    """What a launch would have run, and its compile-time arguments."""

    binary: Any
    constants: dict[str, Any]


class Usage(NamedTuple):
    """What one thread of a kernel needs.

    Attributes:
        instructions: on the way from its start to its end, with every branch and each loop's body counted once.
            Padding is left out, and so are the subroutines for a division or a root of extreme numbers.
        spilled: bytes of stack and local memory.
    """

    instructions: int
    registers: int
    spilled: int


def run_module(module: str, *arguments: str) -> str:
    """What `python -m module` prints, in a process in which it may call `compile_only`."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"The process that compiles the kernels failed:\n{done.stderr.strip()}")
    return done.stdout


def compile_only(capability: int) -> list[Compiled]:
    """From now on, launches of this process only compile for `capability`, and are added to the list."""
    target, launched, run = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_kernel(kernel: Any, *arguments: Any, **options: Any) -> None:
        launched.append(Compiled(run(kernel, *arguments, **options | {"warmup": True}), options))

    triton.JITFunction.run = compile_kernel
    return launched


def usage(binary: Any) -> Usage:
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [str(tools / "cuobjdump"), "-res-usage", "-sass", file.name]
        environment = os.environ | {"NVDISASM_PATH": str(tools)}
        listing = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    used = {name: int(number) for name, number in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    return Usage(count_instructions(listing), used["REG"], used["STACK"] + used["LOCAL"])


def count_instructions(listing: str) -> int:
    """`Usage.instructions` of a SASS listing. Subroutines, and an endless loop that closes it, follow the last exit."""
    names = _INSTRUCTION.findall(listing)
    last = max(place for place, name in enumerate(names) if name == "EXIT")
    return sum(name != "NOP" for name in names[: last + 1])
