"""A user's own functions, to stand between steps. Most show in their result the order in which they were called."""

import copy
import operator
import random

import numpy as np
import torch

GLOBAL_GENERATORS = {"torch": lambda: torch.rand(1).item(), "numpy": np.random.rand, "random": random.random}


def on_image(function):
    """`function` as a step for dictionaries, without a `Lambdad` around it."""
    return lambda sample: {**sample, "image": function(sample["image"])}


def double_in_place(image):
    image += image
    return image


def first_channel(image):
    return image[:1]


def add_history(image):
    """Add the number of records and the origin, which earlier steps must have brought up to date."""
    return image + (len(image.applied_operations) + float(image.affine[0, -1]))


def add_global_draw(generator):
    return lambda image: image + 50 * GLOBAL_GENERATORS[generator]()


def add_draw_of(step, attribute):
    """Add what `step` drew last."""

    def add(image):
        drawn = operator.attrgetter(attribute)(step)
        return image + 20 * float(np.sum(0 if drawn is None else drawn))

    return add


class AddCallCount:
    def __init__(self):
        self.count = 0

    def __call__(self, image):
        self.count += 1
        return image + 3.0 * self.count


def fill_in(key):
    """Give a sample that lacks `key` a copy of its image."""
    return lambda sample: sample if key in sample else {**sample, key: copy.deepcopy(sample["image"])}
