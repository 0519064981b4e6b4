"""The loaders that take the place of MONAI's: their arguments, and how an epoch starts or resumes."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import monai.data
import torch
from monai.data import list_data_collate
from monai.transforms import Compose
from torch.utils.data import IterDataPipe, default_collate, default_convert

from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.seeding import Seeds, peek_seed, rank
from monai_gpu.data.epoch import Epoch, Progress, Source
from monai_gpu.data.explain import explain_loader
from monai_gpu.data.foreground import Foreground
from monai_gpu.data.from_workers import FromWorkers, idle_team
from monai_gpu.data.loader import Loader, with_options
from monai_gpu.data.placement import plan_for
from monai_gpu.data.resuming.checkpoints import Start
from monai_gpu.data.stats import LoaderStats
from monai_gpu.data.wiring import Kept, Wiring
from monai_gpu.integrations.frameworks import hand_over, resumed_trainer, wrap_collate, wrap_worker_init, wrapped
from monai_gpu.integrations.private import without_short_name


@with_options
class DataLoader(Loader, monai.data.DataLoader):
    """MONAI's `DataLoader`, with its batches for a seed, and with the chain fused. Given `device`, they arrive there.

    Your own code runs where MONAI would run it. So do reading, cached steps and steps that cannot be fused. A crop goes
    where the least data travels, and the rest runs on whole batches on the device, while the loop trains on the last
    one. `explain()` says where that boundary is, and why. Errors name the item and the step.

    Args:
        dataset: any map-style or iterable dataset.
        num_workers: how many processes read items.
        device: where the batches go. With None, and no `CopyToDeviced` in the chain, they stay on the host. It also
            stands in for such a step's `device=None`.
        device_transform: a transform, list or `Compose` to run on the device after the dataset's own chain.
        device_cache: a budget in bytes, or with a unit as in "8GB", for keeping items on the device as they are just
            before the copy. Later epochs read only the others. No step before the copy may be random.
        use_thread_workers: make the workers threads instead of processes.
        buffer_size: how many finished batches may wait for the loop, besides the one being made.
        buffer_timeout: seconds between a waiting thread's checks that it should still wait.
        repeats: how many times in a row each batch is yielded.
        lazy: merge neighbouring geometric steps into one resampling, as in `BatchCompose`.
        strict: raise where a step would run per sample, as in `BatchCompose`.
        backend: "torch", "numba" or "triton"; None chooses by device.
        track_meta: False gives plain tensors from the device's steps; None follows MONAI's switch.
        memory_format: the layout of the device steps' output, such as `torch.channels_last`.
        **kwargs: the arguments of `torch.utils.data.DataLoader`. `collate_fn` applies after the last step, and
            `worker_init_fn` after the worker's transforms are seeded.

    Example:
        >>> from monai.data import Dataset
        >>> from monai.transforms import Compose, RandFlipd
        >>> dataset = Dataset([{"image": torch.rand(1, 8, 8)} for _ in range(4)], Compose([RandFlipd("image", 0.5)]))
        >>> [tuple(batch["image"].shape) for batch in DataLoader(dataset, batch_size=2, device="cpu")]
        [(2, 1, 8, 8), (2, 1, 8, 8)]
    """

    device_cache: int | float | str | None = None
    buffer_timeout: float = 0.01
    repeats: int = 1

    collate_fn = wrapped("collate_fn", wrap_collate)
    worker_init_fn = wrapped("worker_init_fn", wrap_worker_init)
    _reads_in_a_thread = False  # whatever the dataset is
    _skipped_repeats = 0  # of the first batch, where accelerate skips steps

    def __init__(self, dataset: Any, num_workers: int = 0, **kwargs: Any) -> None:
        self._take_options(kwargs)
        if kwargs.setdefault("collate_fn", list_data_collate) is None:  # MONAI leaves this to torch
            batches = kwargs.get("batch_size", 1) is not None or kwargs.get("batch_sampler") is not None
            kwargs["collate_fn"] = default_collate if batches else default_convert
        # Not MONAI's constructor, which rewinds the generator.
        torch.utils.data.DataLoader.__init__(self, dataset, num_workers=num_workers, **kwargs)
        plan = self._check()
        if not num_workers:
            self._lifetime.seed(plan, Seeds.of(peek_seed(self.generator)), spares_seeded=not rank())

    @cached_property
    def _lifetime(self) -> Kept:
        return Kept()

    def _wiring(self) -> Wiring:
        return Wiring(self, self._lifetime, self._options(), self._reads_in_a_thread)

    def _check(self) -> Plan:
        ahead = 1 if self.prefetch_factor is None else self.prefetch_factor
        self._check_options({"repeats": self.repeats, "prefetch_factor": ahead}, self.timeout, self.num_workers)
        if isinstance(self.dataset, IterDataPipe):
            raise TypeError("DataPipes are not supported. Use a monai.data.IterableDataset, which shards by worker.")
        plan = plan_for(self._wiring(), self.num_workers)
        plan.check_limits()
        return plan

    def _rebuilt(self, dataset: Any, skipped_repeats: int, *args: Any, **kwargs: Any) -> DataLoader:
        """A loader of this class and with these options, from the arguments of torch's. Like that, it seeds nothing."""
        twin = copy.copy(self)
        del vars(twin)["_DataLoader__initialized"]
        torch.utils.data.DataLoader.__init__(twin, dataset, *args, **kwargs)
        twin._skipped_repeats, twin._lifetime.seeded = skipped_repeats, self._lifetime.seeded
        twin._check()
        return twin

    @staticmethod
    def _seed_stock_worker(dataset: Any, seed: int, worker: int) -> None:
        Plan(dataset).seed(Seeds.of(seed), worker)

    @property
    def stats(self) -> LoaderStats:
        """How long the loop waited and each stage took, in the current or last epoch. It prints as a summary."""
        return self._lifetime.stats

    def __len__(self) -> int:
        return super().__len__() * self.repeats - self._skipped_repeats

    def state_dict(self) -> dict[str, Any]:
        """How far the loop has come, for `load_state_dict` in another process. What was read ahead does not count.

        It holds plain values alone, so `torch.load(weights_only=True)` reads it.
        """
        return self._lifetime.checkpoints.state(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration give the rest of the stored epoch or, if that was over, the one after it.

        Raises:
            ValueError: if the state is not one of ours, or is from the middle of an epoch of a different loader.
        """
        if state_dict != {}:  # as in torchdata
            plan_for(self._wiring(), self.num_workers)  # so that the checkpoints follow the present objects
            self._lifetime.checkpoints.load(self, state_dict, may_move_on=resumed_trainer(self) is not None)
            self._lifetime.keep("workers", None)

    def explain(self, samples: Sequence[Any] | None = None) -> str:
        """Say where each step runs, which steps share a pass, and what falls back. It consumes no random draws.

        Args:
            samples: outputs of the steps before the copy. By default the first batch is read to get some.
        """
        return explain_loader(self._wiring(), samples)

    def boundaries(self) -> list[tuple[Compose, int]]:
        """Each of the dataset's chains that is cut, with the number of its first step after the boundary."""
        plan = plan_for(self._wiring(), self.num_workers)
        return [(chain.compose, chain.start) for chain in plan.cut_chains if chain is not plan.appended]

    def __iter__(self) -> Epoch:  # type: ignore[override]
        if (trainer := resumed_trainer(self)) is not None or self._lifetime.checkpoints.loaded:
            return Epoch(self, partial(self._resume, trainer))
        self._start(Start(), epoch := Epoch(self))
        return epoch

    def _resume(self, trainer: Any, epoch: Epoch) -> None:
        epochs, trained = (0, None) if trainer is None else hand_over(trainer, self)
        self._lifetime.checkpoints.catch_up(self, epochs)
        if (start := self._lifetime.checkpoints.next_start(self, trained)) is None:
            epoch.begin(Source(), Progress(), LoaderStats())
        else:
            self._start(start, epoch)

    def _start(self, start: Start, epoch: Epoch) -> None:
        lifetime, wiring = self._lifetime, self._wiring()
        lifetime.stats = wiring.stats
        count = wiring.count_workers(self.num_workers if start.workers is None else start.workers)
        team = idle_team(wiring, count)
        plan = team.plan if team else plan_for(wiring, count, start.version_1)
        lifetime.checkpoints.follow(self, plan)
        in_order = not count or getattr(self, "in_order", True) or wiring.is_stream
        run = lifetime.checkpoints.begin(self, start, in_order, self._skipped_repeats)
        source = FromWorkers(wiring, plan, run, count, team) if count else Foreground(wiring, plan, run)
        run.started(source.marks)
        epoch.begin(source, run, wiring.stats, self.repeats)
        if start.discard is not None:
            collections.deque(itertools.islice(epoch, start.discard), maxlen=0)
            run.caught_up()


@with_options
class ThreadDataLoader(DataLoader):
    """MONAI's `ThreadDataLoader`. It cuts a chain only at `CopyToDeviced`, and reads ahead in a thread without workers.

    The copy and the steps after it run on whole batches, on a side stream, while the loop trains on the previous batch.

    Args:
        dataset: any map-style or iterable dataset.
        buffer_size: as in `DataLoader`, like all other arguments.

    Example:
        >>> from monai.data import Dataset
        >>> from monai.transforms import Compose, RandFlipd
        >>> from monai_gpu import CopyToDeviced
        >>> chain = Compose([CopyToDeviced("image"), RandFlipd("image", prob=0.5)])
        >>> dataset = Dataset([{"image": torch.rand(1, 8, 8)} for _ in range(4)], chain)
        >>> [tuple(batch["image"].shape) for batch in ThreadDataLoader(dataset, batch_size=2)]
        [(2, 1, 8, 8), (2, 1, 8, 8)]
    """

    _reads_in_a_thread = True

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 1,
        buffer_timeout: float = 0.01,
        repeats: int = 1,
        use_thread_workers: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"buffer_size": buffer_size, "buffer_timeout": buffer_timeout, "repeats": repeats}
        super().__init__(dataset, use_thread_workers=use_thread_workers, **kwargs)


__dir__ = without_short_name(globals(), "DataLoader", "ThreadDataLoader", "Compose")
