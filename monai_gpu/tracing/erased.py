"""Keeps the history that `ToTensord` erases, so that `Invertd` can still undo the steps before it."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

RESTORED = "has_earlier_records"  # marks the record in a `whole_history`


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
