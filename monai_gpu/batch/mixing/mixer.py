"""Steps that need the whole batch. A chain is cut at each, and the parts between run sample by sample as ever."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import monai.transforms as mt

from monai_gpu.batch.collate import Collator, Stacked
from monai_gpu.batch.mixing.columns import Column, Rows
from monai_gpu.batch.mixing.stock import mix_as_stock, run_subclass
from monai_gpu.batch.steps import Mixing, Step, walk
from monai_gpu.batch.tracer import Tracer
from monai_gpu.utils.errors import add_context, name_step

Stage = Step | list[Step]  # a step for the whole batch, or steps for each sample


def stages(steps: Sequence[Step]) -> tuple[list[Step], list[Stage]]:
    """The steps before the first that mixes, and the stages from there on. Nested chains are cut too."""
    first: list[Step] = []
    later: list[Stage] = []
    for stage in _cut(steps):
        last = later[-1] if later else first
        if isinstance(stage, list) and isinstance(last, list):
            last += stage
        else:
            later.append(stage)
    return first, later


def _cut(steps: Sequence[Step]) -> Iterator[Stage]:
    for step in steps:
        if not step.mixes:
            yield [step]
        elif type(step.transform) is mt.Compose:
            first, later = stages(step.children or ())
            for stage in [first, *later]:
                yield [step._replace(children=tuple(stage), mixes=False)] if isinstance(stage, list) else stage
        else:
            _check_container(step)
            yield step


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


@dataclass
class Mixer:
    """Runs the mixing steps of one batch.

    Attributes:
        stacked: the last batch that they made of each key. It is the result if no later step changes its rows.
        watch: told of each key that a step mixed.
    """

    tracer: Tracer
    stacked: dict[Hashable, Stacked] = field(default_factory=dict)
    watch: Callable[[Column, Any], None] | None = None

    def __call__(self, step: Step, samples: Sequence[Any], collator: Collator) -> list[Any]:
        choices, branches = [0] * len(samples), step.children or (step,)
        if step.children:
            choices = [step.transform.R.multinomial(1, step.transform.weights).argmax() for _ in samples]
        rows = Rows(samples, collator)
        for number, branch in enumerate(branches):
            if branch.mixes:  # also if no sample chose it, so that neither errors nor dtypes depend on the draw
                self._edit(branch, rows, [row for row, choice in enumerate(choices) if choice == number])
        mixed, stacked = rows.finish(always=self.watch is not None)
        self.stacked |= stacked
        if self.watch:
            for column in rows.columns.values():
                self.watch(column, step.transform)
        if step.children:
            mixed = [
                self._rest_of_choice(step, *each, collator) for each in enumerate(zip(mixed, choices, strict=True))
            ]
        return mixed

    def _edit(self, step: Step, rows: Rows, chosen: list[int]) -> None:
        transform = step.transform
        try:
            if isinstance(transform, Mixing):
                transform.mix(rows, chosen)
            elif not mix_as_stock(transform, rows):
                run_subclass(transform, rows, self.tracer.strict)
        except Exception as error:
            add_context(error, f"in {name_step(transform)}, which mixes the batch as it is at that step")
            raise

    def _rest_of_choice(self, step: Step, row: int, drawn: tuple[Any, int], collator: Collator) -> Any:
        """Run the branch of a `OneOf` that a sample chose, unless that has mixed it, and record the choice."""
        (sample, choice), one_of = drawn, step.transform
        if isinstance(sample, tuple):
            first = self._rest_of_choice(step, row, (sample[0], choice), collator)
            make = getattr(sample, "_make", tuple)
            return (
                [make([one, *sample[1:]]) for one in first] if isinstance(first, list) else make([first, *sample[1:]])
            )
        branch = (step.children or ())[choice]
        if not branch.mixes:
            self.tracer.label = lambda: collator.label(row)
            sample = self.tracer([branch], one_of, sample)
        return self.tracer.note_order(one_of, [choice], sample)


def flattened(result: Any) -> list[Any]:
    """The patches of a sample, however they are nested, or the sample alone."""
    return [row for part in result for row in flattened(part)] if isinstance(result, list) else [result]


def regrouped(result: Any, rows: Iterator[Any]) -> Any:
    """The next `rows`, nested as `result` is."""
    if not isinstance(result, list):
        return next(rows)
    parts = [(isinstance(part, list), regrouped(part, rows)) for part in result]
    return [one for nested, part in parts for one in ([part] if nested else flattened(part))]
