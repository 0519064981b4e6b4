"""One batch of a workload or of single steps: against MONAI and the peers, at ten times its size, in a new process."""

from __future__ import annotations

import copy
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, MB, OURS, STOCK, Bench, Contender, Row, Table
from monai_gpu.bench.peers import PEERS, nnunet_chain, problem_with
from monai_gpu.bench.workloads import Sample, Workload, flips, fused, per_sample, plain
from monai_gpu.checks.synthetic import KEYS, MODES, pair
from monai_gpu.transforms.erase import RandErased
from monai_gpu.transforms.mixing import RandCutMix, RandCutMixd, RandMixUpd
from monai_gpu.utils.errors import one_line

Ways = dict[str, Callable[[Any], Any]]

FLOOR = "floor: one copy"
_TIMES = 10

# It runs from a string, since a module of this package would have been imported before the clock starts.
_STARTUP = """
import json, sys, time
started = time.perf_counter()
import monai
with_monai = time.perf_counter()
import monai_gpu
figures = {"import_monai_s": with_monai - started, "import_ours_s": time.perf_counter() - with_monai}

import torch
from monai_gpu.bench import comparing, workloads
workload, device = workloads.load(sys.argv[1], sys.argv[2] == "True"), torch.device(sys.argv[3])
batch = device, workload.ours(), workload.samples(device)
print(json.dumps(figures | {name: comparing.milliseconds(*batch) / 1e3 for name in ("first_batch_s", "second_s")}))
"""

_WARPS: dict[str, Any] = {"prob": 1.0, "mode": MODES}
_AFFINE: dict[str, Any] = {"rotate_range": (0.26,) * 3, "scale_range": (0.15,) * 3}
ARTEFACTS: dict[str, Callable[[], Any]] = {
    "elastic_3d": lambda: mt.Rand3DElasticd(KEYS, (5, 8), (100, 200), **_AFFINE, **_WARPS),
    "elastic_2d": lambda: mt.Rand2DElasticd(KEYS, (30, 30), (1, 3), rotate_range=0.26, **_WARPS),
    "grid_distortion": lambda: mt.RandGridDistortiond(KEYS, distort_limit=0.1, **_WARPS),
    "bias_field": lambda: mt.RandBiasFieldd("image", prob=1.0),
    "gibbs_noise": lambda: mt.RandGibbsNoised("image", prob=1.0),
    "rician_noise": lambda: mt.RandRicianNoised("image", prob=1.0),
    "histogram_shift": lambda: mt.RandHistogramShiftd("image", prob=1.0),
    "sharpen": lambda: mt.RandGaussianSharpend("image", prob=1.0),
    "low_resolution": lambda: mt.RandSimulateLowResolutiond("image", prob=1.0),
    "coarse_dropout": lambda: mt.RandCoarseDropoutd("image", holes=6, spatial_size=16, prob=1.0),
}
_PICTURES, _VOLUMES, _CLASSES = (16, 3, 400, 400), (8, 1, 96, 96, 96), 10
_LEVELS = 5  # of nnU-Net's label pyramid, the full size included
_ANGLE = math.radians(30)
_MARGIN = 205 / 128  # nnU-Net cuts 205 voxels a side for a patch of 128, so that a turn or a zoom stays inside


def race(name: str, bench: Bench) -> Table:
    workload = workloads.load(name, bench.small)
    contenders, notes = enter(workload, bench.device)
    rows = bench.compare_at_threads(contenders, 3)
    for row, contender in zip(rows, contenders.values(), strict=True):
        row["peak_mb"] = None if row["contender"] == FLOOR else contender.peak_mb()
    shape = " x ".join(map(str, contenders[FLOOR].samples["image"].shape))
    return Table(f"{workload.title}; a batch is {shape}", rows, notes)


def enter(workload: Workload, device: torch.device) -> tuple[dict[str, Contender], list[str]]:
    """The contenders that made a batch of the right shape, by name, and notes on the others."""
    ours = Contender(workload.ours(), samples=workload.samples(device), device=device, calls=workload.batches)
    for _ in range(3 * workload.batches):  # compiles the kernels of rare steps too
        wanted = plain(ours.result())
    contenders, notes = {OURS: ours}, []

    def admit(name: str, build: Callable[[], Contender], samples: Any, place: torch.device = device) -> None:
        try:
            contender = replace(build(), samples=samples, device=place, calls=workload.batches)
            if (shapes := _shapes(plain(contender.result()))) != _shapes(wanted):
                raise ValueError(f"it gave {shapes}, not {_shapes(wanted)}")
            contenders[name if place == device else f"{name} (on the CPU)"] = contender
        except Exception as error:  # a peer's new version must not cost the figures of all the others
            notes.append(f"{name} failed: {one_line(error)}")

    admit(STOCK, lambda: Contender(per_sample(workload.stock())), ours.samples)
    admit("MONAI lazy", lambda: Contender(per_sample(workload.stock(), lazy=True)), ours.samples)
    bare = {place: list(map(plain, workload.samples(place))) for place in {device, CPU}}
    for peer in PEERS:
        if peer.has(workload.outline) and not problem_with(peer.library):
            place = CPU if peer.cpu_only else device
            admit(peer.name, partial(peer.build, workload.outline), bare[place], place)
    admit(FLOOR, lambda: Contender(_copy, _with_targets), wanted)
    unable = ", ".join(peer.name for peer in PEERS if not peer.has(workload.outline))
    return contenders, [*notes, f"Cannot express it: {unable}"] if unable else notes


