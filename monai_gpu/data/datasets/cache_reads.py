"""Reads MONAI's caching datasets so that a cached volume is cropped first and copied second.

`CacheDataset` copies a whole item for each read and `PersistentDataset` reads a whole file, and most chains go on to
keep a small window of it. Here the first steps borrow the cache or the mapped file, and their result is copied.

The files stay MONAI's own. One only ever appears whole, by a rename, so neither a killed job nor another rank can cut
short one that is mapped.
"""

from __future__ import annotations

import copy
import mmap
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import monai
import monai.transforms as mt
import torch
from monai.data import CacheDataset, CacheNTransDataset, PersistentDataset

from monai_gpu.tracing.chains import both_forms
from monai_gpu.tracing.registry import LOWERINGS
from monai_gpu.transforms.valid_crop import RandValidCrop, RandValidCropd

_CROPS = {  # these write neither to their input's voxels nor to its metadata
    *both_forms("RandSpatialCrop RandSpatialCropSamples RandCropByPosNegLabel RandCropByLabelClasses"),
    *(RandValidCrop, RandValidCropd),
}
_PRIVATE = getattr(mmap, "MAP_PRIVATE", None)
_WEIGHTS_ONLY = monai.__version__ != "1.5.0"  # how the versions load that have no such option
_WORTH_MAPPING = 4 << 20  # bytes


def cached_steps(dataset: CacheDataset | PersistentDataset, chain: mt.Compose) -> int:
    """How many steps of its `chain` the dataset caches."""
    if isinstance(dataset, CacheNTransDataset):
        return dataset.cache_n_trans
    first = chain.get_index_of_first(
        lambda one: isinstance(one, mt.RandomizableTrait) or not isinstance(one, mt.Transform)
    )
    return len(chain.transforms) if first is None else int(first)


def read_cached(
    dataset: CacheDataset | PersistentDataset, index: int, chain: mt.Compose, end: int | None = None, lend: bool = False
) -> Any:
    """``dataset[index]``, for a dataset that reads its items as MONAI's does.

    Args:
        dataset: the user's own object.
        index: the item's number.
        chain: runs in the place of ``dataset.transform``, and has the same steps.
        end: the number of the first step that is left out, at least `cached_steps`.
        lend: whether the result may still be the cache's item, or a view of it or of its file. The caller then writes
            to none of it, and copies what it hands on.
    """
    start, end = cached_steps(dataset, chain), len(chain.transforms) if end is None else end
    settings: Any = SimpleNamespace(**vars(dataset) | {"transform": chain})
    if isinstance(dataset, CacheDataset):
        if (slot := _slot_of(dataset, index)) is None:
            return mt.apply_transform(partial(chain, end=end), dataset.data[index], map_items=False)
        if (item := dataset._cache[slot]) is None:
            item = dataset._cache[slot] = CacheDataset._load_cache_item(settings, slot)
        is_borrowed = dataset.copy_cache is True and start < len(chain.transforms)
    elif keeps_files(dataset):
        item, is_borrowed = _read_file(dataset, dataset.data[index], partial(type(dataset)._pre_transform, settings))
    else:
        item, is_borrowed = dataset._cachecheck(dataset.data[index]), False
    if is_borrowed:
        stop = _end_of_borrowing(chain, start, end, is_file=not isinstance(dataset, CacheDataset))
        item, start = chain(item, start=start, end=stop), stop
        item = item if lend and stop == end else copy_windows(item)
    return chain(item, start=start, end=end)


def is_cached(dataset: CacheDataset | PersistentDataset, index: int) -> bool:
    """Whether reading an item adds nothing to the cache."""
    if isinstance(dataset, CacheDataset):
        slot = _slot_of(dataset, index) if dataset.runtime_cache else None
        return slot is None or dataset._cache[slot] is not None
    return not keeps_files(dataset) or file_of(dataset, dataset.data[index]).is_file()


def _slot_of(dataset: CacheDataset, index: int) -> int | None:
    if dataset.hash_as_key:
        key = dataset.hash_func(dataset.data[index])
        return dataset._hash_keys.index(key) if key in dataset._hash_keys else None
    return index if index % len(dataset) < dataset.cache_num else None


def _keeps_nothing(step: Any) -> bool:
    """Whether `step` is known to hold on to none of its input."""
    is_stock = type(step) in LOWERINGS and type(step).__module__.startswith(("monai.", "monai_gpu."))
    return is_stock and not isinstance(step, mt.Lambda | mt.Lambdad)


def _end_of_borrowing(chain: mt.Compose, start: int, end: int, is_file: bool) -> int:
    """The first step from `start` on that needs a copy. A mapped file may be written to, and a cached item may not.

    A lazy chain is not parted, as that would resample.
    """
    steps = chain.transforms
    if chain.lazy or any(getattr(step, "lazy", False) for step in steps):
        return start
    while start < end and (_keeps_nothing(steps[start]) if is_file else type(steps[start]) in _CROPS):
        start += 1
    return start


def copy_windows(item: Any) -> Any:
    """A deep copy, except that a view's copy leaves the rest of its storage behind."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    if type(item) is dict:
        return {key: copy_windows(value) for key, value in item.items()}
    return list(map(copy_windows, item)) if type(item) is list else copy.deepcopy(item)


def keeps_files(dataset: Any) -> bool:
    """Whether `dataset` keeps a file for each item, as ``PersistentDataset`` does."""
    return getattr(type(dataset), "_cachecheck", None) is PersistentDataset._cachecheck and bool(dataset.cache_dir)


def file_of(dataset: PersistentDataset, record: Any) -> Path:
    assert dataset.cache_dir is not None
    return dataset.cache_dir / f"{dataset.hash_func(record).decode()}{dataset.transform_hash}.pt"


def _read_file(dataset: PersistentDataset, record: Any, prepare: Callable[[Any], Any]) -> tuple[Any, bool]:
    """What ``dataset._cachecheck(record)`` gives, and whether its tensors are mapped from the file.

    Writing to those does not reach the file. `prepare` makes the item of a file that is missing or damaged.
    """
    file = file_of(dataset, record)
    load = partial(torch.load, file, weights_only=getattr(dataset, "weights_only", _WEIGHTS_ONLY))
    with suppress(Exception):  # also on a file system that cannot map
        if file.stat().st_size >= _WORTH_MAPPING and torch.serialization.get_default_mmap_options() == _PRIVATE:
            return load(mmap=True), True
    try:
        return load(), False
    except FileNotFoundError:
        pass
    except Exception as error:
        warnings.warn(f"Corrupt cache file detected: {file}. It is made anew. ({error!r:.200})", stacklevel=2)
    return _write(dataset, record, prepare, file), False


def _write(dataset: PersistentDataset, record: Any, prepare: Callable[[Any], Any], file: Path) -> Any:
    """Have MONAI write the file into a folder beside it, as it copies into place from another file system."""
    settings: Any = SimpleNamespace(**vars(dataset) | {"cache_dir": None, "_pre_transform": prepare})
    try:
        folder = TemporaryDirectory(prefix=".partial-", dir=file.parent)
    except PermissionError:  # MONAI too goes on without the cache
        return PersistentDataset._cachecheck(settings, record)
    with folder:
        settings.cache_dir = Path(folder.name)
        item = PersistentDataset._cachecheck(settings, record)
        with suppress(PermissionError, FileNotFoundError):  # another user's file, or MONAI was not allowed to write
            (settings.cache_dir / file.name).replace(file)
    return item
