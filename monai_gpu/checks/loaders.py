"""Run a user's dataset in MONAI's `DataLoader` and in ours, and compare batches and speed."""

from __future__ import annotations

import copy
import itertools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import monai.data as md
from monai.transforms import Compose

from monai_gpu.batch.limits import check_limits
from monai_gpu.batch.steps import is_plain
from monai_gpu.checks.advice import report_speed
from monai_gpu.checks.artefacts import remove_artefacts
from monai_gpu.checks.chains import Step, map_steps, with_steps
from monai_gpu.checks.compare import Difference, compare
from monai_gpu.checks.errors import ChainError, one_line
from monai_gpu.checks.parity import Comparison, has_problem, report_crash, report_parity, without_mixing, worst
from monai_gpu.checks.report import Report
from monai_gpu.checks.sampling import make_trial
from monai_gpu.checks.seeding import gets_own_generators
from monai_gpu.checks.trials import Trial
from monai_gpu.data.datasets.seeding import draws, transforms_in
from monai_gpu.data.device.tail import tails_for
from monai_gpu.utils.devices import DeviceLike
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.generators import is_generator

_SEEDS = (
    "monai_gpu seeds this dataset in another way, so that its draws do not repeat (see Seeding in the manual). "
    "MONAI was given those seeds."
)
_LIBRARIES = "Left out of the comparison, as their draws have MONAI's distribution, but other values: "
_GLOBAL_DRAWS = "global generator"


def check_loader(
    source: Any, device: DeviceLike, batch_size: int | None, workers: int | None, count: int, seed: int, seconds: float
) -> Report:
    report = Report()
    with tempfile.TemporaryDirectory(prefix="monai_gpu_") as scratch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", f".*{_GLOBAL_DRAWS}")
        trial = make_trial(source, device, batch_size, workers, count, seed, Path(scratch))
        _describe(report, trial)
        report_parity(report, _Loaders(trial, _workers_to_compare(report, trial)))
        for message in dict.fromkeys(str(one.message) for one in warned):
            report.add("seeding", message)
        report.add("batches", f"{'equal to' if report.passed else 'differ from'} MONAI's", report.passed)
        if report.passed:
            try:
                with trial.copied(partial(map_steps, change=without_mixing)) as unmixed:
                    report_speed(report, unmixed, seconds)
                with trial.copied() as ours, ours.isolated(), ours.ours([]) as loader:
                    report.plan = loader.explain([] if trial.least_workers else None)  # None reads in this process
            except ChainError:
                raise
            except Exception as error:
                report_crash(report, error)
    return report


def _describe(report: Report, trial: Trial) -> None:
    whole = f" of {trial.length:,}" if trial.length else ""
    settings = f"batch_size={trial.batch_size}, num_workers={trial.workers}, device={trial.device}"
    report.add("data", f"{len(trial.batches)}{whole} batches of a {type(trial.dataset).__name__}; {settings}")
    if trial.workers > trial.arguments["num_workers"]:
        report.add(
            "note", "The dataset's arrays are too large to copy, so MONAI, which may write to them, got a worker."
        )
    if trial.options.get("lazy") or any(getattr(chain, "lazy", False) is not False for chain in trial.chains):
        report.add("note", "The chain is lazy. It is compared eagerly, since lazy results differ by design.")


def _workers_to_compare(report: Report, trial: Trial) -> int:
    """MONAI's workers each draw from a stream of their own, and the steps on the device from one for all."""
    try:
        for chain in trial.chains:
            check_limits(chain)
        with trial.ours([]) as loader:
            tails = [cut.chain.transforms[cut.start :] for cut in loader._split().cuts]
    except (ValueError, TypeError) as error:
        raise ChainError(one_line(error)) from error
    if trial.options["use_thread_workers"]:  # MONAI's threads share one stream, in any order
        return 0
    if trial.workers > 1 and (trial.device_transform is not None or any(map(draws, itertools.chain(*tails)))):
        report.add("note", "Compared with one worker: with more, MONAI makes other draws from the same distribution.")
        return 1
    return trial.workers


