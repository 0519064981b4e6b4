"""Applies one of our own transforms to one sample, through its lowering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from monai_gpu.batch.materialize import materialize_column
from monai_gpu.core.rows import FAILED_ROW, Each
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.default_device import without_default_device
from monai_gpu.utils.streams import refuse_capture


@without_default_device()
def run_alone(
    lowering: Callable[..., None], transform: Any, sample: Any, finish: Callable[..., list[Any]] = materialize_column
) -> Any:
    """The result, or the list of patches. `finish` gives the rows of the transform's keys; others are passed on."""
    refuse_capture()
    group = Group([(0,)], Each([sample]))
    try:
        lowering(transform, call := Call(transform, group, Context()))
    except Exception as error:
        vars(error).pop(FAILED_ROW, None)
        raise
    columns = [finish(column, call.context) if isinstance(column, Volumes) else column for column in group.columns()]
    rows = (
        columns[0]
        if call.keys is None
        else [dict(zip(group.data, row, strict=True)) for row in zip(*columns, strict=True)] or [{}]
    )
    return rows if len(group.paths[0]) > 1 else rows[0]
