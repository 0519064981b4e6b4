"""Keeps Python's garbage collector from tracing the plans of a large batch.

A sample's plan is some thirty small objects that all die with the batch. Left to itself, the collector takes them for
long-lived, and answers with a full collection every few batches: a third of the time, for hundreds of small images.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_LARGE_BATCH = 16  # samples; fewer hardly set the collector off
_GRACE = 50_000  # new objects


@contextmanager
def patient(samples: int) -> Iterator[None]:
    """Put off collections, but never switch them off. A threshold that anyone else sets meanwhile stays."""
    usual = gc.get_threshold()[0]
    raises = samples >= _LARGE_BATCH and 0 < usual < _GRACE
    try:
        if raises:
            gc.set_threshold(_GRACE)
        yield
    finally:
        if raises and gc.get_threshold()[0] == _GRACE:
            gc.set_threshold(usual)