@dataclass(frozen=True)
class _Loaders(Comparison):
    """Both loaders with so many `workers`, on the trial's chains as they are after `edits`.

    An edit gets the trial's own chain, and what the edits before it have made of that.
    """

    trial: Trial
    workers: int
    edits: tuple[Callable[[Any, Any], Any], ...] = ()

    @property
    def steps(self) -> Sequence[Step]:
        return [step for chain in self.trial.all_chains for step in (chain.transforms if is_plain(chain) else [chain])]

    def changed(self, change: Callable[[Step], Step]) -> _Loaders:
        return replace(self, edits=(*self.edits, lambda _, chain: map_steps(chain, change)))

    def prefix(self, length: int) -> _Loaders:
        kept, left = {}, length
        for chain in self.trial.all_chains:
            kept[id(chain)] = max(left, 0)
            left -= len(chain.transforms) if is_plain(chain) else 1

        def cut(original: Any, chain: Any) -> Any:
            count = kept[id(original)]
            return with_steps(chain, chain.transforms[:count]) if is_plain(chain) else chain if count else Compose()

        return replace(self, edits=(*self.edits, cut))

    def apart(self) -> _Loaders:
        return replace(self, trial=self.trial.having(collate_fn=_collate_apart))

    def _edit(self, original: Any) -> Any:
        chain = map_steps(original, lambda step: step)
        if isinstance(chain, Compose):
            chain.lazy = False
        for edit in self.edits:
            chain = edit(original, chain)
        return chain

    def differences(self) -> list[Difference]:
        """If the batches differ, it looks whether one of the known differences in seeding is the cause."""
        found = self._compare(_SEEDS in self.notes)
        if not has_problem(found):
            return found
        attempts = [(self, [_SEEDS])] if _SEEDS not in self.notes else []
        if names := {name_step(step, with_keys=False) for step in self.trial.all_steps if gets_own_generators(step)}:
            without = self.changed(lambda step: Compose() if gets_own_generators(step) else step)
            attempts.append((without, [f"{_LIBRARIES}{', '.join(sorted(names))}."]))
        for attempt, notes in attempts:
            if not has_problem(remaining := attempt._compare(our_seeds=True)):
                self.notes.extend(note for note in notes if note not in self.notes)
                return remaining
        return found

    def _compare(self, our_seeds: bool) -> list[Difference]:
        count = len(self.trial.batches)
        workers = 0 if self.artefacts is not None else min(self.workers, 1) if our_seeds else self.workers
        trial = self.trial.having(num_workers=workers, in_order=True, lazy=False, track_meta=None)
        with trial.as_stock(self._edit, arrays=True) as stock, stock.isolated(), stock.naming_failures():
            if self.artefacts is not None:
                for chain in stock.all_chains:
                    remove_artefacts(chain, self.artefacts.add)
            loader = _seeded_as_ours(stock) if our_seeds else stock.stock(stock.tasks(count))
            wanted = [copy.deepcopy(batch) for batch in itertools.islice(loader, count)]  # a dataset may refill one
        if not wanted:
            raise ChainError("there is no batch to check: the dataset is empty")
        found: list[Difference] = []
        with trial.copied(self._edit, arrays=True) as ours, ours.isolated(), ours.ours(ours.tasks(count)) as loader:
            for got, want in itertools.zip_longest(itertools.islice(loader, count), wanted):
                found += compare(got, want)
        return worst(found)


def _collate_apart(samples: Any) -> list[Any]:
    return [md.list_data_collate([sample]) for sample in samples]


def _seeded_as_ours(stock: Trial) -> Any:
    """MONAI's loader, with at most one worker, whose steps have the generators that our loader would give them."""
    seed, split = stock.epoch_seed(), stock.ours([])._split()
    tails = tails_for(split, None, "cpu")
    split.seeder.seed(seed)
    pairs = list(split.pairs)
    for tail in tails:
        tail.seed_epoch(seed)
        own = set(map(id, transforms_in(tail.steps)))
        pairs += [(step, clone) for step, clone in tail.pairs if id(clone) in own]
    loader = stock.stock(stock.tasks(len(stock.batches)))
    if loader.worker_init_fn is md.worker_init_fn:
        loader.worker_init_fn = None
    split.seed_in_place(seed, 0)  # for the datasets that draw
    for step, clone in pairs:
        vars(step).update({name: value for name, value in vars(clone).items() if is_generator(value)})
    return loader
