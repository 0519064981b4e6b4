"""The global generators, in a check."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose

from monai_gpu.batch.chain import Chain
from monai_gpu.batch.engine import Engine, Options
from monai_gpu.batch.global_draws import GlobalDraws
from monai_gpu.batch.inputs import Samples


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


def find_global_draws(chain: Compose, batches: Sequence[Sequence[Any]], seed: int) -> list[str]:
    """Run a private `chain` as a loader would, and return what that would warn of."""
    draws = GlobalDraws(np.random.RandomState(seed))
    bound = Chain(chain, draws)
    with global_seed(seed), warnings.catch_warnings(), suppress(Exception):  # the comparison reports what fails
        warnings.simplefilter("ignore")
        for batch in [*batches, *batches]:  # the first call only raises the suspicion
            Engine(Options(), reported=bound.reported).trace(bound, Samples.of(batch, bool(chain.map_items)))
    return draws.found
