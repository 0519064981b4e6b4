"""Refuses arguments that are far beyond real use, before they cost minutes or all of the memory."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterator
from functools import cache
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np

from monai_gpu.engine.order import is_monais
from monai_gpu.tracing.chains import makes_patches
from monai_gpu.utils.errors import name_step

_MOST_PATCHES = 100_000
_SIZES = ("roi_size", "max_roi_size", "spatial_size")
# The names of arguments, their limit, and the advice to a user who passes it.
_LIMITS = [
    (r"(anti_aliasing_)?sigma[12]?(_[xyz]|_range)?|radius", 1_000, "Give it in voxels."),
    (r"(min_|max_)?zoom(_range)?", 1_000, "Give a factor, of which 1 keeps the size."),
    (r"window_length|(kernel|filter)_size", 10_000, "Give it in voxels."),
    (r"degree", 100, "Give a small one: 3 is usual."),
    (r"num_(samples|patches)", _MOST_PATCHES, "Give the patches of one sample, not those of an epoch."),
    (r"(max_)?holes|num_(cells|classes|control_points)|repeats|to_onehot|grid", 100_000, "Give a smaller number."),
]


def check_limits(step: Any) -> int:
    """Raise a `ValueError` if `step`, or one inside it, asks for too much. Returns the patches it makes of a sample."""
    patches = 1
    for owner, name, value in _arguments(step, set()):
        limit, hint = _limit_of(name)
        if name in _SIZES and any(0 < side < 1 for side in _numbers(value)) and _is_stock_argument(type(owner), name):
            raise ValueError(
                f"{name_step(step)} has {name}={value!r:.80}, which is less than a voxel. Give it in voxels, and "
                "`prob` by its name."
            )
        if (largest := max(_numbers(value), default=0)) > limit and _is_stock_argument(type(owner), name):
            raise ValueError(f"{name_step(step)} has {name}={value!r:.80}, but the limit is {limit:,}. {hint}")
        if name == "num_samples" and makes_patches(owner) and is_monais(owner):
            patches = int(largest)
    if isinstance(step, mt.Compose):
        counts = [1, *map(check_limits, step.transforms)]
        patches = max(counts) if isinstance(step, mt.OneOf | mt.SomeOf) else math.prod(counts)
        if patches > _MOST_PATCHES:
            names = [name_step(one) for one, count in zip(step.transforms, counts[1:], strict=True) if count > 1]
            raise ValueError(
                f"{' and '.join(names)} together make {patches:,} patches of each sample, but the limit is "
                f"{_MOST_PATCHES:,}. Give a smaller num_samples: each step crops every patch of the one before."
            )
    return patches


def _arguments(step: Any, seen: set[int]) -> Iterator[tuple[Any, str, Any]]:
    """The attributes with a limit, of a transform and of those that it hands its work to, each after its owner."""
    if isinstance(step, mt.Transform | mt.Randomizable) and id(step) not in seen:
        seen.add(id(step))
        for name, value in vars(step).items():
            if name in _SIZES or _limit_of(name)[0] < math.inf:
                yield step, name, value
            elif callable(value):
                yield from _arguments(value, seen)


@cache
def _limit_of(name: str) -> tuple[float, str]:
    return next(((limit, hint) for names, limit, hint in _LIMITS if re.fullmatch(names, name)), (math.inf, ""))


def _numbers(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray) and value.ndim < 2:
        value = value.tolist()
    if isinstance(value, tuple | list):
        return [number for item in value for number in _numbers(item)]
    return [value] if isinstance(value, Real) else []


def _is_stock_argument(kind: type, name: str) -> bool:
    """In a class of the user's own, such a name may mean anything."""
    stock = [base for base in kind.__mro__ if is_monais(base)]
    return kind in stock or any(name in inspect.signature(base).parameters for base in stock)
