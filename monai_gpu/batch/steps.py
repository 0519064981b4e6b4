"""A user's chain as a tree of steps that know how they will run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import monai.transforms as mt

from monai_gpu.lowering import registry

CONTAINERS = (mt.Compose, mt.OneOf, mt.SomeOf, mt.RandomOrder)


class Step(NamedTuple):
    """A transform with its lowering, or the reason why it has none. A container has `children` instead."""

    transform: Any
    lowering: Callable[..., None] | str
    children: tuple[Step, ...] | None
    takes_lists: bool  # whether MONAI hands it all the patches of a sample at once


def bind(transform: Any) -> Step:
    takes_lists = isinstance(transform, getattr(mt.traits, "ReduceTrait", ())) or (
        isinstance(transform, mt.Compose) and _nested_chains_take_lists()
    )
    if type(transform) in CONTAINERS:
        return Step(transform, "", tuple(map(bind, transform.transforms)), takes_lists)
    if not callable(transform):
        raise TypeError(f"A chain holds transforms and other callables, but {transform!r} cannot be called.")
    return Step(transform, registry.find(transform), None, takes_lists)


def walk(steps: Sequence[Step], depth: int = 0) -> Iterator[tuple[int, Step]]:
    """Each step with its depth, containers before their children."""
    for step in steps:
        yield depth, step
        yield from walk(step.children or (), depth + 1)


@cache
def _nested_chains_take_lists() -> bool:
    """Newer versions of MONAI leave the mapping over patches to a nested chain, so its `OneOf` picks once for all."""
    return bool(mt.apply_transform(mt.Compose([len], map_items=False), ["a"], lazy=False) == 1)


def title(transform: Any) -> str:
    """How messages name a step."""
    name = getattr(transform, "__name__", type(transform).__name__)
    return f"{name}({', '.join(map(str, transform.keys))})" if isinstance(transform, mt.MapTransform) else str(name)
