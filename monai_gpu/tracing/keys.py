"""The keys of a dictionary transform that a sample has."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from monai.transforms import MapTransform


def present_keys(transform: MapTransform, data: Any) -> list[tuple[int, Hashable]]:
    """Each of the transform's keys that `data` has, after its position. A missing one raises unless that is allowed."""
    if type(data) is not dict and not isinstance(data, Mapping):
        name = type(transform).__name__
        raise TypeError(
            f"{name} needs a dictionary with the keys {list(transform.keys)}, but the sample is no dictionary. "
            f"Use the array form, {name[:-1]}, on bare images."
        )
    present = []
    for slot, key in enumerate(transform.keys):
        if key in data:
            present.append((slot, key))
        elif not transform.allow_missing_keys:
            raise KeyError(
                f"{type(transform).__name__} needs the key {key!r}, but the sample has only {list(data)}. "
                "Correct `keys`, or pass allow_missing_keys=True."
            )
    return present
