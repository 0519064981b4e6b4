"""What has changed in the user's own objects since the loader first saw them: an epoch, a shuffled list, a counter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.marks import FEW, Followed, assign, is_random_state
from monai_gpu.data.datasets.members import datasets_in
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.sampling import samplers_of
from monai_gpu.utils.generators import is_generator
from monai_gpu.utils.objects import by_name

_MANY = 1 << 24  # numbers in one attribute of a sampler, which has some for each item
_ORDER = ("epoch", "seed")  # with generators, they fix an epoch's order, whether or not they have changed
_SHARDS = ("num_replicas", "num_processes")

Stored = dict[str, dict[str, tuple[Any, int]]]
"""By object and attribute: its value, and a checksum of the one that it had at first."""


class Changes:
    """Follows a loader's and its datasets' generators, its samplers or iterable datasets, and steps that keep state."""

    def __init__(self) -> None:
        self._order: dict[str, Followed] = {}
        self._steps: dict[str, Followed] = {}

    def follow(self, loader: Any, plan: Plan) -> None:
        """Take up the objects that the loader has now. Those that it had before keep their first values."""
        known = {id(one.target): one for one in [*self._order.values(), *self._steps.values()]}

        def followed(objects: Iterable[Any], limit: int) -> dict[str, Followed]:
            return {name: known.get(id(one)) or Followed(one, limit) for name, one in by_name(objects).items()}

        iterable = isinstance(loader.dataset, IterableDataset)
        datasets = datasets_in(loader.dataset)
        order = datasets if iterable else samplers_of(loader)
        held = [] if iterable else [one for dataset in datasets for key, one in vars(dataset).items() if key != "R"]
        order += filter(is_generator, [loader.generator, *held])
        steps = [one for one in plan.stateful.keepers.values() if callable(one)]
        self._order, self._steps = followed(order, 0 if iterable else _MANY), followed(steps, FEW)

    def store(self, within_epoch: bool) -> Stored:
        always = _ORDER if within_epoch else _ORDER[:1]
        parts = [(self._order, always), (self._steps, ())]
        return {
            name: {key: (value, one.checksum(key)) for key, value in changed.items()}
            for followed, keys in parts
            for name, one in followed.items()
            if (changed := one.changed(keys))
        }

    def go_back(self, stored: Stored, own_rank: bool, steps: bool = True) -> None:
        """To the start of a stored epoch. Another rank's gives what began alike on both, and what ranks must share."""
        sharded = any(hasattr(one.target, key) for one in self._order.values() for key in _SHARDS)
        for name, one in (self._order | self._steps if steps else self._order).items():
            values = stored.get(name, {})
            if own_rank:
                one.go_back({key: value for key, (value, _) in values.items()})
            else:
                assign(one.target, _fitting(one, values, sharded))

    def go_on(self, stored: Stored, own_rank: bool, order: bool = True) -> None:
        """From the end of a stored epoch, perhaps of another loader. An object that was built otherwise stays so."""
        sharded = any(hasattr(one.target, key) for one in self._order.values() for key in _SHARDS)
        for name, one in (self._order | self._steps if order else self._steps).items():
            values = _fitting(one, stored.get(name, {}), own_rank or sharded)
            if _is_later(getattr(one.target, "epoch", None), values.get("epoch")):
                del values["epoch"]
            assign(one.target, values)

    def have_moved_on(self, stored: Stored) -> bool:
        """Whether `set_epoch` has named a later epoch than the stored one."""
        return any(
            _is_later(getattr(one.target, "epoch", None), stored.get(name, {}).get("epoch", [None])[0])
            for name, one in self._order.items()
        )


def _fitting(followed: Followed, values: Mapping[str, tuple[Any, int]], any_order: bool) -> dict[str, Any]:
    """Those of the stored `values` that began as ours did. With `any_order`, also all that fix an epoch's order."""
    return {
        key: value
        for key, (value, checksum) in values.items()
        if checksum == followed.checksum(key) or (any_order and (key in _ORDER or is_random_state(value)))
    }


def _is_later(epoch: Any, other: Any) -> bool:
    return type(epoch) is int is type(other) and epoch > other
