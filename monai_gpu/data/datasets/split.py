"""One epoch's private copy of a dataset, with its chain cut at the boundary."""

from __future__ import annotations

import copy
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import monai.data as md
import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch.utils.data import ChainDataset, ConcatDataset

from monai_gpu.batch.limits import check_limits
from monai_gpu.batch.single.compose import fusing
from monai_gpu.batch.steps import is_plain
from monai_gpu.data.datasets.cache_reads import copy_after_crop
from monai_gpu.data.datasets.cuts import Cut, Placing, cuts_of
from monai_gpu.data.datasets.endings import Ending
from monai_gpu.data.datasets.marks import Assignments
from monai_gpu.data.datasets.members import (
    CUT_ATTRIBUTE,
    RECORDS,
    RESEEDS_ATTRIBUTE,
    cached_steps,
    joins,
    selects,
)
from monai_gpu.data.datasets.persistent import map_files
from monai_gpu.data.datasets.seeding import Place, Seeder, draws
from monai_gpu.tracing.clone import Cloner

_OPAQUE = (torch.Tensor, np.ndarray, type, types.ModuleType, types.FunctionType, types.MethodType)
_ORIGINALS = 1 << 30  # a salt that no tail has


class SplitDataset:
    """A dataset that shares the user's data and caches, but has its own transforms, without their tails.

    Only objects that lead to a transform are copied, and only shallowly. The other arguments are `cuts_of`'s.

    Attributes:
        dataset: the copy to read from.
        cuts: the tails that were cut off; :func:`tail_number` says which one a dataset lacks.
        chains: the user's outermost random chains, with their places.
        steps: all the user's transforms that were cloned. `pairs` has each with its clone.
        assignments: what the clones assign to themselves.
        endings: by the identity of a member of the copy, its `Ending`, with the copy's chains.
    """

    def __init__(self, dataset: Any, placing: Placing | None = None, any_dataset: bool = False) -> None:
        builder = _Builder(partial(cuts_of, placing=placing, any_dataset=any_dataset))
        self.again = partial(SplitDataset, dataset, placing, any_dataset)
        self.endings = builder.endings
        self.dataset = builder.copy(dataset, Place(), reachable=True)[0]
        self.cuts, self.chains, self._copies = builder.cuts, builder.chains, builder.copies
        self.pairs = builder.clone.pairs
        self.steps = [original for original, _ in self.pairs]
        self.assignments = Assignments(builder.clone.pairs, [twin for _, twin, _ in builder.targets if callable(twin)])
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

    def check_limits(self) -> None:
        """Raise if a step asks for absurdly much, on either side of the boundary."""
        for original, _ in self._seeded:
            if callable(original):
                check_limits(original)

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


