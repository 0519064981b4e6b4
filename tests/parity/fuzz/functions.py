"""A user's own functions, to stand between steps. Most show in their result the order in which they were called."""

import copy
import operator
import random

import numpy as np
import torch

GLOBAL_GENERATORS = {"torch": lambda: torch.rand(1).item(), "numpy": np.random.rand, "random": random.random}
SMOOTH_FUNCTIONS = ("lambda x: 255 - x", "lambda x: -1 * torch.ones_like(x)", "lambda x: x.clip(1, 20)", "torch.neg")
SMOOTH_FUNCTIONS += ("lambda x: np.clip(x, 0, 9)", "lambda x: x / 2", "lambda x: x.flip(0)", "double_in_place")
_FORMULAS = (
    *("({a} + {n})", "({n} - {a})", "({a} * {n})", "({a} / 4)", "({a} + {b})", "{a}.clip({n}, 40)", "abs({a})"),
    *("({a} {c} {n})", "(({a} == {n}) | ({a} == 2))", "(({a} > 1) & ({b} {c} {n}))", "torch.sigmoid({a})"),
    *("torch.where({a} {c} {n}, {a}, {m})", "torch.where({a} {c} {n}, {m}, {a})", "torch.where({a} {c} {n}, {m}, 1)"),
    *("np.where({a} {c} {n}, {m}, {b})", "np.clip({a}, {n}, 9)", "torch.clamp({a}, min={n})", "torch.ones_like({a})"),
    *("{a}.float()", "{a}.double()", "({a} {c} {n}).to(torch.uint8)", "{a}.astype(np.float32)", "{a}[:1]", "{a}[[-1]]"),
    *("{a}[0][None]", "{a}[..., None].squeeze(-1)", "{a}.amax(0, keepdim=True)", "({a} - {a}.min())"),
)


def formula(w, depth):
    """A random expression of an image `x`, that keeps its size."""
    if not depth or (depth < 3 and w.flag(0.4)):
        return "x"
    n, m = (w.pick(0, 1, 2, 3, -1, 0.5, 2.0, 100, 255) for _ in range(2))
    parts = {"a": formula(w, depth - 1), "b": formula(w, depth - 1), "c": w.pick("<", "<=", ">", ">=", "==", "!=")}
    return w.pick(*_FORMULAS).format(n=n, m=m, **parts)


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