def _shapes(batch: Sample) -> dict[str, tuple[int, ...]]:
    return {key: tuple(item.shape) for key, item in batch.items()}


def _with_targets(batch: Sample) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    return {key: (item, torch.zeros_like(item)) for key, item in batch.items()}


def _copy(pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Sample:
    """A finished batch, into memory that has been written before. That is the least that any contender does."""
    return {key: target.copy_(item) for key, (item, target) in pairs.items()}


def scaling(bench: Bench) -> Table:
    table = Table(f"our time and peak memory for one batch, and for one {_TIMES} times its size")
    table.notes.append("Each size is timed on its second run in a row, when it reuses its memory as in training.")
    for name in workloads.NAMES:
        workload = workloads.load(name, bench.small)
        # With one seed, ten small batches draw what one large one does.
        one = Contender(workload.ours(), samples=workload.samples(bench.device), device=bench.device, calls=_TIMES)
        sizes = {"one batch": one, f"{_TIMES} times": replace(one, run=workload.ours(), prepare=_repeated, calls=1)}
        rows = bench.compare({size: partial(_settled, own) for size, own in sizes.items()}, 3, workload=name)
        for row, own in zip(rows, sizes.values(), strict=True):
            output = sum(item.nbytes for item in plain(own.result()).values()) / MB
            peak = max(filter(None, (own.peak_mb() for _ in range(min(workload.batches, own.calls)))), default=None)
            table.rows.append(row | {"output_mb": output, "peak_mb": peak, "peak/output": peak and peak / output})
    return table


def _settled(contender: Contender) -> Row:
    """The first batch of a new size pays for fresh pages, which ten small ones would share and one large one not."""
    contender()
    return contender()


def _repeated(samples: list[Any]) -> list[Any]:
    return samples + [sample for _ in range(_TIMES - 1) for sample in copy.deepcopy(samples)]


def startup(bench: Bench) -> Table:
    table = Table("seconds in a new process, with an empty cache of kernels and then with a filled one")
    for name in ("rotate3d",) if bench.small else ("rotate3d", "segresnet"):
        with tempfile.TemporaryDirectory() as folder:
            cold, *later = (_in_a_new_process(name, bench, folder) for _ in range(1 + (bench.rounds or 2)))
        cached = {key: median(one[key] for one in later) for key in cold}
        table.rows += [{"workload": name, "cache": "empty", **cold}, {"workload": name, "cache": "filled", **cached}]
    return table


def _in_a_new_process(name: str, bench: Bench, cache: str) -> Row:
    command = [sys.executable, "-c", _STARTUP, name, str(bench.small), str(bench.device)]
    caches = {"NUMBA_CACHE_DIR": f"{cache}/numba", "TRITON_CACHE_DIR": f"{cache}/triton"}
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise RuntimeError(f"The process that times {name} failed: {done.stderr.strip().splitlines()[-1:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def artefacts(bench: Bench) -> Table:
    side = 24 if bench.small else 128
    table = Table(f"deformations and MRI artefacts on the CPU, each on two samples of {side}^3 or {4 * side}^2")
    for name, make in ARTEFACTS.items():
        whole = pair((4 * side,) * 2 if name.endswith("2d") else (side,) * 3)
        samples = [{key: whole[key].clone() for key in make().keys} for _ in range(2)]
        ways: Ways = {OURS: fused([make()]), STOCK: per_sample([make()])}
        contenders = {way: Contender(run, samples=samples) for way, run in ways.items()}
        table.rows += bench.compare_at_threads(contenders, 5, warm_up=1, step=name)
    return table


def mixing(bench: Bench) -> Table:
    table = Table(f"on a collated batch of volumes {_VOLUMES}, or of pictures {_PICTURES} with one-hot classes")

    def compare(step: str, batch: Any, ways: Ways) -> None:
        contenders = {way: Contender(run, lambda _: batch, device=bench.device, calls=8) for way, run in ways.items()}
        table.rows += bench.compare(contenders, 7, warm_up=1, step=step)

    ways: Ways = {OURS: fused(RandCutMix()), "MONAI's step, fused": fused(mt.CutMix(_VOLUMES[0]))}
    compare("cutmix, volumes", torch.rand(_VOLUMES, device=bench.device), ways | {STOCK: mt.CutMix(_VOLUMES[0])})
    if problem_with("torchvision"):
        return table
    from torchvision.transforms import v2

    classes = torch.eye(_CLASSES, device=bench.device)[torch.arange(_PICTURES[0]) % _CLASSES]
    batch = {"image": torch.rand(_PICTURES, device=bench.device), "label": classes}
    mixers = {"mixup": (RandMixUpd(KEYS), v2.MixUp), "cutmix": (RandCutMixd("image", label_keys="label"), v2.CutMix)}
    for step, (ours, kind) in mixers.items():
        compare(step, batch, {OURS: fused(ours), "torchvision": kind(num_classes=_CLASSES)})
    values: dict[str, Any] = {"erase": 0, "erase with noise": "random"}
    for step, value in values.items():
        erase = partial(_erase, v2.RandomErasing(1.0, value=value))
        ways = {"torchvision": partial(erase, False), "torchvision, each sample": partial(erase, True)}
        compare(step, batch, {OURS: fused(RandErased("image", 1.0, value=value)), **ways})
    table.notes.append("torchvision draws one weight, box and noise field for a batch, and we one for each sample.")
    return table


def _erase(step: Callable[[torch.Tensor], torch.Tensor], each: bool, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.stack([step(one) for one in batch["image"]]) if each else step(batch["image"])


def nnunet_steps(patch: Sequence[int]) -> list[Any]:
    """The chain of `examples/nnunet_recipe.py`, which explains it."""
    turn, zoom = {"rotate_range": (_ANGLE,) * 3}, {"scale_range": ((-0.3, 0.4),) * 3}
    warps = [mt.RandAffined(KEYS, patch, padding_mode="zeros", **_WARPS, **one) for one in (turn, zoom, turn | zoom)]
    pyramid = {f"label_{level}": [side >> level for side in patch] for level in range(1, _LEVELS)}
    return [
        mt.OneOf([mt.CenterSpatialCropd(KEYS, patch), *warps], weights=(0.64, 0.16, 0.16, 0.04)),
        mt.RandGaussianNoised("image", prob=0.1, std=0.1),
        mt.RandGaussianSmoothd("image", (0.5, 1.0), (0.5, 1.0), (0.5, 1.0), prob=0.1),
        mt.RandScaleIntensityd("image", 0.25, prob=0.15, channel_wise=True),
        mt.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        mt.RandSimulateLowResolutiond("image", prob=0.125, downsample_mode="nearest-exact", zoom_range=(0.5, 1.0)),
        mt.RandAdjustContrastd("image", prob=0.1, gamma=(0.7, 1.5), invert_image=True, retain_stats=True),
        mt.RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5), retain_stats=True),
        *flips(0.5),
        mt.CopyItemsd("label", times=len(pyramid), names=list(pyramid)),
        *(mt.Resized(name, size, mode="nearest-exact") for name, size in pyramid.items()),
        mt.CastToTyped(["label", *pyramid], torch.int16),
    ]


def nnunet(bench: Bench) -> Table:
    side, calls = (32, 2) if bench.small else (128, 20)
    patch, whole = (side,) * 3, plain(pair((round(side * _MARGIN),) * 3))
    samples = [{"image": whole["image"].clone(), "label": whole["label"].short()} for _ in range(2)]
    choice, *rare = nnunet_steps(patch)
    for step in rare:  # every step fires once, so that nothing is left to compile
        step.prob = 1.0
    for first in choice.transforms:
        fused([first, *rare])(samples)
    ways: Ways = {OURS: fused(nnunet_steps(patch)), STOCK: per_sample(nnunet_steps(patch))}
    if not problem_with("batchgeneratorsv2"):
        ways["batchgeneratorsv2"] = nnunet_chain(patch, _ANGLE, _LEVELS, "nearest")
        ways["batchgeneratorsv2, each class"] = nnunet_chain(patch, _ANGLE, _LEVELS, "bilinear")
    contenders = {way: Contender(run, samples=samples, calls=calls) for way, run in ways.items()}
    notes = [
        f"Steps rarely fire and the peer draws its own numbers, so a round is the mean of {calls} batches.",
        "We sample labels by nearest neighbour. nnU-Net has batchgeneratorsv2 interpolate each class.",
    ]
    rows = bench.compare_at_threads(contenders, 3, warm_up=1)  # at first the peer times its own ways of blurring
    return Table(f"nnU-Net's augmentation on the CPU, for two patches of {side}^3", rows, notes)
