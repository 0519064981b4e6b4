import numpy as np
import pytest

from monai_gpu.tracing import draws

STOPS = [1, 2, 3, 5, 64, 65, 1000, np.int64(7), (1 << 32) - 1, 1 << 32, (1 << 32) + 1, 3 << 40, 1 << 62, 1 << 63]


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_integers_are_numpys_and_leave_the_generator_where_numpy_does(bits):
    ours, numpys = np.random.RandomState(bits(0)), np.random.RandomState(bits(0))
    for stop in STOPS * 20:
        assert draws.integers(ours, stop)() == numpys.randint(stop, dtype=np.int64)
        assert ours.random_sample() == numpys.random_sample()


def test_an_empty_range_raises_as_in_numpy():
    with pytest.raises(ValueError, match="high"):
        draws.integers(np.random.RandomState(0), 0)()
