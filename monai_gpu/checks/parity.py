"""Report whether our loader gives MONAI's batches, and if not, from which step on."""

from __future__ import annotations

import copy
import itertools
import logging
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import monai.data as md
from monai.transforms import Compose, RandomizableTrait, RandomizableTransform, Transform
from torch.utils.data import get_worker_info

from monai_gpu.checks.chains import Step, map_steps, with_steps
from monai_gpu.checks.compare import TIE_DIRECTIONS, Difference, MovedTies, compare
from monai_gpu.checks.quirks import known_cause, normalising_zeros, remove_quirks, run_under, skips_resampled_zeros
from monai_gpu.checks.report import Line, Report
from monai_gpu.checks.trials import Trial
from monai_gpu.engine.order import draws_as_stock, holds_foreign_code
from monai_gpu.engine.steps import is_mixing, is_plain
from monai_gpu.tracing.chains import steps_in
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.registry import PARENTS, draws_dense_field, has_users_lowering
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.errors import InputError, name_step
from monai_gpu.utils.generators import reseed, slots_in
from monai_gpu.utils.objects import reach

_MOST_ENTRIES = 6
_SAME_SEEDS = (
    "monai_gpu seeds this dataset in another way, so that its draws do not repeat (see Seeding in the manual). "
    "Both loaders were given the same seeds."
)
_NO_WORKERS = (
    "Compared without workers. With them, a step after the boundary that uses a global generator gets one of the "
    "loader's, and so draws other values."
)
_ZEROS = (
    "Compared with nonzero=False. Where a resampling blends values of both signs, rounding decides whether the result "
    "is 0,\nand so whether NormalizeIntensity skips that voxel."
)


def report_parity(report: Report, trial: Trial) -> bool:
    """Whether all that can be compared is equal. The report says what cannot."""
    for note in dict.fromkeys(filter(None, map(_note_on, trial.all_steps))):
        report.add("note", note)
    trial = trial.having(in_order=True, lazy=False, track_meta=None)
    if trial.options["use_thread_workers"] and trial.workers:
        report.add("note", "Compared without workers, as MONAI's threads draw from one generator in any order.")
        trial = trial.having(num_workers=0)
    # MONAI has no `device_transform`, and so no seeds for one.
    exact = _Comparison(trial, same_seeds=trial.device_transform is not None).changed(without_mixing, _without_field)
    are_equal = _report_values(report, "values", exact)
    if are_equal and any(_is_gated(_without_field(step)) for step in trial.all_steps):
        try:  # a few batches may never meet a step with prob=0.1
            are_equal = _report_values(report, "prob=1", exact.changed(_always_firing))
        except InputError as error:
            report.add("prob=1", f"not compared, as stock MONAI fails when every step fires: {error}")
    return are_equal


