"""Undoes a chain for samples that are not collated, and passes on the items that it leaves alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import monai.transforms as mt
from monai import config
from monai.data import MetaTensor, get_track_meta
from monai.transforms.utils import has_status_keys
from monai.utils import TraceStatusKeys

from monai_gpu.batch.inverse.walk import with_arrays
from monai_gpu.batch.single.stretch import Stock
from monai_gpu.batch.tracer import Tracer
from monai_gpu.core.rows import FAILED_ROW, Each
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.utils.default_device import without_default_device
from monai_gpu.utils.streams import refuse_capture


def can_undo(chain: mt.Compose, data: Any) -> bool:
    """Whether `data` is a sample, or a list of samples, that MONAI's inverse would accept."""
    samples = data if type(data) is list and chain.map_items else [data]
    if not (get_track_meta() and samples) or config.USE_META_DICT or chain.log_stats is not False:
        return False
    return is_sound(data) and all(isinstance(sample, Mapping | MetaTensor) for sample in samples)


def is_sound(data: Any) -> bool:
    """Whether no step met pending operations. If one did, MONAI's inverse refuses `data`."""
    return has_status_keys(data, TraceStatusKeys.PENDING_DURING_APPLY)[0]


@without_default_device()
def undo_samples(data: Any, undo: Callable[[Group, Call], list[Group]], backend: str | None = None) -> Any:
    """What `undo` makes of `data`, for which `can_undo` holds."""
    refuse_capture()
    samples, stock = Each(data if type(data) is list else [data]), Stock(Context(backend), set(), False)
    group = Group(list(zip(range(len(samples)), strict=True)), samples)
    call = Call(None, group, stock.context, Tracer(stock, "sample {}".format).fall_back)
    try:
        done = [one for part in undo(group, call) for one in stock.finished(with_arrays(part, call), "").data]
    except Exception as error:
        vars(error).pop(FAILED_ROW, None)
        raise
    return done if type(data) is list else done[0]
