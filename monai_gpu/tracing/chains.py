"""The steps of nested chains, their kinds and their keys. Unlike MONAI's `flatten`, nothing here reseeds them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import monai.transforms as mt


def both_forms(names: str) -> tuple[type, ...]:
    """The array and the dictionary form of MONAI's transforms with these `names`, which spaces separate."""
    return tuple(getattr(mt, name + form) for name in names.split() for form in ("", "d") if hasattr(mt, name + form))


def steps_in(transform: Any) -> Iterator[Any]:
    """The steps of a chain of any kind and of the chains inside it, in their order. Any other transform is its own."""
    if isinstance(transform, mt.Compose):
        for step in transform.transforms:
            yield from steps_in(step)
    else:
        yield transform


def dictionary_steps(transform: Any) -> list[mt.MapTransform]:
    return [step for step in steps_in(transform) if isinstance(step, mt.MapTransform)]


def keys_of(step: Any) -> tuple[Any, ...]:
    """The keys that `step` acts on. A bare image has the key None."""
    return step.keys if isinstance(step, mt.MapTransform) else (None,)


@contextmanager
def missing_keys_allowed(steps: list[mt.MapTransform]) -> Iterator[None]:
    before = [step.allow_missing_keys for step in steps]
    try:
        for step in steps:
            step.allow_missing_keys = True
        yield
    finally:
        for step, allowed in zip(steps, before, strict=True):
            step.allow_missing_keys = allowed
