"""A user's chain as a tree of steps that know how they will run."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import monai.transforms as mt
from monai import config

import monai_gpu.lowering  # noqa: F401  # fills the registry
from monai_gpu.tracing import registry
from monai_gpu.tracing.chains import CONTAINERS, both_forms
from monai_gpu.utils.errors import name_step

if TYPE_CHECKING:
    from monai_gpu.engine.mixing.columns import Rows

STOCK_MIXERS = both_forms("MixUp CutMix CutOut")


class Mixing(mt.RandomizableTransform):
    """A transform of ours that reads other samples of the batch. Being random, it is never cached."""

    @abstractmethod
    def mix(self, rows: Rows, chosen: Sequence[int]) -> None:
        """Add edits for the `chosen` rows to the columns of `rows`. Any row may be a partner."""

    def __call__(self, data: Any) -> NoReturn:
        raise RuntimeError(
            f"{name_step(self)} mixes the samples of a batch, so it cannot be called on a lone sample. Put it after "
            "CopyToDevice(d) in a chain that one of monai_gpu's loaders loads, or in that loader's device_transform=, "
            "or run it on a batch with monai_gpu.BatchCompose."
        )


def is_mixing(transform: Any) -> bool:
    """Whether `transform` itself needs the whole batch."""
    return issubclass(type(transform), (Mixing, *STOCK_MIXERS))


class Step(NamedTuple):
    """A transform with its lowering, or the reason why it has none. A container has `children` instead."""

    transform: Any
    lowering: Callable[..., None] | str
    children: tuple[Step, ...] | None
    takes_lists: bool  # whether MONAI hands it all the patches of a sample at once
    mixes: bool = False  # whether it, or a step inside it, needs the whole batch


def bind(transform: Any) -> Step:
    kind: type = type(transform)
    takes_lists = _takes_lists(kind)
    if kind in CONTAINERS:
        children = tuple(map(bind, transform.transforms))
        return Step(transform, "", children, takes_lists, any(child.mixes for child in children))
    if not callable(transform):
        raise TypeError(f"A chain holds transforms and other callables, but {transform!r} cannot be called.")
    if is_mixing(transform):
        return Step(transform, "", None, takes_lists, True)
    return Step(transform, registry.find(transform), None, takes_lists)


def walk(steps: Sequence[Step], depth: int = 0) -> Iterator[tuple[int, Step]]:
    """Each step with its depth, containers before their children."""
    for step in steps:
        yield depth, step
        yield from walk(step.children or (), depth + 1)


def identities(container: Any) -> list[Any]:
    """The identities of a container's steps. The bound steps keep those alive."""
    return [
        config.USE_META_DICT,
        *[(id(one), identities(one)) if type(one) in CONTAINERS else id(one) for one in container.transforms],
    ]


@cache
def _takes_lists(kind: type) -> bool:
    reduces = issubclass(kind, getattr(mt.traits, "ReduceTrait", ()))
    return reduces or (issubclass(kind, mt.Compose) and _nested_chains_take_lists())


def _nested_chains_take_lists() -> bool:
    """Newer versions of MONAI leave the mapping over patches to a nested chain, so its `OneOf` picks once for all."""
    return bool(mt.apply_transform(mt.Compose([len], map_items=False), ["a"], lazy=False) == 1)
