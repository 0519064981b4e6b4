"""Takes groups through a chain as `Compose` would take each sample, piling up ops wherever a step has a lowering.

`BatchCompose`, the loaders, `Compose`, inverses and the inferer all go through here. They differ in their `Fallbacks`,
and in what they make of the resulting groups.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor

from monai_gpu.core.merging import RunEnd, is_mergeable
from monai_gpu.core.rows import FAILED_ROW, Each, Entry, each, full_mask
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.fallback import Fallbacks
from monai_gpu.engine.materialize import is_empty, pack, unnest
from monai_gpu.engine.steps import Step
from monai_gpu.lowering.inverses import undo
from monai_gpu.lowering.post.invert import RUNNING
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.group import Group, Path, evenly, in_order
from monai_gpu.tracing.history import Later, push, record
from monai_gpu.tracing.reading import Stored, Uneven, trace
from monai_gpu.tracing.registry import Decline, NoKeys
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.errors import add_context, name_step

_MOST_JOINED = 16  # parts that went their own ways: each one's ops take room in the table of all
Choice = tuple[int, ...]  # which of a container's steps a sample takes, in their order
Places = dict[int, list[Group]]  # the groups at each place of the samples' tuples; other samples have only place 0
Before = Callable[[int], object]  # is called with a sample's number before anything is drawn for it


class Runner:
    """Runs the steps of one batch or one sample, or undoes them.

    Every step meets its rows in their order, so each draw falls where MONAI's would.

    Attributes:
        describe: names a sample in errors, given its number.
        in_turn: whether steps share a generator or other state, so that each must meet one row at a time.
    """

    def __init__(self, fallbacks: Fallbacks, describe: Callable[[int], str] = lambda _: "the sample") -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "monai_gpu's transforms cannot be captured in a CUDA graph: they draw and plan on the host for each "
                "batch, which a replay would not do. Call them outside the capture, and copy their result to the "
                "graph's input."
            )
        self.context, self.describe, self.fallbacks = fallbacks.context, describe, fallbacks
        self.in_turn = False

    def undo(self, chain: mt.Compose, groups: list[Group]) -> list[Group]:
        """What `chain.inverse` makes of the samples of `groups`."""
        call = Call(chain, groups[0], self.context, self.fallbacks)
        return [done for group in groups for done in undo(chain, group, call)]

    def take_turns(self, steps: Sequence[Step], chain: mt.Compose, places: Places, before: Before | None) -> Places:
        """Take each sample through all of `steps` before the next."""
        samples: dict[tuple[int, int], list[Group]] = {}
        for place, groups in places.items():
            for group in groups:
                if steps[0].children is None and isinstance(steps[0].lowering, str):  # one launch, not one for each
                    group = self.fallbacks.finished(group, f"{name_step(steps[0].transform)} needs it")
                for part in group.split([path[0] for path in group.paths]):
                    samples.setdefault((part.paths[0][0], place), []).append(part)
        done: Places = {place: [] for place in places}
        self.in_turn = True
        for (number, place), groups in sorted(samples.items()):
            if before and not place:
                before(number)
            done[place] += self.sequence(steps, chain, groups, 1)
        self.in_turn = False
        # Ops that wait would each take room for all rows.
        return {place: own if any(map(Group.volumes, own)) else in_order(own) for place, own in done.items()}

    def sequence(self, steps: Sequence[Step], chain: mt.Compose, groups: list[Group], depth: int) -> list[Group]:
        """Run `steps` on the data that the first `depth` numbers of a path lead to."""
        token = RUNNING.set((*RUNNING.get(), chain))
        try:
            return self._sequence(steps, chain, groups, depth)
        finally:
            RUNNING.reset(token)

    def _sequence(self, steps: Sequence[Step], chain: mt.Compose, groups: list[Group], depth: int) -> list[Group]:
        deepest, unpack = depth + int(chain.map_items), chain.unpack_items
        for step in steps:
            reach, done = depth if step.takes_lists else deepest, []
            if step.children is not None and step.takes_lists:
                groups = self._nested(step, groups, depth)
                continue
            for group in groups:
                if len(group.paths[0]) > reach:
                    groups = pack(groups, reach, self.context, f"{name_step(step.transform)} takes a whole list")
                    break
            for group in groups:
                if type(group.data) is not Each and not self.in_turn:
                    done += self._step(step, group, unpack)
                    continue
                for part in unnest(group, reach):
                    if len(part.paths[0]) < reach and is_empty(part):
                        done.append(part)
                        continue
                    for one in part.split(part.paths) if self.in_turn else [part]:
                        done += self._step(step, one, unpack)
            groups = done
        return groups

    def _nested(self, step: Step, groups: list[Group], depth: int) -> list[Group]:
        context, outer, chain = self.context, self.context.overrides, step.transform
        if own_overrides := context.lazy and chain.overrides:
            context.overrides = chain.overrides
        if is_plain(chain) or not step.children:
            groups = self.sequence(step.children or (), chain, groups, depth)
        else:
            units = dict.fromkeys(path[:depth] for group in groups for path in group.paths)
            groups = self.choose(step, groups, {unit: draw_choice(chain) for unit in units}, depth)
        if own_overrides:
            context.end_runs(*groups)
            context.overrides = outer
        return groups

    def choose(self, step: Step, groups: list[Group], choices: dict[Path, Choice], depth: int) -> list[Group]:
        """Take the rows of each of `choices` through its steps of a `OneOf`, `SomeOf` or `RandomOrder`."""
        chain, children = step.transform, step.children or ()
        if not self.in_turn and all(len(choice) < 2 for choice in choices.values()):  # no step is in two choices
            rounds = [[[unit for unit in choices if choices[unit] == one] for one in dict.fromkeys(choices.values())]]
        else:
            # A step that is chosen twice must make both draws for one sample before it meets the next.
            kinds = {unit: (one, (self.in_turn or len(set(one)) < len(one)) and unit) for unit, one in choices.items()}
            runs = [list(run) for _, run in itertools.groupby(choices, kinds.get)]
            rounds = [runs[start : start + _MOST_JOINED] for start in range(0, len(runs), _MOST_JOINED)]
        rows: dict[Path, list[tuple[int, int]]] = {}
        for number, group in enumerate(groups):
            for row, path in enumerate(group.paths):
                rows.setdefault(path[:depth], []).append((number, row))
        result = []
        for parts in rounds:
            done = []
            for units in parts:
                choice, own = choices[units[0]], _pick(groups, [row for unit in units for row in rows[unit]])
                steps = [children[index] for index in choice if not children[index].mixes]
                done += self._note_choice(chain, choice, self.sequence(steps, chain, own, depth), depth)
            result += in_order(done) if len(parts) > 1 else done
        return result

    def _note_choice(self, chain: Any, choice: Choice, groups: list[Group], depth: int) -> list[Group]:
        """Record which of its steps a container ran, for its inverse. MONAI does not where those made a list."""
        header = self.context.header(chain)
        if header is None:
            return groups
        order = Later(np.array, list(choice)) if type(chain) is mt.RandomOrder else list(choice)
        extra = {"index": np.int64(choice[0])} if type(chain) is mt.OneOf else {"applied_order": order}

        def note(group: Group) -> Group:
            if len(group.paths[0]) > depth:
                return group
            data = group.open().data
            if type(chain) is mt.SomeOf and type(data) is dict and any(chain.trace_key(key) in data for key in data):
                return self.fallbacks.run(partial(_note_as_some_of, chain, choice), group, "SomeOf notes it")
            for key, column in group.columns().items():
                if type(column) is Each and any(isinstance(one, MetaTensor | Stored) for one in column):
                    group.put(key, trace(column))
            for volumes in group.volumes():
                push(volumes, record(header, each(lambda shape: shape[1:], volumes.shape), extra))
            return group

        return [done for group in groups for done in evenly(note, group)]

    def _step(self, step: Step, group: Group, unpack: bool) -> list[Group]:
        transform, lowering, children, _, _ = step
        if children is not None:  # it meets each row on its own
            return self._nested(step, [group], len(group.paths[0]))
        try:
            reason = lowering if isinstance(lowering, str) else self._lower(lowering, transform, group)
            return [group if reason is None else self.fallbacks.part_of(transform, transform, group, reason, unpack)]
        except Uneven as uneven:
            kinds = uneven.kinds
        except Exception as error:
            row = vars(error).pop(FAILED_ROW, 0)
            sample = group.paths[row if row < len(group) else 0][0]
            add_context(error, f"in {name_step(transform)} on {self.describe(sample)}")
            raise
        return [done for part in group.split(kinds) for done in self._step(step, part, unpack)]

    def _lower(self, lowering: Callable[..., None], transform: Any, group: Group) -> str | None:
        """Add the ops of `transform` to `group`, or say why it has to fall back."""
        context = self.context
        if self.fallbacks.left_device:
            self.fallbacks.send_back(group)
        start = Entry(None, 0).number if context.lazy else 0
        try:
            lowering(transform, Call(transform, group, context, self.fallbacks))
        except Decline as declined:
            if isinstance(declined, NoKeys) and not isinstance(transform, mt.MultiSampleTrait):
                _draw_only(transform, group)
                return None
            _split_by_size(group)
            return str(declined)
        if context.lazy:
            self._extend_runs(transform, group, start)
        if context.watch_step:
            context.watch_step(transform, None)
        return None

    def _extend_runs(self, transform: Any, group: Group, start: int) -> None:
        """End the lazy runs before a step, for the rows to which it has added anything that a run cannot hold."""
        columns = [(volumes, [one for one in volumes.ops if one.number > start]) for volumes in group.volumes()]
        mask = full_mask(len(group)) if self.fallbacks.lazy is None and not getattr(transform, "lazy", False) else 0
        for _, added in columns:
            for entry in added:
                mask |= 0 if type(entry.op) in (Tensors, RunEnd) or is_mergeable(entry.op) else entry.mask
        for volumes, added in columns if mask else ():
            volumes.ops.insert(len(volumes.ops) - len(added), Entry(self.context.run_end(volumes), mask, number=start))
            volumes.ops.append(Entry(RunEnd(None), mask))


def draw_choice(chain: Any) -> Choice:
    if type(chain) is mt.OneOf:
        return (int(chain.R.multinomial(1, chain.weights).argmax()),)
    if type(chain) is mt.RandomOrder:
        return tuple(chain.R.permutation(range(len(chain.transforms))).tolist())
    count = chain.R.randint(chain.min_num_transforms, chain.max_num_transforms + 1)
    return tuple(chain.R.choice(len(chain.transforms), count, replace=chain.replace, p=chain.weights).tolist())


def _pick(groups: list[Group], rows: list[tuple[int, int]]) -> list[Group]:
    """The groups of some `rows`, each given by the number of its group and its place there."""
    parts = ((groups[number], [row for _, row in run]) for number, run in itertools.groupby(rows, lambda row: row[0]))
    return [group if len(own) == len(group) else group.for_rows(np.array(own)) for group, own in parts]


def _note_as_some_of(chain: mt.SomeOf, choice: Choice, sample: dict[Any, Any]) -> dict[Any, Any]:
    """`SomeOf` alone also notes itself in a history that is kept under a key of its own."""
    for key in list(sample):
        if isinstance(sample[key], MetaTensor) or chain.trace_key(key) in sample:
            chain.push_transform(sample, key, extra_info={"applied_order": list(choice)})
    return sample


def _split_by_size(group: Group) -> None:
    """Have a group that a lowering declined split, if its rows differ in size. Only some may be the reason."""
    sizes = [volumes.size for volumes in group.volumes() if volumes.step and type(volumes.size) is Each]
    if sizes:
        raise Uneven(list(zip(*sizes, strict=True)))


def _draw_only(transform: Any, group: Group) -> None:
    """Call a transform that has none of its keys in the rows, and so touches no image, for its draws."""
    loose = {key: column for key, column in group.data.items() if not isinstance(column, Volumes)}
    results = [transform({key: column[row] for key, column in loose.items()}) for row in range(len(group))]
    group.data |= {key: Each(result[key] for result in results) for key in loose}
