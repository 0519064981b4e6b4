"""Refuse to keep items that would not come out the same a second time."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, Randomizable, RandomizableTrait, Transform
from torch.utils.data import Dataset, IterableDataset

from monai_gpu.batch.steps import is_plain
from monai_gpu.data.datasets.members import members
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.errors import name_step

_RECORDS = 1000  # a longer list or dict is data


def check_repeatable(split: SplitDataset) -> None:
    """Raise unless an index stands for the same head output in every epoch, as far as that can be seen."""
    for member in members(split.dataset):
        if isinstance(member, IterableDataset):
            raise ValueError(
                f"device_cache finds items by their index, which those of {type(member).__name__} lack. Use a "
                "map-style dataset, or ContinuousDataLoader."
            )
    check_split(split, "device_cache")
    for part in objects_in(split.dataset):
        if isinstance(part, Dataset) and hasattr(part, "set_epoch"):
            raise ValueError(
                f"device_cache would serve the first epoch's items for ever, but {type(part).__name__} has a "
                "set_epoch method, so they may change. Leave device_cache out, or use ContinuousDataLoader."
            )
        if _is_random(part):
            raise ValueError(
                f"device_cache would freeze the draws of {name_step(part)}, which runs before the copy to the device. "
                "Move the random steps after CopyToDeviced or into device_transform, or leave device_cache out."
            )


def check_split(split: SplitDataset, keeper: str) -> None:
    """Raise if the steps after a boundary would run before items are kept, and so only once."""
    for part in objects_in(split.dataset):
        if isinstance(part, Boundary):
            raise ValueError(
                f"{keeper} keeps items as they are at {name_step(part)}, but cannot split this dataset's chain there. "
                "Take the copy and the steps after it out of the chain, and pass the steps as device_transform=."
            )


def _is_random(part: Any) -> bool:
    if isinstance(part, Compose):  # OneOf and its kin are Composes too
        return not is_plain(part) and type(part).__call__ is not Compose.__call__
    if isinstance(part, Randomizable) and not callable(part):  # MONAI's datasets only draw a split, or a seed
        return not getattr(getattr(type(part), "__getitem__", None), "__module__", "").startswith("monai.")
    foreign = callable(part) and not isinstance(part, Transform) and type(part).__name__.startswith("Rand")
    return foreign or isinstance(part, RandomizableTrait)


def objects_in(root: Any) -> Iterator[Any]:
    """``root`` and the objects in it, however deep, in the order of a chain."""
    todo, seen = [root], set()
    while todo:
        item = todo.pop()
        if id(item) in seen or isinstance(item, str | torch.Tensor | np.ndarray | type | ModuleType):
            continue
        seen.add(id(item))
        yield item
        todo += reversed(_inside(item))


def _inside(item: Any) -> list[Any]:
    if isinstance(item, list | tuple | dict):
        return [] if len(item) > _RECORDS else list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, MethodType):
        return [item.__self__] if isinstance(item.__self__, Transform | Randomizable) else []
    if isinstance(item, FunctionType):
        with contextlib.suppress(ValueError):  # a name that is not bound yet
            names = inspect.getclosurevars(item)
            used = [*names.nonlocals.values(), *names.globals.values(), *(item.__defaults__ or ())]
            return [value for value in used if isinstance(value, Transform | Randomizable) and callable(value)]
        return []
    return list(getattr(item, "__dict__", {}).values())
