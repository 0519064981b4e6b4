"""From a user's dataset or loader to a `Trial` of a few of its batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import monai.data as md
import torch
from monai.transforms import Compose
from torch.utils.data import BatchSampler, IterableDataset, default_collate

from monai_gpu.checks.chains import place_boundaries, with_steps
from monai_gpu.checks.copies import Copier
from monai_gpu.checks.errors import ChainError, one_line
from monai_gpu.checks.trials import OF_WORKERS, OPTIONS, Trial, copy_budget, seeded
from monai_gpu.data.dataloader import DataLoader, ThreadDataLoader
from monai_gpu.data.datasets.members import datasets_in
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.steps import is_plain
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.memory import parse_size

_MOST_DRAWN = 20_000  # batches of a sampler, which may have no end


def make_trial(
    source: Any, device: DeviceLike, batch_size: int | None, workers: int | None, count: int, seed: int, scratch: Path
) -> Trial:
    """Of a dataset or a loader. `batch_size` and `workers` override the loader's."""
    loader = source
    if not isinstance(source, torch.utils.data.DataLoader):
        loader = torch.utils.data.DataLoader(source, batch_size or 2)
    dataset, batch_size = loader.dataset, batch_size or loader.batch_size
    is_stream = isinstance(dataset, IterableDataset)
    _refuse_iterators(loader)
    if is_stream:
        batches, length = [[None] * (batch_size or 1)] * count, None
    else:
        batches, length = _draw_batches(loader, batch_size, count, seed, scratch)
        batch_size = batch_size or (len(batches[0]) if loader.batch_sampler is not None else None)

    copier = Copier(scratch, copy_budget())
    private = copier.dataset(dataset, () if is_stream else itertools.chain(*batches))
    is_ours = isinstance(loader, DataLoader | ThreadDataLoader)
    options = {name: getattr(loader, name) for name in OPTIONS if is_ours}
    if options.get("device_cache") and length:  # the same share of the items is to fit
        share = min(len(batches) / length, 1)
        options["device_cache"] = round(parse_size(options["device_cache"], "device_cache") * share)
    arguments = _arguments_of(loader, batch_size, workers)
    has_threads = type(arguments["multiprocessing_context"]).__module__ == md.ThreadDataLoader.__module__
    if has_threads:
        arguments["multiprocessing_context"] = None
    options["use_thread_workers"] = (
        has_threads or (is_ours and loader.use_thread_workers)
    ) and not copier.shares_arrays
    steps = _as_chain(clone_chain(loader.device_transform)) if is_ours else None
    whole = with_steps(Compose(), [*copier.chains, *([] if steps is None else [steps])])
    device = place_boundaries(whole, loader.device if device is None and is_ours else device)
    trial = Trial(
        private, copier.chains, batches, length, batch_size, arguments, options, steps, device, seed, scratch,
        int(copier.shares_arrays),
    )  # fmt: skip
    try:
        for chain in trial.all_chains:
            check_limits(chain)
        with trial.copied() as twin, twin.isolated():
            twin.ours([]).close()
    except (ValueError, TypeError) as error:
        raise ChainError(one_line(error)) from error
    trial.fill(on_disk=False)
    return trial


def _refuse_iterators(loader: Any) -> None:
    held = [value for one in datasets_in(loader.dataset) for value in vars(one).values()]
    sources = [loader.dataset, *held] if isinstance(loader.dataset, IterableDataset) else []
    if any(isinstance(one, Iterator) for one in (*sources, loader.sampler, loader.batch_sampler)):
        raise ChainError("the loader reads from an iterator, which a check would use up; give it a list of some items")


def _draw_batches(
    loader: Any, batch_size: int | None, count: int, seed: int, scratch: Path
) -> tuple[list[Any], int | None]:
    """Batches from all over one epoch, as a partial cache holds only the first items, and the epoch's length."""
    copier = Copier(scratch, 0)
    sampler = copier.whole(loader.sampler)
    if loader.batch_sampler is not None and batch_size == loader.batch_size:
        sampler = copier.whole(loader.batch_sampler)
    else:
        sampler = BatchSampler(sampler, batch_size or 1, loader.drop_last)
    with seeded(seed, sampler):
        epoch = [list(batch) for batch in itertools.islice(sampler, _MOST_DRAWN)]
    if not epoch:
        raise ChainError("there is no batch to check: the dataset is empty, or drop_last leaves nothing of it")
    length = len(epoch)
    if length == _MOST_DRAWN and isinstance(sampler, Sized):
        with suppress(TypeError):
            length = len(sampler)
    count = min(count, len(epoch))
    return [epoch[place * len(epoch) // count] for place in range(count)], length


def _arguments_of(loader: Any, batch_size: int | None, workers: int | None) -> dict[str, Any]:
    arguments = {name: getattr(loader, name) for name in (*OF_WORKERS, "pin_memory")}
    arguments["num_workers"] = loader.num_workers if workers is None else workers
    if isinstance(loader.dataset, IterableDataset):
        arguments["drop_last"] = loader.drop_last
    collate, init = (vars(loader).get(name) for name in ("collate_fn", "worker_init_fn"))  # not our wrappers
    is_default = collate is default_collate or (batch_size and loader.batch_sampler is None)
    arguments["collate_fn"] = md.list_data_collate if is_default else collate
    return arguments if init is None else arguments | {"worker_init_fn": init}


def _as_chain(steps: Any) -> Compose | None:
    if steps is None or is_plain(steps):
        return steps
    return with_steps(Compose(), steps if isinstance(steps, list | tuple) else [steps])
