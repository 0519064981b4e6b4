"""One epoch's private copy of a dataset, with its chain cut at the boundary.

This is the only module that knows how MONAI's and torch's datasets are built.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import operator
import types
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import monai.data as md
import numpy as np
import torch
from monai.transforms import Compose, Randomizable, RandomizableTrait, Transform
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from monai_gpu.batch.steps import is_plain
from monai_gpu.data.datasets.cache_reads import copy_after_crop
from monai_gpu.data.datasets.marks import Assignments
from monai_gpu.data.datasets.seeding import Place, Seeder, draws
from monai_gpu.tracing.clone import Cloner
from monai_gpu.transforms.device import Boundary
from monai_gpu.transforms.valid_crop import viewing_last

_OPAQUE = (torch.Tensor, np.ndarray, type, types.ModuleType, types.FunctionType, types.MethodType)
_ORIGINALS = 1 << 30  # a salt that no tail has
_RECORDS = 1000  # a longer list or dict is data, and is not searched for transforms
_ANNOTATIONS = ("labels", "seg_files", "targets")  # lists that go with a dataset's files, entry for entry


@dataclass(frozen=True)
class Cut:
    """A chain of the user's whose steps from ``start`` on are left to the loader."""

    chain: Compose
    start: int
    place: Place


class SplitDataset:
    """A dataset that shares the user's data and caches, but has its own transforms, without their tails.

    Only objects that lead to a transform are copied, and only shallowly.

    Attributes:
        dataset: the copy to read from.
        cuts: the tails that were cut off; :func:`tail_number` says which one a dataset lacks.
        chains: the user's outermost random chains, with their places.
        steps: all the user's transforms that were cloned.
        assignments: what the clones assign to themselves.
    """

    def __init__(self, dataset: Any) -> None:
        builder = _Builder()
        self.dataset = builder.copy(dataset, Place(), reachable=True)[0]
        self.cuts, self.chains, self._copies = builder.cuts, builder.chains, builder.copies
        self.steps = [original for original, _ in builder.clone.pairs]
        self.assignments = Assignments(builder.clone.pairs)
        offsets = [place.offset for _, place in self.chains if place.offset is not None] or [0]
        self._stride = max(offsets) - min(offsets) + 1
        self.seeder = Seeder([(twin, place) for _, twin, place in builder.targets], self._stride)
        self._seeded = [(original, place) for original, _, place in builder.targets]
        # A tail may not pickle, and a smart cache's lock does not.
        datasets = [(item, Place()) for item, _, _ in self._copies if hasattr(type(item), "set_random_state")]
        if any(isinstance(item, md.SmartCacheDataset) for item, _ in datasets):
            datasets = []
        originals = [] if self.cuts else self.chains + datasets
        self._originals = [(item, replace(place, offset=None)) for item, place in originals]

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("dataset", "seeder", "assignments", "_originals")}  # no tails

    def seed_in_place(self, seed: int, worker: int) -> None:
        """Give the user's own objects the seeds of their copies. Only for a stock loader's worker, which runs those."""
        Seeder(self._seeded, self._stride).seed(seed, worker)

    def seed_originals(self, seed: int, worker: int) -> None:
        """Seed the user's own objects, which a closure may still use. Only for a process that has copies of them."""
        Seeder(self._originals, salt=_ORIGINALS).seed(seed, worker)

    def of_member(self, member: Any) -> SplitDataset:
        """This copy, narrowed to one of its members."""
        narrowed = copy.copy(self)
        narrowed.dataset = member
        return narrowed

    def write_back(self) -> None:
        """Hand the user's datasets what their copies assigned to themselves: an epoch counter, an opened file."""
        for original, twin, before in self._copies:
            for name, value in list(vars(twin).items()):
                old = before.get(name, before)
                if name != "R" and value is not old and vars(original).get(name, before) is old:
                    vars(original)[name] = value


def members(dataset: Any) -> Iterator[Any]:
    """The datasets that hold the items of ``dataset``, in order."""
    if _selects(dataset):
        yield from members(dataset.dataset)
    elif _joins(dataset):
        for member in dataset.datasets:
            yield from members(member)
    else:
        yield dataset


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The member that holds item ``index``, and the item's index there."""
    return locate_all(dataset, [index])[0]


