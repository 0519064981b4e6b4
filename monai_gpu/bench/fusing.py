"""What fusing saves on one sample, which sets the rule in `engine/single/gain.py`, and what short chains cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.bench.comparing import OURS, STOCK, Bench, Contender, Table, using_threads
from monai_gpu.checks.synthetic import KEYS
from monai_gpu.engine.single import gain
from monai_gpu.engine.single.compose import Compose
from monai_gpu.engine.single.stretch import Stretch
from monai_gpu.engine.steps import bind

_TINY, _LARGE, _REPEATS = 8, 80, 3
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
    "type": lambda: [mt.EnsureTyped(KEYS)],
    "window, shift": lambda: [mt.ScaleIntensityRanged("image", 0, 1, 0, 1), mt.RandShiftIntensityd("image", 0.1)],
    "normalise": lambda: [mt.NormalizeIntensityd("image")],
    "normalise channels": lambda: [mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True)],
    "lambda": lambda: [mt.Lambdad("image", lambda x: x + 1)],
    "rare flip": lambda: [mt.RandFlipd(KEYS, 0.1)],
    "rare rotation": lambda: [mt.RandRotated("image", 0.3, prob=0.1)],
    "rare affine": lambda: [mt.RandAffined("image", prob=0.1, rotate_range=0.3)],
    "crop, flip": lambda: [mt.RandSpatialCropd("image", 6), mt.RandFlipd("image", 0.5)],
    "holes": lambda: [mt.RandCoarseDropoutd("image", 2, 2, prob=0.5)],
}


def _on_a_sample(run: Callable[[Any], Any], side: int, calls: int = 20) -> Contender:
    """Each call gets new MetaTensors, since MONAI writes its history into them."""
    voxels = torch.rand(1, side, side, side)

    def sample(_: None) -> dict[str, MetaTensor]:
        return {key: MetaTensor(voxels, meta={"pixdim": np.ones(8)}) for key in KEYS}

    return Contender(run, sample, calls=calls if side == _TINY else 1)


def _saved(bench: Bench, steps: Sequence[Any], side: int) -> float:
    """The milliseconds that fusing `steps` saves."""
    chain = mt.Compose(steps)
    fused = partial(Stretch(list(map(bind, steps)), 0).fuse, chain=chain)
    ours, stock = bench.compare({OURS: _on_a_sample(fused, side), STOCK: _on_a_sample(chain, side)}, 5, warm_up=1)
    return float(ours["ms"] * (stock["vs_ours"] - 1))


def _alone(bench: Bench, run: Callable[[Any], Any], side: int) -> float:
    return float(bench.compare({STOCK: _on_a_sample(run, side)}, 5)[0]["ms"])


@using_threads(1)
def fusing(bench: Bench) -> Table:
    """A step's saving is what it adds to that of a chain. What is left of a lone step's is the cost of fusing."""
    large = 16 if bench.small else _LARGE
    unit = _alone(bench, mt.Compose(_UNIT("image")), _TINY)
    one_pass = _alone(bench, lambda sample: sample["image"].as_tensor() + 1, large)
    table = Table("what fusing one step saves on one sample, beside what the rule assumes")
    for make in STEPS:
        row: dict[str, Any] = {"step": type(make("image")).__name__, "class": gain.cost_class(make("image"))}
        assumed = gain.SAVINGS[row["class"]]
        (tiny, tiny_chain), (big, big_chain) = (
            [_saved(bench, [make("image") for _ in range(count)], side) for count in (1, _REPEATS)]
            for side in (_TINY, large)
        )
        fixed = (tiny_chain - tiny) / (_REPEATS - 1)
        voxels = (big_chain - big) / (_REPEATS - 1) - fixed
        two_keys = _saved(bench, [make(KEYS)], _TINY)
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
def small(bench: Bench) -> Table:
    table = Table(f"short chains on one sample of {_TINY} voxels a side: MONAI's Compose and ours")
    for name, make in _SMALL_CHAINS.items():
        kinds = {OURS: Compose, STOCK: mt.Compose}
        chains = {way: kind(make()).set_random_state(0) for way, kind in kinds.items()}
        contenders = {way: _on_a_sample(chain, _TINY, 5 if bench.small else 100) for way, chain in chains.items()}
        table.rows += bench.compare(contenders, 15, warm_up=1, chain=name)
    return table
