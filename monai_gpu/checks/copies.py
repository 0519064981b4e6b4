"""Private copies of a user's chain and dataset, on which stock MONAI may reseed, cache and write in place."""

from __future__ import annotations

import copy
import inspect
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import monai.data as md
import numpy as np
import torch
from monai.transforms import Compose, LoadImage, LoadImaged, RandomizableTrait
from torch.utils.data import Dataset, Sampler

from monai_gpu.data.datasets.members import cached_steps, files_in, head_of, locate_all, members
from monai_gpu.tracing.chains import is_plain, steps_in
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.registry import is_transform
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import InputError, name_step, one_line
from monai_gpu.utils.objects import map_leaves, reach

Step = Callable[..., Any]
READERS = (LoadImage, LoadImaged)
Edit = Callable[[Any], Any]


def flat_copy(transforms: Step | Sequence[Step]) -> Compose:
    """A copy of the chain that runs eagerly, with plain nested ``Compose`` objects opened."""
    chain = clone_chain(transforms if callable(transforms) else list(transforms))
    chain = as_monais(chain if is_plain(chain) else Compose(chain))
    chain.lazy = False
    return with_steps(chain, _open(chain))


def as_monais(step: Any) -> Any:
    """`step` with MONAI's ``Compose`` wherever it has ours, or both sides of a check would be fused."""
    if not isinstance(chain := step, Compose):
        return step
    if is_plain(step) and type(step) is not Compose:
        chain = Compose(None, step.map_items, step.unpack_items, step.log_stats, step.lazy, step.overrides)
    return with_steps(chain, map(as_monais, step.transforms))


def _open(chain: Compose) -> Iterator[Step]:
    for step in chain.transforms:
        if is_plain(step) and (step.map_items, step.unpack_items) == (chain.map_items, chain.unpack_items):
            yield from _open(step)
        else:
            yield step


def with_steps(chain: Compose, steps: Iterable[Step]) -> Compose:
    """A chain with the options of ``chain`` and other steps. Constructing one would reseed them."""
    other = clone_chain(chain)
    other.transforms = tuple(steps)
    return other


def first_random(chain: Compose) -> int:
    """Where MONAI's caches stop: at the first random step or boundary, else at the end."""
    index = chain.get_index_of_first(lambda step: isinstance(step, RandomizableTrait))
    return len(chain.transforms) if index is None else index


def place_boundaries(steps: Iterable[Step], device: DeviceLike) -> torch.device:
    """Point the boundaries among `steps` at ``device``, or at the first one's own if that is None, and return it."""
    boundaries = [step for step in steps if isinstance(step, Boundary)]
    try:
        device = resolve_device(boundaries[0].device if device is None and boundaries else device)
    except RuntimeError as error:
        raise InputError(f"{one_line(error)} The device option overrides the chain's or the loader's.") from error
    for boundary in boundaries:
        boundary.device = device
    return device


def run_steps(chain: Compose, data: Any, where: str, end: int | None = None) -> list[Any]:
    """Return the samples that the steps before `end` make in MONAI. A failure names ``where`` and the step."""
    for index in range(len(chain.transforms))[:end]:
        try:
            data = chain(data, start=index, end=index + 1)
        except Exception as error:  # a user's step can raise anything
            step = name_step(chain.transforms[index], with_keys=False)
            is_unread = any(files_in(data)) and not any(isinstance(one, READERS) for one in steps_in(chain))
            hint = "; if that is an image, start with LoadImaged" if is_unread else ""
            raise InputError(f"{where}: step {index}, {step}, fails on it: {one_line(error)}{hint}") from error
    return data if isinstance(data, list) else [data]


def empty_cache(items: Any, chain: Any) -> md.CacheDataset:
    """A `CacheDataset` that has loaded nothing yet."""
    dataset = md.CacheDataset(items, chain, runtime_cache=True)
    dataset.runtime_cache = False
    return dataset


