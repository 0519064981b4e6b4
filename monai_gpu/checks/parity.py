"""Report whether our loader gives MONAI's batches, and if not, from which step on."""

from __future__ import annotations

import copy
import itertools
import logging
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import monai.data as md
from monai.transforms import Compose, RandomizableTrait, RandomizableTransform, Transform
from torch.utils.data import get_worker_info

from monai_gpu.checks.compare import TIE_DIRECTIONS, Difference, Line, Report, compare, moving_ties
from monai_gpu.checks.copies import Step, with_steps
from monai_gpu.checks.quirks import known_cause, normalise_zeros, remove_quirks, run_under, skips_resampled_zeros
from monai_gpu.checks.trials import Trial
from monai_gpu.engine.order import draws_as_stock, holds_foreign_code
from monai_gpu.engine.steps import is_mixing
from monai_gpu.tracing.chains import is_plain, steps_in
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
    for note in dict.fromkeys(filter(None, map(_note_on, trial.steps))):
        report.add("note", note)
    # A step with a random field stays, as it may still crop or convert.
    trial = _with_prob(trial.without(is_mixing), draws_dense_field, 0.0)
    trial = trial.having(in_order=True, lazy=False, track_meta=None)
    for chain in trial.chains:
        if isinstance(chain, Compose):
            chain.lazy = False
    if trial.arguments["use_thread_workers"] and trial.workers:
        report.add("note", "Compared without workers, as MONAI's threads draw from one generator in any order.")
        trial = trial.having(num_workers=0)
    are_equal = _report_values(report, "values", trial)
    if are_equal and any(map(_is_gated, trial.steps)):
        try:  # a few batches may never meet a step with prob=0.1
            are_equal = _report_values(report, "prob=1", _with_prob(trial, _is_gated, 1.0))
        except InputError as error:
            report.add("prob=1", f"not compared, as stock MONAI fails when every step fires: {error}")
    report.add("batches", f"{'equal to' if are_equal else 'differ from'} MONAI's", are_equal)
    return are_equal


class _Comparison(NamedTuple):
    """Both loaders on a trial.

    Attributes:
        same_seeds: whether we seed the steps, in place of the loaders.
        quirks: if set, MONAI's known ones are taken out of its side, and each that it meets leaves a file here.
        notes: what the user should know of it.
    """

    trial: Trial
    same_seeds: bool
    quirks: Path | None = None
    notes: tuple[str, ...] = ()

    def differences(self) -> list[Difference]:
        """The worst difference for each entry of a batch. Raises `InputError` if stock MONAI fails."""
        if not (want := self._stock_batches()):
            raise InputError("there is no batch to check: the dataset is empty")
        with self.trial.running(arrays=True) as ours:
            ours.fill(on_disk=False)  # a change to the steps may have emptied a cache
            got = self._read(ours, Trial.ours, [])
        # The random steps' ties come first, as moving those of `Spacing` would move every label crop after it.
        tied = (self._stock_batches(kind, signs) for kind in (RandomizableTrait, Transform) for signs in TIE_DIRECTIONS)
        found = [replace(one, path=one.path[1:]) for one in compare(got, want, tied)]
        ranked = sorted(found, key=lambda one: (one.problem is not None, one.largest))
        return sorted({one.name: one for one in ranked}.values(), key=lambda one: one.name)

    def _stock_batches(self, tied: type | tuple[()] = (), signs: Sequence[int] = ()) -> list[Any]:
        """With the ties moved in the steps of the class `tied`."""
        with self.trial.running_stock(arrays=True) as stock:
            setup: list[Callable[[], None]] = []
            if self.quirks is not None:
                setup += [partial(remove_quirks, chain, partial(_leave_note, self.quirks)) for chain in stock.chains]
            steps = {id(step): step for step in stock.steps if isinstance(step, tied) and isinstance(step, Transform)}
            setup += [partial(run_under, step, moving_ties(signs)) for step in steps.values()]
            return self._read(stock, Trial.stock, setup)

    def _read(self, side: Trial, open_loader: Callable[..., Any], setup: list[Callable[[], None]]) -> list[Any]:
        """`setup` is called where the steps run. In a worker, that is after the user's `worker_init_fn`."""
        seeding = [partial(_seed_steps, side.device_transform, side.seed)] if self.same_seeds else []
        if side.workers and (seeding or setup):
            first = side.arguments.get("worker_init_fn", md.worker_init_fn)
            side, setup = side.having(worker_init_fn=partial(_start_worker, first, [*seeding, *setup])), []
        with open_loader(side, side.tasks(len(side.batches))) as loader:
            for function in [partial(seed, side.dataset) for seed in seeding] + setup:
                function()
            return [copy.deepcopy(batch) for batch in itertools.islice(loader, len(side.batches))]  # it may refill one


def _start_worker(first: Callable[[int], None], setup: list[Callable[[], None]], worker: int) -> None:
    first(worker)
    for function in setup:
        function()