@dataclass(frozen=True)
class _Comparison:
    """Both loaders, on the trial's chains as they are after some changes.

    Attributes:
        changes: each is applied to every step, however deeply nested.
        length: how many of `steps` are kept.
        same_seeds: whether we seed the steps, in place of the loaders.
        quirks: if set, MONAI's known ones are taken out of its side, and each that it meets leaves a file here.
    """

    trial: Trial
    changes: tuple[Callable[[Step], Step], ...] = ()
    length: int | None = None
    same_seeds: bool = False
    quirks: Path | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for chain in self.trial.all_chains for step in _steps_of(chain)]

    def changed(self, *changes: Callable[[Step], Step]) -> _Comparison:
        return replace(self, changes=(*self.changes, *changes))

    def differences(self) -> list[Difference]:
        """The worst difference for each entry of a batch. Raises `InputError` if stock MONAI fails."""
        if not (want := self._stock_batches()):
            raise InputError("there is no batch to check: the dataset is empty")
        with self.trial.copied(self._edit, arrays=True) as ours, ours.isolated():
            ours.fill(on_disk=False)  # a change to the steps may have emptied a cache
            ours = self._starting_with(ours, [])
            with ours.ours(ours.tasks(len(ours.batches))) as loader:
                got = self._read(ours, loader, [])
        # The random steps' ties come first, as moving those of `Spacing` would move every label crop after it.
        tied = (self._stock_batches(kind, signs) for kind in (RandomizableTrait, Transform) for signs in TIE_DIRECTIONS)
        found = [replace(one, path=one.path[1:]) for one in compare(got, want, tied)]
        ranked = sorted(found, key=lambda one: (one.problem is not None, one.largest))
        return sorted({one.name: one for one in ranked}.values(), key=lambda one: one.name)

    def _edit(self, original: Any) -> Any:
        chain = original
        if self.length is not None:
            before = itertools.takewhile(lambda one: one is not original, self.trial.all_chains)
            kept = _steps_of(chain)[: max(self.length - sum(len(_steps_of(one)) for one in before), 0)]
            chain = with_steps(chain, kept) if is_plain(chain) else chain if kept else Compose()
        for change in self.changes:
            chain = map_steps(chain, change)
        if isinstance(chain, Compose):  # `map_steps` has made it ours
            chain.lazy = False
        return chain

    def _stock_batches(self, tied: type | None = None, signs: Sequence[int] = ()) -> list[Any]:
        """With the ties moved in the steps of the class `tied`."""
        with self.trial.as_stock(self._edit, arrays=True) as stock, stock.isolated(), stock.naming_failures():
            setup: list[Callable[[], None]] = []
            if self.quirks is not None:
                note = partial(_leave_note, self.quirks)
                setup += [partial(remove_quirks, chain, note) for chain in stock.all_chains]
            if tied is not None:
                steps = [step for step in stock.all_steps if isinstance(step, tied) and isinstance(step, Transform)]
                setup.append(partial(_move_ties, steps, signs))
            stock = self._starting_with(stock, setup)
            return self._read(stock, stock.stock(stock.tasks(len(stock.batches))), setup)

    def _starting_with(self, trial: Trial, setup: list[Callable[[], None]]) -> Trial:
        """With workers that call `setup`, after the user's `worker_init_fn`."""
        if self.same_seeds:
            setup = [partial(_seed_steps, None, trial.device_transform, trial.seed), *setup]
        first = trial.arguments.get("worker_init_fn", md.worker_init_fn)
        return trial.having(worker_init_fn=partial(_start_worker, first, setup)) if setup and trial.workers else trial

    def _read(self, trial: Trial, loader: Iterable[Any], setup: list[Callable[[], None]]) -> list[Any]:
        if self.same_seeds:
            _seed_steps(trial.dataset, trial.device_transform, trial.seed)
        for function in () if trial.workers else setup:
            function()
        return [copy.deepcopy(batch) for batch in itertools.islice(loader, len(trial.batches))]  # one may be refilled


def _steps_of(chain: Any) -> Sequence[Step]:
    return chain.transforms if is_plain(chain) else [chain]


def _start_worker(first: Callable[[int], None], setup: list[Callable[[], None]], worker: int) -> None:
    first(worker)
    for function in setup:
        function()


def _seed_steps(dataset: Any, device_transform: Compose | None, seed: int) -> None:
    """Seed in place each generator that the two reach. Without `dataset`, it is that of this worker."""
    worker: Any = get_worker_info()
    number = 0 if dataset is not None else worker.id
    for root, part in enumerate([worker.dataset if dataset is None else dataset, device_transform]):
        for name, slot in slots_in(reach(part)).items():
            reseed(slot.generator, zlib.crc32(f"{seed} {number} {root} {name}".encode()))


def _move_ties(steps: list[Transform], signs: Sequence[int]) -> None:
    for step in {id(step): step for step in steps}.values():
        run_under(step, MovedTies(signs))


def _leave_note(folder: Path, text: str) -> None:
    (folder / str(zlib.crc32(text.encode()))).write_text(text, "utf-8")


def _note_on(step: Step) -> str | None:
    name = name_step(step, with_keys=False)
    if is_mixing(step):
        reason = "it needs a batch, and stock MONAI runs a chain on one sample at a time"
        return f"{name} is left out of the comparison and the timing: {reason}."
    if draws_dense_field(step):
        return f"{name} is left out of the comparison: its random field has MONAI's distribution, but other values."
    if type(step).__module__.startswith("monai_gpu.") and not isinstance(step, Boundary):
        return f"{name} is not MONAI's, so the stock side runs it too, one sample at a time."
    return None


def without_mixing(step: Step) -> Step:
    return Compose() if is_mixing(step) else step


def _without_field(step: Step) -> Step:
    return _with_prob(step, 0.0) if draws_dense_field(step) else step  # it may still crop or convert


def _is_gated(step: Step) -> bool:
    return isinstance(step, RandomizableTransform) and 0 < getattr(step, "prob", 1) < 1


