"""A user's loader, reduced to a few of its batches, from which both MONAI's loader and ours can be built."""

from __future__ import annotations

import copy
import itertools
import random
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import monai.data as md
import numpy as np
import torch
from monai.transforms import Compose, apply_transform
from torch.utils.data import BatchSampler, IterableDataset, default_collate
from torch.utils.data import DataLoader as TorchLoader

from monai_gpu.checks.chains import as_monais, describe_item, map_steps, place_boundaries, run_steps, with_steps
from monai_gpu.checks.copies import Copier, Edit, unchanged
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.data.datasets.members import datasets_in, head_of, locate_all, record_of
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.single.compose import fusing
from monai_gpu.engine.steps import is_plain
from monai_gpu.tracing.chains import steps_in
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.transforms.device import Boundary, defer_copies
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.errors import InputError, one_line
from monai_gpu.utils.generators import generators_kept
from monai_gpu.utils.memory import free_host_bytes, parse_size

OF_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order")
OPTIONS = set(DataLoader.option_names()) - {"device", "device_transform", "repeats"}
_MOST_COPIED = 2**31  # bytes
_MOST_DRAWN = 20_000  # batches of a sampler, which may have no end
_MOST_NAMES = 4


class OutOfTimeError(Exception):
    """The deadline passed before a timing had a figure."""


@dataclass(frozen=True)
class Trial:
    """A private dataset, and the arguments of its loaders.

    Attributes:
        chains: the dataset's outermost transforms.
        batches: the indices of each batch to read. For an iterable dataset only their number counts.
        length: the batches in a real epoch, if that is known.
        batch_size: None if items are not batched.
        arguments: those that both loaders take, with `num_workers`.
        options: those that only ours takes.
        device_transform: ours runs it on the device, and MONAI's on each item before collating.
        least_workers: 1 if the dataset shares arrays with the user's, so that it must be read in another process.
    """

    dataset: Any
    chains: list[Any]
    batches: list[Any]
    length: int | None
    batch_size: int | None
    arguments: dict[str, Any]
    options: dict[str, Any]
    device_transform: Compose | None
    device: torch.device
    seed: int
    scratch: Path
    least_workers: int = 0

    @property
    def workers(self) -> int:
        return max(int(self.arguments["num_workers"]), self.least_workers)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def indices(self) -> list[Any]:
        return [] if self.is_stream else [index for batch in self.batches for index in batch]

    @property
    def all_chains(self) -> list[Any]:
        return [*self.chains, *([] if self.device_transform is None else [self.device_transform])]

    @property
    def all_steps(self) -> list[Any]:
        return [step for chain in self.all_chains for step in steps_in(chain)]

    def having(self, **values: Any) -> Trial:
        """With other arguments or options."""
        options = {name: values.pop(name) for name in list(values) if name in OPTIONS}
        return replace(self, arguments=self.arguments | values, options=self.options | options)

    @contextmanager
    def copied(self, edit: Edit = unchanged, arrays: bool = False) -> Iterator[Trial]:
        """With a dataset of its own, whose chains have been through `edit`. Its cache on disk lasts for the block."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            copier = Copier(Path(scratch), copy_budget() if arrays else 0, edit)
            dataset = copier.dataset(self.dataset, self.indices)
            steps = None if self.device_transform is None else clone_chain(edit(self.device_transform))
            yield replace(self, dataset=dataset, chains=copier.chains, device_transform=steps, scratch=Path(scratch))

    def as_stock(self, edit: Edit = unchanged, arrays: bool = False) -> AbstractContextManager[Trial]:
        """A copy with MONAI's `Compose` for ours, whose boundaries leave the data on the host."""
        return self.copied(lambda chain: as_monais(clone_chain(map_steps(edit(chain), _on_host))), arrays)

    def isolated(self) -> AbstractContextManager[None]:
        """Seed the global generators, and afterwards put them back, with all others that the loaders can reach."""
        return seeded(self.seed, self.dataset, self.device_transform, self.arguments)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Around MONAI's loader. Its errors name no item, so the items go through the steps again, one at a time."""
        try:
            yield
        except OutOfTimeError:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # stops its workers, which the collector would wait 5 s for
            names = []
            for member, index in locate_all(self.dataset, self.indices):
                record, chain = record_of(member, index), head_of(member)
                names.append(describe_item(record, index))
                if isinstance(member, md.Dataset) and record is not None and chain is not None:
                    with self.isolated():
                        run_steps(chain, copy.deepcopy(record), names[-1])
            names, cause = list(dict.fromkeys(names)) or [type(self.dataset).__name__], one_line(error)
            items = ", ".join(names[:_MOST_NAMES]) + (", ..." if names[_MOST_NAMES:] else "")
            is_uneven = "equal size" in cause or "not resizable" in cause  # a worker's error says the latter
            hint = "; crop or pad to one size, or use batch size 1" if is_uneven else ""
            raise InputError(f"{items}: stock MONAI cannot make a batch of these ({cause}){hint}") from error

    def fill(self, on_disk: bool = True) -> None:
        """Put the items into the dataset's caches, as an earlier epoch would have."""
        caches = [one for one in datasets_in(self.dataset) if isinstance(one, md.CacheDataset | md.PersistentDataset)]
        in_memory = [one for one in caches if isinstance(one, md.CacheDataset)]
        is_short = any(item is None for one in in_memory for item in one._cache)
        if is_short or (on_disk and len(in_memory) < len(caches)):
            with self.isolated(), defer_copies(), ExitStack() as stack:
                for one in caches:
                    if is_plain(one.transform):
                        stack.enter_context(mock.patch.object(one, "transform", fusing(one.transform)))
                # The loader places its boundary by the size of a cache's first item.
                for dataset, index in [*((one, 0) for one in in_memory), *((self.dataset, at) for at in self.indices)]:
                    with suppress(Exception):  # the comparison reports what fails
                        dataset[index]

    def ours(self, tasks: list[Any]) -> DataLoader:
        arguments = self._arguments(tasks) | self.options
        return DataLoader(self.dataset, device=self.device, device_transform=self.device_transform, **arguments)

    def stock(self, tasks: list[Any]) -> md.DataLoader:
        arguments = self._arguments(tasks)
        if self.device_transform is not None:
            is_batch = self.batch_size is not None
            arguments["collate_fn"] = partial(_finish, self.device_transform, is_batch, arguments["collate_fn"])
        if self.options["use_thread_workers"] and self.workers:
            return md.ThreadDataLoader(self.dataset, use_thread_workers=True, **arguments)
        return md.DataLoader(self.dataset, **arguments)

    def tasks(self, count: int) -> list[Any]:
        """What a sampler gives for `count` batches. They repeat if that is more than the trial has."""
        batches = itertools.islice(itertools.cycle(self.batches), count)
        return list(itertools.chain(*batches) if self._are_even else batches)

    def _arguments(self, tasks: list[Any]) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if self.workers or name not in OF_WORKERS}
        arguments |= {"num_workers": self.workers, "generator": torch.Generator().manual_seed(self.seed)}
        if self.workers > self.arguments["num_workers"] and sys.platform == "linux":
            arguments["multiprocessing_context"] = "fork"  # the user has no workers, so their dataset need not pickle
        if self.is_stream:
            return arguments | {"batch_size": self.batch_size}
        if self._are_even:  # as the user's loader has it, since ours places its boundary by the batch size
            return arguments | {"sampler": tasks, "batch_size": self.batch_size}
        return arguments | {"batch_sampler": tasks}

    @property
    def _are_even(self) -> bool:
        return all(len(batch) == (self.batch_size or 1) for batch in self.batches)


