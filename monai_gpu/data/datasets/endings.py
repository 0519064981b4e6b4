"""Which chains have the last word on a dataset's items, beyond the one of MONAI's dictionary datasets.

An `(image, mask)` tuple has a chain for each part. Their heads wrap their results, so that each tail finds its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import monai.data as md
from torch.utils.data import IterableDataset

from monai_gpu.batch.steps import bind, is_plain, walk
from monai_gpu.data.datasets.hand_written import returned_chains
from monai_gpu.data.datasets.members import runs
from monai_gpu.data.datasets.seeding import draws, transforms_in
from monai_gpu.tracing.patches import makes_patches
from monai_gpu.tracing.registry import draws_dense_field


@dataclass
class Unfinished:
    """A part of an item that has yet to go through the tail with this number."""

    sample: Any
    tail: int


class Ending(NamedTuple):
    """How a dataset ends its items.

    Attributes:
        chains: those whose results it returns as they are.
        whole: the attribute with the one whose result is the whole item, if there is such a one.
        copies: whether the dataset may reuse the arrays that it gives them.
        way: the objects between the dataset and the chains.
        unsure: why there are no chains.
        reseeds: whether it gives its chains the seed of `set_determinism` for each item.
    """

    chains: tuple[Any, ...] = ()
    whole: str | None = None
    copies: bool = False
    way: tuple[Any, ...] = ()
    unsure: str = ""
    reseeds: bool = False


def ending_of(dataset: Any) -> Ending:
    ending = _stock_ending(dataset) or _hand_written_ending(dataset)
    random = [step for chain in ending.chains for step in transforms_in([chain]) if draws(step)]
    if len(set(map(id, random))) < len(random):
        return Ending(unsure="its chains share a random step")
    return ending._replace(chains=tuple(filter(is_plain, ending.chains)))


def can_finish_a_part(step: Any) -> bool:
    """Whether `step` may be in the tail of one part of an item. The parts must stay one each, and in line."""
    for _, one in walk([bind(step)]):
        if one.children is None:
            inner = transforms_in([one.transform])
            deforms = draws_dense_field(one.transform) and ".intensity." not in type(one.transform).__module__
            unseeded = not draws(one.transform) and any(map(draws, inner))
            if one.mixes or deforms or unseeded or makes_patches(one.transform):
                return False
    return True


def _stock_ending(dataset: Any) -> Ending | None:
    if runs(dataset, md.ArrayDataset, "__getitem__"):
        inner = dataset.dataset
        parts = inner.data if type(inner) is md.ZipDataset and not inner.transform.transforms else [inner]
        if all(type(part) is md.Dataset and part.transform.map_items for part in parts):
            return Ending(tuple(part.transform for part in parts), way=(inner, parts, *parts))
        return Ending(unsure="it holds other datasets than those that it made")
    if runs(dataset, md.ImageDataset, "__getitem__"):
        if dataset.transform_with_metadata:
            return Ending(unsure="its chains are given the metadata too")
        return Ending((dataset.transform, dataset.seg_transform if dataset.seg_files is not None else None))
    if all(runs(dataset, md.GridPatchDataset, name) for name in ("__iter__", "_generate_patches")):
        return Ending((dataset.patch_transform,), None if dataset.with_coordinates else "patch_transform")
    if runs(dataset, md.ZipDataset, "_transform"):
        return Ending(unsure="its datasets stay in line only if all their draws are made in one place")
    return None


def _hand_written_ending(dataset: Any) -> Ending:
    if isinstance(dataset, IterableDataset | md.CacheDataset | md.PersistentDataset) or hasattr(
        dataset, "__getitems__"
    ):
        return Ending(unsure="it reads its items in a way of its own")
    if isinstance(found := returned_chains(dataset), str):
        return Ending(unsure=found)
    attributes, names = vars(dataset), found.names
    own = {id(step) for step in transforms_in(attributes[name] for name in names)}
    if any(id(step) in own for step in transforms_in(value for name, value in attributes.items() if name not in names)):
        return Ending(unsure="it holds a step of its chain under another name too")
    if len(tested := {name in found.tested for name in names if draws(attributes[name])}) > 1:
        return Ending(unsure="its `if` makes MONAI reseed only some of its chains for each item; write `is not None`")
    chains = tuple(attributes[name] for name in names)
    return Ending(chains, names[0] if found.is_whole else None, copies=True, reseeds=any(tested))