class _Builder:
    """Walks a dataset in the order of MONAI's ``set_rnd``, copying what leads to a transform.

    Every method returns the copy (or the object itself) and the place of whatever comes next. ``reachable`` says
    that the object's items get to the loader untouched, so that its tail may be run later.
    """

    def __init__(self, cuts_of: Callable[[Any], tuple[Ending, list[Cut]]]) -> None:
        self.endings: dict[int, Ending] = {}
        self._cuts_of = cuts_of
        self._wanted: dict[int, Cut | None] = {}  # for the chains of the member at hand, and what lies on the way
        self.cuts: list[Cut] = []
        self.chains: list[tuple[Any, Place]] = []
        self.targets: list[tuple[Any, Any, Place]] = []
        self.clone = Cloner()
        self.copies: list[tuple[Any, Any, dict[str, Any]]] = []
        self._seen: dict[tuple[int, bool, Cut | None], Any] = {}

    def copy(self, item: Any, place: Place, reachable: bool = False) -> tuple[Any, Place]:
        if type(item) not in (list, tuple, dict) and (isinstance(item, _OPAQUE) or not hasattr(item, "__dict__")):
            return item, place
        if type(item) in (list, tuple, dict) and len(item) > RECORDS:
            return item, place
        key = id(item), reachable, self._wanted.get(id(item)) if reachable else None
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
                twin, end = self.copy(item, start, reachable and (joined or id(item) in self._wanted))
                if twin is not item:
                    changed[i] = twin
                if end != start:
                    after = _next(place)
        return (type(items)(changed.get(i, item) for i, item in enumerate(items)) if changed else items), after

    def _transform(self, transform: Any, given: Place, reachable: bool) -> tuple[Any, Place]:
        twin: Any = self.clone(fusing(transform) if is_plain(transform) else transform)
        # A step that several members share has one stream for them all, from the seed that MONAI gives it last.
        place = replace(given, member=()) if self.clone.shares else given
        if reachable and (cut := self._wanted.get(id(transform))) is not None:
            twin.transforms = cut.head(twin.transforms, len(self.cuts))  # `Compose(...)` would reseed the steps
            twin.tail_number = None if cut.is_part else len(self.cuts)
            self.cuts.append(replace(cut, place=place))
        self.targets.append((transform, twin, place))
        if draws(transform):
            self.chains.append((transform, place))
        return twin, _next(given) if hasattr(transform, "set_random_state") else given

    def _object(self, item: Any, place: Place, reachable: bool) -> tuple[Any, Place]:
        if not reachable or id(item) in self._wanted or selects(item) or joins(item):
            return self._attributes(item, place, reachable, "dataset" if selects(item) else None)
        ending, cuts = self._cuts_of(item)
        self._wanted = dict.fromkeys(map(id, (*ending.way, *ending.chains))) | {id(cut.chain): cut for cut in cuts}
        twin, after = self._attributes(item, place, bool(ending.chains), ending.whole, ending.reseeds)
        heads = tuple(self._seen[id(chain), True, self._wanted[id(chain)]] for chain in ending.chains)
        self.endings[id(twin)], self._wanted = ending._replace(chains=heads), {}
        return twin, after

    def _attributes(
        self, item: Any, place: Place, reachable: bool, whole: str | None, reseeds: bool = False
    ) -> tuple[Any, Place]:
        """`whole` names the attribute that gives the object's items, if one alone does."""
        seeds_itself = hasattr(type(item), "set_random_state")
        inner = replace(place, offset=None) if seeds_itself else place
        through = whole if reachable else None
        changes = {}
        for name, value in list(vars(item).items()):
            if name == "datasets" and isinstance(item, ConcatDataset | ChainDataset) and type(value) in (list, tuple):
                twin, inner = self._sequence(value, inner, reachable and joins(item), joined=True)
            else:
                twin, inner = self.copy(
                    value, inner, name == through if whole else reachable and id(value) in self._wanted
                )
            if twin is not value:
                changes[name] = twin
        if not changes and not seeds_itself:
            return item, place
        if through and not selects(item):
            changes[CUT_ATTRIBUTE] = through
        if reseeds:
            changes[RESEEDS_ATTRIBUTE] = True
        if isinstance(item, md.SmartCacheDataset):
            changes.update(_update_lock=None, _replace_mgr=None)  # a copy never updates, and these do not pickle
        twin = shallow_copy(item)
        vars(twin).update(changes)
        vars(twin).update({name: rebound(value, item, twin) for name, value in vars(twin).items()})
        if through and isinstance(twin, md.CacheDataset) and twin.copy_cache is True:
            cropping = copy_after_crop(twin.transform, cached_steps(twin))
            if cropping is not None:
                twin.transform, twin.copy_cache = cropping, False
        map_files(twin)
        if hasattr(type(item), "__del__"):  # the copy must not close what the original still uses
            weakref.finalize(item, id, twin)
        self.copies.append((item, twin, dict(vars(twin))))
        if not seeds_itself:
            return twin, inner
        self.targets.append((item, twin, place))
        return twin, _next(place)


def shallow_copy(item: Any) -> Any:
    """``copy.copy`` goes through pickling's hooks, which drop open files, and loops in a forwarding ``__getattr__``."""
    cls: Any = type(item)
    if cls.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in cls.__mro__):
        return copy.copy(item)
    twin = object.__new__(cls)
    vars(twin).update(vars(item))
    return twin


def rebound(value: Any, original: Any, twin: Any) -> Any:
    """``value``, with ``twin``'s methods in the place of ``original``'s, which would use the original transforms."""
    if isinstance(value, types.MethodType) and value.__self__ is original:
        return types.MethodType(value.__func__, twin)
    return value


def _next(place: Place) -> Place:
    return place if place.offset is None else replace(place, offset=place.offset + 1)
