"""Runs lowerings on samples that are not collated: for `Compose`, for its inverse, and for a lone transform of ours."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import monai.transforms as mt
from monai import config
from monai.data import MetaTensor, get_track_meta
from monai.transforms.utils import has_status_keys
from monai.utils import TraceStatusKeys

from monai_gpu.core.rows import FAILED_ROW, Each
from monai_gpu.engine import guards
from monai_gpu.engine.fallback import Fallbacks
from monai_gpu.engine.materialize import as_lists, materialize_column
from monai_gpu.engine.runner import Runner
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Column, Group
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.devices import full_precision, without_default_device

Finish = Callable[[Hashable, Column, Context], list[Any]]
"""Gives the rows of a key's column. A bare image has the key None."""


def finish_volumes(key: Hashable, column: Column, context: Context) -> list[Any]:
    """New arrays for the items that a step acted on. The others are passed on."""
    return materialize_column(column, context) if isinstance(column, Volumes) else column


class SampleFallbacks(Fallbacks):
    """Runs a step that its lowering declined as `Compose` runs one that is not fused."""

    def __init__(self, context: Context, finish: Finish = finish_volumes) -> None:
        super().__init__(context, False, set())
        self._finish = finish

    def __call__(self, transform: Any, group: Group, reason: str, unpack: bool) -> Group:
        if not isinstance(transform, mt.Transform):  # an inverse or a `post_func`, which may write to any item
            return self.run(transform, super().finished(group, ""), "")
        guard = guards.Guard(guards.writes_metadata(transform), guards.writes_voxels(transform))
        options = {"lazy": False} if isinstance(transform, mt.LazyTrait) else {}
        with full_precision() if guards.computes_coordinates(transform) else nullcontext():
            return self.run(lambda sample: guards.mended(transform)(guard(sample), **options), group, "")

    def finished(self, group: Group, reason: str) -> Group:
        if group.private:
            return group
        return Group(group.paths, group.samples(lambda key, column: self._finish(key, column, self.context)), True)


def run_samples(samples: list[Any], work: Callable[[Runner, Group], list[Group]], fallbacks: Fallbacks) -> list[Any]:
    """What `work` makes of each sample: another, or a list of patches."""
    with without_default_device():
        try:
            group = Group.of(range(len(samples)), Each(samples))
            groups = work(Runner(fallbacks, "sample {}".format) if samples[1:] else Runner(fallbacks), group)
            rows = [row for group in groups for row in fallbacks.finished(group, "").data]
        except Exception as error:
            vars(error).pop(FAILED_ROW, None)
            raise
    return list(as_lists([path for group in groups for path in group.paths], rows, 1)[1])


def run_alone(lowering: Callable[..., None], transform: Any, sample: Any, finish: Finish = finish_volumes) -> Any:
    """Apply one of our own transforms."""

    def work(runner: Runner, group: Group) -> list[Group]:
        lowering(transform, Call(transform, group, runner.context))
        return [group]

    return run_samples([sample], work, SampleFallbacks(Context(), finish))[0]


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
    samples = data if type(data) is list else [data]
    done = run_samples(samples, lambda runner, group: runner.undo(chain, [group]), SampleFallbacks(Context(backend)))
    return done if type(data) is list else done[0]