class Copier:
    """Copies datasets and samplers with their containers and transforms. The files of a cache are linked, not copied.

    Args:
        scratch: where a `PersistentDataset` gets a folder.
        budget: the most bytes of arrays to copy. Further ones are shared.
        edit: gives the chain to copy in place of each of the dataset's. It must not change its argument.

    Attributes:
        chains: the copies of the outermost transforms.
        shares_arrays: whether the budget was too small.
    """

    def __init__(self, scratch: Path, budget: float, edit: Edit | None = None) -> None:
        self.chains: list[Any] = []
        self.shares_arrays = False
        self._scratch, self._budget, self._edit = scratch, budget, edit
        self._twins: dict[int, Any] = {}
        self._used: dict[int, set[int]] = defaultdict(set)  # for some lists, the only entries that will be read

    def dataset(self, dataset: Any, indices: Iterable[Any]) -> Any:
        """A copy from which only `indices` will be read. Without any, all may be."""
        places = locate_all(dataset, list(indices))
        if places and all(isinstance(index, int | np.integer) for _, index in places):
            for member in members(dataset):
                self._note_use(member, {int(index) % len(member) for owner, index in places if owner is member})
        return self.whole(dataset)

    def _note_use(self, member: Any, indices: set[int]) -> None:
        if type(member) in (list, tuple):
            self._used[id(member)] |= indices
        elif isinstance(member, md.Dataset) and head_of(member) is not None:
            self._used[id(member.data)] |= indices | {0}
            if isinstance(member, md.CacheDataset) and member.copy_cache is True:
                self._used[id(member._cache)] = set()  # MONAI copies what it takes from there
            elif isinstance(member, md.CacheDataset) and not member.hash_as_key:
                self._used[id(member._cache)] |= indices | {0}

    def whole(self, item: Any) -> Any:
        """A copy of `item`, also if it is of a class that would be shared."""
        if id(item) in self._twins or isinstance(item, torch.Tensor | np.ndarray | list | tuple | dict):
            return self(item)
        if not hasattr(item, "__dict__"):
            return item
        twin = self._twins[id(item)] = _shallow_copy(item)
        vars(twin).update({name: self(value) for name, value in vars(item).items()})
        if hasattr(type(item), "__del__"):  # the copy must not close what the original still uses
            weakref.finalize(item, id, twin)
        if isinstance(twin, md.CacheDataset | md.PersistentDataset):
            self._part_caches(item, twin)
        return twin

    def __call__(self, item: Any) -> Any:
        if item is None or isinstance(item, str | int | float):
            return item
        if id(item) not in self._twins:
            self._twins[id(item)] = self._copy(item)
        return self._twins[id(item)]

    def _copy(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            used = self._used.get(id(item))
            return type(item)(self(one) if used is None or at in used else one for at, one in enumerate(item))
        if isinstance(item, torch.Tensor | np.ndarray):
            return self._array(item)
        if isinstance(item, dict) or (isinstance(item, tuple) and hasattr(item, "_make")):
            return map_leaves(self, item) if type(item) is not dict else {key: self(one) for key, one in item.items()}
        if isinstance(item, list | set | deque):
            return item.copy()
        if is_transform(item):
            self.chains.append(clone_chain(self._edit(item) if self._edit else item))
            return self.chains[-1]
        if isinstance(item, MethodType):
            return MethodType(item.__func__, self(item.__self__))
        if inspect.isroutine(item) or inspect.isclass(item) or inspect.ismodule(item) or isinstance(item, partial):
            return item
        is_holder = isinstance(item, Dataset | Sampler | SimpleNamespace) or is_dataclass(type(item))
        return self.whole(item) if is_holder or any(map(is_transform, reach(item))) else item

    def _array(self, array: Any) -> Any:
        if isinstance(array, np.memmap):  # a copy would hide the time that reading takes
            return array
        if array.nbytes > self._budget:
            self.shares_arrays = True
            return array
        self._budget -= array.nbytes
        return array.copy("K") if isinstance(array, np.ndarray) else array.clone()

    def _part_caches(self, original: Any, twin: Any) -> None:
        is_valid = _cached_kinds(original) == _cached_kinds(twin)
        if isinstance(twin, md.CacheDataset):
            if not (is_valid and type(twin._cache) is list):  # other processes may share it
                twin._cache = [None] * twin.cache_num
        elif twin.cache_dir is not None:
            twin.cache_dir = Path(tempfile.mkdtemp(dir=self._scratch))
            for file in filter(Path.is_file, self._files(original) if is_valid else ()):
                with suppress(OSError):  # without links the items are computed anew
                    (twin.cache_dir / file.name).symlink_to(file.resolve())

    def _files(self, dataset: Any) -> Iterator[Path]:
        if (used := self._used.get(id(dataset.data))) is None:
            yield from dataset.cache_dir.glob("*.pt")
        for index in used or ():
            yield dataset.cache_dir / f"{dataset.hash_func(dataset.data[index]).decode()}{dataset.transform_hash}.pt"


def _shallow_copy(item: Any) -> Any:
    """`copy.copy` goes through pickling's hooks, which drop open files, and loops in a forwarding `__getattr__`."""
    kind: Any = type(item)
    if kind.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in kind.__mro__):
        return copy.copy(item)
    twin = object.__new__(kind)
    vars(twin).update(vars(item))
    return twin


def _cached_kinds(dataset: Any) -> list[type]:
    return list(map(type, getattr(dataset.transform, "transforms", ())[: cached_steps(dataset)]))
