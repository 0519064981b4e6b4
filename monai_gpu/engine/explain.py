"""A printable plan of a chain."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.core.ops import Apply, Argmax, Filter, Warp
from monai_gpu.core.planner import plan
from monai_gpu.core.stages import Pass, Reduction, Upload
from monai_gpu.engine.engine import Chain, Engine, Options
from monai_gpu.engine.inputs import Samples
from monai_gpu.engine.materialize import as_patches
from monai_gpu.engine.mixing.columns import MixedKey
from monai_gpu.engine.steps import Step, walk
from monai_gpu.tracing.chains import is_named_like_a_label
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.devices import without_default_device
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.generators import generators_kept


@without_default_device()
def explain_chain(chain: mt.Compose, read: Callable[[], Samples], options: Options) -> str:
    """Run a private copy of `chain`, with every random step firing, on the first sample, and tell what happened.

    `read` gives the samples anew for each run. An error in a step is part of the text.
    """
    bound, options = Chain(clone_chain(chain)), replace(options, strict=False)
    transforms = [step.transform for _, step in walk(bound.steps)]
    for transform in transforms:
        if isinstance(transform, mt.RandomizableTransform) and getattr(transform, "prob", 0) > 0:  # some have no gate
            transform.prob = 1.0
    report, samples = _Report(options.backend), read()
    passes_by_key = report.passes
    try:
        with generators_kept(chain):  # a user's function may draw from any of them
            _run(bound, samples, options, report)
            report.passes = {}  # the other runs only add verdicts and warnings
            for _ in _every_branch(transforms):
                _run(bound, read(), options, report)
    except Exception as error:  # a step can raise anything, and the plan of the others still holds
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]).split()
        report.warnings[f"Warning: when every random step fires, this sample fails with {' '.join(cause)}"] = None
    rows = [("  " * depth + name_step(step.transform), report.verdict(step)) for depth, step in walk(bound.steps)]
    width = max((len(name) for name, _ in rows), default=0)
    lines = ["Steps", *(f"  {name:{width}}  {verdict}".rstrip() for name, verdict in rows)]
    for key, passes in passes_by_key.items():
        lines += [f"Passes over {'the image' if key is None else repr(key)}, when every random step fires"]
        lines += [f"  {number}. {text}" for number, text in enumerate(passes, 1)]
    return "\n".join([*lines, *report.warnings])


def _run(chain: Chain, samples: Samples, options: Options, report: _Report) -> None:
    engine = Engine(options)
    engine.context.watch_step, engine.context.watch, engine.context.watch_mix = (
        report.step,
        report.volumes,
        report.mixed,
    )
    engine.trace(chain, _first_row(samples))
    engine.traced.groups = as_patches(engine.traced.groups[:1])
    engine.traced = _first_row(engine.traced)
    engine.collate()


def _first_row(samples: Samples) -> Samples:
    def first_of(groups: list[Group]) -> list[Group]:
        return [groups[0].for_rows(np.array([0]))]

    beside = {place: first_of(groups) for place, groups in samples.beside.items()}
    return Samples(first_of(samples.groups), beside, samples.tuples)


def _every_branch(transforms: Sequence[Any]) -> Iterator[None]:
    """Have the containers pick each of their steps in turn. There are at least two: a zoom may change nothing."""
    choosers = [one for one in transforms if type(one) in (mt.OneOf, mt.SomeOf) and one.transforms]
    for turn in range(max([2, *(len(chooser.transforms) for chooser in choosers)])):
        for chooser in choosers:
            chooser.weights = np.eye(len(chooser.transforms))[turn % len(chooser.transforms)]
            chooser.min_num_transforms = chooser.max_num_transforms = 1
        yield


class _Report:
    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._reasons: dict[int, str | None] = {}
        self.passes: dict[Hashable, list[str]] = {}
        self.warnings: dict[str, None] = {}  # an ordered set

    def step(self, transform: Any, reason: str | None) -> None:
        self._reasons[id(transform)] = self._reasons.get(id(transform)) or reason

    def mixed(self, column: MixedKey, transform: Any) -> None:
        key = column.key
        self.passes.setdefault(key, []).append(f"{type(transform).__name__} mixes the whole batch, in place")
        if column.blended and len(column.shape) > 2 and column.shape[0] == 1 and is_named_like_a_label(key):
            self.warnings[
                f"Warning: {key!r} looks like a label, but {type(transform).__name__} blends its one channel. Unless "
                "it is binary, put AsDiscreted(to_onehot=...) first."
            ] = None

    def verdict(self, step: Step) -> str:
        if step.children is not None:
            return ""
        if step.mixes:
            return "on the whole batch"
        reason = self._reasons.get(id(step.transform)) or (step.lowering if isinstance(step.lowering, str) else None)
        if reason:
            return f"falls back to one sample at a time: {reason}"
        return "fused" if id(step.transform) in self._reasons else "fused (not reached by this sample)"

    def volumes(self, volumes: Volumes, reason: str) -> None:
        volumes, texts = volumes.for_rows(np.array([0])), []
        source = volumes.ops[0].op
        if not volumes.has_ops() and source.device == volumes.device and (reason or volumes.step is None):
            return
        where = f"{volumes.device}, {backends.choose(self._backend, volumes.device)}"
        if source.device != volumes.device:
            texts.append(f"copy from {source.device} to {volumes.device}, only the window that is read")
        for stage in plan(volumes.resolved(), 1, source.device):
            if isinstance(stage, Upload):
                continue
            names = " + ".join(
                dict.fromkeys(type(step).__name__ for one in stage.entries for step in one.steps if step)
            )
            if isinstance(stage, Pass):
                shape, dtype = "x".join(map(str, stage.channels + stage.size)), str(stage.dtype).removeprefix("torch.")
                texts.append(f"{names or 'copy'} -> {shape} {dtype} [{where}]")
            elif isinstance(stage, Reduction):
                texts.append(f"statistics for {names} [{where}]")
            elif not stage.op.free:
                how = "one sample at a time" if stage.op.operands is None else "many samples at once"
                texts.append(f"{names} [{volumes.device}, torch, {how}]")
        texts[-1] += f", early because {reason}" if reason else ""
        passes = self.passes.setdefault(volumes.key, [])
        if passes[-len(texts) :] != texts:  # the patches of a sample all tell the same
            passes += texts
        self._check_label(volumes)

    def _check_label(self, volumes: Volumes) -> None:
        (source, _), *ops = volumes.row_ops(0)
        if not (is_named_like_a_label(volumes.key) or source.dtype in (torch.bool, torch.int64)):
            return
        argmaxes = [place for place, (op, _) in enumerate(ops) if type(op) is Argmax]  # before these lie scores
        for op, steps in ops[max(argmaxes, default=0) :]:
            interpolates = op.linear if isinstance(op, Warp | Filter) else isinstance(op, Apply) and op.interpolates
            if interpolates:
                subject = "the image" if volumes.key is None else repr(volumes.key)
                self.warnings[
                    f"Warning: {subject} looks like a label, but {type(steps[-1]).__name__} interpolates it, which "
                    'blends its classes. Give it mode="nearest".'
                ] = None
