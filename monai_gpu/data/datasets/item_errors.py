"""Name the item and the step behind an error."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from monai.data import MetaTensor
from monai.transforms import apply_transform

from monai_gpu.data.datasets.members import locate, record_of
from monai_gpu.utils.errors import add_context, name_step


def name_item(dataset: Any, index: Any, sample: Any = None) -> str:
    """Say "item 3 (ct_3.nii.gz)", with the files taken from the dataset's records or else from ``sample``."""
    files = files_of(dataset, index) or list(dict.fromkeys(files_in(sample)))
    listed = ", ".join(files[:4]) + (", ..." if len(files) > 4 else "")
    return f"item {index} ({listed})" if files else f"item {index}"


def files_of(dataset: Any, index: Any) -> list[str]:
    """The files that an item is made from, as far as the dataset's records tell."""
    record = None
    with contextlib.suppress(Exception):  # the index itself may be what is wrong
        record = record_of(*locate(dataset, index))
    return list(dict.fromkeys(files_in(record)))


def add_item_context(error: BaseException, dataset: Any, index: Any) -> None:
    """Add the item, the step and the underlying error to the message of one that reading the item raised."""
    # MONAI wraps a step's error once per `Compose`, and the frames that did so know the step and its input.
    causes = list(causes_of(error))
    calls = [
        frame.f_locals
        for cause in causes
        for frame, _ in traceback.walk_tb(cause.__traceback__)
        if frame.f_code is apply_transform.__code__
    ]
    text = f"Failed to load {name_item(dataset, index, calls[0].get('data') if calls else None)}"
    if calls:
        text += f" at step {name_step(calls[-1]['transform'])}"
    if len(causes) > 1:
        text += f": {type(causes[-1]).__name__}: {causes[-1]}"
    add_context(error, text)


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """``error`` and the errors that it was raised from, outermost first."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__


def files_in(value: Any) -> Iterator[str]:
    if isinstance(value, MetaTensor):
        value = value.meta.get("filename_or_obj")
    if isinstance(value, os.PathLike) or (isinstance(value, str) and ("." in value or os.sep in value)):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from files_in(part)
