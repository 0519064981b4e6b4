"""The generators that a check must seed, and leave as they were."""

from __future__ import annotations

import inspect
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, Randomizable

from monai_gpu.batch.chain import Chain
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.batch.global_draws import GlobalDraws
from monai_gpu.batch.inputs import Samples
from monai_gpu.batch.own_generators import OwnGenerators
from monai_gpu.data.datasets.repeatable import objects_in
from monai_gpu.utils.generators import is_generator, set_state, state_of


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed the generators that a user's own steps may draw from, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def kept_generators(root: Any, seed: int) -> Iterator[None]:
    """`global_seed`, which also puts back the generators that `root` holds, or that its functions name."""
    found = [Randomizable.R, *objects_in(root)]
    for function in list(filter(inspect.isfunction, found)):
        with suppress(ValueError):  # a name that is not bound yet
            names = inspect.getclosurevars(function)
            found += [*names.nonlocals.values(), *names.globals.values()]
    states = [(one, state_of(one)) for one in found if is_generator(one)]
    try:
        with global_seed(seed):
            yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def gets_own_generators(step: Any) -> bool:
    """Whether a loader keeps this step of a library off the global generators, from which it draws in MONAI."""
    return isinstance(GlobalDraws(np.random.RandomState(0)).around(step, set()), OwnGenerators)


def find_global_draws(chain: Compose, batches: Sequence[Sequence[Any]], seed: int) -> list[str]:
    """Run a private `chain` as a loader would, and return what that would warn of."""
    draws = GlobalDraws(np.random.RandomState(seed))
    bound = Chain(chain, draws)
    with global_seed(seed), warnings.catch_warnings(), suppress(Exception):  # the comparison reports what fails
        warnings.simplefilter("ignore")
        for batch in [*batches, *batches]:  # the first call only raises the suspicion
            Engine(Options(), reported=bound.reported).trace(bound, Samples.of(batch, bool(chain.map_items)))
    return draws.found
