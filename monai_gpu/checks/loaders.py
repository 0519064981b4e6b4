"""Run a user's dataset in MONAI's `DataLoader` and in ours, and compare batches and speed."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monai_gpu.checks.advice import report_speed
from monai_gpu.checks.chains import flat_copy, map_steps
from monai_gpu.checks.copies import empty_cache
from monai_gpu.checks.errors import ChainError, one_line
from monai_gpu.checks.parity import report_parity, without_mixing
from monai_gpu.checks.report import Report
from monai_gpu.checks.sampling import make_trial
from monai_gpu.checks.trials import Trial
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.utils.devices import DeviceLike


def check_loader(
    source: Any, device: DeviceLike, batch_size: int | None, workers: int | None, count: int, seed: int, seconds: float
) -> Report:
    report = Report()
    with tempfile.TemporaryDirectory(prefix="monai_gpu_") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial = make_trial(source, device, batch_size, workers, count, seed, Path(scratch))
        _describe(report, trial)
        try:
            report_parity(report, trial)
            report.add("batches", f"{'equal to' if report.passed else 'differ from'} MONAI's", report.passed)
            if report.passed:
                with trial.copied(partial(map_steps, change=without_mixing)) as unmixed:
                    report_speed(report, unmixed, seconds)
                with trial.copied(arrays=True) as ours, ours.isolated(), ours.ours([]) as loader:
                    report.plan = loader.explain([] if trial.least_workers else None)  # None reads in this process
        except ChainError:
            raise
        except Exception as error:
            report.add("values", f"monai_gpu fails where stock MONAI does not: {one_line(error)}", False)
    return report


def check_chain(steps: Any, data: Sequence[Any], device: DeviceLike, batch_size: int, count: int, seed: int) -> Report:
    """As a loader without workers, on a cache of the first items. They repeat if they are too few."""
    chain = flat_copy(steps.transforms if isinstance(steps, BatchCompose) else steps)
    chain.lazy = getattr(steps, "lazy", False)
    items = [data[index] for index in range(min(len(data), batch_size * count))]
    order = [index % len(items) for index in range(batch_size * count)]
    loader = torch.utils.data.DataLoader(empty_cache(items, chain), batch_size, sampler=order)
    report = check_loader(loader, device, None, None, count, seed, 0)
    if report.plan:
        report.add("plan", report.plan)
    return report


def _describe(report: Report, trial: Trial) -> None:
    whole = f" of {trial.length:,}" if trial.length else ""
    settings = f"batch_size={trial.batch_size}, num_workers={trial.workers}, device={trial.device}"
    report.add("data", f"{len(trial.batches)}{whole} batches of a {type(trial.dataset).__name__}; {settings}")
    if trial.workers > trial.arguments["num_workers"]:
        report.add(
            "note", "The dataset's arrays are too large to copy, and steps may write to them: a worker reads it."
        )
    if trial.options.get("lazy") or any(getattr(chain, "lazy", False) is not False for chain in trial.chains):
        report.add("note", "The chain is lazy. It is compared eagerly, since lazy results differ by design.")