def locate_all(dataset: Any, indices: Sequence[Any]) -> list[tuple[Any, Any]]:
    """`locate` for each of ``indices``."""
    if _selects(dataset):
        return locate_all(dataset.dataset, [dataset.indices[index] for index in indices])
    if not _joins(dataset):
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
    name = _chain_attribute(member)
    return getattr(member, name) if name else None


def tail_number(member: Any) -> int | None:
    """Which of the split's cuts finishes the items of one of its members, if any."""
    return getattr(head_of(member), "tail_number", None)


def item_seed(member: Any) -> int | None:
    """The seed for the tail of the item just read, for the one dataset that reseeds its chain per item."""
    return member._seed if isinstance(member, md.ImageDataset) else None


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
    if _runs(member, md.Dataset, "__getitem__") and isinstance(member.data, md.Dataset):
        return records_of(member.data)
    listed = member if type(member) in (list, tuple) else _listed(member)
    records = [(*record, *record.values()) if type(record) is dict else (record,) for record in listed]
    for column in map(getattr(member, "__dict__", {}).get, _ANNOTATIONS):
        if isinstance(column, list) and len(column) == len(records):
            records = [(*record, value) for record, value in zip(records, column, strict=True)]
    start = member._start_pos if isinstance(member, md.SmartCacheDataset) else 0
    return records[start:] + records[:start]


def _listed(member: Any) -> Any:
    found = (getattr(member, name, None) for name in ("image_files", "data"))
    return next((records for records in found if type(records) in (list, tuple)), ())


def cached_steps(member: Any) -> int:
    """How many of the leading steps of its chain a member keeps the result of."""
    if (head := head_of(member)) is None or not isinstance(member, md.CacheDataset | md.PersistentDataset):
        return 0
    if isinstance(member, md.CacheNTransDataset):
        return member.cache_n_trans
    first = head.get_index_of_first(lambda t: isinstance(t, RandomizableTrait) or not isinstance(t, Transform))
    return len(head.transforms) if first is None else first


def is_resident(member: Any) -> bool:
    """Whether reading an item is a mere look-up in memory, which a worker could only add a copy to."""
    if not _runs(member, md.Dataset, "__getitem__") or (head := head_of(member)) is None:
        return False
    if not isinstance(member, md.CacheDataset):
        return not head.transforms and type(member.data) in (list, tuple) and _runs(member, md.Dataset, "_transform")
    return cached_steps(member) == len(head.transforms) and not member.runtime_cache and member.cache_num >= len(member)


def items_in_memory(member: Any) -> Sequence[Any] | None:
    """The list from which a member returns its items as they are, if it has one."""
    if not is_resident(member) or getattr(member, "hash_as_key", False):
        return None
    return member._cache if isinstance(member, md.CacheDataset) else member.data


class Snapshot:
    """Tells whether a dataset's items or chain were swapped, which workers that hold an older copy would miss.

    Args:
        indices: also tell whether a `Subset` selects other items.
        records: also tell whether an entry of a dataset's list was replaced or edited.
        settings: whatever else must stay equal.
    """

    def __init__(self, dataset: Any, indices: bool = False, records: bool = False, settings: Any = None) -> None:
        self._indices, self._records = indices, records
        self._objects: list[Any] = []
        self._values: list[Any] = [settings]
        self._note(dataset, set())

    def _note(self, dataset: Any, seen: set[int]) -> None:
        if self._indices:
            self._values += _selections(dataset)
        for member in members(dataset):
            if id(member) in seen:
                continue
            seen.add(id(member))
            state = getattr(member, "__dict__", {})
            self._objects += [member, *map(state.get, ("data", "_cache", "transform", "image_files", *_ANNOTATIONS))]
            self._objects += getattr(state.get("transform"), "transforms", ())
            if isinstance(member, md.SmartCacheDataset):  # `shutdown` rewinds its position, but not its cache
                self._objects += member._cache[:1]
            if self._records:
                self._objects += itertools.chain.from_iterable(records_of(member))
            data = state.get("data")
            self._values += [state.get("_start_pos"), len(data) if type(data) is list else None]
            for value in state.values():
                for inner in value if type(value) in (list, tuple) and len(value) <= _RECORDS else [value]:
                    if isinstance(inner, torch.utils.data.Dataset):
                        self._objects.append(inner)
                        self._values += _selections(inner)
                        self._note(inner, seen)

    def matches(self, other: Snapshot) -> bool:
        alike = self._values == other._values and len(self._objects) == len(other._objects)
        return alike and all(map(operator.is_, self._objects, other._objects))


