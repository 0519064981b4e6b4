"""Check a machine, or a user's loader, dataset or chain against stock MONAI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from monai_gpu.checks.loaders import check_chain, check_loader
from monai_gpu.checks.machine import check_machine
from monai_gpu.checks.report import Report
from monai_gpu.data.continuous import ContinuousDataLoader
from monai_gpu.utils.devices import DeviceLike, resolve_device


def check(
    transforms: Any = None,
    data: Sequence[Any] | None = None,
    *,
    device: DeviceLike = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    batches: int = 4,
    seed: int = 0,
    seconds: float = 120,
) -> Report:
    """See whether `monai_gpu.DataLoader` gives MONAI's batches, how much faster, and which change would gain most.

    Given a chain and items, it caches them and compares the remaining steps. Given nothing, it checks this machine:
    each backend against the reference, and the loader's ordering under stress. Nothing that it is given is changed or
    reseeded.

    Args:
        transforms: a loader (MONAI's, torch's or ours) or a dataset; or, with `data`, a `Compose` or a list of steps.
        data: items for a chain, as a MONAI `Dataset` takes them. The first `batch_size * batches` are used.
        device: where to run. None is the loader's or the chain's own, else the current accelerator, else the CPU.
        batch_size: items in a batch. None is the loader's, or else 2.
        num_workers: of both loaders. None is the loader's, or else 0.
        batches: how many different batches to compare and to time.
        seed: the seed that both sides get.
        seconds: the most to spend on timing changes to the loader. With 0 there is no advice.

    Returns:
        A report that prints its findings. `passed` (also its truth value) says whether all went well, `speedup` is
        stock MONAI's time over ours, and `advice` is the change that gained most, or None.

    Example:
        >>> from monai.data import Dataset
        >>> from monai.transforms import RandFlipd
        >>> check(Dataset([{"image": torch.rand(1, 16, 16)}], RandFlipd("image", prob=0.5)), seconds=0).passed
        True
    """
    if (batch_size is not None and batch_size < 1) or batches < 1:
        raise ValueError(f"batch_size and batches must be at least 1, not {batch_size} and {batches}.")
    if (num_workers or 0) < 0 or not 0 <= seconds < float("inf"):
        raise ValueError(f"num_workers and seconds must be finite and at least 0, not {num_workers} and {seconds}.")
    if device is not None and resolve_device(device).type == "meta":
        raise ValueError('The "meta" device holds no values to compare. Name a real one.')
    if transforms is None and data is None:
        return check_machine(resolve_device(device), seed)
    if isinstance(transforms, ContinuousDataLoader):
        raise ValueError("The batches of a ContinuousDataLoader depend on timing. Check its dataset instead.")
    if _is_source(transforms):
        if data is not None:
            raise ValueError("A dataset or loader has its items already, so leave `data` out.")
        return check_loader(transforms, device, batch_size, num_workers, batches, seed, seconds)
    if transforms is None or data is None or isinstance(data, (dict, str)) or not len(data):
        raise ValueError(
            'Give a loader, a dataset, or a chain and a list of items: check(transforms, [{"image": "ct.nii.gz"}]).'
        )
    if num_workers is not None:
        raise ValueError("num_workers needs a loader or a dataset: check(Dataset(data, transforms), num_workers=4).")
    return check_chain(transforms, data, device, batch_size or 2, batches, seed)


def _is_source(item: Any) -> bool:
    if isinstance(item, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        return True
    is_other = callable(item) or isinstance(item, list | tuple | dict | str)
    return not is_other and hasattr(item, "__getitem__") and hasattr(item, "__len__")
