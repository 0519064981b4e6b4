"""History records in the form that MONAI's inverses read.

A lowering makes one *template* for all its rows: a record in which an `Each`, an array with a line for each row, or a
`Later` stands where rows differ. A template is None where no history is kept.

`ToTensord` erases a history. Its record keeps that, so that `Invertd` can still undo the steps before it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from monai_gpu.core.rows import Each, Entry, Subset, rows_of, take

if TYPE_CHECKING:
    from monai_gpu.tracing.volumes import Volumes

Record = dict[str, Any]
RESTORED = "has_earlier_records"  # marks the record in a `whole_history`


class Later:
    """What `function` makes of a row's `arguments`, worked out only if the history is read."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


def record(header: Record | None, size: Any, extra: Any = None) -> Record | None:
    """The record of a step that met images of `size`."""
    if header is None:
        return None
    if extra is None:
        return {**header, "orig_size": size, "lazy": False}
    return {**header, "orig_size": size, "lazy": False, "extra_info": extra}


def temporary(name: str, header: Record | None) -> Record | None:
    """The header of a transform that MONAI makes and drops within the step that has `header`."""
    return header and {"class": name, "id": "none", "tracing": True, "do_transforms": True}


def nest(header: Record | None, image: Volumes, inner: Record | None) -> Record | None:
    """The record of a step around that of the transform which did its work."""
    size = inner["orig_size"] if inner else image.size
    return header and {**header, "orig_size": size, "lazy": False, "extra_info": inner or {}}


def push(image: Volumes, template: Record | Later | None) -> None:
    if template and image.metadata:
        image.metadata.records.append(image.entry(template))


def push_skipped(image: Volumes, fired: Subset, header: Record | None) -> None:
    """Record for the rows outside `fired` that a step did not fire."""
    if header and image.metadata and not fired.is_all:
        template = {**header, "do_transforms": False, "orig_size": image.size, "lazy": False, "extra_info": {}}
        image.metadata.records.append(Entry(template, image.mask & ~fired.mask))


def fill(histories: list[list[Any]], records: list[Entry]) -> list[list[Any]]:
    """Append `records` to the history of each row. No two rows share anything that can be written to."""
    for entry in records:
        rows = rows_of(entry.mask)
        made = _column(entry.op, rows if entry.places is None else entry.places[rows])
        for row, one in zip(rows.tolist(), made, strict=True):
            histories[row].append(one)
    return histories


def _column(template: Any, places: np.ndarray) -> list[Any]:
    kind = type(template)
    if kind is dict:
        rows = [template.copy() for _ in range(len(places))]
        for name, value in template.items():
            if type(value) in (dict, Each, np.ndarray, Later, list):
                for row, one in zip(rows, _column(value, places), strict=True):
                    row[name] = one
        return rows
    if kind is Each:
        return take(template, places)
    if kind is np.ndarray:
        return [template[place].copy() for place in places.tolist()]
    if kind is Later:
        return list(map(template.function, *(_column(one, places) for one in template.arguments)))
    return [template.copy() for _ in range(len(places))] if kind is list else [template] * len(places)


def copy_record(entry: Any) -> Any:
    if type(entry) is not dict:
        return entry
    return {name: copy_record(value) if type(value) is dict else value for name, value in entry.items()}


class ErasingName(str):
    """The class name in a record of `ToTensord`, with the `history` before it. So the record still equals MONAI's."""

    __slots__ = ("history",)
    history: list[Any]

    def __new__(cls, name: str, history: list[Any]) -> ErasingName:
        self = super().__new__(cls, name)
        self.history = history
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ErasingName, (str(self), self.history)


torch.serialization.add_safe_globals([ErasingName])  # for the files of a `PersistentDataset`


def name_with(name: str, history: list[Any]) -> str:
    return ErasingName(name, history) if history else name


def whole_history(history: list[Any]) -> list[Any]:
    """`history`, after what was erased before its first record."""
    if not (history and isinstance(history[0], dict) and isinstance(name := history[0].get("class"), ErasingName)):
        return history
    erased = whole_history(name.history)
    erased = mt.reset_ops_id(erased) if history[0]["id"] == TraceKeys.NONE else erased  # as a cache did to the others
    return [*erased, history[0] | {"class": str(name), RESTORED: True}, *history[1:]]


def stock_to_tensor(t: mt.ToTensord, data: Any) -> Any:
    """What MONAI's own step makes of `data`, with the erased histories kept."""
    before = {key: data[key].applied_operations for key in t.keys if isinstance(data.get(key), MetaTensor)}
    data = t(data)
    for key, history in before.items():
        for record in getattr(data[key], "applied_operations", ()):
            record["class"] = name_with(record["class"], history)
    return data
