"""Checks of constructor arguments that several transforms share."""

from __future__ import annotations

from typing import Any

from monai.transforms import MapTransform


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
