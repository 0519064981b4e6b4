"""A printable plan of a chain."""

from __future__ import annotations

import random
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu import backends
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.batch.mixing.columns import Column
from monai_gpu.batch.steps import Step, walk
from monai_gpu.core.ops import Apply, Filter, Warp
from monai_gpu.core.planner import Pass, Reduction, plan
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.context import volumes_in
from monai_gpu.tracing.volume import Volume
from monai_gpu.utils.errors import name_step

_LABEL_NAME = re.compile(r"label|lbl|seg|mask|(?<![a-z])gt(?![a-z])", re.IGNORECASE)


def explain_chain(chain: mt.Compose, samples: Sequence[Any], options: Options) -> str:
    """Run a private copy of `chain`, with every random step firing, on the first sample, and tell what happened."""
    run = Engine(clone_chain(chain), replace(options, strict=False))
    transforms = [step.transform for _, step in walk(run.steps)]
    for transform in transforms:
        if isinstance(transform, mt.RandomizableTransform) and transform.prob > 0:
            transform.prob = 1.0
    report = _Report(options.backend)
    run.tracer.watch, run.tracer.context.watch = report.step, report.volume
    run.mixer.watch = report.mixed
    with _global_generators_kept():
        (result,) = run.draw(samples[:1])
        run.collate([result[:1] if isinstance(result, list) else result])
        run.tracer.context.watch, run.mixer.watch = lambda volume, _: report.check_label(volume), None
        for _ in _every_branch(transforms):
            for volume in volumes_in(run.draw(samples[:1])):
                report.check_label(volume)
    rows = [("  " * depth + name_step(step.transform), report.verdict(step)) for depth, step in walk(run.steps)]
    width = max((len(name) for name, _ in rows), default=0)
    lines = ["Steps", *(f"  {name:{width}}  {verdict}".rstrip() for name, verdict in rows)]
    for key, passes in report.passes.items():
        lines += [f"Passes over {'the image' if key is None else repr(key)}, when every random step fires"]
        lines += [f"  {number}. {text}" for number, text in enumerate(passes, 1)]
    return "\n".join([*lines, *report.warnings])


def _every_branch(transforms: Sequence[Any]) -> Iterator[None]:
    """Have the containers pick each of their steps in turn. There are at least two: a zoom may change nothing."""
    choosers = [one for one in transforms if type(one) in (mt.OneOf, mt.SomeOf) and one.transforms]
    for turn in range(max([2, *(len(chooser.transforms) for chooser in choosers)])):
        for chooser in choosers:
            chooser.weights = np.eye(len(chooser.transforms))[turn % len(chooser.transforms)]
            chooser.min_num_transforms = chooser.max_num_transforms = 1
        yield


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """A user's function may draw from these."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


class _Report:
    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._reasons: dict[int, str | None] = {}
        self.passes: dict[Hashable, list[str]] = {}
        self.warnings: dict[str, None] = {}  # an ordered set

    def step(self, transform: Any, reason: str | None) -> None:
        self._reasons[id(transform)] = self._reasons.get(id(transform)) or reason

    def mixed(self, column: Column, transform: Any) -> None:
        key = column.key
        self.passes.setdefault(key, []).append(f"{type(transform).__name__} mixes the whole batch, in place")
        if column.blended and len(column.shape) > 2 and column.shape[0] == 1 and _LABEL_NAME.search(str(key)):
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

    def volume(self, volume: Volume, reason: str) -> None:
        if not volume.ops and volume.stored.device == volume.device and (reason or volume.step is None):
            return
        where = f"{volume.device}, {backends.choose(self._backend, volume.device)}"
        texts, done = [], 0
        if volume.stored.device != volume.device:
            texts.append(f"copy from {volume.stored.device} to {volume.device}, only the window that is read")
        for stage in plan(volume.ops, tuple(volume.stored.shape), volume.stored.dtype):
            if isinstance(stage, Pass):
                names = dict.fromkeys(
                    type(step).__name__ for steps in volume.authors[done : stage.ops] for step in steps
                )
                shape, dtype = "x".join(map(str, stage.full_shape)), str(stage.dtype).removeprefix("torch.")
                texts.append(f"{' + '.join(names) or 'copy'} -> {shape} {dtype} [{where}]")
                done = stage.ops
            elif isinstance(stage, Reduction):
                texts.append(f"statistics for {self._author(volume, stage.measure)} [{where}]")
            elif not stage.free:
                texts.append(f"{self._author(volume, stage)} [{volume.device}, torch, one sample at a time]")
        texts[-1] += f", early because {reason}" if reason else ""
        passes = self.passes.setdefault(volume.key, [])
        if passes[-len(texts) :] != texts:  # the patches of a sample all tell the same
            passes += texts
        self.check_label(volume)

    @staticmethod
    def _author(volume: Volume, op: object) -> str:
        return next(type(steps[0]).__name__ for one, steps in zip(volume.ops, volume.authors, strict=True) if one is op)

    def check_label(self, volume: Volume) -> None:
        if not (_LABEL_NAME.search(str(volume.key)) or volume.stored.dtype in (torch.bool, torch.int64)):
            return
        for op, steps in zip(volume.ops, volume.authors, strict=True):
            interpolates = op.linear if isinstance(op, Warp | Filter) else isinstance(op, Apply) and op.interpolates
            if interpolates:
                subject = "the image" if volume.key is None else repr(volume.key)
                self.warnings[
                    f"Warning: {subject} looks like a label, but {type(steps[-1]).__name__} interpolates it, which "
                    'blends its classes. Give it mode="nearest".'
                ] = None
