"""Whether a stored state is one of ours, and belongs to a loader like this one."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.item_errors import files_of
from monai_gpu.data.datasets.members import locate_all
from monai_gpu.data.datasets.seeding import world_size
from monai_gpu.data.resuming.changes import samplers_of

FORMAT, VERSION = "monai_gpu.loader", 1
_STATE = {"rank": int, "fit": dict, "run": dict, "changes": dict, "epoch": dict | None}
_RUN = {"epochs": int, "seeds": list, "suspect": list, "at": dict}
_EPOCH = {
    **dict.fromkeys(("workers", "batches", "repeats", "drawn", "checksum"), int),
    **dict.fromkeys(("globals", "changes", "marks"), dict),
    "early": list,
    "complete": bool,
}
_SETTINGS = ("batch_size", "drop_last", "shuffle", "replacement", "num_samples", "num_replicas", "num_processes")
_FILES = "checksum of the items"
_OF_THE_RANK = ("number of items", _FILES, "sampler's num_samples")
_NAMED_ITEMS = 256  # spread over the dataset


def describe(loader: Any, random_steps: Sequence[str]) -> dict[str, Any]:
    """What must be the same for the rest of an epoch to be the same."""
    dataset, samplers = loader.dataset, samplers_of(loader)
    count = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else None
    indices = range(0, count, count // _NAMED_ITEMS + 1) if count else ()
    files = [file for index in indices for file in files_of(dataset, index)]
    folders = [file.lstrip(os.sep).rpartition(os.sep)[0] for file in files]
    folder = os.path.commonpath(folders or [""])  # the data may have been moved
    items = [str(index) for _, index in locate_all(dataset, indices)] + [
        file.lstrip(os.sep).removeprefix(folder) for file in files
    ]
    settings = {name: [getattr(sampler, name, None) for sampler in samplers] for name in _SETTINGS}
    return {
        "number of items": count,
        "batch_size": loader.batch_size and int(loader.batch_size),
        "drop_last": bool(loader.drop_last),
        "repeats": loader.repeats,
        "number of ranks": world_size(),
        "samplers": [type(sampler).__name__ for sampler in samplers],
        **{f"sampler's {name}": [one for one in found if type(one) in (bool, int)] for name, found in settings.items()},
        "use of a generator": loader.generator is not None,
        "random steps": list(random_steps),
        _FILES: zlib.crc32(os.fsencode(" ".join(items))),
    }


def check_format(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError("This state was not made by a loader of monai_gpu. Pass what its state_dict() returned.")
    if (version := state.get("version")) != VERSION:
        raise ValueError(
            f"This loader state has version {version!r}, but this release reads version {VERSION}. Upgrade monai_gpu."
        )
    _check_fields(state, _STATE)
    _check_fields(state["run"], _RUN)
    if state["epoch"] is not None:
        _check_fields(state["epoch"], _EPOCH)


def _check_fields(part: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    for name, kind in fields.items():
        if name not in part or not isinstance(part[name], kind) or (kind is int and part[name] < 0):
            raise ValueError(f"This loader state is damaged: its {name!r} is missing or wrong. Use another one.")


def misfit(stored: Mapping[str, Any], own: Mapping[str, Any], own_rank: bool) -> str | None:
    """How two descriptions differ, if they do."""
    for name, value in stored.items():
        if own.get(name, value) != value and (own_rank or name not in _OF_THE_RANK):
            if name == _FILES:
                return "the dataset holds other items or files, or has them in another order"
            return f"it was saved with {name} {value}, and this loader has {own[name]}"
    return None
