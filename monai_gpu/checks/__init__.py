"""Check a machine, or a user's loader, dataset or chain against stock MONAI."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from monai_gpu.checks.advice import report_speed
from monai_gpu.checks.compare import Report
from monai_gpu.checks.copies import empty_cache, flat_copy
from monai_gpu.checks.machine import example_chain, report_machine
from monai_gpu.checks.parity import report_parity
from monai_gpu.checks.trials import Trial, make_trial
from monai_gpu.data.continuous import ContinuousDataLoader
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.engine.steps import is_mixing
from monai_gpu.utils.devices import DeviceLike, resolve_device
from monai_gpu.utils.errors import InputError, one_line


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
    each backend against the reference, the loader's ordering under stress, and a typical chain. Nothing that it is
    given is changed or reseeded.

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
    report, is_machine = Report(), transforms is None and data is None
    if is_machine:
        report_machine(report, device := resolve_device(device))
        (transforms, data), batches = example_chain(device), 2
    source = _source(transforms, data, batch_size or 2, batches, num_workers)
    with tempfile.TemporaryDirectory(prefix="monai_gpu_") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial = make_trial(source, device, batch_size, num_workers, batches, seed, Path(scratch))
        if data is not None:  # with an option for the device's steps, even a short chain on small images is fused
            trial, seconds = trial.having(memory_format=torch.contiguous_format), 0
        _describe(report, trial)
        try:
            if report_parity(report, trial):
                report_speed(report, trial.without(is_mixing), seconds)
                with trial.running(arrays=True) as ours, ours.ours([]) as loader:
                    report.plan = loader.explain([] if trial.least_workers else None)  # None reads in this process
        except InputError:
            raise
        except Exception as error:
            report.add("values", f"monai_gpu fails where stock MONAI does not: {one_line(error)}", False)
    if data is not None and report.plan and not is_machine:
        report.add("plan", report.plan)
    return report


def _source(given: Any, data: Sequence[Any] | None, batch_size: int, batches: int, workers: int | None) -> Any:
    """A dataset or a loader. For a chain that is one without workers, on a cache of the first items."""
    if isinstance(given, ContinuousDataLoader):
        raise ValueError("The batches of a ContinuousDataLoader depend on timing. Check its dataset instead.")
    is_other = callable(given) or isinstance(given, list | tuple | dict | str)
    is_indexed = not is_other and hasattr(given, "__getitem__") and hasattr(given, "__len__")
    if is_indexed or isinstance(given, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        if data is not None:
            raise ValueError("A dataset or loader has its items already, so leave `data` out.")
        return given
    if given is None or data is None or isinstance(data, (dict, str)) or not len(data):
        raise ValueError(
            'Give a loader, a dataset, or a chain and a list of items: check(transforms, [{"image": "ct.nii.gz"}]).'
        )
    if workers is not None:
        raise ValueError("num_workers needs a loader or a dataset: check(Dataset(data, transforms), num_workers=4).")
    chain = flat_copy(given.transforms if isinstance(given, BatchCompose) else given)
    chain.lazy = getattr(given, "lazy", False)
    items = [data[index] for index in range(min(len(data), batch_size * batches))]
    order = [index % len(items) for index in range(batch_size * batches)]
    return torch.utils.data.DataLoader(empty_cache(items, chain), batch_size, sampler=order)


def _describe(report: Report, trial: Trial) -> None:
    whole = f" of {trial.length:,}" if trial.length else ""
    settings = f"batch_size={trial.arguments['batch_size']}, num_workers={trial.workers}, device={trial.device}"
    report.add("data", f"{len(trial.batches)}{whole} batches of a {type(trial.dataset).__name__}; {settings}")
    if trial.workers > trial.arguments["num_workers"]:
        report.add("note", "A worker reads the dataset, as its arrays are too large to copy and steps may change them.")
    if trial.arguments.get("lazy") or any(getattr(chain, "lazy", False) is not False for chain in trial.chains):
        report.add("note", "The chain is lazy. It is compared eagerly, since lazy results differ by design.")
