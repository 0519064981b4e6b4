import nibabel
import numpy as np
import pytest
import torch

from monai_gpu.bench import scans
from monai_gpu.checks.synthetic import ct, write_scan
from tests.parity.harness import assert_same


def test_every_way_gives_the_same_scan(tmp_path):
    ways = scans.to_a_sample(write_scan(tmp_path, "scan.nii.gz", ct((90, 100, 31))))
    want = ways.pop(scans.STOCK)()
    assert_same(ways.pop(scans.OURS)(), want)
    assert [one.shape for one in ways.pop("inflating alone")()] == [(90, 100, 31)] * 2
    for name, way in ways.items():  # their grids start elsewhere by part of a voxel
        got = way()
        for key in want.keys() & got.keys():
            assert torch.sub(*map(torch.tensor, (got[key].shape, want[key].shape))).abs().max() <= 1, name
            assert float(got[key].float().mean()) == pytest.approx(float(want[key].mean()), rel=0.05), name


def test_every_way_gives_the_same_segmentation(tmp_path):
    ways = scans.back_to_the_scan(write_scan(tmp_path, "scan.nii.gz", ct((90, 100, 31))))
    want = ways.pop(scans.STOCK)()
    assert len(want.unique()) > 3
    assert_same(ways.pop(scans.OURS)(), want)
    for name, way in ways.items():  # they fill the margin beyond the foreground in their own ways
        assert float((way() == want).float().mean()) > 0.97, name


def both_ways(job, folder):
    files = scans.write_inputs(job, folder, 8)
    return [job(scans.Run(ours, files, folder / str(ours), torch.device("cpu"), 12)) for ours in (False, True)]


def test_both_ways_train_to_the_same_dice(tmp_path):
    want, got = both_ways(scans.train, tmp_path)
    assert len(want) == 2
    assert 0.5 < want[0] < 1
    assert got == pytest.approx(want, abs=1e-6)


def test_both_ways_save_the_same_segmentation(tmp_path):
    want, got = (nibabel.load(file) for file in both_ways(scans.infer, tmp_path))
    assert got.shape == (64, 64, 40)
    assert np.array_equal(got.affine, want.affine)
    classes = np.unique(got.dataobj)
    assert len(classes) > 3
    assert set(classes) <= set(range(scans.BODY_CLASSES))
    # MONAI 1.6 undoes the image's normalisation on the classes, which gives them other numbers in the same order.
    assert np.array_equal(*(np.unique(one.dataobj, return_inverse=True)[1] for one in (got, want)))
