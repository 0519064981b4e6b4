"""Maps the files of a ``PersistentDataset``, so that only the voxels which the chain uses are read."""

from __future__ import annotations

import mmap
from contextlib import suppress
from functools import partial
from typing import Any

import monai
import torch
from monai.data import PersistentDataset

_PRIVATE = getattr(mmap, "MAP_PRIVATE", None)
_WEIGHTS_ONLY = monai.__version__ != "1.5.0"  # how the versions load that have no such option


def map_files(dataset: Any) -> None:
    """Have a private copy of a dataset map its files, if it keeps them as ``PersistentDataset`` does."""
    if getattr(type(dataset), "_cachecheck", None) is PersistentDataset._cachecheck:
        vars(dataset).setdefault("_cachecheck", partial(_read_mapped, dataset))


def _read_mapped(dataset: PersistentDataset, item: Any) -> Any:
    """What ``dataset._cachecheck(item)`` gives. Writing to its tensors does not reach the file."""
    if dataset.cache_dir is not None and torch.serialization.get_default_mmap_options() == _PRIVATE:
        file = dataset.cache_dir / f"{dataset.hash_func(item).decode()}{dataset.transform_hash}.pt"
        with suppress(Exception):  # MONAI writes a file that is missing, and deals with one that is damaged
            return torch.load(file, mmap=True, weights_only=getattr(dataset, "weights_only", _WEIGHTS_ONLY))
    return PersistentDataset._cachecheck(dataset, item)