@contextmanager
def seeded(seed: int, *roots: Any) -> Iterator[None]:
    """Seed the global generators for the block. They, and all that `roots` reach, are put back afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with generators_kept(*roots), torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        yield


def _on_host(step: Any) -> Any:
    if isinstance(step, Boundary):
        step = clone_chain(step)
        step.device = "cpu"
    return step


def _finish(chain: Compose, is_batch: bool, collate: Any, items: Any) -> Any:
    def finish(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(chain(part) if getattr(part, "ndim", 0) > 2 else part for part in item)
        return item if item is None else apply_transform(chain, item, map_items=False)

    return collate(list(map(finish, items)) if is_batch else finish(items))


def copy_budget() -> float:
    return min(_MOST_COPIED, free_host_bytes() / 8)


def make_trial(
    source: Any, device: DeviceLike, batch_size: int | None, workers: int | None, count: int, seed: int, scratch: Path
) -> Trial:
    """Of a dataset or a loader. `batch_size` and `workers` override the loader's."""
    loader: Any = source if isinstance(source, TorchLoader) else TorchLoader(source, batch_size or 2)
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
    is_ours = isinstance(source, DataLoader)
    options = {name: getattr(loader, name) for name in OPTIONS if is_ours}
    if options.get("device_cache") and length:  # the same share of the items is to fit
        share = min(len(batches) / length, 1)
        options["device_cache"] = round(parse_size(options["device_cache"], "device_cache") * share)
    arguments = _arguments_of(loader, batch_size, workers)
    has_threads = type(arguments["multiprocessing_context"]).__module__ == md.ThreadDataLoader.__module__
    if has_threads:
        arguments["multiprocessing_context"] = None
    options["use_thread_workers"] = (has_threads or options.get("use_thread_workers")) and not copier.shares_arrays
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
        raise InputError(one_line(error)) from error
    trial.fill(on_disk=False)
    return trial


def _refuse_iterators(loader: Any) -> None:
    held = [value for one in datasets_in(loader.dataset) for value in vars(one).values()]
    sources = [loader.dataset, *held] if isinstance(loader.dataset, IterableDataset) else []
    if any(isinstance(one, Iterator) for one in (*sources, loader.sampler, loader.batch_sampler)):
        raise InputError("the loader reads from an iterator, which a check would use up; give it a list of some items")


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
        raise InputError("there is no batch to check: the dataset is empty, or drop_last leaves nothing of it")
    if type(sampler) is BatchSampler:  # a short last batch is filled up, as it is timed for all others
        epoch[-1] = (epoch[-1] + epoch[0] * sampler.batch_size)[: sampler.batch_size]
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
