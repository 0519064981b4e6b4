import io
import random

import numpy as np
import pytest
import torch

from monai_gpu.utils.generators import from_state, own_state, state_of

MAKERS = {
    "RandomState": lambda: np.random.RandomState(3),
    "RandomState on PCG64": lambda: np.random.RandomState(np.random.PCG64(3)),
    "random": lambda: random.Random(3),
    "torch": lambda: torch.Generator().manual_seed(3),
    **{
        bits.__name__: lambda bits=bits: np.random.Generator(bits(3))
        for bits in (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
    },
}


def normal(generator):
    if isinstance(generator, torch.Generator):
        return float(torch.randn((), generator=generator))
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.standard_normal()


@pytest.mark.parametrize("kind", MAKERS)
def test_a_stored_state_goes_on_with_the_same_numbers(kind):
    generator = MAKERS[kind]()
    for _ in range(3):  # normal deviates come in pairs
        normal(generator)
        assert own_state(generator) == state_of(generator) == own_state(generator)
        torch.save(own_state(generator), saved := io.BytesIO())
        twin = from_state(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        assert [normal(twin) for _ in range(4)] == [normal(generator) for _ in range(4)]


@pytest.mark.cuda
def test_a_generator_of_a_gpu_is_copied_as_one():
    generator = torch.Generator("cuda").manual_seed(3)
    twin = from_state(state_of(generator))
    assert (twin.device.type, twin.initial_seed()) == ("cuda", 3)
