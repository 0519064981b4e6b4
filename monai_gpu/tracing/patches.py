"""Makes several samples of one, for crops with `num_samples`."""

from __future__ import annotations

from monai_gpu.core.planner import plan
from monai_gpu.tracing.context import Call, volumes_in
from monai_gpu.tracing.volume import Volume


def fan_out(call: Call, count: int) -> list[tuple[int, Volume]]:
    """Replace the call's sample by a list of `count` copies. Returns the copies of its images, with their numbers."""
    volumes = volumes_in(call.data)
    if count > 1 and any(map(_is_costly_to_repeat, volumes)):
        if call.context.lazy:
            call.context.merge(volumes)
        for volume in filter(_is_costly_to_repeat, volumes):
            call.context.settle(volume, "its patches share this work")
    if call.keys is None:
        call.data = [call.data.fork() for _ in range(count)]
        patches = list(enumerate(call.data))
    else:
        items = call.data.items()
        call.data = [{key: item.fork() if type(item) is Volume else item for key, item in items} for _ in range(count)]
        patches = [(index, sample[key]) for index, sample in enumerate(call.data) for _, key in call.keys]
    for index, patch in patches:
        if patch.metadata:
            patch.metadata.annotate(patch_index=index)
    return patches


def _is_costly_to_repeat(volume: Volume) -> bool:
    """Whether the volume's ops need more than one pass; a crop after them shrinks only the last."""
    return bool(volume.ops) and len(plan(volume.ops, tuple(volume.stored.shape), volume.stored.dtype)) > 1
