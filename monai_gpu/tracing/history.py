"""History records in the form that MONAI's inverses read. All are None where no history is kept."""

from __future__ import annotations

from functools import cache
from typing import Any

from monai_gpu.core.ops import Shape
from monai_gpu.tracing.metadata import Record
from monai_gpu.tracing.volume import Volume


def record(header: Record | None, size: Shape, extra: dict[str, Any] | None = None) -> Record | None:
    """The record of a step that met an image of `size`."""
    if header is None:
        return None
    if extra is None:
        return {**header, "orig_size": size, "lazy": False}
    return {**header, "orig_size": size, "lazy": False, "extra_info": extra}


def temporary(name: str, header: Record | None) -> Record | None:
    """The header of a transform that MONAI makes and drops within the step that has `header`."""
    return header and _temporary(name)


@cache
def _temporary(name: str) -> Record:
    return {"class": name, "id": "none", "tracing": True, "do_transforms": True}


def nest(header: Record | None, image: Volume, inner: Record | None) -> Record | None:
    """The record of a step around that of the transform which did its work. None is for a step that did not fire."""
    size = inner["orig_size"] if inner else image.shape[1:]
    return header and {**header, "orig_size": size, "lazy": False, "extra_info": inner or {}}


def push(image: Volume, entry: Record | None) -> None:
    if entry and image.metadata:
        image.metadata.records.append(entry)
