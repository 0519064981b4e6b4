"""Tells the user why the first batches are slow."""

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
