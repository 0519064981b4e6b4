"""Scans, networks and chains for the inferer, and its comparison with stock MONAI."""

import copy

import monai.inferers
import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_gpu import SlidingWindowInferer

LABELS = (("L", "R"), ("P", "A"), ("I", "S"))
NEAR_TIE = 2e-5


def scan(size=(20, 22, 50), seed=0, spacing=(-1.0, -0.9, 2.1), margin=2, turn=0.0):
    """Noise within a margin of zeros, whose affine may be turned in the first plane."""
    voxels = torch.rand(1, *size, generator=torch.Generator().manual_seed(seed)) + 0.1
    affine = np.diag([*spacing[: len(size)], 1.0])
    affine[:2, :2] = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) @ affine[:2, :2]
    return MetaTensor(torch.nn.functional.pad(voxels, [margin, margin + 1] * len(size)), torch.from_numpy(affine))


def preprocessing(rank=3, pixdim=(1.3, 1.3, 1.7), **options):
    return mt.Compose(
        [
            mt.CropForegroundd("image", "image"),
            mt.Orientationd("image", "RAS"[:rank], labels=LABELS),
            mt.Spacingd("image", pixdim[:rank], **options),
        ]
    )


def network(window, classes=5):
    """Scores that differ between the windows that hold a voxel, so that any fault in their blending shows."""
    shape = (1, classes, *[1] * (window.ndim - 2))
    numbers = torch.arange(1, classes + 1, dtype=window.dtype, device=window.device).view(shape)
    signal = window[:, :1] + window[:, :1].roll(3, -1) / 2 + window[:, :1].roll(2, 2) / 3
    return 3 * torch.sin(signal * numbers * 2 + numbers)


def orders(before):
    """The model zoo's ways from scores to labels."""
    softmax, sigmoid = mt.Activationsd("pred", softmax=True), mt.Activationsd("pred", sigmoid=True)
    argmax, threshold = mt.AsDiscreted("pred", argmax=True), mt.AsDiscreted("pred", threshold=0.5)
    linear, nearest = (mt.Invertd("pred", before, "image", nearest_interp=flag) for flag in (False, True))
    return {
        "softmax, invert, argmax": [softmax, linear, argmax],
        "softmax, argmax, invert": [softmax, argmax, nearest],
        "sigmoid, invert, threshold": [sigmoid, linear, threshold],
        "sigmoid, threshold, invert": [sigmoid, threshold, nearest],
        "no inverse": [softmax, argmax],
        "invert, softmax, argmax": [linear, softmax, mt.AsDiscreted("pred", argmax=True, dtype=torch.uint8)],
        "one-hot": [mt.EnsureTyped("pred"), softmax, linear, mt.AsDiscreted("pred", argmax=True, to_onehot=5)],
        "probabilities": [softmax, linear],
    }


def batch_of(before, *scans):
    return list_data_collate([before({"image": one}) for one in scans])["image"]


def stock_predictions(steps, images, scores):
    samples = decollate_batch(copy.deepcopy({"image": images, "pred": scores}))
    return [mt.Compose(steps)(sample)["pred"] for sample in samples]


def assert_as_monai(got, steps, images, scores, tie=NEAR_TIE):
    """A voxel may differ only where MONAI's own does if one class's `scores` move by `tie`."""
    want = stock_predictions(steps, images, scores)
    assert len(got) == len(want)
    for row, theirs in enumerate(want):
        ours = got[row]
        assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
        if isinstance(theirs, MetaTensor):
            assert torch.allclose(ours.affine, theirs.affine, atol=1e-6)
            assert [one["class"] for one in ours.applied_operations if isinstance(one, dict)] == [
                one["class"] for one in theirs.applied_operations if isinstance(one, dict)
            ]
        wrong = _differ(ours.cpu(), theirs)
        for moved in _nudged(scores, tie) if wrong.any() else ():
            wrong &= ~_differ(stock_predictions(steps, images, moved)[row], theirs)
        assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} voxels of sample {row} differ"


def _differ(one, other):
    return ~torch.isclose(*(x.as_subclass(torch.Tensor).double() for x in (one, other)), 0, 1e-4, equal_nan=True)


def _nudged(scores, tie):
    for number in range(scores.shape[1]):
        for change in tie, -tie:
            moved = copy.deepcopy(scores)
            moved.as_subclass(torch.Tensor)[:, number] += change
            yield moved


def compare(steps, images, predictor=network, roi_size=12, **options):
    """Returns what our inferer explains."""
    inferer, untouched = SlidingWindowInferer(roi_size, **options, postprocessing=steps), images.clone()
    got = inferer(images, predictor)
    assert torch.equal(images, untouched)
    assert_as_monai(got, steps, images, monai.inferers.SlidingWindowInferer(roi_size, **options)(images, predictor))
    return inferer.explain()


def is_streamed(explanation):
    return explanation.startswith("Streamed") and "whole" not in explanation
