"""A user's loader, reduced to a few of its batches, from which both MONAI's loader and ours can be built."""

from __future__ import annotations

import copy
import itertools
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import length_hint
from pathlib import Path
from typing import Any
from unittest import mock

import monai.data as md
import torch
from monai.transforms import Compose, apply_transform
from torch.utils.data import BatchSampler, IterableDataset, default_collate
from torch.utils.data import DataLoader as TorchLoader

from monai_gpu.checks.copies import Copier, Edit, Step, as_monais, place_boundaries, run_steps, with_steps
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.data.datasets.members import datasets_in, files_in, head_of, locate_all, record_of
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.single.compose import fusing
from monai_gpu.tracing.chains import is_plain, steps_in
from monai_gpu.transforms.device import defer_copies
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.errors import InputError, one_line
from monai_gpu.utils.generators import GLOBAL, generators_kept, reseed
from monai_gpu.utils.memory import free_host_bytes, parse_size

_OF_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order")
_OPTIONS = set(DataLoader.option_names()) - {"repeats"}
_MOST_COPIED = 2**31  # bytes
_MOST_DRAWN = 20_000  # batches of a sampler, which may have no end
_MOST_NAMES = 4


class OutOfTimeError(BaseException):
    """The deadline passed before a timing had a figure. Like an interrupt, it is no failure of what was timed."""


