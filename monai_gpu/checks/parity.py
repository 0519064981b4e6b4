"""Report whether we give MONAI's batches, and if not, from which step on."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from monai.transforms import Compose, RandomizableTransform

from monai_gpu.batch.steps import is_mixing
from monai_gpu.checks.artefacts import known_cause
from monai_gpu.checks.chains import Step, leaves
from monai_gpu.checks.compare import Difference
from monai_gpu.checks.errors import ChainError, one_line
from monai_gpu.checks.report import Report
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.registry import PARENTS, draws_dense_field, has_users_lowering
from monai_gpu.transforms.device import Boundary
from monai_gpu.utils.errors import name_step

_MOST_ENTRIES = 6


@dataclass(frozen=True, kw_only=True)
class Comparison(ABC):
    """A way to make batches in stock MONAI and here, with one seed.

    Attributes:
        offset: the number of the first of `steps` in the user's chain.
        artefacts: if set, MONAI's known ones are taken out of its side, and those that it meets are added here.
        notes: what else the user should know of the comparison.
    """

    offset: int = 0
    artefacts: set[str] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    @abstractmethod
    def steps(self) -> Sequence[Step]:
        """Those that are compared."""

    @abstractmethod
    def changed(self, change: Callable[[Step], Step]) -> Comparison:
        """With `change` applied to every step, however deeply nested."""

    @abstractmethod
    def prefix(self, length: int) -> Comparison:
        """With only so many of the steps."""

    @abstractmethod
    def apart(self) -> Comparison:
        """With each sample collated on its own, so that their sizes may differ."""

    @abstractmethod
    def differences(self) -> list[Difference]:
        """The worst difference for each entry of a batch. Raises `ChainError` if stock MONAI fails."""


def worst(found: Iterable[Difference]) -> list[Difference]:
    """One difference for each entry."""
    ranked = sorted(found, key=lambda difference: (difference.problem is not None, difference.largest))
    return sorted({one.name: one for one in ranked}.values(), key=lambda one: one.name)


def without_mixing(step: Step) -> Step:
    return Compose() if is_mixing(step) else step


def report_parity(report: Report, comparison: Comparison) -> None:
    """Compare what can be compared, and say what cannot."""
    steps = [leaf for step in comparison.steps for leaf in leaves(step)]
    for note in dict.fromkeys(filter(None, map(_note_on, steps))):
        report.add("note", note)
    exact = comparison.changed(without_mixing).changed(_without_field)
    try:
        _report_values(report, "values", exact)
        if report.passed and any(_is_gated(_without_field(step)) for step in steps):
            _report_rare_steps(report, exact)
    except ChainError:
        raise
    except Exception as error:
        report_crash(report, error)
    for note in comparison.notes:
        report.add("note", note)


def report_crash(report: Report, error: Exception) -> None:
    report.add("values", f"monai_gpu fails where stock MONAI does not: {one_line(error)}", False)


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


def _without_field(step: Step) -> Step:
    return _with_prob(step, 0.0) if draws_dense_field(step) else step  # it may still crop or convert


def _is_gated(step: Step) -> bool:
    return isinstance(step, RandomizableTransform) and 0 < getattr(step, "prob", 1) < 1


def always_fire(step: Step) -> Step:
    return _with_prob(step, 1.0) if _is_gated(step) else step


def _with_prob(step: Any, prob: float) -> Step:
    twin: Any = clone_chain(step)
    twin.prob = prob
    return twin


def has_problem(differences: Iterable[Difference]) -> bool:
    return any(difference.problem for difference in differences)


def _report_values(report: Report, topic: str, comparison: Comparison) -> None:
    differences = comparison.differences()
    if has_problem(differences):
        corrected = replace(comparison, artefacts=set())
        remaining = corrected.differences()
        for artefact in sorted(corrected.artefacts or ()):
            comparison, differences = corrected, remaining
            report.add("artefact", f"{artefact}\nThis known artefact is taken out of MONAI's side below.")
    if not differences:
        raise ChainError("the chain gives no tensor or array, so there is nothing to compare")
    if topic != "values" and not has_problem(differences):
        report.add(topic, "also equal when every random step fires", True)
        return
    # A chain that keeps its metadata under keys of its own has dozens of tiny entries.
    shown = [one for one in differences if one.problem or one.largest or len(differences) <= _MOST_ENTRIES]
    for difference in shown:
        report.add(topic, str(difference), difference.problem is None)
    if len(shown) < len(differences):
        report.add(topic, f"identical entries: {len(differences) - len(shown)}", True)
    if has_problem(differences):
        report.add("cause", _first_to_differ(comparison))


def _report_rare_steps(report: Report, comparison: Comparison) -> None:
    """A few batches may never meet a step with ``prob=0.1``, so compare again with every step firing."""
    try:
        _report_values(report, "prob=1", comparison.changed(always_fire))
    except ChainError as error:
        report.add("prob=1", f"not compared, as stock MONAI fails when every step fires: {error}")


def _differs(prefix: Comparison) -> bool:
    """Sizes may differ until a later crop, of which MONAI would log the voxels."""
    logger = logging.getLogger("dev_collate")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        for attempt in prefix, prefix.apart():
            with suppress(ChainError):
                return has_problem(attempt.differences())
        return False
    finally:
        logger.disabled = was_disabled


def _first_to_differ(comparison: Comparison) -> str:
    for length in range(len(comparison.steps) + 1):
        if not _differs(comparison.prefix(length)):
            continue
        if not length:
            return "The results differ without any step, so the dataset or collate_fn has draws that no seed reaches."
        step = comparison.steps[length - 1]
        place = f"The results part at step {comparison.offset + length - 1}, {name_step(step, with_keys=False)}."
        if any(has_users_lowering(leaf) or type(leaf) in PARENTS for leaf in leaves(step)):
            return f"{place} What `extend` was told may not be what its own code does:\ntry `extend.assert_same` on it."
        return (
            f"{place} If it is your own, it may keep state or draw from a generator\n"
            "that `set_random_state` does not reach. If it is "
            f"MONAI's, this is a fault in monai_gpu: please report it.{known_cause(step)}"
        )
    return "The difference did not come back on a second run, so some step draws from an unseeded generator."
