"""Reads and writes the files of a ``PersistentDataset``, which stay MONAI's own.

A file only ever appears whole, by a rename. So neither a killed job nor another rank can cut short one that is mapped.
"""

from __future__ import annotations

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
import torch
from monai.data import PersistentDataset

_PRIVATE = getattr(mmap, "MAP_PRIVATE", None)
_WEIGHTS_ONLY = monai.__version__ != "1.5.0"  # how the versions load that have no such option
_WORTH_MAPPING = 4 << 20  # bytes


def keeps_files(dataset: Any) -> bool:
    """Whether `dataset` keeps a file for each item, as ``PersistentDataset`` does."""
    return getattr(type(dataset), "_cachecheck", None) is PersistentDataset._cachecheck and bool(dataset.cache_dir)


def file_of(dataset: PersistentDataset, record: Any) -> Path:
    assert dataset.cache_dir is not None
    return dataset.cache_dir / f"{dataset.hash_func(record).decode()}{dataset.transform_hash}.pt"


def read_file(dataset: PersistentDataset, record: Any, prepare: Callable[[Any], Any]) -> tuple[Any, bool]:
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
