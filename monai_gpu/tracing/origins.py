"""Remembers what was found out about voxels that a loader keeps between batches."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from monai_gpu.core.ops import Filter, Measure, Op, Taps
from monai_gpu.core.views import View

_ANSWERS = 4  # for each origin; a chain seldom asks more than one question, but a schedule may change it every epoch
_PLAIN = (type(None), bool, int, float, str, Enum, torch.dtype, np.generic)
_lock = threading.Lock()


class Origin:
    """Stands for voxels that never change, whichever device a copy of them is on."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, Any] = {}

    def remember(self, question: Hashable, answer: Any) -> None:
        with _lock:  # readers need none, as the dictionary is replaced
            self.answers = dict([*self.answers.items(), (question, answer)][-_ANSWERS:])


class _Unrepeatable(Exception):
    """Ops cannot be told from others by their values."""


def question_about(
    origins: Sequence[Origin | None], chains: Sequence[Sequence[tuple[Op, tuple[Any, ...]]]], settings: tuple[Any, ...]
) -> Hashable | None:
    """A key that is equal only if `settings` are, and the voxels that each chain of ops makes of its origin.

    None if voxels are not kept, or if an op was drawn at random and will hardly come again. Each op comes with its
    steps. The answer belongs with the first origin.
    """
    if None in origins or any(
        isinstance(step, Randomizable) for chain in chains for _, steps in chain for step in steps
    ):
        return None
    others = tuple(None if origin is origins[0] else origin for origin in origins)
    try:
        return _frozen(settings, ()), others, tuple(_frozen(ops, ops) for ops in ([op for op, _ in c] for c in chains))
    except _Unrepeatable:
        return None


def _frozen(item: Any, ops: Sequence[Op]) -> tuple[Any, ...]:
    if isinstance(item, _PLAIN):
        return type(item), item
    if isinstance(item, tuple | list):
        return type(item), *(_frozen(one, ops) for one in item)
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tobytes()
    if isinstance(item, View):
        return View, item.shape, item.matrix.tobytes()
    if isinstance(item, Filter):
        return Filter, _frozen((item.taps, item.fill), ops)
    if isinstance(item, Taps):
        return _frozen((item.first, item.count, item.weights, item.divisor), ops)
    if isinstance(item, Measure) and (places := [place for place, op in enumerate(ops) if op is item]):
        return Measure, places[0], item.channel_wise, item.nonzero
    if isinstance(item, partial) and isinstance(item.func, BuiltinFunctionType | FunctionType):
        options = [pair for pair in item.keywords.items() if pair[0] != "check"]  # which changes no voxel
        return item.func, _frozen((item.args, options), ops)
    raise _Unrepeatable
