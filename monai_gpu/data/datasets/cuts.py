"""Where the chains of one dataset are cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import monai.data as md
from monai.transforms import Compose

from monai_gpu.data.datasets.cache_reads import copy_windows
from monai_gpu.data.datasets.endings import Ending, Unfinished, can_finish_a_part, ending_of
from monai_gpu.data.datasets.members import chain_attribute
from monai_gpu.data.datasets.seeding import Place, transforms_in
from monai_gpu.transforms.device import Boundary
from monai_gpu.transforms.valid_crop import viewing_last
from monai_gpu.utils.errors import name_step

Placing = Callable[[Any, Compose, bool], tuple[int, str] | None]
"""Given a dataset, a chain without a boundary and whether that makes a part of an item: where to cut it, and why."""


@dataclass(frozen=True)
class Cut:
    """A chain of the user's whose steps from ``start`` on are left to the loader.

    Attributes:
        reason: why there, if the loader chose.
        is_part: whether its result is only a part of an item.
        copies: whether the dataset may reuse the arrays that it gives the chain.
        reseeds: whether an item's seed is for the flattened chain.
        adds_class: whether the dataset returns the chain's result with a class, which is no input of the chain.
    """

    chain: Compose
    start: int
    place: Place = field(default_factory=Place)
    reason: str | None = None
    is_part: bool = False
    copies: bool = False
    reseeds: bool = False
    adds_class: bool = False

    def head(self, steps: Sequence[Any], number: int) -> tuple[Any, ...]:
        """What the dataset runs of a clone's `steps`, if this is the cut with that `number`."""
        has_tail = self.start < len(self.chain.transforms)
        copies = self.copies and has_tail  # a step more would make a list of a tuple
        ending = [copy_windows] * copies + [partial(Unfinished, tail=number)] * self.is_part
        return (*(viewing_last(steps[: self.start]) if has_tail else steps), *ending)


def cuts_of(dataset: Any, placing: Placing | None, any_dataset: bool) -> tuple[Ending, list[Cut]]:
    """How `dataset` ends its items, and its cuts. Without `any_dataset`, only MONAI's dictionary datasets have one."""
    if name := chain_attribute(dataset):
        ending = Ending((getattr(dataset, name),), name)
    else:
        ending = ending_of(dataset) if any_dataset else Ending()
    cuts, is_part = [], ending.whole is None
    adds_class = not is_part and isinstance(dataset, md.ImageDataset) and dataset.labels is not None
    cut = partial(Cut, is_part=is_part, copies=ending.copies, reseeds=ending.reseeds, adds_class=adds_class)
    for chain in ending.chains:
        start = next((index for index, step in enumerate(chain.transforms) if isinstance(step, Boundary)), None)
        if start is not None:
            _check_cache_ends_in_head(dataset, start)
            if odd := [step for step in chain.transforms[start:] if is_part and not can_finish_a_part(step)]:
                return Ending(unsure=f"{name_step(odd[0])} could put the parts of an item out of line"), []
            cuts.append(cut(chain, start))
        elif placing and not _holds_boundary(chain) and (placed := placing(dataset, chain, is_part)):
            cuts.append(cut(chain, placed[0], reason=placed[1]))
    return ending, cuts


def _holds_boundary(chain: Compose) -> bool:
    return any(isinstance(step, Boundary) for step in transforms_in([chain]))


def _check_cache_ends_in_head(dataset: Any, start: int) -> None:
    if isinstance(dataset, md.CacheNTransDataset) and dataset.cache_n_trans > start:
        raise ValueError(
            f"cache_n_trans={dataset.cache_n_trans} caches the copy to the device, which is step {start + 1}. "
            f"Use cache_n_trans={start} or less, or move the copy further down the chain."
        )
