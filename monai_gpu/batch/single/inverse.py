"""Undoes a chain for samples that are not collated, and passes on the items that it leaves alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import monai.transforms as mt
from monai import config
from monai.data import MetaTensor, get_track_meta
from monai.transforms.utils import has_status_keys
from monai.utils import TraceStatusKeys

from monai_gpu.batch.single.runner import Stock, run_samples
from monai_gpu.batch.tracer import Tracer
from monai_gpu.lowering.post.walk import undo, with_arrays
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group


def can_undo(chain: mt.Compose, data: Any) -> bool:
    """Whether `data` is a sample, or a list of samples, that MONAI's inverse would accept."""
    samples = data if type(data) is list and chain.map_items else [data]
    if not (get_track_meta() and samples) or config.USE_META_DICT or chain.log_stats is not False:
        return False
    return is_sound(data) and all(isinstance(sample, Mapping | MetaTensor) for sample in samples)


def is_sound(data: Any) -> bool:
    """Whether no step met pending operations. If one did, MONAI's inverse refuses `data`."""
    return has_status_keys(data, TraceStatusKeys.PENDING_DURING_APPLY)[0]


def undo_samples(chain: Any, data: Any, backend: str | None = None) -> Any:
    """What the inverse of `chain` makes of `data`, for which `can_undo` holds."""

    def work(tracer: Tracer, group: Group) -> list[Group]:
        call = Call(None, group, tracer.context, tracer.fall_back)
        return [with_arrays(part, call) for part in undo(chain, group, call)]

    done = run_samples(data if type(data) is list else [data], work, Stock(Context(backend)))
    return done if type(data) is list else done[0]