def _selections(dataset: Any) -> list[list[Any]]:
    """The indices of each `Subset` on the way to the members."""
    if isinstance(dataset, Subset):
        indices: Any = dataset.indices
        return [indices.tolist() if hasattr(indices, "tolist") else list(indices), *_selections(dataset.dataset)]
    return [found for member in dataset.datasets for found in _selections(member)] if _joins(dataset) else []


def _runs(dataset: Any, cls: type, method: str) -> bool:
    return isinstance(dataset, cls) and getattr(type(dataset), method) is getattr(cls, method)


def _selects(dataset: Any) -> bool:
    return _runs(dataset, Subset, "__getitem__") and _runs(dataset, Subset, "__getitems__")


def _joins(dataset: Any) -> bool:
    stock = _runs(dataset, ConcatDataset, "__getitem__") or _runs(dataset, ChainDataset, "__iter__")
    return stock and not hasattr(dataset, "__getitems__")


def _chain_attribute(dataset: Any) -> str | None:
    """Name the attribute whose ``Compose`` has the last word on each item. An override may do more, and is left be."""
    if hasattr(dataset, "__getitems__"):
        return None
    name = "patch_transform" if _runs(dataset, md.PatchDataset, "__iter__") else "transform"
    if _runs(dataset, md.Dataset, "__getitem__"):
        known = any(_runs(dataset, cls, "_transform") for cls in (md.Dataset, md.CacheDataset)) or (
            _runs(dataset, md.PersistentDataset, "_transform")
            and any(_runs(dataset, cls, "_post_transform") for cls in (md.PersistentDataset, md.CacheNTransDataset))
        )
    elif _runs(dataset, md.ImageDataset, "__getitem__"):
        known = dataset.seg_files is None and dataset.image_only
    else:
        streams = (md.IterableDataset, md.ShuffleBuffer, md.CSVIterableDataset, md.PatchDataset)
        known = any(_runs(dataset, cls, "__iter__") for cls in streams)
    return name if known and is_plain(getattr(dataset, name, None)) else None


