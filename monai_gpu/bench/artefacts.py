"""Deformations and MRI artefacts on the CPU, one step at a time, against stock MONAI."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor, list_data_collate

from monai_gpu.bench.outline import Contender
from monai_gpu.bench.timing import CPU, Entry, milliseconds, take_turns
from monai_gpu.engine.compose import BatchCompose

KEYS = ("image", "label")
_WARPS: dict[str, Any] = {"prob": 1.0, "mode": ("bilinear", "nearest")}
_AFFINE: dict[str, Any] = {"rotate_range": (0.26,) * 3, "scale_range": (0.15,) * 3}

STEPS: dict[str, Callable[[], Any]] = {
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


def artefact(name: str, size: int = 128, batch_size: int = 2, rounds: int = 5) -> dict[str, float]:
    """Milliseconds per collated batch of one of `STEPS`, firing on every sample, with stock MONAI and fused.

    Samples are cubes of `size`, or squares of four times that for the 2D step. They hold only the step's keys. Stock
    MONAI may write to its input, so it gets copies. `copying_ms` is their cost, which `speedup` leaves out.
    """
    shape = (1, 4 * size, 4 * size) if name.endswith("2d") else (1, size, size, size)
    stock = mt.Compose([STEPS[name]()]).set_random_state(0)
    ours = BatchCompose([STEPS[name]()], strict=True).set_random_state(0)
    generator = torch.Generator().manual_seed(0)
    samples = []
    for _ in range(batch_size):
        image = torch.rand(shape, generator=generator)
        volumes = {"image": image, "label": (image > 0.5).to(torch.uint8)}
        samples.append({key: MetaTensor(volumes[key]) for key in STEPS[name]().keys})

    def stock_batch(samples: list[Any]) -> Any:
        return list_data_collate([stock(sample) for sample in samples])

    timers: list[Any] = [Entry(Contender(run), samples, CPU).milliseconds for run in (stock_batch, ours)]
    timers.append(lambda: milliseconds(CPU, copy.deepcopy, samples))
    monai_ms, ours_ms, copying_ms = map(statistics.median, take_turns(dict(enumerate(timers)), rounds).values())
    return {"copying_ms": copying_ms, "monai_ms": monai_ms, "ours_ms": ours_ms, "speedup": monai_ms / ours_ms}
