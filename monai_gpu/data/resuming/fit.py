"""Whether a stored state is one of ours, and belongs to a loader like this one."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from monai.data import SmartCacheDataset
from torch.utils.data import IterableDataset

from monai_gpu.data.datasets.chains import draws
from monai_gpu.data.datasets.members import files_in, files_of, locate_all, reads_as_stock
from monai_gpu.data.datasets.plan import Plan, is_stand_in
from monai_gpu.data.datasets.seeding import world_size
from monai_gpu.data.sampling import samplers_of
from monai_gpu.tracing.registry import is_transform

FORMAT, VERSION = "monai_gpu.loader", 2
_EPOCH = {
    **dict.fromkeys(("batches", "repeats", "drawn", "checksum"), int),
    **dict.fromkeys(("globals", "changes", "marks"), dict),
    "early": list,
    "complete": bool,
}
_STATE = {"rank": int, "fit": dict, "changes": dict, "run": {"epochs": int, "seeds": list, "suspect": list, "at": dict}}
_FIELDS: dict[Any, dict[str, Any]] = {  # by version
    1: _STATE | {"epoch": _EPOCH | {"workers": int}},
    2: _STATE | {"workers": {"count": int, "last": bool, "marks": dict}},
}
_FIELDS[2]["epoch"] = _EPOCH | {"first globals": dict, "last globals": dict, "calls": int, "shares tails": bool}
_SETTINGS = ("batch_size", "drop_last", "shuffle", "replacement", "num_samples", "num_replicas", "num_processes")
_FILES = "checksum of the items"
_LISTS = "checksum of the lists"
_OF_THE_RANK = ("number of items", _FILES, _LISTS, "smart caches at", "sampler's num_samples")
_NAMED_ITEMS = 256  # spread over the dataset


def describe(loader: Any, plan: Plan) -> dict[str, Any]:
    """What must be the same for the rest of an epoch to be the same."""
    dataset, samplers = loader.dataset, samplers_of(loader)
    count = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else None
    indices = range(0, count, count // _NAMED_ITEMS + 1) if count else ()
    places = locate_all(dataset, indices) if indices else []
    items = [str(index) for _, index in places] + _relative([one for k in indices for one in files_of(dataset, k)])
    listed = _relative([file for member, index in places for file in _listed_files(member, index)])
    settings = {name: [getattr(sampler, name, None) for sampler in samplers] for name in _SETTINGS}
    chains = [*(chain.reached_by(chain.whole) for chain in plan.chains), plan.loose]
    drawing = {id(part): part for parts in chains for part in parts if is_transform(part) and draws(part)}
    steps = [one for one in drawing.values() if not hasattr(one, "transforms") and not is_stand_in(one)]
    return {
        "number of items": count,
        "batch_size": loader.batch_size and int(loader.batch_size),
        "drop_last": bool(loader.drop_last),
        "repeats": loader.repeats,
        "number of ranks": world_size(),
        "samplers": [type(sampler).__name__ for sampler in samplers],
        **{f"sampler's {name}": [one for one in found if type(one) in (bool, int)] for name, found in settings.items()},
        "use of a generator": loader.generator is not None,
        "random steps": sorted(type(one).__name__ for one in steps),
        "smart caches at": [one._start_pos for one in plan.datasets if isinstance(one, SmartCacheDataset)],
        _FILES: zlib.crc32(os.fsencode(" ".join(items))),
        _LISTS: zlib.crc32(os.fsencode(" ".join(listed))),
    }


def _relative(files: list[str]) -> list[str]:
    """The files below their common folder, as the data may have been moved."""
    folder = os.path.commonpath([file.lstrip(os.sep).rpartition(os.sep)[0] for file in files] or [""])
    return [file.lstrip(os.sep).removeprefix(folder) for file in files]


def _listed_files(member: Any, index: int) -> list[str]:
    """The names that a hand-written dataset holds for an item, in any list, array or table with a row for each."""
    values = () if reads_as_stock(member) else getattr(member, "__dict__", {}).values()
    columns = [one for one in values if type(one) in (list, tuple, np.ndarray) or hasattr(type(one), "iloc")]
    rows = [getattr(one, "iloc", one)[index] for one in columns if getattr(one, "ndim", 1) and len(one) == len(member)]
    rows = [row.tolist() if hasattr(row, "iloc") else row for row in rows]
    return [name for row in rows for name in ([row] if isinstance(row, str) else files_in(row))]


def check_format(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError("This state was not made by a loader of monai_gpu. Pass what its state_dict() returned.")
    if (version := state.get("version")) not in _FIELDS:
        raise ValueError(
            f"This loader state has version {version!r}, but this release reads up to {VERSION}. Upgrade monai_gpu."
        )
    _check_fields(state, _FIELDS[version])


def _check_fields(part: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    for name, kind in fields.items():
        if type(kind) is dict and isinstance(part.get(name), dict):
            _check_fields(part[name], kind)
        elif name == "epoch" and part.get(name, ...) is None:  # between epochs
            continue
        elif type(kind) is dict or not isinstance(part.get(name), kind) or (kind is int and part[name] < 0):
            raise ValueError(f"This loader state is damaged: its {name!r} is missing or wrong. Use another one.")


def misfit(stored: Mapping[str, Any], own: Mapping[str, Any], own_rank: bool) -> str | None:
    """How two descriptions differ, if they do."""
    for name, value in stored.items():
        if own.get(name, value) != value and (own_rank or name not in _OF_THE_RANK):
            if name in (_FILES, _LISTS):
                return "the dataset holds other items or files, or has them in another order"
            return f"it was saved with {name} {value}, and this loader has {own[name]}"
    return None
