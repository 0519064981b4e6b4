"""The transforms that call a user's function. The functions have names, so that the chains can be pickled."""

from functools import partial

import numpy as np
import torch

from tests.lambdas.examples import merge_classes
from tests.parity.table.row import PerKey, Row, intensity


def invert(x):
    return 255 - x


def is_organ(x):
    return (x == 1) | (x == 2)


def first_channel(x):
    return x[0:1]


def clip_in_numpy(x):
    return np.clip(x, 0, 2)


def to_unit_range(x):
    return (x - x.min()) / (x.max() - x.min())


def blank(x):
    return -1 * torch.ones_like(x)


ROWS = [
    Row("Lambda", {"func": PerKey([partial(torch.clamp, min=-5, max=20), is_organ])}),
    Row("Lambda", {"func": PerKey([to_unit_range, merge_classes])}),
    Row("Lambda", {"func": PerKey([first_channel, clip_in_numpy]), "inv_func": torch.neg}),
    Row("Lambda", {"func": torch.sigmoid, "overwrite": PerKey([False, "mask"])}, forms=("dict",), inverse=False),
    Row("RandLambda", {"func": invert, "inv_func": invert, "prob": 0.5}),
    Row("RandLambda", {"func": PerKey([blank, merge_classes]), "prob": 0.6}),
    intensity("RandLambda", func=clip_in_numpy, track_meta=True, prob=0.5),
    intensity("RandLambda", func=first_channel),
]
