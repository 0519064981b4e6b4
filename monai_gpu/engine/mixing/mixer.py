"""Runs the steps that need the whole batch, MONAI's mixers too. The sections between them are traced as ever."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.rows import Shape
from monai_gpu.engine.collate import Collator
from monai_gpu.engine.fallback import Fallbacks
from monai_gpu.engine.inputs import Samples
from monai_gpu.engine.materialize import as_patches, is_empty
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.edits import Blend, Paste
from monai_gpu.engine.runner import Runner, draw_choice
from monai_gpu.engine.steps import STOCK_MIXERS, Mixing, Step, walk
from monai_gpu.integrations import private
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.group import in_order
from monai_gpu.utils.errors import add_context, name_step

Section = Step | list[Step]  # a step for the whole batch, or steps for each sample


def sections(steps: Sequence[Step]) -> list[Section]:
    """`steps`, cut at each that mixes. The first section is a list, which may be empty. Nested chains are cut too."""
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
    return [first, *filter(None, later)]


def _opened(chain: Step) -> list[Step]:
    """A nested chain's steps that mix, and between them the chain with only its steps from there."""
    parts = sections(chain.children or ())
    return [chain._replace(children=tuple(one), mixes=False) if isinstance(one, list) else one for one in parts]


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


def mix(step: Step, samples: Samples, runner: Runner, collator: Collator) -> None:
    """Mix `samples`, of which each patch counts as one."""
    groups = as_patches(samples.groups, sys.maxsize)
    samples.groups = [group for group in groups if not is_empty(group)]
    if samples.groups:
        rows = Rows(samples, collator)
        choices = [draw_choice(step.transform) for _ in range(len(rows))] if step.children else None
        for number, branch in enumerate(step.children or (step,)):
            if branch.mixes:  # also if no sample chose it, so that neither errors nor dtypes depend on the draw
                chosen = [row for row in range(len(rows)) if choices is None or choices[row] == (number,)]
                _edit(branch.transform, rows, chosen, runner.fallbacks)
        rows.store(step.transform)
        if choices is not None:  # the branches that do not mix come after those that do
            done, left = [], iter(choices)
            for group in samples.groups:
                done += runner.choose(step, [group], dict(zip(group.paths, left, strict=False)), len(group.paths[0]))
            runner.context.end_runs(*done)
            samples.groups = done
    if empty := list(filter(is_empty, groups)):
        samples.groups = in_order(samples.groups + empty)


def _edit(transform: Any, rows: Rows, chosen: Sequence[int], fallbacks: Fallbacks) -> None:
    try:
        if isinstance(transform, Mixing):
            transform.mix(rows, chosen)
        elif type(transform) in STOCK_MIXERS:
            _mix_as_stock(transform, rows)
        else:
            _run_subclass(transform, rows, fallbacks)
    except Exception as error:
        add_context(error, f"in {name_step(transform)}, which mixes the batch as it is at that step")
        raise


def _mix_as_stock(transform: mt.Transform, rows: Rows) -> None:
    """Add the edits that one of MONAI's mixers draws. A dictionary form holds the array form that does so."""
    mixer = next((one for one in vars(transform).values() if type(one) in STOCK_MIXERS), transform)
    if not (columns := rows.of(transform)) and type(mixer) is not mt.MixUp:
        return
    weights, partners, corner = _draw(mixer, len(rows), None if type(mixer) is mt.MixUp else columns[0].shape)
    is_cut_out = type(mixer) is mt.CutOut
    mixed = np.flatnonzero(is_cut_out | (partners != np.arange(len(rows))))
    weights, partners = weights[mixed], partners[mixed]
    if type(mixer) is mt.MixUp:
        _mix_up(columns + rows.beside(), Blend(mixed, partners, 1 - weights.astype(np.float64)))
        return
    labels = [] if is_cut_out else rows.named(getattr(transform, "label_keys", ())) + rows.beside()
    for column in dict.fromkeys(columns + labels):
        if not column.shape:
            raise TypeError(
                f"MONAI's mixers need a channel axis, but {column} is a single number. Make classes vectors with "
                "AsDiscreted(keys, to_onehot=number of classes), and weight them with RandCutMixd(label_keys=...)."
            )
        if column in columns or math.prod(column.size) != 1:
            paste = Paste(mixed, None if is_cut_out else partners, *_boxes(weights, corner, column.size))
            column.pastes += paste.nonempty()
        else:  # MONAI takes the partner's class vector, whatever the size of the box
            size = columns[0].size
            column.blend(Blend(mixed, partners, _boxes(weights, corner, size)[1].prod(1) / math.prod(size)))


def _draw(mixer: Any, count: int, shape: Shape | None) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The share that each of `count` samples keeps, its partner, and the corner that all boxes have in common."""
    private.require(mixer.__class__)
    twin = copy.copy(mixer)  # which shares the generator
    twin.batch_size = count
    twin.randomize(None if shape is None else torch.empty(count, *shape, device="meta"))
    weights, partners, corner = twin._params
    return weights.numpy(), np.asarray(partners), [int(start) for start in corner]


def _boxes(weights: np.ndarray, corner: list[int], size: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Each row's box, as starts and sizes. MONAI takes a square root whatever the rank, and adds in float32."""
    cut = min(len(size), len(corner))
    sizes = np.full((len(weights), len(size)), size, np.int64)
    starts = np.zeros_like(sizes)
    starts[:, :cut] = np.minimum(corner[:cut], size[:cut])
    sides = np.sqrt((np.float32(1) - weights).astype(np.float64))[:, None] * size[:cut]
    stops = np.ceil(starts[:, :cut].astype(np.float32) + sides.astype(np.float32))
    sizes[:, :cut] = np.minimum(stops, size[:cut]) - starts[:, :cut]
    return starts, sizes


def _mix_up(columns: list[MixedKey], blend: Blend) -> None:
    for column in columns:
        if len(column.shape) < 3 and not column.dtype.is_floating_point:
            raise TypeError(
                f"MixUp cannot blend the integer classes of {column}. Make them vectors first, with "
                "AsDiscreted(keys, to_onehot=number of classes)."
            )
        column.blend(blend)  # MONAI truncates that, which erases a mask


def _run_subclass(transform: Any, rows: Rows, fallbacks: Fallbacks) -> None:
    """Call `transform` itself on the stacked keys, and keep what it returns."""
    if fallbacks.strict:
        raise RuntimeError(
            f"{type(transform).__name__} would run unfused, because it is a subclass of one of MONAI's mixers and may "
            "behave otherwise. Replace it, or pass strict=False."
        )
    columns, name = rows.of(transform), name_step(transform)
    if isinstance(transform, mt.MapTransform):
        columns += rows.named(getattr(transform, "label_keys", ()))
        returned = fallbacks.on_batch(name, transform, {column.key: column.unmixed() for column in columns})
        results = [returned[column.key] for column in columns]
    else:
        columns += [] if isinstance(transform, mt.CutOut) else rows.beside()
        returned = fallbacks.on_batch(name, lambda batches: transform(*batches), list(map(MixedKey.unmixed, columns)))
        results = returned if len(columns) > 1 else [returned]
    for column, result in zip(columns, results, strict=True):
        column.replace(torch.as_tensor(result, device=column.device).as_subclass(torch.Tensor))
