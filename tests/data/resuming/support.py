"""Stop a run, store its state as a script would, and go on in what looks like another process."""

import io
import itertools

import torch
from monai.data import Dataset
from monai.transforms import Compose, RandomizableTransform, Transform
from monai.utils import set_determinism

from monai_gpu import CopyToDeviced
from tests.data.support import draws, ids, shift, zeros


class Counting(Transform):
    """Adds the number of its earlier calls, as a warm-up schedule might."""

    calls = 0

    def __call__(self, sample):
        self.calls += 1
        return {**sample, "x": sample["x"] + (self.calls - 1)}


class Normal(RandomizableTransform):
    """One normal deviate for each item, which leaves a spare one in the generator after every other."""

    def __call__(self, sample):
        return {**sample, "x": sample["x"] + self.R.normal()}


def dataset(count=14, head=(), tail=None, kind=Dataset):
    return kind(zeros(count), Compose([*head, CopyToDeviced("x", "cpu"), *([shift()] if tail is None else tail)]))


def seen(batches):
    return [(ids([batch]), draws([batch])) for batch in batches]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def stop(make, steps, epochs=0, seed=0):
    """The state after `epochs` and then `steps`, the rest of that epoch, and the next one."""
    set_determinism(seed)
    loader = make()
    for _ in range(epochs):
        list(loader)
    epoch = iter(loader)
    list(itertools.islice(epoch, steps))
    return stored(loader.state_dict()), seen(epoch), seen(loader)


def resumed(make, state, seed=99):
    set_determinism(seed)
    loader = make()
    loader.load_state_dict(state)
    return loader


def assert_resumes(make, steps=3, epochs=1, make_again=None):
    state, rest, following = stop(make, steps, epochs)
    loader = resumed(make_again or make, state)
    assert rest
    assert seen(loader) == rest
    after = seen(loader)
    assert after == following if loader.generator is not None else len(after) == len(following)
