"""The steps of nested chains, their kinds and their keys. Unlike MONAI's `flatten`, nothing here reseeds them."""

from __future__ import annotations

import copy
import re
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard, TypeVar

import monai.transforms as mt
from monai.apps.detection.transforms.dictionary import RandCropBoxByPosNegLabeld

Kind = TypeVar("Kind", bound=type)
CONTAINERS: set[type] = {mt.Compose, mt.OneOf, mt.SomeOf, mt.RandomOrder}
_PLAIN: set[type] = {mt.Compose}


def plain(kind: Kind) -> Kind:
    """Register a subclass of `Compose` that gives what `Compose` does. Any other may do anything."""
    CONTAINERS.add(kind)
    _PLAIN.add(kind)
    return kind


def is_plain(chain: Any) -> TypeGuard[mt.Compose]:
    """Whether `chain` is MONAI's `Compose` or ours, and so runs all its steps in their order."""
    return type(chain) in _PLAIN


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


def leaves_of(chain: mt.Compose) -> Iterator[Any]:
    """The steps of `chain`, with those plain chains opened that treat lists as it does."""
    for step in chain.transforms:
        yield from leaves_of(step) if is_plain(step) and step.map_items == chain.map_items else [step]


def dictionary_steps(transform: Any) -> list[mt.MapTransform]:
    return [step for step in steps_in(transform) if isinstance(step, mt.MapTransform)]


def keys_of(step: Any) -> tuple[Any, ...]:
    """The keys that `step` acts on. A bare image has the key None."""
    return step.keys if isinstance(step, mt.MapTransform) else (None,)


def on_keys(step: Any, keys: Container[Hashable]) -> Any:
    """A copy of a dictionary transform for some of its keys. Each of its tuples must have an entry for each key."""
    twin = copy.copy(step)
    for name, value in vars(step).items():
        if type(value) is tuple and len(value) == len(step.keys):
            setattr(twin, name, tuple(one for key, one in zip(step.keys, value, strict=True) if key in keys))
    return twin


def is_named_like_a_label(key: object) -> bool:
    return bool(re.search(r"label|lbl|seg|mask|(?<![a-z])gt(?![a-z])", str(key), re.IGNORECASE))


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


def makes_patches(transform: Any) -> bool:
    """Whether `transform` makes a list of a sample. MONAI's crop of boxes lacks the trait that says so."""
    return isinstance(transform, mt.MultiSampleTrait | RandCropBoxByPosNegLabeld)
