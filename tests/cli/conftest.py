import sys

import nibabel
import numpy as np
import pytest

SHAPE = (20, 18, 10)


@pytest.fixture
def write_scan():
    """Write a small NIfTI file under any name: a smooth image, or with `values` a label of blocks."""

    def write(path, shape=SHAPE, values=None, spacing=(1.0, 1.0, 2.0)):
        if values is None:
            data = (np.sin(np.indices(shape) / 3).sum(axis=0) * 100).astype(np.int16)
        else:
            data = np.zeros(shape, np.uint16)
            for index, value in enumerate(values):
                data[4 + 3 * index : 7 + 3 * index, 4:12] = value
        path.parent.mkdir(parents=True, exist_ok=True)
        plain = path.with_name("plain.nii.gz" if path.suffix.lower() == ".gz" else "plain.nii")
        nibabel.save(nibabel.Nifti1Image(data, np.diag([*spacing, 1.0])), plain)
        return plain.rename(path)

    return write


@pytest.fixture(autouse=True)
def _keep_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # reading a config adds its bundle
