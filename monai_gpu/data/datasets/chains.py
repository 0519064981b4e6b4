"""A dataset's chain: which of its steps are known, and where it is cut. All others are the user's code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import monai.transforms as mt

from monai_gpu.data.datasets.marks import Stateful
from monai_gpu.engine.order import draws_as_stock, is_library, is_monais, is_pure, module_of
from monai_gpu.engine.steps import bind, walk
from monai_gpu.lowering.utility.lambdas import LAMBDAS, variables_of
from monai_gpu.tracing.chains import CONTAINERS, both_forms, is_plain, makes_patches
from monai_gpu.tracing.registry import LOWERINGS, draws_dense_field, is_transform, kind_of
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.generators import holds_global_generator
from monai_gpu.utils.objects import reach

# These write something, or look at the steps around them.
_UNMOVABLE = (mt.SaveImage, mt.DataStats, mt.WriteFileMapping, *both_forms("Invert"))
_TRANSFORM_MODULES = ("monai.transforms.", "monai.apps.detection.", "monai_gpu.")


def draws(step: Any) -> bool:
    """Whether `step` is random itself or, for a plain `Compose`, holds a step that is."""
    return any(map(draws, step.transforms)) if is_plain(step) else hasattr(step, "set_random_state")


def leaves_of(step: Any) -> list[Any]:
    """The steps inside a container, or else `step` itself."""
    if type(step) not in CONTAINERS:
        return [step]
    return [one.transform for _, one in walk([bind(step)]) if one.children is None]


def is_known_step(step: Any, parts: Sequence[Any]) -> bool:
    """Whether a step that reaches `parts` is MONAI's, ours, declared or pure, and so may run anywhere, on a copy."""
    if not all(map(is_transform, leaves_of(step))):
        return False
    vouched: dict[int, Any] = {}
    for part in filter(is_transform, parts):
        if kind_of(part) in LAMBDAS and is_pure(part) and not variables_of(part):
            vouched |= {id(one): one for one in reach(part)}
        elif not is_monais(part) and (type(part) in LOWERINGS or is_plain(part)):
            vouched |= {id(one): one for one in (part, *reach(type(part)))}
    others = [part for part in parts if id(part) not in vouched]
    code = list(filter(callable, others))
    may_draw = draws_as_stock([part for part in code if type(part) not in LOWERINGS])
    return all(map(_is_known_code, code)) and not (may_draw or any(map(holds_global_generator, others)))


def _is_known_code(part: Any) -> bool:
    if not is_transform(part):
        return is_library(part)
    is_stock = type(part) in LOWERINGS or module_of(part).startswith(_TRANSFORM_MODULES)
    return is_stock and not isinstance(part, (*LAMBDAS, *_UNMOVABLE))


@dataclass(frozen=True)
class Cut:
    """The steps from `start` on are the tail, which is left to the main process.

    Attributes:
        is_automatic: whether the loader chose the place, so that no result may show it.
        reason: why there, for `explain`.
        is_part: whether the chain makes only a part of an item.
        with_class: whether the tail gets the item's class beside its image, as mixing needs.
        is_lazy: whether a hand-written dataset may get a sample that finishes itself when it is touched.
    """

    start: int
    is_automatic: bool = False
    reason: str = ""
    is_part: bool = False
    with_class: bool = False
    is_lazy: bool = False


@dataclass(eq=False)
class DatasetChain:
    """One of the user's outermost `Compose` objects, as it was when the epoch began.

    Attributes:
        number: its place among the plan's chains.
        reached, known, stateful: for each step, what it reaches, whether it is known, and what may change in it.
        copied: for each step, whether a copy may run in its place. None of the user's code can get at such a one.
        cached: how many steps a dataset keeps the result of.
    """

    compose: mt.Compose
    number: int
    steps: tuple[Any, ...]
    reached: list[list[Any]]
    known: list[bool]
    stateful: list[Stateful] = field(default_factory=list)
    copied: list[bool] = field(default_factory=list)
    cached: int = 0
    cut: Cut | None = None

    @property
    def start(self) -> int:
        return len(self.steps) if self.cut is None else self.cut.start

    @property
    def head(self) -> range:
        return range(self.start)

    @property
    def tail(self) -> range:
        return range(self.start, len(self.steps))

    @property
    def whole(self) -> range:
        return range(len(self.steps))

    @property
    def boundary(self) -> Boundary | None:
        """The user's own, if the tail starts with one."""
        return next((step for step in self.steps[self.start :][:1] if isinstance(step, Boundary)), None)

    @property
    def has_copied_tail(self) -> bool:
        return all(self.copied[self.start :])

    @cached_property
    def is_random(self) -> bool:
        return any(map(draws, self.steps))

    def reached_by(self, places: Iterable[int]) -> Iterator[Any]:
        return (part for place in places for part in self.reached[place])

    def stateful_of(self, places: Iterable[int]) -> Stateful:
        return Stateful().add(*[self.stateful[place] for place in places])

    def users_reach(self, span: range) -> Iterator[Any]:
        """All that the user's code among these steps reaches."""
        return self.reached_by(place for place in span if not self.known[place])

    def is_among(self, held: set[int], place: int) -> bool:
        """Whether a step, or a transform or generator in it, is among the objects with the identities `held`."""
        generators = [slot.generator for slot in self.stateful[place].slots.values() if slot.is_own]
        return not held.isdisjoint(map(id, [*filter(is_transform, self.reached[place]), *generators]))

    def mixes(self) -> bool:
        return any(bind(self.steps[place]).mixes for place in self.tail)

    def can_take_turns(self) -> bool:
        """Whether each item can go through the tail as soon as it is read."""
        return self.cut is not None and not (self.cut.is_part or self.cut.is_lazy or self.mixes())

    def needs_a_batch(self) -> bool:
        """Whether the tail is the user's own choice, mixes, or has a dense random field, which only a batch fuses."""
        dense = any(draws_dense_field(leaf) for place in self.tail for leaf in leaves_of(self.steps[place]))
        return dense or self.boundary is not None or self.mixes()

    def makes_patches(self) -> bool:
        """Whether the tail returns a list."""
        return any(makes_patches(self.steps[place]) for place in self.tail)


def can_finish_a_part(step: Any, parts: list[Any]) -> bool:
    """Whether a step that reaches `parts` may be in the tail of an item's part. Parts must stay single and in line."""
    deforms = any(draws_dense_field(one) and ".intensity." not in type(one).__module__ for one in leaves_of(step))
    is_unseeded = not draws(step) and any(is_transform(part) and draws(part) for part in parts)
    return not (deforms or is_unseeded or bind(step).mixes or any(map(makes_patches, leaves_of(step))))


def has_one_form(step: Any) -> bool:
    """Whether it is certain beforehand that `step` makes a dictionary of a dictionary, or else a list."""
    leaves = leaves_of(step)
    reduces = getattr(mt.traits, "ReduceTrait", ())
    is_odd = any(
        isinstance(one, (reduces, mt.SplitDimd)) or (isinstance(bind(one).lowering, str) and not bind(one).mixes)
        for one in leaves
    )
    return not is_odd and (leaves == [step] or not any(map(makes_patches, leaves)))