def _always_firing(step: Step) -> Step:
    return _with_prob(step, 1.0) if _is_gated(step) else step


def _with_prob(step: Any, prob: float) -> Step:
    twin: Any = clone_chain(step)
    twin.prob = prob
    return twin


def _has_problem(differences: Iterable[Difference]) -> bool:
    return any(difference.problem for difference in differences)


def _attempts(comparison: _Comparison) -> Iterator[tuple[_Comparison, list[str]]]:
    """The comparison with ever more of the known differences taken out, each with what the user should know of it."""
    trial, seeded = comparison.trial, replace(comparison, same_seeds=True)
    yield comparison, []
    seedings: list[tuple[_Comparison, list[str]]] = [(comparison, [])]
    if not comparison.same_seeds:
        seedings.append((seeded, [_SAME_SEEDS]))
    later = list(itertools.dropwhile(lambda step: not isinstance(step, Boundary), trial.all_steps))
    may_draw = (holds_foreign_code(step) or draws_as_stock([*reach(step)]) for step in [*later, trial.device_transform])
    if trial.workers and not trial.least_workers and any(may_draw):
        seedings.append((replace(seeded, trial=trial.having(num_workers=0)), [_NO_WORKERS]))
    for attempt, notes in seedings:
        yield replace(attempt, quirks=Path(tempfile.mkdtemp(dir=trial.scratch))), notes
        if skips_resampled_zeros(trial.all_steps):
            counting = attempt.changed(normalising_zeros)
            yield replace(counting, quirks=Path(tempfile.mkdtemp(dir=trial.scratch))), [*notes, _ZEROS]


def _report_values(report: Report, topic: str, comparison: _Comparison) -> bool:
    for attempt, notes in _attempts(comparison):
        if not _has_problem(differences := attempt.differences()):
            report.lines += [line for note in notes if (line := Line("note", note)) not in report.lines]
            break
    for file in sorted(attempt.quirks.iterdir()) if attempt.quirks else ():
        report.add("quirk", f"{file.read_text('utf-8')}\nThis known quirk is taken out of MONAI's side below.")
    if not differences:
        raise InputError("the chain gives no tensor or array, so there is nothing to compare; start with LoadImaged")
    if topic != "values" and not _has_problem(differences):
        report.add(topic, "also equal when every random step fires", True)
        return True
    # A chain that keeps its metadata under keys of its own has dozens of tiny entries.
    shown = [one for one in differences if one.problem or one.largest or len(differences) <= _MOST_ENTRIES]
    for difference in shown:
        report.add(topic, str(difference), difference.problem is None)
    if len(shown) < len(differences):
        report.add(topic, f"identical entries: {len(differences) - len(shown)}", True)
    if _has_problem(differences):
        report.add("cause", _first_to_differ(attempt))
    return not _has_problem(differences)


def _collate_apart(samples: Any) -> list[Any]:
    return [md.list_data_collate([sample]) for sample in samples]


def _differs(prefix: _Comparison) -> bool:
    """Sizes may differ until a later crop. MONAI then fails to collate, and would log the voxels."""
    with mock.patch.object(logging.getLogger("dev_collate"), "disabled", True):
        for trial in prefix.trial, prefix.trial.having(collate_fn=_collate_apart):
            with suppress(InputError):
                return _has_problem(replace(prefix, trial=trial).differences())
    return False


def _first_to_differ(comparison: _Comparison) -> str:
    lengths = range(len(comparison.steps) + 1)
    length = next((length for length in lengths if _differs(replace(comparison, length=length))), None)
    if length is None:
        return "The difference did not come back on a second run, so some step draws from an unseeded generator."
    if not length:
        return "The results differ without any step, so the dataset or collate_fn has draws that no seed reaches."
    step = comparison.steps[length - 1]
    place = f"The results part at step {length - 1}, {name_step(step, with_keys=False)}."
    if any(has_users_lowering(leaf) or type(leaf) in PARENTS for leaf in steps_in(step)):
        return f"{place} What `extend` was told may not be what its own code does:\ntry `extend.assert_same` on it."
    return (
        f"{place} If it is your own, it may keep state or draw from a generator\n"
        "that `set_random_state` does not reach. If it is "
        f"MONAI's, this is a fault in monai_gpu: please report it.{known_cause(step)}"
    )