class _Builder:
    """Walks a dataset in the order of MONAI's ``set_rnd``, copying what leads to a transform.

    Every method returns the copy (or the object itself) and the place of whatever comes next. ``reachable`` says
    that the object's items get to the loader untouched, so that its tail may be run later.
    """

    def __init__(self) -> None:
        self.cuts: list[Cut] = []
        self.chains: list[tuple[Any, Place]] = []
        self.targets: list[tuple[Any, Any, Place]] = []
        self.clone = Cloner()
        self.copies: list[tuple[Any, Any, dict[str, Any]]] = []
        self._seen: dict[tuple[int, bool], Any] = {}

    def copy(self, item: Any, place: Place, reachable: bool = False) -> tuple[Any, Place]:
        if type(item) not in (list, tuple, dict) and (isinstance(item, _OPAQUE) or not hasattr(item, "__dict__")):
            return item, place
        if type(item) in (list, tuple, dict) and len(item) > _RECORDS:
            return item, place
        key = id(item), reachable
        if key in self._seen:
            return self._seen[key], place
        self._seen[key] = item  # ends cycles
        if type(item) is dict:
            parts = {name: self.copy(part, replace(place, offset=None))[0] for name, part in item.items()}
            result = (item if all(parts[name] is item[name] for name in item) else parts), place
        elif type(item) in (list, tuple):
            result = self._sequence(item, place, reachable, joined=False)
        elif isinstance(item, Transform | Randomizable) and callable(item):
            result = self._transform(item, place, reachable)
        else:
            result = self._object(item, place, reachable)
        self._seen[key] = result[0]
        return result

    def _sequence(self, items: Any, place: Place, reachable: bool, joined: bool) -> tuple[Any, Place]:
        """All start from one seed, which keeps zipped datasets in step; joined ones must differ, and are told apart."""
        changed, after = {}, place
        for i, item in enumerate(items):
            if type(item) is not dict:  # a record
                start = replace(place, member=(*place.member, len(place.member), i)) if joined and i else place
                twin, end = self.copy(item, start, reachable and joined)
                if twin is not item:
                    changed[i] = twin
                if end != start:
                    after = _next(place)
        return (type(items)(changed.get(i, item) for i, item in enumerate(items)) if changed else items), after

    def _transform(self, transform: Any, given: Place, reachable: bool) -> tuple[Any, Place]:
        twin = self.clone(transform)
        # A step that several members share has one stream for them all, from the seed that MONAI gives it last.
        place = replace(given, member=()) if self.clone.shares else given
        if reachable and (start := _boundary_index(transform)) is not None:
            twin.transforms = viewing_last(twin.transforms[:start])  # `Compose(...)` would reseed the steps
            twin.tail_number = len(self.cuts)
            self.cuts.append(Cut(transform, start, place))
        self.targets.append((transform, twin, place))
        if draws(transform):
            self.chains.append((transform, place))
        return twin, _next(given) if hasattr(transform, "set_random_state") else given

    def _object(self, item: Any, place: Place, reachable: bool) -> tuple[Any, Place]:
        seeds_itself = hasattr(type(item), "set_random_state")
        inner = replace(place, offset=None) if seeds_itself else place
        through = ("dataset" if _selects(item) else _chain_attribute(item)) if reachable else None
        changes = {}
        for name, value in list(vars(item).items()):
            if name == "datasets" and isinstance(item, ConcatDataset | ChainDataset) and type(value) in (list, tuple):
                twin, inner = self._sequence(value, inner, reachable and _joins(item), joined=True)
            else:
                twin, inner = self.copy(value, inner, name == through)
            if twin is not value:
                changes[name] = twin
        if not changes and not seeds_itself:
            return item, place
        if through and isinstance(item, md.CacheNTransDataset):
            _check_cache_ends_in_head(item)
        if isinstance(item, md.SmartCacheDataset):
            changes.update(_update_lock=None, _replace_mgr=None)  # a copy never updates, and these do not pickle
        twin = _shallow_copy(item)
        vars(twin).update(changes)
        vars(twin).update({name: _rebound(value, item, twin) for name, value in vars(twin).items()})
        if through and isinstance(twin, md.CacheDataset) and twin.copy_cache is True:
            cropping = copy_after_crop(twin.transform, cached_steps(twin))
            if cropping is not None:
                twin.transform, twin.copy_cache = cropping, False
        if hasattr(type(item), "__del__"):  # the copy must not close what the original still uses
            weakref.finalize(item, id, twin)
        self.copies.append((item, twin, dict(vars(twin))))
        if not seeds_itself:
            return twin, inner
        self.targets.append((item, twin, place))
        return twin, _next(place)


def _shallow_copy(item: Any) -> Any:
    """``copy.copy`` goes through pickling's hooks, which drop open files, and loops in a forwarding ``__getattr__``."""
    cls: Any = type(item)
    if cls.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in cls.__mro__):
        return copy.copy(item)
    twin = object.__new__(cls)
    vars(twin).update(vars(item))
    return twin


def _rebound(value: Any, original: Any, twin: Any) -> Any:
    """``value``, with ``twin``'s methods in the place of ``original``'s, which would use the original transforms."""
    if isinstance(value, types.MethodType) and value.__self__ is original:
        return types.MethodType(value.__func__, twin)
    return value


def _next(place: Place) -> Place:
    return place if place.offset is None else replace(place, offset=place.offset + 1)


def _boundary_index(chain: Any) -> int | None:
    steps = chain.transforms if is_plain(chain) else ()
    return next((i for i, step in enumerate(steps) if isinstance(step, Boundary)), None)


def _check_cache_ends_in_head(dataset: md.CacheNTransDataset) -> None:
    start = _boundary_index(dataset.transform)
    if start is not None and dataset.cache_n_trans > start:
        raise ValueError(
            f"cache_n_trans={dataset.cache_n_trans} caches the copy to the device, which is step {start + 1}. "
            f"Use cache_n_trans={start} or less, or move the copy further down the chain."
        )
