"""What the Triton kernels of each workload cost a voxel, read from their machine code. It needs no GPU."""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import monai.transforms as mt

from monai_gpu.backends import fallback, table, torch_backend
from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, Bench, Table
from monai_gpu.core.ops import Code

CAPABILITY = 90
_BATCHES = 12  # enough for rare steps to fire
_BLUR = workloads.Workload(
    "a blur of 9 taps along each axis, and nothing else",
    lambda _: [mt.RandGaussianSmoothd("image", (1, 1), (1, 1), (1, 1), prob=1.0)],
    workloads.Outline((128,) * 3),
    [(128,) * 3] * 2,
)


def kernels(bench: Bench) -> Table:
    title = f"machine instructions a voxel, registers and spilled bytes of each workload's kernels on sm_{CAPABILITY}"
    if importlib.util.find_spec("triton") is None:
        return Table(title, notes=["Not measured: Triton is not installed."])
    names = ["rotate3d"] if bench.small else [*workloads.NAMES, "blur"]
    notes = [
        "The kernels were compiled and not run. Each branch counts as taken, so gated steps count as firing.",
        "`general` is the kernel that a lean one gives way to, for one channel. One that loops has no such count.",
    ]
    return Table(title, measure(names), notes)


def measure(names: Sequence[str], general: bool = True) -> list[dict[str, Any]]:
    """A row for each kernel that these workloads launch, and if `general` the figures of the one that it stands for."""
    from monai_gpu.backends.triton_backend import offline

    return list(json.loads(offline.run_module(__name__, json.dumps([list(names), general]))))


def _rows(names: list[str], general: bool) -> Iterator[dict[str, Any]]:
    from monai_gpu.backends.triton_backend import launch, offline

    compiled = offline.compile_only(CAPABILITY)

    def figures(one: launch.Launch, words: Any) -> dict[str, Any]:
        with fallback.forbidden():
            launch.enqueue(words, [one])
        binary, constants = compiled.pop()
        used, kind = offline.usage(binary), "lean" if one.lean else "general"
        loops = not one.lean and (one.variant.program or one.variant.method in ("filter", "sweep", "reduction"))
        voxels = constants["BLOCK"] / (32 * constants["num_warps"])
        per_voxel = None if loops else used.instructions / voxels
        return {kind: per_voxel, f"{kind}_registers": used.registers, f"{kind}_spills": used.spilled}

    for name in names:
        for one, words in _launches(_BLUR if name == "blur" else workloads.load(name)):
            row = {"workload": name, "kernel": _describe(one)} | (figures(one, words) if one.lean else {})
            yield row | (figures(one._replace(lean=None), words) if general or not one.lean else {})


def _launches(workload: workloads.Workload) -> list[Any]:
    """A launch, with its table, for each kernel that a workload uses once its variants have settled."""
    from monai_gpu.backends import triton_backend
    from monai_gpu.backends.triton_backend import launch, variants

    launches: dict[Any, Any] = {}

    def note(words: Any, planned: Sequence[launch.Launch]) -> None:
        for one in planned:
            launches[tuple(one.lean.constants.values()) if one.lean else (one.variant, one.bits)] = one, words

    samples, batcher = workload.samples(CPU), workload.ours(backend="torch")
    stand_ins = {"run": triton_backend.run, "moments": triton_backend.moments}  # nothing reads what they would write
    with (
        variants.using(variants.Selector()),
        mock.patch.multiple(torch_backend, **stand_ins),  # type: ignore[call-overload]
        mock.patch.object(launch, "enqueue", note),
    ):
        for _ in range(2):
            launches.clear()
            batcher.set_random_state(0)
            for _ in range(_BATCHES if workload.batches > 1 else 1):
                batcher(samples)
    return list(launches.values())


def _describe(one: Any) -> str:
    """Such as `sweep x of 9, float32, scale noise`."""
    method, dtypes = one.variant.method, dict.fromkeys([one.variant.source, one.variant.target])
    steps = ["steps"] if one.variant.program else []
    if one.lean:
        constants = one.lean.constants
        places = range(0, constants["FORMS"].bit_length() - 1, table.FORM_BITS)
        steps = [Code(constants["FORMS"] >> place & table.CODE_BITS).name.lower() for place in places]
        if method == "sweep":
            method += f" {'zyx'[constants['MODE']]} of {2 * constants['REACH'] + 1}"
            method += "" if constants["DENSE"] else ", turned"
        elif method == "filter":
            method += f" of {constants['REACH']}"
    types = " to ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    return ", ".join(filter(None, [method, types, " ".join(steps)]))


if __name__ == "__main__":
    json.dump(list(_rows(*json.loads(sys.argv[1]))), sys.stdout)