@dataclass(frozen=True, eq=False)
class Trial:
    """A private dataset, and the arguments of its loaders.

    Attributes:
        device_transform: ours runs it on the device, and MONAI's on each item before collating.
        chains: the dataset's outermost transforms, and then the `device_transform`.
        batches: the indices of each batch to read. For an iterable dataset only their number counts.
        length: the batches in a real epoch, if that is known.
        arguments: of our loader. MONAI's gets those that it has. `batch_size` is None if items are not batched.
        least_workers: 1 if the dataset shares arrays with the user's, so that it must be read in another process.
    """

    dataset: Any
    device_transform: Compose | None
    chains: list[Any]
    batches: list[Any]
    length: int | None
    arguments: dict[str, Any]
    seed: int
    scratch: Path
    least_workers: int

    @property
    def device(self) -> torch.device:
        return torch.device(self.arguments["device"])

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
    def steps(self) -> list[Any]:
        return [step for chain in self.chains for step in steps_in(chain)]

    def having(self, **arguments: Any) -> Trial:
        return replace(self, arguments=self.arguments | arguments)

    def edited(self, edit: Edit | None = None, budget: float = 0) -> Trial:
        """With a dataset of its own, whose chains have been through `edit`. It shares the arrays beyond `budget`."""
        copier = Copier(self.scratch, budget, edit)
        dataset = copier.dataset(self.dataset, self.indices)
        return replace(self, dataset=dataset, device_transform=copier(self.device_transform), chains=copier.chains)

    def without(self, test: Callable[[Step], bool], keep_places: bool = True) -> Trial:
        """Without the steps that pass `test`, however deeply nested. An empty chain keeps the place of each."""

        def edit(step: Step) -> Step:
            if isinstance(step, Compose):
                return with_steps(step, (edit(one) for one in step.transforms if keep_places or not test(one)))
            return Compose() if test(step) else step

        return self.edited(edit)

    @contextmanager
    def running(self, arrays: bool = False, edit: Edit | None = None) -> Iterator[Trial]:
        """A copy to read from, with seeded generators. What it caches on disk lasts for the block."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            twin = replace(self, scratch=Path(scratch)).edited(edit, _copy_budget() if arrays else 0)
            with twin.isolated():
                yield twin

    def isolated(self) -> AbstractContextManager[None]:
        """Seed the global generators, and afterwards put them back, with all others that the loaders can reach."""
        return seeded(self.seed, self.dataset, self.device_transform, self.arguments)

    @contextmanager
    def running_stock(self, arrays: bool = False) -> Iterator[Trial]:
        """As `running`, with MONAI's `Compose` for ours, and boundaries that leave the data on the host."""
        with self.running(arrays, as_monais) as stock:
            place_boundaries(stock.steps, "cpu")
            try:
                yield stock
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # stops its workers, which the collector would wait 5 s for
                raise InputError(stock._explain(one_line(error))) from error

    def _explain(self, cause: str) -> str:
        """MONAI's errors name no item, so the items go through the steps again, one at a time. That may raise."""
        names = []
        for member, index in locate_all(self.dataset, self.indices):
            record, chain = record_of(member, index), head_of(member)
            names.append(next(files_in(record), f"item {index}"))
            if isinstance(member, md.Dataset) and record is not None and chain is not None:
                with self.isolated():
                    run_steps(chain, copy.deepcopy(record), names[-1])
        names = list(dict.fromkeys(names)) or [type(self.dataset).__name__]
        items = ", ".join(names[:_MOST_NAMES]) + (", ..." if names[_MOST_NAMES:] else "")
        is_uneven = "equal size" in cause or "not resizable" in cause  # a worker's error says the latter
        hint = "; crop or pad to one size, or use batch size 1" if is_uneven else ""
        return f"{items}: stock MONAI cannot make a batch of these ({cause}){hint}"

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
        return DataLoader(self.dataset, device_transform=self.device_transform, **self._arguments(tasks))

    def stock(self, tasks: list[Any]) -> AbstractContextManager[md.DataLoader]:
        """MONAI's loader, for a `with` block as ours is."""
        arguments = {name: value for name, value in self._arguments(tasks).items() if name not in _OPTIONS}
        if self.device_transform is not None:
            is_batch = self.arguments["batch_size"] is not None
            arguments["collate_fn"] = partial(_finish, self.device_transform, is_batch, arguments["collate_fn"])
        if self.arguments["use_thread_workers"] and self.workers:
            return nullcontext(md.ThreadDataLoader(self.dataset, use_thread_workers=True, **arguments))
        return nullcontext(md.DataLoader(self.dataset, **arguments))

    def tasks(self, count: int) -> list[Any]:
        """What a sampler gives for `count` batches. They repeat if that is more than the trial has."""
        batches = itertools.islice(itertools.cycle(self.batches), count)
        return list(itertools.chain(*batches) if self._are_even else batches)

    def _arguments(self, tasks: list[Any]) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if self.workers or name not in _OF_WORKERS}
        arguments |= {"num_workers": self.workers, "generator": torch.Generator().manual_seed(self.seed)}
        if self.workers > self.arguments["num_workers"] and sys.platform == "linux":
            arguments["multiprocessing_context"] = "fork"  # the user has no workers, so their dataset need not pickle
        if self.is_stream:
            return arguments
        # A sampler where that will do, since our loader places its boundary by the batch size.
        return arguments | ({"sampler": tasks} if self._are_even else {"batch_sampler": tasks, "batch_size": 1})

    @property
    def _are_even(self) -> bool:
        return all(len(batch) == (self.arguments["batch_size"] or 1) for batch in self.batches)


