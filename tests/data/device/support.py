"""Loaders and batch types for the tests on a simulated GPU and on a real one."""

import collections
import dataclasses
import gc

import numpy as np
import torch
from monai.transforms import Flipd

from monai_gpu import ThreadDataLoader


class Numbered:
    """Item i is full of i."""

    def __init__(self, count, shape=(1, 4, 4), hook=None):
        self.count, self.shape, self.hook = count, shape, hook

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        if self.hook:
            self.hook(i)
        return {"x": torch.full(self.shape, float(i), device="cpu")}


def numbered(count, *steps, shape=(1, 4, 4), hook=None, **options):
    options = {"device": "cuda", "track_meta": False, "device_transform": [Flipd("x", 0), *steps]} | options
    return ThreadDataLoader(Numbered(count, shape, hook), **options)


class Collects:
    """A dataset whose worker collects garbage, as any does sooner or later."""

    def __len__(self):
        return 2

    def __getitem__(self, i):
        gc.collect()
        return i


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class Callable:
    def __init__(self, x):
        self.x = x

    def __call__(self):
        return self.x


def in_object_array(x):
    array = np.empty(1, object)
    array[0] = x
    return array


# How a `collate_fn` wraps a tensor, and how the loop gets it back.
BATCH_TYPES = {
    "slots": (Slotted, lambda batch: batch.x),
    "deque": (lambda x: collections.deque([x]), lambda batch: batch[0]),
    "set": (lambda x: {x}, lambda batch: next(iter(batch))),
    "callable": (Callable, lambda batch: batch()),
    "closure": (lambda x: lambda: x, lambda batch: batch()),
    "generator": (lambda x: (one for one in [x]), next),
    "object_array": (in_object_array, lambda batch: batch[0]),
}


def collating(wrap):
    return lambda rows: wrap(torch.stack([row["x"] for row in rows]))
