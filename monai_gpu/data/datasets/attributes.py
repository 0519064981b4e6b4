"""The attributes of a user's objects, as plain values that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from monai_gpu.utils.generators import from_state, is_generator, state_of

FEW = 4096  # numbers in one attribute of a transform; more are data, or a sample's noise
_SCALARS = frozenset({type(None), bool, int, float, str})


def by_name(objects: Iterable[Any]) -> dict[str, Any]:
    """Each of `objects` once, under a name that it will have in another process too: "RandFlip 2"."""
    counts: Counter[str] = Counter()
    named = {}
    for one in {id(one): one for one in objects}.values():
        kind = type(one).__name__
        counts[kind] += 1
        named[f"{kind} {counts[kind]}"] = one
    return named


def encode_all(attributes: Mapping[str, Any], limit: int = FEW) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `attributes` that are plain and have at most `limit` numbers, encoded, and then the others."""
    plain, others = {}, {}
    for name, value in attributes.items():
        try:
            plain[name] = _encode(value, limit)
        except TypeError:
            others[name] = value
    return plain, others


def standing_alone(plain: Mapping[str, Any]) -> dict[str, Any]:
    """What is worth keeping where other attributes are lost. A flag may say that one of those, a file, is ready."""
    return {name: value for name, value in plain.items() if type(value) in (int, float) or is_random_state(value)}


def is_random_state(encoded: Any) -> bool:
    return type(encoded) is dict and "generator" in encoded


def _encode(value: Any, limit: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if is_generator(value):
        return {"generator": state_of(value)}
    if kind in (list, tuple) and len(value) <= limit:
        flat = _SCALARS.issuperset(map(type, value))
        return kind(value) if flat else kind(_encode(part, limit // len(value)) for part in value)
    if kind is dict and len(value) <= limit:
        return {"items": _encode(list(value.items()), 2 * limit)}
    if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
        return {"tensor": _encode(value.numpy(), limit)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size <= limit:
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"dtype": value.dtype.str, "shape": shape, "bytes": value.tobytes() or None}  # torch refuses b""
    raise TypeError(f"{kind.__name__} is not plain")


def decode(encoded: Any) -> Any:
    if type(encoded) is not dict:
        return type(encoded)(map(decode, encoded)) if type(encoded) in (list, tuple) else encoded
    if "generator" in encoded:
        return from_state(encoded["generator"])
    if "items" in encoded:
        return dict(decode(encoded["items"]))
    if "tensor" in encoded:
        return torch.from_numpy(decode(encoded["tensor"]))
    values = np.frombuffer(encoded["bytes"] or b"", encoded["dtype"]).copy()
    return values[0] if encoded["shape"] is None else values.reshape(encoded["shape"])