@contextmanager
def seeded(seed: int, *roots: Any) -> Iterator[None]:
    """Seed the global generators for the block. They, and all that `roots` reach, are put back afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with generators_kept(*roots), torch.random.fork_rng(gpus):
        for generator in GLOBAL.values():
            reseed(generator, seed)
        yield


def _finish(chain: Compose, is_batch: bool, collate: Any, items: Any) -> Any:
    def finish(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(chain(part) if getattr(part, "ndim", 0) > 2 else part for part in item)
        return item if item is None else apply_transform(chain, item, map_items=False)

    return collate(list(map(finish, items)) if is_batch else finish(items))


def _copy_budget() -> float:
    return min(_MOST_COPIED, free_host_bytes() / 8)


def make_trial(
    source: Any, device: DeviceLike, batch_size: int | None, workers: int | None, count: int, seed: int, scratch: Path
) -> Trial:
    """Of a dataset or a loader. `batch_size` and `workers` override the loader's."""
    loader: Any = source if isinstance(source, TorchLoader) else TorchLoader(source, batch_size or 2)
    batch_size, is_stream = batch_size or loader.batch_size, isinstance(loader.dataset, IterableDataset)
    _refuse_iterators(loader)
    if is_stream:
        batches, length = [[None] * (batch_size or 1)] * count, None
    else:
        batches, length = _draw(loader, batch_size, count, seed, scratch)
        batch_size = batch_size or (len(batches[0]) if loader.batch_sampler is not None else None)
    arguments = _arguments_of(loader, batch_size, workers)
    if arguments.get("device_cache") and length:  # the same share of the items is to fit
        arguments["device_cache"] = round(parse_size(arguments["device_cache"], "device_cache") * len(batches) / length)
    if (later := arguments.pop("device_transform", None)) is not None and not is_plain(later):
        later = with_steps(Compose(), later if isinstance(later, list | tuple) else [later])

    copier = Copier(scratch, _copy_budget())
    dataset, later = copier.dataset(loader.dataset, () if is_stream else itertools.chain(*batches)), copier(later)
    trial = Trial(dataset, later, copier.chains, batches, length, arguments, seed, scratch, copier.shares_arrays)
    arguments["use_thread_workers"] = arguments["use_thread_workers"] and not copier.shares_arrays
    arguments["device"] = place_boundaries(trial.steps, arguments.get("device") if device is None else device)
    try:
        for chain in trial.chains:
            check_limits(chain)
        with trial.running() as twin:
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


def _draw(loader: Any, batch_size: int | None, count: int, seed: int, scratch: Path) -> tuple[list[Any], int | None]:
    """Batches from all over one epoch, as a partial cache holds only the first items, and the epoch's length."""
    sampler = loader.batch_sampler
    if sampler is None or batch_size != loader.batch_size:
        sampler = BatchSampler(loader.sampler, batch_size or 1, loader.drop_last)
    (copier := Copier(scratch, 0)).whole(loader.sampler)  # which need not be a `Sampler`
    sampler = copier.whole(sampler)
    with seeded(seed, sampler):
        epoch = [list(batch) for batch in itertools.islice(sampler, _MOST_DRAWN)]
    if not epoch:
        raise InputError("there is no batch to check: the dataset is empty, or drop_last leaves nothing of it")
    if type(sampler) is BatchSampler:  # a short last batch is filled up, as it is timed for all others
        epoch[-1] = (epoch[-1] + epoch[0] * sampler.batch_size)[: sampler.batch_size]
    length = len(epoch) if len(epoch) < _MOST_DRAWN else length_hint(sampler, _MOST_DRAWN)
    count = min(count, len(epoch))
    return [epoch[place * len(epoch) // count] for place in range(count)], length


def _arguments_of(loader: Any, batch_size: int | None, workers: int | None) -> dict[str, Any]:
    names = *_OF_WORKERS, "pin_memory", *(_OPTIONS if isinstance(loader, DataLoader) else ())
    arguments = {"use_thread_workers": False} | {name: getattr(loader, name) for name in names}
    arguments |= {"batch_size": batch_size, "num_workers": loader.num_workers if workers is None else workers}
    if type(loader.multiprocessing_context).__module__ == md.ThreadDataLoader.__module__:
        arguments |= {"use_thread_workers": True, "multiprocessing_context": None}
    if isinstance(loader.dataset, IterableDataset):
        arguments["drop_last"] = loader.drop_last
    collate, init = (vars(loader).get(name) for name in ("collate_fn", "worker_init_fn"))  # not our wrappers
    is_default = collate is default_collate or (batch_size and loader.batch_sampler is None)
    arguments["collate_fn"] = md.list_data_collate if is_default else collate
    return arguments if init is None else arguments | {"worker_init_fn": init}
