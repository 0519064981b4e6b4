"""Label crops find the very voxels that MONAI lists, by every way of counting them."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from monai.transforms import CastToTyped, RandCropByPosNegLabeld
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices

from monai_gpu.backends.numba_backend import counting
from monai_gpu.core.searches import Search
from monai_gpu.tracing import locations
from tests.parity.harness import check_parity

SIZE = (52, 50, 51)  # enough for the kernel, and no whole number of its blocks


def volume(channels, dtype, values, size=SIZE, seed=0):
    picks = np.random.default_rng(seed).integers(len(values), size=(channels, *size))
    return torch.tensor(values, dtype=torch.float64)[picks].to(dtype)


def assert_lists(found, expected):
    assert [len(one) for one in found] == [len(one) for one in expected]
    for ours, theirs in zip(found, expected, strict=True):
        ranks = np.linspace(0, len(theirs) - 1, 40).astype(int) if len(theirs) else []
        assert [ours[rank] for rank in ranks] == [theirs[rank] for rank in ranks]


def check(label, image, threshold, backend="numba"):
    facts = len(label), image is not None
    exact = threshold if image is None else locations.exact_threshold(threshold, image.dtype, False)
    binary = locations.foreground_and_background(*facts)
    for selections, expected in [
        (binary, map_binary_to_indices(label, image, threshold)),
        (locations.classes(*facts, 4), map_classes_to_indices(label, 4, image, threshold)),
    ]:
        for kept in False, True:
            assert_lists(locations.on_host(Search(label, image, exact), selections, backend, kept), expected)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, real = [], counting.call
    monkeypatch.setattr(counting, "call", lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("label_channels", [1, 3])
@pytest.mark.parametrize("image_channels", [0, 1, 2])
def test_channels(backend, label_channels, image_channels, kernel_calls):
    image = volume(image_channels, torch.float32, [0, 0.1, 0.2, math.nan], seed=1) if image_channels else None
    check(volume(label_channels, torch.uint8, [0, 0, 1, 2]), image, 0.1, backend)
    assert len(kernel_calls) == (2 if backend == "numba" else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label_dtype", "image_dtype"),
    [
        (torch.bool, torch.float16),
        (torch.int8, torch.float64),
        (torch.int16, torch.uint8),
        (torch.int32, torch.bfloat16),
        (torch.int64, torch.int16),
        (torch.float16, torch.int32),
        (torch.float64, torch.int64),
    ],
    ids=str,
)
@pytest.mark.parametrize("threshold", [0.1, 1.0, -0.5, 1e6])
def test_dtypes_and_thresholds_that_they_round(label_dtype, image_dtype, threshold):
    check(volume(1, label_dtype, [0, 0, 1, 2]), volume(1, image_dtype, [0, 0.1, 1, 2], seed=1), threshold)


@pytest.mark.parametrize(
    ("dtype", "values", "threshold", "in_numpy"),
    [
        (torch.float32, [0, 0.1, 0.2], np.float64(0.1), True),
        (torch.float32, [0, 0.1, 0.2], 0.1, True),
        (torch.int16, [2, 3, 4], 2.99999999, True),
        (torch.int16, [2, 3, 4], 2.99999999, False),
        (torch.int32, [2**24 + 1, 2**24 + 2, 2**24 + 9], 2**24 + 1, False),
        (torch.int32, [2**24, 2**24 + 1, 2**24 + 9], 2.0**24, False),
        (torch.uint8, [0, 1, 255], -2, False),
        (torch.uint8, [0, 1, 255], -2, True),
    ],
)
def test_thresholds_that_numpy_and_torch_round_or_wrap(dtype, values, threshold, in_numpy):
    sample = {
        "image": volume(1, dtype, values, (9, 8, 7), seed=1),
        "label": volume(1, torch.float32, [0, 1], (9, 8, 7)),
    }
    options = {"num_samples": 8, "image_key": "image", "image_threshold": threshold}
    check_parity(
        lambda: [RandCropByPosNegLabeld(list(sample), "label", 3, **options)],
        [{key: item.numpy() for key, item in sample.items()} if in_numpy else sample],
        strict=False,
    )


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("stored", "dtype"), [(torch.float16, torch.float32), (torch.float32, torch.float64)])
def test_a_threshold_that_rounds_up_in_the_dtype_that_the_image_had(stored, dtype, backend):
    sample = {"image": volume(1, stored, [0, 0.3, 1], seed=1), "label": volume(1, torch.float32, [0, 1])}
    crop = partial(RandCropByPosNegLabeld, list(sample), "label", 3, 0, 1, 4, "image", 0.3)
    check_parity(lambda: [CastToTyped("image", dtype), crop()], [sample], seeds=[0], backend=backend)


def test_a_float_label_with_nans_and_fractions():
    check(volume(1, torch.float32, [0, -0.0, 0.5, 1, math.nan]), None, 0.0)


def test_a_size_of_whole_blocks(kernel_calls):
    check(volume(1, torch.uint8, [0, 1], (512, 256)), volume(1, torch.float32, [0, 1], (512, 256), seed=1), 0.0)
    assert kernel_calls


def test_an_image_in_another_order_than_its_label(kernel_calls):
    image = volume(1, torch.float32, [0, 1], SIZE[::-1], seed=1).permute(0, 3, 2, 1)
    check(volume(1, torch.uint8, [0, 1]), image, 0.0)
    assert not kernel_calls
