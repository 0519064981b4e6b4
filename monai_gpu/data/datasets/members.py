"""How MONAI's and torch's datasets are built: which ones hold the items, and which chain each runs last."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import monai.data as md
import torch
from monai.transforms import Compose, RandomizableTrait, Transform
from monai.utils import get_seed
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from monai_gpu.batch.steps import is_plain

RECORDS = 1000  # a longer list or dict is data, and is not searched for transforms
CUT_ATTRIBUTE = "_monai_gpu_chain"  # in the copy of any other dataset, it names the chain that ends its items
RESEEDS_ATTRIBUTE = "_monai_gpu_reseeds"  # likewise, it holds `Ending.reseeds`
ANNOTATIONS = ("labels", "seg_files", "targets")  # lists that go with a dataset's files, entry for entry


def members(dataset: Any) -> Iterator[Any]:
    """The datasets that hold the items of ``dataset``, in order."""
    if selects(dataset):
        yield from members(dataset.dataset)
    elif joins(dataset):
        for member in dataset.datasets:
            yield from members(member)
    else:
        yield dataset


def datasets_in(dataset: Any) -> list[Any]:
    """``dataset`` and all those that it reads from, however deep."""
    found: dict[int, Any] = {}
    todo = [dataset]
    while todo:
        if id(one := todo.pop()) not in found and hasattr(one, "__dict__"):
            found[id(one)] = one
            for value in vars(one).values():
                inner = value if type(value) in (list, tuple) and value and _is_dataset(value[0]) else [value]
                todo += filter(_is_dataset, inner)
    return list(found.values())


def _is_dataset(value: Any) -> bool:
    return isinstance(value, torch.utils.data.Dataset)


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The member that holds item ``index``, and the item's index there."""
    return locate_all(dataset, [index])[0]


def locate_all(dataset: Any, indices: Sequence[Any]) -> list[tuple[Any, Any]]:
    """`locate` for each of ``indices``."""
    if selects(dataset):
        return locate_all(dataset.dataset, [dataset.indices[index] for index in indices])
    if not joins(dataset):
        return [(dataset, index) for index in indices]
    whole, ends = range(len(dataset)), dataset.cumulative_sizes
    indices = [whole[operator.index(index)] for index in indices]
    owners, starts = [bisect.bisect_right(ends, index) for index in indices], [0, *ends]
    inner: dict[int, list[int]] = {}
    for index, k in zip(indices, owners, strict=True):
        inner.setdefault(k, []).append(index - starts[k])
    places = {k: iter(locate_all(dataset.datasets[k], own)) for k, own in inner.items()}
    return [next(places[k]) for k in owners]


def head_of(member: Any) -> Compose | None:
    """The chain that a member runs as the last thing it does to an item, if it is known to have one."""
    name = chain_attribute(member) or getattr(member, "__dict__", {}).get(CUT_ATTRIBUTE)
    return getattr(member, name) if name else None


def tail_number(member: Any) -> int | None:
    """Which of the split's cuts finishes the items of one of its members, if any."""
    return getattr(head_of(member), "tail_number", None)


def item_seed(member: Any) -> int | None:
    """The seed for the tail of the item just read, for the datasets that reseed their chains per item."""
    if RESEEDS_ATTRIBUTE in getattr(member, "__dict__", ()):
        return None if (seed := get_seed()) is None else int(seed)
    return member._seed if isinstance(member, md.ImageDataset | md.ArrayDataset) else None


def skip_item(member: Any) -> int | None:
    """Make the draws that reading an item would, and return its `item_seed`."""
    if md.ImageDataset not in type(member).__mro__:  # `isinstance` is slow for an abstract class
        return None
    member.randomize()
    return item_seed(member)


def record_of(member: Any, index: Any) -> Any:
    """What item ``index`` is made from (usually file names), if that can be looked up without loading anything."""
    if isinstance(member, md.SmartCacheDataset):
        index = (member._start_pos + index) % len(member.data)
    records = _listed(member)
    return records[index] if records else None


