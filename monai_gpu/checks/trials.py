"""A user's loader, reduced to a few of its batches, from which both MONAI's loader and ours can be built."""

from __future__ import annotations

import copy
import itertools
import random
import sys
import tempfile
from collections.abc import Iterator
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
from torch.utils.data import IterableDataset

from monai_gpu.checks.chains import as_monais, describe_item, map_steps, run_steps
from monai_gpu.checks.copies import Copier, Edit, unchanged
from monai_gpu.checks.errors import OutOfTimeError, stock_failure
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.data.datasets.members import datasets_in, head_of, locate_all, record_of
from monai_gpu.engine.single.compose import fusing
from monai_gpu.engine.steps import is_plain
from monai_gpu.tracing.chains import steps_in
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.transforms.device import Boundary, defer_copies
from monai_gpu.utils.generators import generators_kept
from monai_gpu.utils.memory import free_host_bytes

OF_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order")
OPTIONS = ("device_cache", "buffer_size", "lazy", "strict", "backend", "track_meta", "memory_format")
_MOST_COPIED = 2**31  # bytes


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
        options = {name: values.pop(name) for name in list(values) if name in (*OPTIONS, "use_thread_workers")}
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
            names = []
            for member, index in locate_all(self.dataset, self.indices):
                record, chain = record_of(member, index), head_of(member)
                names.append(describe_item(record, index))
                if isinstance(member, md.Dataset) and record is not None and chain is not None:
                    with self.isolated():
                        run_steps(chain, copy.deepcopy(record), names[-1])
            raise stock_failure(names or [type(self.dataset).__name__], error) from error

    def fill(self, on_disk: bool = True) -> None:
        """Put the items into the dataset's caches, as an earlier epoch would have."""
        caches = [one for one in datasets_in(self.dataset) if isinstance(one, md.CacheDataset | md.PersistentDataset)]
        if any(
            any(item is None for item in one._cache) if isinstance(one, md.CacheDataset) else on_disk for one in caches
        ):
            with self.isolated(), defer_copies(), ExitStack() as stack:
                for one in caches:
                    if is_plain(one.transform):
                        stack.enter_context(mock.patch.object(one, "transform", fusing(one.transform)))
                for index in self.indices:
                    with suppress(Exception):  # the comparison reports what fails
                        self.dataset[index]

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
        return [batch[0] if self.batch_size is None else batch for batch in batches]

    def _arguments(self, tasks: list[Any]) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if self.workers or name not in OF_WORKERS}
        arguments |= {"num_workers": self.workers, "generator": torch.Generator().manual_seed(self.seed)}
        if self.workers > self.arguments["num_workers"] and sys.platform == "linux":
            arguments["multiprocessing_context"] = "fork"  # the user has no workers, so their dataset need not pickle
        if self.is_stream:
            return arguments | {"batch_size": self.batch_size}
        return arguments | ({"batch_sampler": tasks} if self.batch_size else {"sampler": tasks, "batch_size": None})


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
