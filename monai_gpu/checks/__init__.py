"""Check a machine, or a user's chain against stock MONAI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai_gpu.checks.chains import Step
from monai_gpu.checks.machine import check_machine
from monai_gpu.checks.pipeline import check_pipeline
from monai_gpu.checks.report import Report
from monai_gpu.utils.devices import DeviceLike, resolve_device


def check(
    transforms: Step | Sequence[Step] | None = None,
    data: Sequence[Any] | None = None,
    *,
    device: DeviceLike = None,
    batch_size: int = 2,
    batches: int = 4,
    seed: int = 0,
) -> Report:
    """See that a chain gives the same batches here as in stock MONAI, and how much faster; or check this machine.

    Without a chain it checks each backend against the reference, and the loader's ordering under stress. Neither the
    chain nor the data is changed or reseeded.

    Args:
        transforms: a `Compose` or a list of transforms, with or without `CopyToDeviced`.
        data: items for the chain, as a MONAI `Dataset` takes them. The first `batch_size * batches` are used.
        device: where to run. None is the chain's own device, else the current accelerator, else the CPU.
        batch_size: items in a batch.
        batches: how many batches to compare and to time.
        seed: the seed that both sides get.

    Returns:
        A report that prints its findings. `passed` (also its truth value) says whether all went well, and `speedup`
        is stock MONAI's time over ours for the steps from the boundary on.

    Example:
        >>> from monai.transforms import RandFlipd
        >>> check([RandFlipd("image", prob=0.5)], [{"image": torch.rand(1, 16, 16)}]).passed
        True
    """
    if batch_size < 1 or batches < 1:
        raise ValueError(f"batch_size and batches must be at least 1, not {batch_size} and {batches}.")
    if device is not None and resolve_device(device).type == "meta":
        raise ValueError('The "meta" device holds no values to compare. Name a real one.')
    if transforms is None and data is None:
        return check_machine(resolve_device(device), seed)
    if transforms is None or data is None or isinstance(data, (dict, str)) or not len(data):
        raise ValueError('To check a chain, give it and a list of items: check(transforms, [{"image": "ct.nii.gz"}]).')
    return check_pipeline(transforms, data, device, batch_size, batches, seed)