def _seed_steps(device_transform: Compose | None, seed: int, dataset: Any = None) -> None:
    """Seed in place each generator that the two reach. Without `dataset`, it is that of this worker."""
    worker: Any = get_worker_info()
    number, dataset = (worker.id, worker.dataset) if dataset is None else (0, dataset)
    for root, part in enumerate([dataset, device_transform]):
        for name, slot in slots_in(reach(part)).items():
            reseed(slot.generator, zlib.crc32(f"{seed} {number} {root} {name}".encode()))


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


def _is_gated(step: Step) -> bool:
    return isinstance(step, RandomizableTransform) and 0 < getattr(step, "prob", 1) < 1


def _with_prob(trial: Trial, test: Callable[[Any], bool], prob: float) -> Trial:
    twin = trial.edited()
    for step in filter(test, twin.steps):
        step.prob = prob
    return twin


def _has_problem(differences: Iterable[Difference]) -> bool:
    return any(difference.problem for difference in differences)


def _attempts(trial: Trial) -> Iterator[_Comparison]:
    """The comparison with ever more of the known differences taken out."""
    seedings = [_Comparison(trial, trial.device_transform is not None)]  # MONAI has none, and so no seeds for one
    yield seedings[0]
    if not seedings[0].same_seeds:
        seedings.append(_Comparison(trial, True, notes=(_SAME_SEEDS,)))
    later = itertools.dropwhile(lambda step: not isinstance(step, Boundary), trial.steps)
    may_draw = (holds_foreign_code(step) or draws_as_stock([*reach(step)]) for step in [*later, trial.device_transform])
    if trial.workers and not trial.least_workers and any(may_draw):
        seedings.append(_Comparison(trial.having(num_workers=0), True, notes=(_NO_WORKERS,)))
    for seeded, same_seeds, _, notes in seedings:
        yield _Comparison(seeded, same_seeds, Path(tempfile.mkdtemp(dir=trial.scratch)), notes)
        if skips_resampled_zeros(trial.steps):
            normalise_zeros((counting := seeded.edited()).steps)
            yield _Comparison(counting, same_seeds, Path(tempfile.mkdtemp(dir=trial.scratch)), (*notes, _ZEROS))


def _report_values(report: Report, topic: str, trial: Trial) -> bool:
    for attempt in _attempts(trial):
        if are_equal := not _has_problem(differences := attempt.differences()):
            report.lines += [line for note in attempt.notes if (line := Line("note", note)) not in report.lines]
            break
    for file in sorted(attempt.quirks.iterdir()) if attempt.quirks else ():
        report.add("quirk", f"{file.read_text('utf-8')}\nThis known quirk is taken out of MONAI's side below.")
    if not differences:
        raise InputError("the chain gives no tensor or array, so there is nothing to compare; start with LoadImaged")
    if topic != "values" and are_equal:
        report.add(topic, "also equal when every random step fires", True)
        return True
    # A chain that keeps its metadata under keys of its own has dozens of tiny entries.
    shown = [one for one in differences if one.problem or one.largest or len(differences) <= _MOST_ENTRIES]
    for difference in shown:
        report.add(topic, str(difference), difference.problem is None)
    if len(shown) < len(differences):
        report.add(topic, f"identical entries: {len(differences) - len(shown)}", True)
    if not are_equal:
        report.add("cause", _first_to_differ(attempt))
    return are_equal


def _collate_apart(samples: Any) -> list[Any]:
    return [md.list_data_collate([sample]) for sample in samples]


def _steps_of(chain: Any) -> Sequence[Step]:
    return chain.transforms if is_plain(chain) else [chain]


def _differs(comparison: _Comparison, length: int) -> bool:
    """Whether the results differ after the first `length` steps."""

    def cut(chain: Any) -> Any:
        before = itertools.takewhile(lambda one: one is not chain, comparison.trial.chains)
        kept = _steps_of(chain)[: max(length - sum(len(_steps_of(one)) for one in before), 0)]
        return with_steps(chain, kept) if is_plain(chain) else chain if kept else Compose()

    prefix = comparison.trial.edited(cut)
    # Sizes may differ until a later crop. MONAI then fails to collate, and would log the voxels.
    with mock.patch.object(logging.getLogger("dev_collate"), "disabled", True):
        for trial in prefix, prefix.having(collate_fn=_collate_apart):
            with suppress(InputError):
                return _has_problem(comparison._replace(trial=trial).differences())
    return False


def _first_to_differ(comparison: _Comparison) -> str:
    steps = [step for chain in comparison.trial.chains for step in _steps_of(chain)]
    length = next((length for length in range(len(steps) + 1) if _differs(comparison, length)), None)
    if length is None:
        return "The difference did not come back on a second run, so some step draws from an unseeded generator."
    if not length:
        return "The results differ without any step, so the dataset or collate_fn has draws that no seed reaches."
    step = steps[length - 1]
    place = f"The results part at step {length - 1}, {name_step(step, with_keys=False)}."
    if any(has_users_lowering(leaf) or type(leaf) in PARENTS for leaf in steps_in(step)):
        return f"{place} What `extend` was told may not be what its own code does:\ntry `extend.assert_same` on it."
    return (
        f"{place} If it is your own, it may keep state or draw from a generator\n"
        "that `set_random_state` does not reach. If it is "
        f"MONAI's, this is a fault in monai_gpu: please report it.{known_cause(step)}"
    )
