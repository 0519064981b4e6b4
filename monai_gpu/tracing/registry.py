"""Which function lowers which transform, and which its inverse."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, wraps
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from monai import config
from monai.transforms import Randomizable, Transform

Function = TypeVar("Function", bound=Callable[..., None])
ID_METHODS = ("get_transform_info", "check_transforms_match", "_transforms_match")  # which a clone has its own of


class Decline(Exception):
    """Raised by a lowering, before it draws or adds anything, to have the transform itself run. Says why."""


class NoKeys(Decline):
    """The sample has none of the transform's keys, so running the transform will touch no image."""


class Lowering(NamedTuple):
    """What `lowers` was told."""

    function: Callable[..., None]  # takes the transform and a `Call`
    needs: tuple[str, ...]
    dense: bool
    is_users: bool = False  # whether it calls a function that a user gave to `extend`
    requires: Callable[[Any], object] | None = None
    on_batch: bool = False  # whether that function gets the voxels, and so may hand them to any library


LOWERINGS: dict[type, Lowering] = {}
PARENTS: dict[type, type] = {}  # the subclasses that are declared to behave as a transform of MONAI's or ours
INVERSES: dict[object, Callable[..., None]] = {}  # by the `inverse` method whose work each does
_getter = cache(attrgetter)


def lowers(
    *kinds: type, needs: str = "", dense: bool = False, requires: Callable[[Any], object] | None = None
) -> Callable[[Function], Function]:
    """Register a function that draws what transforms of exactly these `kinds` would draw, and adds their ops.

    Args:
        kinds: the transform classes. Subclasses do not count, as they may override anything.
        needs: the private attributes that the function reads, dotted and separated by spaces.
        dense: whether a dense random field is made from a seed, so that only its distribution equals MONAI's.
        requires: takes a transform, and declines one that is to count as having no lowering, whatever the samples are.
    """

    def register(function: Function) -> Function:
        for kind in kinds:
            if kind in LOWERINGS:
                raise ValueError(f"{kind.__name__} has a lowering already.")
            LOWERINGS[kind] = Lowering(function, tuple(needs.split()), dense, requires=requires)
        return function

    return register


def undoes(*kinds: type) -> Callable[[Function], Function]:
    """Register a function that adds the ops of the `inverse` of these classes, and of those of MONAI that inherit it.

    It takes the transform and its `Recorded` rows. Those are a copy, so it may decline at any point.
    """

    def register(function: Function) -> Function:
        INVERSES.update({vars(kind)["inverse"]: function for kind in kinds if "inverse" in vars(kind)})
        return function

    return register


def declines(reason: str, test: Callable[[Any], object], of: str = "") -> Callable[[Function], Function]:
    """Have a lowering decline for `reason` where its transform's arguments pass `test`, whatever the samples are.

    `of` names the attribute under which a dictionary transform holds the array transform that `test` is to take.
    """

    def check(transform: Any) -> None:
        if test(getattr(transform, of, transform)):
            raise Decline(reason)

    def declare(function: Any) -> Any:
        @wraps(function)
        def checked(transform: Any, call: Any) -> None:
            check(transform)
            function(transform, call)

        return foresees(check)(checked)

    return declare


def foresees(*checks: Callable[[Any], object]) -> Callable[[Function], Function]:
    """Declare what a lowering declines as it reads its arguments: each of `checks` does the same without samples."""

    def declare(function: Function) -> Function:
        vars(function)["checks"] = (*checks, *vars(function).get("checks", ()))
        return function

    return declare


def refusal(transform: Any) -> str | None:
    """Why `transform` is expected to fall back, as far as its class and its arguments tell."""
    function = find(transform)
    try:
        for check in getattr(function, "checks", ()):
            check(transform)
    except Decline as declined:
        return str(declined)
    return function if isinstance(function, str) else None


def find(transform: Any) -> Callable[..., None] | str:
    """The function that lowers `transform`, or the reason why there is none."""
    lowering = LOWERINGS.get(type(transform))
    if lowering is None:
        parent = next((kind for kind in type(transform).__mro__ if kind in LOWERINGS), None)
        return f"it is a subclass of {parent.__name__}, and may behave otherwise" if parent else "it has no fused form"
    if config.USE_META_DICT:
        return "MONAI's USE_META_DICT is set"
    if replaced := _methods(kind_of(transform)).intersection(getattr(transform, "__dict__", ())):
        return f"its method `{min(replaced)}` was replaced"
    for path in lowering.needs:
        try:
            _getter(path)(transform)
        except AttributeError:
            return f"it has no attribute `{path}` in this version of MONAI"
    try:
        if lowering.requires:
            lowering.requires(transform)
    except Decline as declined:
        return str(declined)
    return lowering.function


@cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None))) - set(ID_METHODS)


def find_inverse(transform: Any) -> Callable[..., None]:
    """The function that lowers the inverse of `transform`. Declines if there is none."""
    function = INVERSES.get(getattr(type(transform), "inverse", None))
    if function is None or not kind_of(transform).__module__.startswith("monai."):
        raise Decline("it has no fused form")
    return function


def is_transform(item: Any) -> bool:
    """Whether `item` is of one of MONAI's kinds of transform, or has a lowering."""
    return type(item) in LOWERINGS or (issubclass(type(item), Transform | Randomizable) and callable(item))


def kind_of(transform: Any) -> type:
    """The class that `transform` behaves as."""
    kind = type(transform)
    return PARENTS.get(kind, kind)


def has_users_lowering(transform: Any) -> bool:
    return type(transform) in LOWERINGS and LOWERINGS[type(transform)].is_users


def draws_dense_field(transform: Any) -> bool:
    """Whether the fused form of `transform` equals MONAI's in distribution only."""
    return type(transform) in LOWERINGS and LOWERINGS[type(transform)].dense
