"""What every backend tells the user: why the first batches are slow, and what it has no code for."""

from __future__ import annotations

import logging
from functools import cache

from torch.utils.data import get_worker_info


@cache
def say_compiling() -> None:
    """Once in a process, and in only the first of a loader's workers."""
    if (worker := get_worker_info()) is None or worker.id == 0:
        logging.getLogger("monai_gpu").warning(
            "monai_gpu is compiling kernels, which are kept for later runs. `monai-gpu compile` does that beforehand."
        )


def unknown(kind: str, value: object, backend: str) -> NotImplementedError:
    """The error for an opcode, padding or sampler that a backend lacks. Guessing would give a wrong sample."""
    return NotImplementedError(f"monai_gpu's {backend} cannot run the unknown {kind} {value!r}.")
