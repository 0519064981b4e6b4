"""What fusing saves on one sample, which sets the rule in `engine/single/gain.py`, and what short chains cost."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, milliseconds, ratio, take_turns, using_threads
from monai_gpu.engine.single import gain
from monai_gpu.engine.single.compose import Compose
from monai_gpu.engine.single.stretch import Stretch
from monai_gpu.engine.steps import bind

_TINY, _LARGE, _REPEATS = 8, 80, 3
_KEYS = ("image", "label")
_UNIT = partial(mt.RandShiftIntensityd, offsets=0.1, prob=1.0)
# For each class of cost, steps that can follow themselves.
STEPS: list[Callable[..., Any]] = [
    mt.EnsureTyped,
    _UNIT,
    partial(mt.ScaleIntensityRanged, a_min=0, a_max=1, b_min=0, b_max=1, clip=True),
    mt.NormalizeIntensityd,
    partial(mt.Flipd, spatial_axis=0),
    partial(mt.BorderPadd, spatial_border=1),
    partial(mt.RandBiasFieldd, prob=1.0),
    partial(mt.ScaleIntensityRangePercentilesd, lower=1, upper=99, b_min=0, b_max=1),
    partial(mt.RandAffined, prob=1.0, rotate_range=0.3),
    partial(mt.GaussianSmoothd, sigma=1.0),
]
_SMALL_CHAINS: dict[str, Callable[[], list[Any]]] = {
    "two functions": lambda: [dict, dict],
    "type": lambda: [mt.EnsureTyped(_KEYS)],
    "window, shift": lambda: [mt.ScaleIntensityRanged("image", 0, 1, 0, 1), mt.RandShiftIntensityd("image", 0.1)],
    "normalise": lambda: [mt.NormalizeIntensityd("image")],
    "normalise channels": lambda: [mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True)],
    "lambda": lambda: [mt.Lambdad("image", lambda x: x + 1)],
    "rare flip": lambda: [mt.RandFlipd(_KEYS, 0.1)],
    "rare rotation": lambda: [mt.RandRotated("image", 0.3, prob=0.1)],
    "rare affine": lambda: [mt.RandAffined("image", prob=0.1, rotate_range=0.3)],
    "crop, flip": lambda: [mt.RandSpatialCropd("image", 6), mt.RandFlipd("image", 0.5)],
    "holes": lambda: [mt.RandCoarseDropoutd("image", 2, 2, prob=0.5)],
}


def _timer(run: Callable[[Any], Any], side: int, calls: int) -> Callable[[], float]:
    """Of one call, on new MetaTensors each time, since MONAI writes its history into them."""
    voxels = torch.rand(1, side, side, side)

    def time() -> float:
        samples = [{key: MetaTensor(voxels, meta={"pixdim": np.ones(8)}) for key in _KEYS} for _ in range(calls)]
        return milliseconds(CPU, lambda: list(map(run, samples))) / calls

    return time


def _saved(steps: Sequence[Any], side: int, rounds: int) -> float:
    """The milliseconds that fusing `steps` saves."""
    chain, calls = mt.Compose(steps), 20 if side == _TINY else 1
    fused = partial(Stretch(list(map(bind, steps)), 0).fuse, chain=chain)
    times = take_turns({"stock": _timer(chain, side, calls), "fused": _timer(fused, side, calls)}, rounds)
    return statistics.median(stock - ours for stock, ours in zip(times["stock"], times["fused"], strict=True))


def _alone(run: Callable[[Any], Any], side: int, rounds: int) -> float:
    return statistics.median(take_turns({"": _timer(run, side, 20 if side == _TINY else 1)}, rounds)[""])


@using_threads(1)
def fusing(settings: Settings) -> Table:
    """A step's saving is what it adds to that of a chain. What is left of a lone step's is the cost of fusing."""
    rounds, large = settings.rounds or 5, 16 if settings.small else _LARGE
    unit = _alone(mt.Compose(_UNIT("image")), _TINY, rounds)
    one_pass = _alone(lambda sample: sample["image"].as_tensor() + 1, large, rounds)
    table = Table("what fusing one step saves on one sample, beside what the rule assumes")
    for make in STEPS:
        row: dict[str, Any] = {"step": type(make("image")).__name__, "class": gain.cost_class(make("image"))}
        assumed = gain.SAVINGS[row["class"]]
        (tiny, tiny_chain), (big, big_chain) = (
            [_saved([make("image") for _ in range(count)], side, rounds) for count in (1, _REPEATS)]
            for side in (_TINY, large)
        )
        fixed = (tiny_chain - tiny) / (_REPEATS - 1)
        voxels = (big_chain - big) / (_REPEATS - 1) - fixed
        two_keys = _saved([make(_KEYS)], _TINY, rounds)
        row |= {"fixed": fixed / unit, "assumed fixed": assumed.fixed}
        row |= {"passes": voxels / one_pass, "assumed passes": assumed.passes}
        row |= {"start": (two_keys - 2 * tiny) / unit, "each key": (fixed + tiny - two_keys) / unit}
        table.rows.append(row | {"own passes": (voxels + tiny - big) / one_pass})
    table.notes.append(
        f"A unit is {1e3 * unit:.0f} microseconds, or a pass over {unit / one_pass * large**3:,.0f} voxels. The rule "
        f"assumes {gain.VOXELS_PER_UNIT:,}, a start of {gain.START}, {gain.EACH_KEY} for each key and "
        f"{gain.OWN_PASSES} own passes."
    )
    return table


@using_threads(1)
def small_chains(settings: Settings) -> Table:
    table = Table(f"short chains on one sample of {_TINY} voxels a side: MONAI's Compose and ours")
    for name, make in _SMALL_CHAINS.items():
        chains = {"stock": mt.Compose(make()).set_random_state(0), "ours": Compose(make()).set_random_state(0)}
        timers = {who: _timer(chain, _TINY, 5 if settings.small else 100) for who, chain in chains.items()}
        times = take_turns(timers, settings.rounds or 15)
        row = {f"{who}_us": 1e3 * statistics.median(own) for who, own in times.items()}
        table.rows.append({"chain": name, **row, "speed-up": ratio(times["stock"], times["ours"])})
    return table
