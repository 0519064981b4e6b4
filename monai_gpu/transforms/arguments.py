"""Checks of constructor arguments that several transforms share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from monai.transforms import MapTransform
from monai.utils import ensure_tuple

AngleRange = tuple[float, float] | float


def per_key(transform: MapTransform, name: str, value: Any) -> tuple[Any, ...]:
    """`value` once for each of the transform's keys, from one value or from one for each."""
    if not isinstance(value, list | tuple):
        return (value,) * len(transform.keys)
    if len(value) != len(transform.keys):
        raise ValueError(
            f"{type(transform).__name__} got {len(value)} values of `{name}` for the keys {list(transform.keys)}. "
            "Give one value, or one for each key."
        )
    return tuple(value)


def probability(transform: object, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{type(transform).__name__} got {name}={value!r}. Give a probability from 0 to 1.")
    return value


def choice(transform: object, name: str, value: Any, known: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in known:
        keys = f"(keys={list(transform.keys)})" if isinstance(transform, MapTransform) else ""
        raise ValueError(f"{type(transform).__name__}{keys} got {name}={value!r}. Use one of {', '.join(known)}.")
    return str(value)


def sizes(transform: object, name: str, value: Any) -> tuple[int, ...] | int:
    """One size for all axes, or one for each. As in MONAI, one that is None or below 1 keeps the axis as it is."""
    given = [-1 if one is None else one for one in ensure_tuple(value)]
    if not 0 < len(given) < 4 or not all(isinstance(one, Real) and float(one).is_integer() for one in given):
        raise ValueError(f"{type(transform).__name__} got {name}={value!r}. Give a whole number, or one for each axis.")
    return tuple(map(int, given)) if len(given) > 1 else int(given[0])


def angle_ranges(caller: str, *ranges: AngleRange) -> list[tuple[float, float]]:
    """`range_x`, `range_y` and `range_z` as pairs."""
    pairs = []
    for axis, value in zip("xyz", ranges, strict=True):
        ends = ensure_tuple(value)
        if len(ends) not in (1, 2) or not all(isinstance(end, Real) and math.isfinite(end) for end in ends):
            raise ValueError(f"{caller} got range_{axis}={value!r}. Give a finite angle in radians, or a pair of them.")
        pairs.append((-abs(ends[0]), abs(ends[0])) if len(ends) == 1 else (ends[0], ends[1]))
    return pairs