def records_of(member: Any) -> list[tuple[Any, ...]]:
    """For each item in turn, the objects that it is made from as of now. Empty if they cannot be looked up."""
    if runs(member, md.Dataset, "__getitem__") and isinstance(member.data, md.Dataset):
        return records_of(member.data)
    listed = member if type(member) in (list, tuple) else _listed(member)
    records = [(*record, *record.values()) if type(record) is dict else (record,) for record in listed]
    for column in map(getattr(member, "__dict__", {}).get, ANNOTATIONS):
        if isinstance(column, list) and len(column) == len(records):
            records = [(*record, value) for record, value in zip(records, column, strict=True)]
    start = member._start_pos if isinstance(member, md.SmartCacheDataset) else 0
    return records[start:] + records[:start]


def _listed(member: Any) -> Any:
    found = (getattr(member, name, None) for name in ("image_files", "data"))
    return next((records for records in found if type(records) in (list, tuple)), ())


def cached_steps(member: Any) -> int:
    """How many of the leading steps of its chain a member keeps the result of."""
    if isinstance(member, md.GridPatchDataset):
        return member.first_random or 0 if member.cache else 0
    if (head := head_of(member)) is None or not isinstance(member, md.CacheDataset | md.PersistentDataset):
        return 0
    if isinstance(member, md.CacheNTransDataset):
        return member.cache_n_trans
    first = head.get_index_of_first(lambda t: isinstance(t, RandomizableTrait) or not isinstance(t, Transform))
    return len(head.transforms) if first is None else first


def is_resident(member: Any) -> bool:
    """Whether reading an item is a mere look-up in memory, which a worker could only add a copy to."""
    return holds_in_memory(member) and cached_steps(member) == len(head_of(member).transforms)  # type: ignore[union-attr]


def holds_in_memory(member: Any) -> bool:
    """Whether a member has all its items at hand, as they are after its cached steps."""
    if not runs(member, md.Dataset, "__getitem__") or head_of(member) is None:
        return False
    if not isinstance(member, md.CacheDataset):
        return type(member.data) in (list, tuple) and runs(member, md.Dataset, "_transform")
    return not member.runtime_cache and member.cache_num >= len(member)


def items_in_memory(member: Any) -> Sequence[Any] | None:
    """The list from which a member returns its items as they are, if it has one."""
    if not is_resident(member) or getattr(member, "hash_as_key", False):
        return None
    return member._cache if isinstance(member, md.CacheDataset) else member.data


def runs(dataset: Any, cls: type, method: str) -> bool:
    return isinstance(dataset, cls) and getattr(type(dataset), method) is getattr(cls, method)


def selects(dataset: Any) -> bool:
    return runs(dataset, Subset, "__getitem__") and runs(dataset, Subset, "__getitems__")


def joins(dataset: Any) -> bool:
    stock = runs(dataset, ConcatDataset, "__getitem__") or runs(dataset, ChainDataset, "__iter__")
    return stock and not hasattr(dataset, "__getitems__")


def chain_attribute(dataset: Any) -> str | None:
    """Name the attribute whose ``Compose`` has the last word on each item. An override may do more, and is left be."""
    if hasattr(dataset, "__getitems__"):
        return None
    name = "patch_transform" if runs(dataset, md.PatchDataset, "__iter__") else "transform"
    if runs(dataset, md.Dataset, "__getitem__"):
        known = any(runs(dataset, cls, "_transform") for cls in (md.Dataset, md.CacheDataset)) or (
            runs(dataset, md.PersistentDataset, "_transform")
            and any(runs(dataset, cls, "_post_transform") for cls in (md.PersistentDataset, md.CacheNTransDataset))
        )
    elif runs(dataset, md.ImageDataset, "__getitem__"):
        known = dataset.seg_files is None and dataset.image_only
    else:
        streams = (md.IterableDataset, md.ShuffleBuffer, md.CSVIterableDataset, md.PatchDataset)
        known = any(runs(dataset, cls, "__iter__") for cls in streams)
    return name if known and is_plain(getattr(dataset, name, None)) else None
