import pytest
import torch
from monai.data import MetaTensor

from monai_gpu.checks.compare import compare

IMAGE = torch.linspace(0, 10, 10_000).reshape(1, 100, 100)
LABEL = IMAGE.round()


def changed(tensor, count, by):
    result = tensor.clone()
    result.view(-1)[:count] += by
    return result


@pytest.mark.parametrize(
    ("got", "want", "problem"),
    [
        (IMAGE + 0.009, IMAGE, None),
        (IMAGE + 0.011, IMAGE, "100.00% of voxels differ"),
        (changed(LABEL, 10, 1), LABEL, "10 of 10000 voxels differ, at no tie"),
        (changed(LABEL, 11, 1), LABEL, "0.11% of voxels differ"),
        (changed(LABEL, 1, 0.5), LABEL, "1 of 10000 voxels differ, at no tie"),
        (changed(IMAGE, 1, 5), IMAGE, "1 of 10000 voxels differ, at no tie"),
        (changed(IMAGE, 1, torch.nan), changed(IMAGE, 1, torch.nan), None),
        (changed(IMAGE, 1, torch.nan), IMAGE, "1 of 10000 voxels differ, at no tie"),
        (changed(IMAGE, 1, torch.nan), changed(IMAGE, 1, torch.inf), "1 of 10000 voxels differ, at no tie"),
        (IMAGE + 2j, IMAGE + 1j, "100.00% of voxels differ"),
        (IMAGE.numpy() + 0.009, IMAGE.numpy(), None),
        (IMAGE.numpy(), IMAGE, "is a ndarray, not a Tensor"),
        (changed(IMAGE + 1, 1, torch.inf), changed(IMAGE, 1, torch.inf), "99.99% of voxels differ"),
        (IMAGE.double(), IMAGE, "is (1, 100, 100) torch.float64, not (1, 100, 100) torch.float32"),
        (IMAGE, MetaTensor(IMAGE), "has no affine for each sample"),
        (MetaTensor(IMAGE, affine=2 * torch.eye(4)), MetaTensor(IMAGE), "has another affine"),
        (
            MetaTensor(IMAGE),
            MetaTensor(IMAGE, applied_operations=[{"class": "Flip"}]),
            "records other steps for its inverse",
        ),
        (["a"], ["b"], "is 'a', not 'b'"),
        ([], ["b"], "has 0 items, not 1"),
        ({}, {"label": LABEL}, "has the keys [], not ['label']"),
        (None, IMAGE, "is a NoneType, not a Tensor"),
    ],
)
def test_tolerance(got, want, problem):
    assert [difference.problem for difference in compare({"x": got}, {"x": want})] == [problem]


def test_a_tie_excuses_only_the_value_that_its_other_side_has():
    tied = [changed(LABEL, 1, 1), changed(LABEL, 2, 2), None]
    got = changed(changed(LABEL, 2, 2), 1, -1)
    remaining = iter(tied)
    (difference,) = compare(got, LABEL, remaining)
    assert (difference.problem, difference.ties, list(remaining)) == (None, 2, [None])
    assert compare(changed(LABEL, 2, 1), LABEL, tied)[0].problem == "1 of 10000 voxels differ, at no tie"


def test_reports_the_largest_difference():
    (difference,) = compare({"image": changed(IMAGE, 1, 0.004)}, {"image": IMAGE})
    assert str(difference) == "image: largest difference 0.004 in a range of 10"
