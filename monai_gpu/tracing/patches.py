"""Makes several rows of each one, for crops with `num_samples`."""

from __future__ import annotations

from typing import Any

import numpy as np
from monai.apps.detection.transforms.dictionary import RandCropBoxByPosNegLabeld
from monai.transforms import MultiSampleTrait

from monai_gpu.core.planner import plan
from monai_gpu.core.rows import Each, first
from monai_gpu.core.stages import Upload
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.volumes import Volumes


def makes_patches(transform: Any) -> bool:
    """Whether `transform` makes a list of a sample. MONAI's crop of boxes lacks the trait that says so."""
    return isinstance(transform, MultiSampleTrait | RandCropBoxByPosNegLabeld)


def repeat_rows(call: Call, count: int) -> None:
    """Repeat each row of the call's group `count` times."""
    group = call.group
    if count > 1 and any(map(_is_costly_to_repeat, group.volumes())):
        call.context.end_runs(group.volumes())
        for volumes in filter(_is_costly_to_repeat, group.volumes()):
            call.context.settle(volumes, "its patches share this work")
    group.data = group.data_of(np.arange(call.count).repeat(count))
    group.paths = [(*path, patch) for path in group.paths for patch in range(count)]


def fan_out(call: Call, count: int) -> list[Volumes]:
    """`repeat_rows` for a crop. Returns the repeated images, each of which notes its number."""
    repeat_rows(call, count)
    images = [image for _, _, image in call.items()]
    for image in images:
        if image.metadata:
            image.metadata.annotate("patch_index", Each(list(range(count)) * call.count))
    return images


def _is_costly_to_repeat(volumes: Volumes) -> bool:
    """Whether a row's ops need more than one pass; a crop after them shrinks only the last."""
    if not volumes.has_ops():
        return False
    stages = plan(volumes.resolved(), volumes.count, first(volumes.device))
    return sum(stage.mask.bit_count() for stage in stages if type(stage) is not Upload) > volumes.count
