import nibabel
import numpy as np
import pytest
import torch

from monai_gpu.bench import jobs

CPU = torch.device("cpu")


def both_ways(job, folder):
    files = jobs.write_inputs(job, folder, 8)
    return [job(jobs.Run(ours, files, folder / str(ours), CPU, 12)) for ours in (False, True)]


def test_both_ways_train_to_the_same_dice(tmp_path):
    want, got = both_ways(jobs.train, tmp_path)
    assert len(want) == 2
    assert 0.5 < want[0] < 1
    assert got == pytest.approx(want, abs=1e-6)


def test_both_ways_save_the_same_segmentation(tmp_path):
    want, got = (nibabel.load(file) for file in both_ways(jobs.infer, tmp_path))
    assert got.shape == (64, 64, 40)
    assert np.array_equal(got.affine, want.affine)
    classes = np.unique(got.dataobj)
    assert len(classes) > 3
    assert set(classes) <= set(range(jobs.BODY_CLASSES))
    # MONAI 1.6 undoes the image's normalisation on the classes, which gives them other numbers in the same order.
    assert np.array_equal(*(np.unique(one.dataobj, return_inverse=True)[1] for one in (got, want)))
