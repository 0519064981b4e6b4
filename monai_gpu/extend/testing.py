"""Holds a transform's fused form against its own code."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.checks.compare import compare, with_ties_moved
from monai_gpu.engine.engine import Chain, Engine, Options
from monai_gpu.engine.inputs import Samples
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.registry import draws_dense_field, kind_of
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils.errors import name_step


def assert_same(
    transform: Callable[..., Any], samples: Sequence[Any], device: str | torch.device = "cpu", seeds: int = 8
) -> None:
    """Raise an `AssertionError` unless `transform` is fused and gives for `samples` what its own code does.

    Values, dtypes, shapes, affines and history must agree. Values may differ by 0.1% of their range, and whole
    numbers not at all, except at a tie between two nearest neighbours. A random transform is tried with its own `prob`
    and with 1. Neither `transform` nor `samples` is changed.

    Args:
        transform: an instance of the class that was declared.
        samples: as the transform meets them in your chain. Give several, with different values.
        device: where the fused form runs. The transform's own code runs where the samples are.
        seeds: how many to try.
    """
    samples = list(samples)
    if not samples or seeds < 1:
        raise ValueError("assert_same needs at least one sample and one seed.")
    for prob in dict.fromkeys([transform.prob, 1.0]) if hasattr(transform, "prob") else [None]:
        for seed in range(seeds):
            twin: Any = clone_chain(transform)
            if prob is not None:
                twin.prob = prob
            for problem in _problems(mt.Compose([twin]).set_random_state(seed), samples, device):
                setting = f"seed {seed}" if prob is None else f"seed {seed} and prob={prob}"
                raise AssertionError(f"With {setting}, the fused form of {name_step(transform)} {problem}.")


def _run(chain: mt.Compose, samples: list[Any]) -> list[Any]:
    return [chain(copy.deepcopy(sample)) for sample in samples]


def _problems(own: mt.Compose, samples: list[Any], device: str | torch.device) -> Iterator[str]:
    fused, reasons = clone_chain(own), []
    (transform,) = fused.transforms
    is_dense = draws_dense_field(transform)
    if is_dense:  # its fused form draws other numbers, so it is the parent's code that must agree
        transform.__class__ = kind_of(transform)
    for _ in range(2):  # a draw too many or too few shows in the next batch
        tied = with_ties_moved(partial(lambda chain: _run(clone_chain(chain), samples), clone_chain(own)))
        want = _run(own, samples)
        if is_dense:
            got = _run(fused, samples)
        else:
            engine = Engine(Options())
            engine.context.watch_step = lambda _, reason: reasons.append(reason)
            engine.trace(Chain(fused), Samples.of(copy_to_device(samples, device), True))
            got = engine.collate(list)
        yield from (f"does not run, because {reason}" for reason in reasons if reason)
        differences = compare({"samples": got}, {"samples": want}, ({"samples": one} for one in tied))
        yield from (f"differs from its own code: {one}" for one in differences if one.problem)
