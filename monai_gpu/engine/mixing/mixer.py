"""Steps that need the whole batch. A chain is cut at each, and the sections between are traced as ever."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt

from monai_gpu.engine.collate import Collator
from monai_gpu.engine.inputs import Samples
from monai_gpu.engine.materialize import as_patches, is_empty
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.stock import STOCK, mix_as_stock, run_subclass
from monai_gpu.engine.runner import Runner, draw_choice
from monai_gpu.engine.steps import Mixing, Step, is_plain, walk
from monai_gpu.tracing.group import in_order
from monai_gpu.utils.errors import add_context, name_step

Section = Step | list[Step]  # a step for the whole batch, or steps for each sample


def sections(steps: Sequence[Step]) -> tuple[list[Step], list[Section]]:
    """The steps before the first that mixes, and the sections from there on. Nested chains are cut too."""
    first: list[Step] = []
    later: list[Section] = []
    last = first
    for step in steps:
        for section in _opened(step) if step.mixes and is_plain(step.transform) else [step]:
            if section.mixes:
                _check_container(section)
                later += [section, last := []]
            else:
                last.append(section)
    return first, list(filter(None, later))


def _opened(chain: Step) -> list[Step]:
    """A nested chain's steps that mix, and between them the chain with only its steps from there."""
    first, later = sections(chain.children or ())
    return [chain._replace(children=tuple(one), mixes=False) if type(one) is list else one for one in [first, *later]]


def _check_container(step: Step) -> None:
    for child in step.children or ():
        if child.mixes and not (type(step.transform) is mt.OneOf and isinstance(child.transform, Mixing)):
            inner = next(one for _, one in walk([child]) if one.mixes and one.children is None)
            raise ValueError(
                f"{name_step(inner.transform)} needs the whole batch at one point of the chain, but this "
                f"{name_step(step.transform)} takes each sample its own way. Move it out. Only RandMixUp(d), "
                "RandCutMix(d) and RandCopyPasted can be the direct choices of a OneOf, and their `prob` can skip "
                "samples too."
            )


@dataclass(slots=True)
class Mixer:
    """Runs the mixing steps of one batch.

    Attributes:
        watch: told of each key that a step mixed.
    """

    runner: Runner
    collator: Collator
    watch: Callable[[MixedKey, Any], None] | None = None

    def __call__(self, step: Step, samples: Samples) -> None:
        """Mix `samples`, of which each patch counts as one."""
        groups = as_patches(samples.groups, sys.maxsize)
        samples.groups = [group for group in groups if not is_empty(group)]
        if samples.groups:
            self._mix(step, samples)
        if empty := list(filter(is_empty, groups)):
            samples.groups = in_order(samples.groups + empty)

    def _mix(self, step: Step, samples: Samples) -> None:
        rows = Rows(samples, self.collator)
        choices = [draw_choice(step.transform) for _ in range(len(rows))] if step.children else None
        for number, branch in enumerate(step.children or (step,)):
            if branch.mixes:  # also if no sample chose it, so that neither errors nor dtypes depend on the draw
                chosen = [row for row in range(len(rows)) if choices is None or choices[row] == (number,)]
                self._edit(branch, rows, chosen)
        rows.store(always=self.watch is not None)
        if self.watch:
            for column in rows.columns.values():
                self.watch(column, step.transform)
        if choices is not None:  # the branches that do not mix come after those that do
            done, left = [], iter(choices)
            for group in samples.groups:
                own = dict(zip(group.paths, left, strict=False))
                done += self.runner.choose(step, [group], own, len(group.paths[0]))
            self.runner.context.end_runs(*done)
            samples.groups = done

    def _edit(self, step: Step, rows: Rows, chosen: Sequence[int]) -> None:
        transform = step.transform
        try:
            if isinstance(transform, Mixing):
                transform.mix(rows, chosen)
            elif type(transform) in STOCK:
                mix_as_stock(transform, rows)
            else:
                run_subclass(transform, rows, self.runner.fallbacks)
        except Exception as error:
            add_context(error, f"in {name_step(transform)}, which mixes the batch as it is at that step")
            raise
