"""How MONAI's and torch's datasets are built: which ones hold the items, made from what and by which chain."""

from __future__ import annotations

import bisect
import contextlib
import operator
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import Any

import monai.data as md
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, apply_transform
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, Subset

from monai_gpu.data.datasets import cache_reads
from monai_gpu.engine.order import is_library
from monai_gpu.engine.single.stretch import raise_as_monai
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.registry import is_transform
from monai_gpu.utils.errors import add_context, name_step
from monai_gpu.utils.objects import attributes_of, wrapped_in

ANNOTATIONS = ("labels", "seg_files", "targets")  # lists that go with a dataset's files, entry for entry
_READING = (
    *("__getitem__", "__getitems__", "__iter__", "_transform", "_pre_transform", "_post_transform", "_cachecheck"),
    *("_load_cache_item", "_generate_patches", "generate_item", "randomized_pop", "randomize"),
)
_STOCK = ("monai.data.", "monai.apps.datasets", "monai.transforms.transform", "torch.utils.data.dataset")


class Calls(Dataset[Any]):
    """A function as a dataset: every item is the result of a new call."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __getitem__(self, index: int) -> Any:
        return self.function()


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
    return wrapped_in(dataset, _datasets_of)


def _datasets_of(dataset: Any) -> Iterator[Any]:
    for value in vars(dataset).values():
        is_list = type(value) in (list, tuple) and value and isinstance(value[0], Dataset)
        yield from (one for one in (value if is_list else [value]) if isinstance(one, Dataset))


def locate_all(dataset: Any, indices: Sequence[Any]) -> list[tuple[Any, Any]]:
    """For each of ``indices``, the member that holds that item, and the item's index there."""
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
    return getattr(member, name) if (name := chain_attribute(member)) else None


def part_chains(member: Any) -> list[Compose]:
    """The chains that each make a part of a stock dataset's items, such as the image or the mask."""
    chains: list[Any] = []
    if runs(member, md.ArrayDataset, "__getitem__"):
        return [head] if (head := head_of(member.dataset)) is not None else part_chains(member.dataset)
    if runs(member, md.ZipDataset, "_transform") and is_plain(member.transform) and not member.transform.transforms:
        chains = [head_of(part) for part in member.data if type(part) is md.Dataset]
    elif runs(member, md.ImageDataset, "__getitem__") and not member.transform_with_metadata:
        chains = [member.transform, member.seg_transform]
    elif runs(member, md.GridPatchDataset, "__iter__"):
        chains = [member.patch_transform]
    return [chain for chain in chains if is_plain(chain)] if reads_as_stock(member) else []


def reseeds_for_each_item(member: Any) -> bool:
    return runs(member, md.ImageDataset, "__getitem__") or runs(member, md.ArrayDataset, "__getitem__")


def skip_item(member: Any) -> int | None:
    """Make the draws that reading an item would, and return the seed that its chain would get."""
    if md.ImageDataset not in type(member).__mro__:  # `isinstance` is slow for an abstract class
        return None
    member.randomize()
    return int(member._seed)


def record_of(member: Any, index: Any) -> Any:
    """What item ``index`` is made from (usually file names), if that can be looked up without loading anything."""
    if isinstance(member, md.SmartCacheDataset):
        index = (member._start_pos + index) % len(member.data)
    records = _listed(member)
    return records[index] if records else None


def records_of(member: Any, columns: Iterable[str] = ANNOTATIONS) -> list[tuple[Any, ...]]:
    """For each item in turn, the objects that it is made from as of now, also in the lists that `columns` name."""
    if runs(member, md.Dataset, "__getitem__") and isinstance(member.data, md.Dataset):
        return records_of(member.data)
    listed = member if type(member) in (list, tuple) else _listed(member)
    records = list(map(_opened, listed))
    for column in map(getattr(member, "__dict__", {}).get, columns):
        if isinstance(column, list) and len(column) == (len(records) or len(column)):
            records = [before + _opened(entry) for before, entry in zip_longest(records, column, fillvalue=())]
    start = member._start_pos if isinstance(member, md.SmartCacheDataset) else 0
    return records[start:] + records[:start]


def _opened(record: Any) -> tuple[Any, ...]:
    """The objects whose identities tell whether `record` was replaced or edited."""
    return (*record, *record.values()) if type(record) is dict else (record,)


def _listed(member: Any) -> Any:
    found = (getattr(member, name, None) for name in ("image_files", "data"))
    return next((records for records in found if type(records) in (list, tuple)), ())


def cached_steps(member: Any) -> int:
    """How many of the leading steps of its chain a member keeps the result of."""
    if isinstance(member, md.GridPatchDataset):
        return member.first_random or 0 if member.cache else 0
    caches = isinstance(member, md.CacheDataset | md.PersistentDataset)
    return cache_reads.cached_steps(member, member.transform) if caches and is_plain(member.transform) else 0


def holds_in_memory(member: Any) -> bool:
    """Whether a member has all its items at hand, as they are after its cached steps."""
    if not runs(member, md.Dataset, "__getitem__") or head_of(member) is None:
        return False
    if not isinstance(member, md.CacheDataset):
        return type(member.data) in (list, tuple) and runs(member, md.Dataset, "_transform")
    return not member.runtime_cache and member.cache_num >= len(member)


