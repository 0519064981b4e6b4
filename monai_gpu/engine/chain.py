"""What is worked out about a chain once, and not for each batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import monai.transforms as mt
from monai import config

from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.order import Order
from monai_gpu.engine.steps import CONTAINERS, Step, bind, is_plain, walk
from monai_gpu.tracing.history import Record


class Chain:
    """A `Compose` with its steps bound to their lowerings. Their arguments and generators are read for each batch.

    Attributes:
        mixes: whether a step needs the whole batch.
        is_random: whether a step draws.
        keys: all that its steps name.
        headers: for `Context`.
        reported: what was warned of.
    """

    def __init__(self, compose: mt.Compose) -> None:
        check_limits(compose)
        root = bind(compose)
        self.compose, self.mixes, self._members = compose, root.mixes, members(compose)
        self.steps: Sequence[Step] = (root.children or ()) if is_plain(compose) else [root]
        transforms = [step.transform for _, step in walk(self.steps)]
        self.is_random = any(isinstance(one, mt.Randomizable) and not is_plain(one) for one in transforms)
        self.order = Order(self.steps)
        self.headers: dict[int, tuple[Any, Record]] = {}
        self.reported: set[str] = set()

    @property
    def keys(self) -> set[Any]:
        return {key for _, step in walk(self.steps) for key in getattr(step.transform, "keys", ())}

    def is_current(self) -> bool:
        """Whether the `Compose` still holds the steps that were bound."""
        return self._members == members(self.compose)


def members(container: Any) -> list[Any]:
    """The identities of a container's steps. The bound steps keep those alive."""
    return [
        config.USE_META_DICT,
        *[(id(one), members(one)) if type(one) in CONTAINERS else id(one) for one in container.transforms],
    ]
