import numpy as np
import pytest
import torch

from monai_gpu.tracing import metadata


@pytest.mark.parametrize("product", [metadata.torch_product, metadata._row_by_row])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [3, 4])
def test_products_round_as_torchs(product, dtype, size):
    left, right = np.random.RandomState(0).randn(2, 40, size, size).astype(dtype)
    for given, rights in (right, right), (right[0], [right[0]] * len(left)):
        want = [(torch.tensor(one) @ torch.tensor(other)).numpy() for one, other in zip(left, rights, strict=True)]
        assert np.array_equal(product(left, given), want)


@pytest.mark.parametrize("size", [3, 4])
def test_flips_of_one_axis_round_as_torchs(size):
    left = np.random.RandomState(0).randn(120, size, size)
    flips = np.eye(size)[None].repeat(len(left), 0)
    for row, flip in enumerate(flips):
        flip[row % (size - 1), [row % (size - 1), -1]] = -1, row
    assert np.array_equal(metadata.flip_product(left, flips), metadata._row_by_row(left, flips))