def runs(dataset: Any, cls: type, method: str) -> bool:
    is_stock = isinstance(dataset, cls) and getattr(type(dataset), method, None) is getattr(cls, method)
    return is_stock and method not in vars(dataset)


def reads_as_stock(dataset: Any) -> bool:
    """Whether `dataset` is read by MONAI's or torch's code, with nothing overridden on its class or on itself."""
    if type(dataset) in (list, tuple, range, np.ndarray, np.memmap, torch.Tensor, md.MetaTensor):
        return True
    return _is_stock_class(type(dataset)) and vars(dataset).keys().isdisjoint(_READING)  # type: ignore[arg-type]


@lru_cache(256)
def _is_stock_class(kind: type) -> bool:
    methods = [getattr(kind, name) for name in _READING if hasattr(kind, name)]
    is_stock = all(str(getattr(method, "__module__", "")).startswith(_STOCK) for method in methods)
    return is_stock and issubclass(kind, Dataset)


def is_known_dataset(dataset: Any) -> bool:
    """Whether reading `dataset` runs none of the user's code, apart from its transforms."""
    if not reads_as_stock(dataset):
        return False
    attributes = attributes_of(dataset)
    sources = [attributes[name] for name in ("data", "dataset", "image_files", "labels") if name in attributes]
    if isinstance(dataset, ConcatDataset | ChainDataset | md.ZipDataset):
        sources = list(dataset.data if isinstance(dataset, md.ZipDataset) else dataset.datasets)
    code = [one for one in attributes.values() if callable(one) and not is_transform(one)]
    return all(is_known_dataset(source) for source in sources if source is not None) and all(map(is_library, code))


def selects(dataset: Any) -> bool:
    return runs(dataset, Subset, "__getitem__") and runs(dataset, Subset, "__getitems__")


def joins(dataset: Any) -> bool:
    stock = runs(dataset, ConcatDataset, "__getitem__") or runs(dataset, ChainDataset, "__iter__")
    return stock and not hasattr(dataset, "__getitems__")


def chain_attribute(dataset: Any) -> str | None:
    """Name the attribute whose ``Compose`` has the last word on each item. An override may do more, and is left be."""
    if not reads_as_stock(dataset):
        return None
    name = "patch_transform" if runs(dataset, md.PatchDataset, "__iter__") else "transform"
    if runs(dataset, md.Dataset, "__getitem__"):
        known = any(runs(dataset, cls, "_transform") for cls in (md.Dataset, md.CacheDataset, md.PersistentDataset))
    elif runs(dataset, md.ImageDataset, "__getitem__"):
        known = dataset.seg_files is None and dataset.image_only
    elif runs(dataset, md.GridPatchDataset, "__iter__"):
        name, known = "patch_transform", not dataset.with_coordinates
    else:
        streams = (md.IterableDataset, md.ShuffleBuffer, md.CSVIterableDataset, md.PatchDataset)
        known = any(runs(dataset, cls, "__iter__") for cls in streams)
    return name if known and is_plain(getattr(dataset, name, None)) else None


def name_item(dataset: Any, index: Any, sample: Any = None) -> str:
    """Say "item 3 (ct_3.nii.gz)", with the files taken from the dataset's records or else from ``sample``."""
    files = files_of(dataset, index) or list(dict.fromkeys(files_in(sample)))
    listed = ", ".join(files[:4]) + (", ..." if len(files) > 4 else "")
    return f"item {index} ({listed})" if files else f"item {index}"


def files_of(dataset: Any, index: Any) -> list[str]:
    """The files that an item is made from, as far as the dataset's records tell."""
    with contextlib.suppress(Exception):  # the index itself may be what is wrong
        return list(dict.fromkeys(files_in(record_of(*locate_all(dataset, [index])[0]))))
    return []


def add_item_context(error: BaseException, dataset: Any, index: Any) -> None:
    """Add the item, the step and the underlying error to the message of one that reading the item raised."""
    # MONAI wraps a step's error once per `Compose`, and the frames that did so know the step and its input.
    causes = causes_of(error)
    frames = [frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
    wrappers = apply_transform.__code__, raise_as_monai.__code__  # the caller of ours has the input
    calls = [{**caller.f_locals, **one.f_locals} for caller, one in pairwise(frames) if one.f_code in wrappers]
    text = f"Failed to load {name_item(dataset, index, calls[0].get('data') if calls else None)}"
    if calls:
        text += f" at step {name_step(calls[-1]['transform'])}"
    if len(causes) > 1:
        text += f": {type(causes[-1]).__name__}: {causes[-1]}"
    add_context(error, text)


def causes_of(error: BaseException) -> list[BaseException]:
    """``error`` and the errors that it was raised from, outermost first."""
    return wrapped_in(error, lambda one: [one.__cause__])


def files_in(value: Any) -> Iterator[str]:
    if isinstance(value, MetaTensor):
        value = value.meta.get("filename_or_obj")
    if isinstance(value, os.PathLike) or (isinstance(value, str) and ("." in value or os.sep in value)):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from files_in(part)
