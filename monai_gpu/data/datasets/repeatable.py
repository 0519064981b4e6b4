"""Refuse to keep items that would not come out the same a second time."""

from __future__ import annotations

from typing import Any

from monai.transforms import Compose, Randomizable, RandomizableTrait, Transform
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.plan import Plan
from monai_gpu.engine.steps import is_plain
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.errors import name_step


def check_repeatable(plan: Plan) -> None:
    """Raise unless an index stands for the same head output in every epoch, as far as that can be seen beforehand."""
    for member in plan.members:
        if isinstance(member, IterableDataset):
            raise ValueError(
                f"device_cache finds items by their index, which those of {type(member).__name__} lack. Use a "
                "map-style dataset, or ContinuousDataLoader."
            )
    check_cut(plan, "device_cache")
    for dataset in plan.datasets:
        if hasattr(dataset, "set_epoch"):
            raise ValueError(
                f"device_cache would serve the first epoch's items for ever, but {type(dataset).__name__} has a "
                "set_epoch method, so they may change. Leave device_cache out, or use ContinuousDataLoader."
            )
    for part in filter(_is_random, _before_the_boundary(plan)):
        raise ValueError(
            f"device_cache would freeze the draws of {name_step(part)}, which runs before the copy to the device. "
            "Move the random steps after CopyToDeviced or into device_transform, or leave device_cache out."
        )


def check_cut(plan: Plan, keeper: str) -> None:
    """Raise if the steps after a boundary would run before items are kept, and so only once."""
    for part in _before_the_boundary(plan):
        if isinstance(part, Boundary):
            raise ValueError(
                f"{keeper} keeps items as they are at {name_step(part)}, but cannot split this dataset's chain there. "
                "Take the copy and the steps after it out of the chain, and pass the steps as device_transform=."
            )


def _before_the_boundary(plan: Plan) -> list[Any]:
    heads = [part for chain in plan.by_compose.values() for part in chain.reached_by(chain.head)]
    return [part for part in (*heads, *plan.outside, *plan.loose) if not isinstance(part, type)]


def _is_random(part: Any) -> bool:
    if isinstance(part, Compose):  # OneOf and its kin are Composes too
        return not is_plain(part) and type(part).__call__ is not Compose.__call__
    if isinstance(part, Randomizable) and not callable(part):  # MONAI's datasets only draw a split, or a seed
        return not getattr(getattr(type(part), "__getitem__", None), "__module__", "").startswith("monai.")
    foreign = callable(part) and not isinstance(part, Transform) and type(part).__name__.startswith("Rand")
    return foreign or isinstance(part, RandomizableTrait)
