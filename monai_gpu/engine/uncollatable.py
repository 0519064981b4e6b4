"""Finds what keeps items from being collated. torch's own error names neither the entry nor the samples."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch.utils.data import default_collate

_ABSENT = object()


def describe_uncollatable(items: Sequence[Any], label: Callable[[int], str], place: str) -> str:
    """Say which entry of which of `items` is at fault, and what to do. `place` is what the message calls an item."""
    row = next((row for row, item in enumerate(items) if not _collates(items[0], item)), None)
    if row is None:
        return f"{place} differs between the samples. Give it one type and shape in all samples."
    first, other, trail = items[0], items[row], ""
    while (name := _entry_at_fault(first, other)) is not _ABSENT:
        trail += f"{'.meta' * isinstance(first, MetaTensor)}[{name!r}]"
        first, other = _entries(first)[name], _entries(other).get(name, _ABSENT)
    found = f"{place}{trail} is {_show(first)} in {label(0)}"
    if row:
        return f"{found}, but {_show(other)} in {label(row)}. Give it one type and shape in all samples, or delete it."
    return f"{found}, which cannot be collated. Make it a number, a string or an array, or delete it."


def _entries(item: Any) -> Mapping[Any, Any]:
    return item.meta if isinstance(item, MetaTensor) else item if isinstance(item, Mapping) else {}


def _entry_at_fault(first: Any, other: Any) -> Any:
    ours, theirs = _entries(first), _entries(other)
    if not theirs:
        return _ABSENT
    names = [name for name in ours if name in theirs or not isinstance(first, MetaTensor)]  # MONAI drops the others
    return next((name for name in names if not _collates(ours[name], theirs.get(name, _ABSENT))), _ABSENT)


def _collates(first: Any, other: Any) -> bool:
    try:
        default_collate([first, other])
    except Exception:
        return False
    return other is not _ABSENT


def _show(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, np.ndarray | torch.Tensor):
        kind = "an array" if isinstance(value, np.ndarray) else "a tensor"
        return f"{kind} of shape {tuple(value.shape)} and {value.dtype}"
    return reprlib.repr(value)
